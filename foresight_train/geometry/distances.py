"""Distances between plans, in normalized image coordinates."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from foresight_train.geometry.paths import Points

FloatArray = NDArray[np.float64]

_PAIR_BATCH_SIZE = 512

MAX_PLAN_DISTANCE = math.sqrt(2)
"""The image diagonal, which is the error of a missing or unparsable plan."""


def compute_squared_distances(first: Points, second: Points) -> FloatArray:
    """Return [..., N, M] squared distances between `first` [..., N, 2] and `second` [..., M, 2]."""
    dx = first[..., :, None, 0] - second[..., None, :, 0]
    dy = first[..., :, None, 1] - second[..., None, :, 1]
    return dx * dx + dy * dy


def _reduce_pairs(
    reduce: Callable[[FloatArray], FloatArray], first: Points, second: Points
) -> FloatArray:
    """Apply `reduce` to [N, M, pairs] squared distances, in batches that fit the CPU cache."""
    shape = np.broadcast_shapes(first.shape[:-2], second.shape[:-2])
    first, second = (
        np.broadcast_to(points, shape + points.shape[-2:]).reshape(-1, *points.shape[-2:])
        for points in (first, second)
    )
    squared_results = np.empty(len(first))
    for start in range(0, len(squared_results), _PAIR_BATCH_SIZE):
        batch = slice(start, start + _PAIR_BATCH_SIZE)
        deltas = first[batch].T.copy()[:, :, None] - second[batch].T.copy()[:, None]
        squared_results[batch] = reduce(np.square(deltas, out=deltas).sum(0))
    return np.sqrt(squared_results).reshape(shape)


def _reduce_hausdorff(squared: FloatArray) -> FloatArray:
    return np.maximum(squared.min(0).max(0), squared.min(1).max(0))


def _reduce_frechet(squared: FloatArray) -> FloatArray:
    costs = np.maximum.accumulate(squared[0])
    for row in squared[1:]:
        previous, costs = np.minimum(costs[:-1], costs[1:]), np.maximum(costs, row)
        for index in range(1, len(row)):
            costs[index] = np.maximum(np.minimum(previous[index - 1], costs[index - 1]), row[index])
    return costs[-1]


def compute_hausdorff_distance(first: Points, second: Points) -> FloatArray:
    """Return the symmetric Hausdorff distance of [..., points, 2] plans; leading axes broadcast."""
    return _reduce_pairs(_reduce_hausdorff, first, second)


def compute_frechet_distance(first: Points, second: Points) -> FloatArray:
    """Return the discrete Fréchet distance, which unlike Hausdorff depends on waypoint order."""
    return _reduce_pairs(_reduce_frechet, first, second)


def compute_plan_error(plan: Points | None, expert: Points) -> float:
    """Return the Hausdorff distance to `expert`, or `MAX_PLAN_DISTANCE` if `plan` is None."""
    if plan is None:
        return MAX_PLAN_DISTANCE
    return math.sqrt(_reduce_hausdorff(compute_squared_distances(plan, expert)))
