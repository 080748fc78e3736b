"""ROS 1 and ROS 2 bags. Requires the `logs` extra.

The first pass reads timestamps and poses. The second reads only the images that scenes use.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from foresight_train.geometry.camera import Camera
from foresight_train.geometry.poses import make_poses_from_quaternions
from foresight_train.scenes.log import NamedImage, ReadOptions, RobotLog, get_episode_name
from foresight_train.scenes.readers import ros_calibration as calibration
from foresight_train.scenes.readers.ros_images import encode_image_message
from foresight_train.scenes.rig import Rig
from foresight_train.utils.errors import InputError, require_extra

if TYPE_CHECKING:
    from rosbags.highlevel import AnyReader

_IMAGE_TYPES = ("Image", "CompressedImage")
_POSE_TYPES = ("Odometry", "PoseStamped", "PoseWithCovarianceStamped")
_TRANSFORM_TYPES = ("TFMessage", "tfMessage")
_MAX_CLOCK_SKEW_SECONDS = 0.1


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Each storage backend and decompressor has its own error types.
        raise InputError(f"{path} is corrupt or truncated: {error}") from None


def _get_stamp(message: Any) -> int:
    return message.header.stamp.sec * 10**9 + message.header.stamp.nanosec


class _Bag:
    def __init__(self, path: Path, reader: AnyReader, rig: Rig, options: ReadOptions) -> None:
        self._path, self._reader, self._rig = path, reader, rig
        image_topics, pose_topics = self._list_topics(_IMAGE_TYPES), self._list_topics(_POSE_TYPES)
        self._image_topic = self._select_topic(image_topics, options.image_topic, "image")
        self._tf_topics = self._list_topics(_TRANSFORM_TYPES)
        if options.pose_topic or not pose_topics:
            pose_topics += [topic for topic in self._tf_topics if "static" not in topic]
        self._pose_topic = self._select_topic(pose_topics, options.pose_topic, "pose")
        info_topic = options.camera_info_topic
        self._info_topic = None if rig.camera else self._select_info_topic(info_topic)

        self._image_times: list[tuple[int, int]] = []
        """Each image's header stamp and recording time, in nanoseconds."""
        self._poses: list[tuple[int, int, tuple[float, ...]]] = []
        self._transforms = calibration.StaticTransformTree()
        self._camera_info: Any = None
        self._optical_frame, self._base_frame = "", "base_link"

    def _list_topics(self, types: Sequence[str]) -> list[str]:
        connections = (c for c in self._reader.connections if c.msgcount)
        return sorted({c.topic for c in connections if c.msgtype.rpartition("/")[2] in types})

    def _select_topic(self, topics: Sequence[str], requested: str | None, kind: str) -> str:
        matches = [t for t in topics if requested is None or t.strip("/") == requested.strip("/")]
        if len(matches) == 1:
            return matches[0]
        if not topics:
            names = ", ".join(sorted(self._reader.topics)) or "none"
            raise InputError(f"{self._path} has no {kind} topic. Its topics are: {names}.")
        raise InputError(
            f"{self._path}: choose the {kind} topic with --{kind}-topic, from: {', '.join(topics)}."
        )

    def _select_info_topic(self, requested: str | None) -> str:
        if not (topics := self._list_topics(["CameraInfo"])):
            self._rig.require_camera(self._path)
        siblings = [t for t in topics if self._image_topic.startswith(t.rpartition("/")[0] + "/")]
        if requested is None and not siblings:
            requested = ""  # Matches no topic, so another camera's calibration is never implicit.
        candidates = siblings if requested is None else topics
        return self._select_topic(candidates, requested, "camera-info")

    def _read_messages(
        self, topics: Sequence[str | None], record_time: int | None = None
    ) -> Iterator[Any]:
        connections = [item for item in self._reader.connections if item.topic in topics]
        window = (None, None) if record_time is None else (record_time, record_time + 1)
        for connection, time, data in self._reader.messages(connections, *window):
            yield connection.topic, time, self._reader.deserialize(data, connection.msgtype)

    def scan_messages(self) -> None:
        tf_topics = self._tf_topics if not self._rig.camera else []
        topics = [self._image_topic, self._pose_topic, self._info_topic, *tf_topics]
        for topic, time, message in self._read_messages(topics):
            if topic == self._image_topic:
                self._image_times.append((_get_stamp(message), time))
                self._optical_frame = message.header.frame_id.lstrip("/")
            elif topic == self._info_topic:
                self._camera_info = self._camera_info or message
            elif topic in self._tf_topics:
                for link in message.transforms:
                    self._add_transform(link, time, topic == self._pose_topic)
            else:
                pose = getattr(message.pose, "pose", message.pose)
                components = calibration.flatten_pose(pose.position, pose.orientation)
                self._poses.append((_get_stamp(message), time, components))
                self._base_frame = getattr(message, "child_frame_id", "").lstrip("/") or "base_link"

    def _add_transform(self, link: Any, time: int, is_pose_topic: bool) -> None:
        parent, child = link.header.frame_id.lstrip("/"), link.child_frame_id.lstrip("/")
        components = calibration.flatten_pose(link.transform.translation, link.transform.rotation)
        self._transforms.add_transform(parent, child, components)
        if is_pose_topic and parent.rpartition("/")[2] == "odom":
            self._poses.append((_get_stamp(link), time, components))
            self._base_frame = child

    def _build_camera(self, notes: list[str]) -> Camera:
        rig = self._rig
        if rig.camera:
            return rig.camera
        mount = rig.mount or calibration.build_mount_from_tf(
            self._path, rig, self._transforms, self._base_frame, self._optical_frame
        )
        rectified = "rect" in self._image_topic.replace("direct", "").replace("correct", "")
        notes.append(
            f"Intrinsics from {self._info_topic}{', for rectified images' * rectified}. Mount from "
            f"{'the rig' if rig.mount else 'TF'}: {mount.height:.2f} m high, "
            f"{mount.pitch:.1f} degrees down."
        )
        source = f"{self._path}, {self._info_topic}"
        return calibration.build_camera_from_info(source, self._camera_info, mount, rectified)

    def _compute_timestamps(self, notes: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the image and pose timestamps, in seconds since the first pose."""
        images, poses = np.array(self._image_times), np.array([pose[:2] for pose in self._poses])
        clock = 0 if images[:, 0].any() and poses[:, 0].any() else 1
        basis = "recording time, as header stamps are zero" if clock else "header stamps"
        notes.append(f"Images from {self._image_topic}, poses from {self._pose_topic}, by {basis}.")
        skew = (np.median(np.diff(images)) - np.median(np.diff(poses))) / 1e9
        if not clock and abs(skew) > _MAX_CLOCK_SKEW_SECONDS:
            notes.append(
                f"Warning: header stamps and recording times disagree by {skew:.2f} s between "
                "images and poses. Check that the camera and robot clocks were synchronized."
            )
        return (images[:, clock] - poses[0, clock]) / 1e9, (poses[:, clock] - poses[0, clock]) / 1e9

    def build_log(self) -> RobotLog:
        source = f"{self._path}, {self._pose_topic}"
        if not self._poses:
            raise InputError(f"{source} has no transform from 'odom', so the bag has no poses.")
        notes: list[str] = []
        image_times, pose_times = self._compute_timestamps(notes)
        camera = self._build_camera(notes)
        components = np.array([pose[2] for pose in self._poses])
        poses = make_poses_from_quaternions(components[:, :3], components[:, 3:])
        height = calibration.resolve_base_height(self._rig, self._transforms, self._base_frame)
        rig = self._rig.model_copy(update={"base_height": height})
        return RobotLog(
            episode=get_episode_name(self._path),
            camera=camera,
            pose_trajectory=rig.to_ground_trajectory(pose_times, poses, camera, source),
            frame_indices=range(len(image_times)),
            image_timestamps=image_times,
            read_images=self._read_images,
            notes=notes,
            close=self._reader.close,
        )

    def _read_images(self, indices: Sequence[int]) -> Iterator[NamedImage]:
        for index in indices:
            stamp, time = self._image_times[index]
            name = f"{self._path}, {self._image_topic}, frame {index}"
            with _translate_errors(self._path):
                messages = self._read_messages([self._image_topic], time)
                message = next(item for _, _, item in messages if _get_stamp(item) == stamp)
            yield name, encode_image_message(message, name)


class BagReader:
    """Reads a ROS 1 `.bag` file, or a ROS 2 bag's directory, `.db3` file or `.mcap` file."""

    def can_read(self, path: Path, options: ReadOptions) -> bool:
        if path.is_file():
            return path.suffix.lower() in (".bag", ".db3", ".mcap")
        return (path / "metadata.yaml").is_file() and any(
            ".db3" in file.name or ".mcap" in file.name for file in path.iterdir()
        )

    def open_log(self, path: Path, rig: Rig, options: ReadOptions) -> RobotLog:
        require_extra("rosbags", "logs")
        from rosbags.highlevel import AnyReader
        from rosbags.typesys import Stores, get_typestore

        with _translate_errors(path):
            reader = AnyReader([path])
            if reader.is2:  # Older ROS 2 bags contain no message definitions.
                reader.default_typestore = get_typestore(Stores.ROS2_HUMBLE)
            reader.open()
        try:
            bag = _Bag(path, reader, rig, options)
            with _translate_errors(path):
                bag.scan_messages()
            return bag.build_log()
        except BaseException:
            reader.close()
            raise
