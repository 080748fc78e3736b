import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from unittest.mock import Mock

import av
import numpy as np
import pyarrow
import pytest
from PIL import Image
from pyarrow import parquet
from scipy.spatial.transform import Rotation
from synthetic_drive import TURN_RADIUS, SyntheticLog, compute_planar_pose, write_bag

from foresight_train.cli.format_scenes import format_import_result
from foresight_train.geometry.poses import make_planar_pose
from foresight_train.scenes.dataset import SceneSet
from foresight_train.scenes.importing import import_logs
from foresight_train.scenes.log import ReadOptions, RobotLog
from foresight_train.scenes.readers import bag
from foresight_train.scenes.readers.gnm import GnmReader
from foresight_train.scenes.readers.pose_file import read_pose_file
from foresight_train.scenes.rig import load_rig
from foresight_train.utils.errors import InputError

IMAGE_SIZE = (64, 48)
RIG_YAML = """camera: {width: 64, height: 48, fx: 32, fy: 32, cx: 32, cy: 24,
         mount: {height: 0.8, forward: 0.3}}"""


def get_color(frame):
    return (2 * frame % 256, 200, 30)


def make_image(frame):
    return Image.new("RGB", IMAGE_SIZE, get_color(frame))


def encode_jpeg(frame):
    make_image(frame).save(encoded := io.BytesIO(), "JPEG")
    return encoded.getvalue()


LOG = SyntheticLog(10, IMAGE_SIZE, lambda frame: ("rgb8", make_image(frame).tobytes()))


def write_video(path, frames=LOG.frame_indices):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as video:
        stream = video.add_stream("libx264", rate=10, width=IMAGE_SIZE[0], height=IMAGE_SIZE[1])
        for frame in frames:
            video.mux(stream.encode(av.VideoFrame.from_image(make_image(frame))))
        video.mux(stream.encode())
    return path


def write_csv(path, times=LOG.pose_times, start=0):
    lines = [",".join(map(repr, (start + time, *compute_planar_pose(time)))) for time in times]
    path.write_text("\n".join(["time,x,y,yaw", *lines]) + "\n")
    return path


def write_images(directory, get_stem):
    directory.mkdir(parents=True)
    for frame in LOG.frame_indices:
        make_image(frame).save(directory / f"{get_stem(frame)}.png")
    return directory


@pytest.fixture
def rig(tmp_path):
    (tmp_path / "robot.yaml").write_text(RIG_YAML)
    return tmp_path / "robot.yaml"


@pytest.fixture
def import_scenes(tmp_path):
    def run_import(source, rig=None, **options):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        run_import.result = import_logs(source, tmp_path / "out", rig, ReadOptions(**options))
        return SceneSet(tmp_path / "out").scenes

    return run_import


def assert_matches_synthetic_log(scenes, tolerance=1e-4):
    """Compare `scenes` with the closed-form geometry of the circular path."""
    assert [scene.id for scene in scenes] == [f"logs/drive/{n}" for n in range(0, 51, 5)]
    forward = TURN_RADIUS * np.sin(4.8 / TURN_RADIUS)
    left = TURN_RADIUS * (1 - np.cos(4.8 / TURN_RADIUS))
    end = [(32 - 32 * left / (forward - 0.3)) / 63, (24 + 32 * 0.8 / (forward - 0.3)) / 47]
    for scene in scenes:
        assert scene.path[-1] == pytest.approx([forward, left, 0], abs=tolerance)
        assert scene.trajectory[-1] == pytest.approx(end, abs=tolerance)
    colors = [frame.decode_pixels()[5, 5].tolist() for frame in scenes[-1].history]
    assert np.array(colors) == pytest.approx(
        np.array([get_color(n) for n in (22, 33, 44, 50)]), abs=5
    )


