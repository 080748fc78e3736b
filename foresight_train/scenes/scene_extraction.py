"""Extracting scenes from a log. Frames are selected by pose, before any image is read."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from foresight_train.geometry.paths import Points, compute_arc_lengths, resample_polyline
from foresight_train.geometry.poses import to_body_frame
from foresight_train.scenes.frame import Frame, validate_image_and_get_size
from foresight_train.scenes.goals import generate_scripted_goal
from foresight_train.scenes.log import RobotLog
from foresight_train.scenes.rig import Rig
from foresight_train.scenes.scene import (
    NUM_HISTORY_FRAMES,
    NUM_PATH_POINTS,
    Scene,
    assign_split,
    pad_history,
)
from foresight_train.utils.errors import InputError

_STATIONARY_SECONDS, _STATIONARY_METERS = 0.25, 0.005
_JUMP_TOLERANCE_METERS = 0.1
"""Prevents timestamp jitter at high pose rates from being detected as a jump."""
_MAX_REVERSING_METERS = 0.05
_EPSILON, _SPACING_EPSILON = 1e-6, 1e-3
"""Tolerances, so that rounding differences between log formats do not change the selection."""


class FrameHistory:
    """A sliding window of frame indices that are at least `spacing` meters apart."""

    def __init__(self, spacing: float) -> None:
        self._spacing = spacing
        self._indices: list[int] = []
        self._position: Points | None = None

    def add_frame(self, index: int, position: Points) -> list[int]:
        """Record frame `index` at `position`, and return its padded history, oldest first."""
        history = [*self._indices[1 - NUM_HISTORY_FRAMES :], index]
        distance = math.inf if self._position is None else math.dist(position, self._position)
        if distance >= self._spacing - _SPACING_EPSILON:
            self._indices, self._position = history, position
        return list(pad_history(history))


@dataclass(frozen=True)
class _SceneSpec:
    history_indices: list[int]
    path: Points
    plan: Points


class _AlignedLog:
    """Aligns a log's images with its pose trajectory. Methods take an image index."""

    def __init__(self, log: RobotLog, rig: Rig) -> None:
        trajectory, self._log, self._rig = log.pose_trajectory, log, rig
        image_times, pose_times = log.image_timestamps, trajectory.timestamps
        self.poses = trajectory.interpolate_poses(image_times)
        self._pose_arc_lengths = compute_arc_lengths(trajectory.positions)
        self.arc_lengths = np.interp(image_times, pose_times, self._pose_arc_lengths)
        self._start_indices = np.searchsorted(pose_times, image_times + _EPSILON) - 1
        next_positions = trajectory.interpolate_positions(image_times + _STATIONARY_SECONDS)
        self._displacements = np.linalg.norm(next_positions - self.poses[:, :3, 3], axis=1)

        intervals, steps = np.diff(pose_times), np.diff(trajectory.positions, axis=0)
        forward = np.einsum("ni,ni->n", steps, trajectory.poses[:-1, :3, 0])
        max_steps = rig.top_speed * intervals + _JUMP_TOLERANCE_METERS
        self._gap_counts = _compute_prefix_sums(intervals > rig.longest_gap + _EPSILON)
        self._jump_counts = _compute_prefix_sums(np.diff(self._pose_arc_lengths) > max_steps)
        self._forward_distances = _compute_prefix_sums(forward)
        self.segment_ids = (self._gap_counts + self._jump_counts)[self._start_indices]
        """For each image, an id that changes at every clock gap and pose jump."""

    def has_pose(self, index: int) -> bool:
        times = self._log.pose_trajectory.timestamps
        return times[0] - _EPSILON <= self._log.image_timestamps[index] <= times[-1] + _EPSILON

    def get_drop_reason(self, index: int) -> str | None:
        start, end = self._start_indices[index], self._find_end_index(index)
        if end == len(self._pose_arc_lengths):
            return "log ends within the horizon"
        if self._gap_counts[end] > self._gap_counts[start]:
            return "clock gap"
        if self._jump_counts[end] > self._jump_counts[start]:
            return "pose jump"
        if self._displacements[index] < _STATIONARY_METERS:
            return "standing still"
        forward = self._forward_distances[start : end + 1]
        if (np.maximum.accumulate(forward) - forward).max() > _MAX_REVERSING_METERS:
            return "reversing"
        return None

    def compute_future_path(self, index: int) -> Points:
        pose, start = self.poses[index], self._start_indices[index]
        positions = self._log.pose_trajectory.positions[start + 1 : self._find_end_index(index) + 1]
        points = np.vstack([pose[:3, 3], positions])
        return resample_polyline(to_body_frame(points, pose), NUM_PATH_POINTS, self._rig.horizon)

    def _find_end_index(self, index: int) -> int:
        end_arc_length = self.arc_lengths[index] + self._rig.horizon - _EPSILON
        return int(self._pose_arc_lengths.searchsorted(end_arc_length))


