"""Chat messages, independent of any model's template."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np

from foresight_train.geometry.overlay import OverlayStyle, Pixels, draw_plan
from foresight_train.geometry.paths import Points
from foresight_train.scenes.frame import Frame


@lru_cache(maxsize=128)
def _decode_resized_frame(frame: Frame, size: tuple[int, int]) -> Pixels:
    """A frame is decoded once for all the plans that are drawn on it. The result is read-only."""
    return frame.decode_pixels(size)


@dataclass(frozen=True)
class ImageRef:
    """A frame, a (width, height) and an optional plan, rendered on demand. It is hashable."""

    frame: Frame
    size: tuple[int, int]
    overlay: tuple[tuple[tuple[float, ...], ...], OverlayStyle] | None = None

    def with_plan(self, plan: Points, style: OverlayStyle) -> ImageRef:
        """Return this image with the [10, 2] `plan` drawn on it."""
        return ImageRef(self.frame, self.size, (tuple(map(tuple, plan.tolist())), style))

    def render_pixels(self) -> Pixels:
        """Return read-only [height, width, 3] RGB bytes."""
        image = _decode_resized_frame(self.frame, self.size)
        if self.overlay is None:
            return image
        plan, style = self.overlay
        return draw_plan(image, np.array(plan), style)


@dataclass(frozen=True)
class Message:
    """One chat message."""

    role: Literal["system", "user", "assistant"]
    text: str
    images: tuple[ImageRef, ...] = ()
    """These come before the text."""
