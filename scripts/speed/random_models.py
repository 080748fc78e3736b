"""Qwen3-VL with random weights, which runs at the speed of a trained one."""

from pathlib import Path

import torch
import transformers

from foresight_train.loop.format import EpisodeFormat
from foresight_train.models import checkpoint
from foresight_train.models.devices import get_default_device
from foresight_train.models.tiny import SPECIAL_TOKENS, build_random_qwen
from foresight_train.models.vlm import Vlm

_TEXT = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
_VISION = "hidden_size", "intermediate_size", "depth", "num_heads", "deepstack_visual_indexes"
SIZES = {
    "2b": ((151936, 2048, 6144, 28, 16), (1024, 4096, 24, 16, [5, 11, 17])),
    "100m": ((49408, 512, 2048, 12, 4), (384, 1536, 6, 6, [1, 3])),
}


def write_random_qwen(
    size: str, tokenizer_source: str, format: EpisodeFormat, output_directory: Path
) -> None:
    """Save a model of one of `SIZES`. SmolVLM's tokenizer, like Qwen's, has a token per digit."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        tokenizer_source,
        extra_special_tokens={"image_token": "<|image_pad|>"},
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
    )
    tokenizer.add_tokens(SPECIAL_TOKENS, special_tokens=True)
    transformers.logging.disable_progress_bar()
    text = dict(zip(_TEXT, SIZES[size][0], strict=True))
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]}
    text_extras = {"num_key_value_heads": text["num_attention_heads"] // 2, "rope_parameters": rope}
    vision = dict(zip(_VISION, SIZES[size][1], strict=True)) | {"temporal_patch_size": 2}
    with torch.device(get_default_device()):
        model, processor = build_random_qwen(tokenizer, text | text_extras, vision)
    loaded = checkpoint.LoadedModel(Vlm(model.bfloat16(), processor, format), None, size)
    checkpoint.save_checkpoint(loaded, output_directory)
