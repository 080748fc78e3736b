"""Reward functions, and their weighted sum."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from zlib import crc32

import numpy as np
from numpy.typing import ArrayLike

from foresight_train.geometry.distances import FloatArray
from foresight_train.geometry.paths import Points
from foresight_train.grpo.config import RewardWeights
from foresight_train.loop.episode import Episode
from foresight_train.reward.expert import compute_expert_reward
from foresight_train.reward.model import RewardModel
from foresight_train.scenes.scene import Scene
from foresight_train.training import distributed
from foresight_train.utils.errors import InputError
from foresight_train.utils.extensions import import_object

RewardFunction = Callable[[Sequence[Scene], Sequence[Episode]], ArrayLike]
"""Returns one finite number for each episode. `scenes[i]` is the scene of `episodes[i]`."""

_MIN_STD = 1e-4


def compute_expert_rewards(scenes: Sequence[Scene], episodes: Sequence[Episode]) -> list[float]:
    """Reward each final plan for its closeness to the expert's plan."""
    pairs = zip(scenes, episodes, strict=True)
    return [compute_expert_reward(episode.plans[-1], scene.trajectory) for scene, episode in pairs]


def compute_learned_rewards(
    model: RewardModel, scenes: Sequence[Scene], episodes: Sequence[Episode]
) -> list[float]:
    """Score each distinct final plan once. An invalid plan gets the batch's lowest score."""
    final_plans = list(zip(scenes, (episode.plans[-1] for episode in episodes), strict=True))
    distinct: dict[Scene, dict[bytes, Points]] = {scene: {} for scene in scenes}
    for scene, plan in final_plans:
        if plan is not None:
            distinct[scene][plan.tobytes()] = plan
    scored = model.score_plans(list(distinct), [list(p.values()) for p in distinct.values()])
    scores = {
        (scene, key): score
        for (scene, plans), scene_scores in zip(distinct.items(), scored, strict=True)
        for key, score in zip(plans, scene_scores, strict=True)
    }
    lowest = min(distributed.all_gather_list(scores.values()), default=0.0)
    return [lowest if plan is None else scores[s, plan.tobytes()] for s, plan in final_plans]


def _draw_random_rewards(
    stream: int, scenes: Sequence[Scene], episodes: Sequence[Episode]
) -> list[float]:
    """The noise is seeded by the episode's text, so that every rank and runner draws the same."""
    keys = ((s.id, [turn.text for turn in e.turns]) for s, e in zip(scenes, episodes, strict=True))
    return [np.random.default_rng(crc32(repr(key).encode())).normal(size=2)[stream] for key in keys]


def build_reward_functions(
    weights: RewardWeights, model: RewardModel | None
) -> dict[str, tuple[RewardFunction, float]]:
    """Return each reward that is in use, with its weight, by the name under which it is logged."""
    functions: dict[str, tuple[RewardFunction, float]] = {}
    if weights.random:
        for stream, name in enumerate(("expert", "learned")):
            functions[name] = partial(_draw_random_rewards, stream), getattr(weights, name)
    else:
        if weights.expert:
            functions["expert"] = compute_expert_rewards, weights.expert
        if weights.learned:
            assert model is not None
            functions["learned"] = partial(compute_learned_rewards, model), weights.learned
    for import_path, weight in weights.custom.items():
        if weight:
            functions[import_path.rpartition(":")[2]] = import_object(import_path), weight
    return functions


@dataclass(frozen=True)
class BatchRewards:
    """Rewards of a batch. Each array has one entry for each episode."""

    components: dict[str, FloatArray]
    """The unweighted output of each reward function."""
    total: FloatArray


def compute_episode_rewards(
    scenes: Sequence[Scene],
    episodes: Sequence[Episode],
    model: RewardModel | None,
    weights: RewardWeights,
) -> BatchRewards:
    """Return the weighted rewards of `episodes`, where `scenes[i]` belongs to `episodes[i]`.

    With several rewards, each is divided by its standard deviation over all ranks' episodes, so
    that the weights hold whatever the rewards' scales are.
    """
    functions, components = build_reward_functions(weights, model), {}
    invalid_counts = np.array([sum(not turn.is_valid for turn in e.turns) for e in episodes])
    total = -weights.format_penalty * invalid_counts
    for name, (function, weight) in functions.items():
        values = components[name] = np.asarray(function(scenes, episodes), dtype=np.float64)
        if values.shape != total.shape or not np.isfinite(values).all():
            raise InputError(
                f"The reward '{name}' must return one finite number for each of {len(episodes)} "
                f"episodes. It returned shape {values.shape}, of which "
                f"{np.sum(~np.isfinite(values))} values are not finite."
            )
        std = np.std(distributed.all_gather_list(values)) if len(functions) > 1 else 1.0
        total = total + weight * values / max(std, _MIN_STD)
    return BatchRewards(components, total)
