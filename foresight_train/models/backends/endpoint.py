"""An OpenAI-compatible chat endpoint as a generation backend."""

import base64
import time
from collections.abc import Sequence
from typing import Any

from foresight_train.geometry.paths import NUM_WAYPOINTS
from foresight_train.loop.format import EpisodeFormat
from foresight_train.loop.messages import ImageRef, Message
from foresight_train.models.backends.base import (
    Completion,
    GenerationBackend,
    GenerationRequest,
    add_latency,
)
from foresight_train.models.backends.endpoint_client import EndpointClient, EndpointConfig
from foresight_train.models.options import Sampling
from foresight_train.scenes.frame import Frame, to_jpeg


def _build_array_schema(length: int, item: dict[str, Any]) -> dict[str, Any]:
    return {"type": "array", "minItems": length, "maxItems": length, "items": item}


_POINT_SCHEMA = _build_array_schema(2, {"type": "number", "minimum": 0, "maximum": 1})
_SCHEMA_PROPERTIES: dict[str, dict[str, Any]] = {
    "plan": {"trajectory": _build_array_schema(NUM_WAYPOINTS, _POINT_SCHEMA)},
    "critique": {"verdict": {"type": "integer", "enum": [0, 1]}, "reason": {"type": "string"}},
}


def _build_response_format(name: str) -> dict[str, Any]:
    """Endpoints agree on JSON schemas, but not on regular expressions."""
    schema: dict[str, Any] = {"type": "object", "properties": _SCHEMA_PROPERTIES[name]}
    schema |= {"required": list(_SCHEMA_PROPERTIES[name]), "additionalProperties": False}
    return {"type": "json_schema", "json_schema": {"name": name, "strict": True, "schema": schema}}


def to_openai_message(message: Message, lossless: bool = True) -> dict[str, Any]:
    """Convert `message` for OpenAI's chat API, with its images as PNG, or else JPEG, data URLs."""

    def encode_image(image: ImageRef) -> dict[str, Any]:
        pixels = image.render_pixels()
        data = Frame.from_pixels(pixels).read_bytes() if lossless else to_jpeg(pixels[..., ::-1])
        url = f"data:image/{'png' if lossless else 'jpeg'};base64,{base64.b64encode(data).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}

    if message.role != "user":
        return {"role": message.role, "content": message.text}
    content = [*map(encode_image, message.images), {"type": "text", "text": message.text}]
    return {"role": "user", "content": content}


class EndpointBackend(GenerationBackend):
    """Sends each request as a chat. Labeling requests use the endpoint's sampling defaults."""

    def __init__(self, config: EndpointConfig, sampling: Sampling, format: EpisodeFormat) -> None:
        super().__init__(sampling, format)
        self.client = EndpointClient(config)

    @property
    def fingerprint(self) -> str:
        return repr((self.client.fingerprint, self.sampling, self.format))

    def _build_fields(self, request: GenerationRequest) -> dict[str, Any]:
        # An episode's images are lossless, so that the model sees the pixels it was trained on.
        messages = [to_openai_message(m, bool(request.episode)) for m in request.messages]
        fields: dict[str, Any] = {"messages": messages}
        if request.episode:
            fields["temperature"] = self.sampling.temperature
            if self.sampling.constrained:
                name = "critique" if request.episode.next_role == "critique" else "plan"
                fields["response_format"] = _build_response_format(name)
        return fields

    def generate(self, requests: Sequence[GenerationRequest]) -> list[Completion]:
        start_time, completions = time.monotonic(), {}

        def record_completion(request: GenerationRequest, completion: Completion) -> None:
            seconds = (time.monotonic() - start_time) / len(requests)
            completions[request] = completion._replace(seconds=seconds)
            if request.on_completion:
                request.on_completion(completions[request])

        self.client.send_requests(requests, self._build_fields, record_completion)
        return add_latency([completions[request] for request in requests], start_time)
