"""The expert reward: a decreasing function of the distance to the expert's plan."""

from foresight_train.geometry.distances import MAX_PLAN_DISTANCE, compute_plan_error
from foresight_train.geometry.paths import Points


def compute_expert_reward(plan: Points | None, expert: Points) -> float:
    """Return 1 for the expert's plan, falling linearly to -1 at half the image diagonal.

    A `plan` of None, which stands for an unparsable completion, gets -1.
    """
    return max(-1.0, 1 - 4 * compute_plan_error(plan, expert) / MAX_PLAN_DISTANCE)
