import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import gymnasium
import httpx
import numpy as np
import pytest
import torch
from other_worlds import NoisyReachPolicy, ReachEnv, compute_reach_chunk
from playwright.sync_api import expect

from foresight_train.control.demonstrations import collect_demonstrations
from foresight_train.control.expo.acting import AgentActor
from foresight_train.control.expo.agent import Agent
from foresight_train.control.expo.config import ExpoConfig, make_expo_config
from foresight_train.control.expo.finetuning import evaluate_agent
from foresight_train.control.expo.folder import load_agent
from foresight_train.control.expo.interventions import ExpertInterventionWrapper
from foresight_train.control.expo.learner import Learner
from foresight_train.control.expo.replay import ReplayBuffer
from foresight_train.control.policy import WaypointPolicy
from foresight_train.control.protocol import compute_policy_fingerprint
from foresight_train.control.recordings import list_recording_files, read_recordings
from foresight_train.control.rollouts import Arena
from foresight_train.control.task_env import TaskEnv, make_task_arena


class FixedLengthEnv(gymnasium.Env):
    """Lasts 7 steps for any actions. Step 2 has reward 0.5, and step 7 has reward 1."""

    action_space = gymnasium.spaces.Box(-9, 9, (1,), np.float32)
    observation_space = gymnasium.spaces.Box(0, 1, (8,), np.float32)

    def __init__(self, terminates=True):
        self.terminates = terminates

    def reset(self, *, seed=None, options=None):
        self.timestep = 0
        return np.eye(8)[0], {}

    def step(self, action):
        self.timestep += 1
        is_done = self.timestep == 7
        reward = {2: 0.5, 7: 1}.get(self.timestep, 0)
        return np.eye(8)[self.timestep], reward, is_done and self.terminates, is_done, {}


class TimestepPolicy:
    """Each action equals its timestep. `calls` records each call's timestep and prefix."""

    noise_shape = (6, 1)

    def __init__(self):
        self.calls = []

    def __call__(self, observations, noise, prefix=None):
        timesteps = observations["observation"].argmax(1)
        prefix_actions = [] if prefix is None else prefix[0][prefix[0].isfinite()].round().tolist()
        self.calls.append((int(timesteps[0]), prefix_actions))
        return (timesteps[:, None] + torch.arange(6.0))[..., None]


def test_chunked_backup_converges_to_analytic_values():
    arena, config = (
        Arena(FixedLengthEnv),
        ExpoConfig(execute=3, discount=0.8, polyak=0.1, candidates=2),
    )
    agent = Agent(TimestepPolicy(), arena.get_env(), config.model_copy(update={"edit_scale": 1e-3}))
    learner = Learner(agent)
    learner.add_episode(arena.collect_recordings(AgentActor(agent), [0])[0])
    for _ in range(200):
        learner.run_update()
    indices = torch.arange(7)
    features = agent.critic.senses(learner.replay_buffer.get_observations(indices))
    windows = agent.normalize_actions(learner.replay_buffer.get_actions(indices, 3))[:, None]
    expected = [
        0.8 ** (6 - step) + (0.5 * 0.8 ** (1 - step) if step < 2 else 0) for step in range(7)
    ]
    assert agent.critic.members(features, windows).mean(0)[:, 0].tolist() == pytest.approx(
        expected, abs=0.04
    )


def test_critic_windows_stop_at_truncation_and_still_bootstrap():
    arena, replay = Arena(partial(FixedLengthEnv, terminates=False)), ReplayBuffer(3, 0.8)
    for episode in arena.collect_recordings(arena.make_actor(TimestepPolicy()), [0, 1]):
        replay.add_episode(episode)
    assert replay.start_indices["critic"].data.tolist() == [0, 1, 2, 3, 4, 8, 9, 10, 11, 12]
    rewards, next_indices, discounts = replay.compute_n_step_transitions(torch.tensor([4, 8]))
    assert rewards.tolist() == pytest.approx([0.64, 0.4])
    assert next_indices.tolist() == [7, 11]
    assert discounts.tolist() == pytest.approx([0.512] * 2)


@pytest.mark.parametrize("real_time", [False, True])
def test_base_is_queried_early_and_only_real_time_uses_latest_observation(real_time):
    config = ExpoConfig(execute=3, delay=2, real_time=real_time, edit_scale=1e-3)
    arena, policy, critic_timesteps = Arena(FixedLengthEnv), TimestepPolicy(), []
    agent = Agent(policy, arena.get_env(), config)
    agent.critic.senses.register_forward_pre_hook(
        lambda _, inputs: critic_timesteps.append(int(inputs[0]["observation"].argmax()))
    )
    policy.calls.clear()
    (episode,) = arena.collect_recordings(AgentActor(agent), [0])
    assert episode.actions[:, 0].tolist() == pytest.approx(range(7), abs=0.02)
    assert policy.calls == [(0, []), (1, [1, 2] * real_time), (4, [4, 5] * real_time)]
    assert critic_timesteps == ([0, 3, 6] if real_time else [0, 1, 4])


