"""A latent-conditioned policy with its path encoder and modes: training, adaptation and I/O."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from safetensors.torch import save_file
from scipy.cluster.vq import kmeans
from torch import Tensor

from foresight_train.control.imitation import ImitationConfig, train_behavior_cloning
from foresight_train.control.loaders import load_network
from foresight_train.control.network import FORMAT_VERSION, ChunkNetwork, PolicyConfig, load_weights
from foresight_train.control.pdp.demos import Demos
from foresight_train.control.pdp.encoder import PathEncoder, fit_encoder
from foresight_train.control.protocol import index_observations
from foresight_train.training.config import TrainingConfig
from foresight_train.training.metrics import MetricsLogger
from foresight_train.utils.config import Config, read_manifest
from foresight_train.utils.errors import InputError
from foresight_train.utils.files import atomic_write, check_output_path_is_empty

MANIFEST_FILENAME = "foresight-steering.json"
_ENCODER_FILENAME = "encoder.safetensors"
_MIN_ADAPTATION_BATCH_SIZE = 4
_MIN_DEMOS = 8


class AdaptationConfig(Config):
    """The hyperparameters of fitting a latent to one demonstration."""

    steps: PositiveInt = 300
    """The number of Adam steps on the latent."""
    learning_rate: PositiveFloat = 3e-3
    """Adam's learning rate. The training latents have an RMS norm of 1."""


class SteeringConfig(ImitationConfig):
    """The hyperparameters of a steerable policy's training and adaptation."""

    occlusions: NonNegativeInt = 4
    """The number of random patches on each training image, for robustness to unseen obstacles."""
    latent: int = Field(2, ge=2, le=16)
    """The dimension of the latent."""
    modes: PositiveInt = 6
    """The number of k-means clusters of the training latents."""
    successes_only: bool = True
    """Train only on successful recordings."""
    encoder_steps: PositiveInt = 1500
    """The number of training steps of the path encoder."""
    adaptation: AdaptationConfig = AdaptationConfig()
    """The hyperparameters of fitting a latent to one demonstration."""


class _Manifest(Config):
    version: int = FORMAT_VERSION
    """The format version."""
    axes: PositiveInt
    """The number of coordinates of a path point."""
    modes: list[list[float]]
    """The latent of each mode's center."""


def optimize_tensor(
    initial_value: Tensor, compute_loss: Callable[[Tensor], Tensor], config: AdaptationConfig
) -> Tensor:
    """Minimize `compute_loss` over one tensor with Adam. No model weight receives a gradient."""
    value = initial_value.clone().requires_grad_()
    optimizer = torch.optim.Adam([value], config.learning_rate)
    for _ in range(config.steps):
        (value.grad,) = torch.autograd.grad(compute_loss(value), value)
        torch.nn.utils.clip_grad_norm_(value, 1)
        optimizer.step()
    return value.detach()


