"""Reference computations: one sequence at a time, with the stock processor, attention and model."""

from contextlib import contextmanager

import torch

from foresight_train.loop.episode import Episode
from foresight_train.models.tree.attention import IMAGE_ATTENTION, TREE_ATTENTION
from foresight_train.models.tree.tokens import unpack_token_bitmasks


@contextmanager
def use_sdpa_attention(vlm):
    vlm.family.decoder.set_attn_implementation("sdpa")
    vlm.family.vision_encoder.set_attn_implementation("sdpa")
    yield
    vlm.family.vision_encoder.set_attn_implementation(IMAGE_ATTENTION)
    vlm.family.decoder.set_attn_implementation(TREE_ATTENTION)


def encode_reference_chat(vlm, episode, add_generation_prompt=False):
    """Encode the turns of `episode` with the processor, and optionally the next prompt."""
    replay = Episode(episode.history, episode.goal, episode.format, episode.refinements)
    chat, images = [], []
    for turn in [*episode.turns, None] if add_generation_prompt else episode.turns:
        for message in replay.build_next_messages():
            images += [image.render_pixels().copy() for image in message.images]
            content = [{"type": "image"}] * len(message.images)
            content.append({"type": "text", "text": message.text})
            chat.append({"role": message.role, "content": content})
        if turn:
            chat.append({"role": "assistant", "content": [{"type": "text", "text": turn.text}]})
            replay = replay.with_completion(turn.text)
    text = vlm.processor.apply_chat_template(chat, add_generation_prompt=add_generation_prompt)
    text = text if add_generation_prompt else text.removesuffix("\n")
    return vlm.processor(text=[text], images=[images], return_tensors="pt").to(vlm.device)


def compute_reference_log_probs(vlm, completion, temperature):
    """Score the sampled token ids, since tokenizing the text again may give different ones."""
    node = completion.node
    input_ids = torch.tensor([node.get_full_token_ids()], device=vlm.device)
    images = [image.render_pixels().copy() for n in node.get_path_from_root() for image in n.images]
    inputs = vlm.processor.image_processor(images=[images], return_tensors="pt").to(vlm.device)
    if "mm_token_type_ids" in vlm.processor.model_input_names:
        inputs["mm_token_type_ids"] = (input_ids == vlm.model.config.image_token_id).int()
    indices = torch.tensor(completion.loss_token_indices) + input_ids.shape[1] - len(node.token_ids)
    with use_sdpa_attention(vlm):
        logits = vlm.model(input_ids=input_ids, **inputs).logits[0, indices - 1] / temperature
    mask = unpack_token_bitmasks(completion.token_bitmasks, vlm.vocab_size)
    log_probs = logits.masked_fill(torch.tensor(~mask, device=vlm.device), -torch.inf).log_softmax(
        -1
    )
    return log_probs[range(len(indices)), input_ids[0, indices]]


def pop_flat_gradient(module):
    parameters = [p for p in module.parameters() if p.requires_grad]
    gradient = torch.cat([p.grad.flatten() for p in parameters if p.grad is not None])
    module.zero_grad()
    return gradient


def assert_gradients_close(actual, expected):
    assert expected.norm() > 0
    assert (actual - expected).norm() / expected.norm() < 1e-3
