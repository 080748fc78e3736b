"""DART's noise model and wrappers, its command, and teleoperation."""

import json
import subprocess
import sys
from functools import partial

import httpx
import numpy as np
import pytest
from other_worlds import (
    NoisyReachPolicy,
    ReachEnv,
    compute_chunk_toward_origin,
    compute_reach_chunk,
)
from playwright.sync_api import expect

from foresight_train.control.dart.noise import ActionNoise, compute_action_errors
from foresight_train.control.dart.wrappers import ActionNoiseWrapper, PerturbationConfig, Pushes
from foresight_train.control.demonstrations import collect_demonstrations
from foresight_train.control.policy import WaypointPolicy, WaypointPolicyConfig
from foresight_train.control.recordings import read_recordings
from foresight_train.control.rollouts import Arena
from foresight_train.utils.errors import InputError

STEP_COVARIANCE = np.array([[0.09, 0.03], [0.03, 0.04]])
STEP_CORRELATION = 0.7 ** abs(np.subtract.outer(range(4), range(4)))
CHUNK_COVARIANCE = np.kron(STEP_CORRELATION, STEP_COVARIANCE)


def test_fitted_noise_and_its_samples_match_a_known_covariance():
    held_out = collect_demonstrations(Arena(ReachEnv), compute_reach_chunk, 800).recordings
    policy = NoisyReachPolicy(np.linalg.cholesky(CHUNK_COVARIANCE))
    noise = ActionNoise.from_errors(compute_action_errors(policy, held_out))
    per_step = noise.to_per_step_noise()
    assert np.array(noise.covariance) == pytest.approx(CHUNK_COVARIANCE, abs=0.005)
    assert np.array(per_step.covariance) == pytest.approx(STEP_COVARIANCE, abs=0.003)
    assert ActionNoise.from_isotropic_std(noise.sigma, 2).sigma == pytest.approx(per_step.sigma)
    rng, tripled = np.random.default_rng(0), noise.scale_covariance(3)
    samples = np.array([tripled.sample_noise(rng).ravel() for _ in range(20_000)])
    assert np.cov(samples.T) == pytest.approx(3 * CHUNK_COVARIANCE, abs=0.02)


def test_covariance_is_uncentered_and_weights_episodes_equally():
    noise = ActionNoise.from_errors([np.full((1, 1, 1), 3.0), np.full((99, 1, 1), 1.0)])
    assert noise.covariance == [[pytest.approx(5)]]


def test_noise_changes_executed_actions_but_not_labels():
    arena = Arena(ReachEnv, batch_size=1)
    wrapper = partial(ActionNoiseWrapper, noise=ActionNoise.from_isotropic_std(0.3, 2))
    (recording,) = collect_demonstrations(
        arena.wrap_envs(wrapper), compute_reach_chunk, 1
    ).recordings
    clean = compute_chunk_toward_origin(recording.observations["observation"][:-1].numpy())
    assert recording.get_target_chunks(4).numpy() == pytest.approx(clean)
    assert recording.actions.numpy() == pytest.approx(clean[:, 0])
    executed = np.array(arena.get_env().executed_actions)
    assert executed == pytest.approx(clean[:, 0] + recording.pushes.numpy(), abs=1e-6)
    assert abs(executed - clean[:, 0]).mean() > 0.1


def test_pushes_respect_duration_interval_and_bound_and_stop_when_disabled():
    config = PerturbationConfig(steps=3, bound=0.1)
    env = Pushes(ReachEnv(), ActionNoise.from_isotropic_std(5, 2), config)
    env.reset(seed=0)
    command = np.array([0.5, 0], np.float32)
    infos = [env.step(command)[4] for _ in range(300)]
    assert all((info["label"] == command).all() for info in infos)
    assert max(abs(info["push"]).max() for info in infos) == pytest.approx(0.4)
    pattern = "".join("x" if info["push"].any() else " " for info in infos)
    assert set(pattern.split()[:-1]) == {"xxx"}
    assert "x" + " " * 5 in pattern
    assert "x    x" not in pattern

    while env.step(command)[4]["push"].any():
        pass
    while not env.step(command)[4]["push"].any():
        pass
    env.enabled = False
    for _ in range(50):
        env.step(command)
    assert (np.array(env.unwrapped.executed_actions[-50:]) == command).all()


