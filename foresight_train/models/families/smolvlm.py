"""The SmolVLM family."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from foresight_train.geometry.overlay import Pixels
from foresight_train.models.families.base import DeepstackFeatures, ModelFamily
from foresight_train.utils.errors import InputError


class SmolVLM(ModelFamily):
    """SmolVLM: square images without splitting, 1D positions and a trainable connector."""

    model_type = "smolvlm"
    decoder_attribute = "text_model"
    vision_encoder_attribute = "vision_model"
    # With a frozen connector, SmolVLM learns the prior over plans and ignores the image.
    lora_target_regex = r".*\.(text_model\.layers\..*_proj|connector\..*\.proj)"

    @classmethod
    def get_default_image_size(cls, config: Any) -> tuple[int, int]:
        return (config.vision_config.image_size,) * 2

    def configure_image_size(self, width: int, height: int) -> None:
        config, processor = self.base_model.config, self.processor
        stride = config.vision_config.patch_size * config.scale_factor
        if width != height or width % stride:
            raise InputError(
                f"format.image_size ({width} x {height}) must be a square in multiples of {stride} "
                f"for {self.model_type}."
            )
        processor.image_processor.do_image_splitting = False
        processor.image_processor.size.longest_edge = width
        processor.image_processor.max_image_size = {"longest_edge": width}
        processor.image_seq_len = (width // stride) ** 2
        self.image_position_ids = np.arange(processor.image_seq_len)[None].repeat(3, axis=0)
        no_splits = {"rows": [[0]], "cols": [[0]]}
        self.image_placeholder_text = processor.replace_image_token(no_splits, 0)

    def encode_images(self, images: Sequence[Pixels]) -> Tensor:
        pixels = self.normalize_pixels(self.stack_images(images))
        return self.vision_encoder(pixel_values=pixels).last_hidden_state

    def project_image_features(self, features: Tensor) -> Tensor:
        return self.base_model.connector(features)[:, :, None]

    def build_decoder_inputs(
        self, position_ids: Tensor, deepstack: DeepstackFeatures | None
    ) -> dict[str, Any]:
        return {"position_ids": position_ids[:1]}
