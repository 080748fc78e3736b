"""The `Scene` record, which is the input of every training and evaluation stage."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from foresight_train.geometry.camera import Camera
from foresight_train.geometry.overlay import OverlayStyle, draw_plan
from foresight_train.geometry.paths import Points
from foresight_train.scenes.frame import Frame
from foresight_train.utils.config import LabelSource

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = ("train", "validation", "test")

NUM_HISTORY_FRAMES = 4
NUM_PATH_POINTS = 25


@dataclass(frozen=True, eq=False)
class Scene:
    """One example: a frame history, a goal and the expert's plan.

    A notebook displays a scene as its live frame with the expert's plan drawn on it.
    """

    episode: str
    """The id of the source log, usually `PARENT/NAME`."""
    frame: int
    """The index of the live frame in its log."""
    split: Split
    category: str
    """The group for per-category metrics: a rig name, or a mission category."""
    history: tuple[Frame, ...]
    """`NUM_HISTORY_FRAMES` frames, oldest first. The last is the live frame."""
    goal: str
    goal_author: LabelSource
    trajectory: Points
    """[10, 2]: the expert's plan in normalized image coordinates of the live frame."""
    path: Points | None
    """[25, 3]: the expert's path in meters in the body frame, including parts out of view."""
    camera: Camera | None
    """None, like `path`, if the source contains only the image-space plan."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """Optional annotations. A dataset stores three keys, each present only if not empty:
    `cue` (the visual cue that determines the route), `facts` ((question, answer) pairs about
    the live frame) and `world` (the simulator's `WorldState` as JSON)."""

    @property
    def id(self) -> str:
        """The unique id, `EPISODE/FRAME`."""
        return f"{self.episode}/{self.frame}"

    def __repr__(self) -> str:
        return f"Scene(id={self.id!r}, split={self.split!r}, goal={self.goal!r})"

    def _repr_png_(self) -> bytes:
        image = draw_plan(self.history[-1].decode_pixels(), self.trajectory, OverlayStyle())
        return Frame.from_pixels(image).read_bytes()


def pad_history[T](frames: Sequence[T]) -> tuple[T, ...]:
    """Return the last `NUM_HISTORY_FRAMES` of `frames`, left-padded with `frames[0]`."""
    return (*[frames[0]] * (NUM_HISTORY_FRAMES - len(frames)), *frames[-NUM_HISTORY_FRAMES:])


def assign_split(episode: str) -> Split:
    """Hash `episode` to a split: 70% train, 10% validation, 20% test.

    Only the last path component is hashed, so adding logs, or copying a log to another
    directory, never moves it to another split.
    """
    name = episode.rpartition("/")[2]
    quantile = int.from_bytes(hashlib.sha256(name.encode()).digest()[:8]) / 2**64
    return "train" if quantile < 0.7 else "validation" if quantile < 0.8 else "test"
