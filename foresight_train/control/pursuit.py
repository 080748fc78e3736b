"""Pure pursuit: steering along the circular arc through a lookahead point on the path."""

import math

import numpy as np
from pydantic import PositiveFloat

from foresight_train.geometry.paths import Points, compute_arc_lengths
from foresight_train.geometry.poses import to_body_frame_2d
from foresight_train.utils.config import Config

_SPACING_METERS = 0.05
_MAX_BEARING_RADIANS = math.pi / 3
"""At a larger bearing to the lookahead point, the robot rotates without advancing."""


class Limits(Config):
    """The velocity limits and distances of `PurePursuit`."""

    speed: PositiveFloat = 1.0
    """Maximum forward speed, in m/s."""
    turn_rate: PositiveFloat = 1.5
    """Maximum angular speed, in rad/s."""
    lookahead: PositiveFloat = 0.5
    """Distance along the path to the point that the robot steers toward, in meters."""
    goal_radius: PositiveFloat = 0.1
    """Distance from the end of the path at which the robot stops, in meters."""


class PurePursuit:
    """Tracks one `path` [points, 2] in meters, in the frame of the poses passed to `command`."""

    def __init__(self, path: Points, limits: Limits | None = None) -> None:
        self._limits = limits or Limits()
        lengths = compute_arc_lengths(path)
        samples = np.append(np.arange(0, lengths[-1], _SPACING_METERS), lengths[-1])
        self.remaining_path = np.column_stack([np.interp(samples, lengths, row) for row in path.T])
        """The resampled path, from the point nearest to the last pose onward."""

    @property
    def remaining_distance(self) -> float:
        """The length of `remaining_path`, in meters."""
        return _SPACING_METERS * (len(self.remaining_path) - 1)

    def command(self, pose: Points) -> tuple[float, float]:
        """Return the speed (m/s) and turn rate (rad/s) at `pose` (x, y, yaw), or 0, 0 when done."""
        limits, lookahead_index = self._limits, round(self._limits.lookahead / _SPACING_METERS)
        # Search only the next segment, so that a path that bends back is not shortcut.
        offsets = self.remaining_path[: 4 * lookahead_index + 1] - pose[:2]
        path = self.remaining_path = self.remaining_path[int((offsets * offsets).sum(1).argmin()) :]
        x, y = to_body_frame_2d(path[min(lookahead_index, len(path) - 1)], pose).tolist()
        distance, bearing, radius = math.hypot(x, y), math.atan2(y, x), limits.goal_radius
        if self.remaining_distance <= radius and (distance <= radius or x <= 0):
            return 0.0, 0.0
        if abs(bearing) > _MAX_BEARING_RADIANS:
            return 0.0, math.copysign(limits.turn_rate, bearing)
        curvature = 2 * math.sin(bearing) / max(distance, _SPACING_METERS)
        # Reducing the speed preserves the curvature. Clipping the turn rate would widen the arc.
        speed = min(limits.speed, limits.turn_rate / max(abs(curvature), 1e-9))
        return speed, speed * curvature
