import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from foresight_train.geometry.distances import compute_plan_error
from foresight_train.loop.parsing import format_critique, format_plan, parse_plan
from foresight_train.models import checkpoint
from foresight_train.models.finetuning import FinetuningConfig
from foresight_train.models.options import Sampling
from foresight_train.models.rollout import RolloutNode, make_branching, sample_rollout_trees
from foresight_train.models.tree.tokens import TokenizedCompletion
from foresight_train.oracle.critique_examples import (
    OracleConfig,
    generate_scripted_critique_examples,
    read_critique_examples,
)
from foresight_train.oracle.noise import NOISE_KINDS
from foresight_train.oracle.scripted_critic import generate_scripted_critique
from foresight_train.sft.examples import build_role_examples
from foresight_train.sft.on_policy import generate_on_policy_examples
from foresight_train.sft.trainer import SftConfig, accumulate_cross_entropy_gradients, train_sft
from foresight_train.training.config import TrainingConfig, iter_shuffled_batches
from foresight_train.training.metrics import MetricsLogger
from foresight_train.training.optimizer import Optimizer
from foresight_train.utils.errors import InputError


def test_oracle_verdicts_are_balanced_and_match_plan_error(world_dataset):
    scenes = {scene.id: scene for scene in world_dataset.scenes}
    examples = list(generate_scripted_critique_examples(world_dataset.scenes, OracleConfig()))
    assert np.mean([example.verdict for example in examples]) == 0.5
    assert {example.kind for example in examples} == set(NOISE_KINDS)
    for example in examples:
        error = compute_plan_error(np.array(example.trajectory), scenes[example.id].trajectory)
        assert example.verdict == (error <= 0.08)
        assert example.author == "script"


@pytest.mark.parametrize(
    ("end", "instruction"),
    [
        ((0.65, 0.5), "Move left"),
        ((0.1, 0.5), "Move far right"),
        ((0.5, 0.8), "Go further"),
        ((0.5, 0.2), "Keep nearer"),
    ],
)
def test_scripted_critique_names_correction_direction(world_dataset, end, instruction):
    scene = replace(
        world_dataset.scenes[0],
        trajectory=np.linspace((0.5, 1), (0.5, 0.5), 10),
        metadata={"cue": "it"},
    )
    critique = generate_scripted_critique(scene, np.linspace((0.5, 1), end, 10), 0.08)
    expert_end = "[0.50,0.50]"
    plan_end = f"[{end[0]:.2f},{end[1]:.2f}]"
    assert critique.reason == f"<fix>{instruction} to {expert_end}, towards it</fix> {plan_end}"


def test_critiques_of_unknown_scenes_are_rejected(world_dataset, tmp_path):
    example = next(
        generate_scripted_critique_examples(world_dataset.scenes, OracleConfig())
    ).model_dump()
    (tmp_path / "c.jsonl").write_text("\n" + json.dumps(example | {"id": "other/1"}))
    with pytest.raises(InputError, match=r"line 2.*other/1"):
        read_critique_examples(tmp_path / "c.jsonl", world_dataset)


def test_only_target_completion_tokens_carry_loss(tiny_model, world_dataset):
    vlm, scene = tiny_model.vlm, world_dataset.scenes[2]
    reject, accept = generate_scripted_critique_examples([scene], OracleConfig(per_scene=2))
    completions = build_role_examples(vlm, scene, [reject, accept])
    passes = []

    def record_forward(_, inputs, hidden):
        hidden.retain_grad()
        passes.append((inputs[0], hidden))

    vlm.register_forward_hook(record_forward)
    accumulate_cross_entropy_gradients(Optimizer(vlm, TrainingConfig()), [completions])

    # A hidden state has a gradient exactly when the token that it predicts carries loss.
    ((packed, hidden),) = passes
    has_gradient = hidden.grad.abs().sum(1) > 0
    expert = format_plan(scene.trajectory, 2)
    expected = [expert, format_critique(reject.critique), expert, format_critique(accept.critique)]
    loss_positions = set()
    for completion, text in zip(completions, expected, strict=True):
        assert vlm.processor.tokenizer.decode(completion.node.token_ids) == f"{text}<|im_end|>"
        loss_positions |= {
            packed.node_spans[completion.node.parent][-1],
            *packed.node_spans[completion.node][:-1],
        }
    assert set(has_gradient.nonzero()[:, 0].tolist()) == loss_positions
    assert len(loss_positions) < len(packed.input_ids) / 2


