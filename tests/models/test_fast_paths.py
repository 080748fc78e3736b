"""The fast paths of attention, logits and decoding, each against a reference computation."""

import numpy as np
import peft
import pytest
import torch
from peft.tuners import lora
from plain import compute_reference_log_probs, use_sdpa_attention

from foresight_train.geometry.overlay import draw_plan
from foresight_train.models import checkpoint, features, linear
from foresight_train.models.finetuning import FinetuningConfig
from foresight_train.models.options import Sampling
from foresight_train.models.rollout import RolloutNode, sample_rollout_trees
from foresight_train.models.tree import decoding
from foresight_train.models.tree.attention import compute_attention
from foresight_train.models.tree.tokens import TokenNode
from foresight_train.training.muon import Muon

needs_fbgemm = pytest.mark.skipif(
    "fbgemm" not in torch.backends.quantized.supported_engines, reason="needs x86"
)


def sample_completions(vlm, scenes, plan_count, seed=0, cuda_graphs=False):
    roots = [RolloutNode.from_scene(vlm, scene) for scene in scenes]

    def count_branches(episode):
        return 0 if len(episode.turns) == 3 else 1 if episode.turns else plan_count

    seeds = np.random.SeedSequence(seed).spawn(len(roots))
    sample_rollout_trees(vlm, roots, Sampling(cuda_graphs=cuda_graphs), count_branches, seeds)
    return [node.tokens for root in roots for node in root.iter_descendants()]


def assert_sampled_log_probs_match_reference(vlm, completions, tolerance):
    expected = torch.cat([compute_reference_log_probs(vlm, c, 1) for c in completions]).tolist()
    assert [p for c in completions for p in c.log_probs] == pytest.approx(expected, abs=tolerance)
    return expected


@torch.no_grad()
def test_multi_block_tree_log_probs_match_reference(tiny_model, world_dataset):
    vlm = tiny_model.vlm
    completions = sample_completions(vlm, world_dataset.scenes[:2], plan_count=16)
    assert (
        vlm.create_packer().pack_nodes(completion.node for completion in completions).key_indices
        is not None
    )
    expected = assert_sampled_log_probs_match_reference(vlm, completions, 1e-3)
    assert vlm.compute_log_probs(completions).tolist() == pytest.approx(expected, abs=1e-3)


def test_attention_mask_size_is_linear_in_group_size(tiny_model):
    def count_scores(group_size):
        root = TokenNode([1] * 300)
        nodes = [TokenNode([2] * 80, root) for _ in range(group_size)]
        return tiny_model.vlm.create_packer().pack_nodes(nodes).attention_mask.size

    assert count_scores(256) < 8.5 * count_scores(32)


def test_bf16_attention_matches_fused_kernel():
    torch.manual_seed(0)
    query, key, value = (torch.randn(9, 3, tokens, 32) for tokens in (200, 500, 500))
    mask = torch.zeros(9, 1, 200, 500).masked_fill(torch.rand(9, 1, 200, 500) < 0.5, -torch.inf)
    expected = compute_attention(query, key, value, mask, 0.2)
    actual = compute_attention(*(x.bfloat16() for x in (query, key, value, mask)), 0.2)
    assert (actual - expected).norm() / expected.norm() < 0.02


@pytest.mark.parametrize("training", [False, True])
def test_logits_of_allowed_tokens_match_masked_full_logits(tiny_model, training):
    vlm, rng = tiny_model.vlm, np.random.default_rng(0)
    hidden = torch.randn(3, vlm.model.lm_head.in_features, device=vlm.device)
    allowed = rng.random((3, vlm.vocab_size)) < 0.02
    with torch.set_grad_enabled(training):
        bits = list(np.packbits(allowed, axis=1, bitorder="little"))
        log_probs, ids = vlm.compute_next_token_log_probs(hidden, bits, 0.7)
    assert ids.tolist() == np.flatnonzero(allowed.any(0)).tolist()
    masked = torch.tensor(~allowed, device=vlm.device)
    expected = (vlm.model.lm_head(hidden) / 0.7).masked_fill(masked, -torch.inf).log_softmax(-1)
    torch.testing.assert_close(log_probs, expected[:, ids])


