"""The expert planner: the minimum-cost route to the target gate from any position."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d

from foresight_train.geometry.paths import Points, resample_polyline
from foresight_train.world.layout import PERSONAL_SPACE, PLAZA_HALF_WIDTH, Mission

_ROW_SPACING = 0.25
_NUM_ROWS = 32
_LANE_YS = np.linspace(-PLAZA_HALF_WIDTH, PLAZA_HALF_WIDTH, 181)
_LANE_OFFSETS = np.arange(-10, 11)
_LATERAL_METERS = _LANE_OFFSETS * (_LANE_YS[1] - _LANE_YS[0])
# The squared term spreads lateral motion over many rows, which straightens the route.
_STEP_COSTS = np.hypot(_ROW_SPACING, _LATERAL_METERS) + _LATERAL_METERS**2
_REACHABLE_LANES = np.clip(np.arange(len(_LANE_YS))[:, None] + _LANE_OFFSETS, 0, len(_LANE_YS) - 1)


def _compute_proximity_cost(distance: NDArray[np.float64], margin: float) -> NDArray[np.float64]:
    return np.maximum(1 - distance / margin, 0) ** 2


class Expert:
    """Solves `mission` once, by dynamic programming on a grid of rows (x) and lanes (y)."""

    def __init__(self, mission: Mission) -> None:
        self._mission, self._destination = mission, mission.destination
        self._row_xs = self._destination[0] - _ROW_SPACING * np.arange(_NUM_ROWS)

    @cached_property
    def _next_lanes(self) -> NDArray[np.int64]:
        """[rows, lanes]: the optimal lane in the next row toward the wall."""
        mission, person_margin = self._mission, PERSONAL_SPACE + 0.3
        cells = np.stack(np.meshgrid(self._row_xs, _LANE_YS, indexing="ij"), axis=-1)
        cell_cost = (
            20 * _compute_proximity_cost(mission.compute_clearance(cells), 0.4)
            + 4 * _compute_proximity_cost(mission.compute_lawn_distance(cells), 0.35)
            + 20 * _compute_proximity_cost(mission.compute_person_distance(cells), person_margin)
        )
        cost_to_go = 100 * np.abs(_LANE_YS - self._destination[1])
        next_lanes = np.zeros((_NUM_ROWS, len(_LANE_YS)), dtype=int)
        lanes = np.arange(len(_LANE_YS))
        for row in range(1, _NUM_ROWS):
            costs = cost_to_go[_REACHABLE_LANES] + _STEP_COSTS
            best = costs.argmin(1)
            next_lanes[row] = _REACHABLE_LANES[lanes, best]
            cost_to_go = costs[lanes, best] + cell_cost[row]
        return next_lanes

    def compute_route(self, position: Points) -> Points:
        """Return the [points, 2] world-frame route from `position` (x, y) to the destination."""
        lane = int(np.abs(_LANE_YS - position[1]).argmin())
        points = [position]
        for row in range(int(np.abs(self._row_xs - position[0]).argmin()), 1, -1):
            lane = self._next_lanes[row, lane]
            points.append(np.array([self._row_xs[row - 1], _LANE_YS[lane]]))
        route = np.array([*points, self._destination])
        smoothed = gaussian_filter1d(route, 0.8, axis=0, mode="nearest")
        smoothed[[0, -1]] = route[[0, -1]]
        return smoothed

    def compute_action(self, pose: Points) -> NDArray[np.float32]:
        """Return (speed, turn rate), as fractions of their limits, to follow the route."""
        route = self.compute_route(pose[:2])
        offset = resample_polyline(route, 2, max_length=0.4)[-1] - pose[:2]
        heading_error = np.angle(complex(*offset) * np.exp(-1j * pose[2]))
        speed, turn_rate = max(np.cos(heading_error), 0) ** 8, np.clip(3 * heading_error, -1, 1)
        return np.array([speed, turn_rate], dtype=np.float32)
