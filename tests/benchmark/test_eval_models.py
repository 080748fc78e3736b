"""`foresight eval` on models: planner-critic pairs, ablations, the cache and the report."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from fake_endpoint import serve_fake_endpoint
from offline_browser import CHROMIUM_PATH, launch_offline_browser

from foresight_train.benchmark.critic_metrics import attribute_failure
from foresight_train.loop.episode import Episode
from foresight_train.loop.format import EpisodeFormat
from foresight_train.loop.parsing import format_plan
from foresight_train.models import checkpoint
from foresight_train.models.options import Sampling
from foresight_train.models.rollout import play
from foresight_train.reporting.results import Results
from foresight_train.reward.model import RewardModel
from foresight_train.scenes.dataset import SceneSet, write_dataset

ACCEPT, REJECT = '{"verdict":1,"reason":"good"}', '{"verdict":0,"reason":"no"}'
LINE = np.linspace((0.2, 1), (0.2, 0.55), 10)


def format_shifted_plan(x_offset):
    return format_plan(np.add(LINE, (x_offset, 0)), 2)


def read_results(directory):
    return Results.from_json((directory / "results.json").read_text())


def get_means(row):
    return {metric: estimate.mean for metric, estimate in row.metrics.items()}


@pytest.fixture(autouse=True)
def _bypass_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(scope="module")
def lanes_directory(world_dataset, tmp_path_factory):
    """Four scenes. The goal "lane N" has the expert plan `LINE`, shifted right by N / 10."""
    directory = tmp_path_factory.mktemp("lanes") / "data"
    scenes = [
        replace(scene, goal=f"lane {lane} ", trajectory=np.add(LINE, (lane / 10, 0)))
        for lane, scene in enumerate(world_dataset.split("test")[::3])
    ]
    write_dataset(scenes, directory)
    return directory


def follow_critiques(request):
    """Plan lane 0, name the goal's lane in the critique, and refine to the lane that it names."""
    texts = [str(message["content"]) for message in request["messages"]]
    lane = int(texts[1].split("lane ")[1][0])
    if "verdict" in texts[-1]:
        return (
            ACCEPT
            if texts[-2] == format_shifted_plan(lane / 10)
            else REJECT.replace("no", f"use {lane}")
        )
    return format_shifted_plan(
        int(texts[-2].split("use ")[1][0]) / 10 if "use " in texts[-2] else 0
    )


def test_ablations_attribute_the_gain_to_the_critique(lanes_directory, tmp_path, run_cli):
    with serve_fake_endpoint(follow_critiques) as (url, requests):
        options = "--controls", "resample", "shuffled", "empty", "--temperature", 1
        run_cli(
            "eval", "--data", lanes_directory, "--model", f"{url}#m", *options, "--out", tmp_path
        )
    assert {request["response_format"]["type"] for request in requests} == {"json_schema"}
    results = read_results(tmp_path)
    means = {row.name: get_means(row) for row in results.rows}
    distances = [means[name]["hausdorff"] for name in ("m", "m-k0", "m-resample", "m-empty")]
    assert distances == pytest.approx([0, 0.15, 0.15, 0.15], abs=1e-9)
    assert means["m-shuffled"]["hausdorff"] >= 0.075 - 1e-9
    assert [means[name]["tokens"] for name in ("m-k0", "m", "m-resample")] == [10, 27.5, 30]
    assert means["m-k0"]["hausdorff_metres"] > 0.3 > means["m"]["hausdorff_metres"]
    critic = get_means(results.tables["Verdicts and redraws"][0])
    assert critic == {"precision": 1, "recall": 1, "helped": 1, "harmed": 0}


def test_interrupted_run_resumes_without_repeating_requests(
    lanes_directory, tmp_path, run_cli, run_cli_expecting_error
):
    is_failing = True

    def generate_response(request):
        return 401 if is_failing and len(request["messages"]) > 4 else follow_critiques(request)

    with serve_fake_endpoint(generate_response) as (url, requests):
        command = "eval", "--data", lanes_directory, "--model", f"{url}#m", "--out"
        assert "run the same command" in run_cli_expecting_error(*command, tmp_path / "a")
        is_failing = False
        requests.clear()
        run_cli(*command, tmp_path / "a")
        assert len(requests) == 6
        assert "already exists" in run_cli_expecting_error(*command, tmp_path / "a")
        run_cli(*command, tmp_path / "b", "--cache", tmp_path / "a" / "answers.db")
        assert len(requests) == 6
    assert read_results(tmp_path / "a") == read_results(tmp_path / "b")


def test_one_api_key_is_not_sent_to_two_hosts(
    lanes_directory, tmp_path, run_cli_expecting_error, monkeypatch
):
    monkeypatch.setenv("FORESIGHT_API_KEY", "secret")
    with (
        serve_fake_endpoint(follow_critiques) as (first, requests),
        serve_fake_endpoint(follow_critiques) as (second, _),
    ):
        models = "--model", f"{first}#a", f"{second}#b"
        assert "several hosts" in run_cli_expecting_error(
            "eval", "--data", lanes_directory, *models, "--out", tmp_path
        )
    assert not requests


