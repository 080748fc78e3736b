"""Soft dynamic time warping (soft-DTW), batched over pairs of paths."""

import numpy as np

GAMMA = 1e-5
"""The default temperature of the soft minimum."""


def compute_soft_dtw(x: np.ndarray, y: np.ndarray, gamma: float = GAMMA) -> np.ndarray:
    """Return the soft-DTW cost, [pairs], of `x` and `y`, each [pairs, points, axes]."""
    costs = np.square(x[:, :, None] - y[:, None], dtype=np.float64).sum(-1).transpose(1, 2, 0)
    row_count, column_count, pair_count = costs.shape
    table = np.full((row_count + 1, column_count + 1, pair_count), np.inf)
    table[0, 0] = 0
    # The cells of one anti-diagonal do not depend on each other.
    for diagonal in range(row_count + column_count - 1):
        i = np.arange(max(0, diagonal - column_count + 1), min(row_count, diagonal + 1))
        j = diagonal - i
        predecessors = np.stack([table[i, j + 1], table[i + 1, j], table[i, j]])
        table[i + 1, j + 1] = costs[i, j] - gamma * np.logaddexp.reduce(-predecessors / gamma)
    return table[-1, -1]


def compute_path_distance(x: np.ndarray, y: np.ndarray, gamma: float = GAMMA) -> np.ndarray:
    """Return the square root of the soft-DTW divergence, which is quadratic in an offset.

    The shapes are those of `compute_soft_dtw`.
    """
    cross_cost, *self_costs = (compute_soft_dtw(*pair, gamma) for pair in ((x, y), (x, x), (y, y)))
    return np.sqrt((cross_cost - np.mean(self_costs, axis=0)).clip(0))
