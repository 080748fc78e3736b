import io
import json
import os
import pickle
import shutil
from dataclasses import replace

import datasets
import numpy as np
import pytest
from PIL import Image

from foresight_train.geometry.overlay import OverlayStyle
from foresight_train.scenes.dataset import SceneSet, write_dataset
from foresight_train.scenes.importing import import_logs
from foresight_train.scenes.readers.array_pickle import read_arrays
from foresight_train.scenes.rig import load_rig
from foresight_train.scenes.scene import assign_split
from foresight_train.utils.errors import InputError
from foresight_train.world.simulate import WorldConfig, simulate_dataset


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out" / "data"


def test_import_extracts_scenes_from_straight_log(make_gnm_log, output_directory, run_cli):
    log = make_gnm_log()
    summary = run_cli("data", "import", log.parent, "--out", output_directory).out
    assert "scand/drive: 13 frames, 7 kept; 6 log ends within the horizon" in summary
    assert "Rig scand (inferred from the directory name)" in summary
    assert "goals are scripted" in summary

    scenes = SceneSet(output_directory).scenes
    assert [scene.id for scene in scenes] == [f"scand/drive/{frame}" for frame in range(7)]
    assert (scenes[0].goal, scenes[0].goal_author) == ("Go straight ahead", "script")
    assert scenes[0].path[-1] == pytest.approx([3, 0, 0])
    end = [159.7 / 319, (121 + 202.6 * 0.7 / 3) / 239]
    assert scenes[0].trajectory[-1] == pytest.approx(end)

    lines = list(map(json.loads, run_cli("data", "export", output_directory).out.splitlines()))
    assert [line["trajectory"] for line in lines] == [scene.trajectory.tolist() for scene in scenes]
    assert {"id", "episode", "frame", "split", "goal"} < lines[0].keys()


def test_histories_are_spaced_by_distance_padded_and_stored_once(make_gnm_log, output_directory):
    log = make_gnm_log()
    import_logs([log], output_directory)
    frame_indices = {(log / f"{frame}.jpg").read_bytes(): frame for frame in range(13)}
    histories = [
        [frame_indices[frame.read_bytes()] for frame in scene.history]
        for scene in SceneSet(output_directory).scenes
    ]
    assert histories[0] == [0, 0, 0, 0]
    assert histories[3] == [0, 0, 2, 3]
    assert histories[6] == [0, 2, 4, 6]
    frames = datasets.load_from_disk(output_directory)["frames"]
    assert len(frames) == 7
    assert frames[0]["image"].size == (320, 240)


def test_left_turn_projects_left_in_any_world_frame(make_gnm_log, output_directory):
    yaw = 2 + np.arange(20) * 0.08
    position = np.column_stack([np.sin(yaw), -np.cos(yaw)]) * 3.5 + (100, -40)
    import_logs([make_gnm_log(position=position, yaw=yaw)], output_directory)
    for scene in SceneSet(output_directory).scenes:
        assert scene.goal == "Turn left"
        assert scene.trajectory[-1, 0] < 0.3


def test_stationary_reversing_and_jump_frames_are_dropped_and_counted(
    make_gnm_log, output_directory
):
    x = np.array([0, 0, -0.5, 0, 1, 2, 3, 4, 50, 51, 52, 53, 54.0])
    result = import_logs([make_gnm_log(position=np.column_stack([x, 0 * x]))], output_directory)
    assert result.log_summaries[0].drop_counts == {
        "standing still": 1,
        "reversing": 1,
        "pose jump": 3,
        "log ends within the horizon": 3,
    }
    after_jump = next(scene for scene in SceneSet(output_directory).scenes if scene.frame == 8)
    assert len(set(after_jump.history)) == 1


def test_split_depends_only_on_log_name():
    splits = [assign_split(f"a/drive-{index}") for index in range(2000)]
    assert splits == [assign_split(f"b/drive-{index}") for index in range(2000)]
    assert splits.count("train") == pytest.approx(1400, abs=70)
    assert splits.count("test") == pytest.approx(400, abs=60)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("dtype", ["<f8", ">f4", object])
def test_read_arrays_supports_pickle_protocols(tmp_path, protocol, dtype):
    values = np.asfortranarray(np.arange(6).reshape(3, 2).astype(dtype))
    values[0, 0] = np.float64(7)
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"position": values}, protocol))
    assert read_arrays(tmp_path / "a.pkl")["position"].tolist() == values.tolist()


def test_pickle_with_code_is_rejected_without_execution(make_gnm_log, output_directory, tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    log = make_gnm_log()
    (log / "traj_data.pkl").write_bytes(pickle.dumps({"position": CreatesDirectory()}))
    with pytest.raises(InputError, match=r"traj_data\.pkl.*contains code"):
        import_logs([log], output_directory)
    assert not (tmp_path / "ran").exists()


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-300])


def write_poses(log, **arrays):
    (log / "traj_data.pkl").write_bytes(pickle.dumps(arrays))


