"""The training stages. Each reads files, writes files and returns a result record."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from pathlib import Path
from types import MappingProxyType

import torch

from foresight_train.grpo.job import GrpoJob, GrpoResult, ValidationConfig, run_local_job
from foresight_train.grpo.verl.launcher import launch_verl_job
from foresight_train.models import checkpoint
from foresight_train.models.lengths import compute_token_lengths
from foresight_train.models.options import Precision
from foresight_train.models.tiny import build_tiny_model
from foresight_train.oracle.candidates import generate_candidate_tasks, select_scenes
from foresight_train.oracle.critique_examples import CritiqueExample, read_critique_examples
from foresight_train.pipeline.recipe import TINY_MODEL_NAME, Recipe
from foresight_train.preferences.records import Task, select_trusted_rankings
from foresight_train.preferences.store import RankingStore
from foresight_train.reporting.results import Results
from foresight_train.reward.active_learning import sort_by_uncertainty
from foresight_train.reward.comparisons import SceneComparisons, build_comparisons
from foresight_train.reward.model import RewardModel
from foresight_train.reward.trainer import train_reward_model
from foresight_train.scenes.dataset import SceneSet
from foresight_train.scenes.scene import Scene
from foresight_train.sft.auxiliary_pretraining import (
    build_auxiliary_qa_pairs,
    run_auxiliary_pretraining,
)
from foresight_train.sft.trainer import train_on_policy_sft, train_sft
from foresight_train.training import distributed
from foresight_train.training.checkpointing import CheckpointManager, delete_training_checkpoints
from foresight_train.training.metrics import MetricsLogger
from foresight_train.utils.errors import InputError
from foresight_train.utils.files import (
    check_output_path_is_empty,
    compute_content_digest,
    compute_model_fingerprint,
)


@dataclass(frozen=True)
class SftResult:
    """The step count of SFT, including on-policy SFT, and the number of training scenes."""

    steps: int
    scene_count: int


@dataclass(frozen=True)
class CandidatesResult:
    """The numbers of scenes that were queued for ranking."""

    train_count: int
    validation_count: int
    duplicate_count: int
    """Tasks among those that the store already held."""
    pool_size: int | None
    """Training scenes from which the most uncertain were selected; None without a reward model."""


@dataclass(frozen=True)
class RewardResult:
    """The rankings that trained a reward model."""

    label_sources: Sequence[str]
    """The label source of each ranking that was used."""
    stored_ranking_count: int


@dataclass(frozen=True)
class RewardReportResult:
    """A reward model's validation report."""

    output_directory: Path
    results: Results | None
    """None if the dataset has no validation scenes, in which case nothing is written."""


def _iter_tokenizer_corpus(
    scenes: Sequence[Scene], examples: Mapping[str, Sequence[CritiqueExample]]
) -> Iterator[str]:
    for scene in scenes:
        yield f" {scene.goal}"
        yield from (text for pair in build_auxiliary_qa_pairs(scene, 2) for text in pair)
        yield from (example.reason for example in examples.get(scene.id, ()))


def _load_trainable_model(recipe: Recipe, model: str | Path, seed: int) -> checkpoint.LoadedModel:
    torch.manual_seed(seed)
    return checkpoint.load(model, recipe.format, recipe.tuning, recipe.precision)


def _build_resume_inputs(recipe: Recipe, dataset: SceneSet, *inputs: object) -> list[object]:
    """Return the values that must be unchanged for a training checkpoint to be resumed."""
    return [(recipe.format, recipe.precision, recipe.tuning, recipe.tiny, dataset.manifest), inputs]


def _create_checkpoint_manager(
    recipe: Recipe, dataset: SceneSet, output_directory: Path, *inputs: object
) -> CheckpointManager:
    resume_inputs = _build_resume_inputs(recipe, dataset, *inputs)
    return CheckpointManager(output_directory, resume_inputs, recipe.save_seconds)


def _save_final_checkpoint(save: Callable[[Path], None], output_directory: Path) -> None:
    if distributed.is_main_process():
        save(output_directory)
        delete_training_checkpoints(output_directory)


