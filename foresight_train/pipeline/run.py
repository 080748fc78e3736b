"""Running every stage of a recipe in one output directory, skipping complete stages."""

import os
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import yaml
from filelock import FileLock, Timeout

from foresight_train.benchmark.evaluate import evaluate
from foresight_train.benchmark.metrics import TABLE_STYLE
from foresight_train.grpo.verl.launcher import check_verl_requirements
from foresight_train.oracle.critique_examples import write_scripted_critique_examples
from foresight_train.oracle.ranking import add_scripted_rankings
from foresight_train.pipeline import stages
from foresight_train.pipeline.notes import NOTE_FORMATTERS
from foresight_train.pipeline.recipe import EXPERIMENT_KEYS, TINY_MODEL_NAME, Recipe
from foresight_train.pipeline.stage_cache import ResultFormatters, StageCache
from foresight_train.preferences.database import redact_password
from foresight_train.preferences.records import has_human_rankings, select_trusted_rankings
from foresight_train.preferences.store import RankingStore
from foresight_train.reporting.results import Results
from foresight_train.scenes.dataset import SceneSet, read_dataset_manifest
from foresight_train.utils.errors import InputError, require_extra
from foresight_train.utils.files import check_output_path_is_empty, compute_content_digest
from foresight_train.world.simulate import simulate_dataset

_LOCK_FILENAME = ".run.lock"


@dataclass(frozen=True)
class RankingsResult:
    """The tasks and scripted rankings that a run added to its store."""

    candidates: stages.CandidatesResult | None = None
    """None if the store holds human rankings, in which case nothing is added."""
    scripted_ranking_count: int = 0


