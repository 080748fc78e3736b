"""Metrics of a model's verdicts and refinements, and the attribution of its failures."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

from foresight_train.benchmark.cases import EvalCase
from foresight_train.geometry.distances import compute_plan_error
from foresight_train.geometry.paths import Points
from foresight_train.loop.episode import Episode
from foresight_train.reporting.intervals import ClusterBootstrap
from foresight_train.reporting.results import ResultRow

FailureSource = Literal["planner", "critic", "refiner"]
FAILURE_SOURCES: tuple[FailureSource, ...] = ("planner", "critic", "refiner")

_RATIO_METRICS = {
    "precision": ("true_rejections", "rejections"),
    "recall": ("true_rejections", "failed_plans"),
    "helped": ("helped", "refinements"),
    "harmed": ("harmed", "refinements"),
}
"""The (numerator, denominator) event counts of each metric."""


def attribute_failure(
    episode: Episode, expert_plan: Points, tolerance: float
) -> FailureSource | None:
    """Return the role that caused the final plan's error to exceed `tolerance`, or None.

    It is the critic if it accepted that plan with a round left, or rejected a plan within
    `tolerance`; the refiner if the final plan is no better than the first; otherwise the planner.
    """
    errors = [compute_plan_error(plan, expert_plan) for plan in episode.plans]
    if errors[-1] <= tolerance:
        return None
    is_false_accept = episode.turns[-1].is_accept_verdict and episode.can_refine
    if is_false_accept or min(errors) <= tolerance:
        return "critic"
    return "refiner" if len(errors) > 1 and errors[-1] >= errors[0] else "planner"


def _count_events(episode: Episode, expert_plan: Points, tolerance: float) -> Counter[str]:
    errors = [compute_plan_error(plan, expert_plan) for plan in episode.plans]
    counts: Counter[str] = Counter()
    for error, critique in zip(errors, episode.turns[1::2], strict=False):
        counts["rejections"] += not critique.is_accept_verdict
        counts["failed_plans"] += error > tolerance
        counts["true_rejections"] += error > tolerance and not critique.is_accept_verdict
    for before, after in pairwise(errors):
        counts.update(refinements=1, helped=after < before, harmed=after > before)
    return counts


def build_critic_row(
    name: str,
    cases: Sequence[EvalCase],
    episodes: Sequence[Episode],
    tolerance: float,
    bootstrap: ClusterBootstrap,
) -> ResultRow:
    """Return the precision and recall of rejections, and how often refinement helped or harmed.

    A metric whose denominator is 0 is omitted.
    """
    pairs = zip(episodes, cases, strict=True)
    counts = [_count_events(episode, case.expert_plan, tolerance) for episode, case in pairs]
    metrics = {
        metric: bootstrap.estimate_ratio([count[numerator] for count in counts], totals)
        for metric, (numerator, denominator) in _RATIO_METRICS.items()
        if any(totals := [count[denominator] for count in counts])
    }
    return ResultRow(name, len(cases), metrics)


def build_failure_row(
    name: str, failures: Sequence[FailureSource | None], bootstrap: ClusterBootstrap
) -> ResultRow:
    """Return the failure rate, in total and by source. `failures` has one item for each case."""
    metrics = {"failed": bootstrap.estimate_mean([failure is not None for failure in failures])}
    for source in FAILURE_SOURCES:
        metrics[source] = bootstrap.estimate_mean([failure == source for failure in failures])
    return ResultRow(name, len(failures), metrics)