@pytest.mark.parametrize(
    ("storage", "name"), [("ros1", "drive.bag"), ("sqlite3", "drive"), ("mcap", "drive")]
)
def test_bag_with_calibration_imports_without_rig(tmp_path, import_scenes, storage, name):
    bag_path = write_bag(tmp_path / "logs" / name, LOG, storage)
    assert_matches_synthetic_log(import_scenes(bag_path.parent))
    assert "Mount from TF: 0.80 m high" in format_import_result(import_scenes.result)
    if storage != "ros1":
        file = next(bag_path.glob("drive.*"))
        assert_matches_synthetic_log(import_scenes(file.rename(bag_path.with_name(file.name))))


def test_video_and_bag_formats_produce_identical_scenes(tmp_path, import_scenes, rig):
    write_csv(write_video(tmp_path / "d/logs/drive.mp4").with_suffix(".csv"))
    expected = [
        (s.id, s.split, s.goal, s.camera, s.trajectory) for s in import_scenes(tmp_path / "d", rig)
    ]
    for storage, name in ("ros1", "drive.bag"), ("sqlite3", "drive"), ("mcap", "drive"):
        scenes = import_scenes(write_bag(tmp_path / storage / "logs" / name, LOG, storage))
        for scene, (*fields, plan) in zip(scenes, expected, strict=True):
            assert [scene.id, scene.split, scene.goal, scene.camera] == fields
            assert scene.trajectory == pytest.approx(plan, abs=1e-9)


def test_images_are_aligned_by_header_stamp_not_recording_time(tmp_path, import_scenes):
    def compute_accelerating_pose(seconds):
        return compute_planar_pose(seconds**2 / 8)

    logs = (
        replace(LOG, get_pose=compute_accelerating_pose, image_delay=delay) for delay in (0, 0.7)
    )
    undelayed, delayed = (
        [s.frame for s in import_scenes(write_bag(tmp_path / f"{d.image_delay}.bag", d, "ros1"))]
        for d in logs
    )
    assert undelayed == delayed
    assert "disagree by 0.70 s" in format_import_result(import_scenes.result)


def test_bag_with_tf_poses_and_compressed_images(tmp_path, import_scenes):
    log = replace(LOG, odometry=False, encode_frame=lambda frame: ("jpeg", encode_jpeg(frame)))
    scenes = import_scenes(write_bag(tmp_path / "logs/drive.bag", log, "ros1"))
    assert_matches_synthetic_log(scenes)
    assert scenes[0].history[-1].read_bytes() == encode_jpeg(0)


def make_bayer_mosaic(pattern):
    levels = dict(zip("rgb", (200, 120, 40), strict=True))
    return np.tile(np.array([levels[c] for c in pattern], np.uint8).reshape(2, 2), (24, 32))


