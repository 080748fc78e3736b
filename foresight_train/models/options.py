"""Precision and sampling options, in a module that does not import torch."""

from typing import Literal

from pydantic import NonNegativeFloat, PositiveInt

from foresight_train.utils.config import Config

Precision = Literal["auto", "bf16", "fp32"]
"""The compute precision. `auto` is bf16 if the hardware supports it natively, else fp32."""


class Sampling(Config):
    """How completions are generated."""

    temperature: NonNegativeFloat = 1.0
    """The softmax temperature. 0 is greedy decoding."""
    constrained: bool = True
    """Use constrained decoding, so that each completion matches the plan or critique grammar."""
    max_tokens: PositiveInt = 256
    """Truncate a completion after this many sampled tokens. Forced tokens do not count."""
    cuda_graphs: bool = False
    """Experimental: on a GPU, replay decoding steps as CUDA graphs."""

    def __str__(self) -> str:
        mode = f"sampled at temperature {self.temperature:g}" if self.temperature else "greedy"
        return (
            f"Completions are {mode}, with {'' if self.constrained else 'un'}constrained decoding."
        )
