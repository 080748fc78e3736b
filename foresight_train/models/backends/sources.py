"""From the model source that a user types to its backend. Only a local model imports torch."""

import os
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import urlsplit

from foresight_train.loop.format import EpisodeFormat
from foresight_train.models.backends.base import GenerationBackend
from foresight_train.models.backends.endpoint import EndpointBackend
from foresight_train.models.backends.endpoint_client import DEFAULT_KEY_VARIABLE, EndpointConfig
from foresight_train.models.backends.vllm import VllmBackend
from foresight_train.models.manifest import read_model_manifest
from foresight_train.models.options import Precision, Sampling
from foresight_train.utils.config import validate_record
from foresight_train.utils.errors import InputError
from foresight_train.utils.extensions import import_object

_VLLM_PREFIX, _PYTHON_PREFIX = "vllm:", "python:"


def is_endpoint(source: str | Path) -> bool:
    return str(source).lower().startswith(("http://", "https://"))


def has_weights(source: str | Path) -> bool:
    """Return whether `source` names model weights, and not an endpoint or a user's backend."""
    return not is_endpoint(source) and not str(source).startswith(_PYTHON_PREFIX)


def strip_backend_prefix(source: str | Path) -> str:
    """Return the directory or hub name of a `vllm:` source, and any other source unchanged."""
    return str(source).removeprefix(_VLLM_PREFIX)


def get_model_display_name(source: str) -> str:
    """Return the default row name of `source`."""
    if source.startswith(_PYTHON_PREFIX):
        return source.rpartition(":")[2]
    name = source.split("#")[:2][-1] if is_endpoint(source) else strip_backend_prefix(source)
    return Path(name).name


def read_episode_format(directory: Path) -> EpisodeFormat:
    """Return the format stored in a checkpoint or an export."""
    if (manifest := read_model_manifest(directory)) is None:
        raise InputError(f"{directory} is not a checkpoint or an export, so it carries no format.")
    return manifest.format


def check_endpoint_api_keys(sources: Iterable[str | Path]) -> None:
    """Raise InputError if the default API key would be sent to more than one host."""
    urls = (url for url in map(str, sources) if is_endpoint(url) and url.count("#") < 2)
    if len({urlsplit(url).netloc for url in urls}) > 1 and os.environ.get(DEFAULT_KEY_VARIABLE):
        raise InputError(
            f"${DEFAULT_KEY_VARIABLE} would go to several hosts. Name the variable that holds "
            "each endpoint's key, as in URL#MODEL#VARIABLE."
        )


def _parse_endpoint(source: str) -> EndpointConfig:
    values = dict(zip(("url", "model", "key_variable"), source.split("#", 2), strict=False))
    if not values.get("model"):
        raise InputError("An endpoint needs its model's name: http://HOST:PORT/v1#MODEL.")
    limits = {"concurrency": 32, "requests_per_minute": 60_000}
    return validate_record(EndpointConfig, values | limits, "Endpoint")


def open_backend(
    source: str | Path,
    sampling: Sampling,
    format: EpisodeFormat | None = None,
    precision: Precision = "auto",
) -> GenerationBackend:
    """Return the backend that `source` names.

    Args:
        source: A checkpoint, a model directory, a hub name, `vllm:DIRECTORY`, `URL#MODEL`, or
            `python:MODULE:NAME` for a `GenerationBackend` class that takes `(sampling, format)`.
        format: The format for a model that has none of its own.
        precision: The compute precision of a local model.
    """
    text, default_format = str(source), format or EpisodeFormat()
    if is_endpoint(text):
        return EndpointBackend(_parse_endpoint(text), sampling, default_format)
    if text.startswith(_PYTHON_PREFIX):
        backend = import_object(text.removeprefix(_PYTHON_PREFIX), GenerationBackend)
        return backend(sampling, default_format)
    if text.startswith(_VLLM_PREFIX):
        manifest = read_model_manifest(weights := strip_backend_prefix(text))
        if manifest and manifest.base:
            raise InputError(f"{source} holds an adapter. `foresight export` merges it for vLLM.")
        return VllmBackend(weights, sampling, manifest.format if manifest else default_format)
    from foresight_train.models.backends.local import LocalBackend

    return LocalBackend(source, sampling, format, precision)