@pytest.mark.parametrize(
    ("encoding", "data", "rgb"),
    [
        ("bgr8", bytes([40, 120, 200]) * 3072, (200, 120, 40)),
        ("rgba8", bytes([200, 120, 40, 9]) * 3072, (200, 120, 40)),
        ("bgra8", bytes([40, 120, 200, 9]) * 3072, (200, 120, 40)),
        ("rgb8", (bytes([200, 120, 40]) * 64 + bytes(8)) * 48, (200, 120, 40)),
        ("mono8", bytes([90]) * 3072, (90, 90, 90)),
        ("mono16", bytes([7, 90]) * 3072, (90, 90, 90)),
        ("yuv422", bytes([81, 132, 169, 132]) * 1536, (200, 120, 40)),
        ("yuv422_yuy2", bytes([132, 81, 132, 169]) * 1536, (200, 120, 40)),
        *(
            (f"bayer_{p}8", make_bayer_mosaic(p).tobytes(), (200, 120, 40))
            for p in ("rggb", "bggr", "gbrg", "grbg")
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_raw_encodings_decode_to_rgb(tmp_path, import_scenes, encoding, data, rgb):
    log = replace(LOG, seconds=5, encode_frame=lambda _: (encoding, data))
    scene = import_scenes(write_bag(tmp_path / "drive.bag", log, "ros1"))[0]
    assert scene.history[-1].decode_pixels()[20, 20].tolist() == pytest.approx(rgb, abs=4)


def test_only_selected_frames_are_decoded(tmp_path, import_scenes, monkeypatch):
    decoded, decode = [], bag.encode_image_message
    monkeypatch.setattr(
        bag, "encode_image_message", lambda *arguments: decoded.append(1) or decode(*arguments)
    )
    import_scenes(write_bag(tmp_path / "drive.bag", LOG, "ros1"))
    assert len(decoded) == import_scenes.result.manifest.frames == 15


def test_multiple_image_topics_require_explicit_selection(tmp_path, import_scenes):
    log = replace(LOG, image_topics=("/camera/image_raw", "/rear/image_raw"))
    bag_path = write_bag(tmp_path / "logs/drive.bag", log, "ros1")
    with pytest.raises(InputError, match="--image-topic, from: /camera/image_raw, /rear/image_raw"):
        import_scenes(bag_path)
    with pytest.raises(InputError, match="--camera-info-topic"):
        import_scenes(bag_path, image_topic="/rear/image_raw")
    assert_matches_synthetic_log(import_scenes(bag_path, image_topic="camera/image_raw"))


def test_bag_without_base_footprint_requires_height(tmp_path, import_scenes, rig):
    bag_path = write_bag(tmp_path / "logs/drive.bag", replace(LOG, footprint=False), "ros1")
    with pytest.raises(InputError, match="base_height"):
        import_scenes(bag_path)
    for text in "base_height: 0.2", "mount: {height: 0.8, forward: 0.3}":
        rig.write_text(text)
        assert_matches_synthetic_log(import_scenes(bag_path, rig))


@pytest.mark.parametrize(
    ("get_pose", "reason"),
    [
        (lambda t: None if 7 < t < 8.5 else compute_planar_pose(t), "clock gap"),
        (lambda t: compute_planar_pose(t + 2 * (t > 7)), "pose jump"),
        (lambda t: compute_planar_pose(t - min(max(t - 1, 0), 1)), "standing still"),
        (lambda t: compute_planar_pose(t - 2 * min(max(t - 1, 0), 1)), "reversing"),
        (lambda t: None if t < 1 else compute_planar_pose(t), "no pose at that time"),
    ],
)
def test_frames_with_invalid_motion_are_dropped_and_counted(
    tmp_path, import_scenes, get_pose, reason
):
    scenes = import_scenes(
        write_bag(tmp_path / "drive.bag", replace(LOG, get_pose=get_pose), "ros1")
    )
    (log,) = import_scenes.result.log_summaries
    assert log.drop_counts[reason] >= 7
    assert log.scene_count + log.drop_counts.total() == 100
    for scene in scenes:
        assert scene.trajectory == pytest.approx(scenes[0].trajectory, abs=1e-3)


@pytest.mark.parametrize("storage", ["ros1", "sqlite3", "mcap"])
def test_truncated_bag_error_names_file(tmp_path, import_scenes, storage):
    bag_path = write_bag(tmp_path / ("drive.bag" if storage == "ros1" else "drive"), LOG, storage)
    file = bag_path if bag_path.is_file() else next(bag_path.glob("drive.*"))
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    with pytest.raises(InputError, match=r"drive.* is corrupt or truncated"):
        import_scenes(bag_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"get_pose": lambda t: (np.nan, 0, 0) if t == 2 else (t, 0, 0)}, "/odom: pose 50 .* NaN"),
        ({"encode_frame": lambda _: ("jpeg", encode_jpeg(0)[:-20])}, "frame 0 cannot be decoded"),
        ({"encode_frame": lambda _: ("rgb8", bytes(96))}, "frame 0 is corrupt"),
        ({"encode_frame": lambda _: ("32FC1", bytes(96))}, "encoding '32fc1'"),
        ({"get_pose": lambda t: (0, t, 0)}, "does not move along its heading"),
    ],
)
def test_invalid_bag_error_names_file_and_cause(tmp_path, import_scenes, change, message):
    with pytest.raises(InputError, match=f"drive.bag.*{message}"):
        import_scenes(write_bag(tmp_path / "drive.bag", replace(LOG, **change), "ros1"))


