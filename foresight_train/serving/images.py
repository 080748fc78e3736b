"""Validating the images of a planning request."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from foresight_train.geometry.overlay import Pixels
from foresight_train.scenes.frame import Frame, validate_image_and_get_size
from foresight_train.scenes.scene import NUM_HISTORY_FRAMES, pad_history
from foresight_train.utils.errors import InputError

MAX_IMAGE_BYTES = 16 << 20
MAX_IMAGE_PIXELS = 25_000_000

ImageSource = str | Path | bytes | Pixels | Image.Image
"""A JPEG or PNG file or its bytes, an RGB array of bytes, or a PIL image."""


def _load_frame(image: ImageSource, name: str) -> Frame:
    if isinstance(image, Image.Image):
        image = np.asarray(image.convert("RGB"))
    if isinstance(image, np.ndarray):
        if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
            raise InputError(
                f"{name} is {image.dtype} of shape {image.shape}, not uint8 [height, width, RGB]."
            )
        return Frame.from_pixels(image)
    if not isinstance(image, bytes):
        with Path(name := str(image)).open("rb") as file:
            image = file.read(MAX_IMAGE_BYTES + 1)
    if len(image) > MAX_IMAGE_BYTES:
        raise InputError(f"{name} is over {MAX_IMAGE_BYTES >> 20} MiB, the limit for an image.")
    validate_image_and_get_size(name, image, MAX_IMAGE_PIXELS)
    return Frame.from_bytes(image)


def load_frame_history(images: ImageSource | Sequence[ImageSource]) -> tuple[Frame, ...]:
    """Return 1 to 4 `images`, oldest first, as 4 frames. The oldest is repeated as padding."""
    sources = (
        [images] if isinstance(images, str | Path | bytes | np.ndarray | Image.Image) else images
    )
    if not 1 <= len(sources) <= NUM_HISTORY_FRAMES:
        raise InputError(
            f"Give 1 to {NUM_HISTORY_FRAMES} images, oldest first, not {len(sources)}."
        )
    return pad_history(
        [_load_frame(image, f"Image {number}") for number, image in enumerate(sources, 1)]
    )
