"""Behavior cloning on action chunks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from foresight_train.control.augmentation import occlude_images
from foresight_train.control.flow_policy import FlowPolicy, FlowPolicyConfig
from foresight_train.control.network import ChunkNetwork, PolicyConfig
from foresight_train.control.policy import WaypointPolicy, WaypointPolicyConfig
from foresight_train.control.protocol import (
    Observations,
    concatenate_observations,
    index_observations,
)
from foresight_train.control.recordings import Recording
from foresight_train.models.devices import get_default_device
from foresight_train.training.config import TrainingConfig, iter_shuffled_batches
from foresight_train.training.loop import run_training_loop
from foresight_train.training.metrics import MetricsLogger
from foresight_train.training.optimizer import Optimizer


class ImitationConfig(TrainingConfig):
    """The optimization settings of behavior cloning."""

    steps: PositiveInt = 3000
    """Number of optimizer steps."""
    batch_size: PositiveInt = 64
    """Number of examples per optimizer step."""
    learning_rate: PositiveFloat = 2e-3
    """Peak learning rate."""
    occlusions: NonNegativeInt = 0
    """Number of random rectangles painted on each training image."""


class ChunkDataset(NamedTuple):
    """Observations, their target chunks and optional latents, aligned on the first dimension."""

    inputs: Observations
    chunks: Tensor
    """[examples, chunk_length, action_dim]."""
    latents: Tensor | None = None
    """[examples, latent_dim], for a latent-conditioned policy."""

    @classmethod
    def from_recordings(cls, recordings: Sequence[Recording], chunk_length: int) -> ChunkDataset:
        """Build one example from each step of each recording."""
        inputs = [index_observations(episode.observations, slice(-1)) for episode in recordings]
        chunks = [episode.get_target_chunks(chunk_length) for episode in recordings]
        return cls(concatenate_observations(inputs), torch.cat(chunks))


def make_action_prefix(chunks: Tensor, lengths: Tensor) -> Tensor:
    """Return `chunks` [batch, steps, action] with NaN after the first `lengths` [batch] steps."""
    prefix_mask = torch.arange(chunks.shape[1]) < lengths[:, None]
    return chunks.where(prefix_mask[..., None], torch.nan)


def _build_policy(config: PolicyConfig) -> ChunkNetwork[Any]:
    if isinstance(config, FlowPolicyConfig):
        return FlowPolicy(config)
    assert isinstance(config, WaypointPolicyConfig)
    return WaypointPolicy(config)


def train_behavior_cloning(
    policy_config: PolicyConfig,
    dataset: ChunkDataset,
    config: ImitationConfig,
    metrics_log: MetricsLogger,
    seed: int = 0,
) -> ChunkNetwork[Any]:
    """Initialize a policy from `policy_config` and train it on `dataset`."""
    generator, rng = torch.manual_seed(seed), np.random.default_rng([seed, 1])
    policy = _build_policy(policy_config).to(get_default_device())
    policy.fit_normalization(dataset.inputs, dataset.chunks)
    optimizer = Optimizer(policy, config)

    def compute_loss(model: ChunkNetwork[Any], batch: Sequence[int]) -> dict[str, Tensor]:
        indices = torch.tensor(batch)
        chunks, conditioning = dataset.chunks[indices], {}
        if dataset.latents is not None:
            conditioning["latent"] = dataset.latents[indices]
        inputs = occlude_images(index_observations(dataset.inputs, indices), config.occlusions, rng)
        if max_prefix_length := policy_config.longest_prefix:
            lengths = torch.randint(max_prefix_length + 1, indices.shape, generator=generator)
            conditioning["prefix"] = make_action_prefix(chunks, lengths)
        return {"loss": model.loss(inputs, chunks, generator, **conditioning)}

    batches = iter_shuffled_batches(range(len(dataset.chunks)), config, np.random.default_rng(seed))
    run_training_loop(
        batches,
        lambda batch: optimizer.accumulate_gradients([batch], compute_loss),
        [optimizer],
        metrics_log,
    )
    return policy