def test_video_is_aligned_by_timestamp_row_or_start_time(tmp_path, import_scenes, rig):
    video, poses = write_video(tmp_path / "logs/drive.mp4"), tmp_path / "logs/drive.csv"
    with pytest.raises(InputError, match="--poses"):
        import_scenes(video, rig)
    write_csv(poses)
    assert_matches_synthetic_log(import_scenes(video, rig))
    write_csv(poses, [frame / 10 for frame in LOG.frame_indices], start=1.7e9)
    assert_matches_synthetic_log(import_scenes(video, rig), 1e-3)
    write_csv(poses, start=500)
    with pytest.raises(InputError, match="--start-time"):
        import_scenes(video, rig)
    assert_matches_synthetic_log(import_scenes(video, rig, start_time=500))
    video.write_bytes(video.read_bytes()[:2000])
    with pytest.raises(InputError, match=r"drive\.mp4 is corrupt or truncated"):
        import_scenes(video, rig, start_time=500)


def test_image_directory_with_tum_camera_poses(tmp_path, import_scenes, rig):
    write_images(tmp_path / "logs/drive/rgb", lambda frame: f"{1300 + frame / 10:.6f}")
    lines = ["# time tx ty tz qx qy qz qw"]
    for seconds in LOG.pose_times:
        x, y, yaw = compute_planar_pose(seconds)
        rotation = Rotation.from_euler("z", yaw) * Rotation.from_quat([-0.5, 0.5, -0.5, 0.5])
        position = x + 0.3 * np.cos(yaw), y + 0.3 * np.sin(yaw), 0.8
        lines.append(" ".join(map(str, (1300 + seconds, *position, *rotation.as_quat()))))
    (tmp_path / "logs/drive/groundtruth.txt").write_text("\n".join(lines))
    with pytest.raises(InputError, match="poses: body"):
        import_scenes(tmp_path / "logs", rig)
    rig.write_text(f"{RIG_YAML}\nposes: camera")
    assert_matches_synthetic_log(import_scenes(tmp_path / "logs", rig))


