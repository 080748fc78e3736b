"""Gymnasium wrappers that perturb the executed action and report the commanded one as the label."""

from collections import deque
from typing import Any, Self, SupportsFloat

import gymnasium
import numpy as np
from pydantic import Field, PositiveInt, model_validator

from foresight_train.control.dart.noise import ActionNoise
from foresight_train.control.rollouts import Env
from foresight_train.utils.config import Config


class ActionNoiseWrapper(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Adds `noise` to every action.

    `info["label"]` is the commanded action, and `info["push"]` is the offset after clipping.
    """

    def __init__(self, env: Env, noise: ActionNoise) -> None:
        super().__init__(env)
        assert isinstance(env.action_space, gymnasium.spaces.Box)
        self._space, self._noise = env.action_space, noise
        noise.check_action_dim(self._space.shape[0])
        self.enabled = True
        """Whether noise is added. Disabling it also cancels a perturbation in progress."""
        self._rng = np.random.default_rng()
        self._offset_queue: deque[np.ndarray] = deque()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._rng = np.random.default_rng([seed, 2])
        self._offset_queue.clear()
        return super().reset(seed=seed, options=options)

    def _sample_offsets(self) -> np.ndarray:
        """Return the offsets of the next steps, [steps, action]."""
        return self._noise.sample_noise(self._rng)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        label = executed = np.array(action, self._space.dtype)
        if self.enabled:
            if not self._offset_queue:
                self._offset_queue.extend(self._sample_offsets())
            perturbed = label + self._offset_queue.popleft()
            executed = perturbed.clip(self._space.low, self._space.high).astype(label.dtype)
        else:
            self._offset_queue.clear()
        observation, reward, terminated, truncated, info = self.env.step(executed)
        info = info | {"label": label, "push": executed - label}
        return observation, reward, terminated, truncated, info


class PerturbationConfig(Config):
    """The timing and magnitude of perturbations during teleoperation."""

    steps: PositiveInt = 2
    """Duration of a perturbation in steps. An operator offsets a longer one, biasing the labels."""
    rest: tuple[PositiveInt, PositiveInt] = (5, 12)
    """Minimum and maximum number of unperturbed steps before each perturbation."""
    bound: float = Field(0.3, gt=0, le=1)
    """Maximum magnitude of a perturbation, as a fraction of each action dimension's range."""

    @model_validator(mode="after")
    def _check_rest(self) -> Self:
        if self.rest[0] > self.rest[1]:
            raise ValueError(f"rest must be [minimum, maximum], got {list(self.rest)}")
        return self


class Pushes(ActionNoiseWrapper):
    """Applies short, bounded perturbations at random intervals, for human teleoperation."""

    def __init__(
        self, env: Env, noise: ActionNoise, config: PerturbationConfig | None = None
    ) -> None:
        super().__init__(env, noise.to_per_step_noise())
        self._config = config or PerturbationConfig()
        if not self._space.is_bounded():
            raise ValueError(f"Pushes needs an action space with finite bounds, got {self._space}.")

    def _sample_offsets(self) -> np.ndarray:
        max_offset = self._config.bound * (self._space.high - self._space.low)
        offset = self._noise.sample_noise(self._rng).clip(-max_offset, max_offset)
        interval_steps = self._rng.integers(*self._config.rest, endpoint=True)
        return np.vstack([0 * offset] * interval_steps + [offset] * self._config.steps)
