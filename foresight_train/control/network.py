"""The base class of the trainable policies: chunk normalization, the head, saving and loading."""

import math
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import NonNegativeInt, PositiveInt
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from foresight_train.control.heads import FlowHead, RegressionHead
from foresight_train.control.protocol import Observations
from foresight_train.models.devices import get_default_device
from foresight_train.utils.config import Config, read_manifest
from foresight_train.utils.errors import InputError
from foresight_train.utils.files import atomic_write, check_output_path_is_empty

FORMAT_VERSION = 1
WEIGHTS_FILENAME = "policy.safetensors"

HeadType = Literal["regression", "flow"]

_MIN_STD = 0.05


def load_weights(module: nn.Module, path: Path) -> None:
    """Load a safetensors file into `module`. Raise `InputError` if it does not fit."""
    try:
        module.load_state_dict(load_file(path))
    except (SafetensorError, RuntimeError) as error:
        raise InputError(f"{path} is damaged, or is for another network: {error}") from None


class PolicyConfig(Config):
    """The architecture of a `ChunkNetwork`, which is saved as its manifest."""

    version: int = FORMAT_VERSION
    """Format version of the saved policy."""
    head: HeadType = "flow"
    """The action head: flow matching, or deterministic regression."""
    width: PositiveInt = 128
    """Hidden size."""
    flow_steps: PositiveInt = 10
    """Number of Euler steps of the flow head."""
    latent: NonNegativeInt = 0
    """Dimension of the steering latent, or 0 for none."""
    longest_prefix: NonNegativeInt = 0
    """Maximum number of a chunk's first actions that the caller may fix in advance."""


class ChunkNetwork[ConfigT: PolicyConfig](nn.Module):
    """An observation encoder followed by a head that predicts normalized chunks.

    A subclass sets the class variables, calls `_add_head` and implements `encode_observations`.
    """

    manifest_filename: ClassVar[str]
    config_class: ClassVar[type[Any]]
    # The chunks' mean and standard deviation, and the default latent. The names are saved keys.
    centre: Tensor
    scale: Tensor
    latent: Tensor

    def __init__(self, config: ConfigT) -> None:
        super().__init__()
        self.config = config

    def _add_head(self, chunk_shape: tuple[int, int]) -> None:
        config, dim = self.config, math.prod(chunk_shape)
        self.noise_shape = chunk_shape
        self.head: FlowHead | RegressionHead = (
            FlowHead(config.width, dim, config.flow_steps, config.latent, config.longest_prefix > 0)
            if config.head == "flow"
            else RegressionHead(config.width, dim)
        )
        self.register_buffer("centre", torch.zeros(chunk_shape))
        self.register_buffer("scale", torch.ones(chunk_shape))
        self.register_buffer("latent", torch.zeros(config.latent), persistent=config.latent > 0)

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return self.centre.device

    def encode_observations(self, observations: Observations) -> Tensor:
        """Return the head's context, [batch, width]."""
        raise NotImplementedError

    def fit_normalization(self, observations: Observations, chunks: Tensor) -> None:
        """Set the normalization statistics from the training data."""
        self.centre.copy_(chunks.mean(0))
        self.scale.copy_(chunks.std(0, correction=0).clamp(min=_MIN_STD))

    def _normalize_chunks(self, chunks: Tensor) -> Tensor:
        return ((chunks.to(self.device) - self.centre) / self.scale).flatten(1)

    def _get_conditioning(self, latent: Tensor | None, prefix: Tensor | None) -> dict[str, Tensor]:
        conditioning = {} if prefix is None else {"prefix": self._normalize_chunks(prefix)}
        if self.config.latent:
            conditioning["latent"] = self.latent if latent is None else latent.to(self.device)
        return conditioning

    def loss(
        self,
        observations: Observations,
        chunks: Tensor,
        generator: torch.Generator,
        latent: Tensor | None = None,
        prefix: Tensor | None = None,
    ) -> Tensor:
        """Return the scalar imitation loss to `chunks` [batch, steps, action]. See `forward`."""
        conditioning = self._get_conditioning(latent, prefix)
        context, targets = self.encode_observations(observations), self._normalize_chunks(chunks)
        return self.head.compute_loss(context, targets, generator, **conditioning)

    def forward(
        self,
        observations: Observations,
        noise: Tensor,
        latent: Tensor | None = None,
        prefix: Tensor | None = None,
    ) -> Tensor:
        """Predict unnormalized chunks, of the shape of `noise`.

        Args:
            observations: A batch of observations.
            noise: [batch, steps, action], or [batch, samples, steps, action] for several chunks
                per observation.
            latent: [batch, latent_dim] or [latent_dim]. By default, the `latent` buffer.
            prefix: [batch, steps, action], with the actions that are fixed and NaN elsewhere.
        """
        flat_noise = noise.to(self.device).flatten(-2).movedim(0, -2)
        context = self.encode_observations(observations)
        chunks = self.head(context, flat_noise, **self._get_conditioning(latent, prefix))
        return chunks.movedim(-2, 0).unflatten(-1, self.noise_shape) * self.scale + self.centre

    def save(self, output_directory: str | Path) -> None:
        """Write the weights and the manifest. A frozen pretrained encoder is saved by name only."""
        check_output_path_is_empty(output_directory := Path(output_directory))
        with atomic_write(output_directory) as temporary_directory:
            temporary_directory.mkdir()
            save_file(self.state_dict(), temporary_directory / WEIGHTS_FILENAME)
            manifest = self.config.model_dump_json(indent=2)
            (temporary_directory / self.manifest_filename).write_text(manifest, encoding="utf-8")

    @classmethod
    def load(cls, directory: str | Path) -> Self:
        """Load the policy that `save` wrote to `directory`, onto the default device."""
        directory, filename = Path(directory), cls.manifest_filename
        if not (directory / filename).is_file():
            heads = ", ".join(str(path.parent) for path in sorted(directory.glob(f"*/{filename}")))
            hint = f"Give one of {heads}." if heads else "`foresight policy train` makes one."
            raise InputError(f"{directory} is not a waypoint policy: it has no {filename}. {hint}")
        policy = cls(read_manifest(directory / filename, cls.config_class, FORMAT_VERSION))
        load_weights(policy, directory / WEIGHTS_FILENAME)
        return policy.to(get_default_device())
