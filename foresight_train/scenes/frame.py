"""Camera images, stored in their original encoding and decoded on demand."""

import hashlib
import io
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import cv2
import numpy as np
from PIL import Image

from foresight_train.geometry.overlay import Pixels
from foresight_train.utils.errors import InputError

JPEG_QUALITY = 95


@dataclass(frozen=True)
class Frame:
    """A JPEG or PNG image. Frames with equal content compare equal."""

    id: str
    """A hash of the content."""
    read_bytes: Callable[[], bytes] = field(compare=False, repr=False)
    """Returns the encoded image, which may still be on disk."""

    @classmethod
    def from_bytes(cls, encoded: bytes) -> Self:
        """Wrap JPEG or PNG bytes without validating them."""
        return cls(hashlib.sha256(encoded).hexdigest()[:32], lambda: encoded)

    @classmethod
    def from_pixels(cls, pixels: Pixels) -> Self:
        """Encode RGB `pixels` losslessly, as PNG."""
        encoded = io.BytesIO()
        Image.fromarray(pixels).save(encoded, "PNG", compress_level=1)
        return cls.from_bytes(encoded.getvalue())

    def decode_pixels(self, size: tuple[int, int] | None = None) -> Pixels:
        """Decode to RGB, resized to `size` (width, height) if given.

        The image is never cropped, so normalized plan coordinates remain valid.
        """
        image: Image.Image = Image.open(io.BytesIO(self.read_bytes()))
        if image.mode == "I;16":  # convert("RGB") would saturate 16-bit values.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        image = image.convert("RGB")
        return np.asarray(image if size is None else image.resize(size, Image.Resampling.BICUBIC))


def validate_image_and_get_size(
    name: str, encoded: bytes, max_pixels: float = math.inf
) -> tuple[int, int]:
    """Check that `encoded` is a complete JPEG or PNG image, and return its (width, height).

    Raises:
        InputError: It is invalid or has over `max_pixels` pixels. The message includes `name`.
    """
    try:
        image = Image.open(io.BytesIO(encoded), formats=("JPEG", "PNG"))
        width, height = size = image.size
        if width * height > max_pixels:
            raise InputError(f"{name} is {width}x{height}, over {max_pixels / 1e6:g} megapixels.")
        image.draft("L", (1, 1))  # Decodes a JPEG at 1/8 scale, which still reads every byte.
        image.load()
    except Image.UnidentifiedImageError:
        raise InputError(f"{name} is not a JPEG or PNG image.") from None
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{name} cannot be decoded: {error}") from None
    return size


def to_jpeg(bgr: np.ndarray) -> bytes:
    """Encode a raw or video frame (BGR or grayscale) as JPEG, for storage."""
    return cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1].tobytes()
