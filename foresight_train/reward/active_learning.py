"""Active learning: ordering ranking tasks by the reward model's uncertainty."""

from collections.abc import Mapping, Sequence

from foresight_train.geometry.paths import to_plan
from foresight_train.preferences.records import Task
from foresight_train.reward.model import RewardModel
from foresight_train.scenes.scene import Scene
from foresight_train.utils.logging import track_progress


def sort_by_uncertainty(
    model: RewardModel, tasks: Sequence[Task], scenes: Mapping[str, Scene]
) -> list[Task]:
    """Return `tasks` by descending `RewardPrediction.uncertainty`. `scenes` is keyed by id."""
    plans = [[to_plan(candidate.trajectory) for candidate in task.candidates] for task in tasks]
    predictions = model.assess([scenes[task.scene_id] for task in tasks], plans)
    uncertainties = [p.uncertainty for p in track_progress(predictions, "Scoring", len(tasks))]
    return [tasks[index] for index in sorted(range(len(tasks)), key=lambda i: -uncertainties[i])]