def _compute_prefix_sums(values: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], values.cumsum()])


def _select_scenes(log: RobotLog, rig: Rig, drop_counts: Counter[str]) -> Iterator[_SceneSpec]:
    aligned = _AlignedLog(log, rig)
    history, segment_id = FrameHistory(rig.history_spacing), 0
    last_arc_length = last_time = -math.inf
    for index, time in enumerate(log.image_timestamps):
        if not aligned.has_pose(index) or time <= last_time:
            drop_counts["clock gap" if aligned.has_pose(index) else "no pose at that time"] += 1
            continue
        last_time = time
        if aligned.segment_ids[index] != segment_id:
            history, segment_id = FrameHistory(rig.history_spacing), aligned.segment_ids[index]
        history_indices = history.add_frame(index, aligned.poses[index, :3, 3])
        if reason := aligned.get_drop_reason(index):
            drop_counts[reason] += 1
        elif aligned.arc_lengths[index] - last_arc_length < rig.scene_spacing - _SPACING_EPSILON:
            drop_counts["within scene_spacing of the last scene"] += 1
        else:
            path = aligned.compute_future_path(index)
            if (plan := log.camera.project_path_to_plan(path)) is None:
                drop_counts["path out of view"] += 1
            else:
                last_arc_length = aligned.arc_lengths[index]
                yield _SceneSpec(history_indices, path, plan)


def _validate_frame(log: RobotLog, name: str, encoded: bytes) -> Frame:
    (width, height), camera = validate_image_and_get_size(name, encoded), log.camera
    if not math.isclose(width / height, camera.width / camera.height, rel_tol=0.01):
        raise InputError(
            f"{name} is {width}x{height}, but the calibration is for "
            f"{camera.width}x{camera.height}, a different aspect ratio. Pass a matching --rig."
        )
    return Frame.from_bytes(encoded)


def extract_scenes(log: RobotLog, rig: Rig, drop_counts: Counter[str]) -> Iterator[Scene]:
    """Yield a scene for each usable frame, and count the others in `drop_counts` by reason.

    Each image is read at most once, and released after the last scene that uses it.
    """
    specs = list(_select_scenes(log, rig, drop_counts))
    reference_counts = Counter(index for spec in specs for index in spec.history_indices)
    required_indices = sorted(reference_counts)
    images = zip(required_indices, log.read_images(required_indices), strict=True)
    frames: dict[int, Frame] = {}
    for spec in specs:
        while spec.history_indices[-1] not in frames:
            index, named_image = next(images)
            frames[index] = _validate_frame(log, *named_image)
        yield Scene(
            episode=log.episode,
            frame=log.frame_indices[spec.history_indices[-1]],
            split=assign_split(log.episode),
            category=rig.name,
            history=tuple(frames[index] for index in spec.history_indices),
            goal=generate_scripted_goal(spec.path),
            goal_author="script",
            trajectory=spec.plan,
            path=spec.path,
            camera=log.camera,
        )
        reference_counts.subtract(spec.history_indices)
        frames = {index: frame for index, frame in frames.items() if reference_counts[index]}
