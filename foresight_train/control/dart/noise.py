"""A Gaussian model of a policy's action errors, from which DART samples action noise."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch
from pydantic import PositiveInt, model_validator

from foresight_train.control.protocol import ChunkPolicy, index_observations, predict_chunks
from foresight_train.control.recordings import Recording
from foresight_train.utils.config import Config, read_manifest
from foresight_train.utils.errors import InputError
from foresight_train.utils.files import write_text

FORMAT_VERSION = 1


def compute_action_errors(
    policy: ChunkPolicy, recordings: Sequence[Recording], seed: int = 0
) -> list[np.ndarray]:
    """Return the policy's chunks minus the targets, [states, steps, action] for each recording."""
    generator, errors = torch.Generator().manual_seed(seed), []
    for episode in recordings:
        noise = torch.randn(len(episode), *policy.noise_shape, generator=generator)
        chunks = predict_chunks(policy, index_observations(episode.observations, slice(-1)), noise)
        if chunks.shape[2] != episode.actions.shape[1]:
            raise InputError(
                f"The policy's action dimension is {chunks.shape[2]}, but the expert's is "
                f"{episode.actions.shape[1]}."
            )
        errors.append((chunks - episode.get_target_chunks(chunks.shape[1])).double().numpy())
    return errors


class ActionNoise(Config):
    """A zero-mean Gaussian over one or more consecutive actions, saved as `noise.json`."""

    version: int = FORMAT_VERSION
    """Format version of the file."""
    shape: tuple[PositiveInt, PositiveInt]
    """The shape of one sample: number of steps and action dimension."""
    covariance: list[list[float]]
    """The covariance matrix of a flattened sample."""

    @model_validator(mode="after")
    def _check_covariance(self) -> Self:
        size = self.shape[0] * self.shape[1]
        if [len(row) for row in self.covariance] != [size] * size:
            raise ValueError(f"the shape {list(self.shape)} needs a covariance of {size} x {size}")
        matrix = np.array(self.covariance)
        min_eigenvalue = np.linalg.eigvalsh(matrix)[0]
        if not np.allclose(matrix, matrix.T) or min_eigenvalue < -1e-9 * (1 + matrix.trace()):
            raise ValueError("the covariance is not symmetric and positive semi-definite")
        return self

    @classmethod
    def _from_matrix(cls, matrix: np.ndarray, step_count: int = 1) -> Self:
        return cls(shape=(step_count, len(matrix) // step_count), covariance=matrix.tolist())

    @classmethod
    def from_isotropic_std(cls, sigma: float, size: int) -> Self:
        """Create per-step noise with standard deviation `sigma` in each of `size` dimensions."""
        return cls._from_matrix(sigma**2 * np.eye(size))

    @classmethod
    def from_errors(cls, errors: Sequence[np.ndarray]) -> Self:
        """Fit to the result of `compute_action_errors`.

        The covariance is the uncentered second moment, with equal weight for each episode. It is
        shrunk toward independent steps, and more so when there are few states.
        """
        flat, step_count = [array.reshape(len(array), -1) for array in errors], errors[0].shape[1]
        moments = np.mean([array.T @ array / len(array) for array in flat], axis=0)
        per_step = cls._from_matrix(moments, step_count).to_per_step_noise()
        block_diagonal = np.kron(np.eye(step_count), per_step.covariance)
        shrinkage = len(moments) / (len(moments) + sum(map(len, flat)))
        return cls._from_matrix(moments + shrinkage * (block_diagonal - moments), step_count)

    def to_per_step_noise(self) -> Self:
        """Return single-step noise whose covariance is the mean over this noise's steps."""
        blocks = np.reshape(self.covariance, self.shape * 2)
        return self._from_matrix(np.einsum("titj->ij", blocks) / self.shape[0])

    def scale_covariance(self, factor: float) -> Self:
        """Return this noise with its covariance multiplied by `factor`."""
        return self._from_matrix(factor * np.array(self.covariance), self.shape[0])

    @property
    def sigma(self) -> float:
        """The standard deviation of isotropic noise with the same total variance."""
        return float(np.diag(self.covariance).mean() ** 0.5)

    @cached_property
    def _covariance_sqrt(self) -> np.ndarray:
        """The symmetric root, so that similar covariances give similar samples for one seed."""
        eigenvalues, eigenvectors = np.linalg.eigh(self.covariance)
        return eigenvectors * eigenvalues.clip(0) ** 0.5 @ eigenvectors.T

    def sample_noise(self, rng: np.random.Generator) -> np.ndarray:
        """Return one sample of `shape`."""
        sample = self._covariance_sqrt @ rng.standard_normal(len(self.covariance))
        return sample.reshape(self.shape)

    def check_action_dim(self, size: int, source: str | Path = "The noise") -> None:
        """Raise an `InputError` that names `source` unless the action dimension is `size`."""
        if self.shape[1] != size:
            raise InputError(f"{source} has action dimension {self.shape[1]}, expected {size}.")

    def save(self, path: str | Path) -> None:
        """Write the noise as JSON."""
        write_text(Path(path), self.model_dump_json() + "\n")

    @classmethod
    def load(cls, path: str | Path, size: int, chunk_length: int | None = None) -> Self:
        """Read a noise file, and check it against the action dimension `size`.

        If `chunk_length` is given, a sample must span either that many steps or one.
        """
        noise = read_manifest(Path(path), cls, FORMAT_VERSION)
        noise.check_action_dim(size, path)
        if chunk_length and noise.shape[0] not in (1, chunk_length):
            raise InputError(
                f"{path} is for chunks of {noise.shape[0]} steps, expected {chunk_length}."
            )
        return noise
