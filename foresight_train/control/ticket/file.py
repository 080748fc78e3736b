"""The ticket record and its JSON file."""

from pathlib import Path
from typing import Self

import numpy as np
from pydantic import PositiveInt, model_validator

from foresight_train.control.protocol import ChunkPolicy, compute_policy_fingerprint
from foresight_train.utils.config import Config, read_manifest
from foresight_train.utils.errors import InputError
from foresight_train.utils.files import write_text

FORMAT_VERSION = 1


class Ticket(Config):
    """A constant initial noise for one specific policy."""

    version: int = FORMAT_VERSION
    """Format version of the file."""
    policy: str
    """The fingerprint of the policy that the ticket was found for."""
    shape: tuple[PositiveInt, ...]
    """The policy's `noise_shape`."""
    noise: tuple[float, ...] | None
    """The flattened noise, or None for Gaussian noise if no candidate outperformed it."""

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if self.noise is not None and len(self.noise) != np.prod(self.shape):
            raise ValueError(f"noise has {len(self.noise)} values, but shape is {list(self.shape)}")
        return self

    @classmethod
    def from_noise(cls, policy: ChunkPolicy, noise: np.ndarray | None) -> Self:
        """Create a ticket for `policy`. A `noise` of None stands for Gaussian noise."""
        flat = None if noise is None else tuple(noise.ravel().tolist())
        return cls(policy=compute_policy_fingerprint(policy), shape=policy.noise_shape, noise=flat)

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        """Return the initial noise for one policy call. `rng` is used only if `noise` is None."""
        if self.noise is None:
            return rng.standard_normal(self.shape)
        return np.reshape(self.noise, self.shape)

    def save(self, path: str | Path) -> None:
        """Write the ticket as JSON."""
        write_text(Path(path), self.model_dump_json() + "\n")

    @classmethod
    def load(cls, path: str | Path, policy: ChunkPolicy) -> Self:
        """Read a ticket. Raise `InputError` unless its shape and fingerprint match `policy`."""
        ticket = read_manifest(Path(path), cls, FORMAT_VERSION)
        if ticket.shape != tuple(policy.noise_shape):
            raise InputError(
                f"{path} is noise of shape {list(ticket.shape)}, and this policy takes "
                f"{list(policy.noise_shape)}."
            )
        if ticket.policy != compute_policy_fingerprint(policy):
            raise InputError(
                f"{path} was found for other weights, and tickets do not transfer between them. "
                "Search again with `foresight policy ticket`."
            )
        return ticket
