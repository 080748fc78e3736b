"""Environment wrappers through which an expert or a person overrides the policy's action."""

from typing import Any, SupportsFloat

import gymnasium
import numpy as np

from foresight_train.control.rollouts import Env, ExpertPolicy
from foresight_train.control.teleop.console import TeleopConsole


class InterventionWrapper(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Executes the operator's action, if any, and reports it as `info["intervene_action"]`."""

    def get_intervention_action(self, action: np.ndarray) -> np.ndarray | None:
        """Return the action that overrides the policy's `action`, or None."""
        raise NotImplementedError

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        if (override := self.get_intervention_action(action)) is None:
            return self.env.step(action)
        observation, reward, terminated, truncated, info = self.env.step(override)
        return observation, reward, terminated, truncated, info | {"intervene_action": override}


class ExpertInterventionWrapper(InterventionWrapper):
    """Hands control to `expert` when the policy's action deviates from the expert's.

    Args:
        tolerance: The largest allowed deviation, as a fraction of each action's range.
        steps: The length of an intervention, in environment steps.
        episode_fraction: The fraction of episodes in which the expert may intervene. A critic
            that never observes the outcome of a mistake cannot learn to avoid it.
    """

    def __init__(
        self,
        env: Env,
        expert: ExpertPolicy,
        tolerance: float = 0.3,
        steps: int = 4,
        episode_fraction: float = 0.5,
    ) -> None:
        super().__init__(env)
        assert isinstance(env.action_space, gymnasium.spaces.Box)
        self._space, self._expert = env.action_space, expert
        self._max_deviation = tolerance * (self._space.high - self._space.low)
        self._steps, self._episode_fraction = steps, episode_fraction

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self._is_enabled = np.random.default_rng(seed).random() < self._episode_fraction
        self._remaining_steps = 0
        return super().reset(seed=seed, options=options)

    def get_intervention_action(self, action: np.ndarray) -> np.ndarray | None:
        if not self._is_enabled:
            return None
        space, chunk = self._space, self._expert(self.unwrapped)
        expert_action = np.clip(chunk[0], space.low, space.high).astype(space.dtype)
        if not self._remaining_steps and (abs(expert_action - action) > self._max_deviation).any():
            self._remaining_steps = self._steps
        if not self._remaining_steps:
            return None
        self._remaining_steps -= 1
        return expert_action


class HumanInterventionWrapper(InterventionWrapper):
    """Hands control to a person for as long as they hold a key on the teleoperation page."""

    def __init__(self, env: Env, console: TeleopConsole) -> None:
        super().__init__(env)
        self._console, self._is_active = console, False

    def get_intervention_action(self, action: np.ndarray) -> np.ndarray | None:
        text = "You are driving." if self._is_active else "The policy drives until you hold a key."
        self._console.show_frame(np.asarray(self.render()), status=text)
        command = self._console.wait_for_keys().command
        self._is_active = command is not None
        return command
