"""The planner, `foresight plan`, the HTTP server and the export."""

import io
import json
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
import torch
from fake_endpoint import serve_fake_endpoint
from PIL import Image

from foresight_train.loop.parsing import format_plan
from foresight_train.models import checkpoint
from foresight_train.models.finetuning import FinetuningConfig
from foresight_train.models.manifest import read_model_manifest
from foresight_train.oracle.critique_examples import (
    OracleConfig,
    generate_scripted_critique_examples,
)
from foresight_train.serving.batching import RequestBatcher
from foresight_train.serving.export import export_model
from foresight_train.serving.planner import Planner
from foresight_train.sft.trainer import SftConfig, train_sft
from foresight_train.training.metrics import MetricsLogger
from foresight_train.utils import http
from foresight_train.utils.errors import InputError

REJECT = '{"verdict":0,"reason":"no"}'


@pytest.fixture(scope="module")
def adapter(tiny_model_directory, world_dataset, tmp_path_factory):
    """A LoRA checkpoint with a nonzero adapter, whose plans are valid even when unconstrained."""
    directory, scenes = tmp_path_factory.mktemp("trained"), world_dataset.split("train")[::3]
    examples = {
        e.id: [e] for e in generate_scripted_critique_examples(scenes, OracleConfig(per_scene=1))
    }
    source, stages = tiny_model_directory, {"base": (0, 250, 5e-3), "adapter": (4, 10, 2e-3)}
    for name, (rank, steps, rate) in stages.items():
        torch.manual_seed(0)
        tuning = FinetuningConfig(lora_rank=rank, lora_alpha=4, train_vision=not rank)
        loaded = checkpoint.load(source, finetuning_config=tuning, precision="fp32")
        config = SftConfig(
            steps=steps, batch_size=4, learning_rate=rate, optimiser="muon", critiques_per_visit=0.3
        )
        log = MetricsLogger(directory / "log.jsonl", name)
        train_sft(loaded.vlm, scenes, examples, config, log)
        checkpoint.save_checkpoint(loaded, source := directory / name)
    return source


@pytest.fixture(scope="module")
def exported(adapter):
    export_model(adapter, adapter.with_name("exported"))
    return adapter.with_name("exported")


@pytest.fixture(scope="module")
def client(exported):
    options = "--model", exported, "--port", "0", "--refinements", "0", "--precision", "fp32"
    command = [sys.executable, "-m", "foresight_train", "serve", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                yield client
        finally:
            server.kill()


def post_plan(client, images, goal="Go", **fields):
    files = [("images", (f"{number}.png", image)) for number, image in enumerate(images)]
    return client.post("/plan", files=files, data={"goal": goal, **fields})


def read_images(scene):
    return [frame.read_bytes() for frame in scene.history[-2:]]


def test_transformers_cli_and_server_return_same_plan(
    adapter, exported, client, world_dataset, tmp_path, run_cli
):
    card_globals = {}
    exec(
        re.search(r"```python\n(.*?)```", (exported / "README.md").read_text(), re.S)[1],
        card_globals,
    )
    assert not list(exported.glob("adapter*"))
    plans = []
    for scene in world_dataset.split("train")[:12:3]:
        files = [tmp_path / f"{frame.id}.png" for frame in scene.history[-2:]]
        for file, image in zip(files, read_images(scene), strict=True):
            file.write_bytes(image)
        plans.append(card_globals["generate_first_plan"](exported, files, scene.goal))
        options = "--goal", scene.goal, "--refinements", 0, "--precision", "fp32"
        for model in exported, adapter:
            result = json.loads(run_cli("plan", *files, "--model", model, *options).out)
            assert result["trajectory"] == plans[-1]
        assert post_plan(client, read_images(scene), scene.goal).json()["trajectory"] == plans[-1]
    assert len(set(map(str, plans))) > 1


def test_manifest_is_read_from_hub_repository(exported, monkeypatch):
    def download_file(repository, name):
        assert repository == "lab/planner"
        return exported / name

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download_file)
    assert read_model_manifest("lab/planner") == read_model_manifest(exported)


