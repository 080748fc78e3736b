"""Importing logs and existing datasets into one new dataset."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from foresight_train.scenes.dataset import DatasetManifest, write_dataset
from foresight_train.scenes.log import LogReader, ReadOptions, RobotLog, get_episode_name
from foresight_train.scenes.readers.formats import find_sources
from foresight_train.scenes.rig import Rig, infer_rig_name, load_rig
from foresight_train.scenes.scene import Scene
from foresight_train.scenes.scene_extraction import extract_scenes
from foresight_train.utils.errors import InputError
from foresight_train.utils.logging import track_progress


@dataclass
class LogSummary:
    """The outcome of importing one source."""

    name: str
    is_raw_log: bool = False
    """False for a source that already contains scenes, such as a dataset."""
    rig: Rig | None = None
    """The rig that was applied to a raw log; None if the log contains its calibration."""
    scene_count: int = 0
    drop_counts: Counter[str] = field(default_factory=Counter)
    """The number of frames that did not become scenes, by reason."""
    notes: list[str] = field(default_factory=list)
    """The reader's automatic choices and warnings."""


@dataclass(frozen=True)
class ImportResult:
    """The return value of `import_logs`."""

    log_summaries: list[LogSummary]
    manifest: DatasetManifest
    is_rig_inferred: bool
    """Whether rigs were inferred from directory names, because `rig` was None."""


class _Importer:
    def __init__(self, rig: str | Path | None, options: ReadOptions) -> None:
        self._rig = rig
        self._options = options
        self._load_rig = cache(load_rig)
        self._episode_paths: dict[str, Path] = {}
        self.summaries: list[LogSummary] = []

    def _read_source(self, path: Path, reader: LogReader, summary: LogSummary) -> Iterator[Scene]:
        rig_name = self._rig or infer_rig_name(path)
        rig = self._load_rig(rig_name) if rig_name else Rig(name="log")
        log = reader.open_log(path, rig, self._options)
        if not isinstance(log, RobotLog):
            yield from log
            return
        with closing(log):
            if (first_path := self._episode_paths.setdefault(log.episode, path)) != path:
                raise InputError(f"{first_path} and {path} would both be episode '{log.episode}'.")
            summary.name, summary.notes = log.episode, log.notes
            summary.is_raw_log, summary.rig = True, rig if rig_name else None
            yield from extract_scenes(log, rig, summary.drop_counts)

    def iter_scenes(self, sources: dict[Path, LogReader]) -> Iterator[Scene]:
        episode_splits: dict[str, str] = {}
        live_frame_ids: dict[str, str] = {}
        for path, reader in track_progress(sources.items(), "Importing", len(sources)):
            self.summaries.append(summary := LogSummary(get_episode_name(path)))
            for scene in self._read_source(path, reader, summary):
                previous_frame_id = live_frame_ids.get(scene.id)
                split = episode_splits.setdefault(scene.episode, scene.split)
                if split != scene.split or previous_frame_id not in (None, scene.history[-1].id):
                    raise InputError(
                        f"{path}: an earlier source has another image or split for '{scene.id}'. "
                        "If they are different logs, rename one."
                    )
                if previous_frame_id:
                    summary.drop_counts["already in an earlier source"] += 1
                else:
                    live_frame_ids[scene.id] = scene.history[-1].id
                    summary.scene_count += 1
                    yield scene
        if not live_frame_ids:
            lines = ["No frame is usable. Dropped frames by reason:"]
            for log in self.summaries:
                counts = (f"{count} {reason}" for reason, count in log.drop_counts.most_common())
                lines += [f"{log.name}: {'; '.join(counts)}", *log.notes]
            raise InputError("\n".join(lines))


def import_logs(
    sources: str | Path | Sequence[str | Path],
    output_directory: str | Path,
    rig: str | Path | None = None,
    options: ReadOptions | None = None,
    readers: Sequence[str | LogReader] = (),
) -> ImportResult:
    """Extract scenes from every log under `sources` and write them as a new dataset.

    Args:
        sources: Logs, datasets, or directories to search recursively. Scenes from a dataset
            keep their ids, splits and goals.
        output_directory: The new dataset's directory, which must be absent or empty.
        rig: A preset name or a YAML file. If None, a log uses the preset that a parent
            directory is named after, or else the calibration in the log.
        options: Topics, a pose file or a start time, for ambiguous logs.
        readers: Custom readers, tried in order before the built-in ones. Each is a `LogReader`,
            or the `module:name` or `path/to/file.py:name` of a reader instance or class.

    Raises:
        InputError: A source is invalid or unrecognized, or no frame is usable.
    """
    options = options or ReadOptions()
    paths = map(Path, [sources] if isinstance(sources, str | Path) else sources)
    importer = _Importer(rig, options)
    scenes = importer.iter_scenes(find_sources(list(paths), options, readers))
    return ImportResult(importer.summaries, write_dataset(scenes, output_directory), not rig)
