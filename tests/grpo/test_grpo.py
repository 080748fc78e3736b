import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from foresight_train.grpo import job
from foresight_train.grpo.advantages import (
    compute_outcome_advantages,
    compute_role_advantages,
    compute_waypoint_advantages,
    standardize_rewards,
)
from foresight_train.grpo.config import GrpoConfig, RewardWeights
from foresight_train.grpo.loss import compute_policy_loss
from foresight_train.grpo.rewards import compute_episode_rewards
from foresight_train.grpo.trainer import LocalGrpoRunner, compute_advantages, score_trees
from foresight_train.models.rollout import RolloutNode
from foresight_train.reward.expert import compute_expert_reward
from foresight_train.reward.model import RewardModel
from foresight_train.training.config import iter_seeded_batches
from foresight_train.training.loop import run_training_loop
from foresight_train.training.metrics import MetricsLogger, read_metrics

ACCEPT, REJECT = '{"verdict":1,"reason":"good"}', '{"verdict":0,"reason":"no"}'
EXPERT_ONLY = RewardWeights(learned=0)


@pytest.fixture
def scene(world_dataset):
    return world_dataset.scenes[0]


@pytest.fixture
def root(tiny_model, scene):
    return RolloutNode.from_scene(tiny_model.vlm, scene)


@pytest.fixture
def train_command(tiny_model_directory, world_dataset):
    """A short `train grpo` without a reward model, less its --out."""
    sizes = "grpo={steps: 3, batch_size: 1, validate_every: 0, reward: {learned: 0}}"
    inputs = "--data", world_dataset.directory, "--model", tiny_model_directory
    return "train", "grpo", sizes, "--recipe", "demo", *inputs


def test_expert_reward_falls_from_1_to_minus_1():
    expert = np.zeros((10, 2))
    plans = expert, expert + 0.25, expert + 1, None
    assert [compute_expert_reward(plan, expert) for plan in plans] == pytest.approx([1, 0, -1, -1])


def test_rewards_that_differ_by_rounding_get_no_advantage():
    assert standardize_rewards(np.array([0.3, 0.1 + 0.2, 0.3])).tolist() == [0, 0, 0]
    assert standardize_rewards(np.array([0, 1e-5])).max() < 0.01
    assert standardize_rewards(np.array([1.0, 3.0])).tolist() == [-1, 1]


def test_shared_completion_gets_mean_outcome_advantage_of_its_children(root, scene):
    plan = root.add_plan(scene.trajectory)
    accept, reject = plan.add_text(ACCEPT), plan.add_text(REJECT)
    better, worse = reject.add_plan(scene.trajectory), reject.add_plan(scene.trajectory)
    advantages = compute_outcome_advantages(root, {accept: 0.0, better: 3.0, worse: 1.0})
    actual = [
        advantages[node] * np.std([0, 3, 1]) for node in (plan, accept, reject, better, worse)
    ]
    assert actual == pytest.approx([0, -1, 1, 2, 0])


def test_role_advantage_is_relative_to_siblings(root, scene):
    plan, weaker = root.add_plan(scene.trajectory), root.add_plan(scene.trajectory)
    accept, reject = plan.add_text(ACCEPT), plan.add_text(REJECT)
    better, worse = reject.add_plan(scene.trajectory), reject.add_plan(scene.trajectory)
    only_child = weaker.add_text(REJECT).add_plan(scene.trajectory)
    rewards = {plan: 1.0, accept: 1.0, better: 5.0, worse: 1.0, weaker: -1.0, only_child: 9.0}
    advantages = compute_role_advantages(root, rewards, turn_penalty=0.5)
    assert advantages[plan] > 0
    nodes = weaker, accept, reject, better, worse, only_child
    actual = [advantages[node] / advantages[plan] for node in nodes]
    assert actual == pytest.approx([-1, -0.75, 0.75, 2, -2, 0])


def test_waypoint_advantage_discounts_later_errors_by_half(root):
    expert = np.linspace((0.5, 1), (0.5, 0.55), 10)
    perturbed = expert.copy()
    perturbed[4, 0] += 0.2
    right, wrong = root.add_plan(expert), root.add_plan(perturbed)
    others = root.add_text("?"), root.add_text('{"trajectory":[[0.50,1.00],[0.50,0.55]]}')
    advantages = compute_waypoint_advantages(root, expert)
    assert not advantages.keys() & set(others)
    assert advantages[right] == pytest.approx(-advantages[wrong])
    # The first token opens the completion, and the next twenty are the coordinates.
    penalty = -advantages[wrong][1:21].reshape(10, 2)
    expected = [1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, *[0] * 5]
    assert penalty[:, 0] / penalty[4, 0] == pytest.approx(expected)
    assert penalty[4, 0] > 0
    assert penalty[:, 1] == pytest.approx(0)


def test_random_rewards_are_independent_of_the_expert(root, scene, world_dataset):
    for other in world_dataset.scenes[:6]:
        root.add_plan(other.trajectory)
    config = GrpoConfig(reward=RewardWeights(random=True))

    def get_advantages(scene):
        rewards, _ = score_trees([scene], [root], None, config)
        return compute_advantages([scene], [root], rewards, config)[0][0]

    first, second = map(get_advantages, (scene, replace(scene, trajectory=1 - scene.trajectory)))
    assert all(first[tokens].any() and (first[tokens] == second[tokens]).all() for tokens in first)


