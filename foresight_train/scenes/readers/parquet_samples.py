"""Foresight's Parquet samples: rows with a `video`, and a goal and a plan in `extra_info`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import parquet
from pydantic import BaseModel, Field

from foresight_train.geometry.paths import PlanRecord, to_plan
from foresight_train.scenes.frame import Frame, validate_image_and_get_size
from foresight_train.scenes.log import ReadOptions, get_episode_name
from foresight_train.scenes.readers.video import VideoReader
from foresight_train.scenes.rig import Rig
from foresight_train.scenes.scene import NUM_HISTORY_FRAMES, Scene, assign_split, pad_history
from foresight_train.utils.config import LabelSource, validate_record
from foresight_train.utils.errors import InputError

_IMAGE_SIGNATURES = (b"\xff\xd8", b"\x89PNG")


class _ExtraInfo(BaseModel):
    semantic_goal: str = Field(min_length=1)
    trace_pts: PlanRecord
    episode: str | None = None
    goal_author: LabelSource = "model"


def _read_frames(media: Any, directory: Path, location: str) -> list[bytes]:
    """Read encoded images from `media`: bytes, a path, a dict with either, or a list of those."""
    if isinstance(media, list):
        return [frame for item in media for frame in _read_frames(item, directory, location)]
    if isinstance(media, dict):
        value = next(filter(None, map(media.get, ("bytes", "video", "image", "path"))), None)
        return _read_frames(value, directory, location)
    if isinstance(media, str):
        if not (file := directory / media.removeprefix("file://")).is_file():
            raise InputError(f"{location}: {file} is missing.")
        media = file.read_bytes()
    if not isinstance(media, bytes):
        raise InputError(f"{location}: 'video' must contain images or a video, as bytes or paths.")
    if media.startswith(_IMAGE_SIGNATURES):
        validate_image_and_get_size(location, media)
        return [media]
    video = VideoReader(media, location)
    # One frame over the limit is enough for the caller to reject the video.
    indices = range(len(video.timestamps))[: NUM_HISTORY_FRAMES + 1]
    return [frame for _, frame in video.read_frames(indices)]


def _read_rows(path: Path) -> Iterator[dict[str, Any]]:
    try:
        file = parquet.ParquetFile(path)
        if missing := {"video", "extra_info"} - set(file.schema_arrow.names):
            raise InputError(f"{path} is not a file of RL samples: it has no '{min(missing)}'.")
        for batch in file.iter_batches(64, columns=["video", "extra_info"]):
            yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is corrupt or truncated: {error}") from None


class ParquetSampleReader:
    """Reads one scene per row.

    Rows without an `episode` share the file's episode, and so its split, because adjacent rows
    may be near duplicates.
    """

    def can_read(self, path: Path, options: ReadOptions) -> bool:
        return path.suffix.lower() == ".parquet" and path.is_file()

    def open_log(self, path: Path, rig: Rig, options: ReadOptions) -> Iterator[Scene]:
        for row_index, row in enumerate(_read_rows(path)):
            location = f"{path}, row {row_index}"
            info = validate_record(_ExtraInfo, row["extra_info"], location)
            frames = list(map(Frame.from_bytes, _read_frames(row["video"], path.parent, location)))
            if not 0 < len(frames) <= NUM_HISTORY_FRAMES:
                raise InputError(f"{location}: 'video' must have 1 to {NUM_HISTORY_FRAMES} frames.")
            episode = get_episode_name(path) + (f"/{info.episode}" if info.episode else "")
            yield Scene(
                episode=episode,
                frame=row_index,
                split=assign_split(episode),
                category="samples",
                history=pad_history(frames),
                goal=info.semantic_goal,
                goal_author=info.goal_author,
                trajectory=to_plan(info.trace_pts),
                path=None,
                camera=None,
            )
