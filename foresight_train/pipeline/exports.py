"""Exporting the contents of a rankings store. This module does not import torch."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from foresight_train.loop.format import EpisodeFormat
from foresight_train.oracle.written_critiques import extract_annotator_critique_examples
from foresight_train.preferences.jsonl_io import to_json_lines
from foresight_train.preferences.pairs import write_preference_pairs
from foresight_train.preferences.records import select_trusted_rankings
from foresight_train.preferences.rows import NOT_WITHDRAWN
from foresight_train.preferences.store import RankingStore
from foresight_train.scenes.dataset import SceneSet
from foresight_train.utils.files import atomic_write, check_output_path_is_empty

type RecordKind = Literal["rankings", "queue", "critiques"]


@dataclass(frozen=True)
class PairsResult:
    """The number of exported preference pairs, and the rankings that they came from."""

    pair_count: int
    label_sources: list[str]
    """The label source of each ranking that was used."""
    stored_ranking_count: int


def iter_record_lines(store: RankingStore, kind: RecordKind) -> Iterator[bytes]:
    """Yield the store's rankings, tasks or written critiques as UTF-8 JSON Lines."""
    records = {
        "rankings": store.iter_all_rankings(),
        "queue": store.tasks(),
        "critiques": extract_annotator_critique_examples(store.iter_all_rankings(NOT_WITHDRAWN)),
    }
    return map(str.encode, to_json_lines(records[kind]))


def export_records(store: RankingStore, kind: RecordKind, output_path: str | Path) -> int:
    """Write the lines of `iter_record_lines` to a new file, and return their number."""
    check_output_path_is_empty(output_path := Path(output_path))
    with atomic_write(output_path) as temporary_path, temporary_path.open("wb") as file:
        return sum(file.write(line) > 0 for line in iter_record_lines(store, kind))


def export_preference_pairs(
    store: RankingStore,
    dataset: SceneSet,
    output_directory: str | Path,
    format: EpisodeFormat | None = None,
) -> PairsResult:
    """Write the trusted rankings as chosen and rejected plans, with prompts in `format`."""
    stored, format = store.rankings(), format or EpisodeFormat()
    rankings = select_trusted_rankings(stored, dataset.split("train", required=False))
    pair_count = write_preference_pairs(rankings, dataset.scenes, format, Path(output_directory))
    return PairsResult(pair_count, [ranking.author for ranking in rankings], len(stored))
