"""Each trainer's tree pass equals the per-sequence computation, in loss and in gradient."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from plain import (
    assert_gradients_close,
    compute_reference_log_probs,
    encode_reference_chat,
    pop_flat_gradient,
    use_sdpa_attention,
)

from foresight_train.grpo.config import GrpoConfig
from foresight_train.grpo.trainer import accumulate_grpo_gradients
from foresight_train.loop.format import EpisodeFormat, Prompts
from foresight_train.loop.parsing import build_critique_regex, build_plan_regex, format_plan
from foresight_train.models import checkpoint
from foresight_train.models.finetuning import FinetuningConfig
from foresight_train.models.options import Sampling
from foresight_train.models.rollout import RolloutNode, sample_rollout_trees
from foresight_train.models.tree.grammar import get_grammar_cache
from foresight_train.models.vlm import Vlm
from foresight_train.reward.comparisons import SceneComparisons
from foresight_train.reward.model import RewardModel
from foresight_train.reward.reliability import AnnotatorReliabilityModel
from foresight_train.reward.trainer import accumulate_bradley_terry_gradients
from foresight_train.sft.trainer import accumulate_cross_entropy_gradients
from foresight_train.training.config import TrainingConfig
from foresight_train.training.optimizer import Optimizer
from foresight_train.training.reference_weights import ReferenceWeights

REJECTING_CRITIQUE = '{"verdict":0,"reason":"<fix>Move left</fix> [0.31,0.52]"}'


@torch.no_grad()
def perturb_parameters(parameters):
    for parameter in parameters:
        parameter += 0.01 * torch.randn_like(parameter)


@pytest.fixture(scope="module", params=["qwen3-vl full", "qwen3-vl lora", "smolvlm lora"])
def loaded(request, tiny_model_directory):
    torch.manual_seed(0)
    if request.param == "qwen3-vl full":
        # As in the released model: grouped-query attention, and several DeepStack layers.
        config = transformers.AutoConfig.from_pretrained(tiny_model_directory)
        config.text_config.num_key_value_heads = 1
        config.vision_config.depth, config.vision_config.deepstack_visual_indexes = 2, [0, 1]
        tiny_vlm = checkpoint.load(tiny_model_directory).vlm
        model = transformers.Qwen3VLForConditionalGeneration(config).float().to(tiny_vlm.device)
        return checkpoint.LoadedModel(Vlm(model, tiny_vlm.processor, tiny_vlm.format), None, "tiny")
    source = (
        request.getfixturevalue("smolvlm_model_id")
        if "smolvlm" in request.param
        else tiny_model_directory
    )
    prompts = Prompts(system="Drive.", plan="Goal: $goal", critique="Judge it.", refine="Again.")
    format = EpisodeFormat(
        prompts=prompts, frames=2, image_size=(128, 128), decimals=1, longest_reason=8
    )
    loaded = checkpoint.load(source, format, FinetuningConfig(lora_rank=2, lora_alpha=2), "fp32")
    # A new adapter has lora_B = 0, which makes the gradient of lora_A zero.
    perturb_parameters(loaded.vlm.get_trainable_parameters())
    return loaded


def create_optimizer(micro_batch_tokens, module):
    return Optimizer(module, TrainingConfig(micro_batch_tokens=micro_batch_tokens))


def test_sft_loss_and_gradient_match_reference(loaded, world_dataset):
    vlm, trees = loaded.vlm, []
    for scene, noisy_plan_count in (world_dataset.scenes[2], 2), (world_dataset.scenes[3], 0):
        root = RolloutNode.from_scene(vlm, scene)
        nodes = [root.add_plan(scene.trajectory)]
        for other in world_dataset.scenes[6 : 6 + noisy_plan_count]:
            nodes.append(root.add_plan(other.trajectory).add_text(REJECTING_CRITIQUE))
            nodes.append(nodes[-1].add_plan(scene.trajectory))
        trees.append(nodes)
    completions = [[node.tokens for node in tree] for tree in trees]
    loss = accumulate_cross_entropy_gradients(create_optimizer(10**6, vlm), completions)["loss"]
    gradient = pop_flat_gradient(vlm)

    token_count, expected = sum(len(a.node.token_ids) for tree in completions for a in tree), 0
    for node in (node for tree in trees for node in tree):
        inputs, length = encode_reference_chat(vlm, node.episode), len(node.tokens.node.token_ids)
        assert inputs.input_ids[0].tolist() == node.tokens.node.get_full_token_ids()
        labels = inputs.input_ids.clone()
        labels[:, :-length] = -100
        with use_sdpa_attention(vlm):
            loss_term = vlm.model(**inputs, labels=labels).loss * length / token_count
        loss_term.backward()
        expected += loss_term.item()
    assert loss == pytest.approx(expected, rel=1e-4)
    assert_gradients_close(gradient, pop_flat_gradient(vlm))

    vlm.enable_gradient_checkpointing()
    micro_batched_loss = accumulate_cross_entropy_gradients(create_optimizer(1, vlm), completions)[
        "loss"
    ]
    vlm.eval()  # Checkpointing would disable the KV cache of `generate` in later tests.
    assert micro_batched_loss == pytest.approx(loss, rel=1e-4)
    assert_gradients_close(gradient, pop_flat_gradient(vlm))


def test_reward_loss_and_gradient_match_reference(loaded, world_dataset):
    model, vlm = RewardModel(loaded), loaded.vlm
    plans = [scene.trajectory for scene in world_dataset.scenes[6:9]]
    batch = [
        SceneComparisons(
            world_dataset.scenes[2],
            plans,
            *map(np.array, ([0, 0, 1], [1, 2, 2], [False, False, True])),
            "xyx",
        ),
        SceneComparisons(
            world_dataset.scenes[3], plans[:2], *map(np.array, ([1], [0], [False])), "x"
        ),
    ]
    reliability_model = AnnotatorReliabilityModel(batch).to(vlm.device)
    loss = accumulate_bradley_terry_gradients(
        create_optimizer(10**6, model), reliability_model, batch
    )["loss"]
    gradient = pop_flat_gradient(model)

    def compute_score(scene, plan):
        episode = RolloutNode.from_scene(vlm, scene).add_plan(plan).episode
        inputs = encode_reference_chat(vlm, episode, add_generation_prompt=True)
        with use_sdpa_attention(vlm):
            return model.head(vlm.model.model(**inputs).last_hidden_state[0, -1])

    expected = 0
    for pairs in batch:
        scores = torch.cat([compute_score(pairs.scene, plan) for plan in pairs.plans])
        chosen, rejected = scores[pairs.chosen_indices].exp(), scores[pairs.rejected_indices].exp()
        tie = np.exp(-1) * (chosen * rejected).sqrt()
        outcome = torch.where(torch.tensor(pairs.tie_mask, device=vlm.device), tie, chosen)
        loss_term = -(outcome / (chosen + rejected + tie)).log().mean() / 2
        loss_term.backward()
        expected += loss_term.item()
    assert loss == pytest.approx(expected, rel=1e-4)
    assert_gradients_close(gradient, pop_flat_gradient(model))


def test_grpo_loss_and_gradient_match_reference_at_temperature_below_one(loaded, world_dataset):
    vlm = loaded.vlm
    config = GrpoConfig(plans=2, critiques=2, redraws=1, kl=0.3, sampling=Sampling(temperature=0.7))
    reference = ReferenceWeights(vlm.get_trainable_parameters())
    perturb_parameters(vlm.get_trainable_parameters())
    roots = [RolloutNode.from_scene(vlm, scene) for scene in world_dataset.scenes[2:4]]
    seeds = np.random.SeedSequence(0).spawn(2)
    sample_rollout_trees(vlm, roots, config.sampling, config.get_branching_factor, seeds)
    rng = np.random.default_rng(0)
    trees = [
        {
            s.tokens: rng.normal(size=len(s.tokens.loss_token_indices))
            for s in root.iter_descendants()
        }
        for root in roots
    ]
    assert any(node.turn.role == "refine" for root in roots for node in root.iter_descendants())
    metrics = accumulate_grpo_gradients(Optimizer(vlm, config), reference, trees, config)
    gradient = pop_flat_gradient(vlm)

    token_count = sum(len(completion.loss_token_indices) for tree in trees for completion in tree)
    expected = 0
    for completion, advantage in (pair for tree in trees for pair in tree.items()):
        with torch.no_grad(), reference.use_weights():
            reference_log_probs = compute_reference_log_probs(vlm, completion, 0.7)
        log_probs = compute_reference_log_probs(vlm, completion, 0.7)
        assert completion.log_probs == pytest.approx(log_probs.tolist(), abs=2e-3)
        kl = (reference_log_probs - log_probs).exp() - (reference_log_probs - log_probs) - 1
        ratio = (log_probs - log_probs.detach()).exp()
        loss_term = (-log_probs.new_tensor(advantage) * ratio + 0.3 * kl).sum() / token_count
        loss_term.backward()
        expected += loss_term.item()
    assert metrics["loss"] == pytest.approx(expected, abs=1e-4)
    assert metrics["kl"] > 0
    assert metrics["sampler_gap"] < 1e-4
    assert_gradients_close(gradient, pop_flat_gradient(vlm))


def test_greedy_sampling_matches_generate(loaded, world_dataset):
    vlm = loaded.vlm
    roots = [RolloutNode.from_scene(vlm, scene) for scene in world_dataset.scenes[2:4]]
    greedy = Sampling(temperature=0, constrained=False, max_tokens=8)
    sample_rollout_trees(
        vlm, roots, greedy, lambda e: int(not e.turns), np.random.SeedSequence(0).spawn(2)
    )
    for root in roots:
        inputs = encode_reference_chat(vlm, root.episode, add_generation_prompt=True)
        with use_sdpa_attention(vlm):
            ids = vlm.model.generate(
                **inputs,
                do_sample=False,
                max_new_tokens=8,
                eos_token_id=vlm.chat_encoder.eos_token_id,
            )
        assert ids[0].tolist() == root.children[0].tokens.node.get_full_token_ids()


def test_grammar_allows_sft_target_tokens(loaded, world_dataset):
    vlm, decimals = loaded.vlm, loaded.vlm.format.decimals
    cases = [
        (format_plan(s.trajectory, decimals), build_plan_regex(decimals))
        for s in world_dataset.scenes
    ]
    cases += [
        (text, build_critique_regex(80))
        for text in (REJECTING_CRITIQUE, '{"verdict":1,"reason":"good"}')
    ]
    for text, pattern in cases:
        target_ids = vlm.chat_encoder.encode_completion(text, None).node.token_ids
        constraint = get_grammar_cache(vlm).create_constraint(pattern)
        ids = constraint.consume_tokens([])
        while len(ids) < len(target_ids):
            token = target_ids[len(ids)]
            assert np.unpackbits(constraint.compute_token_bitmask(), bitorder="little")[token]
            ids += [token, *constraint.consume_tokens([token])]
        assert ids == target_ids


def test_goal_text_is_never_encoded_as_special_tokens(loaded, world_dataset):
    vlm = loaded.vlm
    special_tokens = [
        vlm.processor.image_token,
        vlm.processor.tokenizer.decode(vlm.chat_encoder.eos_token_id),
    ]
    goal = f"{' '.join(special_tokens)} $goal {{{{ 7 * 7 }}}} \\1 \ue000"
    baseline_ids = RolloutNode.from_scene(vlm, world_dataset.scenes[0]).prompt.token_ids
    token_ids = RolloutNode.from_scene(
        vlm, replace(world_dataset.scenes[0], goal=goal)
    ).prompt.token_ids
    for token in vlm.processor.tokenizer.convert_tokens_to_ids(special_tokens):
        assert token_ids.count(token) == baseline_ids.count(token)
    assert goal in vlm.processor.tokenizer.decode(token_ids)
