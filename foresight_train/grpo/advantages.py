"""Advantage estimators for a tree of episodes: by episode, by turn, and by coordinate."""

from collections.abc import Mapping
from itertools import accumulate

import numpy as np

from foresight_train.geometry.distances import FloatArray
from foresight_train.geometry.paths import NUM_WAYPOINTS, Points
from foresight_train.models.rollout import RolloutNode

_ROUNDING_TOLERANCE = 1e-6
_MIN_REWARD_STD = 1e-3
_WAYPOINT_STD_EPSILON = 0.003
_LAGS = np.arange(NUM_WAYPOINTS) - np.arange(NUM_WAYPOINTS)[:, None]
# Later waypoints depend on earlier ones, so each also carries their errors, discounted by half.
_WAYPOINT_DISCOUNTS = np.where(_LAGS >= 0, 0.5 ** (np.abs(_LAGS) + 1), 0)


def standardize_rewards(rewards: FloatArray) -> FloatArray:
    """Scale to mean 0 and standard deviation 1. Rewards that differ only by rounding give 0."""
    if np.ptp(rewards) <= _ROUNDING_TOLERANCE * max(1.0, np.abs(rewards).max()):
        return np.zeros_like(rewards)
    return (rewards - rewards.mean()) / max(rewards.std(), _MIN_REWARD_STD)


def compute_outcome_advantages(
    root: RolloutNode, rewards: Mapping[RolloutNode, float]
) -> dict[RolloutNode, float]:
    """Give each episode one advantage, relative to the scene's other episodes.

    A completion that several episodes share gets the mean over its children. Each plan therefore
    counts the same, and a rejected plan with many refinements does not outweigh an accepted one.

    Args:
        rewards: The reward of each leaf.
    """
    leaves = root.get_leaves()
    outcomes = standardize_rewards(np.array([rewards[leaf] for leaf in leaves]))
    values = dict(zip(leaves, outcomes.tolist(), strict=True))
    for node in reversed([root, *root.iter_descendants()]):
        if node.children:
            values[node] = float(np.mean([values[child] for child in node.children]))
    return {node: values[node] - values[root] for node in root.iter_descendants()}


def compute_role_advantages(
    root: RolloutNode, rewards: Mapping[RolloutNode, float], turn_penalty: float
) -> dict[RolloutNode, float]:
    """Compare each completion with its siblings: a plan by its reward, a critique by its return.

    Differences are divided by the standard deviation over the whole tree. That of two siblings
    alone would give the smallest difference the same advantage as the largest.

    Args:
        rewards: The reward of each plan and each leaf.
        turn_penalty: The amount subtracted from the return for each further round.
    """

    def compute_return(node: RolloutNode) -> float:
        if not node.children:
            return rewards[node]
        penalty = turn_penalty if node.turn.role == "critique" else 0.0
        return float(np.mean([compute_return(child) for child in node.children])) - penalty

    nodes = list(root.iter_descendants())
    returns = [compute_return(n) if n.turn.role == "critique" else rewards[n] for n in nodes]
    standardized = dict(zip(nodes, standardize_rewards(np.array(returns)), strict=True))
    advantages: dict[RolloutNode, float] = {}
    for siblings in (node.children for node in (root, *nodes) if node.children):
        values = np.array([standardized[node] for node in siblings])
        centered = (values - values.mean()) * (np.ptp(values) > _ROUNDING_TOLERANCE)
        advantages |= zip(siblings, centered.tolist(), strict=True)
    return advantages


def _get_coordinate_indices(node: RolloutNode) -> list[int] | None:
    """Map each loss token to one of the plan's 20 coordinates, or give None for any other count."""
    if node.turn.plan is None or node.chat_encoder is None:
        return None
    texts = map(node.chat_encoder.get_token_text, node.tokens.node.token_ids)
    comma_counts = list(accumulate((text.count(",") for text in texts), initial=0))
    if comma_counts[-1] != 2 * NUM_WAYPOINTS - 1:
        return None
    return [comma_counts[index] for index in node.tokens.loss_token_indices]


def compute_waypoint_advantages(root: RolloutNode, expert: Points) -> dict[RolloutNode, FloatArray]:
    """Give each token of a plan its coordinate's error relative to the sibling plans' errors.

    One reward for a whole plan would credit all 20 coordinates alike.

    Args:
        expert: The expert's [10, 2] plan.

    Returns:
        A [loss tokens] array for each valid plan that has a valid sibling.
    """
    advantages: dict[RolloutNode, FloatArray] = {}
    for parent in root, *root.iter_descendants():
        plans = {n: indices for n in parent.children if (indices := _get_coordinate_indices(n))}
        if len(plans) > 1:
            errors = _WAYPOINT_DISCOUNTS @ np.abs(np.array([n.turn.plan for n in plans]) - expert)
            gains = (errors.mean(0) - errors).reshape(len(plans), -1)
            gains /= gains.std() + _WAYPOINT_STD_EPSILON
            advantages |= {node: row[plans[node]] for node, row in zip(plans, gains, strict=True)}
    return advantages