def test_slope_raises_path_and_projected_plan(tmp_path, import_scenes, rig):
    directory = write_images(tmp_path / "logs/drive", lambda frame: f"frame_{frame}")
    rows = [
        f"{n},{n / 10},0,{max(n - 20, 0) / 50},{-11.31 * (n > 20)},0" for n in LOG.frame_indices
    ]
    (directory / "poses.csv").write_text("\n".join(["frame,x,y,z,pitch [deg],yaw [deg]", *rows]))
    scenes = import_scenes(directory, rig)
    rise = 2.8 * np.sin(np.arctan(0.2))
    assert scenes[0].path[-1, 2] == pytest.approx(rise)
    assert scenes[0].trajectory[-1, 1] * 47 == pytest.approx(
        24 + 32 * (0.8 - rise) / 4.446, abs=0.01
    )
    assert scenes[-1].path[-1] == pytest.approx([4.8, 0, 0], abs=1e-3)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (
            "Fahrt über den Hof\r\n\r\nTime;X;Y;Yaw\r\n0,5;1;2;0\r\n;;;\r\n1,5;3;4;0,25\r\n",
            "cp1252",
        ),
        ("t\tx (m)\ty (m)\tyaw (rad)\n0.5\t1\t2\t0\n1.5\t3\t4\t0.25\n", "utf-16"),
        ('sep=,\n"yaw", "time_ms", "x_cm", "y"\n0, 500, 100, 2\n0.25, 1500, 300, 4\n', "utf-8-sig"),
        (
            "stamp,x,y,theta,\n1970-01-01 00:00:00.5,1,2,0,\n1970-01-01T01:00:01.5+01:00,3,4,.25,",
            "utf-8",
        ),
    ],
)
def test_pose_file_supports_csv_dialects_and_encodings(tmp_path, text, encoding):
    (tmp_path / "poses.csv").write_bytes(text.encode(encoding))
    rows = read_pose_file(tmp_path / "poses.csv")
    assert rows.timestamps.tolist() == [0.5, 1.5]
    assert rows.poses[:, :2, 3].tolist() == [[1, 2], [3, 4]]
    assert rows.poses[1, 1, 0] == pytest.approx(np.sin(0.25))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time,x,y,yaw\n0,0,0,0\n1,NaN,0,0", "line 3: x is 'NaN'"),
        ("time,x,y,yaw\n0,0,0,0\n1,1,0", "line 3: yaw is ''"),
        ('time,x,y,yaw\n0,0.5,0,0\n1,"1,234",0,0', "line 3: x is '1,234'"),
        ("time,x,y,yaw\n0,0,5,0,0,1", "line 2 has more cells"),
        ("time,x (ft),y,yaw\n0,0,0,0", "x is in 'ft'"),
        ("time,lat,lon\n0,0,0", "no CSV header with x, y"),
        ("0 0 0 0 0 0 0 0", "line 1: the quaternion"),
    ],
)
def test_invalid_pose_file_error_names_line(tmp_path, text, message):
    (tmp_path / "poses.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_pose_file(tmp_path / "poses.csv")


def test_parquet_samples_import_preview_and_evaluate(tmp_path, import_scenes, run_cli):
    info = {"semantic_goal": "Go to the door", "trace_pts": [[0.5, 1], [0.5, 0.1]]}
    write_video(tmp_path / "clip.mp4", range(0, 80, 20))
    videos = [[{"bytes": encode_jpeg(n), "path": None} for n in (20, 60)], [{"path": "clip.mp4"}]]
    table = pyarrow.Table.from_pylist([{"video": video, "extra_info": info} for video in videos])
    parquet.write_table(table, tmp_path / "rl.parquet")
    first, second = import_scenes(tmp_path / "rl.parquet")
    reds = [
        int(frame.decode_pixels()[0, 0, 0]) for scene in (first, second) for frame in scene.history
    ]
    assert reds == pytest.approx([40, 40, 40, 120, 0, 40, 80, 120], abs=5)
    assert (first.goal, first.goal_author, first.camera) == ("Go to the door", "model", None)
    assert first.trajectory[1] == pytest.approx([0.5, 0.9])
    run_cli("data", "show", tmp_path / "out")
    run_cli("eval", "--data", tmp_path / "out", "--split", "all", "--out", tmp_path / "table")
    straight = json.loads((tmp_path / "table/results.json").read_text())["rows"][0]
    assert straight["hausdorff"]["mean"] == pytest.approx(0.4)


def test_merging_and_adding_logs_keep_ids_splits_and_goals(world_dataset, make_gnm_log, tmp_path):
    old = make_gnm_log("scand/old")
    import_logs([old], tmp_path / "first")
    make_gnm_log("scand/new")
    result = import_logs(
        [world_dataset.directory, tmp_path / "first", old.parent], tmp_path / "all"
    )
    assert "7 already in an earlier source" in format_import_result(result)
    merged = {s.id: (s.split, s.goal, s.history) for s in SceneSet(tmp_path / "all").scenes}
    original_scenes = world_dataset.scenes + SceneSet(tmp_path / "first").scenes
    assert len(merged) == len(original_scenes) + 7
    assert all(merged[s.id] == (s.split, s.goal, s.history) for s in original_scenes)
    shutil.copy(old / "9.jpg", old / "0.jpg")
    with pytest.raises(InputError, match="another image or split for 'scand/old/0'"):
        import_logs([tmp_path / "first", old], tmp_path / "clash")


def build_command(*arguments):
    return [sys.executable, "-m", "foresight_train", *map(str, arguments)]


def test_file_size_limit_reports_error_and_removes_partial_output(make_gnm_log, tmp_path):
    resource = pytest.importorskip("resource")
    result = subprocess.run(
        build_command("data", "import", make_gnm_log(), "--out", tmp_path / "disk/data"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000)),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
    )
    assert result.stderr.strip() == f"Error: Cannot write {tmp_path / 'disk/data'}: File too large."
    assert not list((tmp_path / "disk").iterdir())


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_interrupted_write_creates_no_dataset(tmp_path, signal_number):
    output_directory = tmp_path / "data"
    process = subprocess.Popen(
        build_command("data", "simulate", "--train", 10**6, "--out", output_directory)
    )
    try:
        while not any(path.stat().st_size for path in tmp_path.rglob("frames")):
            assert process.poll() is None
            time.sleep(0.05)
    finally:
        process.send_signal(signal_number)
        process.wait()
    assert not output_directory.exists()
    assert signal_number == signal.SIGKILL or not list(tmp_path.iterdir())


