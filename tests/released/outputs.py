"""Compute JSON values from the fixtures in the working directory.

`write_fixtures` records these values, and the tests compare them with the record.
"""

import hashlib
import json
from functools import partial
from pathlib import Path

import numpy as np
import torch
from annotator_process import AnnotatorProcess
from released.commands import EXPO, POLICY_COMMANDS, RESUMABLE_COMMANDS, RUN, run_cli
from released.environment import TargetEnv
from safetensors.torch import load_file

from foresight_train.control.dart.noise import ActionNoise
from foresight_train.control.dart.wrappers import Pushes
from foresight_train.control.expo.acting import AgentActor
from foresight_train.control.expo.folder import load_agent
from foresight_train.control.loaders import load_policy
from foresight_train.control.pdp.steerable import Steerable
from foresight_train.control.policy import WaypointPolicy
from foresight_train.control.recordings import read_recordings
from foresight_train.control.rollouts import Arena, Run
from foresight_train.control.ticket.file import Ticket
from foresight_train.experiments.recipe import load_experiment_recipe
from foresight_train.models.checkpoint import load
from foresight_train.models.options import Sampling
from foresight_train.models.rollout import play
from foresight_train.preferences.store import RankingStore
from foresight_train.reward.model import RewardModel
from foresight_train.scenes.dataset import SceneSet

NOISE = np.linspace(-1, 1, 20).reshape(10, 2)
PLANS = [np.linspace([0.5, 1], [end_x, 0.6], 10) for end_x in (0.2, 0.5, 0.9)]
FRAME = (np.arange(96 * 160 * 3) % 251).astype(np.uint8).reshape(96, 160, 3)


def read_json(path):
    return json.loads(Path(path).read_bytes())


def read_json_lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def _drop_timings(values):
    return {key: value for key, value in values.items() if key not in ("seconds", "latency")}


def read_metrics(path):
    return [_drop_timings(line) for line in read_json_lines(path)]


def read_result_rows(directory):
    return [_drop_timings(row) for row in read_json(f"{directory}/results.json")["rows"]]


def hash_frames(frames):
    return hashlib.sha256(b"".join(frame.read_bytes() for frame in frames)).hexdigest()


def read_dataset(directory):
    fields = "id", "episode", "frame", "split", "category", "goal", "goal_author"
    return [
        {field: getattr(scene, field) for field in fields}
        | {
            "cue": scene.metadata.get("cue", ""),
            "world": scene.metadata.get("world", ""),
            "facts": [list(fact) for fact in scene.metadata.get("facts", ())],
            "frame_ids": [frame.id for frame in scene.history],
            "images_sha256": hashlib.sha256(
                b"".join(f.read_bytes() for f in scene.history)
            ).hexdigest(),
            "trajectory": scene.trajectory.tolist(),
            "path": scene.path.tolist(),
            "camera": json.loads(scene.camera.model_dump_json()),
        }
        for scene in SceneSet(Path(directory)).scenes
    ]


def generate_greedy_turns(directory):
    scenes = SceneSet(Path("run/data")).split("test")
    episodes = play(load(Path(directory)).vlm, scenes, Sampling(temperature=0))
    return [[turn.text for turn in episode.turns] for (episode,) in episodes]


def predict_rewards(directory):
    scene = SceneSet(Path("run/data")).split("test")[0]
    (prediction,) = RewardModel.load(Path(directory)).assess([scene], [PLANS])
    return {
        "scores": prediction.scores.tolist(),
        "gap_deviation": prediction.gap_deviation.tolist(),
    }


def read_store_ids(path):
    store = RankingStore(Path(path))
    return {
        "tasks": [[task.task_id, [c.id for c in task.candidates]] for task in store.tasks()],
        "rankings": [
            [ranking.id, ranking.task_id, [c.id for c in ranking.candidates]]
            for ranking in store.rankings()
        ],
    }


def query_annotator(member_key):
    with AnnotatorProcess(Path("run/data"), "annotations/rankings.db") as server:
        with server.create_client() as admin:
            members = admin.get("/api/admin/members").raise_for_status().json()
        with server.create_client(member_key) as member:
            identity = member.get("/api/me").raise_for_status().json()
            history = member.get("/api/history").raise_for_status().json()
    return {"members": members, "me": identity, "history": history}


def predict_waypoints(directory):
    return WaypointPolicy.load(Path(directory)).waypoints([FRAME], PLANS[:1], noise=NOISE).tolist()


def predict_actions(directory, with_image=False):
    observation, _ = TargetEnv(with_image).reset(seed=0)
    batch = {key: torch.from_numpy(value)[None] for key, value in observation.items()}
    with torch.no_grad():
        return load_policy(directory)(batch, torch.tensor(NOISE[None, :6]).float()).tolist()


