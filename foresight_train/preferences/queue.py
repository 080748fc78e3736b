"""Assignment of tasks to annotators, with leases, overlap and gold tasks."""

import math
import time
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from pydantic import Field, NonNegativeInt

from foresight_train.preferences import rows
from foresight_train.preferences.records import Ranking, Task, compute_content_hash
from foresight_train.preferences.store import RankingStore, check_rankings_match
from foresight_train.preferences.tables import LEASES, RANKINGS, TASKS
from foresight_train.utils.config import Config

MAX_REMAINING_COUNT = 500

_ANNOTATOR = sa.bindparam("annotator", type_=sa.String)


class QueueConfig(Config):
    """How tasks are distributed among annotators."""

    overlap: float = Field(1, ge=1, le=20)
    """Mean number of annotators per task. At 1.2, 20% of the tasks get a second annotator."""
    lease_minutes: float = Field(10, gt=0)
    """How long an assigned task is reserved for its annotator."""
    gold_every: NonNegativeInt = 10
    """Every n-th task of an annotator is a gold task, while they have any left. 0 disables it."""

    def get_required_count(self, overlap_sample: float) -> int:
        """Return how many annotators a task needs, given its `lot` column (uniform in [0, 1))."""
        return math.floor(self.overlap) + (overlap_sample < self.overlap % 1)


@dataclass(frozen=True)
class Assignment:
    """An annotator's next task and their progress."""

    task: Task | None
    """The leased task with candidates in display order, or None if no task is available."""
    completed_count: int
    """The tasks that the annotator has ranked or skipped."""
    remaining_count: int
    """The tasks that could still be assigned to the annotator, up to `MAX_REMAINING_COUNT`."""


def shuffle_candidates(annotator: str, task: Task) -> Task:
    """Return `task` with its candidates in a pseudorandom order that is fixed per `annotator`."""
    candidates = sorted(task.candidates, key=lambda c: compute_content_hash([annotator, c.id]))
    return Task(candidates=tuple(candidates))


def _is_ranked_by(annotator: Any) -> sa.ColumnElement[bool]:
    return sa.and_(RANKINGS.c.ranker == annotator, rows.NOT_WITHDRAWN, rows.IS_HUMAN_LABELED)


def _read_task(connection: sa.Connection, annotator: str, task_id: str) -> Task | None:
    tasks = list(rows.read_tasks(connection, TASKS.select().where(TASKS.c.id == task_id)))
    return shuffle_candidates(annotator, tasks[0]) if tasks else None