def run_sft_stage(
    recipe: Recipe,
    dataset: SceneSet,
    critiques_path: str | Path,
    output_directory: str | Path,
    metrics_path: str | Path,
    seed: int = 0,
) -> SftResult:
    """Train `recipe.model` by auxiliary pretraining, SFT and on-policy SFT, as configured.

    Args:
        recipe: The training configuration.
        dataset: Its train split is used.
        critiques_path: JSON Lines file of critique examples.
        output_directory: Receives the checkpoint. It must be new or empty.
        metrics_path: JSON Lines file for the metrics of each step.
        seed: Seeds initialization, data order and sampling.
    """
    critiques_path, output_directory = Path(critiques_path), Path(output_directory)
    check_output_path_is_empty(output_directory)
    scenes, examples = dataset.split("train"), read_critique_examples(critiques_path, dataset)
    if not any(scene.id in examples for scene in scenes):
        raise InputError(f"{critiques_path} has no critique of a training scene.")
    if recipe.model == TINY_MODEL_NAME:
        corpus = _iter_tokenizer_corpus(scenes, examples)
        loaded = build_tiny_model(recipe.format, corpus, recipe.tiny, recipe.precision, seed)
    else:
        loaded = _load_trainable_model(recipe, recipe.model, seed)
        if "format" in recipe.model_fields_set and loaded.vlm.format != recipe.format:
            raise InputError(
                f"{recipe.model} carries its own format, which differs from the recipe's. "
                "Remove 'format' from the recipe, or set it to the checkpoint's."
            )
    compute_token_lengths(loaded.vlm, dataset.goals_by_scene_id)
    loaded.training_data_fingerprint.add_scenes(scenes)
    fingerprints = compute_model_fingerprint(recipe.model), compute_content_digest(critiques_path)
    inputs = *fingerprints, recipe.warmup, seed
    create_manager = partial(_create_checkpoint_manager, recipe, dataset, output_directory, *inputs)

    def create_metrics_logger(stage: str) -> MetricsLogger:
        return MetricsLogger(Path(metrics_path), stage, recipe.wandb)

    if recipe.warmup:
        manager, metrics = create_manager(), create_metrics_logger("warmup")
        run_auxiliary_pretraining(loaded.vlm, scenes, recipe.warmup, metrics, seed, manager)
    manager, metrics = create_manager(recipe.sft), create_metrics_logger("sft")
    train_sft(loaded.vlm, scenes, examples, recipe.sft, metrics, seed, manager)
    steps = recipe.sft.steps
    if on_policy := recipe.practice:
        tolerance, metrics = recipe.oracle.tolerance, create_metrics_logger("practice")
        manager = create_manager(recipe.sft, on_policy, tolerance)
        train_on_policy_sft(loaded.vlm, scenes, on_policy, tolerance, metrics, seed, manager)
        steps += on_policy.steps
    _save_final_checkpoint(partial(checkpoint.save_checkpoint, loaded), output_directory)
    return SftResult(steps, len(scenes))


def run_candidates_stage(
    recipe: Recipe,
    dataset: SceneSet,
    model: str | Path,
    store: RankingStore,
    seed: int = 0,
    reward_directory: str | Path | None = None,
    task_counts: Mapping[str, int] = MappingProxyType({}),
) -> CandidatesResult:
    """Generate candidate plans with `model`, and queue them in `store` as ranking tasks.

    Args:
        recipe: Its `proposals` section sets the numbers of scenes and candidates.
        dataset: Its train and validation splits are used.
        model: Checkpoint directory or hub name.
        store: Receives the tasks.
        seed: Seeds scene selection and sampling.
        reward_directory: A reward model. If set, its most uncertain training scenes are queued.
        task_counts: Existing tasks by scene id. Scenes with fewer tasks are selected first.
    """
    config, precision = recipe.proposals, recipe.precision
    reward_model = RewardModel.load(Path(reward_directory), precision) if reward_directory else None
    vlm = checkpoint.load(model, recipe.format, precision=precision).vlm

    def generate_tasks(scenes: Sequence[Scene], count: int) -> list[Task]:
        selected = select_scenes(scenes, count, task_counts, seed)
        return list(generate_candidate_tasks(vlm, selected, config, seed))

    scene_count = config.train_scenes * (config.pool_factor if reward_model else 1)
    train_tasks, pool_size = generate_tasks(dataset.split("train"), scene_count), None
    if reward_model:
        pool_size, scenes_by_id = len(train_tasks), {scene.id: scene for scene in dataset.scenes}
        train_tasks = sort_by_uncertainty(reward_model, train_tasks, scenes_by_id)
        train_tasks.sort(key=lambda task: task_counts.get(task.scene_id, 0))
        del train_tasks[config.train_scenes :]
    # Validation scenes are always random, and interleaved evenly, so annotation can stop anywhere.
    validation_scenes = dataset.split("validation", required=False)
    splits = train_tasks, generate_tasks(validation_scenes, config.validation_scenes)
    queue = [(index / len(tasks), task) for tasks in splits for index, task in enumerate(tasks)]
    added_count = store.add_tasks(task for _, task in sorted(queue, key=itemgetter(0)))
    return CandidatesResult(len(splits[0]), len(splits[1]), len(queue) - added_count, pool_size)


