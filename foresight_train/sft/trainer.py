"""The SFT and on-policy SFT trainers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

import numpy as np
from numpy.random import SeedSequence
from pydantic import NonNegativeFloat, PositiveInt

from foresight_train.models.tree.tokens import TokenizedCompletion, iter_micro_batches
from foresight_train.models.vlm import Vlm
from foresight_train.oracle.critique_examples import CritiqueExample
from foresight_train.scenes.scene import Scene
from foresight_train.sft.examples import build_role_examples
from foresight_train.sft.on_policy import generate_on_policy_examples
from foresight_train.training import distributed
from foresight_train.training.checkpointing import CheckpointManager
from foresight_train.training.config import (
    TrainingConfig,
    iter_seeded_batches,
    iter_shuffled_batches,
)
from foresight_train.training.loop import run_training_loop
from foresight_train.training.metrics import MetricsLogger
from foresight_train.training.optimizer import LossOutput, Optimizer
from foresight_train.training.zero import create_optimizer

ExampleBuilder = Callable[[], list[TokenizedCompletion]]
"""Builds one scene's prefix tree. Only the rank that trains on the scene calls it."""


class SftConfig(TrainingConfig):
    """The hyperparameters of SFT."""

    critiques_per_visit: NonNegativeFloat = 2.0
    """The mean number of critiques that are trained on with each scene's plan in a step."""


class OnPolicySftConfig(TrainingConfig):
    """The hyperparameters of on-policy SFT."""

    plans: PositiveInt = 1
    """The number of plans sampled for each scene in a step."""


def accumulate_cross_entropy_gradients(
    optimizer: Optimizer[Vlm], trees: Sequence[Sequence[TokenizedCompletion]]
) -> dict[str, float]:
    """Accumulate the gradient of the mean loss over all ranks' tokens, and return the metrics.

    Args:
        trees: The target completions of each scene on this rank.
    """
    local_count = sum(len(completion.loss_token_indices) for tree in trees for completion in tree)
    token_count = distributed.all_reduce_sum(local_count)

    def compute_loss(vlm: Vlm, indices: list[int]) -> LossOutput:
        completions = [completion for index in indices for completion in trees[index]]
        return {"loss": -vlm.compute_log_probs(completions).sum() / token_count}

    nodes = [[completion.node for completion in tree] for tree in trees]
    micro_batches = iter_micro_batches(nodes, optimizer.training_config.micro_batch_tokens)
    return optimizer.accumulate_gradients(list(micro_batches), compute_loss)


def run_supervised_training(
    vlm: Vlm,
    batches: Iterable[Sequence[ExampleBuilder]],
    config: TrainingConfig,
    metrics_logger: MetricsLogger,
    checkpoint_manager: CheckpointManager | None,
) -> None:
    """Take one optimizer step on the cross-entropy of each of `batches`."""
    optimizer = create_optimizer(vlm, config)

    def run_backward(batch: Sequence[ExampleBuilder]) -> dict[str, float]:
        return accumulate_cross_entropy_gradients(optimizer, [build() for build in batch])

    run_training_loop(batches, run_backward, [optimizer], metrics_logger, checkpoint_manager)


def train_sft(
    vlm: Vlm,
    scenes: Sequence[Scene],
    critique_examples: Mapping[str, Sequence[CritiqueExample]],
    config: SftConfig,
    metrics_logger: MetricsLogger,
    seed: int = 0,
    checkpoint_manager: CheckpointManager | None = None,
) -> None:
    """Train `vlm` in place on the expert's plans and on `critique_examples`, keyed by scene id."""
    rng = np.random.default_rng(seed)

    def sample_examples(scene: Scene) -> ExampleBuilder:
        examples = critique_examples.get(scene.id, [])
        count = int(config.critiques_per_visit + rng.random())
        sample = [examples[index] for index in rng.permutation(len(examples))[:count]]
        return partial(build_role_examples, vlm, scene, sample)

    scene_batches = iter_shuffled_batches(scenes, config, rng)
    batches = (list(map(sample_examples, batch)) for batch in scene_batches)
    run_supervised_training(vlm, batches, config, metrics_logger, checkpoint_manager)


def train_on_policy_sft(
    vlm: Vlm,
    scenes: Sequence[Scene],
    config: OnPolicySftConfig,
    tolerance: float,
    metrics_logger: MetricsLogger,
    seed: int = 0,
    checkpoint_manager: CheckpointManager | None = None,
) -> None:
    """Train `vlm` in place on scripted critiques of the plans that it samples at each step.

    Args:
        tolerance: The largest plan error that is accepted, in normalized image coordinates.
    """
    optimizer = create_optimizer(vlm, config)

    def run_backward(batch: Sequence[tuple[Scene, SeedSequence]]) -> dict[str, float]:
        optimizer.sync_weights()
        trees = generate_on_policy_examples(vlm, batch, config.plans, tolerance)
        return accumulate_cross_entropy_gradients(optimizer, trees)

    # With `seed`, the scene order would repeat that of `train_sft` and reuse its first scenes.
    batches = iter_seeded_batches(scenes, config, seed + 1)
    run_training_loop(batches, run_backward, [optimizer], metrics_logger, checkpoint_manager)
