"""The log reader extension point: `LogReader`, its options, and the `RobotLog` it returns."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, Self, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from foresight_train.geometry.camera import Camera
from foresight_train.geometry.poses import make_planar_pose
from foresight_train.scenes.pose_trajectory import PoseTrajectory, Timestamps
from foresight_train.scenes.rig import Rig
from foresight_train.scenes.scene import Scene
from foresight_train.utils.errors import InputError

DEFAULT_FRAME_INTERVAL_SECONDS = 0.25
"""The assumed interval between the frames of a log without timestamps."""

NamedImage = tuple[str, bytes]
"""An image's name for error messages, and its JPEG or PNG bytes."""


@dataclass(frozen=True)
class ReadOptions:
    """Options that disambiguate a log. None selects automatically."""

    image_topic: str | None = None
    pose_topic: str | None = None
    camera_info_topic: str | None = None
    poses: str | Path | None = None
    """The pose file of a video or an image directory."""
    start_time: float | None = None
    """The timestamp of a video's first frame, in seconds on the poses' clock."""


@dataclass(frozen=True)
class RobotLog:
    """One recording's calibration, poses and lazily read images. See `from_arrays`."""

    episode: str
    """The log's id, which is unique within an import and determines the split."""
    camera: Camera
    pose_trajectory: PoseTrajectory
    """The poses of the ground point that `camera.mount` is relative to."""
    frame_indices: Sequence[int]
    """The frame number of each image, which becomes `Scene.frame`."""
    image_timestamps: Timestamps
    """The capture time of each image, in seconds on the poses' clock."""
    read_images: Callable[[Sequence[int]], Iterator[NamedImage]]
    """Given increasing indices into `frame_indices`, yields only those images."""
    notes: list[str] = field(default_factory=list)
    """The reader's automatic choices and warnings, for the import summary."""
    close: Callable[[], None] = lambda: None
    """Releases the reader's resources. The importer calls it after the last image."""

    @classmethod
    def from_arrays(
        cls,
        path: Path,
        rig: Rig,
        timestamps: ArrayLike,
        poses: ArrayLike,
        images: Sequence[bytes],
        image_timestamps: ArrayLike | None = None,
    ) -> Self:
        """Build a log from poses and encoded images.

        Args:
            path: The log's path, which names the episode.
            rig: The calibration, which must include `camera`.
            timestamps: [N] pose times in seconds.
            poses: [N, 3] as (x, y, yaw) in meters and radians, or [N, 4, 4] transforms to the
                world frame from the frame that `rig.poses` names.
            images: JPEG or PNG bytes. Only those used by a scene are indexed, so the sequence
                may load them lazily.
            image_timestamps: The capture time of each image. Defaults to `timestamps`.

        Raises:
            InputError: The shapes do not match, or the poses or the rig are invalid.
        """
        camera, times, poses = rig.require_camera(path), np.asarray(timestamps), np.asarray(poses)
        image_times = np.asarray(times if image_timestamps is None else image_timestamps, float)
        if not images or image_times.shape != (len(images),):
            raise InputError(f"{path} has {len(images)} images and {image_times.size} image times.")
        if not times.size or poses.shape not in ((*times.shape, 3), (*times.shape, 4, 4)):
            raise InputError(
                f"{path}: poses must be N x 3 or N x 4 x 4 for N = {times.size} timestamps, "
                f"not {poses.shape}."
            )
        matrices = make_planar_pose(*poses.T) if poses.ndim == 2 else poses
        trajectory = rig.to_ground_trajectory(times, matrices, camera, path)

        def read_images(indices: Sequence[int]) -> Iterator[NamedImage]:
            return ((f"{path}, frame {index}", images[index]) for index in indices)

        episode = get_episode_name(path)
        return cls(episode, camera, trajectory, range(len(images)), image_times, read_images)


@runtime_checkable
class LogReader(Protocol):
    """Recognizes and opens one log format. Pass one to `import_logs` or `--reader`."""

    def can_read(self, path: Path, options: ReadOptions) -> bool:
        """Return whether `path` is one log in this format.

        This is called on every file and directory under the sources, so it should be fast.
        A directory that a reader accepts is not searched further.
        """

    def open_log(self, path: Path, rig: Rig, options: ReadOptions) -> RobotLog | Iterable[Scene]:
        """Open `path` as a log, or return its scenes if the format already has goals and plans.

        Raises:
            InputError: The log is invalid. The message should name `path` and the cause.
        """


def get_episode_name(path: Path) -> str:
    """Return `PARENT/NAME` for the log at `path`, without a file's suffix."""
    return f"{path.parent.name}/{path.name if path.is_dir() else path.stem}"
