"""Progress and quality statistics of a store, for the admin page and `foresight prefs stats`."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean, median
from typing import Any

from scipy.special import chdtrc

from foresight_train.preferences.agreement import (
    AnnotatorAgreement,
    compute_pairwise_votes,
    iter_agreement_scores,
)
from foresight_train.preferences.queue import QueueConfig
from foresight_train.preferences.records import MAX_TASK_CANDIDATES
from foresight_train.preferences.rows import NOT_WITHDRAWN
from foresight_train.preferences.store import RankingStore
from foresight_train.preferences.tables import RANKINGS, TASKS
from foresight_train.utils.config import Config

CANDIDATE_LABELS = "ABCDEF"
_DISPUTE_THRESHOLD = 0.75
_MAX_DISPUTED_SCENES = 20


class PositionBias(Config):
    """How often the candidate at each display position (A to F) was ranked first."""

    firsts: list[float]
    """The observed count per position. A tie divides the count equally."""
    expected: list[float]
    """The expected count per position without bias, given that candidates are shuffled."""
    p_value: float | None
    """The p-value of a chi-squared test, or None with too few rankings."""


class AnnotatorSummary(Config):
    """Statistics of one human annotator."""

    name: str
    """The annotator's name."""
    rankings: int
    """The number of ranked tasks."""
    skips: int
    """The number of skipped tasks."""
    median_seconds: float | None
    """The median time per ranking."""
    agreement: float | None
    """Pairwise accuracy against other annotators, or None without shared scenes."""
    gold_scenes: int
    """The number of gold tasks on which the annotator was scored."""
    gold_accuracy: float | None
    """Pairwise accuracy against the gold rankings."""
    position_p_value: float | None
    """The p-value of the position bias test."""


class Summary(Config):
    """Statistics of a store. Except in `by_author`, only human rankings are counted."""

    tasks: int
    """The number of queued tasks."""
    finished_tasks: int
    """The number of tasks that are gold or have the required number of annotators."""
    gold_tasks: int
    """The number of tasks with a gold ranking."""
    by_author: dict[str, int]
    """The number of rankings per label source."""
    none_acceptable: int
    """The number of rankings that reject all candidates."""
    skip_reasons: dict[str, int]
    """The number of skips per reason, most frequent first."""
    median_seconds: float | None
    """The median time per ranking."""
    alpha: float | None
    """Krippendorff's alpha over pairs of candidates."""
    agreement: float | None
    """Pairwise accuracy between annotators, averaged over the shared scenes."""
    shared_scenes: int
    """The number of scenes on which annotators can be compared."""
    position_bias: PositionBias
    """Position bias over all annotators."""
    rankers: list[AnnotatorSummary]
    """Statistics per annotator, sorted by name."""
    disputed: dict[str, float]
    """Agreement by scene id, for up to 20 scenes below 0.75, lowest first."""


def compute_position_bias(displayed_ranks: Sequence[Sequence[int]]) -> PositionBias:
    """Test whether the top rank depends on position. Each item lists ranks in display order."""
    observed, expected = [0.0] * MAX_TASK_CANDIDATES, [0.0] * MAX_TASK_CANDIDATES
    for ranks in displayed_ranks:
        best = min(ranks)
        for position, rank in enumerate(ranks):
            observed[position] += (rank == best) / ranks.count(best)
            expected[position] += 1 / len(ranks)
    size = max(map(len, displayed_ranks), default=0)
    # The chi-squared approximation requires expected counts of at least 5.
    terms = [(o - e) ** 2 / e for o, e in zip(observed, expected, strict=True) if e >= 5]
    p_value = float(chdtrc(len(terms) - 1, sum(terms))) if len(terms) > 1 else None
    return PositionBias(firsts=observed[:size], expected=expected[:size], p_value=p_value)


def _compute_median_seconds(rows: Sequence[Any]) -> float | None:
    seconds = [row.seconds for row in rows if row.seconds is not None]
    return median(seconds) if seconds else None


def summarize_rankings(store: RankingStore, config: QueueConfig) -> Summary:
    """Compute the statistics of `store`. `config.overlap` determines which tasks are finished."""
    # Read rows instead of records: the trajectories are not needed and are most of the store.
    with store.begin_read_transaction() as connection:
        tasks = connection.execute(TASKS.select()).all()
        query = RANKINGS.select().where(NOT_WITHDRAWN).order_by(RANKINGS.c.created_at)
        all_rows = connection.execute(query).all()
    task_sizes = {task.id: len(task.candidate_ids) for task in tasks}
    skips = [row for row in all_rows if row.skipped and row.author == "person"]
    ranked = [row for row in all_rows if not row.skipped and row.author == "person"]

    def compute_bias(rows: Sequence[Any]) -> PositionBias:
        queued = (row for row in rows if row.task_id in task_sizes)
        return compute_position_bias([row.places[: task_sizes[row.task_id]] for row in queued])

    scene_counts = Counter(row.scene_id for row in ranked)
    agreement = AnnotatorAgreement.from_rankings(r for r in ranked if scene_counts[r.scene_id] > 1)
    gold_votes = {row.task_id: compute_pairwise_votes(row) for row in all_rows if row.gold}
    by_annotator = defaultdict(list)
    for row in ranked:
        by_annotator[row.ranker].append(row)
    skip_counts = Counter(row.ranker for row in skips)

    def summarize_annotator(name: str) -> AnnotatorSummary:
        rows = by_annotator[name]
        gold_accuracies = [
            fmean(scores)
            for row in rows
            if not row.gold and (reference := gold_votes.get(row.task_id))
            if (scores := list(iter_agreement_scores(compute_pairwise_votes(row), reference)))
        ]
        return AnnotatorSummary(
            name=name,
            rankings=len(rows),
            skips=skip_counts[name],
            median_seconds=_compute_median_seconds(rows),
            agreement=agreement.by_annotator.get(name),
            gold_scenes=len(gold_accuracies),
            gold_accuracy=fmean(gold_accuracies) if gold_accuracies else None,
            position_p_value=compute_bias(rows).p_value,
        )

    by_scene = agreement.by_scene
    lowest = sorted(by_scene, key=by_scene.__getitem__)[:_MAX_DISPUTED_SCENES]
    return Summary(
        tasks=len(tasks),
        finished_tasks=sum(t.gold or t.answers >= config.get_required_count(t.lot) for t in tasks),
        gold_tasks=sum(task.gold for task in tasks),
        by_author=Counter(row.author for row in all_rows if not row.skipped),
        none_acceptable=sum(row.none_acceptable for row in ranked),
        skip_reasons=dict(Counter(row.skipped for row in skips).most_common()),
        median_seconds=_compute_median_seconds(ranked),
        alpha=agreement.alpha,
        agreement=fmean(by_scene.values()) if by_scene else None,
        shared_scenes=len(by_scene),
        position_bias=compute_bias(ranked),
        rankers=list(map(summarize_annotator, sorted(by_annotator.keys() | skip_counts.keys()))),
        disputed={id: by_scene[id] for id in lowest if by_scene[id] < _DISPUTE_THRESHOLD},
    )
