"""A whole GRPO run, from a starting checkpoint to a new one, on either runner."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch

from foresight_train.geometry.distances import compute_plan_error
from foresight_train.geometry.paths import select_evenly_spaced_indices
from foresight_train.grpo.config import GrpoConfig
from foresight_train.grpo.trainer import GrpoRunner, LocalGrpoRunner
from foresight_train.grpo.verl.config import VerlConfig
from foresight_train.loop.format import EpisodeFormat
from foresight_train.models import checkpoint
from foresight_train.models.finetuning import FinetuningConfig
from foresight_train.models.lengths import compute_token_lengths
from foresight_train.models.options import Precision, Sampling
from foresight_train.models.rollout import make_branching, play
from foresight_train.models.vlm import Vlm
from foresight_train.reward.model import RewardModel
from foresight_train.scenes.dataset import SceneSet
from foresight_train.scenes.scene import Scene
from foresight_train.training import distributed
from foresight_train.training.best_checkpoint import BestCheckpointTracker
from foresight_train.training.checkpointing import CheckpointManager, delete_training_checkpoints
from foresight_train.training.config import iter_seeded_batches
from foresight_train.training.loop import run_training_loop
from foresight_train.training.metrics import MetricsLogger
from foresight_train.utils.config import Config
from foresight_train.utils.errors import InputError


class ValidationConfig(Config):
    """The arguments of `play` for validation episodes."""

    sampling: Sampling
    refinements: int
    batch_size: int


class GrpoJob(Config):
    """Everything that a run needs, in a form that can be sent to verl's driver process."""

    data: Path
    model: str
    reward_model: Path | None
    output_directory: Path
    metrics_path: Path
    seed: int
    grpo: GrpoConfig
    format: EpisodeFormat
    precision: Precision
    tuning: FinetuningConfig
    verl: VerlConfig | None
    validation: ValidationConfig
    wandb: str | None
    save_seconds: float
    resume_inputs: Any
    """A training checkpoint is resumed only if it was saved with the same value."""

    def load_reward_model(self) -> RewardModel | None:
        """Return the reward model, or None if the learned reward has no weight."""
        if not self.grpo.reward.learned:
            return None
        if self.reward_model is None:
            raise InputError("Give a reward model with --reward, or set grpo.reward.learned=0.")
        return RewardModel.load(self.reward_model, self.precision)


class GrpoResult(NamedTuple):
    """The outcome of a run. `best_step` is the step that was kept, or None without validation."""

    steps: int
    best_step: int | None


def compute_mean_hausdorff(
    vlm: Vlm, scenes: Sequence[Scene], config: ValidationConfig, seed: int
) -> float:
    """Return the mean distance from final plans to the expert's. The ranks share `scenes`."""
    scenes = distributed.shard_across_ranks(scenes)
    # A critique of the last plan cannot change it.
    branching = make_branching(max_turns=2 * config.refinements + 1)
    groups = play(
        vlm, scenes, config.sampling, config.refinements, config.batch_size, seed, branching
    )
    pairs = zip(groups, scenes, strict=True)
    errors = (compute_plan_error(e.plans[-1], scene.trajectory) for (e,), scene in pairs)
    return fmean(distributed.all_gather_list(errors))


def train_and_save(
    job: GrpoJob,
    dataset: SceneSet,
    loaded: checkpoint.LoadedModel,
    create_runner: Callable[[MetricsLogger], GrpoRunner],
    validation_context: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> GrpoResult:
    """Train `loaded` with a runner, and save the weights that did best on validation scenes."""
    config, vlm, scenes = job.grpo, loaded.vlm, dataset.split("train")
    loaded.training_data_fingerprint.add_scenes(scenes)
    held_out = dataset.split("validation", required=False)
    indices = select_evenly_spaced_indices(len(held_out), config.validation_scenes)

    def run_validation() -> float:
        with validation_context():
            sample = [held_out[index] for index in indices]
            return compute_mean_hausdorff(vlm, sample, job.validation, job.seed)

    runner = create_runner(log := MetricsLogger(job.metrics_path, "grpo", job.wandb))
    best = None
    if held_out and config.validate_every:
        parameters = vlm.get_trainable_parameters()
        best = BestCheckpointTracker(parameters, run_validation, config.validate_every)
    manager = CheckpointManager(job.output_directory, job.resume_inputs, job.save_seconds)
    batches = iter_seeded_batches(scenes, config, job.seed)
    run_training_loop(batches, runner.accumulate_gradients, [runner.engine], log, manager, best)
    if distributed.is_main_process():
        checkpoint.save_checkpoint(loaded, job.output_directory)
        delete_training_checkpoints(job.output_directory)
    return GrpoResult(config.steps, best.best_step if best else None)


def run_local_job(job: GrpoJob) -> GrpoResult:
    """Run `job` in this process, or as one rank under torchrun."""
    dataset, reward_model = SceneSet(job.data), job.load_reward_model()
    torch.manual_seed(job.seed)
    loaded = checkpoint.load(job.model, job.format, job.tuning, job.precision)
    compute_token_lengths(loaded.vlm, dataset.goals_by_scene_id, job.grpo.refinements)
    return train_and_save(
        job, dataset, loaded, lambda log: LocalGrpoRunner(loaded.vlm, reward_model, job.grpo, log)
    )
