"""Sampling completions over several turns from one KV cache of their shared prefixes."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from foresight_train.models.options import Sampling
from foresight_train.models.tree.decoding import Decoder, acquire_decoder
from foresight_train.models.tree.grammar import GrammarConstraint, get_grammar_cache
from foresight_train.models.tree.tokens import TokenizedCompletion, TokenNode
from foresight_train.models.vlm import Vlm


@dataclass(frozen=True)
class SamplingRequest:
    """A request for one completion of `prompt`."""

    prompt: TokenNode
    regex: str
    """The completion's grammar, used if `Sampling.constrained` is set."""
    seed: np.random.SeedSequence
    """Seeds this completion alone, so that it does not depend on the rest of the batch."""
    deadline: float = math.inf
    """The `time.monotonic()` value after which the completion is truncated."""


@dataclass
class _SequenceState:
    completion: TokenizedCompletion
    rng: np.random.Generator
    constraint: GrammarConstraint | None
    deadline: float

    def append_tokens(self, token_ids: list[int]) -> None:
        """Also append the tokens that the grammar forces next. They share one forward pass."""
        forced_ids = self.constraint.consume_tokens(token_ids) if self.constraint else []
        self.completion.node.token_ids += token_ids + forced_ids


class TreeSampler:
    """Samples completions for one batch of scenes from a shared KV cache.

    An optimizer step invalidates the cache. Use `open_sampler` to create one.
    """

    def __init__(self, vlm: Vlm, sampling: Sampling, decoder: Decoder) -> None:
        self._vlm = vlm
        self._sampling = sampling
        self._packer = vlm.create_packer(incremental=True)
        self._decoder = decoder

    @torch.no_grad()
    def sample_completions(self, requests: Sequence[SamplingRequest]) -> list[TokenizedCompletion]:
        """Return one completion per request. All requests for a prompt must be in one call."""
        sequences = running = list(map(self._start_sequence, requests))
        # Within one autocast block, the trainable weights are cast once for all steps.
        with self._vlm.autocast():
            while running := list(filter(self._is_running, running)):
                self._run_decoding_step(running)
        return [sequence.completion for sequence in sequences]

    def _run_decoding_step(self, sequences: Sequence[_SequenceState]) -> None:
        hidden = self._compute_hidden_states(sequences)  # On a GPU, this overlaps with the masks.
        bitmasks = [s.constraint.compute_token_bitmask() for s in sequences if s.constraint]
        temperature = self._sampling.temperature or 1.0
        log_probs, token_ids = self._vlm.compute_next_token_log_probs(hidden, bitmasks, temperature)
        columns = self._sample_columns(log_probs, sequences)
        tokens, token_log_probs = token_ids[columns].tolist(), log_probs.gather(1, columns).tolist()
        for index, (token, log_prob) in enumerate(zip(tokens, token_log_probs, strict=True)):
            completion = sequences[index].completion
            completion.loss_token_indices.append(len(completion.node.token_ids))
            completion.log_probs += log_prob
            completion.token_bitmasks += bitmasks[index : index + 1]
            sequences[index].append_tokens(token)

    def _start_sequence(self, request: SamplingRequest) -> _SequenceState:
        constraint, rng = None, np.random.default_rng(request.seed)
        if self._sampling.constrained:
            constraint = get_grammar_cache(self._vlm).create_constraint(request.regex)
        completion = TokenizedCompletion(TokenNode([], request.prompt), [])
        sequence = _SequenceState(completion, rng, constraint, request.deadline)
        sequence.append_tokens([])
        return sequence

    def _is_running(self, sequence: _SequenceState) -> bool:
        return (
            sequence.completion.node.token_ids[-1:] != [self._vlm.chat_encoder.eos_token_id]
            and len(sequence.completion.loss_token_indices) < self._sampling.max_tokens
            and time.monotonic() <= sequence.deadline
        )

    def _compute_hidden_states(self, sequences: Sequence[_SequenceState]) -> Tensor:
        """Return the [sequences, hidden] states from which the next tokens are sampled."""
        nodes = [sequence.completion.node for sequence in sequences]
        leaves = [node if node.token_ids or node.parent is None else node.parent for node in nodes]
        packed = self._packer.pack_nodes(leaves)
        indices = torch.tensor([packed.node_spans[n][-1] for n in leaves], device=self._vlm.device)
        return self._decoder(self._vlm, packed)[indices]

    def _sample_columns(self, log_probs: Tensor, sequences: Sequence[_SequenceState]) -> Tensor:
        if not self._sampling.temperature:
            return log_probs.argmax(-1, keepdim=True)
        # Inverse-CDF sampling takes one draw per token, so two models with the same seed diverge
        # only where their distributions differ.
        cdf = log_probs.exp().cumsum(-1, dtype=torch.float64)
        uniforms = cdf.new_tensor([[1 - sequence.rng.random()] for sequence in sequences])
        return torch.searchsorted(cdf, uniforms * cdf[:, -1:])


@contextmanager
def open_sampler(vlm: Vlm, sampling: Sampling) -> Iterator[TreeSampler]:
    """Yield a sampler for one batch of scenes. The weights must not change inside the block."""
    with acquire_decoder(vlm, sampling.cuda_graphs) as decoder:
        yield TreeSampler(vlm, sampling, decoder)
