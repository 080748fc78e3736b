"""Closed-loop missions in the built-in world, with a scripted operator who intervenes."""

import math
from collections import deque
from collections.abc import Iterator
from itertools import batched
from typing import Literal, NamedTuple

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from foresight_train.benchmark.closed_loop.planners import MissionPlanner, PlannerOutput
from foresight_train.control.pursuit import Limits, PurePursuit
from foresight_train.geometry.paths import Points, compute_arc_lengths, resample_polyline
from foresight_train.geometry.poses import to_body_frame_2d, to_world_frame_2d
from foresight_train.scenes.scene import SPLITS
from foresight_train.utils.logging import track_progress
from foresight_train.world.layout import Mission
from foresight_train.world.missions import sample_mission
from foresight_train.world.robot import MAX_MISSION_STEPS, STEP_SECONDS, DynamicsConfig, Robot

InterventionCause = Literal["stuck", "about to collide", "off the route"]

STUCK_SECONDS, STUCK_METERS = 3.0, 0.1
MIN_CLEARANCE_METERS = 0.05
OFF_ROUTE_METERS = 1.5
MAX_INTERVENTIONS = 5
_RESET_ADVANCE_METERS = 0.5
_RESET_CLEARANCE_METERS = 0.15


class DriveConfig(DynamicsConfig):
    """The missions of a closed-loop evaluation, and the timing of the planner."""

    missions: PositiveInt = 300
    """The number of missions for each planner."""
    slip: float = Field(0.05, ge=0, le=0.5)
    """The maximum fraction of its motion that each wheel loses, resampled every second."""
    walking_speed: float = Field(0.2, ge=0, le=2)
    """The speed in m/s at which people walk from side to side."""
    replan_seconds: PositiveFloat = 1.0
    """The minimum simulated time between two planning calls."""
    latency: NonNegativeFloat = 0.1
    """Simulated seconds for each completion, during which the robot follows its previous plan."""
    commit_metres: NonNegativeFloat = 2.5
    """With fewer meters left, a plan is followed to its end, because the rest is out of view."""
    limits: Limits = Limits()
    """The speed and turn rate limits of the pure pursuit controller."""
    batch_size: PositiveInt = 100
    """The number of missions that run together and share each planning call."""


class TrajectoryStep(NamedTuple):
    """The state after one simulation step, for animations."""

    pose: Points
    """(x, y, yaw) in the world frame."""
    mission: Mission
    path: Points
    """The remaining path that the controller is tracking, in the robot's frame."""
    intervention: InterventionCause | None