@dataclass
class Steerable:
    """A latent-conditioned policy, and the encoder that maps paths to its latents."""

    policy: ChunkNetwork[Any]
    encoder: PathEncoder
    mode_centers: Tensor
    """[modes, latent_dim]."""

    def between(self, first: int, second: int, weight: float) -> Tensor:
        """Interpolate from the center of mode `first` (`weight=0`) to that of `second` (1)."""
        if not {first, second} <= set(range(len(self.mode_centers))):
            raise InputError(f"This policy's modes are 0 to {len(self.mode_centers) - 1}.")
        return self.mode_centers[first].lerp(self.mode_centers[second], weight)

    def adapt(self, demo: Demos, config: AdaptationConfig | None = None, seed: int = 0) -> Tensor:
        """Return the latent that minimizes the frozen policy's loss on a single demonstration."""
        inputs, chunks = demo.examples.inputs, demo.examples.chunks
        if len(demo.paths) != 1:
            raise InputError(f"Adaptation takes one demonstration, and not {len(demo.paths)}.")
        if chunks.shape[1:] != self.policy.noise_shape:
            raise InputError(
                f"The demonstration's chunks have shape {tuple(chunks.shape[1:])}, but the "
                f"policy's have {self.policy.noise_shape}."
            )
        indices = torch.arange(max(len(chunks), _MIN_ADAPTATION_BATCH_SIZE)) % len(chunks)
        batch = index_observations(inputs, indices), chunks[indices]
        loss = partial(self.policy.loss, *batch, torch.Generator().manual_seed(seed))
        return optimize_tensor(self.encoder(demo.paths)[0], loss, config or AdaptationConfig())

    def steer(self, latent: Tensor) -> None:
        """Set the policy's default latent, which is also saved with its weights."""
        self.policy.latent.copy_(latent)

    def save(self, output_directory: str | Path) -> None:
        """Write to a new directory, which can also be loaded as a plain policy."""
        check_output_path_is_empty(Path(output_directory))
        manifest = _Manifest(axes=self.encoder.point.in_features, modes=self.mode_centers.tolist())
        with atomic_write(Path(output_directory)) as directory:
            self.policy.save(directory)
            save_file(self.encoder.state_dict(), directory / _ENCODER_FILENAME)
            (directory / MANIFEST_FILENAME).write_text(manifest.model_dump_json(), encoding="utf-8")

    @classmethod
    def load(cls, directory: str | Path) -> Steerable:
        """Load the directory that `save` wrote."""
        policy = load_network(directory)
        if not (manifest_path := Path(directory, MANIFEST_FILENAME)).is_file():
            raise InputError(f"{directory} has no latent. Train one with `foresight policy steer`.")
        manifest = read_manifest(manifest_path, _Manifest, FORMAT_VERSION)
        encoder = PathEncoder(manifest.axes, policy.config.latent)
        load_weights(encoder, Path(directory, _ENCODER_FILENAME))
        return cls(policy, encoder, torch.tensor(manifest.modes))


def _compute_mode_centers(latents: Tensor, count: int, labels: Sequence[int], seed: int) -> Tensor:
    """Return each label's mean, or `count` k-means centers sorted along the widest dimension."""
    if labels:
        modes = torch.tensor(labels)
        return torch.stack([latents[modes == mode].mean(0) for mode in modes.unique()])
    centers, _ = kmeans(latents.numpy(), min(count, len(latents)), rng=np.random.default_rng(seed))
    return torch.from_numpy(centers[centers[:, latents.var(0).argmax()].argsort()])


def train_steerable(
    policy_config: PolicyConfig,
    demos: Demos,
    config: SteeringConfig,
    metrics_path: str | Path,
    labels: Sequence[int] = (),
    seed: int = 0,
) -> Steerable:
    """Train a path encoder, then a policy conditioned on each demonstration's latent.

    Args:
        metrics_path: The JSONL file for the training metrics of both.
        labels: Each demonstration's mode. By default, the modes are k-means clusters of latents.

    Raises:
        InputError: If `demos` has fewer than 8 distinct paths.
    """
    if len(demos.paths.unique(dim=0)) < _MIN_DEMOS:
        raise InputError(f"A latent needs at least {_MIN_DEMOS} different demonstrations.")
    encoder_config = TrainingConfig(steps=config.encoder_steps, batch_size=32, learning_rate=2e-3)
    encoder_logger = MetricsLogger(Path(metrics_path), "paths")
    policy_logger = MetricsLogger(Path(metrics_path), "steerable")
    encoder = fit_encoder(demos.paths, config.latent, encoder_config, encoder_logger, seed)
    latents = encoder(demos.paths)
    examples = demos.examples._replace(latents=latents[demos.demo_indices])
    policy_config = policy_config.model_copy(update={"latent": config.latent})
    policy = train_behavior_cloning(policy_config, examples, config, policy_logger, seed)
    return Steerable(policy, encoder, _compute_mode_centers(latents, config.modes, labels, seed))
