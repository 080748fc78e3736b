"""Tasks for the waypoint policy alone: the gate's position is given, the obstacles are not."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from foresight_train.geometry.paths import Points
from foresight_train.utils.errors import InputError
from foresight_train.world.layout import PLAZA_HALF_WIDTH, Box, Gate, Mission, make_barrier
from foresight_train.world.missions import sample_detour_barrier, sample_start_pose
from foresight_train.world.robot import DynamicsConfig

ROUTE_LATERAL_OFFSETS = -2.5, -1.5, -0.5, 0.5, 1.5, 2.5
"""The leftward offset of each course route at its midpoint, in meters."""
BARRIER_GAP_POSITIONS = {"left-open": 1.5, "right-open": -2.5, "all-blocked": 1.0}
"""The y coordinate of the only gap in the course's barrier, by variant."""

_COURSE_LENGTH = 6.0
_WALKING_DYNAMICS = DynamicsConfig(walking_speed=0.5, walking_range=1.5)


def _make_barriers_with_gap(x: float, gap_y: float, width: float) -> list[Box]:
    return [make_barrier(x, gap_y + side * width / 2, side * PLAZA_HALF_WIDTH) for side in (-1, 1)]


def _sample_gap(width: float, rng: np.random.Generator) -> dict[str, Any]:
    x, gap_y = -rng.uniform(1.9, 2.6), rng.uniform(-1.5, 1.5)
    return {"barriers": _make_barriers_with_gap(x, gap_y, width)}


def _sample_detour(rng: np.random.Generator) -> dict[str, Any]:
    return {"barriers": [sample_detour_barrier(rng)]}


def _sample_slalom(rng: np.random.Generator) -> dict[str, Any]:
    side = rng.choice([-1, 1])
    barriers = [
        make_barrier(x, sign * rng.uniform(-0.2, 0.2), sign * PLAZA_HALF_WIDTH)
        for x, sign in ((-3.0, side), (-1.3, -side))
    ]
    return {"barriers": barriers}


def _sample_people(count: int, rng: np.random.Generator) -> dict[str, Any]:
    return {"people": [(-rng.uniform(1.2, 3.2), rng.uniform(-1.5, 1.5)) for _ in range(count)]}


def _sample_course(gap_y: float | None, rng: np.random.Generator) -> dict[str, Any]:
    start = -_COURSE_LENGTH, rng.uniform(-0.2, 0.2), rng.uniform(-0.1, 0.1)
    barriers = [] if gap_y is None else _make_barriers_with_gap(-_COURSE_LENGTH / 2, gap_y, 0.9)
    return {"start": start, "gates": [Gate(y=0)], "barriers": barriers}


def make_course_route(mission: Mission, lateral_offset: float, skew: float = 0) -> Points:
    """Return a [64, 2] arc from the start to the gate, in the world frame.

    Args:
        mission: A mission of a course task.
        lateral_offset: The arc's y coordinate at its midpoint, in meters.
        skew: The amplitude, in meters, of a lateral sine wave that shifts the apex along the arc.
    """
    progress = np.linspace(0, 1, 64)
    (x, y, _), (end, _) = mission.start, mission.destination
    phase = np.pi * progress
    offsets = (lateral_offset - y / 2) * np.sin(phase) + skew * np.sin(2 * phase)
    return np.column_stack([x + (end - x) * progress, y * (1 - progress) + offsets])


class Task(NamedTuple):
    """A sampler of `Mission` fields, with the dynamics to simulate."""

    sample_layout: Callable[[np.random.Generator], dict[str, Any]]
    dynamics_config: DynamicsConfig = DynamicsConfig()

    def sample_mission(self, rng: np.random.Generator) -> Mission:
        """Sample a single-gate mission. The fields from `sample_layout` override the defaults."""
        defaults: dict[str, Any] = {
            "start": sample_start_pose(rng),
            "gates": [Gate(y=rng.uniform(-1, 1))],
            "look": rng.integers(2**31),
        }
        fields = defaults | self.sample_layout(rng)
        return Mission(category="detours", goal="Reach the door", cue="", target=0, **fields)


TASKS = {
    "gap": Task(partial(_sample_gap, 1.2)),
    "narrow-gap": Task(partial(_sample_gap, 0.8)),
    "slippery-gap": Task(partial(_sample_gap, 1.2), DynamicsConfig(slip=0.2)),
    "detour": Task(_sample_detour),
    "slalom": Task(_sample_slalom),
    "crowd": Task(partial(_sample_people, 4)),
    "crossing": Task(partial(_sample_people, 3), _WALKING_DYNAMICS),
    "course": Task(partial(_sample_course, None)),
} | {
    f"course-{name}": Task(partial(_sample_course, gap_y))
    for name, gap_y in BARRIER_GAP_POSITIONS.items()
}


def get_task(name: str) -> Task:
    """Look up a task in `TASKS` by its case-insensitive `name`."""
    if name.lower() not in TASKS:
        raise InputError(f"There is no task '{name}'. Choose one of {', '.join(TASKS)}.")
    return TASKS[name.lower()]
