"""Training checkpoints, from which an interrupted run resumes."""

import hashlib
import logging
import pickle
import shutil
from pathlib import Path
from typing import Any

import torch
from pydantic_core import to_json

from foresight_train.utils.files import open_durable_file

logger = logging.getLogger(__name__)

_MAX_CHECKPOINTS = 2


def get_resume_directory(output_directory: Path) -> Path:
    """Return the directory with the training checkpoints of `output_directory`."""
    return Path(f"{output_directory.resolve()}.resume")


def delete_training_checkpoints(output_directory: Path) -> None:
    """Delete the resume directory of `output_directory`, if there is one."""
    shutil.rmtree(get_resume_directory(output_directory), ignore_errors=True)


class CheckpointManager:
    """Saves, prunes and loads the training checkpoints of one run.

    Args:
        output_directory: Where the run writes its final model.
        inputs: A JSON-serializable value. Only checkpoints saved with equal `inputs` are loaded.
        save_interval_seconds: The time between checkpoints.
    """

    def __init__(self, output_directory: Path, inputs: Any, save_interval_seconds: float) -> None:
        self.save_interval_seconds = save_interval_seconds
        digest = hashlib.sha256(to_json(inputs)).hexdigest()[:16]
        self._directory = get_resume_directory(output_directory) / digest

    def _list_newest_first(self) -> list[Path]:
        return sorted(self._directory.glob("step-*.pt"), reverse=True)

    def get_shard_directory(self, step: int) -> Path:
        """Return the directory for the sharded state of `step`. It is valid only after `save`."""
        return self._directory / f"step-{step:09}"

    def save_checkpoint(self, step: int, state: dict[str, Any]) -> None:
        """Write `state` atomically, then delete older checkpoints and orphaned shards."""
        with open_durable_file(self.get_shard_directory(step).with_suffix(".pt")) as file:
            torch.save(state, file)
        for path in self._list_newest_first()[_MAX_CHECKPOINTS:]:
            path.unlink()
        for shard_directory in self._directory.glob("step-*/"):
            if not shard_directory.with_suffix(".pt").exists():
                shutil.rmtree(shard_directory)

    def load_latest_checkpoint(self) -> dict[str, Any] | None:
        """Return the state of the newest readable checkpoint, or None."""
        for path in self._list_newest_first():
            try:
                return torch.load(path, "cpu")
            except (RuntimeError, EOFError, OSError, pickle.UnpicklingError) as error:
                logger.info(f"Skipping the damaged checkpoint {path}: {error}")
        return None
