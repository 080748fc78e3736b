"""Real verl, on a CPU. The runner starts Ray in a network namespace with only loopback."""

import json
import signal
import subprocess
import sys
import time
from importlib.util import find_spec

import pytest
from safetensors.torch import load_file

from foresight_train.pipeline import stages
from foresight_train.pipeline.recipe import load_recipe
from foresight_train.scenes.dataset import SceneSet

pytestmark = pytest.mark.skipif(not find_spec("verl"), reason="needs the verl extra")

# SFT is long enough to learn the completion format, so that episodes go past their first turn.
SHORT_DEMO = [
    "world={train: 12, validation: 3, test: 3}",
    "warmup=null",
    "sft={steps: 150, batch_size: 3}",
    "proposals={train_scenes: 4, validation_scenes: 0}",
    "reward={steps: 2, batch_size: 2}",
    "grpo={steps: 3, batch_size: 3, plans: 3, refinements: 2, validate_every: 0}",
    "grpo={norm_rate_factor: 10, sampling: {temperature: 0.8, max_tokens: 40}}",
]


def read_grpo_metrics(path):
    lines = map(json.loads, path.read_text().splitlines())
    return [line for line in lines if line["stage"] == "grpo"]


def train_locally(run, output_directory):
    """Return the local runner's metrics, from the run's SFT checkpoint and reward model."""
    recipe = load_recipe("demo", [*SHORT_DEMO, "grpo.sampling.constrained=false"])
    models = run / "checkpoints" / "sft", run / "checkpoints" / "reward"
    stages.run_grpo_stage(
        recipe,
        SceneSet(run / "data"),
        *models,
        output_directory,
        output_directory.with_suffix(".jsonl"),
    )
    return read_grpo_metrics(output_directory.with_suffix(".jsonl"))


def assert_metrics_close(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected.keys() - {"stage", "seconds"}:
        assert actual[name] == pytest.approx(expected[name], rel=2e-3, abs=1e-4), name


@pytest.fixture(scope="module")
def run(tmp_path_factory, user_namespaces):
    """The demo on verl, stopped by SIGTERM during GRPO and started again."""
    output_directory = tmp_path_factory.mktemp("verl") / "run"
    command = [sys.executable, "-m", "foresight_train", "run", "demo", "runner=verl"]
    command += [*SHORT_DEMO, "--out", output_directory]
    with subprocess.Popen(command) as first:
        while (
            first.poll() is None
            and not (output_directory / "metrics.tensorboard" / "grpo").exists()
        ):
            time.sleep(0.05)
        time.sleep(0.2)
        first.terminate()
    assert first.returncode == 128 + signal.SIGTERM
    second = subprocess.run(command, stderr=subprocess.PIPE, text=True, timeout=600)
    assert second.returncode == 0, (
        second.stderr + (output_directory / "metrics.verl.log").read_text()[-3000:]
    )
    assert "Resuming grpo after step 1" in second.stderr
    return output_directory


def test_demo_on_verl_writes_a_table(run):
    rows = json.loads((run / "results.json").read_text())["rows"]
    assert rows[-1]["name"] == "grpo"
    # A critique is asked with a new image, and a reject is followed by a third turn.
    assert any(0 < line["accept_rate"] < 1 for line in read_grpo_metrics(run / "metrics.jsonl"))
    assert [path.name for path in (run / "checkpoints").glob("*.resume")] == []


def test_both_runners_take_the_same_steps(run, tmp_path):
    """They draw the same episodes, so equal gradients need equal ids, masks and advantages."""
    local = train_locally(run, tmp_path / "local")
    for actual, expected in zip(read_grpo_metrics(run / "metrics.jsonl"), local, strict=True):
        assert_metrics_close(actual, expected)
    start, on_verl, on_local = (
        load_file(directory / "model.safetensors")
        for directory in (run / "checkpoints/sft", run / "checkpoints/grpo", tmp_path / "local")
    )
    moved = sum((on_local[name] - start[name]).norm() for name in start)
    assert sum((on_local[name] - on_verl[name]).norm() for name in start) < 0.02 * moved


def test_lora_on_two_ranks_with_outcome_credit(run, tmp_path, run_cli):
    start, output_directory = run / "checkpoints/sft", tmp_path / "lora"
    overrides = "grpo={steps: 1, credit: outcome, learning_rate: 0.01}", "tuning.lora_rank=2"
    verl = "runner=verl", "verl.ranks_per_node=2", "--recipe", "demo", "--data", run / "data"
    models = f"model={start}", "--model", start, "--reward", run / "checkpoints/reward"
    run_cli("train", "grpo", *SHORT_DEMO, *overrides, *verl, *models, "--out", output_directory)
    (step,) = read_grpo_metrics(tmp_path / "lora.metrics.jsonl")
    # verl rounds merged weights to bf16, so its episodes need not be the local runner's.
    assert step["sampler_gap"] < 0.01
    before, after = (
        load_file(directory / "model.safetensors") for directory in (start, output_directory)
    )
    changed = {name for name in before if not before[name].bfloat16().equal(after[name].bfloat16())}
    assert changed == {name for name in before if "language_model" in name and "_proj" in name}
    table = run_cli(
        "eval", "--data", run / "data", "--model", output_directory, "--out", tmp_path / "table"
    )
    assert "lora-k0" in table.out


def test_custom_reward_changes_the_update_equally_on_both_runners(run, tmp_path, run_cli):
    (path := tmp_path / "verl_user_rewards.py").write_text(
        "def end_x(scenes, episodes):\n"
        "    return [0 if e.plans[-1] is None else e.plans[-1][-1, 0] for e in episodes]\n"
    )
    inputs = "--data", run / "data", "--model", run / "checkpoints/sft", "--recipe", "demo"
    overrides = *SHORT_DEMO, "grpo.steps=1", "grpo.sampling.constrained=false"
    command = "train", "grpo", *overrides, *inputs, "--reward", run / "checkpoints/reward"
    custom = f"grpo.reward.custom={{'{path}:end_x': 5}}"
    for runner in "local", "verl":
        run_cli(*command, custom, f"runner={runner}", "--out", tmp_path / runner)
    (local,), (verl,) = (
        read_grpo_metrics(tmp_path / f"{n}.metrics.jsonl") for n in ("local", "verl")
    )
    assert_metrics_close(verl, local)
    # The run's first step sampled the same episodes without the custom reward.
    baseline = read_grpo_metrics(run / "metrics.jsonl")[0]
    assert verl["hausdorff"] == baseline["hausdorff"]
    assert verl["gradient_norm"] != pytest.approx(baseline["gradient_norm"], rel=0.02)
    assert 0 < verl["end_x_reward"] < 1
