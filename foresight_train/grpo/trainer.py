"""One GRPO step, from top to bottom: sample, score, compute advantages, update.

The verl runner replaces the first and the last of these, and calls the other two.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.random import SeedSequence

from foresight_train.geometry.distances import FloatArray, compute_plan_error
from foresight_train.grpo.advantages import (
    compute_outcome_advantages,
    compute_role_advantages,
    compute_waypoint_advantages,
)
from foresight_train.grpo.config import GrpoConfig
from foresight_train.grpo.loss import compute_policy_loss, estimate_kl_divergence
from foresight_train.grpo.rewards import compute_episode_rewards
from foresight_train.grpo.visualization import render_episodes
from foresight_train.models.rollout import RolloutNode, sample_rollout_trees
from foresight_train.models.tree.tokens import TokenizedCompletion, iter_micro_batches
from foresight_train.models.vlm import Vlm
from foresight_train.reward.model import RewardModel
from foresight_train.scenes.scene import Scene
from foresight_train.training import distributed
from foresight_train.training.loop import TrainingEngine
from foresight_train.training.metrics import MetricsLogger
from foresight_train.training.optimizer import LossOutput, Optimizer
from foresight_train.training.reference_weights import ReferenceWeights
from foresight_train.training.zero import create_optimizer

SeededSceneBatch = Sequence[tuple[Scene, SeedSequence]]
TokenAdvantages = dict[TokenizedCompletion, FloatArray]
"""For each completion in one scene's tree, a [loss tokens] array of advantages."""
Metrics = dict[str, float]

_IMAGE_LOGGING_STEPS = 10


class GrpoRunner(Protocol):
    """Takes GRPO steps. The training loop calls `accumulate_gradients` and then `engine.step`."""

    @property
    def engine(self) -> TrainingEngine: ...

    def accumulate_gradients(self, batch: SeededSceneBatch) -> Metrics: ...


class LocalGrpoRunner:
    """Samples and trains in this process."""

    def __init__(
        self, vlm: Vlm, reward_model: RewardModel | None, config: GrpoConfig, log: MetricsLogger
    ) -> None:
        self._vlm, self._reward_model, self._config, self._log = vlm, reward_model, config, log
        vlm.prepare_decoding()
        self._reference = ReferenceWeights(vlm.get_trainable_parameters())
        self.engine = create_optimizer(vlm, config)

    def accumulate_gradients(self, batch: SeededSceneBatch) -> Metrics:
        """Take one step on this rank's scenes, up to the optimizer's update."""
        vlm, config = self._vlm, self._config
        scenes, seeds = [scene for scene, _ in batch], [seed for _, seed in batch]

        # 1. Sample a tree of plans, critiques and refinements for each scene.
        self.engine.sync_weights()
        roots = [RolloutNode.from_scene(vlm, scene, config.refinements) for scene in scenes]
        sample_rollout_trees(vlm, roots, config.sampling, config.get_branching_factor, seeds)
        log_episode_images(self._log, self.engine.global_step, scenes, roots)

        # 2. Score the plans, and 3. compare them within each tree.
        rewards, reward_metrics = score_trees(scenes, roots, self._reward_model, config)
        advantages, rollout_metrics = compute_advantages(scenes, roots, rewards, config)

        # 4. Backpropagate the clipped policy loss.
        loss_metrics = accumulate_grpo_gradients(self.engine, self._reference, advantages, config)
        return loss_metrics | rollout_metrics | reward_metrics


def score_trees(
    scenes: Sequence[Scene],
    roots: Sequence[RolloutNode],
    reward_model: RewardModel | None,
    config: GrpoConfig,
) -> tuple[dict[RolloutNode, float], Metrics]:
    """Return the reward of each leaf, and with `credit=roles` of each plan, and the means."""
    scored = {
        node: scene
        for scene, root in zip(scenes, roots, strict=True)
        for node in root.iter_descendants()
        if not node.children or (config.credit == "roles" and node.turn.role != "critique")
    }
    episodes = [node.episode for node in scored]
    rewards = compute_episode_rewards(list(scored.values()), episodes, reward_model, config.reward)
    is_leaf = [not node.children for node in scored]
    samples = {f"{name}_reward": r[is_leaf].tolist() for name, r in rewards.components.items()}
    return dict(zip(scored, rewards.total.tolist(), strict=True)), _all_reduce_means(samples)


