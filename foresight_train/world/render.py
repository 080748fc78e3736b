"""A painter's-algorithm renderer for the robot's camera."""

from itertools import pairwise

import cv2
import numpy as np

from foresight_train.geometry.camera import NEAR_PLANE, compute_optical_pose
from foresight_train.geometry.overlay import SUBPIXEL_BITS, Pixels, to_subpixels
from foresight_train.geometry.paths import Points
from foresight_train.geometry.poses import Pose, to_body_frame
from foresight_train.world.layout import CAMERA
from foresight_train.world.scenery import Scenery

_OVERSAMPLING = 2
_FOCAL_LENGTHS = np.array([CAMERA.fx, CAMERA.fy]) * _OVERSAMPLING
_PRINCIPAL_POINT = (np.array([CAMERA.cx, CAMERA.cy]) + 0.5) * _OVERSAMPLING - 0.5


def _clip_to_near_plane(corners: Points) -> Points:
    clipped = []
    for start, end in pairwise([*corners, corners[0]]):
        if start[2] >= NEAR_PLANE:
            clipped.append(start)
        if (start[2] >= NEAR_PLANE) != (end[2] >= NEAR_PLANE):
            clipped.append(start + (end - start) * (NEAR_PLANE - start[2]) / (end[2] - start[2]))
    return np.array(clipped)


def _to_canvas(optical: Points, downscale: int) -> np.ndarray:
    depth = np.maximum(optical[..., 2:], NEAR_PLANE)
    pixels = optical[..., :2] / depth * _FOCAL_LENGTHS + _PRINCIPAL_POINT
    return to_subpixels((pixels + 0.5) / downscale - 0.5)


def render_view(scenery: Scenery, pose: Pose, downscale: int = 1) -> Pixels:
    """Render `scenery` from the robot's `pose`, at the camera's size divided by `downscale`."""
    size = CAMERA.width // downscale, CAMERA.height // downscale
    width, height = size[0] * _OVERSAMPLING, size[1] * _OVERSAMPLING
    canvas = np.empty((height, width, 3), np.uint8)
    cv2.rectangle(canvas, (0, 0), (width, height), scenery.sky_color, cv2.FILLED)
    optical = to_body_frame(scenery.corners, pose @ compute_optical_pose(CAMERA.mount))
    outlines = _to_canvas(optical, downscale)
    for face_index, visible_count in enumerate((optical[..., 2] >= NEAR_PLANE).sum(1).tolist()):
        if visible_count:
            outline = outlines[face_index]
            if visible_count < 4:
                outline = _to_canvas(_clip_to_near_plane(optical[face_index]), downscale)
            cv2.fillConvexPoly(canvas, outline, scenery.colors[face_index], shift=SUBPIXEL_BITS)
    view = cv2.resize(canvas, size, interpolation=cv2.INTER_AREA)
    return np.asarray(view, dtype=np.uint8)
