"""Task environments, batched rollouts, recordings and the policy experiments."""

import json
import sys
from functools import partial
from itertools import product

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from other_worlds import NoisyReachPolicy, ReachEnv
from safetensors.torch import load, save

from foresight_train.control.demonstrations import collect_demonstrations
from foresight_train.control.imitation import make_action_prefix
from foresight_train.control.loaders import make_arena
from foresight_train.control.policy import WaypointPolicy, WaypointPolicyConfig
from foresight_train.control.recordings import Recording, read_recordings
from foresight_train.control.rollouts import Arena, get_episode_seeds
from foresight_train.control.task_env import TaskEnv, make_task_arena
from foresight_train.control.velocity_commands import (
    convert_commands_to_waypoints,
    convert_path_to_commands,
)
from foresight_train.utils.errors import InputError


def test_task_env_passes_the_gymnasium_checker():
    check_env(TaskEnv("crossing"), skip_render_check=True)


@pytest.mark.parametrize("task", ["gap", "narrow-gap", "slippery-gap", "detour", "slalom", "crowd"])
def test_expert_solves_each_task(task):
    demos = collect_demonstrations(make_task_arena(task), TaskEnv.compute_expert_chunk, 10)
    assert len(demos.attempt_successes) <= 12


def test_path_survives_a_round_trip_through_commands():
    angles = np.linspace(0.1, 1.5, 15)
    arc = 2 * np.column_stack([np.sin(angles), 1 - np.cos(angles)])
    waypoints = convert_commands_to_waypoints(convert_path_to_commands(arc))
    assert np.linalg.norm(waypoints - (0, 2), axis=1) == pytest.approx(2, abs=0.03)
    assert np.linalg.norm(waypoints[-1]) > 1.8


def test_outcomes_do_not_depend_on_batch_size():
    arenas = (Arena(ReachEnv, 2, batch_size) for batch_size in (1, 7))
    serial, batched = (
        a.collect_outcomes(a.make_actor(NoisyReachPolicy()), range(30)) for a in arenas
    )
    assert serial == batched
    assert 0 < sum(outcome.success for outcome in serial) < 30


def test_seed_streams_are_disjoint():
    streams = product((0, 1), ("search", "confirm", "test"))
    seeds = [seed for stream in streams for seed in get_episode_seeds(*stream, 5000)]
    assert len(set(seeds)) == len(seeds)


def test_recording_copies_observations_round_trips_and_rejects_corrupt_files(tmp_path):
    arena = Arena(ReachEnv)
    (recording,) = arena.collect_recordings(arena.make_actor(NoisyReachPolicy()), [0])
    recording.save(str(tmp_path), "first")
    (loaded,) = read_recordings(str(tmp_path))
    displacements = loaded.observations["observation"].diff(dim=0)
    assert torch.allclose(displacements, 0.1 * loaded.actions, atol=1e-6)
    assert loaded.to_bytes() == recording.to_bytes()

    fields = load(recording.to_bytes())
    for corruption, message in [
        ({"version": torch.tensor(2)}, "Upgrade"),
        ({"rewards": torch.zeros(99)}, "differ in length"),
        ({"actions": fields["actions"] * torch.nan}, "not finite"),
    ]:
        with pytest.raises(InputError, match=message):
            Recording.from_bytes(save(fields | corruption), "source")
    with pytest.raises(InputError, match="not a recorded episode"):
        Recording.from_bytes(recording.to_bytes()[:-9], "source")


def test_invalid_action_space_dimension_or_value_raises_input_error():
    for env_id, message in ("CartPole-v1", "flat Box"), ("MountainCarContinuous-v0", "takes 1"):
        arena = Arena(partial(gymnasium.make, env_id))
        with pytest.raises(InputError, match=message):
            arena.collect_outcomes(arena.make_actor(NoisyReachPolicy()), [0])
    arena = Arena(ReachEnv)
    with pytest.raises(InputError, match="not finite"):
        arena.collect_outcomes(arena.make_actor(NoisyReachPolicy(np.full((8, 8), np.nan))), [0])


def test_env_module_is_imported_from_the_working_directory(tmp_path, monkeypatch):
    source = "import gymnasium\ngymnasium.register('Local-v0', 'other_worlds:ReachEnv')\n"
    (tmp_path / "local_envs.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    arena = make_arena(None, "local_envs:Local-v0", None, 4, 1)
    assert isinstance(arena.get_env().unwrapped, ReachEnv)
    with pytest.raises(InputError, match=r"Cannot make the environment .* No module named"):
        make_arena(None, "missing_envs:Local-v0", None, 4, 1)


@torch.no_grad()
def test_batched_noise_samples_equal_separate_calls_and_preserve_the_prefix():
    torch.manual_seed(0)
    policy = WaypointPolicy(WaypointPolicyConfig(reads="end", longest_prefix=4, latent=2)).to("cpu")
    inputs = {"image": torch.randint(256, (3, 48, 80, 3)).byte(), "plan": torch.rand(3, 10, 2)}
    noise = torch.randn(3, 5, 10, 2)
    prefix = make_action_prefix(torch.rand(3, 10, 2), torch.tensor([0, 2, 4]))
    chunks = policy(inputs, noise, prefix=prefix)
    for index in range(5):
        expected = policy(inputs, noise[:, index], prefix=prefix)
        assert torch.allclose(chunks[:, index], expected, atol=1e-5)
    assert torch.equal(chunks[2, 0, :4], prefix[2, :4])
    assert not torch.allclose(chunks[2, :, 4:], policy(inputs, noise)[2, :, 4:], atol=1e-3)


@pytest.mark.parametrize(
    ("experiment", "config", "row_names"),
    [
        (
            "ticket",
            "{tasks: [gap, crowd], base: {demos: 3, steps: 60}, episodes: 4, transfer_episodes: 2, "
            "search: {episodes: 128, episodes_each: 16, confirm: 10}}",
            "gaussian zero random-search halving",
        ),
        (
            "dart",
            "{tasks: [gap], demos: 2, held_out: 2, noisy_demos: 2, steps: 5, episodes: 4, "
            "sweep: []}",
            "clean noisy-labels clean-labels isotropic isotropic-equal dart-step dart-chunk",
        ),
        (
            "pdp",
            "{demos: 2, steps: 5, encoder_steps: 5, episodes: 2, adaptation: {steps: 2}}",
            "unadapted noise-optimised pdp",
        ),
        (
            "expo",
            "{base: {demos: 2, steps: 5}, moving_demos: 2, episodes: 2, curve_episodes: 2, "
            "learner: {episodes: 4, round: 2, batch_size: 4, steps_per_update: 30}}",
            "base expo expo-ft expo-ft-interventions delayed-base delayed-expo-ft real-time",
        ),
    ],
)
def test_experiment_runs_once_and_is_then_cached(run_cli, tmp_path, experiment, config, row_names):
    command = "run", experiment, f"{experiment}={config}", "--out", tmp_path
    assert "model" not in run_cli(*command, "--dry-run").out
    run_cli(*command)
    table = (tmp_path / "results.json").read_text()
    assert [(row["name"], "success" in row) for row in json.loads(table)["rows"]] == [
        (name, True) for name in row_names.split()
    ]
    assert "started" not in run_cli(*command).err
    assert (tmp_path / "results.json").read_text() == table