def test_kitti_plans_match_reference_projection(real_logs_directory, import_scenes):
    root = real_logs_directory.with_name("kitti")
    poses = np.loadtxt(root / "poses/00.txt").reshape(-1, 3, 4)
    matrix = np.loadtxt(root / "sequences/00/calib.txt", usecols=range(1, 13))[0].reshape(3, 4)
    ground = poses @ [0, 1.65, 0, 1]
    scenes = import_scenes(root, "kitti")
    assert len(scenes) > 70
    for scene in scenes:
        file = root / f"sequences/00/image_0/{scene.frame:06}.png"
        assert scene.history[-1].read_bytes() == file.read_bytes()
        steps = np.arange(scene.frame, scene.frame + 80, 0.01)
        forward = np.column_stack([np.interp(steps, range(len(ground)), axis) for axis in ground.T])
        local = (forward - poses[scene.frame, :, 3]) @ poses[scene.frame, :, :3]
        pixels = local[local[:, 2] > 1] @ matrix[:, :3].T
        curve = pixels[:, :2] / pixels[:, 2:] / (1240, 375)
        assert np.linalg.norm(scene.trajectory[:, None] - curve, axis=2).min(1).max() < 0.01


def test_every_real_source_imports(real_logs_directory, import_scenes):
    scenes = import_scenes([real_logs_directory, real_logs_directory.with_name("kitti")])
    categories = {scene.category for scene in scenes}
    assert categories == {"scand", "recon", "sacson", "tartan_drive", "go_stanford", "kitti"}
    assert "calibration is a guess" in format_import_result(import_scenes.result)


CUSTOM_READER_SOURCE = """
import numpy as np

from foresight_train.scenes.log import RobotLog


class NpzReader:
    def can_read(self, path, options):
        return path.suffix == ".npz"

    def open_log(self, path, rig, options):
        with np.load(path) as arrays:
            images = [arrays[f"jpeg_{index}"].tobytes() for index in range(len(arrays["times"]))]
            return RobotLog.from_arrays(path, rig, arrays["times"], arrays["poses"], images)
"""


def test_cli_imports_with_reader_from_external_file(tmp_path, rig, run_cli, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "npz_reader.py").write_text(CUSTOM_READER_SOURCE)
    (logs := tmp_path / "logs").mkdir()
    times = np.array(LOG.frame_indices) / 10
    images = {f"jpeg_{i}": np.frombuffer(encode_jpeg(i), np.uint8) for i in LOG.frame_indices}
    np.savez(logs / "drive.npz", times=times, poses=list(map(compute_planar_pose, times)), **images)
    reader = f"{tmp_path}/npz_reader.py:NpzReader"
    run_cli("data", "import", logs, "--reader", reader, "--rig", rig, "--out", tmp_path / "out")
    assert_matches_synthetic_log(SceneSet(tmp_path / "out").scenes, 1e-3)


