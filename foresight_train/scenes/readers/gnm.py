"""The GNM/ViNT format: one directory per log, with 0.jpg, 1.jpg, ... and traj_data.pkl."""

from functools import partial
from pathlib import Path

import numpy as np

from foresight_train.geometry.poses import make_planar_pose
from foresight_train.scenes.log import (
    DEFAULT_FRAME_INTERVAL_SECONDS,
    ReadOptions,
    RobotLog,
    get_episode_name,
)
from foresight_train.scenes.pose_trajectory import PoseTrajectory
from foresight_train.scenes.readers import image_files
from foresight_train.scenes.readers.array_pickle import read_arrays
from foresight_train.scenes.rig import Rig
from foresight_train.utils.errors import InputError

POSE_FILENAME = "traj_data.pkl"


def _read_trajectory(path: Path) -> PoseTrajectory:
    arrays = read_arrays(path)
    try:
        position = np.asarray(arrays["position"], dtype=np.float64)
        yaw = np.asarray(arrays["yaw"], dtype=np.float64).ravel()
    except KeyError as key:
        raise InputError(f"{path} has no {key} array.") from None
    except (TypeError, ValueError) as error:
        raise InputError(f"{path}: 'position' and 'yaw' must be numeric: {error}") from None
    if position.shape != (len(yaw), 2) or not len(yaw):
        raise InputError(
            f"{path}: 'position' must be N x 2 and 'yaw' N, not {position.shape} and {yaw.shape}."
        )
    timestamps = np.arange(len(yaw)) * DEFAULT_FRAME_INTERVAL_SECONDS
    poses = make_planar_pose(position[:, 0], position[:, 1], yaw)
    return PoseTrajectory.from_raw_poses(timestamps, poses, path)


class GnmReader:
    """Reads a GNM/ViNT log directory. The rig must include `camera`."""

    def can_read(self, path: Path, options: ReadOptions) -> bool:
        return (path / POSE_FILENAME).is_file()

    def open_log(self, path: Path, rig: Rig, options: ReadOptions) -> RobotLog:
        camera, trajectory = rig.require_camera(path), _read_trajectory(path / POSE_FILENAME)
        timestamps, images = trajectory.timestamps, image_files.find_numbered_images(path)
        image_files.check_no_missing_frames(path, images, indices := range(len(timestamps)))
        if len(images) > len(indices):
            raise InputError(
                f"{images[max(images)]} has no pose: {POSE_FILENAME} has {len(indices)} poses."
            )
        read_images = partial(image_files.read_image_files, list(images.values()))
        episode = get_episode_name(path)
        return RobotLog(episode, camera, trajectory, indices, timestamps, read_images)