def test_sft_trains_all_three_roles(tiny_model, world_dataset, tmp_path):
    scene = world_dataset.scenes[0]
    reject = next(generate_scripted_critique_examples([scene], OracleConfig()))
    config = SftConfig(steps=250, learning_rate=5e-3, optimiser="muon")
    metrics_logger = MetricsLogger(tmp_path / "metrics.jsonl", "sft")
    train_sft(tiny_model.vlm, [scene], {scene.id: [reject]}, config, metrics_logger)
    root = RolloutNode.from_scene(tiny_model.vlm, scene)
    noisy = RolloutNode.from_scene(tiny_model.vlm, scene).add_plan(np.array(reject.trajectory))
    greedy = Sampling(temperature=0, constrained=False)
    seeds = np.random.SeedSequence(0).spawn(2)
    sample_rollout_trees(tiny_model.vlm, [root, noisy], greedy, make_branching(max_turns=3), seeds)
    assert compute_plan_error(root.children[0].turn.plan, scene.trajectory) < 0.01
    episode = noisy.get_leaves()[0].episode
    assert episode.turns[1].critique == reject.critique
    assert compute_plan_error(episode.plans[1], scene.trajectory) < 0.01


def test_on_policy_targets_critique_sampled_plans_and_exclude_them(tiny_model, world_dataset):
    vlm, scene = tiny_model.vlm, world_dataset.scenes[0]
    (completions,) = generate_on_policy_examples(vlm, [(scene, np.random.SeedSequence(0))], 2, 0.08)
    expert, *rest = map(vlm.chat_encoder.decode_completion, completions)
    assert [expert, *rest[1::2]] == [format_plan(scene.trajectory, 2)] * 3
    for completion, text in zip(completions[1::2], rest[::2], strict=True):
        sampled = parse_plan(
            vlm.chat_encoder.decode_completion(
                TokenizedCompletion(completion.node.parent.parent, [])
            )
        )
        assert compute_plan_error(sampled, scene.trajectory) > 0.08
        assert text == format_critique(generate_scripted_critique(scene, sampled, 0.08))


def test_muon_trains_lora_adapter(tiny_model_directory, world_dataset, tmp_path):
    vlm = checkpoint.load(tiny_model_directory, finetuning_config=FinetuningConfig(lora_rank=2)).vlm
    config, metrics_logger = (
        SftConfig(steps=1, optimiser="muon"),
        MetricsLogger(tmp_path / "m.jsonl", "sft"),
    )
    train_sft(vlm, world_dataset.scenes[:1], {}, config, metrics_logger)
    assert all(parameter.any() for parameter in vlm.get_trainable_parameters())


def test_shuffled_batches_sample_without_replacement_within_epoch():
    indices = np.concatenate(
        list(
            iter_shuffled_batches(
                range(10), TrainingConfig(steps=5, batch_size=4), np.random.default_rng(0)
            )
        )
    )
    assert sorted(indices[:10]) == sorted(indices[10:]) == list(range(10))


def test_non_finite_gradient_raises_before_weight_update():
    layer = torch.nn.Linear(2, 1)
    layer(torch.tensor([torch.nan, 1])).backward()
    with pytest.raises(InputError, match="diverged"):
        Optimizer(layer, TrainingConfig()).step(loss=0)
    assert layer.weight.isfinite().all()
