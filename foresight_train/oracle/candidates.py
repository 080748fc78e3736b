"""Candidate plans for ranking."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from foresight_train.geometry.distances import compute_plan_error
from foresight_train.geometry.paths import Points
from foresight_train.models.options import Sampling
from foresight_train.models.rollout import make_branching, play
from foresight_train.models.vlm import Vlm
from foresight_train.oracle.noise import NoisyPlanSampler
from foresight_train.preferences.records import MAX_TASK_CANDIDATES, Candidate, Task
from foresight_train.scenes.scene import Scene
from foresight_train.utils.config import Config

_MIN_DISTANCE = 0.02
_MAX_NOISE_DRAWS = 100


class CandidateGenerationConfig(Config):
    """Which scenes are queued for ranking, and with which plans."""

    train_scenes: PositiveInt = 1000
    """The maximum number of training scenes to queue."""
    validation_scenes: NonNegativeInt = 100
    """The maximum number of validation scenes to queue, for the reward model's accuracy."""
    candidates: int = Field(4, ge=2, le=MAX_TASK_CANDIDATES)
    """The number of plans in each ranking task."""
    samples: PositiveInt = 2
    """The number of them sampled from the model. The expert's and noisy plans are the rest."""
    pool_factor: PositiveInt = 4
    """With a reward model, the number of training scenes scored for each one that is queued."""
    batch_size: PositiveInt = 16
    """The number of scenes that are sampled together."""


def select_scenes(
    scenes: Sequence[Scene], count: int, task_counts: Mapping[str, int], seed: int
) -> list[Scene]:
    """Return `count` random scenes, and prefer those with the lowest `task_counts`."""
    shuffled = [scenes[index] for index in np.random.default_rng(seed).permutation(len(scenes))]
    return sorted(shuffled, key=lambda scene: task_counts.get(scene.id, 0))[:count]


def sample_plans(
    vlm: Vlm, scenes: Sequence[Scene], count: int, batch_size: int = 16, seed: int = 0
) -> dict[str, list[Points]]:
    """Return the valid ones of `count` sampled first plans for each scene, by scene id."""
    groups = play(vlm, scenes, Sampling(), 0, batch_size, seed, make_branching(count, max_turns=1))
    return {
        scene.id: [plan for episode in episodes if (plan := episode.plans[0]) is not None]
        for scene, episodes in zip(scenes, groups, strict=True)
    }


def generate_candidate_tasks(
    vlm: Vlm, scenes: Sequence[Scene], config: CandidateGenerationConfig, seed: int = 0
) -> Iterator[Task]:
    """Yield a ranking task for each scene, whose plans differ enough to be told apart."""
    noise = NoisyPlanSampler(scenes, seed)
    samples = sample_plans(vlm, scenes, config.samples, config.batch_size, seed)
    for scene in scenes:
        plans = [("model", plan) for plan in samples[scene.id]] + [("expert", scene.trajectory)]
        selected: list[tuple[str, Points]] = []
        for source, plan in chain(plans, islice(noise.iter_noisy_plans(scene), _MAX_NOISE_DRAWS)):
            if all(compute_plan_error(plan, other) > _MIN_DISTANCE for _, other in selected):
                selected.append((source, plan))
            if len(selected) == config.candidates:
                break
        candidates = (
            Candidate(scene_id=scene.id, trajectory=p.tolist(), source=s) for s, p in selected
        )
        yield Task(candidates=tuple(candidates))
