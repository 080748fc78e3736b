"""Finding the logs under a path, and selecting a reader for each."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from foresight_train.scenes.dataset import DATASET_MANIFEST_FILENAME, SceneSet
from foresight_train.scenes.log import LogReader, ReadOptions
from foresight_train.scenes.readers.bag import BagReader
from foresight_train.scenes.readers.gnm import POSE_FILENAME, GnmReader
from foresight_train.scenes.readers.kitti import KittiReader
from foresight_train.scenes.readers.parquet_samples import ParquetSampleReader
from foresight_train.scenes.readers.recording import RecordingReader
from foresight_train.scenes.rig import Rig
from foresight_train.scenes.scene import Scene
from foresight_train.utils.errors import InputError
from foresight_train.utils.extensions import import_object


class DatasetReader:
    """Reads an existing dataset, so that an import can merge it."""

    def can_read(self, path: Path, options: ReadOptions) -> bool:
        return (path / DATASET_MANIFEST_FILENAME).is_file()

    def open_log(self, path: Path, rig: Rig, options: ReadOptions) -> list[Scene]:
        return SceneSet(path).scenes


def _load_reader(source: str | LogReader) -> LogReader:
    target = import_object(source) if isinstance(source, str) else source
    if not isinstance(target, LogReader):
        raise InputError(f"'{source}' is not a LogReader: it needs can_read and open_log methods.")
    return target() if isinstance(target, type) else target


def _walk_sources(
    path: Path, readers: Sequence[LogReader], options: ReadOptions, visited: set[Path]
) -> Iterator[tuple[Path, LogReader]]:
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if (resolved_path := path.resolve()) in visited:
        return
    visited.add(resolved_path)
    for reader in readers:
        if reader.can_read(path, options):
            yield path, reader
            return
    if path.is_dir():
        if (path / "0.jpg").exists():
            raise InputError(f"{path} has frames, but no {POSE_FILENAME} and no pose file.")
        for child in sorted(path.iterdir()):
            if not child.name.startswith("."):
                yield from _walk_sources(child, readers, options, visited)


def find_sources(
    sources: Sequence[Path], options: ReadOptions, custom_readers: Sequence[str | LogReader] = ()
) -> dict[Path, LogReader]:
    """Map every log and dataset under `sources` to the first reader that accepts it.

    `custom_readers` take priority over the built-in readers.
    """
    if not sources:
        raise InputError("Specify at least one log, or a directory of logs.")
    readers = list(map(_load_reader, custom_readers))
    readers += DatasetReader(), GnmReader(), BagReader(), KittiReader(), ParquetSampleReader()
    readers.append(RecordingReader())  # Last, because other formats also contain images.
    readers_by_path: dict[Path, LogReader] = {}
    for source in sources:
        root = Path(os.path.normpath(source.absolute()))
        if not (matches := dict(_walk_sources(root, readers, options, set()))):
            raise InputError(
                f"{source} contains no log in a known format: a ROS bag, a GNM/ViNT log, a KITTI "
                "sequence, a video or image directory with poses (see --poses), or Parquet "
                "samples. For another format, pass --reader MODULE:NAME."
            )
        readers_by_path |= matches
    recording_count = sum(isinstance(item, RecordingReader) for item in readers_by_path.values())
    # Without a recording, `options.poses` may be meant for a custom reader.
    if options.poses and recording_count != 1 and (recording_count or not custom_readers):
        raise InputError("--poses requires exactly one video or image directory.")
    return readers_by_path
