"""`foresight prefs`."""

import sys
from pathlib import Path
from typing import Literal

from cyclopts import App

from foresight_train.cli.format_stages import format_candidates_result
from foresight_train.cli.parameters import (
    DEFAULT_RECIPE,
    Dataset,
    Model,
    OptionalOutput,
    Output,
    Overrides,
    RecipeName,
    Seed,
    Store,
)
from foresight_train.cli.shared import parse_config
from foresight_train.utils.errors import InputError

app = App(name="prefs", help="Candidate plans and their rankings.")


@app.command(name="propose")
def run_propose_command(
    *overrides: Overrides,
    data: Dataset,
    model: Model,
    rankings: Store,
    reward: Path | None = None,
    scripted: bool = False,
    recipe: RecipeName = DEFAULT_RECIPE,
    seed: Seed = 0,
) -> None:
    """Generate candidate plans for scenes that have none, and queue them for ranking.

    Parameters
    ----------
    reward
        A reward model. The training scenes on which it is most uncertain are queued.
    scripted
        Also rank the candidates by script. The rankings are marked as scripted.
    """
    from foresight_train.oracle.ranking import add_scripted_rankings
    from foresight_train.pipeline.recipe import load_recipe
    from foresight_train.pipeline.stages import run_candidates_stage
    from foresight_train.preferences.store import RankingStore
    from foresight_train.scenes.dataset import SceneSet

    config, dataset, store = load_recipe(recipe, overrides), SceneSet(data), RankingStore(rankings)
    task_counts = store.count_tasks_by_scene()
    result = run_candidates_stage(config, dataset, model, store, seed, reward, task_counts)
    print(format_candidates_result(result))
    if scripted:
        print(f"Made {add_scripted_rankings(store, dataset)} scripted rankings.")


@app.command(name="export")
def run_export_command(
    *,
    rankings: Store,
    output_path: OptionalOutput = None,
    format: Literal["rankings", "queue", "critiques", "pairs"] = "rankings",
    data: Dataset | None = None,
    recipe: RecipeName | None = None,
) -> None:
    """Write the store's contents as JSON Lines.

    Parameters
    ----------
    output_path
        The new file, or for pairs the new directory; by default, standard output.
    format
        rankings: every ranking, with all fields. queue: the tasks. critiques: the annotators'
        critiques, for SFT. pairs: chosen and rejected plans with their images, for other trainers.
    data
        For pairs: the ranked dataset.
    recipe
        For pairs: the recipe whose prompts and image size to use.
    """
    from foresight_train.pipeline import exports
    from foresight_train.preferences.store import RankingStore

    if format == "pairs":
        if data is None or output_path is None:
            raise InputError("Pairs need --data, for the images, and --out, a new directory.")
        _export_pairs(rankings, data, recipe, output_path)
    elif output_path:
        count = exports.export_records(RankingStore(rankings, create=False), format, output_path)
        print(f"Wrote {count} lines to {output_path}")
    else:
        store = RankingStore(rankings, create=False)
        sys.stdout.buffer.writelines(exports.iter_record_lines(store, format))


def _export_pairs(location: str, data: Path, recipe: str | None, output_directory: Path) -> None:
    from foresight_train.pipeline.exports import export_preference_pairs
    from foresight_train.preferences.store import RankingStore
    from foresight_train.scenes.dataset import SceneSet
    from foresight_train.utils.config import describe_label_sources

    episode_format = None
    if recipe:
        from foresight_train.pipeline.recipe import load_recipe  # This imports torch.

        episode_format = load_recipe(recipe).format
    store = RankingStore(location, create=False)
    result = export_preference_pairs(store, SceneSet(data), output_directory, episode_format)
    counts = f"{len(result.label_sources)} of {result.stored_ranking_count} rankings"
    sources = describe_label_sources(result.label_sources)
    print(f"Wrote {result.pair_count} pairs from {counts}, {sources}.")


@app.command(name="import")
def run_import_command(file: Path, /, *, rankings: Store) -> None:
    """Add an exported file of rankings or tasks to the store, skipping duplicates."""
    from foresight_train.preferences.jsonl_io import import_records
    from foresight_train.preferences.store import RankingStore

    counts = import_records(file, RankingStore(rankings))
    added = f"{counts.added_count} {counts.record_type} to {counts.store_name}"
    print(f"Added {added}; {counts.existing_count} were there already.")


@app.command(name="stats")
def run_stats_command(*, rankings: Store, overlap: float = 1, json: bool = False) -> None:
    """Show progress, time per ranking, agreement, position bias and disputed scenes.

    Parameters
    ----------
    overlap
        The annotator's --overlap, against which progress is measured.
    json
        Print the statistics as JSON.
    """
    from foresight_train.preferences import summary_text
    from foresight_train.preferences.queue import QueueConfig
    from foresight_train.preferences.store import RankingStore
    from foresight_train.preferences.summary import summarize_rankings
    from foresight_train.reporting.tables import print_cells

    config = parse_config(QueueConfig, overlap=overlap)
    summary = summarize_rankings(RankingStore(rankings, create=False), config)
    if json:
        print(summary.model_dump_json(indent=2))
        return
    for title, text in summary_text.format_summary_fields(summary).items():
        print(f"{title}: {text}")
    if summary.rankers:
        print_cells([summary_text.ANNOTATOR_COLUMNS, *summary_text.format_annotator_rows(summary)])
    for scene_id, agreement in summary.disputed.items():
        print(f"Disputed: {scene_id} (agreement {agreement:.2f})")


@app.command(name="report")
def run_report_command(
    *, data: Dataset, reward: Path, rankings: Store, output_directory: Output
) -> None:
    """Evaluate a reward model on validation scenes: accuracy, calibration, errors and probes.

    Parameters
    ----------
    reward
        A reward model directory from `foresight train reward`.
    output_directory
        A new directory for report.html and results.json.
    """
    from foresight_train.pipeline.notes import format_reward_report_result
    from foresight_train.pipeline.stages import run_reward_report_stage
    from foresight_train.preferences.store import RankingStore
    from foresight_train.scenes.dataset import SceneSet
    from foresight_train.utils.files import check_output_path_is_empty

    check_output_path_is_empty(output_directory)
    dataset, store = SceneSet(data), RankingStore(rankings, create=False)
    result = run_reward_report_stage(dataset, reward, store, output_directory)
    print(format_reward_report_result(result))
