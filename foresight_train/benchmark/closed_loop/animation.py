"""Render a mission as a GIF, with the camera view beside a top-down map."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from foresight_train.benchmark.closed_loop.missions import MissionRollout, TrajectoryStep
from foresight_train.geometry.paths import Points
from foresight_train.geometry.poses import append_zero_height, make_planar_pose, to_world_frame_2d
from foresight_train.utils.files import atomic_write
from foresight_train.world.layout import (
    CAMERA,
    GATE_HALF_WIDTH,
    PERSON_RADIUS,
    PLAZA_HALF_WIDTH,
    ROBOT_RADIUS,
    Mission,
)
from foresight_train.world.render import render_view
from foresight_train.world.robot import STEP_SECONDS
from foresight_train.world.scenery import build_scenery

_WIDTH, _HEIGHT, _CAPTION_HEIGHT = 400, 240, 26
_PIXELS_PER_METER = _WIDTH / (2 * PLAZA_HALF_WIDTH)
_PLAN_COLOR, _EXPERT_COLOR, _DARK_COLOR = "#ffff33", "#56b4e9", "#1d2329"
_PAUSE_SECONDS = 1.2


def _to_map_pixels(points: Points | Sequence[Sequence[float]]) -> list[float]:
    """Convert world (x, y) in meters to a flat list of map pixel coordinates."""
    meters = np.reshape(points, (-1, 2))[:, ::-1]
    return (((PLAZA_HALF_WIDTH, 0.25) - meters) * _PIXELS_PER_METER).ravel().tolist()


def _to_map_box(x: float, y: float, half_depth: float, half_width: float) -> list[float]:
    return _to_map_pixels([(x + half_depth, y + half_width), (x - half_depth, y - half_width)])


def draw_map(mission: Mission) -> Image.Image:
    """Draw `mission` from above, with the wall at the top and the target gate in white."""
    image = Image.new("RGB", (_WIDTH, _HEIGHT), "#9a9895")
    draw = ImageDraw.Draw(image)
    draw.rectangle(_to_map_box(0.15, 0, 0.15, PLAZA_HALF_WIDTH), "#c8bca5")
    for index, gate in enumerate(mission.gates):
        color = "white" if index == mission.target else _DARK_COLOR
        draw.rectangle(_to_map_box(0.15, gate.y, 0.15, GATE_HALF_WIDTH), color)
    for boxes, color in (mission.lawns, "#46963c"), (mission.barriers, "#fa8214"):
        for box in boxes:
            draw.rectangle(_to_map_box(box.x, box.y, box.half_depth, box.half_width), color)
    for x, y in mission.people:
        draw.ellipse(_to_map_box(x, y, PERSON_RADIUS, PERSON_RADIUS), "#6e4478")
    return image


def _render_frame(steps: Sequence[TrajectoryStep], route: Points, caption: str) -> Image.Image:
    current = steps[-1]
    camera_image = render_view(build_scenery(current.mission), make_planar_pose(*current.pose))
    view = Image.fromarray(camera_image).resize((_WIDTH, _HEIGHT))
    map_image = draw_map(current.mission)
    draw = ImageDraw.Draw(map_image)
    draw.line(_to_map_pixels(route), _EXPERT_COLOR, 2)
    draw.point(_to_map_pixels(np.array([step.pose[:2] for step in steps])), _DARK_COLOR)
    if len(current.path):
        draw.line(_to_map_pixels(to_world_frame_2d(current.path, current.pose)), _PLAN_COLOR, 2)
        points, in_view = CAMERA.project_points(append_zero_height(current.path))
        if pixels := (points[in_view] * (_WIDTH, _HEIGHT)).ravel().tolist():
            ImageDraw.Draw(view).line(pixels, _PLAN_COLOR, 4)
    x, y, _ = current.pose
    draw.ellipse(_to_map_box(x, y, ROBOT_RADIUS, ROBOT_RADIUS), _DARK_COLOR)
    image = Image.new("RGB", (2 * _WIDTH + 4, _HEIGHT + _CAPTION_HEIGHT), "white")
    image.paste(view, (0, _CAPTION_HEIGHT))
    image.paste(map_image, (_WIDTH + 4, _CAPTION_HEIGHT))
    ImageDraw.Draw(image).text((6, 4), caption, _DARK_COLOR, ImageFont.load_default(15))
    return image


def write_animation(rollout: MissionRollout, path: Path) -> None:
    """Write `rollout` as a real-time GIF that pauses at each intervention and at the end."""
    steps, frames, durations = rollout.trajectory_steps, [], []
    for count, step in enumerate(steps, 1):
        is_last = count == len(steps)
        event = f"Intervention: {step.intervention}." if step.intervention else ""
        if is_last and rollout.robot.has_arrived:
            event = f"Arrived, with {len(rollout.interventions)} intervention(s)."
        caption = f"{step.mission.goal}.   {count * STEP_SECONDS:.1f} s   {event}"
        frames.append(_render_frame(steps[:count], rollout.expert_route, caption))
        durations.append(1000 * (_PAUSE_SECONDS if event or is_last else STEP_SECONDS))
    first, *rest = (frame.quantize(64, Image.Quantize.FASTOCTREE) for frame in frames)
    with atomic_write(path) as temporary_path:
        first.save(temporary_path, append_images=rest, duration=durations, loop=0)
