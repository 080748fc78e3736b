"""Relabeling a dataset's goals, from a user's file or in hindsight by a teacher model."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from foresight_train.geometry.overlay import OverlayStyle
from foresight_train.loop.messages import ImageRef, Message
from foresight_train.loop.parsing import parse_completion_json
from foresight_train.oracle.labeling import (
    InvalidResponseError,
    LabelingResult,
    LabelRequest,
    Teacher,
    compute_teacher_image_size,
    generate_labels,
)
from foresight_train.scenes.dataset import SceneSet, write_dataset
from foresight_train.scenes.goals import GoalLabel, read_goals
from foresight_train.scenes.scene import Scene
from foresight_train.utils.errors import InputError
from foresight_train.utils.files import check_output_path_is_empty

_LOOKAHEAD_SCENES = 8
_GOAL_PATTERN = r'\{"goal":"[^"\\\x00-\x1f]{3,128}"\}'
_PROMPT = """\
Image 1 is a ground robot's view, with the path that it then drove drawn in yellow.{later}
Write the instruction that a person might have given it, in 3 to 128 characters. Name a place or \
thing that can be seen, and do not mention the drawing or the images. \
Answer with the JSON alone: {{"goal":"..."}}"""
_MENTIONS_DRAWING = re.compile(r"(?i)\b(yellow|drawn) (path|line|dots|route)|\bimage [12]\b")


class GoalsResult(NamedTuple):
    """How many scenes got a new goal. `labeling` is None for goals from a file."""

    changed_count: int
    unchanged_count: int
    labeling: LabelingResult | None = None


def _parse_goal(text: str) -> str:
    if not text.strip():
        raise InvalidResponseError("refused")
    value = parse_completion_json(text)
    goal = value.get("goal") if isinstance(value, dict) else None
    if not isinstance(goal, str) or not 3 <= len(goal.strip()) <= 128:
        raise InvalidResponseError("unreadable")
    if _MENTIONS_DRAWING.search(goal):
        raise InvalidResponseError("mentioning the drawn path")
    return goal.strip()


def _build_goal_request(scene: Scene, later_scene: Scene) -> LabelRequest[str]:
    size = compute_teacher_image_size(scene.history[-1])
    images = [ImageRef(scene.history[-1], size).with_plan(scene.trajectory, OverlayStyle())]
    # Scenes without a metric path may not be in driving order.
    if has_later_view := later_scene is not scene and scene.path is not None:
        images.append(ImageRef(later_scene.history[-1], size))
    text = _PROMPT.format(later=" Image 2 is its view further along." * has_later_view)
    return LabelRequest(Message("user", text, tuple(images)), _GOAL_PATTERN, _parse_goal)


def _build_goal_requests(scenes: Sequence[Scene]) -> dict[str, LabelRequest[str]]:
    logs = defaultdict(list)
    for scene in sorted(scenes, key=lambda scene: scene.frame):
        logs[scene.episode].append(scene)
    return {
        scene.id: _build_goal_request(scene, log[min(index + _LOOKAHEAD_SCENES, len(log) - 1)])
        for log in logs.values()
        for index, scene in enumerate(log)
        if scene.goal_author != "person"
    }


def _write_relabeled(
    dataset: SceneSet, goals: Mapping[str, GoalLabel], output_directory: str | Path
) -> GoalsResult:
    def replace_goal(scene: Scene) -> Scene:
        goal, label_source = goals.get(scene.id, (scene.goal, scene.goal_author))
        return replace(scene, goal=goal, goal_author=label_source)

    write_dataset(map(replace_goal, dataset.scenes), output_directory)
    return GoalsResult(len(goals), len(dataset.scenes) - len(goals))


def relabel_goals_from_file(
    dataset: SceneSet, goals_path: str | Path, output_directory: str | Path
) -> GoalsResult:
    """Write a copy of `dataset` with the goals of a CSV or JSON Lines file."""
    return _write_relabeled(dataset, read_goals(Path(goals_path), dataset.scenes), output_directory)


def relabel_goals_in_hindsight(
    dataset: SceneSet, teacher: Teacher, cache_path: str | Path, output_directory: str | Path
) -> GoalsResult:
    """Write a copy of `dataset` with model-labelled goals, except where a person wrote one."""
    check_output_path_is_empty(Path(output_directory))
    requests = _build_goal_requests(dataset.scenes)
    ids, result = list(requests), generate_labels(teacher, list(requests.values()), cache_path)
    if not result.labels:
        raise InputError(f"There is no new goal to write. Discarded: {result.describe_discards()}.")
    goals: dict[str, GoalLabel] = {ids[i]: (goal, "model") for i, goal in result.labels.items()}
    return _write_relabeled(dataset, goals, output_directory)._replace(labeling=result)
