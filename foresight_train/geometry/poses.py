"""Rigid poses: 4 x 4 body-to-world matrices, or (x, y, yaw) in the `_2d` functions."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.spatial.transform import Rotation

from foresight_train.geometry.paths import Points

Pose = NDArray[np.float64]


def make_planar_pose(x: ArrayLike, y: ArrayLike, yaw: ArrayLike) -> Pose:
    """Return [..., 4, 4] poses on flat ground. `yaw` is in radians, counterclockwise."""
    pose = np.tile(np.eye(4), (*np.shape(yaw), 1, 1))
    pose[..., 0, 0] = pose[..., 1, 1] = np.cos(yaw)
    pose[..., 1, 0] = np.sin(yaw)
    pose[..., 0, 1] = -pose[..., 1, 0]
    pose[..., 0, 3], pose[..., 1, 3] = x, y
    return pose


def to_body_frame(points: Points, pose: Pose) -> Points:
    """Transform [..., 3] world `points` to the body frame of `pose`."""
    return (points - pose[:3, 3]) @ pose[:3, :3]


def to_world_frame(points: Points, pose: Pose) -> Points:
    """Transform [..., 3] `points` in the body frame of `pose` to the world frame."""
    return points @ pose[:3, :3].T + pose[:3, 3]


def _make_rotation_2d(yaw: float) -> NDArray[np.float64]:
    return np.array([[math.cos(yaw), math.sin(yaw)], [-math.sin(yaw), math.cos(yaw)]])


def to_body_frame_2d(points: Points, pose: Points) -> Points:
    """Transform [..., 2] world `points` to the body frame of `pose` (x, y, yaw)."""
    return (points - pose[:2]) @ _make_rotation_2d(pose[2]).T


def to_world_frame_2d(points: Points, pose: Points) -> Points:
    """Transform [..., 2] `points` in the body frame of `pose` (x, y, yaw) to the world frame."""
    return points @ _make_rotation_2d(pose[2]) + pose[:2]


def append_zero_height(points: Points) -> Points:
    """Extend [..., 2] `points` to [..., 3] with z = 0."""
    return np.concatenate([points, np.zeros_like(points[..., :1])], axis=-1)


def _make_poses(positions: Points, rotation: Rotation) -> Pose:
    poses = np.tile(np.eye(4), (len(positions), 1, 1))
    poses[:, :3, :3], poses[:, :3, 3] = rotation.as_matrix(), positions
    return poses


def make_poses_from_euler_angles(positions: Points, angles: NDArray[np.float64]) -> Pose:
    """Return [N, 4, 4] poses from [N, 3] (roll, pitch, yaw) `angles` in radians, as in ROS."""
    return _make_poses(positions, Rotation.from_euler("xyz", angles))


def make_poses_from_quaternions(positions: Points, quaternions: NDArray[np.float64]) -> Pose:
    """Return [N, 4, 4] poses from (x, y, z, w) `quaternions`; NaN where the norm is far from 1."""
    is_unit = np.abs(np.linalg.norm(quaternions, axis=1) - 1) < 0.1
    poses = _make_poses(positions, Rotation.from_quat(np.where(is_unit[:, None], quaternions, 1.0)))
    poses[~is_unit] = np.nan
    return poses
