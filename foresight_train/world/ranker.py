"""The scripted annotator's cost function, which is independent of the expert's plan."""

from dataclasses import dataclass

import numpy as np

from foresight_train.geometry.paths import Points, resample_polyline
from foresight_train.geometry.poses import make_planar_pose, to_world_frame
from foresight_train.scenes.scene import Scene
from foresight_train.world.layout import CAMERA, PERSONAL_SPACE, WorldState


@dataclass(frozen=True)
class PlanEvaluation:
    """The outcome of following a plan in the simulator."""

    goal_distance: float
    """Meters from the plan's last waypoint to the target gate."""
    has_collision: bool
    is_on_lawn: bool
    violates_personal_space: bool

    @property
    def has_social_violation(self) -> bool:
        """Whether the plan crosses a lawn or enters personal space."""
        return self.is_on_lawn or self.violates_personal_space

    @property
    def cost(self) -> float:
        """The total penalty; the scripted annotator prefers the lower cost."""
        distance = min(self.goal_distance, 4.0)
        return distance + 2 * self.has_collision + self.is_on_lawn + self.violates_personal_space


def judge(scene: Scene, plan: Points) -> PlanEvaluation:
    """Back-project `plan` onto the ground and evaluate it, without using the expert's plan.

    Args:
        scene: A simulated scene, which has `metadata["world"]`.
        plan: [points, 2] normalized image coordinates.
    """
    state = WorldState.model_validate_json(scene.metadata["world"])
    mission = state.mission
    ground_points = CAMERA.back_project_points(resample_polyline(plan, 64))
    route = to_world_frame(ground_points, make_planar_pose(*state.pose))[:, :2]
    return PlanEvaluation(
        goal_distance=float(np.linalg.norm(route[-1] - mission.destination)),
        has_collision=bool(mission.compute_clearance(route).min() < 0),
        is_on_lawn=bool(mission.compute_lawn_distance(route).min() == 0),
        violates_personal_space=bool(mission.compute_person_distance(route).min() < PERSONAL_SPACE),
    )
