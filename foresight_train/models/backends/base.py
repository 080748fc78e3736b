"""The generation protocol, through which every stage gets text from a model."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

from numpy.random import SeedSequence

from foresight_train.loop.episode import Episode
from foresight_train.loop.format import EpisodeFormat
from foresight_train.loop.messages import Message
from foresight_train.models.options import Sampling
from foresight_train.models.tree.tokens import TokenizedCompletion, TokenNode


class Completion(NamedTuple):
    """A backend's response to one request."""

    text: str
    token_count: int = 0
    """Generated tokens, including those that the grammar forced. 0 means unknown."""
    seconds: float = 0.0
    """The batch's generation time divided by its size."""
    tokens: TokenizedCompletion | None = None
    """The sampled ids and log-probabilities, if the request had a tokenized `prompt`."""


@dataclass(frozen=True, eq=False)
class GenerationRequest:
    """A chat to continue with one assistant message."""

    messages: Sequence[Message]
    """The whole chat, in the backend's `format`."""
    pattern: str
    """A regular expression for a well-formed completion, for constrained decoding."""
    seed: SeedSequence
    """The request's own seed, so that its completion does not depend on the rest of the batch."""
    deadline: float = math.inf
    """The `time.monotonic()` value after which the backend may truncate the completion."""
    episode: Episode | None = None
    """The episode that the completion continues. It is None for a labeling request."""
    name: str = ""
    """The scene id of an episode, or the cache key of a labeling request."""
    prompt: TokenNode | None = None
    """`messages` as token ids. Training sets it, so that a turn continues the sampled ids."""
    on_completion: Callable[[Completion], None] | None = None
    """A backend may call this as soon as the completion exists, to protect it from a crash."""


GenerateFunction = Callable[[Sequence[GenerationRequest]], list[Completion]]


class GenerationBackend(ABC):
    """Generates completions. A subclass implements `fingerprint` and `generate`.

    Args:
        sampling: The temperature, the token limit, and whether decoding is constrained.
        format: The prompts and the image size with which requests are built.
    """

    def __init__(self, sampling: Sampling, format: EpisodeFormat) -> None:
        self.sampling, self.format = sampling, format

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Everything that determines a completion other than its request. Caches key on it."""

    @abstractmethod
    def generate(self, requests: Sequence[GenerationRequest]) -> list[Completion]:
        """Return one completion for each request, in the same order."""

    def open_session(self) -> AbstractContextManager[GenerateFunction]:
        """Yield a generate function for the turns of one batch, which may share a KV cache."""
        return nullcontext(self.generate)


def add_latency(completions: Sequence[Completion], start_time: float) -> list[Completion]:
    """Divide the time since the `time.monotonic()` value `start_time` among `completions`."""
    seconds = (time.monotonic() - start_time) / len(completions)
    return [completion._replace(seconds=seconds) for completion in completions]
