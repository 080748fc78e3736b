"""HTTP transport to an OpenAI-compatible chat endpoint: rate limits, retries and key handling."""

import os
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from foresight_train.models.backends.base import Completion
from foresight_train.utils.config import Config
from foresight_train.utils.errors import InputError, require_extra
from foresight_train.utils.logging import track_progress

DEFAULT_KEY_VARIABLE = "FORESIGHT_API_KEY"
_MAX_CONSECUTIVE_FAILURES = 8
_FATAL_STATUS_CODES = 401, 403, 404


class EndpointConfig(Config):
    """An OpenAI-compatible endpoint, such as vLLM's or Gemini's, and the limits on its use."""

    url: str
    """The part of the URL before /chat/completions."""
    model: str
    """The model's name at the endpoint."""
    key_variable: str = DEFAULT_KEY_VARIABLE
    """The environment variable that holds the API key."""
    concurrency: int = Field(8, ge=1, le=256)
    """The maximum number of requests in flight."""
    requests_per_minute: PositiveFloat = 300
    """The rate limit, which includes retries."""
    timeout: PositiveFloat = 120
    """Seconds to wait for one request."""
    retries: NonNegativeInt = 5
    """The maximum number of retries of one request."""
    max_tokens: PositiveInt = 2048
    """The token limit of one completion, which includes a reasoning model's thinking."""

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or parts.query or "@" in parts.netloc:
            raise ValueError("it must be http(s)://HOST/PATH, with any key in the environment")
        return url.rstrip("/")


class _RateLimiter:
    """Spaces out all HTTP requests, including the openai client's retries."""

    def __init__(self, requests_per_minute: float) -> None:
        self._interval = 60 / requests_per_minute
        self._next_time = 0.0
        self._lock = threading.Lock()
        self.stop_event = threading.Event()

    def wait_for_slot(self, _request: object) -> None:
        from openai import OpenAIError

        with self._lock:
            now = time.monotonic()
            slot_time = max(now, self._next_time)
            self._next_time = slot_time + self._interval
        if self.stop_event.wait(slot_time - now):
            raise OpenAIError("stopped")


class EndpointClient:
    """Sends chat requests. The openai client retries timeouts, 408, 409, 429 and 5xx."""

    def __init__(self, config: EndpointConfig) -> None:
        require_extra("openai", "endpoint")
        self._config = config
        self._key = os.environ.get(config.key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"${config.key_variable} must contain only printable ASCII.")
        self.fingerprint = f"{config.url} {config.model} {config.max_tokens}"

    def _redact_key(self, text: str) -> str:
        """Servers quote a key that they reject."""
        return text.replace(self._key, "[key]") if len(self._key) >= 6 else text

    def _create_completion(self, client: Any, fields: dict[str, Any]) -> Completion:
        """A refusal gives empty text. It was paid for, so it is cached like any completion."""
        import openai

        fields = {"model": self._config.model, "max_tokens": self._config.max_tokens, **fields}
        for _ in range(self._config.retries + 1):
            try:
                response = client.chat.completions.create(**fields)
                message = response.choices[0].message if response.choices else None
                text = self._redact_key(message.content or "") if message else ""
                return Completion(text, getattr(response.usage, "completion_tokens", None) or 0)
            except openai.BadRequestError as error:
                if error.code not in ("content_filter", "content_policy_violation"):
                    raise
                return Completion("")
            except ValueError, AttributeError:
                continue  # The body was truncated, which the client does not retry.
        raise openai.OpenAIError("the response is not a chat completion in JSON")

    def send_requests[R](
        self,
        requests: Collection[R],
        build_fields: Callable[[R], dict[str, Any]],
        on_completion: Callable[[R, Completion], None],
    ) -> None:
        """Send `requests` concurrently. Both callbacks run in worker threads.

        Raises:
            InputError: A request failed. The others have been passed to `on_completion`.
        """
        import openai

        config, limiter = self._config, _RateLimiter(self._config.requests_per_minute)
        client = openai.OpenAI(
            base_url=config.url,
            api_key=self._key or "none",
            timeout=config.timeout,
            max_retries=config.retries,
            default_headers={"OpenAI-Organization": "", "OpenAI-Project": ""},
            http_client=openai.DefaultHttpxClient(event_hooks={"request": [limiter.wait_for_slot]}),
        )

        def send_request(request: R) -> None:
            on_completion(request, self._create_completion(client, build_fields(request)))

        success_count, failure_streak, failure, status = 0, 0, None, 0
        with client, ThreadPoolExecutor(config.concurrency) as pool:
            try:
                futures = as_completed([pool.submit(send_request, r) for r in requests])
                for future in track_progress(futures, "Generating", len(requests)):
                    try:
                        future.result()
                        success_count, failure_streak = success_count + 1, 0
                    except openai.OpenAIError as error:
                        failure, status = error, getattr(error, "status_code", 0)
                        failure_streak += 1
                    if failure_streak == _MAX_CONSECUTIVE_FAILURES or status in _FATAL_STATUS_CODES:
                        break
            finally:
                limiter.stop_event.set()
                pool.shutdown(cancel_futures=True)
        if failure:
            hint = f" The key is read from ${config.key_variable}." * (status in (401, 403))
            raise InputError(
                f"{config.url} answered {success_count} of {len(requests)} requests. The last "
                f"failure: {self._redact_key(str(failure))[:500]}{hint} "
                "The completions so far are cached; run the same command to resume."
            )
