"""`foresight policy dart`: fit action noise, collect demonstrations with it, and retrain."""

import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pydantic import PositiveFloat, PositiveInt

from foresight_train.control.cloning import CloneConfig, train_policy_from_recordings
from foresight_train.control.dart.noise import ActionNoise, compute_action_errors
from foresight_train.control.dart.wrappers import ActionNoiseWrapper
from foresight_train.control.demonstrations import Demonstrations, collect_demonstrations
from foresight_train.control.metrics import TABLE_STYLE
from foresight_train.control.outcomes import build_outcome_rows
from foresight_train.control.protocol import ChunkPolicy
from foresight_train.control.rollouts import Arena, ExpertPolicy, SeedStream, get_episode_seeds
from foresight_train.reporting.report import write_experiment_report
from foresight_train.reporting.results import Results
from foresight_train.training.metrics import MetricsLogger
from foresight_train.utils.files import atomic_write, check_output_path_is_empty

logger = logging.getLogger(__name__)


class DartConfig(CloneConfig):
    """One round of DART."""

    held_out: PositiveInt = 20
    """Number of held-out clean episodes on which the policy's errors are measured."""
    noisy_demos: PositiveInt = 80
    """Number of demonstrations collected with action noise."""
    scale: PositiveFloat = 10.0
    """Multiplier of the error covariance. It is large because the expert corrects every step."""
    across_chunk: bool = True
    """Whether to sample correlated noise once per chunk, rather than independently per step."""
    episodes: PositiveInt = 400
    """Number of evaluation episodes per policy."""


@dataclass
class DemonstrationCollector:
    """Collects an expert's demonstrations, with or without action noise."""

    arena: Arena
    expert: ExpertPolicy
    config: DartConfig
    seed: int = 0

    def collect_episodes(
        self, stream: SeedStream, count: int, noise: ActionNoise | None = None
    ) -> Demonstrations:
        """Collect `count` episodes. Initial states and seeds depend on `stream`, not on `noise`."""
        arena, successes_only = self.arena, self.config.successes_only
        if noise:
            arena = arena.wrap_envs(partial(ActionNoiseWrapper, noise=noise))
        return collect_demonstrations(arena, self.expert, count, self.seed, stream, successes_only)

    def fit_noise(self, policy: ChunkPolicy) -> ActionNoise:
        """Fit noise to the errors of `policy` on held-out episodes, scaled by `config.scale`."""
        recordings = self.collect_episodes("fit", self.config.held_out).recordings
        errors = compute_action_errors(policy, recordings, self.seed)
        return ActionNoise.from_errors(errors).scale_covariance(self.config.scale)


def run_dart(
    arena: Arena,
    expert: ExpertPolicy,
    config: DartConfig,
    output_directory: str | Path,
    policy: ChunkPolicy | None = None,
    noise_path: str | Path | None = None,
    seed: int = 0,
) -> Results:
    """Run DART, and write `noise.json`, `episodes/`, `policy/` and the report.

    The noise is read from `noise_path`, or else fitted to the errors of `policy`. Without
    `policy`, the baseline is cloned from the clean demonstrations.
    """
    check_output_path_is_empty(output_directory := Path(output_directory))
    collector = DemonstrationCollector(arena, expert, config, seed)
    clean = collector.collect_episodes("demos", config.demos).recordings
    labels = clean[0].labels
    assert labels is not None
    noise = ActionNoise.load(noise_path, labels.shape[2], labels.shape[1]) if noise_path else None
    with atomic_write(output_directory) as temporary_directory:
        create_log = partial(MetricsLogger, temporary_directory / "metrics.jsonl")
        baseline = policy or train_policy_from_recordings(clean, config, create_log("first"), seed)
        noise = noise or collector.fit_noise(baseline)
        noise.save(temporary_directory / "noise.json")
        logger.info(f"Collecting with noise of size {noise.sigma:.3f}")
        action_noise = noise if config.across_chunk else noise.to_per_step_noise()
        noisy, attempts = collector.collect_episodes("collect", config.noisy_demos, action_noise)
        for index, recording in enumerate(clean + noisy):
            recording.save(temporary_directory / "episodes", f"{index:06}")
        retrained = train_policy_from_recordings(clean + noisy, config, create_log("dart"), seed)
        retrained.save(temporary_directory / "policy")
        seeds = get_episode_seeds(seed, "test", config.episodes)
        actors = {"first": arena.make_actor(baseline), "dart": arena.make_actor(retrained)}
        outcomes = {name: arena.collect_outcomes(actor, seeds) for name, actor in actors.items()}
        note = (
            f"dart learns from {len(clean)} clean and {len(noisy)} noisy episodes. "
            f"The noisy ones took {len(attempts)} attempts."
        )
        results = Results(build_outcome_rows(outcomes), [note], style=TABLE_STYLE)
        return write_experiment_report("DART", results, temporary_directory)
