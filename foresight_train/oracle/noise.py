"""Plans with the kinds of error that a planner makes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from foresight_train.geometry.camera import Camera
from foresight_train.geometry.paths import (
    NUM_WAYPOINTS,
    Points,
    compute_arc_lengths,
    resample_polyline,
)
from foresight_train.scenes.scene import Scene

NOISE_KINDS = ("wrong branch", "drift", "too short", "cut corner")
_KIND_PROBABILITIES = (0.5, 0.3, 0.1, 0.1)
_PROGRESS = np.linspace(0, 1, NUM_WAYPOINTS)[:, None]


def _add_drift(plan: Points, std: float, rng: np.random.Generator) -> Points:
    start, bow, end = rng.normal(0, std, (3, 1, 2)) * (1, 0.2)
    start *= (0.5, 0)
    return plan + (1 - _PROGRESS) * start + np.sin(np.pi * _PROGRESS) * bow / 2 + _PROGRESS * end


class NoisyPlanSampler:
    """Perturbs expert plans. A wrong branch is another scene's plan, so only the image shows it."""

    def __init__(self, scenes: Sequence[Scene], seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self._plans: dict[tuple[Camera | None, str], list[Points]] = defaultdict(list)
        for scene in scenes:
            self._plans[scene.camera, scene.category].append(scene.trajectory)

    def iter_noisy_plans(self, scene: Scene) -> Iterator[tuple[str, Points]]:
        """Yield (kind, [10, 2] plan) without end. Some plans stay within the tolerance."""
        while True:
            yield self._draw_plan(scene, self._rng)

    def _draw_plan(self, scene: Scene, rng: np.random.Generator) -> tuple[str, Points]:
        expert = scene.trajectory
        kind = NOISE_KINDS[rng.choice(len(NOISE_KINDS), p=_KIND_PROBABILITIES)]
        if kind == "wrong branch":
            others = self._plans[scene.camera, scene.category]
            plan = others[rng.integers(len(others))]
        elif kind == "drift":
            plan = _add_drift(expert, rng.uniform(0.02, 0.2), rng)
        elif kind == "too short":
            length = compute_arc_lengths(expert)[-1] * rng.uniform(0.3, 0.9)
            plan = resample_polyline(expert, max_length=length)
        else:
            plan = _add_drift(resample_polyline(expert[[0, -1]]), 0.02, rng)
        return kind, np.clip(plan, 0, 1).round(4) + 0.0  # Adding zero turns -0.0 into 0.0.
