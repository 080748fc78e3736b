"""vLLM in this process, for a checkpoint with full weights."""

import os
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

from foresight_train.loop.format import EpisodeFormat
from foresight_train.models.backends.base import (
    Completion,
    GenerateFunction,
    GenerationBackend,
    GenerationRequest,
    add_latency,
)
from foresight_train.models.backends.endpoint import to_openai_message
from foresight_train.models.options import Sampling
from foresight_train.utils.errors import require_extra
from foresight_train.utils.files import compute_model_fingerprint

_MAX_MODEL_LENGTH = 8192


class VllmBackend(GenerationBackend):
    """Generates with `vllm.LLM`, which starts at the first session."""

    def __init__(self, source: str, sampling: Sampling, format: EpisodeFormat) -> None:
        require_extra("vllm")
        super().__init__(sampling, format)
        self._source = source

    @cached_property
    def fingerprint(self) -> str:
        return repr(("vllm", compute_model_fingerprint(self._source), self.sampling, self.format))

    @cached_property
    def _engine(self) -> Any:
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
        from vllm import LLM

        return LLM(model=self._source, max_model_len=_MAX_MODEL_LENGTH, enable_prefix_caching=True)

    def _build_sampling_params(self, request: GenerationRequest) -> Any:
        from vllm.sampling_params import SamplingParams, StructuredOutputsParams

        # Some chat templates put a space before the completion.
        constraint = StructuredOutputsParams(regex=f" ?{request.pattern}")
        return SamplingParams(
            temperature=self.sampling.temperature,
            max_tokens=self.sampling.max_tokens,
            seed=int(request.seed.generate_state(1)[0]),
            structured_outputs=constraint if self.sampling.constrained else None,
        )

    def generate(self, requests: Sequence[GenerationRequest]) -> list[Completion]:
        start_time = time.monotonic()
        results = self._engine.chat(
            messages=[list(map(to_openai_message, request.messages)) for request in requests],
            sampling_params=list(map(self._build_sampling_params, requests)),
            use_tqdm=False,
        )
        outputs = (result.outputs[0] for result in results)
        completions = [Completion(o.text.lstrip(), len(o.token_ids)) for o in outputs]
        return add_latency(completions, start_time)

    def open_session(self) -> AbstractContextManager[GenerateFunction]:
        _ = self._engine  # Loading must not count toward a request's deadline or latency.
        return super().open_session()