class AnnotationQueue:
    """Leases tasks to annotators and stores their rankings. Several servers can share a store."""

    def __init__(self, store: RankingStore, config: QueueConfig) -> None:
        self.store = store
        self.config = config
        is_lease_active = LEASES.c.expires > sa.bindparam("now")
        unranked = sa.select(TASKS.c.id).where(
            ~sa.exists().where(RANKINGS.c.task_id == TASKS.c.id, _is_ranked_by(_ANNOTATOR))
        )
        self._lease_query = unranked.join(LEASES).where(
            LEASES.c.ranker == _ANNOTATOR, is_lease_active
        )
        self._gold_query = unranked.where(TASKS.c.gold == sa.true()).order_by(TASKS.c.lot).limit(1)
        self._completed_query = sa.select(sa.func.count()).where(_is_ranked_by(_ANNOTATOR))

        leases = sa.select(sa.func.count()).where(LEASES.c.task_id == TASKS.c.id, is_lease_active)
        min_count, fraction = math.floor(config.overlap), config.overlap % 1
        required_count = min_count + sa.case((TASKS.c.lot < fraction, 1), else_=0)
        is_available = TASKS.c.answers + leases.scalar_subquery() < required_count
        # One query per ranking count, so that each scans one index. Partly ranked tasks come
        # first, so that agreement can be measured early.
        queries = [
            unranked.where(TASKS.c.gold == sa.false(), TASKS.c.answers == count)
            .where(TASKS.c.lot < fraction if count == min_count else sa.true())
            .order_by(TASKS.c.lot if count else TASKS.c.position)
            for count in reversed(range(math.ceil(config.overlap)))
        ]
        self._available_queries = [query.where(is_available).limit(1) for query in queries]
        self._remaining_queries = [
            sa.select(sa.func.count()).select_from(query.limit(MAX_REMAINING_COUNT).subquery())
            for query in queries
        ]

    def _set_lease(self, connection: sa.Connection, annotator: str, task_id: str | None) -> None:
        connection.execute(LEASES.delete().where(LEASES.c.ranker == annotator))
        if task_id:
            expires = time.time() + 60 * self.config.lease_minutes
            lease = {"ranker": annotator, "task_id": task_id, "expires": expires}
            connection.execute(LEASES.insert(), lease)

    def _assign_task(self, connection: sa.Connection, annotator: str) -> Assignment:
        values = {"annotator": annotator, "now": time.time()}
        completed_count = connection.execute(self._completed_query, values).scalar_one()
        if not (task_id := connection.scalar(self._lease_query, values)):
            task_ids = (connection.scalar(query, values) for query in self._available_queries)
            task_id = next(filter(None, task_ids), None)
            gold_interval = self.config.gold_every
            if task_id and gold_interval and (completed_count + 1) % gold_interval == 0:
                task_id = connection.scalar(self._gold_query, values) or task_id
        self._set_lease(connection, annotator, task_id)
        remaining = sum(connection.execute(q, values).scalar_one() for q in self._remaining_queries)
        task = _read_task(connection, annotator, task_id) if task_id else None
        return Assignment(task, completed_count, min(remaining, MAX_REMAINING_COUNT))

    def lease_next_task(self, annotator: str) -> Assignment:
        """Lease a task to `annotator`, or renew their active lease and return the same task."""
        with self.store.begin_write_transaction() as connection:
            return self._assign_task(connection, annotator)

    def get_task(self, annotator: str, task_id: str) -> Task | None:
        """Return the task in `annotator`'s display order, or None if `task_id` is unknown."""
        with self.store.begin_read_transaction() as connection:
            return _read_task(connection, annotator, task_id)

    def submit_ranking(self, ranking: Ranking) -> Assignment:
        """Store `ranking`, even if its lease has expired, and lease the annotator's next task.

        The annotator's previous ranking of the task is withdrawn. Resubmission is idempotent.

        Raises:
            InputError: If `ranking.id` is already stored with different content.
        """
        with self.store.begin_write_transaction() as connection:
            same_id = RANKINGS.select().where(RANKINGS.c.id == ranking.id)
            if stored := list(rows.read_rankings(connection, same_id)):
                check_rankings_match(stored[0], ranking)
            else:
                is_same_task = RANKINGS.c.task_id == ranking.task_id
                rows.withdraw_rankings(connection, is_same_task, _is_ranked_by(ranking.ranker))
                rows.insert_rankings(connection, [ranking])
            return self._assign_task(connection, ranking.ranker)

    def get_previous_ranking(self, annotator: str, offset: int) -> Ranking | None:
        """Return `annotator`'s ranking of a queued task at `offset` (0 is the newest), or None."""
        is_queued = sa.exists().where(TASKS.c.id == RANKINGS.c.task_id)
        query = RANKINGS.select().where(_is_ranked_by(annotator), is_queued)
        query = query.order_by(RANKINGS.c.created_at.desc()).offset(offset).limit(1)
        with self.store.begin_read_transaction() as connection:
            return next(iter(list(rows.read_rankings(connection, query))), None)

    def undo_ranking(self, annotator: str, ranking_id: str) -> Assignment | None:
        """Withdraw a ranking and lease its task again. Return None if it is not `annotator`'s."""
        filters = RANKINGS.c.id == ranking_id, RANKINGS.c.ranker == annotator, rows.IS_HUMAN_LABELED
        query = sa.select(TASKS.c.id).where(TASKS.c.id == RANKINGS.c.task_id, *filters)
        with self.store.begin_write_transaction() as connection:
            if not (task_id := connection.scalar(query)):
                return None
            rows.withdraw_rankings(connection, *filters)
            self._set_lease(connection, annotator, task_id)
            return self._assign_task(connection, annotator)
