"""The learner's output directory: episodes and checkpoints, from which a killed run resumes."""

import logging
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from queue import SimpleQueue

from filelock import FileLock, Timeout

from foresight_train.control.expo.agent import Agent
from foresight_train.control.expo.config import ExpoConfig
from foresight_train.control.expo.learner import Learner
from foresight_train.control.network import FORMAT_VERSION
from foresight_train.control.protocol import ChunkPolicy, compute_policy_fingerprint
from foresight_train.control.recordings import RECORDING_SUFFIX, Recording, list_recording_files
from foresight_train.control.rollouts import Env
from foresight_train.training.checkpointing import CheckpointManager
from foresight_train.utils.config import Config, read_manifest
from foresight_train.utils.errors import InputError
from foresight_train.utils.files import check_output_path_is_empty, write_text

logger = logging.getLogger(__name__)

MANIFEST_FILENAME = "foresight-expo.json"
AGENT_FILENAME = "agent.safetensors"


class LearnerManifest(Config):
    """The contents of `foresight-expo.json`."""

    version: int = FORMAT_VERSION
    """The format version."""
    base: str
    """The fingerprint of the base policy before training."""
    settings: ExpoConfig
    """The learner's config."""

    def check_compatibility(self, other: LearnerManifest, source: str | Path) -> None:
        """Raise InputError if `other` differs in anything but `episodes` and `save_seconds`.

        Args:
            source: Where this manifest was read from, for the error message.
        """
        if self.base != other.base:
            raise InputError(f"{source} started from another --policy.")
        for name, value in self.settings:
            other_value = getattr(other.settings, name)
            if name not in ("episodes", "save_seconds") and value != other_value:
                raise InputError(f"{source} has {name}={value}; cannot resume with {other_value}.")


def load_agent(folder: str | Path, base: ChunkPolicy, env: Env) -> Agent:
    """Load the agent that `foresight policy expo` trained.

    Args:
        folder: The learner's output directory.
        base: The policy that training started from. The trained weights are loaded into it.
        env: Only its observation and action spaces are read.
    """
    manifest = read_manifest(Path(folder, MANIFEST_FILENAME), LearnerManifest, FORMAT_VERSION)
    agent = Agent(base, env, manifest.settings)
    agent.load_weights(Path(folder, AGENT_FILENAME))
    return agent


class LearnerStorage:
    """A learner backed by `output_directory`, which stays locked until `close`.

    If the directory holds an earlier run, its episodes and latest checkpoint are restored.

    Args:
        demos: Demonstrations for the replay buffer. They are not written to the directory.
    """

    def __init__(
        self,
        agent: Agent,
        output_directory: str | Path,
        demos: Sequence[Recording] = (),
        seed: int = 0,
    ) -> None:
        fingerprint, directory = compute_policy_fingerprint(agent.base), Path(output_directory)
        self.manifest = LearnerManifest(base=fingerprint, settings=agent.config)
        self.learner, self.output_directory = Learner(agent, seed), directory
        for demo in demos:
            self.learner.add_episode(demo, is_demo=True)
        self._acquire_directory(directory)
        self._replay_directory = directory / "replay"
        self._save_seconds, self._last_save_time = agent.config.save_seconds, time.monotonic()
        self._checkpoints = CheckpointManager(directory / "learner", None, self._save_seconds)
        self._store_lock, self._episode_queue = threading.Lock(), SimpleQueue[Recording]()
        for path in list_recording_files(self._replay_directory):
            self.learner.add_episode(Recording.from_bytes(path.read_bytes(), path))
        self.stored_episode_count = self.learner.episode_count
        if state := self._checkpoints.load_latest_checkpoint():
            self.learner.load_state_dict(state)
        if count := self.stored_episode_count:
            update_count = self.learner.update_count
            logger.info(f"Resuming with {count} episodes, after {update_count} updates.")

    def _acquire_directory(self, directory: Path) -> None:
        """Check or write the manifest, and take the file lock."""
        if (path := directory / MANIFEST_FILENAME).is_file():
            stored_manifest = read_manifest(path, LearnerManifest, FORMAT_VERSION)
            stored_manifest.check_compatibility(self.manifest, directory)
        else:
            check_output_path_is_empty(directory)
            write_text(path, self.manifest.model_dump_json(indent=2))
        self._file_lock = FileLock(directory / ".lock", blocking=False)
        try:
            self._file_lock.acquire()
        except Timeout:
            raise InputError(f"Another learner is using {directory}.") from None

    def store_episode(self, name: str, episode: Recording) -> None:
        """Write `episode` to disk and queue it. Thread-safe, and idempotent for each `name`."""
        self.learner.agent.check_recording_shapes(episode)
        with self._store_lock:
            if not (self._replay_directory / f"{name}{RECORDING_SUFFIX}").exists():
                episode.save(self._replay_directory, name)
                self.stored_episode_count += 1
                self._episode_queue.put(episode)

    def drain_episode_queue(self, wait: bool = False) -> None:
        """Move the queued episodes to the replay buffer. With `wait`, block for at least one."""
        for _ in range(max(self._episode_queue.qsize(), wait)):
            self.learner.add_episode(self._episode_queue.get())

    def save_checkpoint(self, only_if_interval_elapsed: bool = False) -> None:
        """Write a training checkpoint and the agent's weights. The interval is `save_seconds`."""
        elapsed_seconds = time.monotonic() - self._last_save_time
        if not only_if_interval_elapsed or elapsed_seconds >= self._save_seconds:
            self._checkpoints.save_checkpoint(self.learner.update_count, self.learner.state_dict())
            self.learner.agent.save_weights(self.output_directory / AGENT_FILENAME)
            self._last_save_time = time.monotonic()

    def close(self) -> None:
        """Release the lock on the directory."""
        self._file_lock.release()
