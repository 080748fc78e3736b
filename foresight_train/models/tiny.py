"""A small, randomly initialized Qwen3-VL, with which the demo and tests run the real code path."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
import transformers
from pydantic import PositiveInt
from tokenizers.pre_tokenizers import ByteLevel

from foresight_train.loop.format import EpisodeFormat
from foresight_train.models.checkpoint import LoadedModel, resolve_dtype
from foresight_train.models.devices import get_default_device
from foresight_train.models.memory import configure_allocator
from foresight_train.models.options import Precision
from foresight_train.models.vlm import Vlm
from foresight_train.utils.config import Config

_VISION_TOKENS = {
    "vision_start": "<|vision_start|>",
    "vision_end": "<|vision_end|>",
    "image": "<|image_pad|>",
    "video": "<|video_pad|>",
}
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *_VISION_TOKENS.values()]
_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' }}"
    "{% for part in message.content %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}"
    "{{ '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_NUM_BINS = 100
_NUMBERS = [f"{step / _NUM_BINS:.2f}" for step in range(_NUM_BINS + 1)]
# One token for each coordinate with its punctuation: x, y, a plan's last y, a single point's y.
_COORDINATES = [list(map(pattern.format, _NUMBERS)) for pattern in ("[{},", "{}],", "{}]]", "{}]")]
_MAX_WORD_TOKENS = 1000
_HEAD_SIZE = 32


class TinyModelConfig(Config):
    """The size of the tiny model."""

    heads: PositiveInt = 4
    """Attention heads in the language model. Its hidden size is 32 x `heads`."""
    layers: PositiveInt = 3
    """Transformer layers in the language model."""
    vision_heads: PositiveInt = 2
    """Attention heads in the vision encoder. Its hidden size is 32 x `vision_heads`."""
    vision_layers: PositiveInt = 1
    """Transformer layers in the vision encoder."""


def _build_tokenizer(format: EpisodeFormat, texts: Iterable[str]) -> Any:
    """Build a byte-level tokenizer with added coordinates, prompt literals and common words."""
    vocabulary = [*sorted(ByteLevel.alphabet()), *SPECIAL_TOKENS]
    tokenizer = transformers.Qwen2Tokenizer(
        vocab={token: index for index, token in enumerate(vocabulary)},
        merges=[],
        eos_token="<|im_end|>",
        extra_special_tokens=SPECIAL_TOKENS,
    )
    prompts = format.prompts.model_dump().values()
    literals = [part.rstrip(" ") for prompt in prompts for part in re.split(r"\$\w+", prompt)]
    literals += ["system\n", "user\n", "assistant\n", '{"trajectory":[', '"}', "fix>", "</fix> "]
    # The verdict starts a token, because the grammar forces the preceding text separately.
    literals += ['{"verdict":', '1,"reason":"good"}', '0,"reason":"<fix>']
    word_counts = Counter(word for text in texts for word in re.findall(r" ?[^\W\d]+", text))
    tokens = [token for variant in _COORDINATES for token in variant]
    tokens += literals + [word for word, _ in word_counts.most_common(_MAX_WORD_TOKENS)]
    tokenizer.add_tokens([token for token in dict.fromkeys(tokens) if len(token) > 1])
    return tokenizer


@torch.no_grad()
def _initialize_coordinate_embeddings(embeddings: torch.Tensor, tokenizer: Any) -> None:
    """Give nearby coordinates similar embeddings, as pretraining does."""
    width = embeddings.shape[1]
    values = torch.linspace(0, 1, _NUM_BINS + 1)[:, None]
    x_waves, y_waves = (
        torch.cos(values * torch.randn(width) * 14 + torch.rand(width) * 2 * math.pi) for _ in "xy"
    )
    for tokens, waves in zip(_COORDINATES, (x_waves, y_waves, y_waves, y_waves), strict=True):
        token_ids = tokenizer.convert_tokens_to_ids(tokens)
        embeddings[token_ids] = 0.1 * waves + 0.04 * torch.randn(width)


def build_random_qwen(
    tokenizer: Any, text_config: dict[str, Any], vision_config: dict[str, Any]
) -> tuple[Any, Any]:
    """Return a randomly initialized Qwen3-VL and its processor.

    Args:
        tokenizer: It must contain `SPECIAL_TOKENS`.
        text_config: Fields of `Qwen3VLTextConfig`.
        vision_config: Fields of `Qwen3VLVisionConfig`.
    """
    token_ids = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    config = transformers.Qwen3VLConfig(
        text_config=text_config | token_ids,
        vision_config=vision_config | {"out_hidden_size": text_config["hidden_size"]},
        tie_word_embeddings=True,
        **{f"{k}_token_id": tokenizer.convert_tokens_to_ids(v) for k, v in _VISION_TOKENS.items()},
    )
    image_processor = transformers.Qwen2VLImageProcessor(
        patch_size=16,
        temporal_patch_size=vision_config["temporal_patch_size"],
        image_mean=[0.5] * 3,
        image_std=[0.25] * 3,
    )
    components = image_processor, tokenizer, transformers.Qwen3VLVideoProcessor()
    processor = transformers.Qwen3VLProcessor(*components, chat_template=_CHAT_TEMPLATE)
    return transformers.Qwen3VLForConditionalGeneration(config), processor


def build_tiny_model(
    format: EpisodeFormat,
    texts: Iterable[str],
    config: TinyModelConfig,
    precision: Precision = "fp32",
    seed: int = 0,
) -> LoadedModel:
    """Build a trainable tiny model. The common words of `texts` (goals, critiques) get tokens."""
    configure_allocator()
    transformers.logging.disable_progress_bar()
    tokenizer = _build_tokenizer(format, texts)
    width = config.heads * _HEAD_SIZE
    vision_width = config.vision_heads * _HEAD_SIZE
    text_config = {
        "vocab_size": len(tokenizer),
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.heads,
        "head_dim": _HEAD_SIZE,
        "initializer_range": 0.05,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [6, 5, 5]},
    }
    vision_config = {
        "depth": config.vision_layers,
        "hidden_size": vision_width,
        "intermediate_size": 2 * vision_width,
        "num_heads": config.vision_heads,
        "temporal_patch_size": 1,
        "num_position_embeddings": 100,
        "deepstack_visual_indexes": [0],
    }
    torch.manual_seed(seed)
    model, processor = build_random_qwen(tokenizer, text_config, vision_config)
    _initialize_coordinate_embeddings(model.get_input_embeddings().weight, tokenizer)
    torch.nn.init.normal_(model.model.visual.pos_embed.weight, std=0.3)
    vlm = Vlm(model.to(get_default_device()), processor, format, resolve_dtype(precision))
    return LoadedModel(vlm, adapter=None, base="tiny")