@pytest.mark.parametrize(
    ("corrupt_log", "message"),
    [
        (lambda log: (log / "3.jpg").unlink(), "3.jpg is missing"),
        (lambda log: truncate_file(log / "3.jpg"), "3.jpg cannot be decoded"),
        (lambda log: (log / "3.jpg").write_text("text"), "3.jpg is not a JPEG"),
        (lambda log: shutil.copy(log / "3.jpg", log / "13.jpg"), "13.jpg has no pose"),
        (lambda log: shutil.copy(log / "3.jpg", log / "03.JPG"), "both frame 3"),
        (lambda log: truncate_file(log / "traj_data.pkl"), "not a dictionary of arrays"),
        (lambda log: write_poses(log, position=np.zeros((13, 2))), "no 'yaw' array"),
        (
            lambda log: write_poses(log, position=np.zeros((13, 2)), yaw=np.zeros(4)),
            "must be N x 2",
        ),
        (lambda log: write_poses(log, position=np.zeros((13, 2)), yaw=np.full(13, np.nan)), "NaN"),
    ],
)
def test_corrupt_log_error_names_file_and_writes_nothing(
    make_gnm_log, output_directory, run_cli_expecting_error, corrupt_log, message
):
    make_gnm_log("scand/a-good-one")
    log = make_gnm_log()
    corrupt_log(log)
    assert message in run_cli_expecting_error(
        "data", "import", log.parent, "--out", output_directory
    )
    assert not list(output_directory.parent.iterdir())


def test_uncalibrated_log_requires_rig(
    make_gnm_log, output_directory, run_cli_expecting_error, run_cli
):
    log = make_gnm_log("my-robot/drive")
    assert "--rig" in run_cli_expecting_error("data", "import", log, "--out", output_directory)
    assert (
        "as given"
        in run_cli("data", "import", log, "--out", output_directory, "--rig", "SCAND").out
    )


def test_frames_must_match_calibration_aspect_ratio(make_gnm_log, tmp_path):
    import_logs([make_gnm_log("scand/small", size=(160, 120))], tmp_path / "small")
    with pytest.raises(InputError, match=r"320x180.*320x240"):
        import_logs([make_gnm_log("scand/wide", size=(320, 180))], tmp_path / "wide")


def test_import_without_usable_frames_reports_drop_reasons(
    make_gnm_log, output_directory, run_cli_expecting_error
):
    log = make_gnm_log(position=np.zeros((5, 2)))
    assert "5 log ends within the horizon" in run_cli_expecting_error(
        "data", "import", log, "--out", output_directory
    )


def test_import_does_not_overwrite_existing_dataset(
    make_gnm_log, output_directory, run_cli_expecting_error
):
    import_logs([make_gnm_log()], output_directory)
    assert "already exists" in run_cli_expecting_error(
        "data", "import", make_gnm_log("scand/b"), "--out", output_directory
    )
    assert {scene.episode for scene in SceneSet(output_directory).scenes} == {"scand/drive"}


def test_dataset_round_trip_preserves_fingerprint(world_dataset, output_directory):
    assert write_dataset(world_dataset.scenes, output_directory) == world_dataset.manifest


def test_newer_format_version_is_rejected(world_dataset, output_directory):
    shutil.copytree(world_dataset.directory, output_directory)
    (output_directory / "foresight-data.json").write_text('{"version": 99}')
    with pytest.raises(InputError, match="version 99"):
        SceneSet(output_directory)


def test_real_clips_import_with_paths_on_the_ground(real_logs_directory, output_directory):
    rigs = ["scand", "recon", "sacson", "tartan_drive"]
    result = import_logs([real_logs_directory / rig for rig in rigs], output_directory)
    scenes = SceneSet(output_directory).scenes
    assert len(result.log_summaries) == 64
    assert sum(log.scene_count for log in result.log_summaries) == len(scenes) > 400
    assert {scene.category for scene in scenes} == set(rigs)
    for scene in scenes:
        horizon = scene.camera.project_points(np.array([[1e6, 0, 0]]))[0][0, 1]
        assert scene.trajectory[:, 1].min() > horizon - 0.03
        if scene.goal.startswith("Turn"):
            assert (scene.trajectory[-1, 0] < 0.5) == scene.goal.endswith("left")


def test_python_api_accepts_str_paths_and_single_source(make_gnm_log, tmp_path):
    (tmp_path / "rig.yaml").write_text(load_rig("scand").model_dump_json())
    imported, copied, simulated = (str(tmp_path / name) for name in ("a", "b", "c"))
    result = import_logs(str(make_gnm_log()), imported, rig=str(tmp_path / "rig.yaml"))
    assert write_dataset(SceneSet(imported).scenes, copied) == result.manifest
    config = WorldConfig(train=1, validation=0, test=0)
    assert simulate_dataset(config, simulated) == SceneSet(simulated).manifest


def test_metadata_contains_only_non_empty_keys(world_dataset, make_gnm_log, output_directory):
    assert world_dataset.scenes[0].metadata.keys() == {"cue", "facts", "world"}
    import_logs(make_gnm_log(), output_directory)
    assert SceneSet(output_directory).scenes[0].metadata == {}


def test_write_dataset_rejects_unsupported_metadata_key(world_dataset, output_directory):
    scene = replace(world_dataset.scenes[0], metadata={"costmap": np.zeros(3)})
    with pytest.raises(InputError, match="metadata key 'costmap'"):
        write_dataset([scene], output_directory)


def test_scene_has_short_repr_and_displays_expert_plan(world_dataset):
    scene = world_dataset.scenes[0]
    assert repr(scene) == f"Scene(id='plaza-0/train-0/0', split='train', goal='{scene.goal}')"
    image = Image.open(io.BytesIO(scene._repr_png_()), formats=["PNG"])
    x, y = scene.trajectory[-1] * (image.width - 1, image.height - 1)
    assert image.getpixel((round(x), round(y))) == OverlayStyle().colour
