"""Files written by a release open, resume and give the outputs that the release recorded."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from released import commands, outputs
from released.commands import run_cli
from released.outputs import read_json, read_json_lines

RELEASE_DIRECTORY = Path(__file__).parent / "released" / "0.3.0"
EXPECTED = read_json(RELEASE_DIRECTORY / "expected.json")
LOSSES = read_json(RELEASE_DIRECTORY / "losses.json")
SETTINGS = read_json(RELEASE_DIRECTORY / "settings.json")


@pytest.fixture
def release_copy(tmp_path):
    """Make a copy of the release's fixtures the working directory."""
    with commands.use_float32_cpu(shutil.copytree(RELEASE_DIRECTORY, tmp_path / "release")):
        yield


def assert_matches_record(actual, expected, location="value"):
    """Compare JSON values. Floats have a tolerance, and `actual` may have additional keys."""
    if isinstance(expected, dict):
        assert expected.keys() <= actual.keys(), location
        for key, value in expected.items():
            assert_matches_record(actual[key], value, f"{location}[{key!r}]")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), location
        for index, value in enumerate(expected):
            assert_matches_record(actual[index], value, f"{location}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-3, abs=1e-5), location
    else:
        assert actual == expected, location


def mark_metrics(path):
    """Mark each logged step, and return the marks. Training a step again rewrites its line."""
    lines = [line | {"marked": True} for line in read_json_lines(path)]
    Path(path).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return read_marked_steps(path)


def read_marked_steps(path):
    return [(line["stage"], line["step"]) for line in read_json_lines(path) if "marked" in line]


def read_cache(path):
    with closing(sqlite3.connect(path)) as connection:
        return dict(connection.execute("select key, text from answers"))


@pytest.mark.parametrize("name", EXPECTED["readers"])
def test_stored_format_gives_recorded_outputs(release_copy, name):
    assert_matches_record(outputs.READERS[name](), EXPECTED["readers"][name])


@pytest.mark.parametrize("export_format", ["rankings", "queue", "critiques"])
def test_store_exports_recorded_lines(release_copy, export_format):
    run_cli(f"prefs export --rankings annotations/rankings.db --format {export_format} --out new")
    expected_lines = read_json_lines(f"annotations/{export_format}.jsonl")
    assert_matches_record(read_json_lines("new"), expected_lines)


def test_exported_lines_import_without_loss(release_copy):
    for name in "queue", "rankings":
        run_cli(f"prefs import annotations/{name}.jsonl --rankings new.db")
    run_cli("prefs export --rankings new.db --out new")
    assert_matches_record(read_json_lines("new"), read_json_lines("annotations/rankings.jsonl"))
    assert outputs.read_store_ids("new.db") == EXPECTED["readers"]["annotator-store"]


def test_stored_member_key_authenticates(release_copy):
    assert_matches_record(outputs.query_annotator(EXPECTED["member_key"]), EXPECTED["annotator"])


@pytest.mark.parametrize("command", [commands.RUN, "run run/config.yaml --out run"])
def test_finished_run_reruns_no_stage(release_copy, command):
    # A stage that runs rewrites stages.json.
    paths = [Path("run", name) for name in ("stages.json", "metrics.jsonl", "results.json")]
    states = [(path.stat().st_mtime_ns, path.read_bytes()) for path in paths]
    run_cli(command)
    assert [(path.stat().st_mtime_ns, path.read_bytes()) for path in paths] == states


@pytest.mark.parametrize("stage", commands.RESUMABLE_COMMANDS)
def test_interrupted_training_resumes_from_saved_step(release_copy, stage):
    metrics_path = f"interrupted/{stage}.metrics.jsonl"
    saved_steps = mark_metrics(metrics_path)
    assert saved_steps[-1] == (stage, commands.INTERRUPTED_STEP)
    result = outputs.resume_training(stage)
    assert read_marked_steps(metrics_path) == saved_steps
    assert_matches_record(result, EXPECTED["resumed"][stage])


def test_expo_resumes_from_saved_update(release_copy):
    saved_steps = mark_metrics("expo/metrics.jsonl")
    result = outputs.resume_expo()
    assert read_marked_steps("expo/metrics.jsonl") == saved_steps != []
    assert_matches_record(result, EXPECTED["resumed"]["expo"])


@pytest.mark.parametrize("name", commands.CACHED_COMMANDS)
def test_cache_answers_every_request(release_copy, name):
    stored_answers = read_cache(f"caches/{name}.db")
    assert commands.run_cached_command(name, "output") == []
    # A cache miss adds a row, also for a local model.
    assert read_cache(f"caches/{name}.db") == stored_answers != {}
    output = outputs.read_cached_command_output(name, "output")
    assert_matches_record(output, EXPECTED["cached"][name])


def test_new_run_reproduces_recorded_metrics(tmp_path):
    with commands.use_float32_cpu(tmp_path):
        assert_matches_record(outputs.run_pipeline(), LOSSES["run"])
        critiques = read_json_lines("run/critiques.jsonl")
    assert_matches_record(critiques, read_json_lines(RELEASE_DIRECTORY / "run/critiques.jsonl"))


@pytest.mark.parametrize("name", LOSSES["policies"])
def test_new_policy_training_reproduces_recorded_metrics(release_copy, name):
    assert_matches_record(outputs.train_policy(name, "output"), LOSSES["policies"][name])


@pytest.mark.parametrize("name", SETTINGS)
def test_shipped_recipe_resolves_to_recorded_settings(name):
    # Compared as text, because the hashes depend on key order and on 1 versus 1.0.
    actual, expected = outputs.resolve_recipe(name), SETTINGS[name]
    assert json.dumps(actual, indent=1) == json.dumps(expected, indent=1)
