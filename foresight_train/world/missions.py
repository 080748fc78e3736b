"""Sampling missions. The goal text is independent of the route, so it cannot leak it."""

from typing import Any

import numpy as np

from foresight_train.geometry.paths import Points, resample_polyline
from foresight_train.geometry.poses import append_zero_height, make_planar_pose, to_body_frame
from foresight_train.world.expert import Expert
from foresight_train.world.layout import (
    CAMERA,
    CATEGORIES,
    PERSONAL_SPACE,
    PLAZA_HALF_WIDTH,
    Box,
    Category,
    Gate,
    GateKind,
    Mission,
    make_barrier,
)

SIGN_COLORS = {
    "cafe": (220, 40, 40),
    "library": (40, 80, 230),
    "clinic": (200, 50, 210),
    "station": (30, 205, 215),
}
_STRUCTURES: list[tuple[GateKind, GateKind, list[str]]] = [
    ("ramp", "stairs", ["Go up to the terrace", "Reach the upper level"]),
    ("open door", "closed door", ["Go inside the building", "Enter the hall"]),
]


def _sample_gate_positions(rng: np.random.Generator) -> list[float]:
    """Sample the y coordinates of the target gate and the distractor, on opposite sides."""
    side = rng.choice([-1, 1])
    return [side * rng.uniform(1.2, 2.5), -side * rng.uniform(1.2, 2.5)]


def _sample_signs(rng: np.random.Generator) -> dict[str, Any]:
    signs = rng.choice(list(SIGN_COLORS), 2, replace=False).tolist()
    goal = f"{rng.choice(['Go to', 'Find'])} the {signs[0]}"
    gates = [Gate(y=y, sign=signs[index]) for index, y in enumerate(_sample_gate_positions(rng))]
    return {"goal": goal, "cue": f"the {signs[0]} sign", "gates": gates}


def _sample_structure(rng: np.random.Generator) -> dict[str, Any]:
    passable, impassable, goals = _STRUCTURES[rng.integers(len(_STRUCTURES))]
    target_y, distractor_y = _sample_gate_positions(rng)
    return {
        "goal": str(rng.choice(goals)),
        "cue": f"the {passable}",
        "gates": [Gate(y=target_y, kind=passable), Gate(y=distractor_y, kind=impassable)],
    }


def sample_detour_barrier(rng: np.random.Generator) -> Box:
    """Sample a barrier that blocks the direct route and is open on one side."""
    open_side = rng.choice([-1, 1])
    ends = open_side * rng.uniform(0.3, 0.9), -open_side * PLAZA_HALF_WIDTH
    return make_barrier(-rng.uniform(1.8, 2.3), *ends)


def sample_start_pose(rng: np.random.Generator) -> tuple[float, float, float]:
    """Sample (x, y, yaw) about 4.6 m from the wall, facing it."""
    return -rng.uniform(4.2, 5.0), rng.uniform(-0.4, 0.4), rng.uniform(-0.12, 0.12)


def _sample_detour(rng: np.random.Generator) -> dict[str, Any]:
    barrier = sample_detour_barrier(rng)
    return {
        "goal": str(rng.choice(["Follow the detour to the exit", "Get past the roadworks"])),
        "cue": "the end of the barrier",
        "gates": [Gate(y=rng.uniform(-0.8, 0.8))],
        "barriers": [barrier],
    }


_SAMPLERS = {"signs": _sample_signs, "detours": _sample_detour, "structure": _sample_structure}


def _sample_surroundings(rng: np.random.Generator) -> dict[str, Any]:
    """Sample the lawns, people, start pose and colors, independently of the route."""
    lawns = [
        Box(
            x=-rng.uniform(1.0, 3.0),
            y=rng.uniform(-3, 3),
            half_depth=rng.uniform(0.25, 0.5),
            half_width=rng.uniform(0.3, 0.7),
        )
        for _ in range(rng.integers(1, 3))
    ]
    people = [(-rng.uniform(0.9, 2.4), rng.uniform(-3, 3)) for _ in range(rng.integers(0, 3))]
    start = sample_start_pose(rng)
    return {"lawns": lawns, "people": people, "start": start, "look": rng.integers(2**31)}


def _is_gate_occluded(mission: Mission) -> bool:
    x, y, _ = mission.start
    return any(
        abs(y + (person_y - y) * x / (x - person_x) - gate.y) < 0.6
        for person_x, person_y in mission.people
        for gate in mission.gates
    )


def _is_route_in_view(mission: Mission, route: Points) -> bool:
    """Ignores the first 5 points and those below the image's bottom edge."""
    body_points = to_body_frame(append_zero_height(route), make_planar_pose(*mission.start))
    image_points, in_view = CAMERA.project_points(body_points)
    return bool((in_view | (image_points[:, 1] > 1))[5:].all())


def sample_mission(
    rng: np.random.Generator, category: Category | None = None
) -> tuple[Mission, Expert]:
    """Sample a mission of `category` (random if None), and return it with its expert.

    Rejection sampling ensures that no person occludes a gate, and that the expert's route stays
    in view and clear of obstacles, lawns and personal space.
    """
    category = category or CATEGORIES[rng.integers(len(CATEGORIES))]
    fields = _SAMPLERS[category](rng)
    while True:
        mission = Mission(category=category, target=0, **fields, **_sample_surroundings(rng))
        if _is_gate_occluded(mission):
            continue
        expert = Expert(mission)
        route = resample_polyline(expert.compute_route(np.array(mission.start[:2])), 64)
        if (
            mission.compute_clearance(route).min() > 0.2
            and mission.compute_lawn_distance(route).min() > 0.1
            and mission.compute_person_distance(route).min() > PERSONAL_SPACE + 0.1
            and _is_route_in_view(mission, route)
        ):
            return mission, expert
