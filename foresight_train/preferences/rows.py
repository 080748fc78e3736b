"""Conversion between records and database rows, inside the caller's transaction."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC
from itertools import batched
from typing import Any

import sqlalchemy as sa

from foresight_train.preferences.records import Candidate, Ranking, Task
from foresight_train.preferences.tables import CANDIDATES, RANKINGS, TASKS

_STATEMENT_BATCH_SIZE = 1000
_COLUMN_FIELDS = [name for name in Ranking.model_fields if name != "candidates"]
_IDS: sa.BindParameter[list[str]] = sa.bindparam("ids", expanding=True)

NOT_WITHDRAWN = RANKINGS.c.withdrawn == sa.false()
IS_HUMAN_LABELED = RANKINGS.c.author == "person"
NOT_SKIPPED = RANKINGS.c.skipped.is_(None)

_TASK_RANKINGS = sa.and_(RANKINGS.c.task_id == TASKS.c.id, NOT_WITHDRAWN)
_ANNOTATOR_COUNT = sa.select(sa.func.count(RANKINGS.c.ranker.distinct()))
_UPDATE_TASK_COUNTS = (
    TASKS.update()
    .where(TASKS.c.id.in_(_IDS))
    .values(
        answers=_ANNOTATOR_COUNT.where(
            _TASK_RANKINGS, IS_HUMAN_LABELED, NOT_SKIPPED
        ).scalar_subquery(),
        gold=sa.exists().where(_TASK_RANKINGS, RANKINGS.c.gold),
    )
)


def iter_batches[T](items: Iterable[T]) -> Iterator[list[T]]:
    """Split `items` into lists that fit the databases' limit on parameters per statement."""
    return map(list, batched(items, _STATEMENT_BATCH_SIZE, strict=False))


def find_existing_ids(connection: sa.Connection, table: sa.Table, ids: Iterable[str]) -> set[str]:
    """Return the subset of `ids` that `table` contains."""
    query = sa.select(table.c.id).where(table.c.id.in_(_IDS))
    return {id for batch in iter_batches(ids) for id in connection.scalars(query, {"ids": batch})}


def update_task_counts(connection: sa.Connection, task_ids: Iterable[str]) -> None:
    """Recompute the denormalized `answers` and `gold` columns of the tasks `task_ids`."""
    for batch in iter_batches(task_ids):
        connection.execute(_UPDATE_TASK_COUNTS, {"ids": batch})


def _insert_rows(
    connection: sa.Connection, table: sa.Table, rows: Iterable[dict[str, Any]]
) -> None:
    for batch in iter_batches(rows):
        connection.execute(table.insert(), batch)


def _insert_candidates(connection: sa.Connection, records: Sequence[Task | Ranking]) -> None:
    by_id = {candidate.id: candidate for record in records for candidate in record.candidates}
    existing_ids = find_existing_ids(connection, CANDIDATES, by_id)
    rows = ({"id": id} | by_id[id].model_dump() for id in by_id if id not in existing_ids)
    _insert_rows(connection, CANDIDATES, rows)


def _get_common_columns(record: Task | Ranking) -> dict[str, Any]:
    return {"scene_id": record.scene_id, "candidate_ids": record.candidate_ids}


def insert_tasks(connection: sa.Connection, tasks: Sequence[Task]) -> None:
    """Insert `tasks` at the head of the queue, preserving their order."""
    _insert_candidates(connection, tasks)
    head = connection.scalar(sa.select(sa.func.min(TASKS.c.position))) or 0
    ids = [task.task_id for task in tasks]
    rows = (
        _get_common_columns(task) | {"id": id, "position": position, "lot": int(id[:8], 16) / 16**8}
        for position, (id, task) in enumerate(zip(ids, tasks, strict=True), head - len(tasks))
    )
    _insert_rows(connection, TASKS, rows)
    update_task_counts(connection, ids)


def insert_rankings(connection: sa.Connection, rankings: Sequence[Ranking]) -> None:
    """Insert `rankings` and their new candidates, and update the counts of their tasks."""
    _insert_candidates(connection, rankings)
    rows: list[dict[str, Any]] = [
        {name: getattr(ranking, name) for name in _COLUMN_FIELDS}
        | _get_common_columns(ranking)
        | {"task_id": ranking.task_id, "created_at": ranking.created_at.astimezone(UTC)}
        for ranking in rankings
    ]
    _insert_rows(connection, RANKINGS, rows)
    update_task_counts(connection, {row["task_id"] for row in rows})


def withdraw_rankings(connection: sa.Connection, *conditions: sa.ColumnElement[bool]) -> None:
    """Mark the rankings that match all `conditions` as withdrawn, and update the task counts."""
    update = RANKINGS.update().where(NOT_WITHDRAWN, *conditions).values(withdrawn=True)
    update_task_counts(connection, connection.scalars(update.returning(RANKINGS.c.task_id)).all())


def _join_candidates(
    connection: sa.Connection, query: sa.Select[Any]
) -> Iterator[tuple[Any, tuple[Candidate, ...]]]:
    lookup = CANDIDATES.select().where(CANDIDATES.c.id.in_(_IDS))
    for rows in iter_batches(connection.execute(query)):
        by_id = {
            row.id: Candidate(scene_id=row.scene_id, trajectory=row.trajectory, source=row.source)
            for ids in iter_batches({id for row in rows for id in row.candidate_ids})
            for row in connection.execute(lookup, {"ids": ids})
        }
        yield from ((row, tuple(by_id[id] for id in row.candidate_ids)) for row in rows)


def read_tasks(connection: sa.Connection, query: sa.Select[Any]) -> Iterator[Task]:
    """Yield a `Task` for each row of `query`, a select on `TASKS`."""
    return (Task(candidates=candidates) for _, candidates in _join_candidates(connection, query))


def read_rankings(connection: sa.Connection, query: sa.Select[Any]) -> Iterator[Ranking]:
    """Yield a `Ranking` for each row of `query`, a select on `RANKINGS`."""
    for row, candidates in _join_candidates(connection, query):
        fields = {name: getattr(row, name) for name in _COLUMN_FIELDS}
        timezone = row.created_at.tzinfo or UTC  # SQLite returns naive datetimes.
        fields["created_at"] = row.created_at.replace(tzinfo=timezone).astimezone(UTC)
        yield Ranking(candidates=candidates, **fields)
