"""The row score: the Hausdorff distances of many pairs of plans."""

import numpy as np
from scipy.spatial.distance import directed_hausdorff

from foresight_train.geometry.distances import compute_hausdorff_distance
from speed.job import Job, Side


def _sample_plan_pairs(job: Job) -> np.ndarray:
    return np.random.default_rng(0).random((2, job.scene_count, 10, 2))


def prepare_score_ours(job: Job) -> Side:
    """Score all pairs in one vectorized call."""
    plans = _sample_plan_pairs(job)
    return Side(lambda: compute_hausdorff_distance(*plans), {})


def prepare_score_peer(job: Job) -> Side:
    """Call SciPy for each pair, with a shared `rng` so that it need not seed one per call."""
    plans, rng = _sample_plan_pairs(job), np.random.default_rng(0)

    def compute_distances() -> list[float]:
        return [
            max(directed_hausdorff(a, b, rng)[0], directed_hausdorff(b, a, rng)[0])
            for a, b in zip(*plans, strict=True)
        ]

    return Side(compute_distances, {"rng": "shared"})
