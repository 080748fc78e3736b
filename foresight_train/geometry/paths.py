"""Polylines, in meters or in normalized image coordinates."""

from itertools import chain
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

Points = NDArray[np.float64]
"""[..., points, axes]. Normalized image coordinates are (x, y) in [0, 1] from the top left.
The body frame is in meters: x forward, y left, z up."""

NUM_WAYPOINTS = 10
MAX_POINTS = 1000

_UnitFloat = Annotated[float, Field(ge=0, le=1)]
PlanRecord = Annotated[
    list[tuple[_UnitFloat, _UnitFloat]], Field(min_length=1, max_length=MAX_POINTS)
]
"""A serialized plan, validated by pydantic."""


def compute_arc_lengths(points: Points) -> NDArray[np.float64]:
    """Return the cumulative length of the polyline at each of its `points`, starting at 0."""
    return np.concatenate([[0.0], np.linalg.norm(np.diff(points, axis=0), axis=1).cumsum()])


def resample_polyline(
    points: Points, count: int = NUM_WAYPOINTS, max_length: float | None = None
) -> Points:
    """Return `count` points evenly spaced along the polyline, truncated to `max_length`."""
    arc_lengths = compute_arc_lengths(points)
    length = arc_lengths[-1] if max_length is None else min(max_length, arc_lengths[-1])
    targets = np.linspace(0, length, count)
    return np.stack([np.interp(targets, arc_lengths, axis) for axis in points.T], axis=1)


def to_plan(points: Points | list[tuple[float, float]]) -> Points:
    """Return `points` as a [NUM_WAYPOINTS, 2] array, resampling only if the count differs."""
    if isinstance(points, list):
        points = np.fromiter(chain.from_iterable(points), np.float64).reshape(-1, 2)
    plan = np.asarray(points, dtype=np.float64)
    return plan if len(plan) == NUM_WAYPOINTS else resample_polyline(plan)


def select_evenly_spaced_indices(count: int, limit: int | None) -> list[int]:
    """Return at most `limit` evenly spaced indices of `range(count)`; all if `limit` is None."""
    return np.linspace(0, count - 1, min(count, limit or count)).round().astype(int).tolist()
