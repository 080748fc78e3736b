"""Constrained decoding: restricting a completion to a regular expression with llguidance."""

from functools import cache
from weakref import WeakKeyDictionary

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from foresight_train.models.vlm import Vlm


class GrammarCache:
    """The regular expressions that have been compiled for one model's tokenizer."""

    def __init__(self, vlm: Vlm) -> None:
        self._prefix = vlm.chat_encoder.completion_prefix
        self._tokenizer = LLTokenizer(
            vlm.processor.tokenizer.backend_tokenizer.to_str(),
            n_vocab=vlm.vocab_size,
            eos_token=vlm.chat_encoder.eos_token_id,
        )
        self._get_matcher = cache(self._compile_pattern)

    def _compile_pattern(self, pattern: str) -> LLMatcher:
        return LLMatcher(self._tokenizer, LLMatcher.grammar_from_regex(self._prefix + pattern))

    def create_constraint(self, pattern: str) -> GrammarConstraint:
        """Return a constraint at the start of the regular expression `pattern`."""
        return GrammarConstraint(self._get_matcher(pattern).deep_copy(), self._tokenizer.eos_token)


class GrammarConstraint:
    """The parser state of one completion."""

    def __init__(self, matcher: LLMatcher, eos_token_id: int) -> None:
        self._matcher = matcher
        self._eos_token_id = eos_token_id

    def compute_token_bitmask(self) -> NDArray[np.uint8]:
        """Return one little-endian bit for each token id, set if that token may come next."""
        return np.frombuffer(self._matcher.compute_bitmask(), np.uint8)

    def consume_tokens(self, token_ids: list[int]) -> list[int]:
        """Advance past `token_ids`. Return the forced tokens that follow, with EOS at the end."""
        matcher = self._matcher
        matcher.consume_tokens(token_ids)
        forced = matcher.compute_ff_tokens()
        matcher.consume_tokens(forced)
        if matcher.is_error():
            raise RuntimeError(f"The completion violates its grammar: {matcher.get_error()}")
        return [*forced, self._eos_token_id] if matcher.is_accepting() else forced


_GRAMMAR_CACHES: WeakKeyDictionary[Vlm, GrammarCache] = WeakKeyDictionary()


def get_grammar_cache(vlm: Vlm) -> GrammarCache:
    """Return the cache of `vlm`, creating it on first use."""
    if vlm not in _GRAMMAR_CACHES:
        _GRAMMAR_CACHES[vlm] = GrammarCache(vlm)
    return _GRAMMAR_CACHES[vlm]
