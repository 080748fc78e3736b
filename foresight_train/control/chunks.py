"""Waypoint chunks: 10 evenly spaced waypoints in the robot frame (x forward, y left, meters)."""

from collections.abc import Callable, Sequence

import numpy as np

from foresight_train.geometry.camera import Camera
from foresight_train.geometry.overlay import Pixels
from foresight_train.geometry.paths import NUM_WAYPOINTS, Points, resample_polyline

WaypointProjector = Callable[[Sequence[Pixels], Points], Points]
"""Maps camera frames and their image-space plans [batch, 10, 2] to chunks [batch, 10, 2]."""


def resample_to_chunk(path: Points, length: float | None = None) -> Points:
    """Resample `path` to a chunk [10, 2] that leads away from the robot.

    Args:
        path: [points, 2 or 3] in the robot frame. It need not start at the origin.
        length: The arc length to cover, in meters. By default, the whole path.
    """
    return resample_polyline(np.vstack([np.zeros(2), path[:, :2]]), NUM_WAYPOINTS + 1, length)[1:]


def back_project_plan(plan: Points, camera: Camera) -> Points:
    """Convert `plan`, in normalized image coordinates, to a chunk on the ground plane.

    The result is exact if the ground is flat and `camera` is calibrated correctly.
    """
    return resample_to_chunk(camera.back_project_points(resample_polyline(plan, 64)))


def flat_ground(camera: Camera) -> WaypointProjector:
    """Return a projector that back-projects plans onto the ground plane and ignores the frames."""
    return lambda _, plans: np.array([back_project_plan(plan, camera) for plan in plans])
