"""The plaza as a Gymnasium environment."""

import string
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from foresight_train.geometry.paths import Points
from foresight_train.world.layout import CAMERA, Category, Mission
from foresight_train.world.missions import sample_mission
from foresight_train.world.robot import (
    MAX_MISSION_STEPS,
    MAX_SPEED,
    MAX_TURN_RATE,
    STEP_SECONDS,
    DynamicsConfig,
    Robot,
)

Observation = dict[str, Any]


class PlazaEnv(gymnasium.Env[Observation, NDArray[np.float32]]):
    """A differential-drive robot. An action is (speed, turn rate) as fractions of their limits.

    The reward is 1 on reaching the target gate. A collision terminates with a reward of 0.

    Args:
        category: The mission category. If None, each reset samples one.
        render_mode: None or "rgb_array".
        **dynamics: The fields of `DynamicsConfig`: `slip`, `walking_speed` and `walking_range`.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": round(1 / STEP_SECONDS)}  # noqa: RUF012

    def __init__(
        self, category: Category | None = None, render_mode: str | None = None, **dynamics: float
    ) -> None:
        self.dynamics_config = DynamicsConfig(**dynamics)
        self.category = category
        self.render_mode = render_mode
        self.action_space = spaces.Box(-1, 1, (2,), np.float32)
        self.observation_space = spaces.Dict(
            image=spaces.Box(0, 255, (CAMERA.height, CAMERA.width, 3), np.uint8),
            goal=spaces.Text(128, charset=string.ascii_letters + " "),
        )

    @property
    def mission(self) -> Mission:
        """The current mission, with the people at their current positions."""
        return self.robot.mission

    @property
    def pose(self) -> Points:
        """The robot's ground-truth (x, y, yaw)."""
        return self.robot.pose

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        mission, self.expert = sample_mission(self.np_random, self.category)
        self.robot = Robot(mission, self.expert, self.dynamics_config, self.np_random)
        return self._get_observation(), {"category": self.mission.category}

    def step(
        self, action: NDArray[np.float32]
    ) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        if not np.isfinite(action).all():
            raise ValueError(f"The action {action} is not finite.")
        self.robot.step(float(action[0]) * MAX_SPEED, float(action[1]) * MAX_TURN_RATE)
        success = self.robot.has_arrived
        collision = bool(self.robot.compute_clearance() < 0) and not success
        info = {"success": success, "collision": collision}
        truncated = self.robot.step_count >= MAX_MISSION_STEPS
        return self._get_observation(), float(success), success or collision, truncated, info

    def render(self) -> Any:
        return self.robot.render_view()

    def expert_action(self) -> NDArray[np.float32]:
        """Return the expert's action in the current state."""
        return self.robot.get_current_expert().compute_action(self.pose)

    def _get_observation(self) -> Observation:
        return {"image": self.render(), "goal": self.mission.goal}
