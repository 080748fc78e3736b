"""Reward model training on pairwise comparisons."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from foresight_train.geometry.paths import select_evenly_spaced_indices
from foresight_train.models.tree.tokens import iter_micro_batches
from foresight_train.reward.comparisons import SceneComparisons
from foresight_train.reward.model import RewardModel
from foresight_train.reward.reliability import AnnotatorReliabilityModel
from foresight_train.training import distributed
from foresight_train.training.checkpointing import CheckpointManager
from foresight_train.training.config import TrainingConfig, iter_shuffled_batches
from foresight_train.training.loop import run_training_loop
from foresight_train.training.metrics import MetricsLogger
from foresight_train.training.optimizer import LossOutput, Optimizer
from foresight_train.training.zero import create_optimizer
from foresight_train.utils.logging import track_progress

_ANNOTATOR_LEARNING_RATE = 0.05
"""An annotator's two parameters must change by much more than a network weight does."""
_MAX_POSTERIOR_SCENES = 2000


class RewardTrainingConfig(TrainingConfig):
    """The hyperparameters of reward model training."""

    learn_reliability: bool = True
    """Learn each annotator's reliability. If false, all annotators have the same weight."""


def accumulate_bradley_terry_gradients(
    optimizer: Optimizer[RewardModel],
    annotator_model: AnnotatorReliabilityModel,
    batch: Sequence[SceneComparisons],
) -> dict[str, float]:
    """Accumulate the gradient of the mean loss over all ranks' scenes, and return the metrics."""
    trees = [optimizer.module.build_prompt_tree(item.scene, item.plans) for item in batch]
    scene_count = distributed.all_reduce_sum(len(batch))

    def compute_loss(model: RewardModel, indices: list[int]) -> LossOutput:
        scores = model([trees[i] for i in indices]).split([len(trees[i]) for i in indices])
        losses = map(annotator_model.compute_loss, scores, [batch[i] for i in indices], strict=True)
        return {"loss": torch.stack(list(losses)).sum() / scene_count}

    micro_batches = iter_micro_batches(trees, optimizer.training_config.micro_batch_tokens)
    return optimizer.accumulate_gradients(list(micro_batches), compute_loss)


@torch.no_grad()
def _fit_posterior(
    model: RewardModel,
    annotator_model: AnnotatorReliabilityModel,
    dataset: Sequence[SceneComparisons],
    token_budget: int,
) -> None:
    """Fit the head's posterior to a Hessian that is estimated on a subset of `dataset`."""
    indices = select_evenly_spaced_indices(len(dataset), _MAX_POSTERIOR_SCENES)
    shard = [dataset[index] for index in distributed.shard_across_ranks(indices)]
    scenes, plans = [item.scene for item in shard], [item.plans for item in shard]
    outputs = model.iter_scores_and_hidden_states(scenes, plans, token_budget)
    hessian = torch.zeros_like(model.head.spread, dtype=torch.float64)
    for item, (scores, states) in zip(track_progress(shard, "Uncertainty"), outputs, strict=True):
        differences = (states[item.chosen_indices] - states[item.rejected_indices]).double()
        information = annotator_model.compute_fisher_information(scores, item)
        hessian += differences.T @ (differences * information[:, None])
    distributed.all_reduce_tensors([hessian])
    model.head.fit_posterior(hessian * len(dataset) / len(indices))


def train_reward_model(
    model: RewardModel,
    dataset: Sequence[SceneComparisons],
    config: RewardTrainingConfig,
    metrics_logger: MetricsLogger,
    seed: int = 0,
    checkpoint_manager: CheckpointManager | None = None,
) -> None:
    """Train `model` in place, then set its annotator reliabilities and its head's posterior."""
    annotator_model = AnnotatorReliabilityModel(dataset, config.learn_reliability)
    annotator_config = TrainingConfig(
        steps=config.steps, learning_rate=_ANNOTATOR_LEARNING_RATE, weight_decay=0
    )
    optimizer = create_optimizer(model, config)
    optimizers = optimizer, Optimizer(annotator_model.to(model.vlm.device), annotator_config)
    backward = partial(accumulate_bradley_terry_gradients, optimizer, annotator_model)
    batches = iter_shuffled_batches(dataset, config, np.random.default_rng(seed))
    run_training_loop(batches, backward, optimizers, metrics_logger, checkpoint_manager)
    model.annotator_reliability = annotator_model.get_reliability_by_annotator()
    _fit_posterior(model, annotator_model, dataset, config.micro_batch_tokens)
