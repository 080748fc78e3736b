"""Lossless JSON Lines export and import of rankings and tasks."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

from foresight_train.preferences.records import Ranking, Task, compute_content_hash
from foresight_train.preferences.store import RankingStore
from foresight_train.utils.config import read_json_lines, validate_record
from foresight_train.utils.errors import InputError


class ImportCounts(NamedTuple):
    """How many of a file's records were added to a store, and how many it already contained."""

    record_type: Literal["tasks", "rankings"]
    added_count: int
    existing_count: int
    store_name: str


class _JsonObject(BaseModel):
    model_config = ConfigDict(extra="allow")


def to_json_lines(records: Iterable[BaseModel]) -> Iterator[str]:
    """Serialize each record to one newline-terminated JSON line."""
    return (record.model_dump_json() + "\n" for record in records)


def _read_records(path: Path) -> tuple[list[Task], list[Ranking]]:
    tasks, rankings = [], []
    occurrences: Counter[str] = Counter()
    for location, line in read_json_lines(path, _JsonObject):
        values = line.model_extra or {}
        if values.keys() == {"candidates"}:
            tasks.append(validate_record(Task, values, location))
            continue
        ranking = validate_record(Ranking, values, location)
        if "id" not in values:
            # An id derived from the content makes the import idempotent.
            content = ranking.model_dump_json(exclude_unset=True)
            occurrences[content] += 1
            ranking_id = compute_content_hash([content, occurrences[content]])
            ranking = ranking.model_copy(update={"id": ranking_id})
        rankings.append(ranking)
    return tasks, rankings


def import_records(path: str | Path, store: RankingStore) -> ImportCounts:
    """Add the tasks or rankings in a JSON Lines file to `store`, in one transaction.

    A line whose only key is `candidates` is a task. Records already in `store` are skipped.

    Raises:
        InputError: If a line is invalid, the file contains both record types, or a ranking id is
            already stored with different content. Nothing is added.
    """
    tasks, rankings = _read_records(Path(path))
    if tasks and rankings:
        raise InputError(f"{path} mixes rankings with tasks (lines that have only 'candidates').")
    added = store.add_tasks(tasks) if tasks else store.add_rankings(rankings)
    existing = len(tasks or rankings) - added
    return ImportCounts("tasks" if tasks else "rankings", added, existing, store.display_name)
