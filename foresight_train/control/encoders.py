"""Image encoders of the waypoint policy: a small trainable CNN, or a frozen DINOv2."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from foresight_train.geometry.overlay import OverlayStyle, Pixels, draw_plan
from foresight_train.geometry.paths import Points
from foresight_train.models.devices import get_default_device
from foresight_train.utils.errors import InputError

SMALL_ENCODER = "small"
PRETRAINED_ENCODER = "facebook/dinov2-small"

SMALL_IMAGE_SIZE = 80, 48
"""Width and height in pixels."""
_MASK_STYLE = OverlayStyle(colour=(255, 255, 255), line_width=1, dot_radius=0)
_PRETRAINED_IMAGE_SIZE = 168, 112
_FEATURE_GRID_SHAPE = 2, 3
_FRAME_BATCH_SIZE = 32


def _resize_frames(frames: Sequence[Pixels], size: tuple[int, int]) -> Tensor:
    resized = [cv2.resize(frame, size, interpolation=cv2.INTER_AREA) for frame in frames]
    return torch.from_numpy(np.stack(resized))


def render_plan_masks(plans: Points) -> Tensor:
    """Draw each of `plans` [batch, 10, 2] in white on black, as uint8 [batch, 48, 80, 1]."""
    blank = np.zeros(SMALL_IMAGE_SIZE[::-1], np.uint8)
    masks = np.stack([draw_plan(blank, plan, _MASK_STYLE) for plan in plans])
    return torch.from_numpy(masks)[..., None]


class SmallEncoder(nn.Sequential):
    """A two-layer CNN from uint8 images [batch, 48, 80, channels] to features [batch, width]."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__(
            *(nn.Conv2d(channels, 16, 4, 4), nn.SiLU()),
            *(nn.Conv2d(16, 32, 3, 2, 1), nn.SiLU()),
            *(nn.Flatten(), nn.Linear(32 * 6 * 10, width), nn.LayerNorm(width)),
        )

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.permute(0, 3, 1, 2).float().div_(64).sub_(2))


@cache
def _load_backbone(name: str) -> tuple[Any, Any]:
    """Return the frozen DINOv2 model `name` and its image processor."""
    import transformers

    transformers.logging.disable_progress_bar()
    try:
        model = transformers.AutoModel.from_pretrained(name).requires_grad_(False)
        if model.config.model_type != "dinov2":
            raise ValueError(f"its model_type is '{model.config.model_type}', expected 'dinov2'")
        return model, transformers.AutoImageProcessor.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load the image encoder '{name}': {error}") from None


def get_feature_dim(encoder: str) -> int:
    """Return the number of features per frame of the pretrained `encoder`."""
    rows, columns = _FEATURE_GRID_SHAPE
    return _load_backbone(encoder)[0].config.hidden_size * rows * columns


@torch.no_grad()
def preprocess_frames(encoder: str, frames: Sequence[Pixels]) -> Tensor:
    """Apply the part of `encoder` that is not trained.

    Returns:
        For the small encoder, uint8 images [batch, 48, 80, 3]. For a pretrained one, its patch
        features pooled to a 2 x 3 grid, as float16 [batch, feature_dim]. Both are on the CPU.
    """
    if encoder == SMALL_ENCODER:
        return _resize_frames(frames, SMALL_IMAGE_SIZE)
    (model, processor), device = _load_backbone(encoder), get_default_device()
    row_count, features = _PRETRAINED_IMAGE_SIZE[1] // model.config.patch_size, []
    images = _resize_frames(frames, _PRETRAINED_IMAGE_SIZE).permute(0, 3, 1, 2)
    for batch in images.split(_FRAME_BATCH_SIZE):
        inputs = processor(batch, do_resize=False, do_center_crop=False, return_tensors="pt")
        patches = model.to(device)(**inputs.to(device)).last_hidden_state[:, 1:]
        grid = patches.mT.unflatten(2, (row_count, -1))
        pooled = nn.functional.adaptive_avg_pool2d(grid, _FEATURE_GRID_SHAPE)
        features.append(pooled.flatten(1).half().cpu())
    return torch.cat(features)
