"""The replay buffer. It stores single steps, so that an action window can start at any of them."""

import torch
from torch import Tensor

from foresight_train.control.protocol import index_observations
from foresight_train.control.recordings import Recording, compute_window_indices


class _Column:
    """A growable tensor. Its unused capacity is never written, so it takes no physical memory."""

    def __init__(self) -> None:
        self._storage = self.data = torch.empty(0, dtype=torch.long)

    def extend(self, values: Tensor) -> None:
        length, new_length = len(self.data), len(self.data) + len(values)
        if new_length > len(self._storage):
            self._storage = values.new_empty(2 * new_length, *values.shape[1:])
            if length:
                self._storage[:length] = self.data
        self._storage[length:new_length] = values
        self.data = self._storage[:new_length]


class ReplayBuffer:
    """Concatenated episodes, each with one row per step and one for its final observation.

    Args:
        n_action_steps: The length of the windows that the critic scores.
        discount: The discount factor per step.
    """

    def __init__(self, n_action_steps: int, discount: float) -> None:
        self._n_action_steps, self._discount = n_action_steps, discount
        self._observations: dict[str, _Column] = {}
        self._actions, self._rewards, self._terminated = (_Column() for _ in range(3))
        self._end_indices, self._timesteps = _Column(), _Column()
        self.start_indices = {subset: _Column() for subset in ("critic", "successes", "all")}
        """The valid window starts for the critic, and for each value of `ExpoConfig.imitate`."""

    def add_episode(self, episode: Recording) -> None:
        """Append the rows of `episode`."""
        offset, length = len(self._timesteps.data), len(episode)
        for key, values in episode.observations.items():
            self._observations.setdefault(key, _Column()).extend(values)
        self._actions.extend(torch.cat([episode.actions, episode.actions[-1:]]))
        self._rewards.extend(torch.cat([episode.rewards, torch.zeros(1)]))
        self._end_indices.extend(torch.full([length + 1], offset + length))
        self._terminated.extend(torch.full([length + 1], episode.terminated))
        self._timesteps.extend(torch.arange(length + 1))
        # The rewards after a truncation are unknown, so no critic window may extend past one.
        critic_count = length if episode.terminated else max(length - self._n_action_steps + 1, 0)
        counts = {"critic": critic_count, "successes": length * episode.success, "all": length}
        for subset, count in counts.items():
            self.start_indices[subset].extend(offset + torch.arange(count))

    def has_windows(self, subset: str) -> bool:
        """Return whether `start_indices[subset]` is non-empty."""
        return len(self.start_indices[subset].data) > 0

    def sample_indices(self, subset: str, count: int, generator: torch.Generator) -> Tensor:
        """Sample `count` of `start_indices[subset]` uniformly, with replacement."""
        indices = self.start_indices[subset].data
        return indices[torch.randint(len(indices), [count], generator=generator)]

    def get_observations(self, indices: Tensor) -> dict[str, Tensor]:
        """Return the batch of observations at `indices`."""
        return index_observations({k: c.data for k, c in self._observations.items()}, indices)

    def get_actions(self, indices: Tensor, steps: int) -> Tensor:
        """Return [batch, steps, action_dim] actions, padded with each episode's last action."""
        end_indices = self._end_indices.data[indices]
        return self._actions.data[compute_window_indices(indices, steps, end_indices)]

    def get_inference_delays(self, indices: Tensor, delay: int) -> Tensor:
        """Return the base policy's inference delay at each index: `min(delay, timestep)`."""
        return self._timesteps.data[indices].clamp(max=delay)

    def compute_n_step_transitions(self, indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each window's discounted reward, next index and bootstrap discount.

        The bootstrap discount is `discount ** n_action_steps`, or 0 if the episode terminates.
        """
        end_indices, steps = self._end_indices.data[indices], self._n_action_steps
        rewards = self._rewards.data[compute_window_indices(indices, steps, end_indices)]
        discounted_rewards = rewards @ self._discount ** torch.arange(steps)
        next_indices = (indices + steps).minimum(end_indices)
        is_terminal = self._terminated.data[indices] & (next_indices == end_indices)
        return discounted_rewards, next_indices, ~is_terminal * self._discount**steps
