"""The effect of a noisy annotator, and of active learning, on the reward model's accuracy."""

import logging
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import Field, PositiveInt, model_validator

from foresight_train.benchmark.metrics import TABLE_STYLE
from foresight_train.benchmark.reward_report import write_reward_report
from foresight_train.models import checkpoint
from foresight_train.oracle.candidates import generate_candidate_tasks
from foresight_train.oracle.ranking import generate_scripted_ranking
from foresight_train.pipeline.recipe import Recipe
from foresight_train.pipeline.run import RecipeRun
from foresight_train.pipeline.stages import fit_reward_model
from foresight_train.preferences.jsonl_io import to_json_lines
from foresight_train.preferences.records import Ranking, Task
from foresight_train.reporting.report import write_experiment_report
from foresight_train.reporting.results import ResultRow, Results
from foresight_train.reward.active_learning import sort_by_uncertainty
from foresight_train.reward.comparisons import build_comparisons
from foresight_train.reward.model import RewardModel
from foresight_train.training.metrics import MetricsLogger
from foresight_train.utils.config import Config, read_json_lines
from foresight_train.utils.errors import InputError
from foresight_train.utils.files import write_text

logger = logging.getLogger(__name__)

_ANNOTATOR_COUNT = 5
_VARIANT_BY_ROW = {
    "clean": "clean",
    "noisy": "noisy",
    "random-full": "clean",
    "active-half": "active-half",
    "random-half": "random-half",
}


class RewardExperimentConfig(Config):
    """The `reward_study` section of a recipe."""

    rankings: int = Field(1000, ge=10)
    """Number of rankings in the full annotation budget."""
    pool: PositiveInt = 4000
    """Number of training scenes with candidates, from which every variant selects."""
    rounds: int = Field(2, ge=2, le=5)
    """Number of active learning rounds."""

    @model_validator(mode="after")
    def _check_pool(self) -> Self:
        if self.pool < self.rankings:
            raise ValueError(f"pool ({self.pool}) must be >= rankings ({self.rankings})")
        return self


class _RewardExperiment[R: Recipe]:
    def __init__(self, config: RewardExperimentConfig, run: RecipeRun[R], sft: Path) -> None:
        self._config, self._run, self._sft = config, run, sft
        self._scenes = {scene.id: scene for scene in run.dataset.scenes}
        self.candidate_pool_path = run.output_directory / "queue.jsonl"

    def generate_candidate_pool(self) -> None:
        run, pool_size = self._run, self._config.pool
        train_scenes = run.dataset.split("train")
        if len(train_scenes) < pool_size:
            raise InputError(f"The data has fewer training scenes than the pool of {pool_size}.")
        indices = np.random.default_rng(run.seed).permutation(len(train_scenes))[:pool_size]
        scenes = [train_scenes[index] for index in indices] + run.dataset.split("test")
        vlm = checkpoint.load(self._sft, precision=run.recipe.precision).vlm
        tasks = generate_candidate_tasks(vlm, scenes, run.recipe.proposals, run.seed)
        write_text(self.candidate_pool_path, "".join(to_json_lines(tasks)))
        logger.info("Generated candidates for %d scenes.", len(scenes))

    @cached_property
    def _tasks(self) -> list[Task]:
        return [task for _, task in read_json_lines(self.candidate_pool_path, Task)]

    def _get_tasks(self, split: str) -> list[Task]:
        """Return the pool's tasks of `split`. Those of the train split are in random order."""
        return [task for task in self._tasks if self._scenes[task.scene_id].split == split]

    def _rank_tasks(self, tasks: Sequence[Task], is_noisy: bool = False) -> list[Ranking]:
        """Assign tasks to scripted annotators round-robin. If `is_noisy`, the last is random."""
        rng = np.random.default_rng(self._run.seed)
        rankings = []
        for index, task in enumerate(tasks):
            annotator = index % _ANNOTATOR_COUNT + 1
            update: dict[str, object] = {"ranker": f"scripted-{annotator}"}
            if is_noisy and annotator == _ANNOTATOR_COUNT:
                update["places"] = tuple((rng.permutation(len(task.candidates)) + 1).tolist())
            ranking = generate_scripted_ranking(self._scenes[task.scene_id], task.candidates)
            rankings.append(ranking.model_copy(update=update))
        return rankings

    def _fit_model(
        self, stage: str, rankings: Sequence[Ranking], step_fraction: float = 1
    ) -> RewardModel:
        run, recipe = self._run, self._run.recipe
        steps = max(1, round(step_fraction * recipe.reward.steps))
        return fit_reward_model(
            recipe.model_copy(update={"reward": recipe.reward.model_copy(update={"steps": steps})}),
            self._sft,
            build_comparisons(run.dataset.split("train"), rankings),
            MetricsLogger(run.metrics_path, stage, recipe.wandb),
            run.seed,
        )

    def _select_uncertain_tasks(self, count: int) -> list[Task]:
        """Select in equal rounds: first at random, then by uncertainty given prior rounds."""
        pool, round_count = self._get_tasks("train"), self._config.rounds
        selected: list[Task] = []
        for index in range(round_count):
            if selected:
                rankings, step_fraction = self._rank_tasks(selected), len(selected) / count / 2
                model = self._fit_model(f"active-round-{index}", rankings, step_fraction)
                pool = sort_by_uncertainty(model, pool, self._scenes)
            round_size = count * (index + 1) // round_count - len(selected)
            selected, pool = selected + pool[:round_size], pool[round_size:]
        return selected

    def train_variant(self, name: str, report_directory: Path) -> None:
        count = self._config.rankings // (2 if name.endswith("half") else 1)
        is_active, is_noisy = "active" in name, name == "noisy"
        tasks = self._select_uncertain_tasks(count) if is_active else self._get_tasks("train")
        model = self._fit_model(name, self._rank_tasks(tasks[:count], is_noisy))
        test_rankings = self._rank_tasks(self._get_tasks("test"))
        write_reward_report(model, self._run.dataset.split("test"), test_rankings, report_directory)


