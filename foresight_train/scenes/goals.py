"""Goal text, scripted from a path's geometry or read from a user's file."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, StringConstraints, model_validator

from foresight_train.geometry.paths import Points
from foresight_train.scenes.scene import Scene
from foresight_train.utils.config import LabelSource, read_json_lines, validate_record
from foresight_train.utils.errors import InputError
from foresight_train.utils.spreadsheet import read_table

GoalLabel = tuple[str, LabelSource]


def generate_scripted_goal(path: Points) -> str:
    """Describe the bearing of the last point of `path`, which is in the body frame."""
    bearing = math.degrees(math.atan2(path[-1, 1], path[-1, 0]))
    if abs(bearing) < 5:
        return "Go straight ahead"
    return f"{'Bear' if abs(bearing) < 20 else 'Turn'} {'left' if bearing > 0 else 'right'}"


class _GoalRecord(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True)

    goal: Annotated[str, StringConstraints(min_length=1, max_length=1000)]
    id: str | None = None
    episode: str | None = None
    frame: int | None = None
    first_frame: int = 0
    last_frame: float = math.inf
    author: LabelSource = "person"

    @model_validator(mode="after")
    def _check_has_selector(self) -> Self:
        if not (self.id or self.episode):
            raise ValueError("either 'id' or 'episode' is required")
        return self

    def matches_scene(self, scene: Scene) -> bool:
        is_in_range = self.first_frame <= scene.frame <= self.last_frame
        return is_in_range and self.frame in (None, scene.frame)


def _read_goal_records(path: Path) -> Iterator[tuple[str, _GoalRecord]]:
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        yield from read_json_lines(path, _GoalRecord)
        return
    for location, cells in read_table(path, [{"goal", "id"}, {"goal", "episode"}]).rows:
        values = {
            name: cell.lower() if name == "author" else cell for name, cell in cells.items() if cell
        }
        yield location, validate_record(_GoalRecord, values, location)


def read_goals(path: str | Path, scenes: Sequence[Scene]) -> dict[str, GoalLabel]:
    """Read a JSON Lines or CSV goals file, and return (goal, label source) by scene id.

    Each record selects one of `scenes`, an episode, or a frame range of an episode.

    Raises:
        InputError: A record is ambiguous, matches no scene, or conflicts with another.
    """
    scenes_by_name = defaultdict(list)
    for scene in scenes:
        for name in {scene.id, scene.episode, scene.episode.rpartition("/")[2]}:
            scenes_by_name[name].append(scene)
    goals: dict[str, tuple[str, _GoalRecord]] = {}
    for location, record in _read_goal_records(Path(path)):
        name = record.id or record.episode or ""
        if len({scene.episode for scene in scenes_by_name[name]}) > 1:
            raise InputError(f"{location}: several episodes are named '{name}'; use PARENT/NAME.")
        if not (matches := list(filter(record.matches_scene, scenes_by_name[name]))):
            raise InputError(f"{location}: the dataset has no scene for '{name}' at those frames.")
        for scene in matches:
            earlier, earlier_record = goals.setdefault(scene.id, (location, record))
            if earlier_record.goal != record.goal:
                raise InputError(f"{location} and {earlier} give {scene.id} different goals.")
    return {scene_id: (record.goal, record.author) for scene_id, (_, record) in goals.items()}
