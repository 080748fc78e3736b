"""The EXPO agent: a base policy, an edit policy and critics.

A window is `config.execute` consecutive actions, scaled to [-1, 1] and flattened to
`window_dim = config.execute * action_dim` values.
"""

from copy import deepcopy
from pathlib import Path

import gymnasium
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from foresight_train.control.expo.config import ExpoConfig
from foresight_train.control.expo.networks import CriticEnsemble, EditPolicy
from foresight_train.control.flow_policy import (
    ObservationEncoder,
    ObservationSpec,
    get_observation_spec,
)
from foresight_train.control.network import ChunkNetwork, load_weights
from foresight_train.control.protocol import (
    ChunkPolicy,
    Observations,
    index_observations,
    predict_chunks,
)
from foresight_train.control.recordings import Recording, compute_window_indices
from foresight_train.control.rollouts import Env, convert_observation_to_arrays, stack_observations
from foresight_train.utils.errors import InputError
from foresight_train.utils.files import atomic_write

_FEATURE_DIM = 64
_NUM_MIN_QS = 2


class Critic(nn.Module):
    """An observation encoder (`senses`) and an ensemble of Q-functions (`members`)."""

    def __init__(self, spec: ObservationSpec, window_dim: int, config: ExpoConfig) -> None:
        super().__init__()
        encoder = ObservationEncoder(spec, _FEATURE_DIM)
        self.senses = nn.Sequential(encoder, nn.LayerNorm(_FEATURE_DIM))
        self.members = CriticEnsemble(config.critics, _FEATURE_DIM, window_dim, config.width)


