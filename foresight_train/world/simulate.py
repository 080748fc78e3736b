"""Generating a dataset from the expert's routes in the simulator."""

from collections.abc import Iterator
from itertools import chain, count, islice
from pathlib import Path

import numpy as np
from pydantic import Field, NonNegativeInt

from foresight_train.geometry.paths import Points, compute_arc_lengths, resample_polyline
from foresight_train.geometry.poses import Pose, append_zero_height, make_planar_pose, to_body_frame
from foresight_train.scenes.dataset import DatasetManifest, write_dataset
from foresight_train.scenes.frame import Frame
from foresight_train.scenes.scene import NUM_PATH_POINTS, SPLITS, Scene, Split
from foresight_train.scenes.scene_extraction import FrameHistory
from foresight_train.utils.config import Config
from foresight_train.utils.logging import track_progress
from foresight_train.world.layout import CAMERA, Mission, WorldState
from foresight_train.world.missions import sample_mission
from foresight_train.world.render import render_view
from foresight_train.world.scenery import build_scenery

_SCENE_SPACING = 1.06


class WorldConfig(Config):
    """The size of a simulated dataset."""

    train: NonNegativeInt = 1000
    """The number of training scenes."""
    validation: NonNegativeInt = 100
    """The number of validation scenes."""
    test: NonNegativeInt = 300
    """The number of test scenes."""
    scenes_per_mission: int = Field(3, ge=1, le=3)
    """Scenes per mission: one at the start, then one every 1.06 m along the route."""


def _build_facts(mission: Mission, pose: Pose) -> tuple[tuple[str, str], ...]:
    """Return a (question, image coordinates) pair for each visible landmark, for any goal."""
    landmarks = {gate.sign or gate.kind: (0.0, gate.y) for gate in mission.gates}
    for box in mission.barriers:
        landmarks["barrier"] = box.x, box.y - np.sign(box.y) * box.half_width
    positions = append_zero_height(np.array(list(landmarks.values())))
    points, in_view = CAMERA.project_points(to_body_frame(positions, pose))
    return tuple(
        (f"Locate the {name}", f"[{x:.2f},{y:.2f}]")
        for name, (x, y), is_visible in zip(landmarks, points, in_view, strict=True)
        if is_visible
    )


def _compute_scene_poses(mission: Mission, route: Points, scene_count: int) -> Points:
    """Return [scene_count, 3] (x, y, yaw) poses, `_SCENE_SPACING` meters apart along `route`."""
    arc_lengths = compute_arc_lengths(route)
    tangents = np.gradient(route, axis=0)
    planar_poses = np.column_stack([route, np.arctan2(tangents[:, 1], tangents[:, 0])])
    planar_poses[0] = mission.start
    distances = _SCENE_SPACING * np.arange(scene_count)
    return np.column_stack([np.interp(distances, arc_lengths, axis) for axis in planar_poses.T])


def _iter_scenes(seed: int, split: Split, mission_id: int, scene_count: int) -> Iterator[Scene]:
    mission, expert = sample_mission(np.random.default_rng([seed, SPLITS.index(split), mission_id]))
    scenery = build_scenery(mission)
    route = expert.compute_route(np.array(mission.start[:2]))
    planar_poses = _compute_scene_poses(mission, route, scene_count)
    poses = make_planar_pose(*planar_poses.T)
    frames = [Frame.from_pixels(render_view(scenery, pose)) for pose in poses]
    frame_history = FrameHistory(spacing=0)
    for frame_index, (planar_pose, pose) in enumerate(zip(planar_poses, poses, strict=True)):
        history = frame_history.add_frame(frame_index, planar_pose[:2])
        route = append_zero_height(expert.compute_route(planar_pose[:2]))
        path = resample_polyline(to_body_frame(route, pose), NUM_PATH_POINTS)
        if (plan := CAMERA.project_path_to_plan(path)) is not None:
            state = WorldState(mission=mission, pose=tuple(planar_pose)).model_dump_json()
            metadata = {"cue": mission.cue, "facts": _build_facts(mission, pose), "world": state}
            yield Scene(
                episode=f"plaza-{seed}/{split}-{mission_id}",
                frame=frame_index,
                split=split,
                category=mission.category,
                history=tuple(frames[index] for index in history),
                goal=mission.goal,
                goal_author="script",
                trajectory=plan,
                path=path,
                camera=CAMERA,
                metadata={key: value for key, value in metadata.items() if value},
            )


def iter_simulated_scenes(config: WorldConfig, seed: int = 0) -> Iterator[Scene]:
    """Yield the scenes of every split. A mission is seeded by `seed`, its split and its index."""
    for split in SPLITS:
        missions = (_iter_scenes(seed, split, i, config.scenes_per_mission) for i in count())
        yield from islice(chain.from_iterable(missions), getattr(config, split))


def simulate_dataset(
    config: WorldConfig, output_directory: str | Path, seed: int = 0
) -> DatasetManifest:
    """Write the scenes of `iter_simulated_scenes` to a new dataset, and return its manifest."""
    total = config.train + config.validation + config.test
    scenes = track_progress(iter_simulated_scenes(config, seed), "Simulating", total)
    return write_dataset(scenes, output_directory)
