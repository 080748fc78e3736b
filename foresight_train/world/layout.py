"""A mission's geometry, in meters. The wall is the line x = 0, and the robot starts at x < 0."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from foresight_train.geometry.camera import Camera, Mount
from foresight_train.geometry.paths import Points
from foresight_train.utils.config import Config

Category = Literal["signs", "detours", "structure"]
CATEGORIES: tuple[Category, ...] = ("signs", "detours", "structure")
GateKind = Literal["open door", "closed door", "ramp", "stairs"]

CAMERA = Camera(
    width=160, height=96, fx=80, fy=80, cx=79.5, cy=47.5, mount=Mount(height=1.2, pitch=12)
)
PLAZA_HALF_WIDTH = 4.5
GATE_HALF_WIDTH = 0.7
ROBOT_RADIUS = 0.2
PERSON_RADIUS = 0.2
PERSONAL_SPACE = 0.7
"""The radius around a person's center that a route should avoid."""
ARRIVAL_RADIUS = 0.6


class Box(Config):
    """An axis-aligned rectangle on the ground."""

    x: float
    """The center's x coordinate."""
    y: float
    """The center's y coordinate."""
    half_depth: float
    """Half the extent along x."""
    half_width: float
    """Half the extent along y."""

    def compute_distance(self, points: Points) -> NDArray[np.float64]:
        """Return the distance from [..., 2] `points` to the rectangle; 0 inside it."""
        excess = np.abs(points - (self.x, self.y)) - (self.half_depth, self.half_width)
        return np.linalg.norm(np.maximum(excess, 0), axis=-1)


def make_barrier(x: float, start_y: float, end_y: float) -> Box:
    """Return a barrier at `x`, parallel to the wall, between `start_y` and `end_y`."""
    center, width = (start_y + end_y) / 2, abs(start_y - end_y)
    return Box(x=x, y=center, half_depth=0.1, half_width=width / 2)


class Gate(Config):
    """An entrance in the wall."""

    y: float
    """The center's position along the wall."""
    kind: GateKind = "open door"
    """The gate's appearance."""
    sign: str = ""
    """The destination named on its sign; empty without a sign."""


class Mission(Config):
    """A goal, a start pose and the layout of the plaza."""

    category: Category
    """The type of cue that determines the route."""
    goal: str
    """The instruction for the planner."""
    cue: str
    """A description of the visual cue, for scripted critiques."""
    start: tuple[float, float, float]
    """The robot's initial (x, y, yaw)."""
    gates: tuple[Gate, ...]
    """The target gate and any distractors."""
    target: int
    """The index in `gates` of the gate that satisfies the goal."""
    barriers: tuple[Box, ...] = ()
    """Solid obstacles."""
    lawns: tuple[Box, ...] = ()
    """Traversable areas that a route should avoid."""
    people: tuple[tuple[float, float], ...] = ()
    """Each person's (x, y)."""
    look: int = 0
    """The random seed of the colors, which are independent of the route."""

    @property
    def destination(self) -> Points:
        """The (x, y) just in front of the target gate."""
        return np.array([-ROBOT_RADIUS - 0.1, self.gates[self.target].y])

    def compute_lawn_distance(self, points: Points) -> NDArray[np.float64]:
        """Return the distance from [..., 2] `points` to the nearest lawn, or infinity."""
        return _reduce_min(points, [lawn.compute_distance(points) for lawn in self.lawns])

    def compute_person_distance(self, points: Points) -> NDArray[np.float64]:
        """Return the distance from [..., 2] `points` to the nearest person, or infinity."""
        return _reduce_min(points, [np.linalg.norm(points - xy, axis=-1) for xy in self.people])

    def compute_clearance(self, points: Points) -> NDArray[np.float64]:
        """Return the gap from a robot at `points` to the nearest obstacle; negative on contact."""
        distances = [barrier.compute_distance(points) for barrier in self.barriers]
        distances += [self.compute_person_distance(points) - PERSON_RADIUS]
        distances += [PLAZA_HALF_WIDTH - np.abs(points[..., 1])]
        return _reduce_min(points, distances) - ROBOT_RADIUS


def _reduce_min(points: Points, distances: list[NDArray[np.float64]]) -> NDArray[np.float64]:
    return np.min(distances, axis=0) if distances else np.full(points.shape[:-1], np.inf)


class WorldState(Config):
    """The simulator state in `scene.metadata["world"]`, sufficient to evaluate any plan."""

    mission: Mission
    """The scene's mission."""
    pose: tuple[float, float, float]
    """The robot's (x, y, yaw) at the live frame."""
