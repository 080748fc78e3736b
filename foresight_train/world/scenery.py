"""Converting a mission to colored quadrilaterals for the renderer."""

from dataclasses import dataclass

import numpy as np

from foresight_train.geometry.paths import Points
from foresight_train.world.layout import (
    GATE_HALF_WIDTH,
    PERSON_RADIUS,
    PLAZA_HALF_WIDTH,
    Box,
    Gate,
    Mission,
)
from foresight_train.world.missions import SIGN_COLORS

Color = tuple[int, ...]
Face = tuple[list[tuple[float, float, float]], Color]

_WHITE, _DARK, _ORANGE = (240, 240, 240), (30, 30, 38), (250, 130, 20)
_DOOR_HEIGHT, _WALL_HEIGHT, _EXTENT = 1.7, 2.6, 40.0


@dataclass(frozen=True)
class Scenery:
    """The faces of a mission, with one RGB color per face."""

    sky_color: Color
    corners: Points
    """[faces, 4, 3] world coordinates in drawing order: barriers and people last, back to front."""
    colors: list[Color]


def _make_wall(x: float, left: float, right: float, low: float, high: float, color: Color) -> Face:
    return [(x, left, low), (x, right, low), (x, right, high), (x, left, high)], color


def _make_floor(near: float, far: float, left: float, right: float, color: Color) -> Face:
    return [(near, left, 0), (near, right, 0), (far, right, 0), (far, left, 0)], color


def _build_gate(gate: Gate) -> list[Face]:
    def make_panel(half_width: float, low: float, high: float, color: Color) -> Face:
        return _make_wall(0, gate.y + half_width, gate.y - half_width, low, high, color)

    half = GATE_HALF_WIDTH
    faces = []
    if gate.sign:
        faces += [make_panel(half + 0.25, 0, _WALL_HEIGHT - 0.1, SIGN_COLORS[gate.sign])]
        faces += [make_panel(0.45, 2.0, 2.15, _WHITE)]
    faces.append(make_panel(half, 0, _DOOR_HEIGHT, _DARK))
    if gate.kind == "closed door":
        faces += [make_panel(half - 0.08, 0, _DOOR_HEIGHT - 0.08, (150, 95, 45))]
        faces += [make_panel(0.03, 0, _DOOR_HEIGHT, _DARK)]
    elif gate.kind == "stairs":
        for step in range(3):
            faces.append(make_panel(half, 0.45 * step, 0.45 * step + 0.22, _WHITE))
    elif gate.kind == "ramp":
        bottom = [(0.0, gate.y + half, 0.0), (0.0, gate.y - half, 0.0)]
        top = [(0.0, gate.y - half / 2, 1.3), (0.0, gate.y + half / 2, 1.3)]
        faces.append(([*bottom, *top], (120, 150, 175)))
    return faces


def _build_barrier(box: Box) -> list[Face]:
    edges = np.linspace(box.y - box.half_width, box.y + box.half_width, 11)
    faces = [
        _make_wall(box.x, edges[i], edges[i + 1], 0.15, 0.7, _WHITE if i % 2 else _ORANGE)
        for i in range(10)
    ]
    return faces + [_make_wall(box.x, y - 0.05, y + 0.05, 0, 0.75, _DARK) for y in edges[::5]]


def _build_person(x: float, y: float, shirt_color: Color) -> list[Face]:
    parts = [
        (0.14, 0, 0.75, (45, 50, 75)),
        (PERSON_RADIUS, 0.75, 1.35, shirt_color),
        (0.1, 1.35, 1.6, (215, 165, 130)),
    ]
    return [_make_wall(x, y + half, y - half, low, high, color) for half, low, high, color in parts]


def build_scenery(mission: Mission) -> Scenery:
    """Build the faces of `mission`, with colors jittered by the seed `mission.look`."""
    rng = np.random.default_rng(mission.look)

    def jitter_color(color: Color, max_shift: int = 12) -> Color:
        shift = rng.integers(-max_shift, max_shift + 1) + rng.integers(-6, 7, 3)
        return tuple(np.clip(color + shift, 0, 255).tolist())

    grass, edge = jitter_color((70, 150, 60)), PLAZA_HALF_WIDTH
    faces = [
        _make_floor(-_EXTENT, 0, _EXTENT, -_EXTENT, grass),
        _make_floor(-_EXTENT, 0, edge, -edge, jitter_color((135, 133, 130))),
    ]
    for lawn in mission.lawns:
        near, far = lawn.x - lawn.half_depth, lawn.x + lawn.half_depth
        left, right = lawn.y + lawn.half_width, lawn.y - lawn.half_width
        faces.append(_make_floor(near, far, left, right, grass))
    faces.append(_make_wall(0, _EXTENT, -_EXTENT, 0, _WALL_HEIGHT, jitter_color((200, 188, 165))))
    faces += [face for gate in mission.gates for face in _build_gate(gate)]
    objects = [(box.x, _build_barrier(box)) for box in mission.barriers]
    for x, y in mission.people:
        objects.append((x, _build_person(x, y, jitter_color((110, 100, 120), 40))))
    faces += [face for _, item in sorted(objects, key=lambda item: -item[0]) for face in item]
    corners, colors = zip(*faces, strict=True)
    return Scenery(jitter_color((170, 205, 240)), np.array(corners, dtype=np.float64), list(colors))