class RecipeRun[R: Recipe]:
    """One resumable run of a recipe. A subclass overrides `run_stages` to run other stages.

    Args:
        recipe: The configuration of the stages.
        output_directory: A new or empty directory, or that of an earlier run to resume.
        seed: Seeds every stage.
        formatters: Summarize stage results other than those in `NOTE_FORMATTERS`.
    """

    def __init__(
        self,
        recipe: R,
        output_directory: str | Path,
        seed: int = 0,
        formatters: ResultFormatters | None = None,
    ) -> None:
        self.recipe, self.seed = recipe, seed
        self.output_directory = directory = Path(output_directory)
        self.data_directory = recipe.data or directory / "data"
        self.store_location = recipe.rankings or directory / "rankings.db"
        self.checkpoints_directory = directory / "checkpoints"
        self.metrics_path = directory / "metrics.jsonl"
        self.results_path = directory / "results.json"
        self._formatters = {**NOTE_FORMATTERS, **(formatters or {})}

    @cached_property
    def stage_cache(self) -> StageCache:
        """The stage cache. It is read on first use, which is after `run` has taken the lock."""
        config_yaml = f"# Run with --seed {self.seed}\n{self.format_config()}"
        return StageCache(self.output_directory, config_yaml, self._formatters)

    @cached_property
    def dataset(self) -> SceneSet:
        """The dataset. A simulated one exists only after the data stage."""
        return SceneSet(self.data_directory)

    @cached_property
    def store(self) -> RankingStore:
        """The rankings store, which is created on first use."""
        return RankingStore(self.store_location)

    @property
    def uses_vlm(self) -> bool:
        """Whether the run loads a vision-language model."""
        return True

    @property
    def uses_store(self) -> bool:
        """Whether the run trains on the rankings in `store`."""
        return True

    def format_config(self) -> str:
        """Return the resolved recipe as YAML, with every key and without the database password."""
        values = self.recipe.model_dump(mode="json")
        values |= {key: values.get(key) for key in EXPERIMENT_KEYS}
        if self.recipe.rankings:
            values["rankings"] = redact_password(self.recipe.rankings)
        return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)

    def check_preconditions(self) -> None:
        """Raise InputError for a problem that would otherwise fail a later stage."""
        recipe = self.recipe
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise InputError(
                "`foresight run` is one process. Under torchrun, use `foresight train`."
            )
        if not (self.output_directory / _LOCK_FILENAME).exists():
            check_output_path_is_empty(self.output_directory)
        if not self.uses_vlm:
            return
        if recipe.critiques and not recipe.critiques.is_file():
            raise InputError(f"The critiques file {recipe.critiques} does not exist.")
        if (split := recipe.eval.split) in ("train", "all") and not recipe.eval.allow_trained:
            raise InputError(f"The {split} split has training scenes. Set eval.allow_trained=true.")
        counts: dict[str, int]
        if recipe.data:
            counts = {str(k): n for k, n in read_dataset_manifest(recipe.data).scenes.items()}
        elif recipe.world:
            counts = recipe.world.model_dump()
        else:
            raise InputError("This recipe needs data=DATASET. `foresight data import` creates one.")
        for name in "train", split or "test":
            if counts.get(name) == 0:
                raise InputError(f"The data has no {name} scenes. Splits are by episode: add more.")
        recipe.grpo.reward.hash_custom_sources()  # Raises if a custom reward cannot be imported.
        if recipe.wandb:
            require_extra("wandb")
        if recipe.runner == "verl":
            model = None if recipe.model == TINY_MODEL_NAME else recipe.model
            check_verl_requirements(recipe.verl, model)

    def run_to_completion(self) -> Results:
        """Lock the output directory, run the incomplete stages and return the results table."""
        self.check_preconditions()
        self.output_directory.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.output_directory / _LOCK_FILENAME, blocking=False)
        # The input hash accumulates over the stages, so each call needs a new cache.
        vars(self).pop("stage_cache", None)
        try:
            with lock:
                self.run_stages()
        except Timeout as error:
            if error.lock_file != lock.lock_file:
                raise
            raise InputError(f"Another run is using {self.output_directory}.") from None
        return Results.from_json(self.results_path.read_text(encoding="utf-8"), TABLE_STYLE)

    def run_stages(self) -> None:
        """Run the training stages and the evaluation, which writes `results_path`."""
        evaluate_models = partial(self._evaluate_models, self.run_training_stages())
        self.stage_cache.run_stage(
            "eval", self.results_path, self.recipe.eval, evaluate_models, overwrite_stale=True
        )

    def run_sft_stages(self) -> Path:
        """Run the data, critiques and SFT stages, and return the SFT checkpoint's directory."""
        recipe, cache, seed = self.recipe, self.stage_cache, self.seed
        if recipe.world and not recipe.data:
            simulate = partial(simulate_dataset, recipe.world, self.data_directory, seed)
            cache.run_stage("data", self.data_directory, [recipe.world, seed], simulate)
        dataset, oracle = self.dataset, recipe.oracle
        critiques = recipe.critiques or self.output_directory / "critiques.jsonl"
        if recipe.critiques:
            cache.add_dependency([dataset.manifest, compute_content_digest(critiques), seed])
        else:
            write = partial(write_scripted_critique_examples, dataset, oracle, critiques, seed)
            cache.run_stage("critiques", critiques, [dataset.manifest, oracle, seed], write)
        sft = self.checkpoints_directory / "sft"
        model = recipe.model, recipe.tiny, recipe.format, recipe.precision, recipe.tuning
        inputs = model, recipe.warmup, recipe.sft, recipe.practice and (recipe.practice, oracle)
        train = partial(stages.run_sft_stage, recipe, dataset, critiques, sft, self.metrics_path)
        cache.run_stage("sft", sft, inputs, partial(train, seed))
        return sft

    def run_training_stages(self) -> list[str]:
        """Run every stage up to and including GRPO, and return the notes for the report."""
        # The store is opened first, so that an invalid URL fails before SFT.
        recipe, cache, store = self.recipe, self.stage_cache, self.store
        sft, dataset = self.run_sft_stages(), self.dataset
        metrics, seed = self.metrics_path, self.seed
        reward, grpo = self.checkpoints_directory / "reward", self.checkpoints_directory / "grpo"
        report, scenes = self.output_directory / "reward-report", dataset.split("train")

        def add_rankings() -> RankingsResult:
            if has_human_rankings(store.rankings(), scenes):
                return RankingsResult()
            candidates = stages.run_candidates_stage(recipe, dataset, sft, store, seed)
            return RankingsResult(candidates, add_scripted_rankings(store, dataset))

        cache.run_stage(
            "rankings", self.output_directory, recipe.proposals, add_rankings, overwrite_stale=True
        )
        ranking_ids = sorted(r.id for r in select_trusted_rankings(store.rankings(), scenes))
        reward_inputs = ranking_ids, recipe.reward
        train_reward = partial(stages.run_reward_stage, recipe, dataset, sft, store, reward)
        cache.run_stage("reward", reward, reward_inputs, partial(train_reward, metrics, seed))
        write_report = partial(
            stages.run_reward_report_stage, dataset, reward, store, report, recipe.precision
        )
        cache.run_stage(
            "reward-report", report / "results.json", None, write_report, overwrite_stale=True
        )
        inputs = recipe.grpo, recipe.runner, *recipe.grpo.reward.hash_custom_sources()
        train_grpo = partial(stages.run_grpo_stage, recipe, dataset, sft, reward, grpo, metrics)
        cache.run_stage("grpo", grpo, inputs, partial(train_grpo, seed))
        return list(filter(None, map(cache.get_summary, ("reward", "reward-report", "grpo"))))

    def _evaluate_models(self, notes: list[str]) -> None:
        recipe, directory = self.recipe, self.checkpoints_directory
        models = [(name, directory / name) for name in ("sft", "grpo")]
        base = [] if recipe.model == TINY_MODEL_NAME else [("base", recipe.model)]
        evaluate(
            self.dataset,
            self.output_directory,
            [*base, *models],
            settings=recipe.eval,
            format=recipe.format,
            precision=recipe.precision,
            seed=self.seed,
            notes=notes,
            reward=directory / "reward" if "best-of-n" in recipe.eval.controls else None,
        )


def run_recipe(recipe: Recipe, output_directory: str | Path, seed: int = 0) -> Results:
    """Run every stage of `recipe` in `output_directory`, and return the evaluation results.

    Complete stages are skipped, and an interrupted one resumes from its last training checkpoint.

    Raises:
        InputError: The recipe cannot run, another run holds the directory, or an existing output
            was built from other inputs.
    """
    return RecipeRun(recipe, output_directory, seed).run_to_completion()
