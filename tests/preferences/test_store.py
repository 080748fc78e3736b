"""The rankings store, its records, and their export and import."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone

import datasets
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from pydantic import ValidationError
from sample_rankings import make_drawn_candidate, make_ranking, make_task

from foresight_train.loop.parsing import parse_plan
from foresight_train.oracle.critique_examples import read_critique_examples
from foresight_train.preferences.jsonl_io import import_records, to_json_lines
from foresight_train.preferences.records import select_trusted_rankings
from foresight_train.preferences.store import RankingStore
from foresight_train.preferences.tables import METADATA
from foresight_train.sft.examples import build_role_examples
from foresight_train.utils.errors import InputError


def make_varied_rankings():
    created_at = datetime(2027, 1, 5, 12, 0, 0, 123456, timezone(timedelta(hours=-6)))
    with_drawn = *make_task("a/1").candidates, make_drawn_candidate("a/1")
    return [
        make_ranking("a/0", (3, 1, 2), seconds=0.1 + 0.2, created_at=created_at, gold=True),
        make_ranking("a/1", (2, 2, 2, 1), candidates=with_drawn),
        make_ranking("a/2", (1, 1), none_acceptable=True, critiques={1: 'Süd\u2028"左"\n=1+1'}),
        make_ranking("a/3", (), skipped="too dark"),
        make_ranking("a/4", withdrawn=True, author="model"),
    ]


def test_migrated_schema_matches_table_definitions(store):
    with store.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), METADATA) == []


def test_rankings_round_trip_through_store(store, store_location):
    store.add_rankings(expected := make_varied_rankings())
    assert list(RankingStore(store_location).iter_all_rankings()) == expected
    assert store.rankings() == expected[:3]


def test_batch_with_conflicting_id_is_rolled_back(store):
    store.add_rankings([first := make_ranking()])
    with pytest.raises(InputError, match="differ in 'places'"):
        store.add_rankings([make_ranking("b/0"), make_ranking(places=(3, 2, 1), id=first.id)])
    assert store.rankings() == [first]


def test_concurrent_writes_are_serialized(store, store_location):
    stores = [store, RankingStore(store_location)] * 20
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda writer: writer.add_rankings([make_ranking()]), stores))
    assert len(store.rankings()) == 40


def test_export_reads_snapshot_without_blocking_writes(store):
    store.add_rankings(make_ranking(f"a/{index}") for index in range(3))
    next(export := store.iter_all_rankings())
    assert store.add_rankings([make_ranking("z/0")]) == 1
    assert len(list(export)) == 2


def test_unknown_schema_version_is_rejected(store, store_location):
    with store.begin_write_transaction() as connection:
        connection.exec_driver_sql("update alembic_version set version_num = '99'")
    with pytest.raises(InputError, match="newer release"):
        RankingStore(store_location)


def test_non_database_file_is_rejected_and_unmodified(tmp_path):
    (tmp_path / "notes.txt").write_text("not a database, but long enough to be read as one")
    with pytest.raises(InputError, match=r"notes\.txt.*not a database"):
        RankingStore(tmp_path / "notes.txt")
    assert (tmp_path / "notes.txt").read_text().startswith("not a database")


def test_connection_error_redacts_password(tmp_path):
    with pytest.raises(InputError, match="Cannot open") as error:
        RankingStore(f"postgresql://lab:secret@/rankings?host={tmp_path}")
    assert "secret" not in str(error.value)


def test_export_and_import_are_lossless_and_idempotent(store, store_location, tmp_path, run_cli):
    source = RankingStore(tmp_path / "source.db")
    source.add_tasks([make_task("b/0"), make_task("a/0")])
    source.add_rankings(make_varied_rankings())
    for export_format, count in ("rankings", 5), ("queue", 2):
        file, export = (
            tmp_path / export_format,
            ("prefs", "export", "--format", export_format, "--rankings"),
        )
        run_cli(*export, source.display_name, "--out", file)
        command = "prefs", "import", file, "--rankings", store_location
        assert f"Added {count} " in run_cli(*command).out
        assert "Added 0 " in run_cli(*command).out
        assert run_cli(*export, store_location).out.encode() == file.read_bytes()
    assert list(store.iter_all_rankings()) == list(source.iter_all_rankings())


def test_import_returns_counts_for_a_string_path(tmp_path):
    store, file = RankingStore(tmp_path / "rankings.db"), tmp_path / "tasks.jsonl"
    store.add_tasks([make_task("a/0")])
    file.write_text("".join(to_json_lines(make_task(f"a/{index}") for index in range(3))))
    assert import_records(str(file), store) == ("tasks", 2, 1, store.display_name)


def test_import_propagates_withdrawal(store):
    store.add_rankings([first := make_ranking()])
    store.add_rankings([first.model_copy(update={"withdrawn": True}), first])
    assert store.rankings() == []


def test_import_without_ids_is_idempotent_and_invalid_line_aborts_it(
    tmp_path, run_cli, run_cli_expecting_error
):
    line = make_ranking().model_dump_json(include={"candidates", "places", "ranker", "author"})
    file, location = tmp_path / "mine.jsonl", tmp_path / "rankings.db"
    command = "prefs", "import", file, "--rankings", location
    file.write_text(f"{line}\n{line.replace('[1,2,2]', '[1,2]')}\n")
    assert "line 2: there must be one place" in run_cli_expecting_error(*command)
    file.write_text(f"{line}\n{line}\n")
    assert [run_cli(*command).out[:7] for _ in range(2)] == ["Added 2", "Added 0"]


def test_tie_is_comparison_but_not_preference_pair_and_rejected_tie_is_omitted():
    tied = make_ranking(places=(2, 1, 2))
    first, best, last = tied.candidates
    assert list(tied.iter_preference_pairs()) == [(best, first), (best, last)]
    assert (first, last, True) in tied.iter_comparisons()
    assert len(list(make_ranking(places=(2, 1, 2), none_acceptable=True).iter_comparisons())) == 2


def test_ranking_rejects_candidates_from_different_scenes():
    candidates = make_drawn_candidate("a/0"), make_drawn_candidate("b/0")
    with pytest.raises(ValidationError, match="different scenes"):
        make_ranking(places=(1, 2), candidates=candidates)


def test_human_rankings_replace_scripted_rankings(world_dataset):
    scripted = make_ranking(world_dataset.scenes[0].id, author="script")
    human = make_ranking(world_dataset.scenes[1].id)
    uninformative = make_ranking("b/0"), make_ranking(world_dataset.scenes[1].id, (1, 1))
    assert scripted in select_trusted_rankings([scripted, *uninformative], world_dataset.scenes)
    assert select_trusted_rankings([scripted, human], world_dataset.scenes) == [human]


def test_exported_pairs_load_with_their_images(world_dataset, tmp_path, run_cli):
    store = RankingStore(tmp_path / "rankings.db")
    store.add_rankings(
        [make_ranking(world_dataset.split(name)[0].id, (2, 2, 1)) for name in ("train", "test")]
    )
    options = ["--rankings", store.display_name, "--data", world_dataset.directory]
    options += ["--out", tmp_path / "pairs"]
    assert "4 pairs" in run_cli("prefs", "export", "--format", "pairs", *options).out
    pairs = datasets.load_dataset(str(tmp_path / "pairs"), cache_dir=tmp_path / "cache")
    row = pairs["train"][0]
    assert (len(pairs["train"]), len(pairs["test"]), len(row["images"])) == (2, 2, 4)
    assert world_dataset.split("train")[0].goal in row["prompt"][-1]["content"][-1]["text"]
    final_xs = [
        parse_plan(row[side][0]["content"][0]["text"])[-1, 0] for side in ("chosen", "rejected")
    ]
    assert final_xs == [0.42, 0.1]


def test_written_critique_exports_sft_example_with_drawn_path_as_refinement(
    world_dataset, tiny_model, tmp_path, run_cli
):
    scene, store = world_dataset.split("train")[0], RankingStore(tmp_path / "rankings.db")
    candidates = *make_task(scene.id).candidates, make_drawn_candidate(scene.id)
    ranking = make_ranking(
        scene.id, (2, 3, 4, 1), candidates=candidates, critiques={2: "Too far right"}
    )
    store.add_rankings([ranking, make_ranking(scene.id, critiques={0: "Undone"}, withdrawn=True)])
    file = tmp_path / "critiques.jsonl"
    options = "--format", "critiques", "--rankings", store.display_name, "--out", file
    run_cli("prefs", "export", *options)
    examples = read_critique_examples(file, world_dataset)[scene.id]
    completions = build_role_examples(tiny_model.vlm, scene, examples)
    _, critique, refinement = map(tiny_model.vlm.chat_encoder.decode_completion, completions)
    assert json.loads(critique) == {"verdict": 0, "reason": "Too far right"}
    assert parse_plan(refinement)[-1].tolist() == [0.33, 0.2]
