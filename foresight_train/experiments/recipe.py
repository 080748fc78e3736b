"""Recipes with experiment sections, and the run that dispatches on those sections."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self, override

import yaml
from pydantic import model_validator

from foresight_train.benchmark.closed_loop.missions import DriveConfig
from foresight_train.experiments import dart, expo, pdp, ticket
from foresight_train.experiments.dart import DartExperimentConfig
from foresight_train.experiments.drive import run_drive_experiment
from foresight_train.experiments.expo import ExpoExperimentConfig
from foresight_train.experiments.pdp import PdpExperimentConfig
from foresight_train.experiments.policy_stages import ExperimentStages
from foresight_train.experiments.reward import RewardExperimentConfig, run_reward_experiment
from foresight_train.experiments.ticket import TicketExperimentConfig
from foresight_train.experiments.world import WorldExperimentConfig, run_world_experiment
from foresight_train.models.manifest import read_model_manifest
from foresight_train.pipeline.recipe import Recipe, read_recipe_values, validate_recipe
from foresight_train.pipeline.run import RecipeRun
from foresight_train.utils.errors import InputError

_POLICY_EXPERIMENTS: dict[str, Callable[[Any, ExperimentStages], None]] = {
    "ticket": ticket.run_experiment,
    "dart": dart.run_experiment,
    "pdp": pdp.run_experiment,
    "expo": expo.run_experiment,
}


class ExperimentRecipe(Recipe):
    """A recipe with a field for each of `pipeline.recipe.EXPERIMENT_KEYS`."""

    reward_study: RewardExperimentConfig | None = None
    """Reward model experiment, which replaces every stage after SFT."""
    world_study: WorldExperimentConfig | None = None
    """Also trains and evaluates ablations of GRPO."""
    drive: DriveConfig | None = None
    """Closed-loop missions, which replace the offline evaluation."""
    ticket: TicketExperimentConfig | None = None
    """Golden Ticket experiment, which replaces every stage."""
    dart: DartExperimentConfig | None = None
    """DART experiment, which replaces every stage."""
    pdp: PdpExperimentConfig | None = None
    """Latent steering experiment, which replaces every stage."""
    expo: ExpoExperimentConfig | None = None
    """EXPO experiment, which replaces every stage."""
    trained: Path | None = None
    """With `drive`: a finished run directory, whose checkpoints are used without training."""

    @property
    def policy_experiment_name(self) -> str | None:
        """The key of the waypoint policy experiment that is set, if any."""
        return next((name for name in _POLICY_EXPERIMENTS if getattr(self, name)), None)

    @model_validator(mode="after")
    def _check_experiments(self) -> Self:
        if self.world_study:
            self.world_study.build_grpo_variants(self.grpo)
        if sum(bool(getattr(self, name)) for name in _POLICY_EXPERIMENTS) > 1:
            raise ValueError(f"a recipe runs only one of {', '.join(_POLICY_EXPERIMENTS)}")
        if self.trained and not self.drive:
            raise ValueError("trained requires a drive section")
        return self


def load_experiment_recipe(
    name_or_path: str | Path, overrides: Sequence[str] = ()
) -> ExperimentRecipe:
    """Load a recipe like `pipeline.recipe.load_recipe`, but with its experiment sections."""
    values = read_recipe_values(name_or_path, overrides)
    return validate_recipe(ExperimentRecipe, values, name_or_path)


class ExperimentRun(RecipeRun[ExperimentRecipe]):
    """A run of the recipe's experiment, or of the standard stages if it sets none."""

    @property
    @override
    def uses_vlm(self) -> bool:
        return not self.recipe.policy_experiment_name

    @property
    @override
    def uses_store(self) -> bool:
        return self.uses_vlm and not (self.recipe.reward_study or self.recipe.trained)

    @override
    def format_config(self) -> str:
        if not (name := self.recipe.policy_experiment_name):
            return super().format_config()
        values = self.recipe.model_dump(mode="json", include={name})
        return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)

    @override
    def check_preconditions(self) -> None:
        if self.uses_vlm and (trained := self.recipe.trained):
            for name in "sft", "grpo":
                if not read_model_manifest(trained / "checkpoints" / name):
                    raise InputError(
                        f"{trained} is not a finished run: it has no {name} checkpoint."
                    )
        super().check_preconditions()

    @override
    def run_stages(self) -> None:
        recipe = self.recipe
        if name := recipe.policy_experiment_name:
            self.stage_cache.add_dependency([config := getattr(recipe, name), self.seed])
            stages = ExperimentStages(self.stage_cache, self.output_directory, self.seed)
            _POLICY_EXPERIMENTS[name](config, stages)
        elif recipe.reward_study:
            run_reward_experiment(recipe.reward_study, self)
        elif recipe.drive:
            run_drive_experiment(recipe.drive, self, recipe.trained)
        elif recipe.world_study:
            run_world_experiment(recipe.world_study, self)
        else:
            super().run_stages()
