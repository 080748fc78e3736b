"""A model in this process, which keeps one KV cache through all the turns of a batch."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from pathlib import Path

from foresight_train.loop.format import EpisodeFormat
from foresight_train.loop.messages import Message
from foresight_train.models import checkpoint
from foresight_train.models.backends.base import (
    Completion,
    GenerateFunction,
    GenerationBackend,
    GenerationRequest,
    add_latency,
)
from foresight_train.models.options import Precision, Sampling
from foresight_train.models.tree.sampler import SamplingRequest, TreeSampler, open_sampler
from foresight_train.models.tree.tokens import TokenNode
from foresight_train.models.vlm import Vlm
from foresight_train.utils.files import compute_model_fingerprint


class _Session:
    """Tokenizes chats into prefix trees, so that equal prefixes share their KV cache entries."""

    def __init__(self, vlm: Vlm, sampler: TreeSampler) -> None:
        self._encoder, self._image_size = vlm.chat_encoder, vlm.format.image_size
        self._sampler = sampler
        self._nodes: dict[tuple[TokenNode | None, tuple[Message, ...]], TokenNode] = {}

    def _encode_messages(self, parent: TokenNode | None, messages: Sequence[Message]) -> TokenNode:
        if parent and messages[0].role == "assistant":
            return self._encoder.encode_completion(messages[0].text, parent).node
        resized = [
            replace(m, images=tuple(replace(image, size=self._image_size) for image in m.images))
            for m in messages
        ]
        return self._encoder.encode_prompt(resized, parent)

    def _encode_chat(self, messages: Sequence[Message]) -> TokenNode:
        node = None
        for _, group in groupby(messages, lambda message: message.role == "assistant"):
            if (key := (node, tuple(group))) not in self._nodes:
                self._nodes[key] = self._encode_messages(*key)
            node = self._nodes[key]
        assert node is not None
        return node

    def generate(self, requests: Sequence[GenerationRequest]) -> list[Completion]:
        start_time, completions = time.monotonic(), []
        encoded = [
            SamplingRequest(
                r.prompt or self._encode_chat(r.messages), r.pattern, r.seed, r.deadline
            )
            for r in requests
        ]
        sampled = self._sampler.sample_completions(encoded)
        for request, tokens in zip(requests, sampled, strict=True):
            text, node = self._encoder.decode_completion(tokens), tokens.node
            # The next turn continues the sampled ids, which re-encoding the text may not give.
            self._nodes.setdefault((node.parent, (Message("assistant", text),)), node)
            completion = Completion(text, len(node.token_ids))
            completions.append(completion._replace(tokens=tokens) if request.prompt else completion)
        return add_latency(completions, start_time)


class LocalBackend(GenerationBackend):
    """Samples with the prefix-tree sampler.

    Args:
        model: A loaded model, or a checkpoint, directory or hub name to load on first use.
        format: The format for a model that has none of its own.
    """

    def __init__(
        self,
        model: Vlm | str | Path,
        sampling: Sampling,
        format: EpisodeFormat | None = None,
        precision: Precision = "auto",
    ) -> None:
        self._model, self._default_format, self._precision = model, format, precision
        if isinstance(model, Vlm):
            super().__init__(sampling, model.format)
        else:
            super().__init__(sampling, checkpoint.resolve_format(model, format))

    @cached_property
    def fingerprint(self) -> str:
        if isinstance(self._model, Vlm):
            raise TypeError("A loaded model has no fingerprint, because its weights can change.")
        weights = compute_model_fingerprint(self._model)
        dtype = checkpoint.resolve_dtype(self._precision)
        return repr((weights, self.sampling, self._default_format, dtype))

    @cached_property
    def vlm(self) -> Vlm:
        """The loaded model."""
        if isinstance(self._model, Vlm):
            return self._model
        vlm = checkpoint.load(self._model, self.format, precision=self._precision).vlm
        vlm.prepare_decoding()
        return vlm

    @contextmanager
    def open_session(self) -> Iterator[GenerateFunction]:
        with open_sampler(self.vlm, self.sampling) as sampler:
            yield _Session(self.vlm, sampler).generate

    def generate(self, requests: Sequence[GenerationRequest]) -> list[Completion]:
        with self.open_session() as generate:
            return generate(requests)