class MissionRollout:
    """One mission. Alternate `apply_planner_output` and `step_until_replan` until `is_done`."""

    def __init__(self, mission_index: int, config: DriveConfig, seed: int) -> None:
        # Simulated datasets use the seed streams below len(SPLITS), so this one is held out.
        rng = np.random.default_rng([seed, len(SPLITS), mission_index])
        self.mission_index, self._config = mission_index, config
        self.robot = robot = Robot(*sample_mission(rng), config, rng)
        self.expert_route = resample_polyline(robot.expert.compute_route(robot.pose[:2]), 128)
        self.interventions: list[InterventionCause] = []
        self.trajectory_steps: list[TrajectoryStep] = []
        self.distance_driven = 0.0
        self._reset_controller()

    def _reset_controller(self) -> None:
        self._controller: PurePursuit | None = None
        self._pending_plan: tuple[float, Points] | None = None
        self._last_plan_time = -math.inf
        window_size = round(STUCK_SECONDS / STEP_SECONDS) + 1
        self._recent_positions = deque([self.robot.pose[:2]], window_size)

    @property
    def is_done(self) -> bool:
        """Whether the robot has arrived, or reached the step or intervention limit."""
        robot, is_aborted = self.robot, len(self.interventions) >= MAX_INTERVENTIONS
        return robot.has_arrived or is_aborted or robot.step_count >= MAX_MISSION_STEPS

    @property
    def is_success(self) -> bool:
        """Whether the robot has arrived without an intervention."""
        return self.robot.has_arrived and not self.interventions

    @property
    def path_efficiency(self) -> float:
        """The expert route's length over the distance driven plus that remaining, at most 1."""
        remaining = math.dist(self.robot.pose[:2], self.expert_route[-1])
        route_length = compute_arc_lengths(self.expert_route)[-1]
        return min(1.0, route_length / (self.distance_driven + remaining))

    def apply_planner_output(self, output: PlannerOutput) -> None:
        """Schedule `output.chunk` to replace the current path after the planning latency."""
        robot = self.robot
        self._last_plan_time = robot.elapsed_seconds
        if output.chunk is not None:
            path = to_world_frame_2d(np.vstack([np.zeros(2), output.chunk]), robot.odometry)
            latency = output.turn_count * self._config.latency
            self._pending_plan = robot.elapsed_seconds + latency, path

    def _should_replan(self) -> bool:
        plan_age = self.robot.elapsed_seconds - self._last_plan_time
        is_due = plan_age + 1e-9 >= self._config.replan_seconds
        remaining = self._controller.remaining_distance if self._controller else math.inf
        return is_due and not self._pending_plan and remaining >= self._config.commit_metres

    def step_until_replan(self) -> None:
        """Step the simulation until a new plan is due or the mission is done."""
        robot = self.robot
        while not self.is_done and not self._should_replan():
            if self._pending_plan and self._pending_plan[0] <= robot.elapsed_seconds + 1e-9:
                self._controller = PurePursuit(self._pending_plan[1], self._config.limits)
                self._pending_plan = None
            command = self._controller.command(robot.odometry) if self._controller else (0.0, 0.0)
            if not any(command):
                self._controller = None
            robot.step(*command)
            self.distance_driven += math.dist(self._recent_positions[-1], robot.pose[:2])
            self._recent_positions.append(robot.pose[:2])
            cause = None if robot.has_arrived else self._detect_intervention()
            path = self._controller.remaining_path if self._controller else np.zeros((0, 2))
            path = to_body_frame_2d(path, robot.odometry)
            self.trajectory_steps.append(TrajectoryStep(robot.pose, robot.mission, path, cause))
            if cause:
                self._apply_intervention(cause)

    def _compute_route_distances(self) -> Points:
        return np.linalg.norm(self.expert_route - self.robot.pose[:2], axis=1)

    def _detect_intervention(self) -> InterventionCause | None:
        if self.robot.compute_clearance() < MIN_CLEARANCE_METERS:
            return "about to collide"
        if self._compute_route_distances().min() > OFF_ROUTE_METERS:
            return "off the route"
        is_window_full = len(self._recent_positions) == self._recent_positions.maxlen
        displacement = math.dist(self._recent_positions[0], self._recent_positions[-1])
        return "stuck" if is_window_full and displacement < STUCK_METERS else None

    def _apply_intervention(self, cause: InterventionCause) -> None:
        """Move the robot to the next obstacle-free point at least 0.5 m along the expert route."""
        self.interventions.append(cause)
        route, arc_lengths = self.expert_route, compute_arc_lengths(self.expert_route)
        start = arc_lengths[self._compute_route_distances().argmin()] + _RESET_ADVANCE_METERS
        is_clear = self.robot.mission.compute_clearance(route) > _RESET_CLEARANCE_METERS
        is_valid = is_clear & (arc_lengths >= start)
        index = int(is_valid.argmax()) if is_valid.any() else -1
        dx, dy = np.gradient(route, axis=0)[index]
        self.robot.pose = np.append(route[index], math.atan2(dy, dx))
        self._reset_controller()


def run_missions(
    planner: MissionPlanner, config: DriveConfig, seed: int = 0
) -> Iterator[MissionRollout]:
    """Yield each finished mission. Missions, wheel slip and people depend only on `seed`."""
    batches = list(batched(range(config.missions), config.batch_size, strict=False))
    for indices in track_progress(batches, "Driving"):
        rollouts = [MissionRollout(index, config, seed) for index in indices]
        while active := [rollout for rollout in rollouts if not rollout.is_done]:
            outputs = planner([(rollout.mission_index, rollout.robot) for rollout in active])
            for rollout, output in zip(active, outputs, strict=True):
                rollout.apply_planner_output(output)
                rollout.step_until_replan()
        yield from rollouts