def test_invalid_completions_are_penalized(root, scene):
    plan = root.add_plan(scene.trajectory)
    leaves = (
        plan.add_text(ACCEPT),
        plan.add_text("?").add_plan(scene.trajectory),
        root.add_text("?"),
    )
    episodes = [leaf.episode for leaf in leaves]
    rewards = compute_episode_rewards([scene] * 3, episodes, None, EXPERT_ONLY)
    assert rewards.total == pytest.approx([1, 0.5, -1.5], abs=0.02)


def test_reward_weights_are_invariant_to_reward_scale(root, scene, tiny_model, world_dataset):
    model, weights = RewardModel(tiny_model), RewardWeights(learned=2, expert=1)
    episodes = [root.add_plan(other.trajectory).episode for other in world_dataset.scenes[:5]]
    rewards = compute_episode_rewards([scene] * 5, episodes, model, weights)
    learned, expert = rewards.components["learned"], rewards.components["expert"]
    assert rewards.total == pytest.approx(2 * learned / learned.std() + expert / expert.std())
    model.head.weight.data *= 100
    scaled = compute_episode_rewards([scene] * 5, episodes, model, weights)
    assert scaled.total == pytest.approx(rewards.total, rel=1e-3)


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss"), [(2, 1, -1.2), (0.5, 1, -0.5), (0.5, -1, 0.8), (9, -1, 3)]
)
def test_policy_loss_clips_the_ratio(ratio, advantage, loss):
    inputs = torch.tensor([math.log(ratio), 0, advantage])
    assert compute_policy_loss(*inputs, clip_ratio=0.2).item() == pytest.approx(loss)


@pytest.mark.parametrize("credit", ["outcome", "roles"])
def test_training_raises_the_reward(credit, tiny_model, scene, tmp_path):
    shape = {"plans": 16, "critiques": 1, "redraws": 1}
    config = GrpoConfig(credit=credit, steps=25, learning_rate=1e-3, reward=EXPERT_ONLY, **shape)
    log = MetricsLogger(path := tmp_path / "metrics.jsonl", "grpo")
    runner = LocalGrpoRunner(tiny_model.vlm, None, config, log)
    batches = iter_seeded_batches([scene], config, 0)
    run_training_loop(batches, runner.accumulate_gradients, [runner.engine], log)
    rewards = [json.loads(line)["expert_reward"] for line in path.read_text().splitlines()]
    assert np.mean(rewards[-5:]) > np.mean(rewards[:5]) + 0.15


def test_best_validation_step_is_saved(train_command, run_cli, tmp_path, monkeypatch):
    weights, distances = [], iter([0.5, 0.2, 0.4])

    def record_weights(vlm, *_):
        weights.append(vlm.model.get_input_embeddings().weight.detach().cpu().clone())
        return next(distances)

    monkeypatch.setattr(job, "compute_mean_hausdorff", record_weights)
    output = run_cli(*train_command, "grpo.validate_every=2", "--out", tmp_path / "grpo")
    assert "step 2 of 3" in output.out
    saved = load_file(tmp_path / "grpo/model.safetensors")
    (embeddings,) = (tensor for name, tensor in saved.items() if "embed_tokens" in name)
    assert [torch.equal(embeddings, weight) for weight in weights] == [False, True, False]


def test_custom_reward_from_a_users_file_steers_the_plans(train_command, run_cli, tmp_path):
    (tmp_path / "lateral_rewards.py").write_text(
        "def mean_x(scenes, episodes):\n"
        "    return [episode.plans[-1][:, 0].mean() for episode in episodes]\n"
    )
    shape = "grpo={steps: 20, plans: 16, critiques: 0, learning_rate: 1e-3, reward: {expert: 0}}"
    final_means = []
    for weight in 1, -1:
        custom = f"grpo.reward.custom={{'{tmp_path}/lateral_rewards.py:mean_x': {weight}}}"
        run_cli(*train_command, shape, custom, "--out", tmp_path / f"weight{weight}")
        lines = read_metrics(tmp_path / f"weight{weight}.metrics.jsonl")
        final_means.append(np.mean([line["mean_x_reward"] for line in lines[-3:]]))
    assert final_means[0] > final_means[1] + 0.2


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("return_nan", "not finite"),
        ("return_one_value", r"shape (1,)"),
        ("missing", "Cannot import"),
        ("expert", "must be unique"),
    ],
)
def test_bad_custom_reward_is_an_error(
    name, message, train_command, run_cli_expecting_error, tmp_path
):
    (path := tmp_path / f"bad_{name}.py").write_text(
        "def return_nan(scenes, episodes): return [float('nan')] * len(episodes)\n"
        "def return_one_value(scenes, episodes): return [1.0]\n"
    )
    custom = f"grpo.reward.custom={{'{path}:{name}': 1}}"
    assert message in run_cli_expecting_error(*train_command, custom, "--out", tmp_path / "grpo")


def test_editing_a_custom_reward_changes_its_digest(tmp_path):
    (path := tmp_path / "edited_reward.py").write_text("def score(scenes, episodes): return []\n")
    weights = RewardWeights(custom={f"{path}:score": 1})
    before = weights.hash_custom_sources()
    path.write_text(path.read_text() + "# edited\n")
    assert weights.hash_custom_sources() != before
