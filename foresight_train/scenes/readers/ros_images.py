"""Converting ROS image messages to JPEG or PNG bytes."""

from typing import Any

import cv2
import numpy as np

from foresight_train.scenes.frame import to_jpeg
from foresight_train.utils.errors import InputError

# Bytes per pixel, and the conversion to BGR. OpenCV names a Bayer pattern by its second row.
_ENCODINGS: dict[str, tuple[int, int | None]] = {
    "bgr8": (3, None),
    "8uc3": (3, None),
    "rgb8": (3, cv2.COLOR_RGB2BGR),
    "bgra8": (4, cv2.COLOR_BGRA2BGR),
    "rgba8": (4, cv2.COLOR_RGBA2BGR),
    "mono8": (1, None),
    "8uc1": (1, None),
    "mono16": (2, None),
    "bayer_rggb8": (1, cv2.COLOR_BayerBG2BGR),
    "bayer_bggr8": (1, cv2.COLOR_BayerRG2BGR),
    "bayer_gbrg8": (1, cv2.COLOR_BayerGR2BGR),
    "bayer_grbg8": (1, cv2.COLOR_BayerGB2BGR),
    "yuv422": (2, cv2.COLOR_YUV2BGR_UYVY),
    "uyvy": (2, cv2.COLOR_YUV2BGR_UYVY),
    "yuv422_yuy2": (2, cv2.COLOR_YUV2BGR_YUY2),
    "yuyv": (2, cv2.COLOR_YUV2BGR_YUY2),
}


def encode_image_message(message: Any, name: str) -> bytes:
    """Return a CompressedImage's bytes, or encode a raw Image as JPEG. Errors include `name`."""
    if hasattr(message, "format"):
        return message.data.tobytes()
    if (encoding := message.encoding.lower()) not in _ENCODINGS:
        raise InputError(
            f"{name} has the encoding '{encoding}', not one of {', '.join(_ENCODINGS)}."
        )
    pixel_bytes, conversion = _ENCODINGS[encoding]
    height, row_bytes = message.height, message.width * pixel_bytes
    if not (0 < row_bytes <= message.step and 0 < len(message.data) == height * message.step):
        raise InputError(
            f"{name} is corrupt: its data length does not match its size and encoding."
        )
    pixels = message.data.reshape(height, -1)[:, :row_bytes].reshape(height, -1, pixel_bytes)
    if encoding == "mono16":
        pixels = pixels[:, :, 0 if message.is_bigendian else 1]
    pixels = np.ascontiguousarray(pixels)
    return to_jpeg(pixels if conversion is None else cv2.cvtColor(pixels, conversion))
