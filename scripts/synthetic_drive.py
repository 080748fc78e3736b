"""A synthetic robot log, written as a ROS bag, for the import benchmark and the tests."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

START_NANOSECONDS = 1_700_000_000 * 10**9
TURN_RADIUS, SPEED, BASE_HEIGHT, CAMERA_HEIGHT, CAMERA_FORWARD = 12.0, 1.0, 0.2, 0.8, 0.3
_LEVEL_CAMERA = (CAMERA_FORWARD, 0, CAMERA_HEIGHT - BASE_HEIGHT), (-0.5, 0.5, -0.5, 0.5)


def compute_planar_pose(seconds: float) -> tuple[float, float, float]:
    """Return (x, y, yaw) at `seconds` on a left turn of constant radius."""
    yaw = SPEED * seconds / TURN_RADIUS
    return 5 + TURN_RADIUS * float(np.sin(yaw)), -TURN_RADIUS * float(np.cos(yaw)), yaw


@dataclass(frozen=True)
class SyntheticLog:
    """The contents of a bag. `get_pose` returns None to omit a pose."""

    seconds: float
    image_size: tuple[int, int]
    encode_frame: Callable[[int], tuple[str, bytes]]
    """Maps a frame index to its encoding (`jpeg` for a compressed topic) and bytes."""
    frame_rate: int = 10
    pose_rate: int = 25
    image_topics: tuple[str, ...] = ("/camera/image_raw",)
    image_delay: float = 0.0
    """Seconds from an image's header stamp to its recording time."""
    get_pose: Callable[[float], tuple[float, float, float] | None] = compute_planar_pose
    odometry: bool = True
    footprint: bool = True
    camera_transform: tuple[Any, Any] = _LEVEL_CAMERA
    """The optical frame's position and (x, y, z, w) rotation in `base_link`."""

    @property
    def frame_indices(self) -> range:
        return range(round(self.seconds * self.frame_rate))

    @property
    def pose_times(self) -> list[float]:
        return [step / self.pose_rate for step in range(round(self.seconds * self.pose_rate) + 1)]


class _MessageFactory:
    def __init__(self, ros1: bool) -> None:
        self.ros1 = ros1
        self.store = get_typestore(Stores.ROS1_NOETIC if ros1 else Stores.ROS2_HUMBLE)
        if ros1:
            definition = "geometry_msgs/TransformStamped[] transforms"
            self.store.register(get_types_from_msg(definition, "tf2_msgs/msg/TFMessage"))

    def create(self, type_name: str, *fields: Any) -> Any:
        return self.store.types[type_name.replace("/", "/msg/")](*fields)

    def make_header(self, seconds: float, frame: str) -> Any:
        stamp = self.create(
            "builtin_interfaces/Time", *divmod(START_NANOSECONDS + round(seconds * 1e9), 10**9)
        )
        return self.create("std_msgs/Header", *[0] * self.ros1, stamp, frame)

    def make_transform(
        self, seconds: float, parent: str, child: str, position: Any, rotation: Any
    ) -> Any:
        vector = self.create("geometry_msgs/Vector3", *position)
        quaternion = self.create("geometry_msgs/Quaternion", *rotation)
        transform = self.create("geometry_msgs/Transform", vector, quaternion)
        header = self.make_header(seconds, parent)
        stamped = self.create("geometry_msgs/TransformStamped", header, child, transform)
        return self.create("tf2_msgs/TFMessage", [stamped])

    def make_odometry(self, seconds: float, position: Any, rotation: Any) -> Any:
        point = self.create("geometry_msgs/Point", *position)
        quaternion = self.create("geometry_msgs/Quaternion", *rotation)
        zero = self.create("geometry_msgs/Vector3", 0, 0, 0)
        twist = self.create("geometry_msgs/Twist", zero, zero)
        pose = self.create("geometry_msgs/Pose", point, quaternion)
        return self.create(
            "nav_msgs/Odometry",
            self.make_header(seconds, "odom"),
            "base_link",
            self.create("geometry_msgs/PoseWithCovariance", pose, np.zeros(36)),
            self.create("geometry_msgs/TwistWithCovariance", twist, np.zeros(36)),
        )

    def make_camera_info(self, width: int, height: int) -> Any:
        matrix = np.array([[width / 2, 0, width / 2], [0, width / 2, height / 2], [0, 0, 1]])
        lens = "plumb_bob", np.zeros(5), matrix.ravel(), np.eye(3).ravel()
        projection = np.column_stack([matrix, np.zeros(3)]).ravel()
        roi = self.create("sensor_msgs/RegionOfInterest", 0, 0, 0, 0, False)
        header = self.make_header(0, "optical")
        return self.create(
            "sensor_msgs/CameraInfo", header, height, width, *lens, projection, 0, 0, roi
        )

    def make_image(self, seconds: float, size: tuple[int, int], encoding: str, data: bytes) -> Any:
        header, values = self.make_header(seconds, "optical"), np.frombuffer(data, np.uint8)
        if encoding == "jpeg":
            return self.create("sensor_msgs/CompressedImage", header, encoding, values)
        layout = size[1], size[0], encoding, 0, len(data) // size[1]
        return self.create("sensor_msgs/Image", header, *layout, values)


def write_bag(path: Path, log: SyntheticLog, storage: str) -> Path:
    """Write `log` as `storage` (ros1, sqlite3 or mcap), with a 90 degree camera."""
    path.parent.mkdir(parents=True, exist_ok=True)
    factory = _MessageFactory(ros1=storage == "ros1")
    store, connections = factory.store, {}
    writer: Any = (
        rosbag1.Writer(path)
        if factory.ros1
        else rosbag2.Writer(path, version=9, storage_plugin=rosbag2.StoragePlugin[storage.upper()])
    )
    serialize = store.serialize_ros1 if factory.ros1 else store.serialize_cdr

    def write_message(topic: str, seconds: float, message: Any) -> None:
        if topic not in connections:
            connections[topic] = writer.add_connection(topic, message.__msgtype__, typestore=store)
        data = serialize(message, message.__msgtype__)
        writer.write(connections[topic], START_NANOSECONDS + round(seconds * 1e9), data)

    events = [(frame / log.frame_rate + log.image_delay, frame) for frame in log.frame_indices]
    with writer:
        camera = log.camera_transform
        write_message("/tf_static", 0, factory.make_transform(0, "base_link", "optical", *camera))
        if log.footprint:
            footprint = "base_link", "base_footprint", (0, 0, -BASE_HEIGHT), (0, 0, 0, 1)
            write_message("/tf_static", 0, factory.make_transform(0, *footprint))
        write_message("/camera/camera_info", 0, factory.make_camera_info(*log.image_size))
        for seconds, frame in sorted(events + [(time, -1) for time in log.pose_times]):
            if frame >= 0:
                image = factory.make_image(
                    frame / log.frame_rate, log.image_size, *log.encode_frame(frame)
                )
                for topic in log.image_topics:
                    write_message(topic, seconds, image)
            elif pose := log.get_pose(seconds):
                position = *pose[:2], BASE_HEIGHT
                rotation = 0, 0, np.sin(pose[2] / 2), np.cos(pose[2] / 2)
                transform = factory.make_transform(seconds, "odom", "base_link", position, rotation)
                write_message("/tf", seconds, transform)
                if log.odometry:
                    odometry = factory.make_odometry(seconds, position, rotation)
                    write_message("/odom", seconds, odometry)
    return path
