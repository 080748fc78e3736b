"""The dynamics of the robot and the people. Images are rendered only on request."""

import math
from functools import cached_property

import numpy as np
from pydantic import Field

from foresight_train.geometry.overlay import Pixels
from foresight_train.geometry.paths import Points
from foresight_train.geometry.poses import make_planar_pose
from foresight_train.utils.config import Config
from foresight_train.world.expert import Expert
from foresight_train.world.layout import ARRIVAL_RADIUS, ROBOT_RADIUS, Mission
from foresight_train.world.render import render_view
from foresight_train.world.scenery import Scenery, build_scenery

STEP_SECONDS = 0.1
MAX_SPEED = 1.0
"""Meters per second."""
MAX_TURN_RATE = 1.5
"""Radians per second."""
MAX_MISSION_STEPS = 300


class DynamicsConfig(Config):
    """Wheel slip and pedestrian motion. Both are disabled by default."""

    slip: float = Field(0, ge=0, le=0.5)
    """The maximum fraction of its motion that a wheel loses, resampled every second."""
    walking_speed: float = Field(0, ge=0, le=2)
    """The speed at which people walk back and forth along y, in meters per second."""
    walking_range: float = Field(0.4, gt=0, le=3)
    """The maximum distance that people walk from their initial position, in meters."""


def integrate_pose(pose: Points, distance: float, angle: float) -> Points:
    """Advance `pose` (x, y, yaw) by `distance` meters while turning by `angle` radians."""
    heading = pose[2] + angle / 2
    return pose + np.array([distance * math.cos(heading), distance * math.sin(heading), angle])


class Robot:
    """The simulation state of one mission. `rng` samples wheel slip and walking directions."""

    def __init__(
        self, mission: Mission, expert: Expert, dynamics: DynamicsConfig, rng: np.random.Generator
    ) -> None:
        self.mission = self._initial_mission = mission
        """The mission, with the people at their current positions."""
        self.expert = expert
        self.pose = self.odometry = np.array(mission.start)
        """The ground-truth (x, y, yaw), and its wheel-odometry estimate, which ignores slip."""
        self.step_count = 0
        self._dynamics = dynamics
        seconds = math.ceil(MAX_MISSION_STEPS * STEP_SECONDS)
        self._traction = 1 - dynamics.slip * rng.random((seconds, 2))
        self._directions = rng.choice([-1, 1], len(mission.people))

    @property
    def elapsed_seconds(self) -> float:
        """The simulated time since the start."""
        return self.step_count * STEP_SECONDS

    @property
    def has_arrived(self) -> bool:
        """Whether the robot is within `ARRIVAL_RADIUS` of the destination."""
        return math.dist(self.pose[:2], self.mission.destination) < ARRIVAL_RADIUS

    @cached_property
    def _initial_scenery(self) -> Scenery:
        return build_scenery(self._initial_mission)

    def compute_clearance(self) -> float:
        """Return the gap to the nearest obstacle or the wall, in meters; negative on contact."""
        wall_clearance = -ROBOT_RADIUS - self.pose[0]
        return min(float(self.mission.compute_clearance(self.pose[:2])), wall_clearance)

    def render_view(self, downscale: int = 1) -> Pixels:
        """Render the camera image, with its width and height divided by `downscale`."""
        is_static = self.mission is self._initial_mission
        scenery = self._initial_scenery if is_static else build_scenery(self.mission)
        return render_view(scenery, make_planar_pose(*self.pose), downscale)

    def get_current_expert(self) -> Expert:
        """Return an expert that accounts for the people's current positions."""
        return self.expert if self.mission is self._initial_mission else Expert(self.mission)

    def step(self, speed: float, turn_rate: float) -> None:
        """Advance by one step at `speed` (m/s) and `turn_rate` (rad/s), clipped to the limits."""
        distance = min(max(speed, -MAX_SPEED), MAX_SPEED) * STEP_SECONDS
        angle = min(max(turn_rate, -MAX_TURN_RATE), MAX_TURN_RATE) * STEP_SECONDS
        self.odometry = integrate_pose(self.odometry, distance, angle)
        left_ratio, right_ratio = self._traction[int(self.elapsed_seconds) % len(self._traction)]
        left = left_ratio * (distance - angle * ROBOT_RADIUS)
        right = right_ratio * (distance + angle * ROBOT_RADIUS)
        true_distance, true_angle = (left + right) / 2, (right - left) / (2 * ROBOT_RADIUS)
        self.pose = integrate_pose(self.pose, true_distance, true_angle)
        self.step_count += 1
        if self._dynamics.walking_speed and self.mission.people:
            self._move_people()

    def _move_people(self) -> None:
        amplitude = self._dynamics.walking_range
        distance = self._dynamics.walking_speed * self.elapsed_seconds
        # A triangle wave that starts at 0.
        offset = abs((distance - amplitude) % (4 * amplitude) - 2 * amplitude) - amplitude
        starts = zip(self._initial_mission.people, self._directions.tolist(), strict=True)
        people = tuple((x, y + direction * offset) for (x, y), direction in starts)
        self.mission = self._initial_mission.model_copy(update={"people": people})
