"""Resuming, distributed training and metric logs, through the `train` commands."""

import json
import logging
import os
import random
import signal
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from foresight_train.cli import main
from foresight_train.training.checkpointing import CheckpointManager, get_resume_directory
from foresight_train.training.metrics import MetricsLogger

STAGES = "sft", "reward", "grpo"
# Two ranks shard a batch of 3 unevenly, and a `warmup` batch of 1 leaves one rank idle.
OVERRIDES = [
    "precision=fp32",
    "tuning={lora_rank: 0, train_vision: true}",
    "warmup={steps: 2, batch_size: 1}",
    "sft={steps: 12, batch_size: 3, critiques_per_visit: 1.5, micro_batch_tokens: 1}",
    "reward={steps: 4, batch_size: 3}",
    "grpo={steps: 4, batch_size: 3, plans: 2, redraws: 1, refinements: 2, credit: roles}",
    "grpo={validate_every: 2, validation_scenes: 3, learning_rate: 1.0e-4}",
    "proposals={train_scenes: 6, validation_scenes: 2}",
]


@pytest.fixture(scope="module")
def job(tiny_model_directory, world_dataset, tmp_path_factory):
    """A directory with each stage's uninterrupted single-process run, and a command builder."""
    directory = tmp_path_factory.mktemp("job")
    (recipe := directory / "recipe.yaml").write_text("save_seconds: 0")
    common = [*OVERRIDES, "--recipe", recipe, "--data", world_dataset.directory]
    critiques, rankings = directory / "critiques.jsonl", ["--rankings", directory / "rankings.db"]
    inputs = {
        "sft": ["--critiques", critiques],
        "reward": rankings,
        "grpo": ["--reward", directory / "reward"],
    }

    def build_command(stage, output_directory):
        options = "--model", tiny_model_directory, *inputs[stage], "--out", output_directory
        return list(map(str, ["train", stage, *common, *options]))

    main(["data", "critique", str(world_dataset.directory), "--out", str(critiques)])
    propose = "prefs", "propose", *common, "--model", tiny_model_directory, *rankings, "--scripted"
    main(list(map(str, propose)))
    for stage in STAGES:
        main(build_command(stage, directory / stage))
    return directory, build_command


def read_logged_metrics(output_directory):
    lines = map(json.loads, Path(f"{output_directory}.metrics.jsonl").read_text().splitlines())
    return [{name: line[name] for name in line if name != "seconds"} for line in lines]


def assert_same_run(output_directory, expected_directory):
    assert read_logged_metrics(output_directory) == read_logged_metrics(expected_directory)
    for file in expected_directory.glob("*.safetensors"):
        weights, expected_weights = load_file(output_directory / file.name), load_file(file)
        assert [
            name
            for name in expected_weights
            if not torch.equal(weights[name], expected_weights[name])
        ] == []
    assert not get_resume_directory(output_directory).exists()


def run_on_two_ranks(*commands, stop_step):
    """Run all `commands` in one torchrun launch, because start-up dominates their run time."""
    torchrun = "torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --local-addr 127.0.0.1"
    launch = [sys.executable, "-m", *torchrun.split(), "--rdzv-endpoint", "127.0.0.1:0"]
    script = Path(__file__).with_name("on_each_rank.py"), json.dumps(commands), str(stop_step)
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*launch, *script], check=True, timeout=400, env=variables)


def assert_same_steps(output_directory, expected_directory):
    for actual, expected in zip(
        read_logged_metrics(output_directory), read_logged_metrics(expected_directory), strict=True
    ):
        assert actual.pop("stage") == expected.pop("stage")
        assert actual == pytest.approx(expected, rel=2e-3, abs=1e-4)
    for file in expected_directory.glob("*model.safetensors"):
        weights, expected_weights = load_file(output_directory / file.name), load_file(file)
        assert weights.keys() == expected_weights.keys()
        difference = sum(
            (weights[name] - expected_weights[name]).norm() for name in expected_weights
        )
        assert difference < 1e-3 * sum(weight.norm() for weight in expected_weights.values())


