"""Building a `Camera` from a bag's CameraInfo and TF messages."""

from pathlib import Path
from typing import Any

import numpy as np

from foresight_train.geometry.camera import Camera, Mount, compute_mount_fields
from foresight_train.geometry.poses import Pose, make_poses_from_quaternions
from foresight_train.scenes.rig import Rig
from foresight_train.utils.config import validate_record
from foresight_train.utils.errors import InputError

GROUND_FRAME = "base_footprint"
_LENS_BY_DISTORTION_MODEL = {
    "plumb_bob": "plumb_bob",
    "rational_polynomial": "plumb_bob",
    "equidistant": "fisheye",
    "fisheye": "fisheye",
}


def flatten_pose(position: Any, orientation: Any) -> tuple[float, ...]:
    """Return (x, y, z, qx, qy, qz, qw) from a ROS point or vector and a quaternion."""
    quaternion = orientation.x, orientation.y, orientation.z, orientation.w
    return position.x, position.y, position.z, *quaternion


class StaticTransformTree:
    """The TF tree, restricted to the transforms that are constant throughout a bag."""

    def __init__(self) -> None:
        self._links: dict[str, tuple[str, tuple[float, ...]]] = {}
        self._dynamic_frames: set[str] = set()

    def add_transform(self, parent: str, child: str, components: tuple[float, ...]) -> None:
        """Record a transform in `flatten_pose` order. One that changes is excluded from lookups."""
        if self._links.setdefault(child, (parent, components)) != (parent, components):
            self._dynamic_frames.add(child)

    def _compute_ancestor_poses(self, frame: str) -> dict[str, Pose]:
        poses = {frame: np.eye(4)}
        while frame in self._links and frame not in self._dynamic_frames:
            parent, components = self._links[frame]
            if parent in poses:
                break
            row = np.array([components])
            link = make_poses_from_quaternions(row[:, :3], row[:, 3:])[0]
            poses[parent], frame = link @ poses[frame], parent
        return poses

    def lookup_transform(self, frame: str, reference_frame: str) -> Pose | None:
        """Return the pose of `frame` in `reference_frame`, or None without a static chain."""
        poses, reference_poses = map(self._compute_ancestor_poses, (frame, reference_frame))
        ancestors = (name for name in poses if name in reference_poses)
        return next((np.linalg.inv(reference_poses[a]) @ poses[a] for a in ancestors), None)


def resolve_base_height(rig: Rig, transforms: StaticTransformTree, base_frame: str) -> float | None:
    """Return the height of `base_frame` in meters from the rig, or else from TF, or else None."""
    if rig.base_height is not None:
        return rig.base_height
    pose = transforms.lookup_transform(base_frame, GROUND_FRAME)
    return None if pose is None else float(pose[2, 3])


def build_mount_from_tf(
    path: Path, rig: Rig, transforms: StaticTransformTree, base_frame: str, optical_frame: str
) -> Mount:
    """Compute the mount of `optical_frame` relative to the ground under `base_frame`."""
    hint = "Pass --rig FILE with 'mount: {height: METERS, pitch: DEGREES_DOWN}'."
    if (pose := transforms.lookup_transform(optical_frame, base_frame)) is None:
        raise InputError(
            f"{path} has no static TF from '{base_frame}' to '{optical_frame}'. {hint}"
        )
    if not pose[0, 2] > 0.3:
        raise InputError(
            f"{path}: the z axis of the image frame '{optical_frame}' does not point forward, so "
            f"it is not the optical frame of a front camera. {hint}"
        )
    if (height := resolve_base_height(rig, transforms, base_frame)) is None:
        raise InputError(
            f"{path} has no height above the ground for '{base_frame}', because TF has no "
            f"{GROUND_FRAME}. Pass --rig FILE with 'base_height: METERS'."
        )
    pose[2, 3] += height
    return validate_record(Mount, compute_mount_fields(pose), f"{path}, TF")


def build_camera_from_info(source: str, info: Any, mount: Mount, rectified: bool) -> Camera:
    """Convert a CameraInfo message. If `rectified`, use its P matrix and no distortion."""

    def read_field(name: str) -> list[float]:
        # ROS 1 uses uppercase field names.
        return getattr(info, name if hasattr(info, name) else name.upper()).tolist()

    matrix = np.reshape(read_field("p" if rectified else "k"), (3, -1))
    if not matrix[0, 0]:
        raise InputError(
            f"{source} is all zeros, so the camera is not calibrated. Pass --rig FILE."
        )
    if max(info.binning_x, info.binning_y) > 1 or info.roi.width not in (0, info.width):
        raise InputError(f"{source} has binning or a region of interest. Pass --rig FILE.")
    lens = _LENS_BY_DISTORTION_MODEL.get(info.distortion_model, info.distortion_model)
    distortion = read_field("d")
    if rectified or (lens != "fisheye" and not any(distortion)):
        lens, distortion = "pinhole", []
    (fx, _, cx), (_, fy, cy) = matrix[:2, :3].tolist()
    values = {"width": info.width, "height": info.height, "fx": fx, "fy": fy, "cx": cx, "cy": cy}
    values |= {"lens": lens, "distortion": distortion, "mount": mount}
    return validate_record(Camera, values, source)
