"""Random image augmentations. Observations that are not images pass through unchanged."""

import numpy as np
import torch
from torch import Tensor

from foresight_train.control.flow_policy import is_image
from foresight_train.control.protocol import Observations

_MAX_SHIFT_PIXELS, _MAX_BRIGHTNESS_OFFSET = 1, 10


def _select_images(observations: Observations) -> dict[str, Tensor]:
    return {key: batch for key, batch in observations.items() if is_image(batch) and key != "mask"}


def jitter_images(observations: Observations, generator: torch.Generator) -> Observations:
    """Shift the images and add a random brightness offset to each.

    The whole batch shares one shift, which is much cheaper than a shift per image.
    """
    augmented = dict(observations)
    for key, images in _select_images(observations).items():
        shift = torch.randint(-_MAX_SHIFT_PIXELS, _MAX_SHIFT_PIXELS + 1, [2], generator=generator)
        offsets = torch.randint(_MAX_BRIGHTNESS_OFFSET, [len(images), 1, 1, 1], generator=generator)
        shifted = images.roll(shift.tolist(), (1, 2))
        augmented[key] = shifted.clamp_(max=255 - _MAX_BRIGHTNESS_OFFSET).add_(offsets.byte())
    return augmented


def occlude_images(
    observations: Observations, patch_count: int, rng: np.random.Generator
) -> Observations:
    """Paint `patch_count` randomly colored rectangles on each image, to simulate novel objects."""
    augmented = dict(observations)
    for key, images in _select_images(observations).items() if patch_count else ():
        pixels = images.numpy().copy()
        batch_size, height, width, channels = pixels.shape
        edges = rng.integers([[height + 1], [width + 1]], size=(patch_count * batch_size, 2, 2))
        colors = rng.integers(256, size=(len(edges), channels))
        for index, (rows, columns) in enumerate(np.sort(edges).tolist()):
            pixels[index % batch_size, slice(*rows), slice(*columns)] = colors[index]
        augmented[key] = torch.from_numpy(pixels)
    return augmented
