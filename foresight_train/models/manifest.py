"""A checkpoint's metadata files, which can be read without importing torch."""

import hashlib
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from pydantic import Field
from pydantic_core import to_json

from foresight_train.loop.format import EpisodeFormat
from foresight_train.scenes.scene import Scene
from foresight_train.utils.config import Config, parse_json, read_manifest
from foresight_train.utils.errors import InputError

FORMAT_VERSION = 1
MODEL_MANIFEST_FILENAME = "foresight-model.json"
TRAINING_DATA_FILENAME = "trained-on.json"


class ModelManifest(Config):
    """The contents of a checkpoint's `foresight-model.json`."""

    version: int
    """The version of this file's schema."""
    format: EpisodeFormat
    """The prompts and image settings that the model was trained with."""
    base: str | None
    """The directory or Hub name of the adapter's base model. None with full weights."""


def is_hub_name(source: str | Path) -> bool:
    """Return whether to look `source` up on the Hub. A mistyped local path is not looked up."""
    if isinstance(source, Path) or Path(source).is_dir():
        return False
    return not ("/" in source and Path(Path(source).parts[0]).exists())


def _find_checkpoint_file(source: str | Path, filename: str) -> Path | None:
    if is_hub_name(source):
        return _download_hub_file(str(source), filename)
    return path if (path := Path(source, filename)).is_file() else None


@cache
def _download_hub_file(repository: str, filename: str) -> Path | None:
    """Return None for a missing file. A failed request raises, or the prompts would be wrong."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        return Path(hub.hf_hub_download(repository, filename))
    except (
        errors.RemoteEntryNotFoundError,
        errors.RepositoryNotFoundError,
        errors.HFValidationError,
    ):
        return None  # If the repository is missing, loading the model reports it.
    except (OSError, ValueError) as error:
        # Mirrors return 404 without the header by which huggingface_hub identifies a missing file.
        response = getattr(error.__cause__, "response", None)
        is_missing = response is not None and response.status_code == 404
        is_cached_miss = hub.try_to_load_from_cache(repository, filename) is hub._CACHED_NO_EXIST
        if is_missing or is_cached_miss or hub.is_offline_mode():
            return None
        raise InputError(
            f"The Hub request for {filename} of '{repository}' failed: {error}"
        ) from None


def read_model_manifest(source: str | Path) -> ModelManifest | None:
    """Return the manifest of a directory or Hub name, or None if this package did not save it."""
    path = _find_checkpoint_file(source, MODEL_MANIFEST_FILENAME)
    return read_manifest(path, ModelManifest, FORMAT_VERSION) if path else None


def _hash_name(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:32]


class TrainingDataFingerprint(Config):
    """Identifies a model's training data, to detect its overlap with an evaluation set."""

    episodes: set[str] = Field(default_factory=set)
    """Hashes of `Scene.episode`, so that a shared checkpoint does not disclose log names."""
    frames: set[str] = Field(default_factory=set)
    """The id of each scene's current frame, which identifies a log that was copied and renamed."""

    def add_scenes(self, scenes: Iterable[Scene]) -> None:
        """Record `scenes` as training data."""
        for scene in scenes:
            self.episodes.add(_hash_name(scene.episode))
            self.frames.add(scene.history[-1].id)

    def find_overlapping_episodes(self, scenes: Iterable[Scene]) -> set[str]:
        """Return `episode` of each scene whose log or current frame is in the training data."""
        return {
            scene.episode
            for scene in scenes
            if _hash_name(scene.episode) in self.episodes or scene.history[-1].id in self.frames
        }

    def write_to_checkpoint(self, directory: Path) -> None:
        """Write `trained-on.json` in `directory`."""
        record = {"episodes": sorted(self.episodes), "frames": sorted(self.frames)}
        (directory / TRAINING_DATA_FILENAME).write_bytes(to_json(record))

    @classmethod
    def read_from_checkpoint(cls, source: str | Path) -> TrainingDataFingerprint:
        """Read the fingerprint of a directory or Hub name. It is empty if `source` has none."""
        path = _find_checkpoint_file(source, TRAINING_DATA_FILENAME)
        return parse_json(cls, path.read_bytes(), path) if path else cls()
