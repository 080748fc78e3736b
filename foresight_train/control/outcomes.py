"""Aggregation of episode outcomes into the rows of a results table."""

from collections.abc import Mapping, Sequence

import numpy as np

from foresight_train.control.rollouts import EpisodeOutcome
from foresight_train.reporting.intervals import compute_t_interval, compute_wilson_interval
from foresight_train.reporting.results import ConfidenceInterval, ResultRow


def get_success_flags(outcomes: Sequence[EpisodeOutcome]) -> list[bool]:
    """Return each episode's success. An unreported success counts as a failure."""
    return [bool(outcome.success) for outcome in outcomes]


def compute_success_rate(outcomes: Sequence[EpisodeOutcome]) -> ConfidenceInterval:
    """Return the fraction of successful episodes, with its Wilson interval."""
    return compute_wilson_interval(get_success_flags(outcomes))


def build_outcome_rows(outcomes_by_name: Mapping[str, Sequence[EpisodeOutcome]]) -> list[ResultRow]:
    """Build one row per name.

    Rows have `success` if the environment reports it, `reward` if that ever differs from the
    success flag, and `steps_to_succeed` if one of the row's episodes succeeded.
    """
    all_outcomes = [outcome for outcomes in outcomes_by_name.values() for outcome in outcomes]
    rows = []
    for name, outcomes in outcomes_by_name.items():
        metrics = {}
        if any(outcome.success is not None for outcome in all_outcomes):
            metrics["success"] = compute_success_rate(outcomes)
        if any(outcome.reward != outcome.success for outcome in all_outcomes):
            metrics["reward"] = compute_t_interval([outcome.reward for outcome in outcomes])
        if step_counts := [outcome.step_count for outcome in outcomes if outcome.success]:
            metrics["steps_to_succeed"] = compute_t_interval(step_counts)
        rows.append(ResultRow(name, len(outcomes), metrics))
    return rows


def compute_paired_gain(
    after: Sequence[EpisodeOutcome], before: Sequence[EpisodeOutcome]
) -> ConfidenceInterval:
    """Return the success rate of `after` minus that of `before`, paired by episode."""
    differences = np.subtract(get_success_flags(after), get_success_flags(before), dtype=float)
    return compute_t_interval(differences)


def merge_task_outcomes(
    tasks: Mapping[str, Mapping[str, Sequence[EpisodeOutcome]]],
) -> dict[str, list[EpisodeOutcome]]:
    """Concatenate `tasks[task][row_name]` over the tasks, for each row name."""
    names = next(iter(tasks.values()))
    return {name: [outcome for rows in tasks.values() for outcome in rows[name]] for name in names}


def format_percentage_points(gain: ConfidenceInterval) -> str:
    """Format a difference of rates, as in `+5.0 points [+1.2, +8.8]`."""
    return f"{100 * gain.mean:+.1f} points [{100 * gain.low:+.1f}, {100 * gain.high:+.1f}]"
