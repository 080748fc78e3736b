"""Selecting the trainable parameters: a LoRA adapter or the full weights."""

from typing import Any

import peft
from pydantic import NonNegativeInt, PositiveInt

from foresight_train.models.families import get_family
from foresight_train.utils.config import Config


class FinetuningConfig(Config):
    """Which parameters train. With LoRA, a checkpoint's existing adapter continues training."""

    lora_rank: NonNegativeInt = 32
    """The rank of a new LoRA adapter. 0 trains the full weights, after merging any adapter."""
    lora_alpha: PositiveInt = 32
    """A new adapter's output is scaled by `lora_alpha / lora_rank`."""
    train_vision: bool = False
    """Also train the vision encoder. It applies only when `lora_rank` is 0."""
    activation_checkpointing: bool = False
    """Recompute the language model's layers in the backward pass, to save memory."""


def configure_trainable_parameters(model: Any, config: FinetuningConfig) -> Any:
    """Make `model` trainable in place. Return its `PeftModel`, or None for full fine-tuning."""
    family = get_family(model.config.model_type)
    if config.lora_rank:
        targets, rank, alpha = family.lora_target_regex, config.lora_rank, config.lora_alpha
        lora_config = peft.LoraConfig(target_modules=targets, r=rank, lora_alpha=alpha)
        return peft.get_peft_model(model, lora_config)
    model.requires_grad_(True)
    getattr(model.model, family.vision_encoder_attribute).requires_grad_(config.train_vision)
    return None