def test_hub_connection_error_is_not_treated_as_missing_manifest(monkeypatch):
    def download_file(repository, name):
        raise ConnectionError("the network is down")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download_file)
    monkeypatch.setattr("huggingface_hub.is_offline_mode", lambda: False)
    with pytest.raises(InputError, match="the network is down"):
        read_model_manifest("lab/other-planner")


def test_concurrent_requests_are_batched_and_match_sequential_results(client, world_dataset):
    def request_plan(scene):
        return post_plan(client, read_images(scene), scene.goal).json()["trajectory"]

    scenes = world_dataset.scenes[:20]
    sequential_plans, initial_health = list(map(request_plan, scenes)), client.get("/health").json()
    with ThreadPoolExecutor(20) as clients:
        assert list(clients.map(request_plan, scenes)) == sequential_plans
    assert len(set(map(str, sequential_plans))) > 5
    assert client.get("/health").json()["batches"] - initial_health["batches"] <= 10


def encode_png(size):
    Image.new("1", size).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_invalid_requests_are_rejected_with_cause(client, world_dataset):
    valid = read_images(world_dataset.scenes[0])[0]
    for response, status, cause in [
        (post_plan(client, [b"%PDF-1.4"]), 422, "Image 1 is not a JPEG or PNG"),
        (post_plan(client, [valid, valid[:-400]]), 422, "Image 2 cannot be decoded"),
        (post_plan(client, [encode_png((6000, 6000))]), 422, "over 25 megapixels"),
        (post_plan(client, [valid + bytes(17 << 20)]), 422, "over 16 MiB"),
        (post_plan(client, [bytes(33 << 20)]), 413, "too large"),
        (post_plan(client, [valid] * 5), 422, "1 to 4 images"),
        (post_plan(client, []), 422, "images"),
        (post_plan(client, [valid], "x" * 1001), 422, "1 to 1000 characters"),
        (post_plan(client, [valid], deadline="nan"), 422, "deadline"),
        (client.get("/health", headers={"Origin": "http://127.0.0.1:1"}), 403, "web page"),
    ]:
        assert response.status_code == status, cause
        assert cause.lower() in response.text.lower()
    assert post_plan(client, [valid], deadline="0").json()["trajectory"]


def test_api_key_is_enforced_and_required_off_loopback(
    exported, run_cli_expecting_error, monkeypatch
):
    from starlette.testclient import TestClient

    from foresight_train.serving import server

    with TestClient(server.create_app(Planner(exported), api_key="sesame")) as test_client:
        assert test_client.get("/health").status_code == 401
        assert (
            test_client.get("/health", headers={"Authorization": "Bearer sesame"}).status_code
            == 200
        )
    monkeypatch.delenv("FORESIGHT_SERVE_KEY", raising=False)
    monkeypatch.setattr(http, "create_listening_socket", lambda *_: _PublicSocketStub())
    assert "FORESIGHT_SERVE_KEY" in run_cli_expecting_error(
        "serve", "--model", exported, "--host", "0.0.0.0"
    )


class _PublicSocketStub(io.BytesIO):
    """Reports a public address without binding one."""

    def getsockname(self):
        return "0.0.0.0", 8000


def test_planner_encodes_each_frame_once_and_reuses_kv_cache_between_turns(
    tiny_model_directory, world_dataset
):
    planner, encoded, tokens = Planner(tiny_model_directory, judge_last=True), [], []
    vlm = planner._backend.vlm
    encode_images = vlm.family.encode_images
    vlm.family.encode_images = lambda images: encoded.extend(images) or encode_images(images)
    vlm.register_forward_hook(
        lambda _, inputs, __: tokens.append(len(inputs[0].image_token_indices))
    )
    frames = [scene.history[-1].read_bytes() for scene in world_dataset.scenes[:3]]
    plans = [planner.plan(frames[start : start + 2], "Go") for start in (0, 1)]
    distinct_plans = [{p.tobytes() for p in plan.episode.plans} for plan in plans]
    assert len(encoded) == 3 + sum(map(len, distinct_plans))
    image_count = sum(2 + len(plan.episode.plans) for plan in plans)
    assert sum(tokens) == image_count * vlm.family.image_position_ids.shape[1]


