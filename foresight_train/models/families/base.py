"""The interface that a model family implements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from foresight_train.geometry.overlay import Pixels
from foresight_train.loop.format import EpisodeFormat
from foresight_train.models.tree.attention import IMAGE_ATTENTION
from foresight_train.models.tree.packing import Indices

DeepstackFeatures = tuple[Tensor, Tensor]
"""A [tokens] mask of the image tokens, and their [image tokens, depth - 1, hidden] features."""


class ModelFamily(ABC):
    """Adapts one transformers architecture to prefix-tree training and sampling.

    To add an architecture, or to change a built-in one, write a subclass and list its import path
    in `$FORESIGHT_MODEL_FAMILIES`.

    Args:
        model: The `AutoModelForImageTextToText` instance.
        processor: Its processor, which is reconfigured in place for `image_size`.
        image_size: (width, height) of every image, in pixels.
    """

    model_type: ClassVar[str]
    """The `model_type` of the transformers config."""
    decoder_attribute: ClassVar[str]
    """The attribute of `model.model` that holds the language model."""
    vision_encoder_attribute: ClassVar[str]
    """The attribute of `model.model` that holds the only module that `encode_images` runs."""
    lora_target_regex: ClassVar[str]
    """peft's `target_modules`: it matches the full name of each layer that gets an adapter."""
    supports_verl: ClassVar[bool] = False
    """Whether the verl runner can train the family. It needs `Qwen3VL.encode_patches`."""
    image_placeholder_text: str
    """The text that the processor substitutes for one image token."""
    image_position_ids: Indices
    """[3, tokens]: time, height and width positions of an image's tokens, from its first token."""

    def __init__(self, model: Any, processor: Any, image_size: tuple[int, int]) -> None:
        self.base_model = model.model
        self.decoder = getattr(self.base_model, self.decoder_attribute)
        self.vision_encoder = getattr(self.base_model, self.vision_encoder_attribute)
        self.processor = processor
        self.vision_encoder.set_attn_implementation(IMAGE_ATTENTION)
        self.configure_image_size(*image_size)

    @classmethod
    def get_default_image_size(cls, config: Any) -> tuple[int, int]:
        """Return (width, height) for a model with the transformers `config` and no format."""
        return EpisodeFormat().image_size

    @abstractmethod
    def configure_image_size(self, width: int, height: int) -> None:
        """Set `image_placeholder_text` and `image_position_ids`, and stop the processor resizing.

        Raises:
            InputError: The architecture does not support this size.
        """

    @abstractmethod
    def encode_images(self, images: Sequence[Pixels]) -> Tensor:
        """Return the vision encoder's output, [images, ...]. It is cached if the encoder is frozen.

        Args:
            images: uint8 RGB arrays, [height, width, 3], of the configured size.
        """

    @abstractmethod
    def project_image_features(self, features: Tensor) -> Tensor:
        """Map the output of `encode_images` to [images, tokens, depth, hidden].

        Index 0 of `depth` is the input embedding, and any others are DeepStack features.
        """

    @abstractmethod
    def build_decoder_inputs(
        self, position_ids: Tensor, deepstack: DeepstackFeatures | None
    ) -> dict[str, Any]:
        """Return the decoder's architecture-specific keyword arguments.

        Args:
            position_ids: [3, tokens]: time, height and width positions.
            deepstack: None if the forward pass has no image.
        """

    def stack_images(self, images: Sequence[Pixels]) -> Tensor:
        """Return `images` as uint8 [images, 3, height, width] on the model's device."""
        return torch.from_numpy(np.stack(images)).to(self.base_model.device).permute(0, 3, 1, 2)

    def normalize_pixels(self, pixels: Tensor) -> Tensor:
        """Rescale and normalize uint8 `pixels`, [count, 3, ...], as the processor does."""
        processor, values = self.processor.image_processor, pixels.flatten(2).float()
        mean, std = values.new_tensor([processor.image_mean, processor.image_std])[:, :, None]
        values.mul_(processor.rescale_factor / std).sub_(mean / std)
        return values.view(pixels.shape).to(self.vision_encoder.dtype)