def _write_results(config: RewardExperimentConfig, output_directory: Path) -> None:
    rows, links = [], {}
    for name, variant in _VARIANT_BY_ROW.items():
        text = (output_directory / "rows" / variant / "results.json").read_text(encoding="utf-8")
        model_row = Results.from_json(text, TABLE_STYLE).rows[0]
        rows.append(ResultRow(name, model_row.n, model_row.metrics))
        links[name] = f"rows/{variant}/report.html"
    notes = [
        "Pair accuracy against scripted rankings of test scenes, ties left out, with 95% intervals "
        "over episodes. Every row's model trains for the same number of steps.",
        f"clean: {config.rankings} random scenes, shared among {_ANNOTATOR_COUNT} scripted "
        "annotators. random-full is the same model.",
        "noisy: the same scenes, but one of the annotators clicks at random.",
        f"active-half: {config.rankings // 2} scenes chosen from {config.pool} in {config.rounds} "
        "rounds, the first at random. random-half: as many, all at random.",
    ]
    title = "Noisy annotators and active learning"
    results = Results(rows, notes, style=TABLE_STYLE)
    write_experiment_report(title, results, output_directory, links=links)


def run_reward_experiment[R: Recipe](config: RewardExperimentConfig, run: RecipeRun[R]) -> None:
    """Run SFT, then train and evaluate a reward model for each way of collecting rankings."""
    experiment, cache = _RewardExperiment(config, run, run.run_sft_stages()), run.stage_cache
    pool_path, pool_inputs = experiment.candidate_pool_path, (run.recipe.proposals, config.pool)
    cache.run_stage("candidates", pool_path, pool_inputs, experiment.generate_candidate_pool)
    for name in dict.fromkeys(_VARIANT_BY_ROW.values()):
        directory = run.output_directory / "rows" / name
        train = partial(experiment.train_variant, name, directory)
        inputs = [run.recipe.reward, config]
        cache.run_stage(name, directory / "results.json", inputs, train, overwrite_stale=True)
    _write_results(config, run.output_directory)
