"""Planners for closed-loop missions: the expert, a straight line and a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from foresight_train.control.chunks import WaypointProjector, resample_to_chunk
from foresight_train.geometry.paths import Points
from foresight_train.geometry.poses import to_body_frame_2d
from foresight_train.loop.episode import Episode
from foresight_train.models.backends.base import GenerationBackend
from foresight_train.models.rollout import RolloutState, run_rollouts
from foresight_train.scenes.frame import Frame
from foresight_train.scenes.scene_extraction import FrameHistory
from foresight_train.world.robot import Robot

_STRAIGHT_ROUTE_METERS = 5.0


class PlannerOutput(NamedTuple):
    """The result of one planning call for one robot."""

    chunk: Points | None
    """Waypoints of shape (N, 2), in meters in the robot's frame. None for an invalid plan."""
    turn_count: int = 1
    """The number of completions generated. Each adds `DriveConfig.latency` to the delay."""


MissionPlanner = Callable[[Sequence[tuple[int, Robot]]], list[PlannerOutput]]
"""Maps (mission index, robot) pairs to an output for each."""


def plan_expert_routes(robots: Sequence[tuple[int, Robot]]) -> list[PlannerOutput]:
    """Return the simulator expert's route from each robot's true pose."""
    routes = (
        to_body_frame_2d(robot.get_current_expert().compute_route(robot.pose[:2]), robot.pose)
        for _, robot in robots
    )
    return [PlannerOutput(resample_to_chunk(route)) for route in routes]


def plan_straight_routes(robots: Sequence[tuple[int, Robot]]) -> list[PlannerOutput]:
    """Return a route 5 m straight ahead for each robot."""
    return [PlannerOutput(resample_to_chunk(np.array([[_STRAIGHT_ROUTE_METERS, 0]])))] * len(robots)


@dataclass
class ModelPlanner:
    """Plans with a model that observes only the camera and the goal.

    It keeps each mission's frames, so use one instance for one call of `run_missions`.
    """

    backend: GenerationBackend
    waypoint_projector: WaypointProjector
    max_refinement_rounds: int
    seed: int = 0

    def __post_init__(self) -> None:
        self._histories: dict[int, tuple[FrameHistory, list[Frame]]] = {}

    def _create_state(self, mission_index: int, robot: Robot) -> RolloutState:
        history, frames = self._histories.setdefault(mission_index, (FrameHistory(spacing=1.0), []))
        frames.append(Frame.from_pixels(robot.render_view()))
        inputs = tuple(frames[i] for i in history.add_frame(len(frames) - 1, robot.odometry[:2]))
        name, rounds = f"{mission_index}/{len(frames)}", self.max_refinement_rounds
        episode = Episode(inputs, robot.mission.goal, self.backend.format, rounds)
        return RolloutState.from_episode(episode, name, self.seed, max_turns=2 * rounds + 1)

    def __call__(self, robots: Sequence[tuple[int, Robot]]) -> list[PlannerOutput]:
        """Run one episode for each robot, and project its final plan to waypoints."""
        states = [self._create_state(index, robot) for index, robot in robots]
        run_rollouts(states, self.backend)
        episodes, chunks = [state.episode for state in states], {}
        if valid := [episode for episode in episodes if episode.plans[-1] is not None]:
            images = [episode.history[-1].decode_pixels() for episode in valid]
            plans = np.array([episode.plans[-1] for episode in valid])
            chunks = dict(zip(valid, self.waypoint_projector(images, plans), strict=True))
        return [PlannerOutput(chunks.get(episode), len(episode.turns)) for episode in episodes]
