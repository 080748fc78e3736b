"""The policy interface that DART, EXPO, steering and ticket search rely on."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from foresight_train.utils.errors import InputError

Observations = Mapping[str, Tensor]
"""A batch, keyed like the environment's `Dict` space. Any other space has the default key."""

DEFAULT_OBSERVATION_KEY = "observation"


class ChunkPolicy(Protocol):
    """A deterministic map from observations and initial noise to action chunks."""

    @property
    def noise_shape(self) -> tuple[int, ...]:
        """The shape of the noise for one observation."""

    def __call__(self, observations: Observations, noise: Tensor, /) -> Any:
        """Return a tensor or array [batch, steps, action] for `noise` [batch, *noise_shape]."""


def index_observations(observations: Observations, index: Any) -> dict[str, Tensor]:
    """Apply `index` to the batch dimension of every key."""
    if isinstance(index, Tensor):  # For images, several times faster than advanced indexing.
        return {key: batch.index_select(0, index) for key, batch in observations.items()}
    return {key: batch[index] for key, batch in observations.items()}


def concatenate_observations(batches: Sequence[Observations]) -> dict[str, Tensor]:
    """Concatenate `batches` along the batch dimension."""
    return {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}


@torch.no_grad()
def predict_chunks(
    policy: ChunkPolicy, observations: Observations, noise: Tensor, **conditioning: Tensor
) -> Tensor:
    """Call `policy` without gradients, and return its chunks as float32 on the CPU.

    Raises:
        InputError: The chunks have the wrong shape or are not finite.
    """
    chunks = torch.as_tensor(policy(observations, noise, **conditioning)).float().cpu()
    if chunks.ndim != 2 + noise.ndim - len(policy.noise_shape) or len(chunks) != len(noise):
        raise InputError(
            f"For {len(noise)} observations the policy returned shape {list(chunks.shape)}, "
            "expected [batch, steps, action]."
        )
    if not chunks.isfinite().all():
        raise InputError("The policy returned an action that is not finite.")
    return chunks


def compute_policy_fingerprint(policy: ChunkPolicy) -> str:
    """Return a hash of a torch module's weights, or the class name of any other policy."""
    if not isinstance(policy, nn.Module):
        return type(policy).__qualname__
    digest = hashlib.sha256()
    for weights in filter(torch.is_tensor, policy.state_dict().values()):
        digest.update(weights.cpu().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()[:32]