def test_custom_reader_takes_priority_and_log_is_closed(tmp_path, rig, make_gnm_log):
    close = Mock()

    class CustomReader(GnmReader):
        def open_log(self, path, rig, options):
            poses = make_planar_pose(*np.transpose(list(map(compute_planar_pose, LOG.pose_times))))
            images = list(map(encode_jpeg, LOG.frame_indices))
            log = RobotLog.from_arrays(
                path, rig, LOG.pose_times, poses, images, np.arange(100) / 10
            )
            return replace(log, close=close)

    import_logs(make_gnm_log("logs/drive"), tmp_path / "out", rig, readers=[CustomReader()])
    assert_matches_synthetic_log(SceneSet(tmp_path / "out").scenes)
    close.assert_called_once()


@pytest.mark.parametrize(
    ("reader", "message"), [("json:loads", "not a LogReader"), ("json:missing", "Cannot import")]
)
def test_invalid_reader_is_rejected(tmp_path, reader, message):
    with pytest.raises(InputError, match=message):
        import_logs(tmp_path, tmp_path / "out", readers=[reader])


@pytest.mark.parametrize(
    ("pose_shape", "image_count", "message"),
    [((2, 3), 3, "3 images and 2 image times"), ((2, 7), 2, r"N x 3 .* not \(2, 7\)")],
)
def test_from_arrays_rejects_mismatched_shapes(tmp_path, rig, pose_shape, image_count, message):
    poses, images = np.zeros(pose_shape), [b""] * image_count
    with pytest.raises(InputError, match=message):
        RobotLog.from_arrays(tmp_path, load_rig(rig), [0, 1], poses, images)


IMPORT_WITHOUT_LOGS_EXTRA = """
import sys

sys.modules["av"] = sys.modules["rosbags"] = None
from foresight_train.scenes.importing import import_logs
from foresight_train.utils.errors import InputError

for source, rig in zip(sys.argv[1::2], sys.argv[2::2]):
    try:
        print(import_logs(source, f"{source}-out", rig).manifest.frames > 0)
    except InputError as error:
        print(error)
"""


def test_only_bags_and_videos_require_logs_extra(tmp_path, rig, make_gnm_log):
    write_csv(write_images(tmp_path / "images", "{:06}".format).with_suffix(".csv"), range(100))
    write_csv((video := write_video(tmp_path / "drive.mp4")).with_suffix(".csv"))
    bag_path = write_bag(tmp_path / "drive.bag", LOG, "ros1")
    sequence = tmp_path / "kitti/sequences/00"
    write_images(sequence / "image_0", "{:06}".format)
    (sequence / "calib.txt").write_text("P0: 32 0 32 0 0 32 24 0 0 0 1 0")
    np.savetxt(sequence / "times.txt", np.arange(100) / 10)
    (tmp_path / "kitti/poses").mkdir()
    np.savetxt(tmp_path / "kitti/poses/00.txt", [[*np.eye(3, 4).flat[:11], z] for z in range(100)])
    arguments = [make_gnm_log(), "scand", sequence, "kitti", tmp_path / "images", rig]
    command = [
        sys.executable,
        "-c",
        IMPORT_WITHOUT_LOGS_EXTRA,
        *arguments,
        video,
        rig,
        bag_path,
        rig,
    ]
    *results, video_error, bag_error = subprocess.check_output(command, text=True).splitlines()
    assert results == ["True"] * 3
    assert re.search(r"\bav\b.*logs", video_error)
    assert re.search(r"\brosbags\b.*logs", bag_error)
