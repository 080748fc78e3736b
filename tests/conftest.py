"""Fixtures that all test packages share."""

import os
import pickle
import subprocess
from pathlib import Path
from uuid import uuid4

import numpy as np
import pytest
import sqlalchemy as sa
import torch
from hypothesis import settings
from offline_browser import CHROMIUM_PATH, launch_offline_browser
from PIL import Image

from foresight_train.cli import main
from foresight_train.loop.format import EpisodeFormat
from foresight_train.models import checkpoint
from foresight_train.models.finetuning import FinetuningConfig
from foresight_train.models.tiny import TinyModelConfig, build_tiny_model
from foresight_train.preferences.store import RankingStore
from foresight_train.scenes.dataset import SceneSet
from foresight_train.world.simulate import WorldConfig, simulate_dataset

settings.register_profile("quick", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("quick")

SMOLVLM_MODEL_ID = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


def pytest_collection_modifyitems(items):
    """Schedule the slowest file first, so that parallel workers finish together."""
    items.sort(key=lambda item: item.path.name != "test_verl.py")


@pytest.fixture(scope="session")
def user_namespaces():
    command = "unshare --map-root-user --net --pid --fork --mount-proc true"
    if subprocess.run(command, shell=True, capture_output=True).returncode:
        pytest.skip("needs user namespaces, to restrict Ray to the loopback interface")


@pytest.fixture(scope="session")
def real_logs_directory():
    default = Path(__file__).parents[2] / "shared" / "data"
    directory = Path(os.environ.get("FORESIGHT_TEST_LOGS", default)) / "gnm"
    if not directory.is_dir():
        pytest.skip(
            "no real logs: set FORESIGHT_TEST_LOGS to a directory with gnm/scand and others"
        )
    return directory


@pytest.fixture(scope="session")
def smolvlm_model_id():
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(SMOLVLM_MODEL_ID, "model.safetensors")
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"cannot download {SMOLVLM_MODEL_ID}: {error}")
    return SMOLVLM_MODEL_ID


@pytest.fixture(scope="session")
def world_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("world") / "data"
    simulate_dataset(WorldConfig(train=24, validation=6, test=12), directory)
    return SceneSet(directory)


@pytest.fixture(scope="session")
def tiny_model_directory(tmp_path_factory, world_dataset):
    directory = tmp_path_factory.mktemp("tiny") / "model"
    format = EpisodeFormat(frames=2, image_size=(96, 64), longest_reason=12)
    config = TinyModelConfig(heads=2, layers=2, vision_heads=1)
    goals = [scene.goal for scene in world_dataset.scenes]
    checkpoint.save_checkpoint(build_tiny_model(format, goals, config), directory)
    return directory


@pytest.fixture
def tiny_model(tiny_model_directory):
    """The tiny model, with every weight trainable."""
    torch.manual_seed(0)
    config = FinetuningConfig(lora_rank=0, train_vision=True)
    return checkpoint.load(tiny_model_directory, finetuning_config=config, precision="fp32")


@pytest.fixture(params=["sqlite", "postgres"])
def store_location(request, tmp_path):
    if request.param == "sqlite":
        yield tmp_path / "50% odd?" / "rankings.db"
        return
    if not (url := os.environ.get("FORESIGHT_TEST_POSTGRES")):
        pytest.skip("no PostgreSQL: set FORESIGHT_TEST_POSTGRES to a server's URL")
    name, server = f"test_{uuid4().hex}", sa.create_engine(url, isolation_level="AUTOCOMMIT")
    with server.connect() as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name}")
        yield server.url.set(database=name).render_as_string(hide_password=False)
        connection.exec_driver_sql(f"DROP DATABASE {name} WITH (FORCE)")
    server.dispose()


@pytest.fixture(scope="session")
def cloned_policy_directory(tmp_path_factory):
    """The directory of a briefly trained waypoint policy for the built-in tasks."""
    directory = tmp_path_factory.mktemp("cloned") / "policy"
    overrides = "demos=4", "steps=40", "longest_prefix=4"
    main(["policy", "clone", *overrides, "--task", "gap", "--out", str(directory)])
    return directory


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM_PATH:
        pytest.skip("no chromium on PATH")
    with launch_offline_browser() as chromium:
        yield chromium


@pytest.fixture
def store(store_location):
    return RankingStore(store_location)


@pytest.fixture
def make_gnm_log(tmp_path):
    """A function that writes a GNM log, by default of a drive 6 m straight ahead."""

    def write_log(name="scand/drive", position=None, yaw=None, size=(320, 240), protocol=4):
        if position is None:
            position = np.column_stack([np.arange(13) * 0.5, np.zeros(13)])
        directory = tmp_path / "logs" / name
        directory.mkdir(parents=True)
        arrays = {"position": position, "yaw": np.zeros(len(position)) if yaw is None else yaw}
        (directory / "traj_data.pkl").write_bytes(pickle.dumps(arrays, protocol))
        for frame in range(len(position)):
            Image.new("RGB", size, (frame * 9 % 256, 90, 40)).save(directory / f"{frame}.jpg")
        return directory

    return write_log


@pytest.fixture
def run_cli(capsys):
    """Run a command that should succeed, and return its output."""

    def run_command(*arguments):
        capsys.readouterr()
        main([str(argument) for argument in arguments])
        return capsys.readouterr()

    return run_command


@pytest.fixture
def run_cli_expecting_error(run_cli, capsys):
    """Run a command that should fail, and return its message."""

    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            run_cli(*arguments)
        assert exit_info.value.code == 1
        return capsys.readouterr().err

    return run_command
