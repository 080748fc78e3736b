"""A rig: a robot's calibration and its scene extraction parameters."""

from pathlib import Path
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import NonNegativeFloat, PositiveFloat, model_validator

from foresight_train.geometry.camera import Camera, Mount, compute_optical_pose
from foresight_train.geometry.poses import Pose
from foresight_train.scenes.pose_trajectory import PoseTrajectory
from foresight_train.utils.config import Config, read_yaml, validate_record
from foresight_train.utils.errors import InputError
from foresight_train.utils.files import find_bundled_file, list_bundled_files

_PRESET_DIRECTORY = "data/rigs"


class Rig(Config):
    """The contents of a rig's YAML file."""

    name: str
    """The category of the imported scenes. Defaults to the YAML file's stem."""
    warning: str = ""
    """Text shown in the summary of every import with this rig."""
    camera: Camera | None = None
    """The full calibration, which overrides any in the log."""
    mount: Mount | None = None
    """The extrinsics only, for a log that contains the intrinsics."""
    base_height: NonNegativeFloat | None = None
    """The height of the body frame above the ground, in meters."""
    poses: Literal["body", "camera"] = "body"
    """The frame of the logged poses: body (x forward, z up) or camera (z forward, y down)."""
    horizon: PositiveFloat = 4.8
    """The path length that a plan covers, in meters."""
    history_spacing: PositiveFloat = 1.06
    """The minimum distance between history frames, in meters."""
    scene_spacing: NonNegativeFloat = 0.5
    """The minimum distance between scenes, in meters."""
    top_speed: PositiveFloat = 20.0
    """The maximum speed in m/s. Faster motion counts as a pose jump."""
    longest_gap: PositiveFloat = 1.0
    """The maximum interval between poses, in seconds. Longer gaps are not interpolated."""

    @model_validator(mode="after")
    def _check_single_mount(self) -> Self:
        if self.camera and self.mount:
            raise ValueError("'camera' already includes a mount, so remove the top-level 'mount'")
        return self

    def require_camera(self, log_path: Path) -> Camera:
        """Return `camera`, or raise an `InputError` that explains how to calibrate `log_path`."""
        if self.camera is None:
            raise InputError(
                f"{log_path} has no calibration. Pass --rig NAME ({', '.join(list_rig_names())}), "
                "or --rig FILE with YAML such as 'camera: {width: 640, height: 480, fx: 410, "
                "fy: 410, cx: 320, cy: 240, mount: {height: 0.6, pitch: 5}}', in pixels, meters "
                "and degrees."
            )
        return self.camera

    def to_ground_trajectory(
        self, timestamps: ArrayLike, poses: Pose, camera: Camera, source: str | Path
    ) -> PoseTrajectory:
        """Validate logged poses, and convert them to poses of the robot's ground point.

        Args:
            timestamps: [N] times in seconds.
            poses: [N, 4, 4] poses of the frame that `self.poses` names.
            camera: The calibration whose mount relates camera poses to the ground.
            source: The log's name for error messages.

        Raises:
            InputError: The poses are invalid, or under 75% of the motion is along the x axis.
        """
        raw_trajectory = PoseTrajectory.from_raw_poses(timestamps, poses, source)
        offset: np.ndarray = np.eye(4)
        offset[2, 3] = -(self.base_height or 0)
        if self.poses == "camera":
            offset = np.linalg.inv(compute_optical_pose(camera.mount))
        trajectory = PoseTrajectory(raw_trajectory.timestamps, raw_trajectory.poses @ offset)
        fractions = trajectory.compute_axis_motion_fractions()
        if fractions is not None and fractions[0] < 0.75:
            raise InputError(
                f"{source}: the robot does not move along its heading; the motion is "
                f"{fractions[0]:.0%} forward, {fractions[1]:.0%} lateral and {fractions[2]:.0%} "
                f"vertical. Check the rig's 'poses: {self.poses}' (body is x forward, camera is "
                "z forward), and that yaw is in radians unless its column header says degrees."
            )
        return trajectory


def load_rig(name_or_file: str | Path) -> Rig:
    """Load a preset by its case-insensitive name, or a rig from a YAML file."""
    path = find_bundled_file(name_or_file, _PRESET_DIRECTORY, "rig")
    return validate_record(Rig, {"name": path.stem} | read_yaml(path), path)


def list_rig_names() -> list[str]:
    """Return the names of the bundled presets."""
    return list(list_bundled_files(_PRESET_DIRECTORY))


def infer_rig_name(path: Path) -> str | None:
    """Return the preset named by the deepest component of `path`, ignoring case and symbols."""
    names = {name.replace("_", ""): name for name in list_rig_names()}
    for part in reversed(path.parts):
        if name := names.get("".join(filter(str.isalnum, part.lower()))):
            return name
    return None
