"""Comparisons of models, with and without refinement, on closed-loop missions."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from foresight_train.benchmark.closed_loop.evaluation import evaluate_closed_loop
from foresight_train.benchmark.closed_loop.missions import DriveConfig
from foresight_train.benchmark.closed_loop.planners import ModelPlanner
from foresight_train.control.chunks import flat_ground
from foresight_train.control.waypoint_projectors import make_waypoint_projector
from foresight_train.loop.format import EpisodeFormat
from foresight_train.models.backends.sources import check_endpoint_api_keys, open_backend
from foresight_train.models.options import Sampling
from foresight_train.reporting.results import Results
from foresight_train.utils import files
from foresight_train.world.layout import CAMERA

if TYPE_CHECKING:
    from foresight_train.pipeline.recipe import Recipe
    from foresight_train.pipeline.run import RecipeRun


def evaluate_models_on_missions(
    models: Sequence[tuple[str, str]],
    config: DriveConfig,
    output_directory: str | Path,
    sampling: Sampling,
    refinements: int = 1,
    policy: str | Path | None = None,
    ticket: str | Path | None = None,
    format: EpisodeFormat | None = None,
    seed: int = 0,
) -> Results:
    """Drive missions with each model, and compare it with the first and with its own first plans.

    Args:
        models: (row name, model source) pairs.
        config: The missions and the robot.
        output_directory: A new directory for the tables, the report and the animations.
        sampling: How the models generate.
        refinements: Maximum refinement rounds. If positive, the row NAME-k0 uses none.
        policy: A waypoint policy's directory. By default, plans are projected onto flat ground.
        ticket: A ticket file with the policy's initial noise.
        format: Prompts and image settings for models that carry none.
        seed: Seeds the missions and the sampling.
    """
    files.check_output_path_is_empty(output_directory := Path(output_directory))
    projector = make_waypoint_projector(policy or None, CAMERA, ticket or None, seed)
    assert projector
    check_endpoint_api_keys(source for _, source in models)
    planners, pairs = [], []
    for name, source in models:
        backend = open_backend(source, sampling, format)
        if refinements:
            planners.append((f"{name}-k0", ModelPlanner(backend, projector, 0, seed)))
            pairs.append((name, f"{name}-k0"))
        planners.append((name, ModelPlanner(backend, projector, refinements, seed)))
    pairs += [(name, models[0][0]) for name, _ in models[1:]]
    notes = [str(sampling)] if models else []
    with files.atomic_write(output_directory) as temporary_path:
        return evaluate_closed_loop(planners, config, temporary_path, seed, pairs, notes)


def run_drive_experiment[R: Recipe](
    config: DriveConfig, run: RecipeRun[R], trained_directory: Path | None = None
) -> None:
    """Compare the SFT model's first plans with the GRPO model's refined plans in closed loop.

    The checkpoints come from the finished run in `trained_directory`, or else `run` trains them.
    """
    if not trained_directory:
        run.run_training_stages()
    checkpoints, recipe = (trained_directory or run.output_directory) / "checkpoints", run.recipe
    sampling, max_rounds = recipe.eval.sampling, recipe.eval.refinements
    sampling_by_suffix = {"": sampling}
    if sampling.temperature:
        sampling_by_suffix["-greedy"] = sampling.model_copy(update={"temperature": 0})

    def run_missions() -> None:
        planners = []
        for suffix, variant in sampling_by_suffix.items():
            for row_name, model, refinements in ("sft-k0", "sft", 0), ("grpo", "grpo", max_rounds):
                backend = open_backend(checkpoints / model, variant, precision=recipe.precision)
                planner = ModelPlanner(backend, flat_ground(CAMERA), refinements, run.seed)
                planners.append((row_name + suffix, planner))
        pairs = [(f"grpo{suffix}", f"sft-k0{suffix}") for suffix in sampling_by_suffix]
        notes = [f"grpo refines up to {max_rounds} time(s). Plans are back-projected. {sampling}"]
        evaluate_closed_loop(planners, config, run.output_directory, run.seed, pairs, notes)

    fingerprints = [files.compute_model_fingerprint(checkpoints / name) for name in ("sft", "grpo")]
    inputs = config, recipe.eval, fingerprints, run.seed
    run.stage_cache.run_stage("drive", run.results_path, inputs, run_missions, overwrite_stale=True)
