"""A small flow policy for any Gymnasium environment, and the encoder that critics also use."""

import math
from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor, nn

from foresight_train.control.encoders import SMALL_IMAGE_SIZE, SmallEncoder
from foresight_train.control.network import ChunkNetwork, PolicyConfig
from foresight_train.control.protocol import Observations
from foresight_train.utils.errors import InputError

ObservationSpec = Mapping[str, tuple[Literal["image", "numbers"], tuple[int, ...]]]
"""The type and unbatched shape of each observation key."""

_MIN_STD = 0.05


def is_image(batch: Tensor) -> bool:
    """Return whether `batch` is uint8 [batch, height, width, channels]."""
    return batch.dtype == torch.uint8 and batch.ndim == 4


def get_observation_spec(observations: Observations) -> ObservationSpec:
    """Return the spec of a batch of observations."""
    return {
        key: ("image" if is_image(batch) else "numbers", tuple(batch.shape[1:]))
        for key, batch in observations.items()
    }


class _StandardizedLinear(nn.Linear):
    # The input's mean and standard deviation. The names are keys in saved weights.
    centre: Tensor
    spread: Tensor

    def __init__(self, input_dim: int, width: int) -> None:
        super().__init__(input_dim, width)
        self.register_buffer("centre", torch.zeros(input_dim))
        self.register_buffer("spread", torch.ones(input_dim))

    def forward(self, input: Tensor) -> Tensor:
        return super().forward((input.reshape(len(input), -1) - self.centre) / self.spread)


class ObservationEncoder(nn.ModuleList):
    """Encodes each observation key to [batch, width] and sums the results.

    Images are resized and go through a `SmallEncoder`. Other keys are flattened, standardized
    and projected linearly.
    """

    def __init__(self, spec: ObservationSpec, width: int) -> None:
        super().__init__(
            SmallEncoder(shape[-1], width)
            if kind == "image"
            else _StandardizedLinear(math.prod(shape), width)
            for kind, shape in spec.values()
        )
        self._spec = spec

    def fit_normalization(self, observations: Observations) -> None:
        """Set the mean and standard deviation of each non-image key from `observations`."""
        for key, encoder in zip(self._spec, self, strict=True):
            if isinstance(encoder, _StandardizedLinear):
                values = observations[key].reshape(len(observations[key]), -1).float()
                encoder.centre.copy_(values.mean(0))
                encoder.spread.copy_(values.std(0, correction=0).clamp(min=_MIN_STD))

    def forward(self, observations: Observations) -> Tensor:
        if (spec := get_observation_spec(observations)) != self._spec:
            raise InputError(f"The policy was made for observations {self._spec}, got {spec}.")
        device, features, size = next(self.parameters()).device, [], SMALL_IMAGE_SIZE[::-1]
        for key, encoder in zip(self._spec, self, strict=True):
            batch = observations[key].to(device)
            if is_image(batch) and batch.shape[1:3] != size:
                images = batch.movedim(-1, 1).float()
                batch = nn.functional.interpolate(images, size, mode="area").byte().movedim(1, -1)
            features.append(encoder(batch))
        return torch.stack(features).sum(0)


class FlowPolicyConfig(PolicyConfig):
    """The architecture of a `FlowPolicy`."""

    observations: ObservationSpec
    """The type and shape of each observation key."""
    chunk: tuple[int, int]
    """Chunk length and action dimension."""


class FlowPolicy(ChunkNetwork[FlowPolicyConfig]):
    """An action-chunking policy for arbitrary image and vector observations."""

    manifest_filename = "foresight-flow-policy.json"
    config_class = FlowPolicyConfig

    def __init__(self, config: FlowPolicyConfig) -> None:
        super().__init__(config)
        self.senses = ObservationEncoder(config.observations, config.width)  # A saved weight key.
        self._add_head(config.chunk)

    def fit_normalization(self, observations: Observations, chunks: Tensor) -> None:
        super().fit_normalization(observations, chunks)
        self.senses.fit_normalization(observations)

    def encode_observations(self, observations: Observations) -> Tensor:
        return self.senses(observations)
