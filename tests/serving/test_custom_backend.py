"""A user's `GenerationBackend`, loaded from a file outside the project as `python:FILE.py:NAME`."""

import json
import sys

import numpy as np
import pytest

from foresight_train.geometry.distances import compute_plan_error
from foresight_train.scenes.dataset import SceneSet

BACKEND_SOURCE = """
import json
from pathlib import Path

from foresight_train.models.backends.base import Completion, GenerationBackend


class StraightBackend(GenerationBackend):
    fingerprint = "straight-v1"

    def generate(self, requests):
        with Path(__file__).with_name("requests.log").open("a") as log:
            log.writelines(f"{request.name}\\n" for request in requests)
        return [Completion(json.dumps(build_response(request)), 7) for request in requests]


def build_response(request):
    if request.episode is None:
        return {"goal": "Go to the kiosk"}
    if request.episode.next_role == "critique":
        return {"verdict": 1, "reason": "good"}
    return {"trajectory": [[0.5, 1], [0.5, 0.55]]}
"""
EXPECTED_PLAN = np.linspace((0.5, 1), (0.5, 0.55), 10)


@pytest.fixture
def backend_path(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (path := tmp_path / "straight_backend.py").write_text(BACKEND_SOURCE)
    yield path
    sys.modules.pop(path.stem, None)


@pytest.fixture
def model_option(backend_path):
    return "--model", f"python:{backend_path}:StraightBackend"


@pytest.fixture
def plan_command(world_dataset, tmp_path):
    (image := tmp_path / "frame.png").write_bytes(world_dataset.scenes[0].history[-1].read_bytes())
    return "plan", image, "--goal", "Go"


def count_requests(backend_path):
    return len(backend_path.with_name("requests.log").read_text().splitlines())


def test_plan_uses_custom_backend(plan_command, model_option, run_cli):
    result = json.loads(run_cli(*plan_command, *model_option).out)
    assert result["trajectory"] == pytest.approx(EXPECTED_PLAN)
    assert result["accepted"] is True
    assert [turn["role"] for turn in result["turns"]] == ["plan", "critique"]


def test_eval_uses_custom_backend_and_second_run_hits_cache(
    backend_path, model_option, world_dataset, tmp_path, run_cli
):
    scenes = world_dataset.split("test")
    expected_error = np.mean([compute_plan_error(EXPECTED_PLAN, s.trajectory) for s in scenes])
    options = "--data", world_dataset.directory, "--cache", tmp_path / "cache.db", *model_option
    for output_directory in tmp_path / "first", tmp_path / "second":
        run_cli("eval", *options, "--out", output_directory)
        rows = json.loads((output_directory / "results.json").read_text())["rows"]
        row = next(row for row in rows if row["name"].startswith("StraightBackend"))
        assert row["hausdorff"]["mean"] == pytest.approx(expected_error)
        assert count_requests(backend_path) == 2 * len(scenes)  # One plan and one critique each.


def test_goals_uses_custom_backend_as_teacher(model_option, world_dataset, tmp_path, run_cli):
    run_cli("data", "goals", world_dataset.directory, *model_option, "--out", tmp_path / "goals")
    labels = [(scene.goal, scene.goal_author) for scene in SceneSet(tmp_path / "goals").scenes]
    assert labels == [("Go to the kiosk", "model")] * len(world_dataset.scenes)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("build_response", "must be a subclass of GenerationBackend"),
        ("Completion", "must be a subclass of GenerationBackend"),
        ("MissingBackend", "Cannot import"),
    ],
)
def test_name_that_is_not_a_backend_is_rejected(
    backend_path, plan_command, run_cli_expecting_error, name, message
):
    error = run_cli_expecting_error(*plan_command, "--model", f"python:{backend_path}:{name}")
    assert message in error
    assert name in error
