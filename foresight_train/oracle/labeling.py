"""Getting labels from a teacher model, through a cache so that none is paid for twice."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

from numpy.random import SeedSequence

from foresight_train.loop.format import EpisodeFormat
from foresight_train.loop.messages import ImageRef, Message
from foresight_train.models.backends.base import GenerationBackend, GenerationRequest
from foresight_train.models.backends.cache import CompletionCache
from foresight_train.models.backends.cached import CachedBackend, compute_cache_key
from foresight_train.models.backends.endpoint import EndpointBackend
from foresight_train.models.backends.endpoint_client import EndpointConfig
from foresight_train.models.backends.sources import has_weights, open_backend
from foresight_train.models.options import Sampling
from foresight_train.scenes.frame import Frame, validate_image_and_get_size
from foresight_train.utils.logging import track_progress

# One entry for each attempt. A greedy retry would repeat the invalid response.
_ATTEMPT_SAMPLING = Sampling(temperature=0), Sampling(temperature=1)
_LOCAL_BATCH_SIZE = 8
_MIN_IMAGE_SIDE, _MAX_IMAGE_SIDE = 384, 768


class InvalidResponseError(Exception):
    """A response that is discarded. Discards are counted by this error's message."""


@dataclass(frozen=True)
class LabelRequest[T]:
    """One prompt for the teacher, and the parser of its response."""

    message: Message
    pattern: str
    """A regular expression for the response, for backends with constrained decoding."""
    parse_response: Callable[[str], T]
    """Raises `InvalidResponseError`."""


@dataclass(frozen=True)
class Teacher:
    """The model that writes labels."""

    backends: Sequence[GenerationBackend]
    """One for each attempt at a request."""
    fingerprint: str
    """Everything that determines a response other than its request and attempt."""
    batch_size: int | None = _LOCAL_BATCH_SIZE
    """None sends all requests at once."""


@dataclass(frozen=True)
class LabelingResult[T]:
    """The outcome of `generate_labels`."""

    labels: dict[int, T]
    """The valid labels, by the index of their request."""
    discard_counts: Counter[str]
    """The number of requests that have no label, by reason."""
    request_count: int
    """The number of responses that were not in the cache."""

    def describe_discards(self) -> str:
        """Return the discard counts as a phrase for a message."""
        return (
            ", ".join(f"{n} {reason}" for reason, n in self.discard_counts.most_common()) or "none"
        )


def open_teacher(model: str, endpoint: EndpointConfig | None = None) -> Teacher:
    """Return `endpoint`'s model, or else the directory, hub name or `python:` backend `model`."""
    if endpoint:
        backend = EndpointBackend(endpoint, Sampling(), EpisodeFormat())
        return Teacher([backend] * len(_ATTEMPT_SAMPLING), backend.client.fingerprint, None)
    if not has_weights(model):
        backends = [open_backend(model, sampling) for sampling in _ATTEMPT_SAMPLING]
        return Teacher(backends, backends[0].fingerprint)
    from foresight_train.models.backends.local import LocalBackend
    from foresight_train.models.checkpoint import load

    vlm, files = load(model).vlm, sorted(Path(model).iterdir()) if Path(model).is_dir() else []
    # New weights in the same directory must not hit the old weights' cache entries.
    fingerprint = f"{model} {[file.stat().st_mtime_ns for file in files]}"
    return Teacher([LocalBackend(vlm, sampling) for sampling in _ATTEMPT_SAMPLING], fingerprint)


def compute_teacher_image_size(frame: Frame) -> tuple[int, int]:
    """Return the frame's (width, height), scaled to keep a request cheap and a drawn plan thin."""
    width, height = validate_image_and_get_size(frame.id, frame.read_bytes())
    scale = min(_MAX_IMAGE_SIDE, max(width, height, _MIN_IMAGE_SIDE)) / max(width, height)
    return round(width * scale), round(height * scale)


def _build_generation_request(
    request: LabelRequest, teacher: Teacher, attempt: int
) -> GenerationRequest:
    def describe_image(image: ImageRef) -> object:
        plan, style = image.overlay or (None, None)
        return image.frame.id, image.size, plan, style and style.model_dump_json()

    images = list(map(describe_image, request.message.images))
    key = compute_cache_key(teacher.fingerprint, attempt, request.message.text, images)
    return GenerationRequest(
        [request.message], request.pattern, SeedSequence(int(key, 16)), name=key
    )


def generate_labels[T](
    teacher: Teacher, requests: Sequence[LabelRequest[T]], cache_path: str | Path
) -> LabelingResult[T]:
    """Label `requests`, and retry those whose response is invalid."""
    labels: dict[int, T] = {}
    reasons, request_count = dict.fromkeys(range(len(requests)), ""), 0
    with closing(CompletionCache(Path(cache_path))) as cache:
        for attempt, backend in enumerate(CachedBackend(b, cache) for b in teacher.backends):
            batches = list(batched(reasons, teacher.batch_size or len(requests) or 1, strict=False))
            for indices in track_progress(batches, "Labeling"):
                batch = [_build_generation_request(requests[i], teacher, attempt) for i in indices]
                for index, completion in zip(indices, backend.generate(batch), strict=True):
                    try:
                        labels[index] = requests[index].parse_response(completion.text)
                        del reasons[index]
                    except InvalidResponseError as error:
                        reasons[index] = str(error)
            request_count += backend.miss_count
    return LabelingResult(dict(sorted(labels.items())), Counter(reasons.values()), request_count)