def compute_advantages(
    scenes: Sequence[Scene],
    roots: Sequence[RolloutNode],
    rewards: Mapping[RolloutNode, float],
    config: GrpoConfig,
) -> tuple[list[TokenAdvantages], Metrics]:
    """Return the token advantages of each tree, and metrics that describe the rollouts."""
    trees, errors, is_flat = [], [], []
    for scene, root in zip(scenes, roots, strict=True):
        if config.credit == "roles":
            by_turn = compute_role_advantages(root, rewards, config.round_cost)
        else:
            by_turn = compute_outcome_advantages(root, rewards)
        weight = config.waypoint_advantage_weight
        by_token = compute_waypoint_advantages(root, scene.trajectory) if weight else {}
        trees.append(
            {
                node.tokens: np.full(len(node.tokens.loss_token_indices), advantage)
                + weight * by_token.get(node, 0)
                for node, advantage in by_turn.items()
            }
        )
        is_flat.append(not any(by_turn.values()))
        final_plans = (leaf.episode.plans[-1] for leaf in root.get_leaves())
        errors += [compute_plan_error(plan, scene.trajectory) for plan in final_plans]
    turns = [node.turn for root in roots for node in root.iter_descendants()]
    surprisals = [-log_prob for tree in trees for tokens in tree for log_prob in tokens.log_probs]
    samples: dict[str, Sequence[float]] = {
        "hausdorff": errors,
        "entropy": surprisals,
        "accept_rate": [turn.is_accept_verdict for turn in turns if turn.role == "critique"],
        "invalid_rate": [not turn.is_valid for turn in turns],
        "flat_groups": is_flat,
    }
    token_count = distributed.all_reduce_sum(len(surprisals))
    return trees, _all_reduce_means(samples) | {"sampled_tokens": token_count}


def accumulate_grpo_gradients(
    optimizer: Optimizer[Vlm],
    reference: ReferenceWeights,
    trees: Sequence[TokenAdvantages],
    config: GrpoConfig,
) -> Metrics:
    """Accumulate the gradient of the loss, averaged over all ranks' sampled tokens."""
    temperature = config.sampling.temperature
    lengths = (len(tokens.loss_token_indices) for tree in trees for tokens in tree)
    token_count = distributed.all_reduce_sum(sum(lengths))
    nodes = [[tokens.node for tokens in tree] for tree in trees]
    micro_batches = [
        {tokens: advantages for index in indices for tokens, advantages in trees[index].items()}
        for indices in iter_micro_batches(nodes, config.micro_batch_tokens)
    ]
    if config.kl:
        with torch.no_grad(), reference.use_weights():
            reference_log_probs = [
                optimizer.module.compute_log_probs(list(batch), temperature)
                for batch in micro_batches
            ]

    def compute_loss(vlm: Vlm, index: int) -> LossOutput:
        batch = micro_batches[index]
        log_probs = vlm.compute_log_probs(list(batch), temperature)
        old_log_probs = log_probs.new_tensor([p for tokens in batch for p in tokens.log_probs])
        advantages = log_probs.new_tensor(np.concatenate(list(batch.values())))
        terms = {
            "loss": compute_policy_loss(log_probs, old_log_probs, advantages, config.clip),
            "sampler_gap": (log_probs - old_log_probs).abs(),
        }
        if config.kl:
            terms["kl"] = estimate_kl_divergence(log_probs, reference_log_probs[index])
            terms["loss"] = terms["loss"] + config.kl * terms["kl"]
        return {name: term.sum() / token_count for name, term in terms.items()}

    return optimizer.accumulate_gradients(range(len(micro_batches)), compute_loss)


def log_episode_images(
    log: MetricsLogger, global_step: int, scenes: Sequence[Scene], roots: Sequence[RolloutNode]
) -> None:
    """Periodically log the first scene's episodes. `global_step` counts the finished steps."""
    if roots and global_step % _IMAGE_LOGGING_STEPS == 0:
        episodes = [leaf.episode for leaf in roots[0].get_leaves()]
        log.log_image(global_step + 1, "episodes", *render_episodes(scenes[0], episodes))


def _all_reduce_means(samples: Mapping[str, Sequence[float]]) -> Metrics:
    gathered = {name: distributed.all_gather_list(values) for name, values in samples.items()}
    return {name: float(np.mean(values)) for name, values in gathered.items() if values}
