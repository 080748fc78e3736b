"""Re-rendering of a scene for a camera whose pitch differs from its calibration."""

from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from foresight_train.control.chunks import resample_to_chunk
from foresight_train.geometry.camera import Camera, compute_optical_pose
from foresight_train.geometry.overlay import Pixels
from foresight_train.geometry.paths import Points
from foresight_train.scenes.scene import Scene

_IMAGE_SIZE = 240, 160
_WARP_GRID_SIZE = 25, 17


class PitchedView(NamedTuple):
    """A frame and image-space plan as the pitched camera sees them, with the true chunk."""

    frame: Pixels
    plan: Points
    chunk: Points
    camera: Camera
    """The calibrated camera, without the pitch offset."""


@lru_cache(maxsize=64)
def _compute_source_pixels(camera: Camera, degrees: float) -> np.ndarray:
    """Return the (x, y) in the logged frame of each pixel of the pitched view."""
    grid = np.stack(np.meshgrid(*(np.linspace(0, 1, count) for count in _WARP_GRID_SIZE)), -1)
    rays = camera.add_pitch_offset(degrees).compute_ray_directions(grid.reshape(-1, 2))
    projected, _ = camera.project_points(compute_optical_pose(camera.mount)[:3, 3] + rays)
    offsets = (projected.reshape(grid.shape) - grid) * np.subtract(_IMAGE_SIZE, 1)
    pixels = np.indices(_IMAGE_SIZE[::-1])[::-1].transpose(1, 2, 0)
    return (pixels + cv2.resize(offsets, _IMAGE_SIZE)).astype(np.float32)


def render_pitched_view(scene: Scene, degrees: float = 0) -> PitchedView | None:
    """Warp the scene's current frame and reproject its path for a pitch offset of `degrees`.

    Returns:
        None if the scene has no camera or metric path, or if the path leaves the pitched view.
    """
    if scene.camera is None or scene.path is None:
        return None
    frame, plan = scene.history[-1].decode_pixels(_IMAGE_SIZE), scene.trajectory
    if degrees:
        pitched_plan = scene.camera.add_pitch_offset(degrees).project_path_to_plan(scene.path)
        if pitched_plan is None:
            return None
        map_x, map_y = cv2.split(_compute_source_pixels(scene.camera, degrees))
        warped = cv2.remap(frame, map_x, map_y, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)
        frame, plan = np.asarray(warped, np.uint8), pitched_plan
    return PitchedView(frame, plan, resample_to_chunk(scene.path), scene.camera)
