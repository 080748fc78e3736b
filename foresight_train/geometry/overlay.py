"""Drawing a plan on an image. Training and inference share this rendering."""

import cv2
import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt, PositiveInt

from foresight_train.geometry.paths import Points
from foresight_train.utils.config import Config

Pixels = NDArray[np.uint8]
"""[height, width, RGB]."""

SUBPIXEL_BITS = 4


class OverlayStyle(Config):
    """The appearance of a plan in the images that a model receives."""

    colour: tuple[int, int, int] = (255, 255, 51)
    """The RGB color of the line and the waypoints."""
    line_width: PositiveInt = 2
    """The line width in pixels."""
    dot_radius: NonNegativeInt = 3
    """The waypoint radius in pixels."""


def to_subpixels(pixels: Points) -> NDArray[np.int32]:
    """Convert to OpenCV's fixed-point coordinates, for drawing with `shift=SUBPIXEL_BITS`."""
    return np.rint(pixels * 2**SUBPIXEL_BITS).astype(np.int32)


def draw_plan(image: Pixels, plan: Points, style: OverlayStyle) -> Pixels:
    """Return a copy of `image` with `plan`, in normalized image coordinates, drawn on it."""
    canvas = image.copy()
    points = to_subpixels(plan * [image.shape[1] - 1, image.shape[0] - 1])
    cv2.polylines(
        canvas, [points], False, style.colour, style.line_width, cv2.LINE_AA, SUBPIXEL_BITS
    )
    radius = style.dot_radius << SUBPIXEL_BITS
    for point in points.tolist():
        cv2.circle(canvas, point, radius, style.colour, cv2.FILLED, cv2.LINE_AA, SUBPIXEL_BITS)
    return canvas
