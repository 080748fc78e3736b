"""Aggregate the results of one experiment over several seeds."""

from collections.abc import Mapping, Sequence
from functools import partial

from foresight_train.reporting.intervals import compute_t_interval
from foresight_train.reporting.results import ConfidenceInterval, ResultRow, Results, TableStyle
from foresight_train.utils.errors import InputError


def _average_rows(rows: Sequence[ResultRow], style: TableStyle) -> ResultRow:
    metrics = {}
    for metric in rows[0].metrics:
        if all(metric in row.metrics for row in rows):
            estimate = compute_t_interval([row.metrics[metric].mean for row in rows])
            clipped = ConfidenceInterval(estimate.mean, max(estimate.low, 0), min(estimate.high, 1))
            metrics[metric] = clipped if style.is_bounded(metric) else estimate
    return ResultRow(rows[0].name, sum(row.n for row in rows), metrics)


def _average_tables(tables: Sequence[Sequence[ResultRow]], style: TableStyle) -> list[ResultRow]:
    if len({tuple(row.name for row in rows) for rows in tables}) > 1:
        raise InputError("The runs have different rows, so they are not of one experiment.")
    return [_average_rows(rows, style) for rows in zip(*tables, strict=True)]


def aggregate_over_seeds(runs: Mapping[str, Results]) -> Results:
    """Average every table over `runs`, which are keyed by name, with Student's t intervals.

    The result has the first run's style, and a table of the first metric for each run.

    Raises:
        InputError: If the runs have different row names.
    """
    first, *_ = results = list(runs.values())
    average = partial(_average_tables, style=first.style)
    categories = {key: average([r.categories[key] for r in results]) for key in first.categories}
    tables = {title: average([r.tables[title] for r in results]) for title in first.tables}
    common_notes = [note for note in first.notes if all(note in run.notes for run in results)]
    notes = [
        f"Means over {len(runs)} runs, with Student's 95% intervals over runs. n is their total. "
        "A run's own table has its own intervals.",
        *common_notes,
    ]
    for name, run in runs.items():
        metric = next(iter(run.rows[0].metrics))
        tables[name] = [ResultRow(r.name, r.n, {metric: r.metrics[metric]}) for r in run.rows]
        notes += [f"{name}: {note}" for note in run.notes if note not in common_notes]
    return Results(average([run.rows for run in results]), notes, categories, tables, first.style)
