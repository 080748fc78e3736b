"""Projection from the robot's body frame to the image, and back onto flat ground."""

from functools import lru_cache
from typing import Literal, Self

import cv2
import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat, model_validator
from scipy.spatial.transform import Rotation

from foresight_train.geometry.paths import Points, compute_arc_lengths, resample_polyline
from foresight_train.geometry.poses import Pose, to_body_frame
from foresight_train.utils.config import Config

NEAR_PLANE = 0.05
"""The minimum depth of a visible point, in meters."""
MAX_GROUND_DISTANCE = 50.0
"""The default range limit of back-projection, in meters."""
MIN_PLAN_LENGTH = 0.03
"""The minimum visible length of a plan, in normalized image coordinates."""

_OPTICAL_AXES = np.array([[0.0, 0, 1], [-1, 0, 0], [0, -1, 0]])
_COEFFICIENT_COUNTS = {"pinhole": (0,), "plumb_bob": (4, 5, 8), "fisheye": (0, 4)}


class Mount(Config):
    """The camera's extrinsics, relative to the ground point that the poses track."""

    height: PositiveFloat
    """Meters above the ground."""
    forward: float = 0.0
    """Meters along the body's x axis."""
    left: float = 0.0
    """Meters along the body's y axis."""
    pitch: float = 0.0
    """Degrees; positive tilts the camera down."""
    roll: float = 0.0
    """Degrees about the body's x axis; positive lowers the right side."""
    yaw: float = 0.0
    """Degrees; positive turns the camera left."""


@lru_cache(maxsize=64)
def compute_optical_pose(mount: Mount) -> Pose:
    """Return the pose of the optical frame (x right, y down, z forward) in the body frame."""
    pose = np.eye(4)
    rotation = Rotation.from_euler("xyz", [mount.roll, mount.pitch, mount.yaw], degrees=True)
    pose[:3, :3] = rotation.as_matrix() @ _OPTICAL_AXES
    pose[:3, 3] = mount.forward, mount.left, mount.height
    return pose


def compute_mount_fields(pose: Pose) -> dict[str, float]:
    """Invert `compute_optical_pose`, and return the unvalidated fields of a `Mount`."""
    angles = Rotation.from_matrix(pose[:3, :3] @ _OPTICAL_AXES.T).as_euler("xyz", degrees=True)
    names = "forward", "left", "height", "roll", "pitch", "yaw"
    return dict(zip(names, (np.append(pose[:3, 3], angles).round(9) + 0.0).tolist(), strict=True))


class Camera(Config):
    """A calibrated camera. The intrinsics are in pixels of a `width` x `height` image."""

    width: int = Field(gt=1)
    """The image width in pixels."""
    height: int = Field(gt=1)
    """The image height in pixels."""
    fx: PositiveFloat
    """The horizontal focal length in pixels."""
    fy: PositiveFloat
    """The vertical focal length in pixels."""
    cx: float
    """The principal point's x coordinate in pixels."""
    cy: float
    """The principal point's y coordinate in pixels."""
    lens: Literal["pinhole", "plumb_bob", "fisheye"] = "pinhole"
    """The distortion model."""
    distortion: tuple[float, ...] = ()
    """The distortion coefficients, in OpenCV's order."""
    mount: Mount
    """The extrinsics."""

    @model_validator(mode="after")
    def _check_lens(self) -> Self:
        if len(self.distortion) not in _COEFFICIENT_COUNTS[self.lens]:
            counts = " or ".join(map(str, _COEFFICIENT_COUNTS[self.lens]))
            raise ValueError(f"lens '{self.lens}' takes {counts} distortion coefficients")
        if not (0 < self.cx < self.width and 0 < self.cy < self.height):
            raise ValueError("cx and cy must be inside the image; check width and height")
        return self

    @property
    def _intrinsics(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        matrix = np.array([[self.fx, 0, self.cx], [0, self.fy, self.cy], [0, 0, 1]])
        return matrix, np.array(self.distortion or (0.0,) * 4)

    @property
    def _max_pixel(self) -> NDArray[np.float64]:
        return np.array([self.width - 1.0, self.height - 1.0])

    def _undistort_points(self, points: Points) -> Points:
        """Map [N, 2] image points to (x, y) on the plane z = 1 of the optical frame."""
        undistort = cv2.fisheye.undistortPoints if self.lens == "fisheye" else cv2.undistortPoints
        pixels = (points * self._max_pixel)[:, None]
        return np.asarray(undistort(pixels, *self._intrinsics), dtype=np.float64).reshape(-1, 2)

    def project_points(self, points: Points) -> tuple[Points, NDArray[np.bool_]]:
        """Project [N, 3] body-frame `points`, in meters.

        Returns:
            [N, 2] normalized image coordinates, and an [N] mask of the points in view.
        """
        optical = to_body_frame(points, compute_optical_pose(self.mount))
        rays = optical / np.maximum(optical[:, 2:], NEAR_PLANE)
        rays[:, 2] = 1
        project = cv2.fisheye.projectPoints if self.lens == "fisheye" else cv2.projectPoints
        pixels = project(rays[:, None], np.zeros(3), np.zeros(3), *self._intrinsics)[0]
        image_points = pixels.reshape(-1, 2) / self._max_pixel
        in_view = (optical[:, 2] > NEAR_PLANE) & ((image_points >= 0) & (image_points <= 1)).all(1)
        if self.distortion:
            # The distortion polynomial is not monotonic: it maps far off-axis points into view.
            errors = np.linalg.norm(self._undistort_points(image_points) - rays[:, :2], axis=1)
            in_view &= errors < 0.1 * np.linalg.norm(rays, axis=1)
        return image_points, in_view

    def project_path_to_plan(self, path: Points) -> Points | None:
        """Project the first visible segment of an [N, 3] body-frame `path` to a [10, 2] plan.

        Returns None if the segment is shorter than `MIN_PLAN_LENGTH` in the image.
        """
        image_points, in_view = self.project_points(resample_polyline(path, 512))
        start = int(in_view.argmax())
        visible = image_points[start : start + int(np.append(in_view[start:], False).argmin())]
        is_long_enough = len(visible) > 1 and compute_arc_lengths(visible)[-1] >= MIN_PLAN_LENGTH
        return resample_polyline(visible) if is_long_enough else None

    def add_pitch_offset(self, degrees: float) -> Self:
        """Return a copy that is tilted down by an additional `degrees`."""
        mount = self.mount.model_copy(update={"pitch": self.mount.pitch + degrees})
        return self.model_copy(update={"mount": mount})

    def compute_ray_directions(self, points: Points) -> Points:
        """Return unnormalized [N, 3] body-frame rays through [N, 2] normalized image `points`."""
        rays = np.column_stack([self._undistort_points(points), np.ones(len(points))])
        return rays @ compute_optical_pose(self.mount)[:3, :3].T

    def back_project_points(
        self, points: Points, max_distance: float = MAX_GROUND_DISTANCE
    ) -> Points:
        """Intersect the rays through [N, 2] normalized image `points` with flat ground.

        Returns:
            [N, 3] body-frame points in meters. Points near or above the horizon are clamped to
            `max_distance` from the camera.
        """
        pose, rays = compute_optical_pose(self.mount), self.compute_ray_directions(points)
        rays /= np.linalg.norm(rays[:, :2], axis=1, keepdims=True)
        rays[:, 2] = np.minimum(rays[:, 2], -self.mount.height / max_distance)
        return pose[:3, 3] + rays * (self.mount.height / -rays[:, 2:])
