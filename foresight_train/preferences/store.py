"""The rankings store: persistent annotation tasks and their rankings."""

from collections import Counter
from collections.abc import Iterable, Iterator

import sqlalchemy as sa

from foresight_train.preferences import rows
from foresight_train.preferences.database import Database
from foresight_train.preferences.records import Ranking, Task
from foresight_train.preferences.tables import RANKINGS, TASKS
from foresight_train.utils.errors import InputError


def check_rankings_match(stored: Ranking, submitted: Ranking) -> None:
    """Raise InputError unless `submitted` is a resubmission of `stored`, which has the same id."""
    for name in Ranking.model_fields.keys() - {"created_at", "withdrawn", "seconds"}:
        if getattr(stored, name) != getattr(submitted, name):
            raise InputError(f"Two rankings have the id {submitted.id} but differ in '{name}'.")


class RankingStore(Database):
    """Tasks and rankings in a SQLite file (a `str` or `Path`) or at a PostgreSQL URL."""

    def add_tasks(self, tasks: Iterable[Task]) -> int:
        """Insert the `tasks` that are not yet stored at the head of the queue; return how many."""
        by_id = {task.task_id: task for task in tasks}
        with self.begin_write_transaction() as connection:
            existing_ids = rows.find_existing_ids(connection, TASKS, by_id)
            rows.insert_tasks(connection, [by_id[id] for id in by_id if id not in existing_ids])
        return len(by_id) - len(existing_ids)

    def add_rankings(self, rankings: Iterable[Ranking]) -> int:
        """Insert the `rankings` that are not yet stored, atomically, and return how many.

        A ranking with `withdrawn` set also withdraws the stored ranking with the same id.

        Raises:
            InputError: If two rankings have the same id but different content.
        """
        new_by_id: dict[str, Ranking] = {}
        withdrawn_ids = set()
        for ranking in rankings:
            if (first := new_by_id.setdefault(ranking.id, ranking)) is not ranking:
                check_rankings_match(first, ranking)
            if ranking.withdrawn:
                withdrawn_ids.add(ranking.id)
        with self.begin_write_transaction() as connection:
            for ids in rows.iter_batches(list(new_by_id)):
                query = RANKINGS.select().where(RANKINGS.c.id.in_(ids))
                for stored in rows.read_rankings(connection, query):
                    check_rankings_match(stored, new_by_id.pop(stored.id))
            rows.insert_rankings(connection, list(new_by_id.values()))
            for ids in rows.iter_batches(withdrawn_ids):
                rows.withdraw_rankings(connection, RANKINGS.c.id.in_(ids))
        return len(new_by_id)

    def tasks(self) -> Iterator[Task]:
        """Yield all tasks in queue order, including the finished ones."""
        with self.begin_read_transaction() as connection:
            yield from rows.read_tasks(connection, TASKS.select().order_by(TASKS.c.position))

    def count_tasks_by_scene(self) -> Counter[str]:
        """Return the number of tasks for each scene id."""
        with self.begin_read_transaction() as connection:
            return Counter(connection.scalars(sa.select(TASKS.c.scene_id)))

    def iter_all_rankings(self, *conditions: sa.ColumnElement[bool]) -> Iterator[Ranking]:
        """Yield the rankings that match `conditions`, including skipped and withdrawn ones."""
        order = RANKINGS.c.scene_id, RANKINGS.c.created_at, RANKINGS.c.id
        with self.begin_read_transaction() as connection:
            query = RANKINGS.select().where(*conditions).order_by(*order)
            yield from rows.read_rankings(connection, query)

    def rankings(self) -> list[Ranking]:
        """Return the rankings that are neither skipped nor withdrawn, by scene id and then time."""
        return list(self.iter_all_rankings(rows.NOT_WITHDRAWN, rows.NOT_SKIPPED))
