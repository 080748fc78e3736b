"""The built-in tasks as a Gymnasium environment, and an adapter for policies that output paths."""

import math
from functools import partial
from typing import Annotated, Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from pydantic import AfterValidator
from torch import Tensor, nn

from foresight_train.control.encoders import SMALL_IMAGE_SIZE
from foresight_train.control.policy import (
    CHUNK_SHAPE,
    WaypointPolicy,
    WaypointPolicyConfig,
    check_observation_keys,
)
from foresight_train.control.protocol import Observations
from foresight_train.control.rollouts import Arena
from foresight_train.control.velocity_commands import (
    COMMAND_SECONDS,
    VELOCITY_LIMITS,
    convert_path_to_commands,
)
from foresight_train.geometry.paths import NUM_WAYPOINTS, Points
from foresight_train.geometry.poses import append_zero_height, to_body_frame_2d
from foresight_train.world.expert import Expert
from foresight_train.world.layout import CAMERA
from foresight_train.world.robot import STEP_SECONDS, Robot
from foresight_train.world.tasks import get_task

MAX_TASK_STEPS = 60
TASK_POLICY_CONFIG = WaypointPolicyConfig(reads="end", emits="commands", flow_steps=5)
TASK_OBSERVATION_SPEC = {
    "image": ("image", (*SMALL_IMAGE_SIZE[::-1], 3)),
    "plan": ("numbers", CHUNK_SHAPE),
}

_PLAN_START = np.array([0.5, 1.0])
_PLAN_FRACTIONS = np.linspace(0, 1, NUM_WAYPOINTS)[:, None]
_MIN_TARGET_METERS, _MAX_BEARING_RADIANS = 1.3, 0.8


def _make_straight_plan(target: Points) -> Points:
    """Return a straight image-space plan toward `target` (robot frame), clamped into view."""
    bearing = math.atan2(target[1], target[0])
    bearing = min(max(bearing, -_MAX_BEARING_RADIANS), _MAX_BEARING_RADIANS)
    distance = max(math.hypot(*target), _MIN_TARGET_METERS)
    end, _ = CAMERA.project_points(distance * np.array([[math.cos(bearing), math.sin(bearing), 0]]))
    return _PLAN_START + _PLAN_FRACTIONS * (end.clip(0, 1) - _PLAN_START)


class TaskEnv(gymnasium.Env[dict[str, Any], np.ndarray]):
    """A built-in navigation task, whose action is one normalized velocity command.

    Reaching the gate gives a reward of 1. That or a collision terminates the episode.

    Args:
        task: The task's name.
        use_expert_route: Whether the `plan` observation follows the expert's route. Otherwise it
            points straight at the gate.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": round(1 / COMMAND_SECONDS)}  # noqa: RUF012
    render_mode = "rgb_array"

    def __init__(self, task: str, use_expert_route: bool = False) -> None:
        self._task, self.use_expert_route = get_task(task), use_expert_route
        self.action_space = spaces.Box(-1, 1, (2,), np.float32)
        self.observation_space = spaces.Dict(
            image=spaces.Box(0, 255, (*SMALL_IMAGE_SIZE[::-1], 3), np.uint8),
            plan=spaces.Box(0, 1, CHUNK_SHAPE, np.float32),
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        super().reset(seed=seed)
        mission = self._task.sample_mission(self.np_random)
        self.robot = Robot(mission, Expert(mission), self._task.dynamics_config, self.np_random)
        return self._get_observation(), {}

    def step(
        self, action: np.ndarray
    ) -> tuple[dict[str, np.ndarray], float, bool, bool, dict[str, Any]]:
        robot, substep_count = self.robot, round(COMMAND_SECONDS / STEP_SECONDS)
        for _ in range(substep_count):
            robot.step(*(action * VELOCITY_LIMITS).tolist())
        # One check suffices: a command moves the robot less than its radius, so it cannot tunnel.
        success = robot.has_arrived
        collision = bool(robot.compute_clearance() < 0) and not success
        info = {"success": success, "collision": collision}
        truncated = robot.step_count >= substep_count * MAX_TASK_STEPS
        return self._get_observation(), float(success), success or collision, truncated, info

    def render(self) -> Any:
        return self.robot.render_view()

    def _compute_route(self) -> Points:
        pose = self.robot.pose
        return to_body_frame_2d(self.robot.get_current_expert().compute_route(pose[:2]), pose)

    def compute_expert_chunk(self) -> np.ndarray:
        """Return the commands [10, 2] that follow the expert's route from the current state."""
        return convert_path_to_commands(self._compute_route()[1:])

    def _get_observation(self) -> dict[str, np.ndarray]:
        robot, plan = self.robot, None
        if self.use_expert_route:
            plan = CAMERA.project_path_to_plan(append_zero_height(self._compute_route()))
        if plan is None:
            plan = _make_straight_plan(to_body_frame_2d(robot.mission.destination, robot.pose))
        image = robot.render_view(CAMERA.width // SMALL_IMAGE_SIZE[0])
        return {"image": image, "plan": plan.astype(np.float32)}


def _validate_task_name(name: str) -> str:
    get_task(name)
    return name.lower()


TaskName = Annotated[str, AfterValidator(_validate_task_name)]


def make_task_arena(task: str, n_action_steps: int = 4, use_expert_route: bool = False) -> Arena:
    """Return an arena of `TaskEnv` environments. An unknown `task` fails immediately."""
    get_task(task)
    return Arena(partial(TaskEnv, task, use_expert_route), n_action_steps)


class PurePursuitWrapper(nn.Module):
    """Converts the waypoints of `policy` to `chunk_length` velocity commands by pure pursuit."""

    noise_shape = CHUNK_SHAPE

    def __init__(self, policy: WaypointPolicy, chunk_length: int = NUM_WAYPOINTS) -> None:
        super().__init__()
        self.policy, self._chunk_length = policy, chunk_length

    def forward(self, observations: Observations, noise: Tensor) -> Tensor:
        check_observation_keys(observations)
        frames, plans = observations["image"].numpy(), observations["plan"].numpy()
        paths = self.policy.waypoints(list(frames), plans, noise.numpy())
        commands = [convert_path_to_commands(path, self._chunk_length) for path in paths]
        return torch.tensor(np.array(commands))