def test_latest_plan_is_returned_after_deadline(world_dataset, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    plans = [format_plan(scene.trajectory, 2) for scene in world_dataset.scenes[:2]]
    now = [0.0]
    patch_clock(monkeypatch, now)

    def create_response(request):
        now[0] += 1
        return [plans[0], REJECT, plans[1]][len(request["messages"]) // 2 - 1]

    with serve_fake_endpoint(create_response) as (url, _):
        planner = Planner(f"{url}#m")
        images = read_images(world_dataset.scenes[0])
        results = [planner.plan(images, "Go", deadline) for deadline in (0, 2.5, 3.5)]
    assert [format_plan(r.trajectory, 2) for r in results] == [plans[0], plans[0], plans[1]]
    statuses = [(result.accepted, result.timed_out) for result in results]
    assert statuses == [(None, True), (False, True), (None, False)]


def patch_clock(monkeypatch, now):
    """Make every deadline check read `now[0]`."""
    clock = SimpleNamespace(monotonic=lambda: now[0])
    for module in "models.rollout", "models.tree.sampler", "serving.planner":
        monkeypatch.setattr(f"foresight_train.{module}.time", clock)


def test_local_backend_stops_decoding_at_deadline(tiny_model_directory, world_dataset, monkeypatch):
    planner, now = Planner(tiny_model_directory), [0]
    patch_clock(monkeypatch, now)
    compute_log_probs = planner._backend.vlm.compute_next_token_log_probs

    def compute_and_advance_clock(*arguments):
        now[0] += 1
        return compute_log_probs(*arguments)

    planner._backend.vlm.compute_next_token_log_probs = compute_and_advance_clock
    images = read_images(world_dataset.scenes[0])
    planner.plan(images, "Go", deadline=0)
    first_plan_time, now[0] = now[0], 0
    result = planner.plan(images, "Go", deadline=first_plan_time + 0.5)
    assert (now[0], len(result.episode.turns), result.timed_out) == (first_plan_time + 1, 1, True)


def test_invalid_request_does_not_fail_its_batch(tiny_model_directory, world_dataset):
    planner, release = Planner(tiny_model_directory, refinements=0), threading.Event()
    planner._backend.vlm.family.decoder.config.max_position_embeddings = 300
    iter_turns = planner.iter_turns
    planner.iter_turns = lambda states: release.wait() and iter_turns(states)
    batcher, images = RequestBatcher(planner, 8), read_images(world_dataset.scenes[0])
    states = (planner.create_rollout_state(images, goal) for goal in ("Go", "#" * 900, "Go"))
    _, invalid, valid = map(batcher.submit_request, states)
    release.set()
    assert isinstance(invalid.finished_future.exception(30), InputError)
    assert valid.finished_future.exception(30) is None
    assert planner.get_latest_plan(valid.rollout_state).trajectory.shape == (10, 2)


def test_plan_command_outputs_metric_waypoints_and_overlay(
    tiny_model_directory, world_dataset, tmp_path, run_cli, run_cli_expecting_error
):
    frame = world_dataset.scenes[0].history[-1].decode_pixels()
    Image.fromarray(frame).save(image := tmp_path / "a.png")
    command = "plan", image, "--goal", "Go", "--model", tiny_model_directory, "--rig", "scand"
    result = json.loads(run_cli(*command, "--overlay", tmp_path / "plan.png").out)
    assert np.shape(result["waypoints"]) == (10, 2)
    x, y = np.multiply(result["trajectory"][4], (159, 95)).round().astype(int)
    assert Image.open(tmp_path / "plan.png").getpixel((x, y)) == (255, 255, 51)
    assert "must be a new" in run_cli_expecting_error(*command, "--overlay", image)
    trajectory = Planner(tiny_model_directory).plan(frame, "Go").trajectory
    assert trajectory.tolist() == result["trajectory"]
