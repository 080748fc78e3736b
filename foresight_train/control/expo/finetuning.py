"""`foresight policy expo`: online training with a local actor or remote actors, and evaluation."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from uuid import uuid7

from foresight_train.control.expo.acting import AgentActor
from foresight_train.control.expo.agent import Agent
from foresight_train.control.expo.folder import LearnerStorage
from foresight_train.control.expo.learner import Learner
from foresight_train.control.expo.remote import serve_learner
from foresight_train.control.metrics import TABLE_STYLE
from foresight_train.control.network import ChunkNetwork
from foresight_train.control.outcomes import build_outcome_rows
from foresight_train.control.recordings import Recording
from foresight_train.control.rollouts import Arena, EpisodeOutcome, get_episode_seeds
from foresight_train.reporting.report import write_experiment_report
from foresight_train.reporting.results import Results
from foresight_train.training.metrics import MetricsLogger
from foresight_train.utils.logging import track_progress

_LOG_INTERVAL_UPDATES = 25


def iter_rollout_batches(
    learner: Learner, arena: Arena, seed: int = 0
) -> Iterator[Iterator[Recording]]:
    """Yield the remaining episodes in batches of `config.round`, each from the current weights."""
    config, actor = learner.config, AgentActor(learner.agent, seed)
    seeds = get_episode_seeds(seed, "collect", config.episodes)
    starts = range(learner.episode_count, config.episodes, config.round)
    for start in track_progress(starts, "Learning"):
        yield (run.recording() for run in arena.play(actor, seeds[start : start + config.round]))


def run_pending_updates(
    learner: Learner, metrics_logger: MetricsLogger, on_log: Callable[[], None] = lambda: None
) -> None:
    """Run all pending updates. Log every 25th and the last, and call `on_log` after each log."""
    while learner.pending_update_count:
        metrics = learner.run_update() | {"episodes": learner.episode_count}
        if not learner.pending_update_count or learner.update_count % _LOG_INTERVAL_UPDATES == 0:
            metrics_logger.log_metrics(learner.update_count, metrics)
            on_log()


def evaluate_agent(
    agent: Agent, arena: Arena, episode_count: int, seed: int = 0, base_only: bool = False
) -> list[EpisodeOutcome]:
    """Return the outcomes of `episode_count` test episodes, whose seeds training never uses."""
    actor = AgentActor(agent, seed, base_only)
    return arena.collect_outcomes(actor, get_episode_seeds(seed, "test", episode_count))


@contextmanager
def _open_training(storage: LearnerStorage) -> Iterator[MetricsLogger]:
    """Yield the metrics logger. Save the results on success, and always close `storage`."""
    metrics_logger = MetricsLogger(storage.output_directory / "metrics.jsonl", "expo")
    with closing(storage), metrics_logger.open_at_step(storage.learner.update_count):
        yield metrics_logger
        storage.save_checkpoint()
        if isinstance(base := storage.learner.agent.base, ChunkNetwork):
            # Deleting the previous copy loses nothing: the agent's file includes the base policy.
            shutil.rmtree(storage.output_directory / "policy", ignore_errors=True)
            base.save(storage.output_directory / "policy")


def train_with_local_actor(storage: LearnerStorage, arena: Arena, seed: int = 0) -> None:
    """Alternate between collecting episodes in `arena` and updating, then close `storage`."""
    learner = storage.learner
    save_if_due = partial(storage.save_checkpoint, only_if_interval_elapsed=True)
    with _open_training(storage) as metrics_logger:
        run_pending_updates(learner, metrics_logger)
        for episodes in iter_rollout_batches(learner, arena, seed):
            for episode in episodes:
                storage.store_episode(uuid7().hex, episode)
            storage.drain_episode_queue()
            run_pending_updates(learner, metrics_logger, save_if_due)


def train_with_remote_actors(
    storage: LearnerStorage, host: str, port: int, on_listen: Callable[[str], None]
) -> None:
    """Train on the episodes that actors upload over HTTP, then close `storage`.

    Args:
        on_listen: Called with the learner's URL once the socket is listening.
    """
    learner = storage.learner

    def train_learner(publish_weights: Callable[[], None]) -> None:
        def on_log() -> None:
            publish_weights()
            storage.save_checkpoint(only_if_interval_elapsed=True)
            storage.drain_episode_queue()

        run_pending_updates(learner, metrics_logger, on_log)
        while learner.episode_count < learner.config.episodes:
            storage.drain_episode_queue(wait=True)
            run_pending_updates(learner, metrics_logger, on_log)

    with _open_training(storage) as metrics_logger:
        serve_learner(storage, host, port, on_listen, train_learner)


def write_report(
    storage: LearnerStorage, initial_agent: Agent, arena: Arena, episode_count: int, seed: int = 0
) -> Results:
    """Evaluate the initial base policy, the tuned one and the agent, and write the report.

    Args:
        initial_agent: An agent whose base policy has the weights from before training.
        episode_count: The number of test episodes for each of the three rows.
    """
    learner = storage.learner
    evaluate = partial(evaluate_agent, arena=arena, episode_count=episode_count, seed=seed)
    outcomes = {
        "base": evaluate(initial_agent, base_only=True),
        "tuned-base": evaluate(learner.agent, base_only=True),
        "agent": evaluate(learner.agent),
    }
    note = (
        f"On unseen episodes with no intervention, after {learner.episode_count} episodes and "
        f"{learner.update_count} updates. tuned-base acts alone; agent adds the edits and the "
        "critic."
    )
    results = Results(build_outcome_rows(outcomes), [note], style=TABLE_STYLE)
    return write_experiment_report("EXPO", results, storage.output_directory)