def test_dart_improves_a_custom_policy_and_rejects_mismatched_noise(
    run_cli, run_cli_expecting_error, tmp_path
):
    command = "policy", "dart", "--env", "MountainCarContinuous-v0", "successes_only=false"
    command += "demos=2", "held_out=2", "noisy_demos=3", "steps=300", "episodes=4"
    assert "--expert" in run_cli_expecting_error(*command, "--out", tmp_path / "none")
    command += "--expert", "other_worlds:compute_mountain_car_chunk"
    run_cli(
        *command,
        "scale=0.1",
        "--policy",
        "other_worlds:MountainCarPolicy",
        "--out",
        tmp_path / "run",
    )
    baseline, trained = json.loads((tmp_path / "run" / "results.json").read_text())["rows"]
    assert trained["reward"]["mean"] > max(baseline["reward"]["mean"], 80)
    assert len(read_recordings(tmp_path / "run" / "episodes")) == 5

    noise_path = tmp_path / "run" / "noise.json"
    options = "--task", "gap", "--noise", noise_path, "--out", tmp_path / "rejected"
    message = "action dimension 1, expected 2"
    assert message in run_cli_expecting_error("policy", "dart", "demos=1", *options)
    assert message in run_cli_expecting_error("policy", "teleop", *options)
    with pytest.raises(InputError, match="chunks of 4 steps"):
        ActionNoise.load(str(noise_path), 1, 10)
    noise_path.write_text('{"version": 1, "shape": [1, 2], "covariance": [[1, 2], [2, 1]]}')
    assert "positive semi-definite" in run_cli_expecting_error("policy", "teleop", *options)


def test_dart_preserves_the_plan_input_of_the_baseline_policy(run_cli, tmp_path):
    WaypointPolicy(WaypointPolicyConfig()).save(tmp_path / "first")
    overrides = "demos=1", "held_out=1", "noisy_demos=1", "steps=2", "episodes=1", "scale=0.01"
    options = "--task", "detour", "--policy", tmp_path / "first", "--out", tmp_path / "run"
    run_cli("policy", "dart", *overrides, *options)
    assert WaypointPolicy.load(tmp_path / "run" / "policy").config.reads == "plan"


def test_teleop_page_records_episodes_that_train_a_policy(browser, run_cli, tmp_path):
    ActionNoise.from_isotropic_std(0.3, 2).save(tmp_path / "noise.json")
    options = "--task", "course", "--episodes", "2", "--noise", "noise.json", "--out", "drives"
    command = sys.executable, "-m", "foresight_train", "policy", "teleop", "rest=[2,2]", *options
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            assert httpx.post(httpx.URL(url).join("/tick"), json={}).status_code == 404
            assert httpx.post(f"{url}tick", json={"speed": 9}).status_code == 422
            page = browser.new_page()
            page.goto(url)
            status = page.get_by_role("status")
            expect(status).to_contain_text("Episode 1 of 2", timeout=30_000)
            page.keyboard.down("ArrowUp")
            expect(page.locator("img.pushed")).to_be_visible(timeout=30_000)
            expect(status).to_contain_text("Let go of the keys", timeout=60_000)
            page.keyboard.up("ArrowUp")
            page.keyboard.press("p")
            expect(status).not_to_contain_text("Let go", timeout=30_000)
            page.keyboard.down("a")
            page.keyboard.down("w")
            expect(status).to_contain_text("All done", timeout=60_000)
            assert server.wait(30) == 0
        finally:
            server.kill()

    perturbed, unperturbed = read_recordings(tmp_path / "drives")
    assert perturbed.actions.unique(dim=0).tolist() == [[1, 0]]
    assert perturbed.pushes.any()
    assert unperturbed.actions[-1].tolist() == pytest.approx([1, 0.6])
    assert not unperturbed.pushes.any()
    train = "policy", "clone", "steps=5", "successes_only=false", "--out", tmp_path / "policy"
    assert "2 of 2" in run_cli(*train, "--recordings", tmp_path / "drives").err
