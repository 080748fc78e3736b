"""Sampling, the feature cache and checkpoints."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

from foresight_train.loop.messages import ImageRef
from foresight_train.models import checkpoint, features
from foresight_train.models.finetuning import FinetuningConfig
from foresight_train.models.options import Sampling
from foresight_train.models.rollout import RolloutNode, play, sample_rollout_trees
from foresight_train.models.tree.sampler import SamplingRequest, open_sampler
from foresight_train.models.tree.tokens import collect_nodes_with_ancestors
from foresight_train.utils.errors import InputError

LORA_CONFIG = FinetuningConfig(lora_rank=2)


def compute_plan_log_probs(vlm, scene):
    return vlm.compute_log_probs(
        [RolloutNode.from_scene(vlm, scene).add_plan(scene.trajectory).tokens]
    )


@pytest.fixture
def rendered_images(monkeypatch):
    """The images that have been rendered for the vision encoder."""
    images, render_pixels = [], ImageRef.render_pixels
    monkeypatch.setattr(
        ImageRef, "render_pixels", lambda self: images.append(self) or render_pixels(self)
    )
    return images


def test_constrained_decoding_of_a_random_model_is_always_valid(tiny_model, world_dataset):
    episodes = [
        e for (e,) in play(tiny_model.vlm, world_dataset.scenes[:8], Sampling(), refinements=2)
    ]
    assert all(turn.is_valid for episode in episodes for turn in episode.turns)
    assert max(len(episode.turns) for episode in episodes) > 2


def test_truncated_completion_is_invalid(tiny_model, world_dataset):
    (episode,) = next(play(tiny_model.vlm, world_dataset.scenes[:1], Sampling(max_tokens=5)))
    assert episode.plans == [None]


def test_sampling_depends_on_seed_but_not_batch_size(tiny_model, world_dataset):
    def sample_texts(seed, batch_size):
        rollouts = play(
            tiny_model.vlm, world_dataset.scenes[:3], Sampling(), batch_size=batch_size, seed=seed
        )
        return [turn.text for (episode,) in rollouts for turn in episode.turns]

    assert (
        sample_texts(1, batch_size=3)
        == sample_texts(1, batch_size=1)
        != sample_texts(2, batch_size=3)
    )


def test_token_frequencies_match_reported_log_probs(tiny_model, world_dataset):
    prompt = RolloutNode.from_scene(tiny_model.vlm, world_dataset.scenes[0]).prompt
    requests = [
        SamplingRequest(prompt, "[abc]", seed) for seed in np.random.SeedSequence(0).spawn(3000)
    ]
    with open_sampler(tiny_model.vlm, Sampling()) as sampler:
        completions = sampler.sample_completions(requests)
    token_ids = [completion.node.token_ids[0] for completion in completions]
    assert len(set(token_ids)) == 3
    for completion in {
        completion.node.token_ids[0]: completion for completion in completions
    }.values():
        frequency = token_ids.count(completion.node.token_ids[0]) / 3000
        assert frequency == pytest.approx(np.exp(completion.log_probs[0]), abs=0.03)


def test_sampling_computes_each_token_once(tiny_model, world_dataset):
    token_counts = []
    tiny_model.vlm.register_forward_pre_hook(
        lambda _, inputs: token_counts.append(len(inputs[0].input_ids))
    )
    root = RolloutNode.from_scene(tiny_model.vlm, world_dataset.scenes[2])
    sample_rollout_trees(
        tiny_model.vlm, [root], Sampling(), lambda _: 2, [np.random.SeedSequence(0)]
    )
    nodes = collect_nodes_with_ancestors(leaf.tokens.node for leaf in root.get_leaves())
    assert sum(token_counts) <= sum(len(node.token_ids) for node in nodes)


def test_features_are_cached_only_for_a_frozen_vision_encoder(
    tiny_model, tiny_model_directory, world_dataset, rendered_images
):
    padded_scene = world_dataset.scenes[0]
    frozen = checkpoint.load(
        tiny_model_directory, finetuning_config=LORA_CONFIG, precision="fp32"
    ).vlm
    assert torch.equal(
        compute_plan_log_probs(frozen, padded_scene), compute_plan_log_probs(frozen, padded_scene)
    )
    assert len(rendered_images) == 1
    (
        compute_plan_log_probs(tiny_model.vlm, padded_scene),
        compute_plan_log_probs(tiny_model.vlm, padded_scene),
    )
    assert len(rendered_images) == 3


def test_feature_cache_respects_its_byte_limit(
    tiny_model_directory, world_dataset, rendered_images, monkeypatch
):
    monkeypatch.setattr(features, "MAX_CACHE_BYTES", 1)
    vlm = checkpoint.load(tiny_model_directory).vlm
    assert torch.equal(
        compute_plan_log_probs(vlm, world_dataset.scenes[2]),
        compute_plan_log_probs(vlm, world_dataset.scenes[2]),
    )
    assert len(rendered_images) == 4


@pytest.mark.parametrize("config", [LORA_CONFIG, FinetuningConfig(lora_rank=0)])
def test_checkpoint_round_trip_preserves_model_and_format(
    tiny_model_directory, world_dataset, tmp_path, config
):
    loaded = checkpoint.load(tiny_model_directory, finetuning_config=config, precision="fp32")
    untrained = compute_plan_log_probs(loaded.vlm, world_dataset.scenes[2])
    untrained.sum().backward()
    torch.optim.SGD(loaded.vlm.get_trainable_parameters(), 1e-3).step()
    trained = compute_plan_log_probs(loaded.vlm, world_dataset.scenes[2])
    assert not torch.allclose(trained, untrained)
    checkpoint.save_checkpoint(loaded, tmp_path / "saved")
    for reload_config in None, LORA_CONFIG, FinetuningConfig(lora_rank=0):
        vlm = checkpoint.load(
            tmp_path / "saved", finetuning_config=reload_config, precision="fp32"
        ).vlm
        assert vlm.format == loaded.vlm.format
        assert bool(vlm.get_trainable_parameters()) == bool(reload_config)
        torch.testing.assert_close(compute_plan_log_probs(vlm, world_dataset.scenes[2]), trained)


def test_stock_transformers_loads_a_full_checkpoint(tiny_model_directory):
    config = json.loads((tiny_model_directory / "config.json").read_text())
    assert "foresight" not in json.dumps(config)
    model = transformers.AutoModelForImageTextToText.from_pretrained(tiny_model_directory)
    assert model(torch.tensor([[1, 2, 3]])).logits.isfinite().all()


def test_damaged_checkpoint_error_names_its_directory(tiny_model_directory, tmp_path):
    checkpoint.save_checkpoint(
        checkpoint.load(tiny_model_directory, finetuning_config=LORA_CONFIG), tmp_path / "lora"
    )
    (tmp_path / "lora" / "adapter_model.safetensors").unlink()
    shutil.copytree(tiny_model_directory, tmp_path / "full")
    (tmp_path / "full" / "model.safetensors").write_bytes(b"cut")
    for name in "lora", "full", "absent":
        with pytest.raises(InputError, match=name):
            checkpoint.load(str(tmp_path / name))


def test_metadata_modules_do_not_import_torch():
    modules = ", ".join(
        f"foresight_train.models.{n}" for n in ("manifest", "options", "tree.tokens")
    )
    code = f"import sys, {modules}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
