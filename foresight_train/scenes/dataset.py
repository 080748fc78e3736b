"""The on-disk dataset: a `datasets.DatasetDict` with a scene table and a frame table."""

import hashlib
import json
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from datasets.arrow_writer import ArrowWriter

from foresight_train.geometry.camera import Camera
from foresight_train.scenes.frame import Frame
from foresight_train.scenes.scene import SPLITS, Scene, Split
from foresight_train.utils.config import Config, read_manifest
from foresight_train.utils.errors import InputError
from foresight_train.utils.files import atomic_write, check_output_path_is_empty

FORMAT_VERSION = 1
DATASET_MANIFEST_FILENAME = "foresight-data.json"

_TEXT = datasets.Value("string")
_POINTS = datasets.List(datasets.List(datasets.Value("float64")))
_SCALAR_COLUMNS = ("episode", "frame", "split", "category", "goal", "goal_author")
_METADATA_COLUMNS = ("cue", "facts", "world")
_SCENE_FEATURES = datasets.Features(
    dict.fromkeys(("id", *_SCALAR_COLUMNS, "cue", "world", "camera"), _TEXT)
    | {
        "frame": datasets.Value("int64"),
        "history": datasets.List(_TEXT),
        "facts": datasets.List(datasets.List(_TEXT)),
        "trajectory": _POINTS,
        "path": _POINTS,
    }
)
_FRAME_FEATURES = datasets.Features({"id": _TEXT, "image": datasets.Image()})


class DatasetManifest(Config):
    """The contents of a dataset's `foresight-data.json`."""

    version: int
    """The format version."""
    fingerprint: str
    """A hash of every scene and frame."""
    scenes: dict[Split, int]
    """The number of scenes in each split."""
    frames: int
    """The number of distinct frames."""


def _to_row(scene: Scene) -> dict[str, Any]:
    if unknown_keys := scene.metadata.keys() - _METADATA_COLUMNS:
        raise InputError(
            f"Scene {scene.id} has the metadata key '{min(unknown_keys)}', but a dataset stores "
            f"only {', '.join(_METADATA_COLUMNS)}."
        )
    # The key order is part of the dataset's fingerprint.
    return {name: getattr(scene, name) for name in ("id", *_SCALAR_COLUMNS)} | {
        "cue": scene.metadata.get("cue", ""),
        "world": scene.metadata.get("world", ""),
        "camera": scene.camera and scene.camera.model_dump_json(),
        "history": [frame.id for frame in scene.history],
        "facts": list(map(list, scene.metadata.get("facts", ()))),
        "trajectory": scene.trajectory.tolist(),
        "path": None if scene.path is None else scene.path.tolist(),
    }


def _from_row(
    row: dict[str, Any], frames: dict[str, Frame], parse_camera: Callable[[str], Camera]
) -> Scene:
    row["facts"] = tuple(map(tuple, row["facts"]))
    return Scene(
        **{name: row[name] for name in _SCALAR_COLUMNS},
        camera=row["camera"] and parse_camera(row["camera"]),
        history=tuple(frames[frame_id] for frame_id in row["history"]),
        trajectory=np.array(row["trajectory"]),
        path=row["path"] and np.array(row["path"]),
        metadata={name: row[name] for name in _METADATA_COLUMNS if row[name]},
    )


def _write_tables(scenes: Iterable[Scene], directory: str) -> DatasetManifest:
    frame_ids: set[str] = set()
    scene_counts: Counter[Split] = Counter()
    fingerprint = hashlib.sha256()
    open_writer = partial(ArrowWriter, writer_batch_size=16)
    with (
        open_writer(features=_SCENE_FEATURES, path=f"{directory}/scenes") as scene_writer,
        open_writer(features=_FRAME_FEATURES, path=f"{directory}/frames") as frame_writer,
    ):
        for scene in scenes:
            row = _to_row(scene)
            scene_writer.write(row)
            fingerprint.update(json.dumps(row).encode())
            scene_counts[scene.split] += 1
            for frame in scene.history:
                if frame.id not in frame_ids:
                    frame_ids.add(frame.id)
                    image = {"bytes": frame.read_bytes(), "path": None}
                    frame_writer.write({"id": frame.id, "image": image})
        if not scene_counts:
            raise InputError("No scene is usable, so no dataset was written.")
        scene_writer.finalize()
        frame_writer.finalize()
    return DatasetManifest(
        version=FORMAT_VERSION,
        fingerprint=fingerprint.hexdigest()[:32],
        scenes={split: scene_counts[split] for split in SPLITS},
        frames=len(frame_ids),
    )


def write_dataset(scenes: Iterable[Scene], output_directory: str | Path) -> DatasetManifest:
    """Stream `scenes` into a new dataset, which is created atomically.

    Raises:
        InputError: `output_directory` is not empty, `scenes` is empty, or a scene has a
            `metadata` key that the format cannot store.
    """
    check_output_path_is_empty(output_directory := Path(output_directory))
    datasets.disable_progress_bars()
    with (
        atomic_write(output_directory) as temporary_path,
        tempfile.TemporaryDirectory(dir=temporary_path.parent) as arrow_directory,
    ):
        manifest = _write_tables(scenes, arrow_directory)
        tables = {
            name: datasets.Dataset.from_file(f"{arrow_directory}/{name}")
            for name in ("scenes", "frames")
        }
        datasets.DatasetDict(tables).save_to_disk(temporary_path)
        (temporary_path / DATASET_MANIFEST_FILENAME).write_text(manifest.model_dump_json(indent=2))
    return manifest


def read_dataset_manifest(directory: str | Path) -> DatasetManifest:
    """Read the manifest of the dataset in `directory` without opening its tables."""
    if not (path := Path(directory, DATASET_MANIFEST_FILENAME)).is_file():
        raise InputError(
            f"{directory} is not a dataset: it has no {DATASET_MANIFEST_FILENAME}. "
            "Create one with `foresight data import` or `foresight data simulate`."
        )
    return read_manifest(path, DatasetManifest, FORMAT_VERSION)


class SceneSet:
    """A dataset opened from `directory`. Frames are memory-mapped and read on demand.

    Attributes:
        directory: The dataset's directory.
        manifest: Its fingerprint and sizes.
        scenes: The scenes of all splits, in stored order.
    """

    def __init__(self, directory: str | Path) -> None:
        self.directory = Path(directory)
        self.manifest = read_dataset_manifest(directory)
        try:
            tables = datasets.load_from_disk(self.directory.resolve())
        except (OSError, ValueError) as error:
            raise InputError(f"The dataset {directory} is damaged: {error}") from None
        self._images = tables["frames"].data.column("image")
        frames = {
            frame_id: Frame(frame_id, partial(self._read_frame, index))
            for index, frame_id in enumerate(tables["frames"].data.column("id").to_pylist())
        }
        parse_camera = cache(Camera.model_validate_json)
        self.scenes = [
            _from_row(row, frames, parse_camera)
            for batch in tables["scenes"].data.to_batches()
            for row in batch.to_pylist()
        ]

    def _read_frame(self, index: int) -> bytes:
        return self._images[index]["bytes"].as_py()

    @property
    def goals_by_scene_id(self) -> dict[str, str]:
        """The goal text of every scene."""
        return {scene.id: scene.goal for scene in self.scenes}

    def split(self, split: Split, required: bool = True) -> list[Scene]:
        """Return the scenes of `split`. If `required`, an empty split raises `InputError`."""
        scenes = [scene for scene in self.scenes if scene.split == split]
        if required and not scenes:
            raise InputError(
                f"{self.directory} has no {split} scenes. Splits are by episode: import more logs."
            )
        return scenes
