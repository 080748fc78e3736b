"""Image-free baselines. A model that does not outperform them is not using the image."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from foresight_train.benchmark.cases import EvalCase
from foresight_train.geometry.paths import Points, compute_arc_lengths, resample_polyline

_CENTER_LINE = resample_polyline(np.array([[0.5, 1.0], [0.5, 0.5]]))


def make_straight_plan(case: EvalCase) -> Points:
    """Project a straight path as long as the expert's, or return the image's center line.

    The center line is the fallback when the case has no camera or path, or nothing is in view.
    """
    if case.scene is None or case.scene.camera is None or case.scene.path is None:
        return _CENTER_LINE
    path = np.array([[0, 0, 0], [compute_arc_lengths(case.scene.path)[-1], 0, 0]])
    plan = case.scene.camera.project_path_to_plan(path)
    return _CENTER_LINE if plan is None else plan


def compute_goal_mean_plans(
    cases: Sequence[EvalCase], train_cases: Sequence[EvalCase]
) -> list[Points]:
    """Return the mean training plan of each case's goal, or the overall mean for a new goal."""
    by_goal = defaultdict(list)
    for case in train_cases:
        by_goal[case.goal].append(case.expert_plan)
    means: dict[str, Points] = {goal: np.mean(plans, axis=0) for goal, plans in by_goal.items()}
    overall_mean: Points = np.mean([case.expert_plan for case in train_cases], axis=0)
    return [means.get(case.goal, overall_mean) for case in cases]
