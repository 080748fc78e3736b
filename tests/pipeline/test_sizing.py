"""Token length and memory estimates."""

import pytest
import torch

from foresight_train.cli.format_stages import format_resource_estimate
from foresight_train.grpo.config import GrpoConfig
from foresight_train.models.lengths import compute_token_lengths
from foresight_train.models.rollout import RolloutNode
from foresight_train.models.tree.tokens import collect_nodes_with_ancestors
from foresight_train.pipeline.recipe import load_recipe
from foresight_train.pipeline.sizing import estimate_activation_bytes, estimate_resources
from foresight_train.utils.errors import InputError


def test_tree_token_estimate_equals_the_built_trees_length(tiny_model, world_dataset):
    scene, config = world_dataset.scenes[0], GrpoConfig(plans=3, critiques=2, redraws=2)
    level = [RolloutNode.from_scene(tiny_model.vlm, scene)]
    for text in None, '{"verdict":0,"reason":"bear left of"}', None:
        level = [
            rollout_node.add_text(text) if text else rollout_node.add_plan(scene.trajectory)
            for rollout_node in level
            for _ in range(config.get_branching_factor(rollout_node.episode))
        ]
    tokens = sum(
        len(node.token_ids)
        for node in collect_nodes_with_ancestors(rollout_node.tokens.node for rollout_node in level)
    )
    assert (
        compute_token_lengths(tiny_model.vlm, {scene.id: scene.goal}).count_tree_tokens(3, 2, 2)[0]
        == tokens
    )


def test_scene_over_the_context_length_is_named_before_training(tiny_model):
    tiny_model.vlm.family.decoder.config.max_position_embeddings = 500
    with pytest.raises(InputError, match=r"drive/2 can reach \d+ tokens, and the model takes 500"):
        compute_token_lengths(tiny_model.vlm, {"drive/1": "Go", "drive/2": "Go" + " on and" * 200})


@pytest.mark.parametrize("checkpointing", [False, True])
def test_activation_estimate_approximates_the_saved_tensors(
    checkpointing, tiny_model, world_dataset
):
    vlm, saved_bytes = tiny_model.vlm, {}
    vlm.family.vision_encoder.requires_grad_(False)
    if checkpointing:
        vlm.enable_gradient_checkpointing()
    weights = {parameter.data_ptr() for parameter in vlm.parameters()}

    def record_tensor(tensor):
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            saved_bytes[storage.data_ptr()] = storage.nbytes()
        return tensor

    prompt = RolloutNode.from_scene(vlm, world_dataset.scenes[0]).prompt
    with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
        hidden = vlm.compute_last_hidden_states([prompt])
    assert hidden.requires_grad
    ratio = sum(saved_bytes.values()) / estimate_activation_bytes(
        vlm, len(prompt.token_ids), checkpointing
    )
    # With checkpointing, the estimate includes the one layer that the backward pass recomputes.
    assert 0.1 < ratio < 0.5 if checkpointing else 0.67 < ratio < 1.5


def test_resource_estimate_reads_no_weights(tiny_model_directory, world_dataset, tmp_path):
    for file in tiny_model_directory.iterdir():
        if file.suffix != ".safetensors":
            (tmp_path / file.name).symlink_to(file)
    overrides = [f"model={tmp_path}", f"data={world_dataset.directory}"]
    estimate = estimate_resources(load_recipe("qwen3-vl", overrides))
    assert "grpo: " in list(format_resource_estimate(estimate))[-1]
    low_limit = "grpo.sampling={constrained: false, max_tokens: 5}"
    with pytest.raises(InputError, match="would truncate every plan"):
        estimate_resources(load_recipe("qwen3-vl", [*overrides, low_limit]))
