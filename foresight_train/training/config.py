"""The hyperparameters, batch order and AdamW set-up that all training engines share."""

import math
import re
from collections.abc import Callable, Container, Iterator, Sequence
from functools import cache
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.random import SeedSequence
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from foresight_train.utils.config import Config
from foresight_train.utils.errors import InputError

_FINAL_NORM_REGEX = re.compile(r"_model\.norm\.weight$")


class TrainingConfig(Config):
    """The optimization hyperparameters of one trainer."""

    steps: PositiveInt = 1000
    """The number of optimizer steps."""
    batch_size: PositiveInt = 16
    """Scenes per step, over all ranks."""
    micro_batch_tokens: PositiveInt = 4096
    """Tokens per forward pass. It bounds memory and does not change the result."""
    zero: int = Field(0, ge=0, le=3)
    """DeepSpeed's ZeRO stage, used with more than one rank. 0 does not use DeepSpeed."""
    optimiser: Literal["adamw", "muon"] = "adamw"
    """`muon` uses Muon for the hidden weight matrices, and AdamW for the other parameters."""
    learning_rate: PositiveFloat = 2e-4
    """The learning rate before the warmup and decay factors are applied."""
    norm_rate_factor: PositiveFloat = 1.0
    """The learning rate multiplier of the language model's final norm, which scales the logits."""
    ramp: float = Field(0.05, ge=0, le=1)
    """The warmup ratio: the fraction of `steps` over which the learning rate rises linearly."""
    decay: Literal["cosine", "none"] = "cosine"
    """The learning rate schedule: cosine decay to 0 over all `steps`, or constant."""
    weight_decay: NonNegativeFloat = 0.01
    """The decoupled weight decay of every trainable parameter."""
    gradient_clip: PositiveFloat = 1.0
    """The maximum global gradient norm."""

    @model_validator(mode="after")
    def _check_sharding(self) -> Self:
        if self.zero and self.optimiser == "muon":
            raise ValueError(f"zero={self.zero} needs optimiser=adamw: muon needs whole matrices")
        return self

    def compute_learning_rate(self, step: int) -> float:
        """Return the learning rate of the 0-based optimizer `step`.

        Warmup multiplies the decay instead of preceding it, and its first step is above 0.
        """
        warmup = _get_schedule("constant_with_warmup", self.ramp * self.steps, self.steps)
        decay = _get_schedule("cosine" if self.decay == "cosine" else "constant", 0, self.steps)
        return self.learning_rate * warmup(step + 1) * decay(step)


@cache
def _get_schedule(name: str, warmup_steps: float, steps: int) -> Callable[[int], float]:
    """Return a transformers schedule as a function of the step, which any engine can apply."""
    from transformers import get_scheduler

    return get_scheduler(name, torch.optim.SGD([torch.zeros(1)]), warmup_steps, steps).lr_lambdas[0]


def iter_shuffled_batches[T](
    items: Sequence[T], config: TrainingConfig, rng: np.random.Generator
) -> Iterator[list[T]]:
    """Yield `config.steps` batches of `items`, which are reshuffled for each epoch."""
    batch_size = min(config.batch_size, len(items))
    queue: list[int] = []
    for _ in range(config.steps):
        if len(queue) < batch_size:
            queue = rng.permutation(len(items)).tolist() + queue
        yield [items[queue.pop()] for _ in range(batch_size)]


def iter_seeded_batches[T](
    items: Sequence[T], config: TrainingConfig, seed: int
) -> Iterator[list[tuple[T, SeedSequence]]]:
    """Yield shuffled batches in which each item is paired with an independent sampling seed."""
    seeds = SeedSequence(seed)
    for batch in iter_shuffled_batches(items, config, np.random.default_rng(seed)):
        yield list(zip(batch, seeds.spawn(len(batch)), strict=True))


def create_adamw(
    module: nn.Module, config: TrainingConfig, excluded: Container[Tensor] = frozenset()
) -> torch.optim.AdamW:
    """Create AdamW for the trainable parameters of `module` that are not in `excluded`.

    The "factor" of each parameter group multiplies the scheduled learning rate.
    """
    by_factor: dict[float, list[nn.Parameter]] = {}
    for name, parameter in module.named_parameters():
        if parameter.requires_grad and parameter not in excluded:
            factor = config.norm_rate_factor if _FINAL_NORM_REGEX.search(name) else 1.0
            by_factor.setdefault(factor, []).append(parameter)
    groups: list[dict[str, Any]] = [
        {"params": parameters, "factor": factor, "lr": factor * config.learning_rate}
        for factor, parameters in by_factor.items()
    ]
    return torch.optim.AdamW(
        groups, betas=(0.9, 0.98), weight_decay=config.weight_decay, fused=True
    )


def check_finite_metrics(step: int, *values: float) -> None:
    """Raise `InputError` if any of `values` (the loss, the gradient norm) is NaN or infinite."""
    if not all(map(math.isfinite, values)):
        raise InputError(
            f"Training diverged at step {step}: the loss or its gradient is not finite, and the "
            "step was not saved. Try a lower learning_rate."
        )
