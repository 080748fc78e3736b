"""GRPO ablations: the effect of the advantage estimator, the rewards, critiques and resampling."""

from functools import partial
from typing import Any

from pydantic import Field

from foresight_train.benchmark.evaluate import evaluate
from foresight_train.benchmark.model_runs import ModelSpec
from foresight_train.grpo.config import GrpoConfig
from foresight_train.pipeline.recipe import Recipe
from foresight_train.pipeline.run import RecipeRun
from foresight_train.pipeline.stages import run_grpo_stage
from foresight_train.training.metrics import read_metrics
from foresight_train.utils.config import Config, merge_dicts, validate_record

_COMPARED_ROWS = [
    ("sft-k0", "goal-mean"),
    ("sft", "sft-k0"),
    ("grpo-outcome", "sft"),
    ("grpo", "sft-k0"),
    ("grpo", "grpo-outcome"),
    ("grpo", "grpo-k0"),
    ("grpo-random-reward", "sft"),
    ("grpo-expert-only", "grpo"),
]


class WorldExperimentConfig(Config):
    """The `world_study` section of a recipe."""

    outcome: dict[str, Any] = Field(default_factory=dict)
    """Overrides of `grpo` for the variant with the paper's outcome-level advantages."""

    def build_grpo_variants(self, grpo: GrpoConfig) -> dict[str, GrpoConfig]:
        """Return the config of each ablation of `grpo`, by row name."""
        overrides_by_name = {
            "grpo-outcome": merge_dicts({"credit": "outcome"}, self.outcome),
            "grpo-random-reward": {"reward": {"random": True}},
            "grpo-expert-only": {"reward": {"learned": 0}},
        }
        values = grpo.model_dump()
        return {
            name: validate_record(GrpoConfig, merge_dicts(values, overrides), "world_study")
            for name, overrides in overrides_by_name.items()
        }


def run_world_experiment[R: Recipe](config: WorldExperimentConfig, run: RecipeRun[R]) -> None:
    """Run the training stages, train each GRPO variant, and evaluate all models together."""
    notes, recipe, directory = run.run_training_stages(), run.recipe, run.checkpoints_directory
    sft, reward = directory / "sft", directory / "reward"
    metrics_paths = {"grpo": run.metrics_path}
    for name, grpo in config.build_grpo_variants(recipe.grpo).items():
        metrics_paths[name] = metrics_path = run.output_directory / f"{name}.metrics.jsonl"
        variant, paths = recipe.model_copy(update={"grpo": grpo}), (directory / name, metrics_path)
        train = partial(run_grpo_stage, variant, run.dataset, sft, reward, *paths, run.seed)
        # A variant may configure custom rewards that the run's own GRPO stage does not hash.
        custom_sources = grpo.reward.hash_custom_sources()
        inputs = [grpo, *custom_sources] if custom_sources else grpo
        run.stage_cache.run_stage(name, directory / name, inputs, train)

    def evaluate_models() -> None:
        ablations = {"grpo": recipe.eval.controls}
        models = [
            ModelSpec(name, directory / name, directory / name, ablations.get(name, ()))
            for name in ("sft", *metrics_paths)
        ]
        token_counts = ", ".join(
            f"{name} {sum(step.get('sampled_tokens', 0) for step in read_metrics(path)) / 1e6:.2f}M"
            for name, path in metrics_paths.items()
        )
        evaluate(
            run.dataset,
            run.output_directory,
            models,
            settings=recipe.eval,
            precision=recipe.precision,
            seed=run.seed,
            notes=[*notes, f"Tokens sampled in GRPO: {token_counts}."],
            reward=reward,
            pairs=[*_COMPARED_ROWS, *((name, "grpo") for name in models[1].ablation_rows)],
        )

    run.stage_cache.run_stage(
        "eval", run.results_path, recipe.eval, evaluate_models, overwrite_stale=True
    )
