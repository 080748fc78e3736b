"""`foresight train`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from cyclopts import App

from foresight_train.cli.format_stages import format_sft_result
from foresight_train.cli.parameters import (
    DEFAULT_RECIPE,
    Checkpoint,
    Dataset,
    Model,
    Overrides,
    RecipeName,
    Seed,
    Store,
)

app = App(name="train", help="Run one training stage, configured by a recipe.")


def _run_on_all_ranks[T](
    stage: Callable[[Path, Path, int], T],
    format_result: Callable[[T], str],
    output_directory: Path,
    seed: int,
) -> bool:
    """Run `stage` in the process group. Return whether this is the main process, which prints."""
    from foresight_train.training import distributed

    metrics_path = Path(f"{output_directory.resolve()}.metrics.jsonl")
    with distributed.join_process_group():
        result, is_main = stage(output_directory, metrics_path, seed), distributed.is_main_process()
    if is_main:
        print(format_result(result))
    return is_main


@app.command(name="sft")
def run_sft_command(
    *overrides: Overrides,
    data: Dataset,
    critiques: Path,
    output_directory: Checkpoint,
    model: Model | None = None,
    recipe: RecipeName = DEFAULT_RECIPE,
    seed: Seed = 0,
) -> None:
    """Supervised fine-tuning on the plan, critique and refine turns.

    Parameters
    ----------
    critiques
        A file from `foresight data critique`.
    """
    from foresight_train.pipeline.recipe import load_recipe
    from foresight_train.pipeline.stages import run_sft_stage
    from foresight_train.scenes.dataset import SceneSet

    config = load_recipe(recipe, [*overrides, f"model={model}"] if model else overrides)
    stage = partial(run_sft_stage, config, SceneSet(data), critiques)
    _run_on_all_ranks(stage, format_sft_result, output_directory, seed)


@app.command(name="reward")
def run_reward_command(
    *overrides: Overrides,
    data: Dataset,
    model: Model,
    rankings: Store,
    output_directory: Checkpoint,
    recipe: RecipeName = DEFAULT_RECIPE,
    seed: Seed = 0,
) -> None:
    """Fit a Bradley-Terry reward model to rankings, and write its report to OUT-report."""
    from foresight_train.pipeline.notes import format_reward_report_result, format_reward_result
    from foresight_train.pipeline.recipe import load_recipe
    from foresight_train.pipeline.stages import run_reward_report_stage, run_reward_stage
    from foresight_train.preferences.store import RankingStore
    from foresight_train.scenes.dataset import SceneSet
    from foresight_train.utils.files import check_output_path_is_empty

    config, store = load_recipe(recipe, overrides), RankingStore(rankings, create=False)
    dataset, report = SceneSet(data), Path(f"{output_directory.resolve()}-report")
    check_output_path_is_empty(report)
    stage = partial(run_reward_stage, config, dataset, model, store)
    if _run_on_all_ranks(stage, format_reward_result, output_directory, seed):
        result = run_reward_report_stage(dataset, output_directory, store, report, config.precision)
        print(format_reward_report_result(result))


@app.command(name="grpo")
def run_grpo_command(
    *overrides: Overrides,
    data: Dataset,
    model: Model,
    output_directory: Checkpoint,
    reward: Path | None = None,
    recipe: RecipeName = DEFAULT_RECIPE,
    seed: Seed = 0,
) -> None:
    """GRPO on plan-critique-refine episodes.

    Parameters
    ----------
    reward
        A reward model directory from `foresight train reward`.
    """
    from foresight_train.pipeline.notes import format_grpo_result
    from foresight_train.pipeline.recipe import load_recipe
    from foresight_train.pipeline.stages import run_grpo_stage
    from foresight_train.scenes.dataset import SceneSet

    stage = partial(run_grpo_stage, load_recipe(recipe, overrides), SceneSet(data), model, reward)
    _run_on_all_ranks(stage, format_grpo_result, output_directory, seed)
