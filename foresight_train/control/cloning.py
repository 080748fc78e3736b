"""`foresight policy clone`: behavior cloning of a flow policy from recorded episodes."""

import logging
from collections.abc import Sequence
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from foresight_train.control.flow_policy import FlowPolicyConfig, get_observation_spec
from foresight_train.control.imitation import ChunkDataset, ImitationConfig, train_behavior_cloning
from foresight_train.control.network import ChunkNetwork, PolicyConfig
from foresight_train.control.recordings import Recording
from foresight_train.control.task_env import TASK_OBSERVATION_SPEC, TASK_POLICY_CONFIG
from foresight_train.geometry.paths import NUM_WAYPOINTS
from foresight_train.training.metrics import MetricsLogger
from foresight_train.utils.errors import InputError

logger = logging.getLogger(__name__)


class CloneConfig(ImitationConfig):
    """Behavior cloning from recorded or expert episodes."""

    steps: PositiveInt = 1500
    """Number of optimizer steps."""
    demos: PositiveInt = 20
    """Number of expert demonstrations to collect when no recordings are given."""
    successes_only: bool = True
    """Whether to train on successful episodes only."""
    width: PositiveInt = 128
    """Hidden size of the policy network."""
    longest_prefix: NonNegativeInt = 0
    """Maximum length of an action prefix. Real-time EXPO needs at least its `delay`."""


def infer_policy_config(recording: Recording, **overrides: Any) -> tuple[PolicyConfig, int]:
    """Return a policy config that fits `recording`, with `overrides`, and the chunk length.

    A recording of a built-in task gets the waypoint policy, and any other a `FlowPolicy`.
    """
    spec, action_dim = get_observation_spec(recording.observations), recording.actions.shape[1]
    if (spec, action_dim) == (TASK_OBSERVATION_SPEC, 2):
        # A straight plan only points at the goal, whereas a curved one is a route to follow.
        if recording.observations["plan"].diff(2, dim=1).abs().max() > 1e-4:
            overrides["reads"] = "plan"
        return TASK_POLICY_CONFIG.model_copy(update=overrides), NUM_WAYPOINTS
    chunk_length = NUM_WAYPOINTS if recording.labels is None else recording.labels.shape[1]
    config = FlowPolicyConfig(observations=spec, chunk=(chunk_length, action_dim))
    return config.model_copy(update=overrides), chunk_length


def filter_recordings(recordings: Sequence[Recording], successes_only: bool) -> list[Recording]:
    """Return the recordings to train on. Raise `InputError` if none remains."""
    if selected := [episode for episode in recordings if episode.success or not successes_only]:
        logger.info(f"Learning from {len(selected)} of {len(recordings)} episodes.")
        return selected
    raise InputError("No episode succeeded. To train on failures, set successes_only=false.")


def train_policy_from_recordings(
    recordings: Sequence[Recording], config: CloneConfig, metrics_log: MetricsLogger, seed: int = 0
) -> ChunkNetwork[Any]:
    """Train a new policy on `recordings`, with the architecture that the first one implies."""
    policy_config, chunk_length = infer_policy_config(
        recordings[0], width=config.width, longest_prefix=config.longest_prefix
    )
    if config.longest_prefix >= chunk_length:
        raise InputError(
            f"longest_prefix ({config.longest_prefix}) must be < the chunk length ({chunk_length})."
        )
    dataset = ChunkDataset.from_recordings(recordings, chunk_length)
    return train_behavior_cloning(policy_config, dataset, config, metrics_log, seed)
