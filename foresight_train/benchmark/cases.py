"""Evaluation cases from a dataset or JSON Lines, and predictions from JSON Lines."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from foresight_train.geometry.paths import PlanRecord, Points, to_plan
from foresight_train.scenes.scene import Scene, Split
from foresight_train.utils.config import read_json_lines
from foresight_train.utils.errors import InputError


@dataclass(eq=False, slots=True)
class EvalCase:
    """An expert plan to score against, in normalized image coordinates."""

    id: str
    episode: str
    split: str
    goal: str
    expert_plan: Points
    scene: Scene | None = None
    """None for a case from JSON Lines, which has no image."""
    category: str = ""

    @classmethod
    def from_scene(cls, scene: Scene) -> EvalCase:
        """Return the case whose expert plan is `scene.trajectory`."""
        fields = scene.id, scene.episode, scene.split, scene.goal, scene.trajectory
        return cls(*fields, scene, scene.category)


class _PredictionLine(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    id: str
    trajectory: PlanRecord | Any = Field(union_mode="left_to_right")


class _CaseLine(_PredictionLine):
    episode: str | None = None
    split: Split | None = None
    goal: str | None = None
    category: str | None = None


def _iter_unique_lines[Line: _PredictionLine](
    path: Path, record_type: type[Line]
) -> Iterator[tuple[str, Line]]:
    locations: dict[str, str] = {}
    for location, line in read_json_lines(path, record_type):
        if (first := locations.setdefault(line.id, location)) != location:
            raise InputError(f"{location} repeats the id '{line.id}' of {first}.")
        yield location, line


def _is_in_pixels(points: Any) -> bool:
    try:
        values = np.asarray(points, dtype=np.float64)
    except TypeError, ValueError, OverflowError:
        return False
    return values.ndim == 2 and values.size > 0 and 2 < values.max() < np.inf


def _parse_plan(location: str, points: Any) -> Points | None:
    # JSON has no tuples, so `points` holds tuples only if pydantic validated it as a PlanRecord.
    if isinstance(points, list) and points and isinstance(points[0], tuple):
        return to_plan(points)
    if _is_in_pixels(points):
        raise InputError(
            f"{location}: the trajectory looks like pixels. Scale it to [0, 1]: divide x by "
            "width - 1, and y by height - 1."
        )
    return None


def read_cases(path: Path) -> list[EvalCase]:
    """Read expert plans from JSON Lines. `episode` defaults to the id, and `split` to test."""
    cases = []
    for location, line in _iter_unique_lines(path, _CaseLine):
        if (plan := _parse_plan(location, line.trajectory)) is None:
            raise InputError(f"{location}: trajectory must be a list of [x, y], each in [0, 1].")
        fields = line.id, line.episode or line.id, line.split or "test", line.goal or ""
        cases.append(EvalCase(*fields, plan, category=line.category or ""))
    return cases


def read_predictions(path: Path, known_ids: set[str]) -> dict[str, Points | None]:
    """Read plans by id from JSON Lines. An invalid plan is None.

    Raises:
        InputError: If an id is repeated or not in `known_ids`, or a plan is in pixels.
    """
    plans = {}
    for location, line in _iter_unique_lines(path, _PredictionLine):
        if line.id not in known_ids:
            raise InputError(f"{location}: the data has no id '{line.id}'.")
        plans[line.id] = _parse_plan(location, line.trajectory)
    return plans