@pytest.mark.parametrize("zero", [0, 2, 3])
def test_two_ranks_with_resume_match_a_single_process(job, zero, tmp_path):
    if zero and not find_spec("deepspeed"):
        pytest.skip("needs the deepspeed extra")
    directory, build_command = job
    sharded = [f"{stage}.zero={zero}" for stage in STAGES]
    # With LoRA the vision encoder is frozen and cached, so its call count differs across ranks.
    lora = ["tuning={lora_rank: 2, activation_checkpointing: true}", "warmup=null"]
    main([*build_command("sft", tmp_path / "lora-alone"), *lora])
    commands = [[*build_command(stage, tmp_path / stage), *sharded] for stage in STAGES]
    run_on_two_ranks(
        *commands, [*build_command("sft", tmp_path / "lora"), *sharded, *lora], stop_step=3
    )
    for stage in STAGES:
        assert_same_steps(tmp_path / stage, directory / stage)
    assert_same_steps(tmp_path / "lora", tmp_path / "lora-alone")


@pytest.mark.parametrize("stage", STAGES)
def test_sigterm_saves_a_checkpoint_and_resume_is_exact(job, stage, tmp_path, monkeypatch, run_cli):
    directory, build_command = job
    arguments = [*build_command(stage, tmp_path / stage), "save_seconds=1000"]
    log_metrics = MetricsLogger.log_metrics

    def log_and_raise_sigterm(logger, step, metrics):
        log_metrics(logger, step, metrics)
        if step == 3:
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(MetricsLogger, "log_metrics", log_and_raise_sigterm)
        with pytest.raises(SystemExit, match="143"):
            main(arguments)
    assert f"Resuming {stage} after step 3" in run_cli(*arguments).err
    assert_same_run(tmp_path / stage, directory / stage)


def test_resume_after_sigkill_is_exact(job, tmp_path, run_cli):
    directory, build_command = job
    output_directory, rng = tmp_path / "sft", random.Random(0)

    def list_temporary_checkpoints():
        return {path.name for path in get_resume_directory(output_directory).glob("*/.step-*")}

    for save_count, delay in (4, 0), (2, rng.uniform(0.01, 0.05)):
        filenames = list_temporary_checkpoints()
        target_count = len(filenames) + save_count
        with subprocess.Popen(
            [sys.executable, "-m", "foresight_train", *build_command("sft", output_directory)]
        ) as process:
            while len(filenames) < target_count and process.poll() is None:
                filenames |= list_temporary_checkpoints()
                time.sleep(0.001)
            time.sleep(delay)
            process.kill()
        assert process.returncode == -signal.SIGKILL
    assert "Resuming sft" in run_cli(*build_command("sft", output_directory)).err
    assert_same_run(output_directory, directory / "sft")


def test_checkpoints_are_pruned_and_damaged_or_mismatched_ones_are_skipped(
    tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(logging.getLogger("foresight_train"), "propagate", True)
    caplog.set_level(logging.INFO, "foresight_train")
    manager = CheckpointManager(tmp_path / "out", "inputs", 0)
    for step in 9, 10, 11:
        manager.save_checkpoint(step, {"step": step})
    _, newest = sorted(get_resume_directory(tmp_path / "out").glob("*/step-*"))
    assert manager.load_latest_checkpoint() == {"step": 11}
    assert CheckpointManager(tmp_path / "out", "others", 0).load_latest_checkpoint() is None
    newest.write_bytes(newest.read_bytes()[:100])
    assert manager.load_latest_checkpoint() == {"step": 10}
    assert "damaged" in caplog.text


def test_wandb_receives_metrics(tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb", reason="needs the wandb extra")
    monkeypatch.setenv("WANDB_MODE", "offline")
    logger = MetricsLogger(tmp_path / "metrics.jsonl", "sft", "project")
    with logger.open_at_step(0):
        logger.log_metrics(1, {"loss": 0.5})
        logger.log_metrics(2, {"loss": 0.25})
        assert (wandb.run.project, wandb.run.summary["loss"]) == ("project", 0.25)


def test_tensorboard_has_metrics_and_episode_images(job):
    directory, _ = job
    events = EventAccumulator(str(directory / "grpo.metrics.tensorboard" / "grpo")).Reload()
    expected = [line["kl"] for line in read_logged_metrics(directory / "grpo")[1:]]
    assert [event.value for event in events.Scalars("kl")] == pytest.approx(expected)
    assert events.Images("episodes")[0].height == 64