def test_local_planner_runs_with_an_endpoint_critic(
    world_dataset, tiny_model_directory, tmp_path, run_cli
):
    with serve_fake_endpoint(lambda _: REJECT) as (url, requests):
        pairing = "--model", f"m={tiny_model_directory}", "--critic", f"{url}#strict"
        options = "--data", world_dataset.directory, "--temperature", 1, "--out", tmp_path
        run_cli("eval", *pairing, *options)
    assert len(requests) == 24
    plans = {
        name: [
            json.loads(line)["trajectory"]
            for line in (tmp_path / f"predictions/{name}.jsonl").open()
        ]
        for name in ("m", "m-k0", "m+strict", "m+strict-k0")
    }
    assert plans["m+strict-k0"] == plans["m-k0"]
    assert all(new != old for new, old in zip(plans["m+strict"], plans["m-k0"], strict=True))
    episodes = play(
        checkpoint.load(tiny_model_directory).vlm, world_dataset.split("test"), Sampling()
    )
    assert plans["m"] == [episode.plans[-1].tolist() for (episode,) in episodes]


def test_best_of_n_follows_the_reward_model(
    world_dataset, tiny_model, tiny_model_directory, tmp_path, run_cli, run_cli_expecting_error
):
    RewardModel(tiny_model).save(tmp_path / "reward")
    model = f"m={tiny_model_directory}"
    command = "eval", "--data", world_dataset.directory, "--model", model, "--suite", "critique"
    assert "needs a reward model" in run_cli_expecting_error(*command, "--out", tmp_path / "out")
    run_cli(*command, "--reward", tmp_path / "reward", "--out", tmp_path / "out")
    means = {row.name: get_means(row) for row in read_results(tmp_path / "out").rows}
    assert means["m-best-of-n"]["reward"] > max(means[n]["reward"] for n in ("m-k0", "m-resample"))
    assert means["m-best-of-n"]["tokens"] >= means["m"]["tokens"]


def test_training_episodes_are_rejected_unless_allowed(
    world_dataset, tiny_model, tmp_path, run_cli, run_cli_expecting_error
):
    tiny_model.training_data_fingerprint.add_scenes(world_dataset.split("train"))
    checkpoint.save_checkpoint(tiny_model, tmp_path / "model")
    assert "plaza" not in (tmp_path / "model" / "trained-on.json").read_text()
    copies = [replace(s, episode="renamed", split="test") for s in world_dataset.split("train")[:2]]
    write_dataset(copies, tmp_path / "copies")
    command = "eval", "--model", tmp_path / "model", "--out", tmp_path / "out", "--data"
    assert "trained on 8 of these episodes" in run_cli_expecting_error(
        *command, world_dataset.directory, "--split", "all"
    )
    assert "such as renamed" in run_cli_expecting_error(*command, tmp_path / "copies")
    assert "was trained on 1" in run_cli(*command, tmp_path / "copies", "--allow-trained").out


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        ([0.05, ACCEPT], None),
        ([0.3, REJECT, 0.0], None),
        (["?"], "planner"),
        ([0.5, REJECT, 0.3, ACCEPT], "planner"),
        ([0.3, ACCEPT], "critic"),
        ([0.0, REJECT, 0.3], "critic"),
        ([0.3, REJECT, 0.4], "refiner"),
        ([0.3, REJECT, "?"], "refiner"),
    ],
)
def test_failure_is_attributed_to_the_responsible_role(world_dataset, turns, expected):
    episode = Episode.from_scene(world_dataset.scenes[0], EpisodeFormat())
    for turn in turns:
        episode = episode.with_completion(
            turn if isinstance(turn, str) else format_shifted_plan(turn)
        )
    assert attribute_failure(episode, LINE, 0.08) == expected


@pytest.mark.skipif(not CHROMIUM_PATH, reason="needs chromium")
def test_gallery_sorts_by_descending_error_and_filters(lanes_directory, tmp_path, run_cli):
    def accept_lane_zero(request):
        return ACCEPT if len(request["messages"]) > 2 else format_shifted_plan(0)

    with serve_fake_endpoint(accept_lane_zero) as (url, _):
        run_cli("eval", "--data", lanes_directory, "--model", f"{url}#m", "--out", tmp_path / "out")
    standalone_path = shutil.copy(tmp_path / "out" / "report.html", tmp_path / "standalone.html")
    with launch_offline_browser() as browser:
        page = browser.new_page()
        page.goto(standalone_path.as_uri())

        def get_visible_lanes():
            return [text.split()[1] for text in page.locator("h3:visible").all_inner_texts()]

        assert page.locator("img.chart").evaluate("image => image.naturalWidth") > 0
        assert get_visible_lanes() == ["3", "2", "1", "0"]
        page.get_by_label("Failure source").select_option("critic")
        assert get_visible_lanes() == ["3", "2", "1"]
        page.get_by_label("Containing").fill("LANE 2")
        assert get_visible_lanes() == ["2"]
        page.get_by_label("Containing").fill("")
        category = SceneSet(lanes_directory).scenes[1].category
        page.get_by_label("Category").select_option(category)
        expected = [
            s.goal[5] for s in SceneSet(lanes_directory).scenes[:0:-1] if s.category == category
        ]
        assert get_visible_lanes() == expected
