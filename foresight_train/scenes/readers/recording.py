"""A recording: a video or an image directory, with a separate pose file."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from foresight_train.scenes.log import (
    DEFAULT_FRAME_INTERVAL_SECONDS,
    ReadOptions,
    RobotLog,
    get_episode_name,
)
from foresight_train.scenes.pose_trajectory import Timestamps
from foresight_train.scenes.readers.image_files import list_image_files, read_image_files
from foresight_train.scenes.readers.pose_file import PoseRows, read_pose_file, to_epoch_seconds
from foresight_train.scenes.readers.video import VideoReader
from foresight_train.scenes.rig import Rig
from foresight_train.utils.errors import InputError

_VIDEO_SUFFIXES = (".mp4", ".mov", ".mkv", ".avi", ".webm")
_POSE_SUFFIXES = (".csv", ".tsv", ".tum", ".txt")
_DEFAULT_POSE_STEMS = ("poses", "groundtruth", "trajectory", "odometry")

_Alignment = tuple[Timestamps, Timestamps, str]
"""The pose timestamps, the image timestamps, and a description of the alignment method."""


def _find_pose_files(path: Path) -> list[Path]:
    """Find pose files with the recording's stem, or else with a default stem in its directory."""

    def find_files(directory: Path, stems: Sequence[str]) -> list[Path]:
        files = (directory / f"{stem}{suffix}" for stem in stems for suffix in _POSE_SUFFIXES)
        return [file for file in files if file.is_file()]

    if path.is_dir():
        return find_files(path.parent, [path.name]) or find_files(path, _DEFAULT_POSE_STEMS)
    video_count = sum(file.suffix.lower() in _VIDEO_SUFFIXES for file in path.parent.iterdir())
    default_stems = _DEFAULT_POSE_STEMS if video_count == 1 else ()
    return find_files(path.parent, [path.stem]) or find_files(path.parent, default_stems)


def _find_image_directory(path: Path) -> Path | None:
    candidates = filter(Path.is_dir, (path / name for name in (".", "images", "rgb", "frames")))
    return next(filter(list_image_files, candidates), None)


def _align_by_row(
    rows: PoseRows, frame_indices: Sequence[int], frame_times: Timestamps | None
) -> _Alignment | None:
    """Align by the `frame` column, or in order if there is exactly one row per image."""
    if rows.frame_indices is None and len(rows.poses) != len(frame_indices):
        return None
    row_frames = np.array(rows.frame_indices or frame_indices)
    if rows.timestamps is not None:
        times = rows.timestamps
    elif frame_times is not None:
        times = np.interp(row_frames, frame_indices, frame_times)
    else:
        times = row_frames * DEFAULT_FRAME_INTERVAL_SECONDS
    image_times = np.interp(frame_indices, row_frames, times, times[0] - 1, times[-1] + 1)
    method = "by the frame column" if rows.frame_indices else "one row to each frame"
    return times, image_times, method


def _align_video(rows: PoseRows, times: Timestamps, start_time: float | None) -> _Alignment | None:
    if start_time is not None and rows.timestamps is not None:
        return rows.timestamps, times + start_time, "by time, from --start-time"
    if alignment := _align_by_row(rows, range(len(times)), times):
        return alignment
    if rows.timestamps is not None and abs(rows.timestamps[0]) <= 1:
        return rows.timestamps, times, "by time, with the first frame at 0 s"
    return None


def _index_images_by_number(directory: Path) -> dict[float | int, Path]:
    """Key the images by the last number in their stems, in increasing order."""
    images: dict[float | int, Path] = {}
    for path in list_image_files(directory):
        if not (matches := re.findall(r"\d+(?:\.\d+)?", path.stem)):
            raise InputError(f"{path} has no frame number or timestamp in its name.")
        number = float(matches[-1]) if "." in matches[-1] else int(matches[-1])
        if images.setdefault(number, path) != path:
            raise InputError(f"{images[number]} and {path} have the same number.")
    return dict(sorted(images.items()))


class RecordingReader:
    """Reads a video or an image directory with its pose file. The rig must include `camera`."""

    def can_read(self, path: Path, options: ReadOptions) -> bool:
        if path.is_file():
            return path.suffix.lower() in _VIDEO_SUFFIXES
        return bool((options.poses or _find_pose_files(path)) and _find_image_directory(path))

    def open_log(self, path: Path, rig: Rig, options: ReadOptions) -> RobotLog:
        camera = rig.require_camera(path)
        pose_files = [Path(options.poses)] if options.poses else _find_pose_files(path)
        if len(pose_files) != 1:
            names = ", ".join(file.name for file in pose_files) or "none"
            raise InputError(f"{path} needs one pose file (found: {names}). Pass it with --poses.")
        rows = read_pose_file(pose_file := pose_files[0])
        if rows.frame_indices and (np.diff(rows.frame_indices) <= 0).any():
            raise InputError(f"{pose_file}: the frame column must be strictly increasing.")

        indices: Sequence[int]
        if directory := _find_image_directory(path):
            images = _index_images_by_number(directory)
            read_images = partial(read_image_files, list(images.values()))
            numbers, hint = np.array(list(images)), "name the images by their timestamps"
            if numbers.dtype.kind == "f" or numbers.min() > 1e8:
                indices, times = range(len(images)), to_epoch_seconds(numbers.astype(np.float64))
                if rows.timestamps is None:
                    alignment = _align_by_row(rows, indices, times)
                else:
                    alignment = rows.timestamps, times, "by the time in names"
            else:
                indices = numbers.tolist()
                alignment = _align_by_row(rows, indices, None)
        else:
            video, hint = VideoReader(path, str(path)), "pass --start-time"
            read_images, indices = partial(video.read_frames), range(len(video.timestamps))
            alignment = _align_video(rows, video.timestamps, options.start_time)
        if alignment is None:
            raise InputError(
                f"{path} has {len(indices)} frames and {pose_file} has {len(rows.poses)} poses, so "
                f"they cannot be paired. If no frame is missing, add a 'frame' column, or {hint}."
            )
        pose_times, image_times, method = alignment
        trajectory = rig.to_ground_trajectory(pose_times, rows.poses, camera, pose_file)
        episode, notes = get_episode_name(path), [f"Poses from {pose_file.name}, paired {method}."]
        return RobotLog(episode, camera, trajectory, indices, image_times, read_images, notes)
