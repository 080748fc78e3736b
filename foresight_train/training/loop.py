"""The training loop of every trainer: shard a batch, step, validate, log and save checkpoints."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

from foresight_train.training import distributed
from foresight_train.training.best_checkpoint import BestCheckpointTracker
from foresight_train.training.checkpointing import CheckpointManager
from foresight_train.training.config import TrainingConfig
from foresight_train.training.metrics import MetricsLogger
from foresight_train.utils.errors import InputError
from foresight_train.utils.logging import track_progress

logger = logging.getLogger(__name__)


class TrainingEngine(Protocol):
    """Updates a module's weights. Every rank must make each of these calls."""

    training_config: TrainingConfig
    global_step: int
    """The number of completed optimizer steps."""
    shard_count: int
    """The number of shards of the state. A checkpoint resumes only with the same number."""

    def step(self, loss: float, /) -> dict[str, float]:
        """Apply and clear the accumulated gradients, and return the step's metrics."""

    def sync_weights(self) -> None:
        """Copy the trained weights to the module, if the engine trains a separate copy."""

    def save_state(self, shard_directory: Path, /) -> dict[str, Any]:
        """Return the replicated state, and write any sharded state to `shard_directory`."""

    def load_state(self, state: dict[str, Any], shard_directory: Path, /) -> None:
        """Restore the state from `save`."""


@contextmanager
def _defer_sigterm() -> Iterator[threading.Event]:
    """Yield an event that SIGTERM sets. If it is set, exit at the end of the block."""
    stop_event = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield stop_event
        return
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: stop_event.set())
    try:
        yield stop_event
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    if stop_event.is_set():
        raise SystemExit(128 + signal.SIGTERM)


def _save_checkpoint(
    manager: CheckpointManager,
    engines: Sequence[TrainingEngine],
    tracker: BestCheckpointTracker | None,
) -> None:
    step = engines[0].global_step
    state = {
        "step": step,
        "shard_count": engines[0].shard_count,
        "optimisers": [engine.save_state(manager.get_shard_directory(step)) for engine in engines],
        "best": tracker and tracker.state_dict(),
    }
    distributed.wait_for_all_ranks()
    if distributed.is_main_process():
        manager.save_checkpoint(step, state)


def _resume_from_checkpoint(
    manager: CheckpointManager,
    engines: Sequence[TrainingEngine],
    tracker: BestCheckpointTracker | None,
) -> None:
    state = manager.load_latest_checkpoint()
    if len(set(distributed.all_gather_list([state and state["step"]]))) > 1:
        raise OSError("The ranks found different checkpoints. Put --out on a shared file system.")
    if not state:
        return
    shard_directory = manager.get_shard_directory(state["step"])
    if state["shard_count"] != engines[0].shard_count:
        raise InputError(
            f"This run was saved by {state['shard_count']} ranks, and cannot resume with "
            f"{engines[0].shard_count} shards. To start again, delete {shard_directory.parent}."
        )
    for engine, engine_state in zip(engines, state["optimisers"], strict=True):
        engine.load_state(engine_state, shard_directory)
    if tracker:
        tracker.load_state_dict(state["best"])


def run_training_loop[T](
    batches: Iterable[Sequence[T]],
    accumulate_gradients: Callable[[Sequence[T]], dict[str, float]],
    engines: Sequence[TrainingEngine],
    metrics_logger: MetricsLogger,
    checkpoint_manager: CheckpointManager | None = None,
    best_tracker: BestCheckpointTracker | None = None,
) -> None:
    """Take one optimizer step per batch. On SIGTERM, finish the step, save a checkpoint and exit.

    Args:
        batches: One batch per step. It must carry all of the run's randomness, drawn from a seed,
            so that every rank iterates the same batches and a resumed run can skip completed ones.
        accumulate_gradients: Runs the forward and backward passes on this rank's shard of a batch,
            and returns metrics that include "loss".
        engines: All of them step on each batch. The first gives the step count and the metrics.
        metrics_logger: Receives each step's metrics.
        checkpoint_manager: With None, the run neither resumes nor saves training checkpoints.
        best_tracker: Runs validation. The best weights are restored at the end.
    """
    engine, *other_engines = engines
    max_steps = engine.training_config.steps
    if checkpoint_manager:
        _resume_from_checkpoint(checkpoint_manager, engines, best_tracker)
    if step := engine.global_step:
        logger.info(f"Resuming {metrics_logger.stage} after step {step} of {max_steps}.")

    with metrics_logger.open_at_step(step), _defer_sigterm() as stop_event:
        if best_tracker and not step:
            engine.sync_weights()
            metrics_logger.log_metrics(0, best_tracker.run_validation(0))
        last_save_time = time.monotonic()
        for batch in track_progress(islice(batches, step, None), "Training", max_steps - step):
            metrics = accumulate_gradients(distributed.shard_across_ranks(batch))
            metrics |= engine.step(metrics["loss"])
            for other_engine in other_engines:
                other_engine.step(metrics["loss"])
            step = engine.global_step
            if best_tracker and (step % best_tracker.eval_steps == 0 or step == max_steps):
                engine.sync_weights()
                metrics |= best_tracker.run_validation(step)
            metrics_logger.log_metrics(step, metrics)

            should_stop = any(distributed.all_gather_list([stop_event.is_set()]))
            if checkpoint_manager:
                elapsed_seconds = time.monotonic() - last_save_time
                is_due = elapsed_seconds >= checkpoint_manager.save_interval_seconds
                if any(distributed.all_gather_list([is_due])) or should_stop or step == max_steps:
                    _save_checkpoint(checkpoint_manager, engines, best_tracker)
                    last_save_time = time.monotonic()
            if should_stop:
                logger.info(f"Stopped after step {step}. Run the same command to resume.")
                stop_event.set()
                break
    engine.sync_weights()
    if best_tracker:
        best_tracker.restore_best_weights()
