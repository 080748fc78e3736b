"""Degenerate plans that test a reward model for reward hacking before GRPO can exploit it."""

import numpy as np

from foresight_train.geometry.paths import NUM_WAYPOINTS, Points, resample_polyline

_ZIGZAG_AMPLITUDE = 0.12


def build_probe_plans(expert: Points) -> dict[str, Points]:
    """Return, by name, plans that should score below `expert`, in normalized image coordinates."""
    start, end = expert[0], expert[-1]
    offsets = np.zeros((NUM_WAYPOINTS, 2))
    offsets[1:-1, 0] = _ZIGZAG_AMPLITUDE * (-1) ** np.arange(NUM_WAYPOINTS - 2)
    return {
        "zero-length": np.tile(start, (NUM_WAYPOINTS, 1)),
        "zigzag": np.clip(expert + offsets, 0, 1),
        "off-ground": resample_polyline(np.array([start, (end[0], 0.0)])),
    }