def fit_reward_model(
    recipe: Recipe,
    model: str | Path,
    comparisons: Sequence[SceneComparisons],
    metrics: MetricsLogger,
    seed: int,
    manager: CheckpointManager | None = None,
) -> RewardModel:
    """Return a reward model that is initialized from `model` and trained on `comparisons`."""
    loaded = _load_trainable_model(recipe, model, seed)
    loaded.training_data_fingerprint.add_scenes(group.scene for group in comparisons)
    reward_model = RewardModel(loaded)
    train_reward_model(reward_model, comparisons, recipe.reward, metrics, seed, manager)
    return reward_model


def run_reward_stage(
    recipe: Recipe,
    dataset: SceneSet,
    model: str | Path,
    store: RankingStore,
    output_directory: str | Path,
    metrics_path: str | Path,
    seed: int = 0,
) -> RewardResult:
    """Train a reward model from `model` on the trusted rankings of the train split in `store`.

    The other arguments are those of `run_sft_stage`.

    Raises:
        InputError: No ranking of a training scene prefers one plan to another.
    """
    check_output_path_is_empty(output_directory := Path(output_directory))
    scenes = dataset.split("train")
    # Annotators may add rankings meanwhile, and all ranks must train on the same ones.
    stored = distributed.all_gather_list(store.rankings() if distributed.is_main_process() else [])
    rankings = select_trusted_rankings(stored, scenes)
    comparisons = build_comparisons(scenes, rankings)
    if all(group.tie_mask.all() for group in comparisons):
        raise InputError(
            f"{store.display_name} has no ranking that prefers one plan to another for a training "
            f"scene of {dataset.directory}. `foresight prefs propose --scripted` adds some."
        )
    inputs = compute_model_fingerprint(model), [r.id for r in rankings], recipe.reward, seed
    manager = _create_checkpoint_manager(recipe, dataset, output_directory, *inputs)
    metrics = MetricsLogger(Path(metrics_path), "reward", recipe.wandb)
    reward_model = fit_reward_model(recipe, model, comparisons, metrics, seed, manager)
    _save_final_checkpoint(reward_model.save, output_directory)
    scene_ids = {group.scene.id for group in comparisons}
    return RewardResult([r.author for r in rankings if r.scene_id in scene_ids], len(stored))


def run_reward_report_stage(
    dataset: SceneSet,
    reward_directory: str | Path,
    store: RankingStore,
    output_directory: str | Path,
    precision: Precision = "auto",
) -> RewardReportResult:
    """Evaluate a reward model on the validation split, and write report.html and results.json."""
    # Imported here because it depends on `control`, which SFT does not need.
    from foresight_train.benchmark.reward_report import write_reward_report

    output_directory, results = Path(output_directory), None
    if scenes := dataset.split("validation", required=False):
        rankings = select_trusted_rankings(store.rankings(), dataset.split("train", required=False))
        reward_model = RewardModel.load(Path(reward_directory), precision)
        results = write_reward_report(reward_model, scenes, rankings, output_directory)
    return RewardReportResult(output_directory, results)


def run_grpo_stage(
    recipe: Recipe,
    dataset: SceneSet,
    model: str | Path,
    reward_directory: str | Path | None,
    output_directory: str | Path,
    metrics_path: str | Path,
    seed: int = 0,
) -> GrpoResult:
    """Train `model` by GRPO on `recipe.runner`, with the reward model in `reward_directory`.

    `reward_directory` may be None if `grpo.reward.learned` is 0. The other arguments are those of
    `run_sft_stage`.
    """
    check_output_path_is_empty(Path(output_directory))
    fingerprints = map(compute_model_fingerprint, (model, reward_directory))
    custom_sources = recipe.grpo.reward.hash_custom_sources()
    inputs = *fingerprints, recipe.grpo, recipe.runner, recipe.eval, seed, *custom_sources
    job = GrpoJob(
        data=dataset.directory,
        model=str(model),
        reward_model=Path(reward_directory) if reward_directory else None,
        output_directory=Path(output_directory),
        metrics_path=Path(metrics_path),
        seed=seed,
        grpo=recipe.grpo,
        format=recipe.format,
        precision=recipe.precision,
        tuning=recipe.tuning,
        verl=recipe.verl if recipe.runner == "verl" else None,
        validation=ValidationConfig.model_validate(recipe.eval, from_attributes=True),
        wandb=recipe.wandb,
        save_seconds=recipe.save_seconds,
        resume_inputs=_build_resume_inputs(recipe, dataset, *inputs),
    )
    return launch_verl_job(job) if job.verl else run_local_job(job)