@torch.no_grad()
def test_batched_image_encoding_matches_stock_encoder(tiny_model, world_dataset):
    vlm, scene = tiny_model.vlm, world_dataset.scenes[2]
    frame = scene.history[-1].decode_pixels(vlm.format.image_size).copy()
    images = [frame, draw_plan(frame, scene.trajectory, vlm.format.overlay)]
    inputs = vlm.processor.image_processor(images=images, return_tensors="pt").to(vlm.device)
    with use_sdpa_attention(vlm):
        expected = vlm.family.vision_encoder(
            inputs.pixel_values, inputs.image_grid_thw
        ).pooler_output
    torch.testing.assert_close(
        vlm.family.encode_images(images)[:, :, 0].flatten(0, 1), expected, atol=1e-4, rtol=1e-3
    )


@torch.no_grad()
def test_feature_cache_hits_until_its_byte_limit(tiny_model_directory, world_dataset, monkeypatch):
    vlm, encoded = checkpoint.load(tiny_model_directory, precision="fp32").vlm, []
    encode = vlm.family.encode_images
    monkeypatch.setattr(vlm.family, "encode_images", lambda x: encoded.extend(x) or encode(x))
    prompt = RolloutNode.from_scene(vlm, world_dataset.scenes[2]).prompt
    uncached = vlm.compute_last_hidden_states([prompt])
    assert torch.equal(uncached, vlm.compute_last_hidden_states([prompt]))
    assert len(encoded) == len(prompt.images)
    monkeypatch.setattr(features, "MAX_CACHE_BYTES", 1)
    assert all(torch.equal(uncached, vlm.compute_last_hidden_states([prompt])) for _ in range(2))
    assert len(encoded) == 2 * len(prompt.images)


def test_trainable_vision_encoder_bypasses_feature_cache(tiny_model, world_dataset):
    vlm = tiny_model.vlm
    prompt = RolloutNode.from_scene(vlm, world_dataset.scenes[2]).prompt
    before = vlm.compute_last_hidden_states([prompt])
    vlm.family.vision_encoder.pos_embed.weight.data *= 2
    assert not torch.allclose(before, vlm.compute_last_hidden_states([prompt]))


def test_fused_lora_matches_peft(tiny_model_directory):
    torch.manual_seed(0)
    loaded = checkpoint.load(
        tiny_model_directory, finetuning_config=FinetuningConfig(lora_rank=2), precision="fp32"
    )
    layer = loaded.vlm.family.decoder.layers[0].mlp.up_proj
    torch.nn.init.normal_(layer.lora_B["default"].weight)
    inputs = torch.randn(1, 5, layer.in_features, device=loaded.vlm.device)
    assert type(layer).forward is not lora.Linear.forward
    torch.testing.assert_close(layer(inputs), lora.Linear.forward(layer, inputs))
    with loaded.adapter.disable_adapter():
        assert torch.equal(layer(inputs), layer.base_layer(inputs))


@torch.no_grad()
@needs_fbgemm
def test_fp16_packing_is_used_only_when_lossless():
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(512, 256, bias=False).requires_grad_(False), torch.randn(8, 512)
    linear.fuse_linear_layers(layer)

    def check_is_packed():
        torch.testing.assert_close(layer(inputs), inputs @ layer.weight.T, atol=5e-6, rtol=0)
        return linear._get_fp16_packed_weight(layer.weight) is not None

    assert not check_is_packed()
    layer.weight.data.copy_(layer.weight.bfloat16())
    assert check_is_packed()
    layer.weight.data *= -2
    assert check_is_packed()
    layer.weight.data[1:] += 1e-5
    layer.weight.data[0] *= 2
    assert not check_is_packed()


