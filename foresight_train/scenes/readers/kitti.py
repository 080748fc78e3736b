"""KITTI odometry: sequences/NN with images, calib.txt and times.txt, and poses/NN.txt."""

from functools import partial
from pathlib import Path

import numpy as np

from foresight_train.geometry.camera import Camera
from foresight_train.scenes.frame import validate_image_and_get_size
from foresight_train.scenes.log import ReadOptions, RobotLog
from foresight_train.scenes.readers import image_files
from foresight_train.scenes.rig import Rig
from foresight_train.utils.config import validate_record
from foresight_train.utils.errors import InputError


def _read_matrix(path: Path, column_count: int, prefix: str = "") -> np.ndarray:
    """Parse the lines of `path` that start with `prefix` as rows of numbers."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
        rows = [line.removeprefix(prefix).split() for line in lines if line.startswith(prefix)]
        values = np.array([row for row in rows if row], dtype=np.float64)
    except ValueError:
        values = np.empty(0)
    if values.ndim != 2 or values.shape[1] != column_count:
        message = f"{path} must have {column_count} number(s) on each line {prefix}"
        raise InputError(f"{message.strip()}.")
    return values


class KittiReader:
    """Reads the left camera of a KITTI odometry sequence, in color if available."""

    def can_read(self, path: Path, options: ReadOptions) -> bool:
        return (path / "times.txt").is_file() and (path / "calib.txt").is_file()

    def open_log(self, path: Path, rig: Rig, options: ReadOptions) -> RobotLog:
        camera_index = 2 if (path / "image_2").is_dir() else 0
        directory = path / f"image_{camera_index}"
        pose_file = path.parents[1] / f"poses/{path.name}.txt"
        if not directory.is_dir() or not (images := image_files.find_numbered_images(directory)):
            raise InputError(f"{path} has no frames in image_0 or image_2.")
        if not pose_file.is_file():
            raise InputError(
                f"{pose_file} is missing. KITTI has poses for sequences 00 to 10 only."
            )
        if rig.poses != "camera" or not (rig.camera or rig.mount):
            raise InputError(f"{path} is KITTI odometry, which requires --rig kitti.")
        indices, first_image = list(images), images[min(images)]
        image_files.check_no_missing_frames(directory, images, range(indices[0], indices[-1]))

        projection = _read_matrix(path / "calib.txt", 12, f"P{camera_index}:")[0].reshape(3, 4)
        width, height = validate_image_and_get_size(str(first_image), first_image.read_bytes())
        (fx, _, cx, tx), (_, fy, cy, _) = projection[:2]
        values = {"width": width, "height": height, "fx": fx, "fy": fy, "cx": cx, "cy": cy}
        values["mount"] = rig.mount
        camera = rig.camera or validate_record(Camera, values, path / "calib.txt")

        times, rows = _read_matrix(path / "times.txt", 1)[:, 0], _read_matrix(pose_file, 12)
        if len(rows) != len(times) or indices[-1] >= len(rows):
            raise InputError(
                f"{pose_file} has {len(rows)} lines and times.txt {len(times)}, "
                f"but both need one for every frame up to {indices[-1]}."
            )
        poses = np.tile(np.eye(4), (len(rows), 1, 1))
        poses[:, :3] = rows.reshape(-1, 3, 4)
        poses[:, :3, 3] -= poses[:, :3, 0] * tx / fx  # KITTI's poses are those of camera 0.
        trajectory = rig.to_ground_trajectory(times, poses, camera, pose_file)
        read_images = partial(image_files.read_image_files, list(images.values()))
        episode = f"kitti/{path.name}"
        return RobotLog(episode, camera, trajectory, indices, times[indices], read_images)