def read_episodes(directory):
    fields = "actions", "rewards", "intervened", "labels", "pushes"
    return [
        {
            field: getattr(episode, field).tolist()
            for field in fields
            if getattr(episode, field) is not None
        }
        | {key: value.double().sum().item() for key, value in episode.observations.items()}
        | {"terminated": episode.terminated, "success": episode.success}
        for episode in read_recordings(Path(directory))
    ]


def draw_ticket_noise(path, policy_directory):
    ticket = Ticket.load(Path(path), load_policy(policy_directory))
    return ticket.draw(np.random.default_rng(0)).tolist()


def record_perturbed_episode():
    env = Pushes(TargetEnv(), ActionNoise.load(Path("dart/noise.json"), size=2))
    rollout = Run(env, seed=0)
    while not rollout.is_over:
        rollout.step(np.zeros(2, np.float32))
    return rollout.recording()


def load_action_noise():
    return json.loads(ActionNoise.load(Path("dart/noise.json"), size=2).model_dump_json())


def run_expo_agent():
    agent = load_agent(Path("expo"), load_policy("flow-policy"), TargetEnv())
    rollouts = Arena(TargetEnv).play(AgentActor(agent), [0, 1])
    return [rollout.recording().actions.tolist() for rollout in rollouts]


def steer_policy():
    steer = "policy steer adaptation.steps=3 --policy steering/policy"
    run_cli(f"{steer} --mode 0 --towards 1 --share 0.25 --out interpolated")
    run_cli(f"{steer} --recordings dart/episodes/000000.episode --out adapted")
    return {
        "latent": Steerable.load(Path("steering/policy")).between(0, 1, 0.25).tolist(),
        "interpolated": predict_actions("interpolated"),
        "adapted": predict_actions("adapted"),
    }


READERS = {
    "simulated-dataset": partial(read_dataset, "run/data"),
    "imported-dataset": partial(read_dataset, "imported"),
    "sft-checkpoint": partial(generate_greedy_turns, "run/checkpoints/sft"),
    "grpo-checkpoint": partial(generate_greedy_turns, "run/checkpoints/grpo"),
    "lora-checkpoint": partial(generate_greedy_turns, "lora"),
    "reward-model": partial(predict_rewards, "run/checkpoints/reward"),
    "scripted-store": partial(read_store_ids, "run/rankings.db"),
    "annotator-store": partial(read_store_ids, "annotations/rankings.db"),
    "regression-policy": partial(predict_waypoints, "waypoint-policies/regression"),
    "flow-waypoint-policy": partial(predict_waypoints, "waypoint-policies/flow"),
    "cloned-policy": partial(predict_waypoints, "cloned-policy"),
    "flow-policy": partial(predict_actions, "flow-policy"),
    "image-policy": partial(predict_actions, "image-policy", with_image=True),
    "dart-episodes": partial(read_episodes, "dart/episodes"),
    "perturbed-episode": partial(read_episodes, "episodes"),
    "action-noise": load_action_noise,
    "ticket": partial(draw_ticket_noise, "ticket/ticket.json", "flow-policy"),
    "waypoint-ticket": partial(draw_ticket_noise, "waypoint-ticket/ticket.json", "cloned-policy"),
    "expo-agent": run_expo_agent,
    "expo-policy": partial(predict_actions, "expo/policy"),
    "steering": steer_policy,
}


def resume_training(stage):
    output_directory = f"interrupted/{stage}"
    run_cli(f"{RESUMABLE_COMMANDS[stage]} --out {output_directory}")
    weights = load_file(f"{output_directory}/adapter_model.safetensors")
    return {
        "metrics": read_metrics(f"{output_directory}.metrics.jsonl"),
        "adapter_norms": {name: tensor.norm().item() for name, tensor in weights.items()},
    }


def resume_expo():
    run_cli(f"{EXPO} episodes=6 --out expo")
    return {"metrics": read_metrics("expo/metrics.jsonl"), "actions": run_expo_agent()}


def read_cached_command_output(name, path):
    readers = {"critique": read_json_lines, "goals": read_dataset, "eval": read_result_rows}
    return readers[name.partition("-")[0]](path)


def run_pipeline():
    """Run every stage in an empty working directory."""
    run_cli(RUN)
    return {
        "metrics": read_metrics("run/metrics.jsonl"),
        "reward-report": read_result_rows("run/reward-report"),
        "eval": read_result_rows("run"),
    }


def train_policy(name, output_directory):
    run_cli(f"{POLICY_COMMANDS[name]} --out {output_directory}")
    return read_metrics(f"{output_directory}/metrics.jsonl")


def resolve_recipe(name):
    """Return the settings as they are serialized for the stage cache's hashes."""
    return json.loads(load_experiment_recipe(name).model_dump_json())
