"""The Qwen3-VL family."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from foresight_train.geometry.overlay import Pixels
from foresight_train.models.families.base import DeepstackFeatures, ModelFamily
from foresight_train.utils.errors import InputError


class _PatchProjection(nn.Conv3d):
    """A convolution whose kernel covers its whole input, computed as a matrix product.

    The stock layer's class is reassigned to this one, which is several times as fast on a CPU.
    Replacing the module would detach it from FSDP, which shards it before the family is built.
    """

    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.linear(input.flatten(1), self.weight.flatten(1), self.bias)


class Qwen3VL(ModelFamily):
    """Qwen3-VL: 3D rotary positions, and DeepStack features from intermediate vision layers."""

    model_type = "qwen3_vl"
    decoder_attribute = "language_model"
    vision_encoder_attribute = "visual"
    lora_target_regex = r".*\.language_model\.layers\..*_proj"
    supports_verl = True

    def configure_image_size(self, width: int, height: int) -> None:
        processor = self.processor.image_processor
        stride = processor.patch_size * processor.merge_size
        if width % stride or height % stride:
            raise InputError(
                f"format.image_size ({width} x {height}) must be in multiples of {stride} for "
                f"{self.model_type}."
            )
        processor.size.shortest_edge = processor.size.longest_edge = width * height
        self.image_position_ids = np.indices((1, height // stride, width // stride)).reshape(3, -1)
        self.image_placeholder_text = self.processor.image_token * self.image_position_ids.shape[1]
        self._grid = 1, height // processor.patch_size, width // processor.patch_size
        self.vision_encoder.patch_embed.proj.__class__ = _PatchProjection

    def encode_images(self, images: Sequence[Pixels]) -> Tensor:
        config, pixels = self.vision_encoder.config, self.stack_images(images)
        size, merge_size = config.patch_size, config.spatial_merge_size
        cells = pixels.unflatten(3, (-1, merge_size, size)).unflatten(2, (-1, merge_size, size))
        patches = cells.permute(0, 2, 5, 3, 6, 1, 4, 7).reshape(-1, 3, 1, size, size)
        patches = self.normalize_pixels(patches).expand(-1, -1, config.temporal_patch_size, -1, -1)
        return self.encode_patches(patches.flatten(1), len(images))

    def encode_patches(self, patches: Tensor, image_count: int) -> Tensor:
        """Encode the processor's concatenated `pixel_values` to [images, tokens, depth, hidden]."""
        output = self.vision_encoder(
            patches,
            grid_thw=torch.tensor([self._grid] * image_count, device=patches.device),
            # As one sequence, the images reach `compute_image_attention` in a single batched call.
            cu_seqlens=torch.tensor([0, len(patches)]),
            image_count=image_count,
        )
        features = torch.stack([output.pooler_output, *output.deepstack_features], dim=1)
        return features.unflatten(0, (image_count, -1))

    def project_image_features(self, features: Tensor) -> Tensor:
        return features

    def build_decoder_inputs(
        self, position_ids: Tensor, deepstack: DeepstackFeatures | None
    ) -> dict[str, Any]:
        inputs: dict[str, Any] = {"position_ids": position_ids[:, None]}
        if deepstack:
            inputs["visual_pos_masks"] = deepstack[0][None]
            inputs["deepstack_visual_embeds"] = list(deepstack[1].unbind(1))
        return inputs
