"""A backend wrapper that generates no completion twice.

Cache files outlive releases, so the keys and values below are a stored format.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import cast

from foresight_train.models.backends.base import (
    Completion,
    GenerateFunction,
    GenerationBackend,
    GenerationRequest,
)
from foresight_train.models.backends.cache import CompletionCache


def compute_cache_key(*content: object) -> str:
    """Return the SHA-256 digest of `repr(content)`."""
    return hashlib.sha256(repr(content).encode()).hexdigest()


def _encode_value(request: GenerationRequest, completion: Completion) -> str:
    return json.dumps(completion[:3]) if request.episode else completion.text


class CachedBackend(GenerationBackend):
    """Reads completions from `cache`, and sends only the misses to `backend`."""

    def __init__(self, backend: GenerationBackend, cache: CompletionCache) -> None:
        super().__init__(backend.sampling, backend.format)
        self._backend, self._cache = backend, cache
        self.miss_count = 0

    @property
    def fingerprint(self) -> str:
        return self._backend.fingerprint

    def _get_key(self, request: GenerationRequest) -> str:
        if not (episode := request.episode):
            assert request.name, "A labeling request needs its cache key as its name."
            return request.name
        scene = [frame.id for frame in episode.history], episode.goal
        texts = [turn.text for turn in episode.turns]
        seed, sample_index = cast(list[int], request.seed.entropy)[0], request.seed.spawn_key[0]
        return compute_cache_key(self.fingerprint, scene, texts, request.name, seed, sample_index)

    def _store_completion(self, key: str, request: GenerationRequest, result: Completion) -> None:
        self._cache.update({key: _encode_value(request, result)})

    @contextmanager
    def open_session(self) -> Iterator[GenerateFunction]:
        """The wrapped backend's session, and so its model, starts only at the first cache miss."""

        def generate(requests: Sequence[GenerationRequest]) -> list[Completion]:
            pairs = [(self._get_key(request), request) for request in requests]
            values = {key: text for key, _ in pairs if (text := self._cache.get(key)) is not None}
            misses = {
                key: replace(request, on_completion=partial(self._store_completion, key, request))
                for key, request in pairs
                if key not in values
            }
            if misses:
                completions = get_session()(list(misses.values()))
                encoded = map(_encode_value, misses.values(), completions, strict=True)
                values |= (new_values := dict(zip(misses, encoded, strict=True)))
                self._cache.update(new_values)
                self.miss_count += len(misses)
            return [
                Completion(*json.loads(values[key])) if request.episode else Completion(values[key])
                for key, request in pairs
            ]

        with ExitStack() as stack:
            get_session = cache(lambda: stack.enter_context(self._backend.open_session()))
            yield generate

    def generate(self, requests: Sequence[GenerationRequest]) -> list[Completion]:
        with self.open_session() as generate:
            return generate(requests)