@torch.no_grad()
@needs_fbgemm
@pytest.mark.parametrize("update", ["load_state_dict", "replace_data", "merge", "unmerge"])
def test_packed_weight_is_invalidated_when_only_later_rows_change(update):
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(512, 256, bias=False), torch.randn(8, 512)
    # Multiples of 1/64 stay expected in float16 after a merge.
    layer.weight.copy_(torch.randint(-2, 3, (256, 512)) / 64)
    model = peft.get_peft_model(
        torch.nn.Sequential(layer), peft.LoraConfig(r=8, target_modules=["0"])
    )
    model.base_model.model[0].lora_A["default"].weight.fill_(1 / 64)
    model.base_model.model[0].lora_B["default"].weight[7, 0] = 1
    linear.fuse_linear_layers(model)
    if update == "unmerge":
        model.merge_adapter()
    old_output, packed = layer(inputs), linear._get_fp16_packed_weight(layer.weight)
    assert packed is not None
    assert linear._get_fp16_packed_weight(layer.weight) is packed

    weight = layer.weight.index_fill(0, torch.tensor(7), 1 / 64)
    if update == "load_state_dict":
        layer.load_state_dict({"weight": weight})
    elif update == "replace_data":
        layer.weight.data = weight
    else:
        getattr(model, f"{update}_adapter")()
    assert not torch.allclose(layer(inputs), old_output)
    torch.testing.assert_close(layer(inputs), inputs @ layer.weight.T, atol=5e-6, rtol=0)


@torch.inference_mode()
def test_linear_accepts_weights_without_a_version_counter():
    layer, inputs = torch.nn.Linear(512, 256, bias=False).requires_grad_(False), torch.randn(8, 512)
    linear.fuse_linear_layers(layer)
    torch.testing.assert_close(layer(inputs), inputs @ layer.weight.T)


def test_patch_projection_matches_conv3d(tiny_model):
    layer = tiny_model.vlm.family.vision_encoder.patch_embed.proj
    patches = torch.randn(5, 3, *layer.kernel_size, device=tiny_model.vlm.device)
    assert type(layer) is not torch.nn.Conv3d
    torch.testing.assert_close(layer(patches), torch.nn.Conv3d.forward(layer, patches).flatten(1))


@torch.no_grad()
@pytest.mark.parametrize("row_count", [0, 1, 8, 100])
def test_linear_matches_torch_for_any_row_count(tiny_model, row_count):
    layer = tiny_model.vlm.family.decoder.layers[0].mlp.up_proj
    inputs = torch.randn(1, row_count, layer.in_features, device=tiny_model.vlm.device)
    torch.testing.assert_close(layer(inputs), torch.nn.Linear.forward(layer, inputs))


def test_muon_matches_torch():
    def compute_updates(optimizer_class, **options):
        torch.manual_seed(0)
        weights = [torch.ones(shape, requires_grad=True) for shape in [(8, 24), (24, 8), (8, 24)]]
        optimizer = optimizer_class(weights, lr=0.1, weight_decay=0.1, **options)
        for _ in range(3):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            optimizer.step()
        return torch.cat([weight.flatten() - 1 for weight in weights])

    actual, expected = (
        compute_updates(Muon),
        compute_updates(torch.optim.Muon, adjust_lr_fn="match_rms_adamw"),
    )
    assert (actual - expected).norm() / expected.norm() < 0.02


@torch.no_grad()
def test_static_shape_forward_matches_reference(tiny_model, world_dataset, monkeypatch):
    run_eager_forward, shapes = decoding.Decoder.__call__, []

    def run_with_static_shapes(decoder, vlm, packed):
        if packed.images or packed.key_indices is not None:
            return run_eager_forward(decoder, vlm, packed)
        inputs = [torch.tensor(x, device=vlm.device) for x in decoding.build_static_inputs(packed)]
        shapes.append(tuple(x.shape for x in inputs))
        return decoding.run_static_forward(vlm, inputs, decoder._cache)

    monkeypatch.setattr(decoding.Decoder, "__call__", run_with_static_shapes)
    completions = sample_completions(tiny_model.vlm, world_dataset.scenes[:3], plan_count=3)
    assert_sampled_log_probs_match_reference(tiny_model.vlm, completions, 1e-3)
    assert len(shapes) > 5 * len(set(shapes))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@torch.no_grad()
def test_cuda_graphs_match_reference_after_weight_updates(tiny_model, world_dataset):
    vlm = tiny_model.vlm
    for seed in range(3):
        completions = sample_completions(
            vlm, world_dataset.scenes[seed : seed + 3], plan_count=4, seed=seed, cuda_graphs=True
        )
        assert_sampled_log_probs_match_reference(vlm, completions, 5e-3)
        for parameter in vlm.get_trainable_parameters():
            parameter += 0.01 * torch.randn_like(parameter)
    assert decoding._IDLE_DECODERS[vlm]._graphs
