"""Estimates of a recipe's sequence lengths and memory, computed without reading model weights."""

import math
from dataclasses import dataclass

from foresight_train.models import checkpoint
from foresight_train.models.lengths import TokenLengths, compute_token_lengths
from foresight_train.models.tiny import build_tiny_model
from foresight_train.models.vlm import Vlm
from foresight_train.pipeline.recipe import TINY_MODEL_NAME, Recipe
from foresight_train.scenes.dataset import SceneSet
from foresight_train.utils.errors import InputError

_FP32_BYTES = 4
_WORLD_GOALS = {"the built-in world": "Follow the detour to the exit"}


@dataclass(frozen=True)
class StageMemory:
    """The estimated size of one rank's tensors in a forward and backward pass."""

    byte_count: float
    token_count: int
    vllm_memory_fraction: float | None
    """The fraction of the GPU that vLLM reserves in addition; None unless the stage uses verl."""


@dataclass(frozen=True)
class ResourceEstimate:
    """The model size, sequence length and memory that a recipe needs."""

    parameter_count: int
    trainable_parameter_count: int
    max_episode_tokens: int
    memory_by_stage: dict[str, StageMemory]


def build_model_for_sizing(recipe: Recipe) -> tuple[Vlm, TokenLengths]:
    """Return the recipe's model without pretrained weights, and its episodes' token lengths.

    Raises:
        InputError: An unconstrained `sampling.max_tokens` is less than the length of a plan.
    """
    goals = SceneSet(recipe.data).goals_by_scene_id if recipe.data else _WORLD_GOALS
    if recipe.model == TINY_MODEL_NAME:
        vlm = build_tiny_model(recipe.format, goals.values(), recipe.tiny, recipe.precision).vlm
    else:
        vlm = checkpoint.load_on_meta_device(
            recipe.model, recipe.format, recipe.tuning, recipe.precision
        )
    max_refinements = max(recipe.grpo.refinements, recipe.eval.refinements)
    lengths = compute_token_lengths(vlm, goals, max_refinements)
    plan_tokens = lengths.completion_lengths[0]
    for name, sampling in ("grpo", recipe.grpo.sampling), ("eval", recipe.eval.sampling):
        if not sampling.constrained and sampling.max_tokens < plan_tokens:
            raise InputError(
                f"A plan takes {plan_tokens} tokens, so {name}.sampling.max_tokens="
                f"{sampling.max_tokens} would truncate every plan."
            )
    return vlm, lengths


def estimate_activation_bytes(vlm: Vlm, token_count: int, checkpointing: bool) -> int:
    """Estimate the size of the activations that the decoder saves for the backward pass."""
    config, item_size = vlm.family.decoder.config, vlm.dtype.itemsize
    # Norms save float32 inputs, and each projection or its adapter saves its input separately.
    layer_bytes = 8 * (_FP32_BYTES + item_size) * config.hidden_size
    layer_bytes += 4 * item_size * config.intermediate_size
    layer_count = config.num_hidden_layers
    if checkpointing:
        return token_count * (layer_bytes + layer_count * _FP32_BYTES * config.hidden_size)
    return token_count * layer_count * layer_bytes


def estimate_resources(recipe: Recipe, world_size: int = 1) -> ResourceEstimate:
    """Estimate what each training stage needs when torchrun starts `world_size` processes."""
    vlm, lengths = build_model_for_sizing(recipe)
    grpo, critique_count = recipe.grpo, math.ceil(recipe.sft.critiques_per_visit)
    sft_branching = 1 + critique_count, critique_count / (1 + critique_count), 1
    grpo_branching = grpo.plans, *[grpo.critiques, grpo.redraws] * grpo.refinements
    reward_tokens, _ = lengths.count_tree_tokens(recipe.proposals.candidates, 0)
    trees = {
        "sft": (recipe.sft, lengths.count_tree_tokens(*sft_branching)),
        "reward": (recipe.reward, (reward_tokens, 0)),
        "grpo": (grpo, lengths.count_tree_tokens(*grpo_branching)),
    }
    trainable_count = sum(p.numel() for p in vlm.get_trainable_parameters())
    gradient_bytes = _FP32_BYTES * trainable_count
    weight_bytes = sum(p.numel() * p.element_size() for p in vlm.parameters())
    # ZeRO shards the two optimizer moments from stage 1, gradients from 2 and weights from 3.
    state_bytes = {1: 2 * gradient_bytes, 2: gradient_bytes, 3: weight_bytes}
    episode_tokens, memory_by_stage = lengths.count_episode_tokens(), {}
    for name, (config, (tree_tokens, completion_tokens)) in trees.items():
        shard_count, zero_stage, vllm_fraction = world_size, config.zero, None
        if uses_verl := name == "grpo" and recipe.runner == "verl":
            # verl shards all state, and may split a tree across micro-batches.
            shard_count, zero_stage = recipe.verl.nodes * recipe.verl.ranks_per_node, 3
            tree_tokens, completion_tokens = episode_tokens, sum(lengths.completion_lengths)
            vllm_fraction = recipe.verl.rollout_memory
        tokens = max(tree_tokens, config.micro_batch_tokens)
        size = sum(n / (shard_count if zero_stage >= k else 1) for k, n in state_bytes.items())
        size += estimate_activation_bytes(vlm, tokens, recipe.tuning.activation_checkpointing)
        size += 3 * _FP32_BYTES * vlm.vocab_size * tokens * completion_tokens / tree_tokens
        if name == "grpo":
            # The reward model, and the local runner's copies of the reference and best weights.
            size += weight_bytes * bool(grpo.reward.learned) + 2 * gradient_bytes * (not uses_verl)
        memory_by_stage[name] = StageMemory(size, tokens, vllm_fraction)
    parameter_count = sum(p.numel() for p in vlm.parameters())
    return ResourceEstimate(parameter_count, trainable_count, episode_tokens, memory_by_stage)
