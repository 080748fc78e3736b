"""`foresight run` and `foresight demo`."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from foresight_train.cli import format_stages
from foresight_train.cli.format_oracle import format_critiques_result
from foresight_train.cli.format_scenes import format_dataset_manifest
from foresight_train.cli.parameters import Count, OptionalOutput, Overrides, RecipeName, Seed
from foresight_train.cli.shared import print_report

if TYPE_CHECKING:
    from foresight_train.pipeline.run import RecipeRun


def _get_annotator_path() -> str:
    """Return the script's path, since under `uv run` it is not on the PATH of the user's shell."""
    script = Path(sys.executable).with_name("foresight-annotate")
    return str(script.relative_to(Path.cwd()) if script.is_relative_to(Path.cwd()) else script)


def _create_run(
    name: str, overrides: Sequence[str], output_directory: Path, seed: int
) -> RecipeRun[Any]:
    """Load the recipe. The experiments are imported only if it has keys that `Recipe` lacks."""
    from foresight_train.oracle.critique_examples import CritiquesResult
    from foresight_train.pipeline.recipe import Recipe, read_recipe_values, validate_recipe
    from foresight_train.pipeline.run import RankingsResult, RecipeRun
    from foresight_train.pipeline.stage_cache import ResultFormatters
    from foresight_train.pipeline.stages import SftResult
    from foresight_train.scenes.dataset import DatasetManifest

    formatters: ResultFormatters = {
        DatasetManifest: format_dataset_manifest,
        CritiquesResult: format_critiques_result,
        SftResult: format_stages.format_sft_result,
        RankingsResult: format_stages.format_rankings_result,
    }
    values = read_recipe_values(name, overrides)
    if values.keys() <= Recipe.model_fields.keys():
        return RecipeRun(validate_recipe(Recipe, values, name), output_directory, seed, formatters)
    from foresight_train.experiments.recipe import ExperimentRecipe, ExperimentRun

    recipe = validate_recipe(ExperimentRecipe, values, name)
    return ExperimentRun(recipe, output_directory, seed, formatters)


def run_recipe_command(
    recipe: RecipeName,
    /,
    *overrides: Overrides,
    output_directory: OptionalOutput = None,
    seed: Seed = 0,
    dry_run: bool = False,
    world_size: Annotated[Count, Parameter(name="--ranks")] = 1,
) -> None:
    """Run every stage of a recipe, skipping those that are complete.

    Parameters
    ----------
    output_directory
        The run's directory; by default runs/RECIPE-seedN.
    dry_run
        Check the config, data and token lengths. Print the resolved recipe and a memory estimate.
    world_size
        For the memory estimate: the number of processes that torchrun would start.
    """
    from foresight_train.pipeline.sizing import estimate_resources
    from foresight_train.preferences.database import redact_password

    output_directory = output_directory or Path("runs", f"{Path(recipe).stem}-seed{seed}")
    recipe_run = _create_run(recipe, overrides, output_directory, seed)
    if dry_run:
        recipe_run.check_preconditions()
        lines = []
        if recipe_run.uses_vlm:
            estimate = estimate_resources(recipe_run.recipe, world_size)
            lines = [f"# {line}" for line in format_stages.format_resource_estimate(estimate)]
        print(recipe_run.format_config(), *lines, sep="\n")
        return
    print_report(recipe_run.run_to_completion(), output_directory)
    if recipe_run.uses_store:
        store = redact_password(recipe_run.store_location)
        options = "--data", str(recipe_run.data_directory), "--rankings", store
        print(f"Rank its plans: {shlex.join([_get_annotator_path(), *options])}")


def run_demo_command(
    *overrides: Overrides,
    output_directory: OptionalOutput = None,
    seed: Seed = 0,
    dry_run: bool = False,
) -> None:
    """Run every stage on the built-in world with a tiny model: `foresight run demo`."""
    run_recipe_command(
        "demo", *overrides, output_directory=output_directory, seed=seed, dry_run=dry_run
    )
