"""A trajectory VAE whose latent distances are trained to match soft-DTW distances."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from foresight_train.control.heads import build_mlp
from foresight_train.control.pdp.soft_dtw import compute_path_distance
from foresight_train.training.config import TrainingConfig, iter_shuffled_batches
from foresight_train.training.loop import run_training_loop
from foresight_train.training.metrics import MetricsLogger
from foresight_train.training.optimizer import Optimizer

NUM_PATH_POINTS = 12

_WIDTH = 32
_KL_WEIGHT = 1e-3
_EPSILON = 1e-6


def resample_paths(paths: Sequence[np.ndarray]) -> Tensor:
    """Resample [points, axes] paths to [paths, NUM_PATH_POINTS, axes], each from the origin."""
    times = np.linspace(0, 1, NUM_PATH_POINTS)
    resampled = [
        [np.interp(times, np.linspace(0, 1, len(path)), axis - axis[0]) for axis in path.T]
        for path in paths
    ]
    return torch.tensor(np.array(resampled), dtype=torch.float32).mT


class PathEncoder(nn.Module):
    """A transformer VAE over paths. It is small enough to stay on the CPU.

    The attribute names are the keys of `encoder.safetensors`.

    Attributes:
        places: The position embeddings.
        centre: The mean training path.
        size: The standard deviation of the training paths around `centre`.
        middle: The mean training latent.
        spread: The RMS distance of the training latents from `middle`.
    """

    centre: Tensor
    size: Tensor
    middle: Tensor
    spread: Tensor

    def __init__(self, num_axes: int, latent_dim: int) -> None:
        super().__init__()
        self.point = nn.Linear(num_axes, _WIDTH)
        self.places = nn.Parameter(0.5 * torch.randn(NUM_PATH_POINTS, _WIDTH))
        layer = nn.TransformerEncoderLayer(_WIDTH, 4, 2 * _WIDTH, dropout=0, batch_first=True)
        self.transformer = nn.TransformerEncoder(layer, 2)
        self.gaussian = nn.Linear(_WIDTH, 2 * latent_dim)
        self.decoder = build_mlp(latent_dim + 1, 2 * _WIDTH, num_axes)
        self.register_buffer("centre", torch.zeros(NUM_PATH_POINTS, num_axes))
        self.register_buffer("middle", torch.zeros(latent_dim))
        self.register_buffer("size", torch.ones(()))
        self.register_buffer("spread", torch.ones(()))

    def _compute_posterior(self, paths: Tensor) -> tuple[Tensor, ...]:
        """Return the means and the log standard deviations, each [paths, latent_dim]."""
        tokens = self.point((paths - self.centre) / self.size) + self.places
        return self.gaussian(self.transformer(tokens).mean(1)).chunk(2, -1)

    @torch.no_grad()
    def forward(self, paths: Tensor) -> Tensor:
        """Return [paths, latent_dim] latents, with mean 0 and RMS norm 1 on the training paths."""
        means = torch.cat([self._compute_posterior(batch)[0] for batch in paths.split(1024)])
        return (means - self.middle) / self.spread

    def compute_losses(self, paths: Tensor) -> dict[str, Tensor]:
        """Return the total `loss` and its `geometry` term.

        That term compares the latent and soft-DTW distances between neighbors in the batch.
        """
        means, log_stds = self._compute_posterior(paths)
        latents = (means + log_stds.exp() * torch.randn_like(means))[:, None]
        times = torch.linspace(0, 1, NUM_PATH_POINTS)[:, None].expand(len(paths), -1, -1)
        decoded = self.decoder(torch.cat([latents.expand(-1, NUM_PATH_POINTS, -1), times], -1))
        reconstruction = nn.functional.mse_loss(decoded, (paths - self.centre) / self.size)
        kl = (means**2 + (2 * log_stds).exp() - 2 * log_stds - 1).sum(1).mean() / 2
        path_distances = compute_path_distance(paths.numpy(), paths.roll(1, 0).numpy())
        distances = (means - means.roll(1, 0)).norm(dim=1), torch.from_numpy(path_distances).float()
        predicted, target = (distance / (distance.max() + _EPSILON) for distance in distances)
        geometry = (predicted - target).square().mean()
        return {"loss": reconstruction + _KL_WEIGHT * kl + geometry, "geometry": geometry}


def fit_encoder(
    paths: Tensor,
    latent_dim: int,
    config: TrainingConfig,
    metrics_logger: MetricsLogger,
    seed: int = 0,
) -> PathEncoder:
    """Train an encoder on `paths`, [paths, NUM_PATH_POINTS, axes], and normalize its latents."""
    torch.manual_seed(seed)
    encoder = PathEncoder(paths.shape[2], latent_dim)
    encoder.centre.copy_(paths.mean(0))
    encoder.size.copy_((paths - encoder.centre).std().clamp(min=_EPSILON))
    optimizer = Optimizer(encoder, config)
    run_training_loop(
        iter_shuffled_batches(range(len(paths)), config, np.random.default_rng(seed)),
        lambda i: optimizer.accumulate_gradients([paths[list(i)]], PathEncoder.compute_losses),
        [optimizer],
        metrics_logger,
    )
    latents = encoder(paths)
    encoder.middle.copy_(latents.mean(0))
    encoder.spread.copy_((latents - encoder.middle).norm(dim=1).square().mean().sqrt() + _EPSILON)
    return encoder