@pytest.mark.parametrize("variant", ["expo", "expo-ft", "real-time"])
def test_no_value_gradient_reaches_the_base(cloned_policy_directory, variant):
    """Changing the rewards changes the critic and the edit policy, but not the base policy."""
    arena, fingerprints = make_task_arena("gap"), []
    demos = collect_demonstrations(arena, TaskEnv.compute_expert_chunk, 2).recordings
    for _ in range(2):
        agent = Agent(
            WaypointPolicy.load(cloned_policy_directory),
            arena.get_env(),
            make_expo_config(variant, ["batch_size=8"]),
        )
        learner = Learner(agent)
        for demo in demos:
            learner.add_episode(demo)
            demo.rewards.fill_(-5)
        for _ in range(3):
            learner.run_update()
        fingerprints.append(
            [
                compute_policy_fingerprint(module)
                for module in (agent.base, agent.critic, agent.edit)
            ]
        )
    assert [first == second for first, second in zip(*fingerprints, strict=True)] == [
        True,
        False,
        False,
    ]
    assert fingerprints[0][0] != compute_policy_fingerprint(
        WaypointPolicy.load(cloned_policy_directory)
    )


def test_an_intervention_overwrites_the_recorded_action():
    arena = Arena(ReachEnv, batch_size=1)
    wrapped_arena = arena.wrap_envs(
        partial(ExpertInterventionWrapper, expert=compute_reach_chunk, episode_fraction=1)
    )
    (episode,) = wrapped_arena.collect_recordings(
        AgentActor(Agent(NoisyReachPolicy(), arena.get_env(), ExpoConfig())), [0]
    )
    assert episode.intervened.any()
    assert episode.actions.numpy() == pytest.approx(np.array(arena.get_env().executed_actions))


CUSTOM_ENV_OPTIONS = "--policy", "other_worlds:NoisyReachPolicy", "--env", "other_worlds:Reach-v0"


def test_custom_frozen_policy_improves_and_saved_agent_loads(
    run_cli, run_cli_expecting_error, tmp_path
):
    command = (
        "policy",
        "expo",
        "execute=2",
        "steps_per_update=5",
        *CUSTOM_ENV_OPTIONS,
        "--out",
        tmp_path,
    )
    run_cli(*command, "episodes=300", "--test", 200)
    base, _, agent = (
        r["success"] for r in json.loads((tmp_path / "results.json").read_text())["rows"]
    )
    assert agent["low"] > base["high"] + 0.1
    loaded = load_agent(str(tmp_path), NoisyReachPolicy(), ReachEnv())
    outcomes = evaluate_agent(loaded, Arena(ReachEnv), 200)
    assert np.mean([outcome.success for outcome in outcomes]) == agent["mean"]
    assert "has edit_scale=0.2" in run_cli_expecting_error(*command, "edit_scale=0.3")


@pytest.fixture
def start_command(tmp_path):
    with ExitStack() as stack:

        def start_process(*arguments):
            process = subprocess.Popen(
                [sys.executable, "-m", "foresight_train", "policy", "expo", *map(str, arguments)],
                cwd=tmp_path,
                env=os.environ
                | {"PYTHONPATH": str(Path(__file__).parents[1]), "FORESIGHT_SERVE_KEY": "k"},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start_process


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_actor_survives_learner_restart_without_losing_episodes(start_command, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, replay = f"http://127.0.0.1:{port}", tmp_path / "learner" / "replay"
    env_options = *CUSTOM_ENV_OPTIONS[:-1], "other_worlds:SlowReach-v0"
    learner_options = (
        "episodes=400",
        "execute=2",
        "steps_per_update=20",
        "save_seconds=0",
        *env_options,
    )
    learner_options += "--listen", port, "--out", "learner"
    learner, actor = (
        start_command(*learner_options),
        start_command(*env_options, "--learner", url, "--out", "actor"),
    )
    wait_until(lambda: any((tmp_path / "learner").glob("learner.resume/*/*.pt")))
    assert httpx.get(f"{url}/weights").status_code == 401
    headers = {"Authorization": "Bearer k"}
    assert httpx.put(f"{url}/episodes/{'0' * 32}", content=b"x", headers=headers).status_code == 422
    first = list_recording_files(replay)[0]
    duplicate_response = httpx.put(
        f"{url}/episodes/{first.stem}", content=first.read_bytes(), headers=headers
    )
    assert duplicate_response.status_code == 204
    learner.kill()
    learner.wait()
    stored_count = len(list_recording_files(replay))
    assert stored_count < 400
    wait_until(lambda: len(list_recording_files(tmp_path / "actor")) > min(16, 399 - stored_count))

    learner = start_command(*learner_options)
    assert "Played 400 episodes" in actor.communicate(timeout=180)[0]
    learner_output = learner.communicate(timeout=180)[0]
    assert f"Resuming with {stored_count} episodes" in learner_output
    assert "after 0 updates" not in learner_output
    assert (learner.returncode, actor.returncode) == (0, 0)
    initial_observations = [
        tuple(r.observations["observation"][0].tolist()) for r in read_recordings(replay)
    ]
    assert len(set(initial_observations)) == len(initial_observations) == 400
    assert not list_recording_files(tmp_path / "actor")


def test_human_intervention_on_teleop_page_is_recorded(
    browser, start_command, cloned_policy_directory, tmp_path
):
    options = "--task", "gap", "--interventions", "person", "--test", 2, "--out", "run"
    process = start_command("episodes=1", "--policy", cloned_policy_directory, *options)
    page = browser.new_page()
    page.goto(next(line for line in process.stdout if "http" in line).split()[-1])
    expect(page.get_by_role("status")).to_contain_text("The policy drives", timeout=60_000)
    page.keyboard.down("ArrowDown")
    expect(page.get_by_role("status")).to_contain_text("You are driving", timeout=30_000)
    page.keyboard.up("ArrowDown")
    assert process.wait(120) == 0
    (episode,) = read_recordings(tmp_path / "run" / "replay")
    assert episode.actions[episode.intervened].unique(dim=0).tolist() == [[-1, 0]]
    assert not episode.intervened.all()
