"""Validated records for candidate plans, annotation tasks and rankings."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from functools import cached_property
from itertools import combinations
from typing import Annotated, Any, Self
from uuid import uuid4

from pydantic import AwareDatetime, Field, NonNegativeFloat, model_validator

from foresight_train.geometry.paths import PlanRecord
from foresight_train.loop.parsing import MAX_REASON_LENGTH
from foresight_train.scenes.scene import Scene
from foresight_train.utils.config import Config, LabelSource

MAX_CANDIDATES = 64
MAX_TASK_CANDIDATES = 6
DRAWN_SOURCE = "drawn"
"""The `Candidate.source` of a path that an annotator drew."""

# PostgreSQL cannot store NUL characters.
BoundedText = Annotated[
    str, Field(min_length=1, max_length=MAX_REASON_LENGTH, pattern=r"^[^\x00]*$")
]
BoundedName = Annotated[str, Field(min_length=1, max_length=100, pattern=r"^[^\x00-\x1f]*$")]
RankingId = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
CandidateRank = Annotated[int, Field(ge=1, le=1000)]


def compute_content_hash(content: Any) -> str:
    """Return the first 32 hex digits of the SHA-256 of `content` serialized as JSON."""
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:32]


class Candidate(Config):
    """One plan for a scene."""

    scene_id: BoundedText
    """The id of the scene in its dataset."""
    trajectory: PlanRecord
    """Waypoints as (x, y) in normalized image coordinates, in [0, 1]."""
    source: BoundedName
    """What produced the plan: a model, a noise type, the expert, or `drawn`."""

    @cached_property
    def id(self) -> str:
        """A hash of all fields."""
        return compute_content_hash([self.scene_id, self.trajectory, self.source])


class _CandidateSet(Config):
    candidates: tuple[Candidate, ...] = Field(min_length=2, max_length=MAX_CANDIDATES)
    """Distinct plans for one scene."""

    @model_validator(mode="after")
    def _check_candidates(self) -> Self:
        if len({candidate.scene_id for candidate in self.candidates}) > 1:
            raise ValueError("candidates must have one scene_id, but are for different scenes")
        if len(set(self.candidate_ids)) < len(self.candidates):
            raise ValueError("candidates must be distinct, but one is listed twice")
        return self

    @property
    def scene_id(self) -> str:
        """The scene that all candidates belong to."""
        return self.candidates[0].scene_id

    @property
    def candidate_ids(self) -> list[str]:
        """The id of each candidate, in order."""
        return [candidate.id for candidate in self.candidates]

    @property
    def task_id(self) -> str:
        """An order-independent hash of the non-drawn candidates: a task and its rankings match."""
        candidate_ids = sorted(c.id for c in self.candidates if c.source != DRAWN_SOURCE)
        return compute_content_hash(candidate_ids)


class Task(_CandidateSet):
    """One item of the annotation queue: the candidates that are ranked together."""

    candidates: tuple[Candidate, ...] = Field(min_length=2, max_length=MAX_TASK_CANDIDATES)
    """Distinct plans for one scene, none of them drawn."""

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        if any(candidate.source == DRAWN_SOURCE for candidate in self.candidates):
            raise ValueError(f"source '{DRAWN_SOURCE}' is reserved for paths that annotators draw")
        return self


def iter_pairwise_comparisons(
    ranks: Sequence[int], none_acceptable: bool
) -> Iterator[tuple[int, int, bool]]:
    """Yield (better index, worse index, is tied) for each pair of `ranks`, where 1 is best.

    With `none_acceptable`, equal ranks mean that both plans were rejected, so the pair is omitted.
    """
    for first, second in combinations(range(len(ranks)), 2):
        tied = ranks[first] == ranks[second]
        if not (tied and none_acceptable):
            yield (first, second, tied) if ranks[first] <= ranks[second] else (second, first, tied)


class Ranking(_CandidateSet):
    """One annotator's ranking of a task. The annotation app stores candidates in display order."""

    places: tuple[CandidateRank, ...]
    """The rank of each candidate, or empty if `skipped`. 1 is best, and equal ranks are a tie."""
    ranker: BoundedName
    """The name of the annotator."""
    author: LabelSource
    """The label source: a person, a model or a script."""
    none_acceptable: bool = False
    """Whether all of the task's candidates were rejected. It does not apply to a drawn plan."""
    critiques: dict[int, BoundedText] = Field(default_factory=dict)
    """Written critiques, keyed by candidate index."""
    skipped: BoundedText | None = None
    """The reason for skipping the task, or None if it was ranked."""
    gold: bool = False
    """Whether this is the reference ranking against which other annotators are scored."""
    withdrawn: bool = False
    """Whether this ranking was undone or replaced by a later one."""
    seconds: NonNegativeFloat | None = None
    """The time spent on the task."""
    id: RankingId = Field(default_factory=lambda: uuid4().hex)
    """Unique in a store. It makes a repeated submission idempotent."""
    created_at: AwareDatetime = Field(default_factory=lambda: datetime.now(UTC))
    """The time of submission."""

    @model_validator(mode="after")
    def _check_ranks(self) -> Self:
        if self.skipped and (self.places or self.gold or self.none_acceptable):
            raise ValueError("a skip has no places, and is neither gold nor none_acceptable")
        count = len(self.candidates)
        if not self.skipped and len(self.places) != count:
            raise ValueError(f"there must be one place for each of the {count} candidates")
        if any(not 0 <= index < count for index in self.critiques):
            raise ValueError(f"each key of critiques must be a candidate index, 0 to {count - 1}")
        return self

    def iter_comparisons(self) -> Iterator[tuple[Candidate, Candidate, bool]]:
        """Yield (better, worse, is tied) for each pair, as `iter_pairwise_comparisons` does."""
        for better, worse, tied in iter_pairwise_comparisons(self.places, self.none_acceptable):
            yield self.candidates[better], self.candidates[worse], tied

    def iter_preference_pairs(self) -> Iterator[tuple[Candidate, Candidate]]:
        """Yield (chosen, rejected) for each pair of candidates that is not tied."""
        return ((better, worse) for better, worse, tied in self.iter_comparisons() if not tied)


def has_human_rankings(rankings: Iterable[Ranking], scenes: Iterable[Scene]) -> bool:
    """Return whether a human ranking has a preference pair for any of `scenes`."""
    human_rankings = (ranking for ranking in rankings if ranking.author == "person")
    ranked = {r.scene_id for r in human_rankings if any(r.iter_preference_pairs())}
    return any(scene.id in ranked for scene in scenes)


def select_trusted_rankings(
    rankings: Sequence[Ranking], train_scenes: Iterable[Scene]
) -> list[Ranking]:
    """Return only the human rankings if any covers `train_scenes`; otherwise all `rankings`."""
    human_only = has_human_rankings(rankings, train_scenes)
    return [ranking for ranking in rankings if ranking.author == "person" or not human_only]
