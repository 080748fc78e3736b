"""REST request and response bodies. Plans are identified by index, which hides their source."""

from typing import Annotated, Self

import numpy as np
from pydantic import Field, NonNegativeFloat

from foresight_train.geometry.paths import PlanRecord, compute_arc_lengths, resample_polyline
from foresight_train.preferences.records import (
    DRAWN_SOURCE,
    BoundedText,
    Candidate,
    CandidateRank,
    Ranking,
    Task,
)
from foresight_train.scenes.scene import Scene
from foresight_train.utils.config import Config, validate_record
from foresight_train.utils.errors import InputError

TaskId = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]


class TaskView(Config):
    """A task as one annotator sees it."""

    id: TaskId
    """The task id."""
    scene_id: str
    """The id of the scene in the dataset."""
    goal: str
    """The scene's goal instruction."""
    frames: list[str]
    """Image URLs relative to the app's root, oldest first. The plans refer to the last image."""
    plans: list[PlanRecord]
    """The candidates in display order, as (x, y) waypoints in normalized image coordinates."""

    @classmethod
    def from_task(cls, task: Task, scene: Scene) -> Self:
        """Combine `task` with its `scene`. A repeated history frame is listed once."""
        frames = [f"api/frames/{frame.id}" for frame in dict.fromkeys(scene.history[::-1])][::-1]
        plans = [candidate.trajectory for candidate in task.candidates]
        return cls(id=task.task_id, scene_id=scene.id, goal=scene.goal, frames=frames, plans=plans)


class TaskResponse(Config):
    """An annotator's next task and their progress."""

    task: TaskView | None
    """The leased task, or null if none is available."""
    done: int
    """The number of tasks that the annotator has ranked or skipped."""
    left: int
    """The number of tasks that could still be assigned to the annotator, up to 500."""


class RankingSubmission(Config):
    """A ranking as a client submits it."""

    task: TaskId
    """The id of the ranked task."""
    places: tuple[CandidateRank, ...] = ()
    """The rank of each plan in display order, then of the drawn plan. 1 is best."""
    drawn: PlanRecord | None = None
    """A path that the annotator drew, in normalized image coordinates."""
    none_acceptable: bool = False
    """Whether all of the task's plans are rejected."""
    critiques: dict[int, BoundedText] = Field(default_factory=dict)
    """Written critiques, keyed by plan index."""
    skipped: BoundedText | None = None
    """The reason for skipping the task. `places` must then be empty."""
    gold: bool = False
    """Whether this is the task's reference ranking. It requires the admin role."""
    seconds: NonNegativeFloat | None = None
    """The time spent on the task."""

    def to_ranking(self, ranking_id: str, annotator: str, task: Task) -> Ranking:
        """Return the record to store. `task` must be in `annotator`'s display order."""
        candidates = list(task.candidates)
        if self.drawn:
            points = np.array(self.drawn)
            if not compute_arc_lengths(points)[-1]:
                raise InputError("The path in 'drawn' must have at least two different points.")
            plan = resample_polyline(points).round(4).tolist()
            drawn = Candidate(scene_id=task.scene_id, trajectory=plan, source=DRAWN_SOURCE)
            candidates.append(drawn)
        fields = self.model_dump(exclude={"task", "drawn"}) | {"candidates": candidates}
        fields |= {"id": ranking_id, "ranker": annotator, "author": "person"}
        return validate_record(Ranking, fields, "The ranking")

    @classmethod
    def from_ranking(cls, ranking: Ranking, task: Task) -> Self:
        """Convert `ranking` to the candidate order of `task`; an imported one may differ."""
        drawn = [c for c in ranking.candidates if c.source == DRAWN_SOURCE][:1]
        order = [ranking.candidates.index(candidate) for candidate in (*task.candidates, *drawn)]
        critiques = ranking.critiques
        return cls(
            task=task.task_id,
            places=tuple(ranking.places[index] for index in order if ranking.places),
            drawn=drawn[0].trajectory if drawn else None,
            critiques={new: critiques[old] for new, old in enumerate(order) if old in critiques},
            **ranking.model_dump(include={"none_acceptable", "skipped", "gold", "seconds"}),
        )


class HistoryResponse(Config):
    """One of the annotator's stored rankings."""

    id: str
    """The ranking id."""
    task: TaskView
    """The ranked task."""
    answer: RankingSubmission
    """The ranking, in the display order of `task`."""