class Agent(nn.Module):
    """All the networks that an actor needs.

    The names and order of the submodules are the keys of `agent.safetensors`.

    Args:
        base: The policy to fine-tune. An `nn.Module` becomes a submodule and is not copied.
        env: Only its observation and action spaces are read.
        seed: Seeds the initial weights of the critics and the edit policy.
    """

    def __init__(self, base: ChunkPolicy, env: Env, config: ExpoConfig, seed: int = 0) -> None:
        super().__init__()
        sample = stack_observations([convert_observation_to_arrays(env.observation_space.sample())])
        self.observation_spec, space = get_observation_spec(sample), env.action_space
        assert isinstance(space, gymnasium.spaces.Box)
        if not space.is_bounded():
            raise InputError(
                f"The action space {space} must be finite: edit_scale is a fraction of its range."
            )
        self.base, self.config = base, config
        self._low, self._range = torch.tensor(space.low), torch.tensor(space.high - space.low)
        noise = torch.zeros(1, *base.noise_shape)
        self.horizon, self.action_dim = predict_chunks(base, sample, noise).shape[1:]
        self._check_base_policy()
        torch.manual_seed(seed)
        window_dim, width = self.action_dim * config.execute, config.width
        self.critic = Critic(self.observation_spec, window_dim, config)
        self.targets = deepcopy(self.critic.members).requires_grad_(False)
        self.edit = EditPolicy(_FEATURE_DIM, window_dim, width, config.edit_scale)
        self.noise_critic = CriticEnsemble(_NUM_MIN_QS, 2 * _FEATURE_DIM, noise.numel(), width)
        self.device = base.device if isinstance(base, ChunkNetwork) else torch.device("cpu")
        for module in self.critic, self.targets, self.edit, self.noise_critic:
            module.to(self.device)

    def _check_base_policy(self) -> None:
        base, delay, execute = self.base, self.config.delay, self.config.execute
        if self.action_dim != len(self._low):
            raise InputError(
                f"The policy's action dimension is {self.action_dim}, but the environment's is "
                f"{len(self._low)}."
            )
        if delay + execute > self.horizon:
            raise InputError(
                f"delay ({delay}) + execute ({execute}) must be <= the policy's chunk length "
                f"({self.horizon})."
            )
        max_prefix_length = base.config.longest_prefix if isinstance(base, ChunkNetwork) else delay
        if self.config.real_time and max_prefix_length < delay:
            raise InputError(
                "real_time needs a base policy that can continue committed actions. Clone it with "
                f"longest_prefix={delay}."
            )

    def check_recording_shapes(self, recording: Recording) -> None:
        """Raise InputError unless the observations and actions match the agent's environment."""
        actual = get_observation_spec(recording.observations), recording.actions.shape[1]
        if actual != (expected := (self.observation_spec, self.action_dim)):
            raise InputError(f"An episode is from another environment: {actual} != {expected}.")

    def normalize_actions(self, actions: Tensor) -> Tensor:
        """Convert [..., execute, action_dim] actions to [..., window_dim] windows on the device."""
        normalized = (2 * (actions - self._low) / self._range - 1).clamp(-1, 1)
        return normalized.flatten(-2).float().to(self.device)

    def unnormalize_actions(self, windows: Tensor) -> Tensor:
        """Convert [..., window_dim] windows to [..., execute, action_dim] actions on the CPU."""
        normalized = windows.cpu().unflatten(-1, (-1, self.action_dim))
        return (normalized + 1) / 2 * self._range + self._low

    def generate_candidates(
        self, observations: Observations, noise: Tensor, prefix: Tensor
    ) -> Tensor:
        """Denoise a chunk from each noise, and return the window after the committed actions.

        Args:
            noise: [batch, candidates, *noise_shape].
            prefix: [batch, horizon, action_dim]: the committed actions, then NaN.

        Returns:
            [batch, candidates, window_dim].
        """
        num_candidates, config = noise.shape[1], self.config
        kwargs: Observations = {"prefix": prefix} if config.real_time and config.delay else {}
        if isinstance(self.base, ChunkNetwork):
            chunks = predict_chunks(self.base, observations, noise, **kwargs)
        else:  # A user's policy takes one noise for each observation.
            indices = torch.arange(len(noise)).repeat_interleave(num_candidates)
            inputs, kwargs = (index_observations(x, indices) for x in (observations, kwargs))
            chunks = predict_chunks(self.base, inputs, noise.flatten(0, 1), **kwargs)
            chunks = chunks.unflatten(0, (-1, num_candidates))
        prefix_lengths = prefix[..., 0].isfinite().sum(1)
        steps = compute_window_indices(prefix_lengths, config.execute, self.horizon)
        return self.normalize_actions(chunks.take_along_dim(steps[:, None, :, None], 2))

    def compute_target_q(
        self, features: Tensor, candidates: Tensor, generator: torch.Generator
    ) -> Tensor:
        """Return the minimum Q-value of two random target critics, as [batch, candidates]."""
        member_indices = torch.randperm(self.config.critics, generator=generator)[:_NUM_MIN_QS]
        return self.targets(features, candidates, member_indices).amin(0)

    @torch.no_grad()
    def select_best_candidate(
        self, features: Tensor, candidates: Tensor, generator: torch.Generator
    ) -> Tensor:
        """Return the best of `candidates` and of one edit of each, as [batch, 1, window_dim]."""
        windows = torch.cat([candidates, self.edit(features, candidates, generator)[0]], 1)
        best_indices = self.compute_target_q(features, windows, generator).argmax(1)
        return windows.take_along_dim(best_indices[:, None, None], 1)

    def clone_state_dict(self) -> dict[str, Tensor]:
        """Return a copy of the weights that shares no storage, as safetensors requires."""
        return {name: tensor.clone() for name, tensor in self.state_dict().items()}

    def save_weights(self, path: Path) -> None:
        """Write the weights atomically to a safetensors file."""
        with atomic_write(path) as temporary_path:
            save_file(self.clone_state_dict(), temporary_path)

    def load_weights(self, path: Path) -> None:
        """Load the weights that `save` wrote."""
        load_weights(self, path)
