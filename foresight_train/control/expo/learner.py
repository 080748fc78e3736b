"""The EXPO updates. The base policy learns only by imitation: no Q-value gradient reaches it."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from foresight_train.control.augmentation import jitter_images
from foresight_train.control.expo.agent import Agent
from foresight_train.control.expo.replay import ReplayBuffer
from foresight_train.control.imitation import make_action_prefix
from foresight_train.control.recordings import Recording
from foresight_train.training.config import TrainingConfig
from foresight_train.training.optimizer import Optimizer

_EMPTY_PREFIX_FRACTION = 0.2
"""The fraction of base policy examples without committed actions, as at an episode's start."""


class Learner:
    """Trains an agent off-policy from a replay buffer.

    The base policy is frozen unless it is an `nn.Module` with a `loss` method.
    """

    def __init__(self, agent: Agent, seed: int = 0) -> None:
        self.agent, self.config = agent, agent.config
        self.replay_buffer = ReplayBuffer(self.config.execute, self.config.discount)
        self.episode_count = self.update_count = self._env_step_count = 0
        self._generator = torch.Generator().manual_seed(seed)
        self._optimizers: dict[str, Optimizer[Any]] = {}
        self._add_optimizer("critic", agent.critic, self.config.learning_rate)
        self._add_optimizer("edit", agent.edit, self.config.learning_rate)
        if self.config.noises:
            self._add_optimizer("noise", agent.noise_critic, self.config.learning_rate)
        if isinstance(agent.base, nn.Module) and hasattr(agent.base, "loss"):
            self._add_optimizer("base", agent.base, self.config.base_learning_rate)

    def _add_optimizer(self, name: str, module: nn.Module, learning_rate: float) -> None:
        config = TrainingConfig(learning_rate=learning_rate, ramp=0, decay="none", weight_decay=0)
        self._optimizers[name] = Optimizer(module, config)

    def add_episode(self, episode: Recording, is_demo: bool = False) -> None:
        """Add `episode` to the replay buffer. A demonstration adds no pending updates."""
        self.agent.check_recording_shapes(episode)
        self.replay_buffer.add_episode(episode)
        if not is_demo:
            self.episode_count += 1
            self._env_step_count += len(episode)

    @property
    def pending_update_count(self) -> int:
        """The number of updates that are due for the environment steps collected so far."""
        is_ready = self.episode_count >= min(self.config.round, self.config.episodes)
        if not (is_ready and self.replay_buffer.has_windows("critic")):
            return 0
        return max(int(self._env_step_count / self.config.steps_per_update) - self.update_count, 0)

    def _sample_indices(self, subset: str) -> Tensor:
        return self.replay_buffer.sample_indices(subset, self.config.batch_size, self._generator)

    def _step_optimizer(self, name: str, loss: Tensor) -> dict[str, float]:
        optimizer = self._optimizers[name]
        loss_value = optimizer.accumulate_gradients([loss], lambda *_: {"loss": loss})["loss"]
        optimizer.step(loss_value)
        return {f"{name}_loss": loss_value}

    def _encode_observations(self, indices: Tensor, augment: bool = False) -> Tensor:
        """Encode the observation from which the actor selects the window at each index."""
        if not self.config.real_time:
            indices = indices - self.replay_buffer.get_inference_delays(indices, self.config.delay)
        batch = self.replay_buffer.get_observations(indices)
        return self.agent.critic.senses(jitter_images(batch, self._generator) if augment else batch)

    def _get_executed_windows(self, indices: Tensor) -> Tensor:
        actions = self.replay_buffer.get_actions(indices, self.config.execute)
        return self.agent.normalize_actions(actions)[:, None]

    @torch.no_grad()
    def _compute_target_value(self, indices: Tensor) -> tuple[Tensor, dict[str, float]]:
        """Return the target Q-value of the window that the agent would select at each index.

        This also takes the noise critic's gradient step, and returns its metrics.
        """
        agent, config, generator = self.agent, self.config, self._generator
        delays = self.replay_buffer.get_inference_delays(indices, config.delay)
        delayed_observations = self.replay_buffer.get_observations(indices - delays)
        features = self._encode_observations(indices)
        actions = self.replay_buffer.get_actions(indices - delays, agent.horizon)
        prefix = make_action_prefix(actions, delays)
        shape = len(indices), config.noises or config.candidates, *agent.base.noise_shape
        noise, metrics = torch.randn(shape, generator=generator).to(agent.device), {}
        if config.noises:
            joint_features = torch.cat([agent.critic.senses(delayed_observations), features], 1)
            best_indices = agent.noise_critic(joint_features, noise.flatten(2)).amin(0).argmax(1)
            noise = noise[torch.arange(len(indices)), best_indices, None]
        candidates = agent.generate_candidates(delayed_observations, noise, prefix)
        if config.noises:
            unedited_q = agent.compute_target_q(features, candidates, generator)
            with torch.enable_grad():
                errors = agent.noise_critic(joint_features, noise.flatten(2)) - unedited_q
                metrics = self._step_optimizer("noise", errors.square().mean())
        best_windows = agent.select_best_candidate(features, candidates, generator)
        return agent.compute_target_q(features, best_windows, generator)[:, 0], metrics

    def _train_critic(self, indices: Tensor) -> tuple[Tensor, dict[str, float]]:
        """Take one temporal-difference step. Return the detached features and the metrics."""
        agent = self.agent
        rewards, next_indices, discounts = self.replay_buffer.compute_n_step_transitions(indices)
        next_values, metrics = self._compute_target_value(next_indices)
        targets = rewards.to(next_values) + discounts.to(next_values) * next_values
        features = self._encode_observations(indices, self.config.augment)
        q_values = agent.critic.members(features, self._get_executed_windows(indices))[..., 0]
        metrics |= self._step_optimizer("critic", (q_values - targets).square().mean())
        with torch.no_grad():
            pairs = zip(agent.targets.parameters(), agent.critic.members.parameters(), strict=True)
            for target, online in pairs:
                target.lerp_(online, self.config.polyak)
        return features.detach(), metrics | {"value": float(targets.mean())}

    def _train_edit_policy(self, indices: Tensor, features: Tensor) -> dict[str, float]:
        """Take one soft actor-critic step, with a target entropy of -window_dim / 2."""
        edit, critics = self.agent.edit, self.agent.critic.members
        edited, log_density = edit(features, self._get_executed_windows(indices), self._generator)
        frozen = {name: parameter.detach() for name, parameter in critics.named_parameters()}
        q_value = torch.func.functional_call(critics, frozen, (features, edited)).mean()
        temperature, entropy = edit.log_temperature.exp(), -log_density.mean()
        excess_entropy = entropy.detach() + edited.shape[-1] / 2
        loss = temperature * excess_entropy - temperature.detach() * entropy - q_value
        return self._step_optimizer("edit", loss)

    def _train_base_policy(self) -> dict[str, float]:
        config, indices, kwargs = self.config, self._sample_indices(self.config.imitate), {}
        chunks = self.replay_buffer.get_actions(indices, self.agent.horizon)
        if config.real_time and config.delay:
            is_delayed = torch.rand(len(chunks), generator=self._generator) > _EMPTY_PREFIX_FRACTION
            kwargs["prefix"] = make_action_prefix(chunks, config.delay * is_delayed)
        observations = self.replay_buffer.get_observations(indices)
        loss = self._optimizers["base"].module.loss(observations, chunks, self._generator, **kwargs)
        return self._step_optimizer("base", loss)

    def run_update(self) -> dict[str, float]:
        """Take `critic_steps` critic steps and one step of each policy, and return the metrics."""
        for _ in range(self.config.critic_steps):
            indices = self._sample_indices("critic")
            features, metrics = self._train_critic(indices)
        metrics |= self._train_edit_policy(indices, features)
        if "base" in self._optimizers and self.replay_buffer.has_windows(self.config.imitate):
            metrics |= self._train_base_policy()
        self.update_count += 1
        return metrics

    def state_dict(self) -> dict[str, Any]:
        """Return the training state without the replay buffer. Its keys are a stored format."""
        optimizers = {
            name: optimizer.save_state(Path()) for name, optimizer in self._optimizers.items()
        }
        progress = {"updates": self.update_count, "generator": self._generator.get_state()}
        return progress | {"agent": self.agent.state_dict(), "optimisers": optimizers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        self.update_count = state["updates"]
        self._generator.set_state(state["generator"])
        self.agent.load_state_dict(state["agent"])
        for name, optimizer in self._optimizers.items():
            optimizer.load_state(state["optimisers"][name], Path())
