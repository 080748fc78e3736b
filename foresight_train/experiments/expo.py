"""`foresight run expo`: the three EXPO variants, on a static task and among pedestrians."""

import time
from collections.abc import Mapping
from copy import deepcopy
from functools import partial
from itertools import pairwise, starmap
from typing import Any, NamedTuple

import numpy as np
from pydantic import Field, PositiveInt

from foresight_train.control.cloning import CloneConfig, train_policy_from_recordings
from foresight_train.control.demonstrations import collect_demonstrations
from foresight_train.control.expo import finetuning
from foresight_train.control.expo.agent import Agent
from foresight_train.control.expo.config import VARIANTS, ExpoConfig, Variant
from foresight_train.control.expo.interventions import ExpertInterventionWrapper
from foresight_train.control.expo.learner import Learner
from foresight_train.control.metrics import TABLE_STYLE
from foresight_train.control.outcomes import (
    compute_paired_gain,
    compute_success_rate,
    format_percentage_points,
)
from foresight_train.control.policy import WaypointPolicy, WaypointPolicyConfig
from foresight_train.control.protocol import ChunkPolicy
from foresight_train.control.rollouts import EpisodeOutcome
from foresight_train.control.task_env import TaskEnv, TaskName, make_task_arena
from foresight_train.experiments.policy_stages import ExperimentStages
from foresight_train.reporting.charts import draw_curves, open_chart
from foresight_train.reporting.intervals import compute_t_interval
from foresight_train.reporting.report import write_experiment_report
from foresight_train.reporting.results import ConfidenceInterval, ResultRow, Results
from foresight_train.utils.config import Config, validate_record

_TIMED_UPDATE_COUNT = 15
_SUCCESS_THRESHOLDS = 0.8, 0.9, 0.95

_LearningCurve = list[tuple[int, ConfidenceInterval]]
"""The success rate after each number of training episodes."""


class ExpoExperimentConfig(Config):
    """The configuration of `foresight run expo`."""

    still: TaskName = "gap"
    """The static task, on which the base policy has no inference delay."""
    moving: TaskName = "crossing"
    """The dynamic task, on which the base policy has an inference delay."""
    base: CloneConfig = CloneConfig(demos=6)
    """The behavior cloning of the base policies. Its `demos` applies to the static task."""
    moving_demos: PositiveInt = 20
    """The number of demonstrations of the dynamic task."""
    learner: ExpoConfig = ExpoConfig()
    """The config of `expo-ft`. Each other variant overrides the fields that define it."""
    delay: PositiveInt = 4
    """The inference delay on the dynamic task, in environment steps."""
    episodes: PositiveInt = 500
    """The number of test episodes for each row of the table."""
    curve_episodes: PositiveInt = 192
    """The number of test episodes for each point of a learning curve, except the last."""
    curve_points: int = Field(8, ge=1)
    """The number of points of a learning curve after the initial one."""

    def build_variant_config(self, variant: Variant, **overrides: Any) -> ExpoConfig:
        """Return `learner` with the fields of `variant` and then `overrides` applied."""
        fields = self.learner.model_dump() | VARIANTS[variant] | overrides
        return validate_record(ExpoConfig, fields, "expo")


class _ArmResult(NamedTuple):
    """The measurements of one experimental arm. It is cached as a JSON array in field order."""

    test_outcomes: list[EpisodeOutcome]
    base_only_outcomes: list[EpisodeOutcome]
    """The outcomes of the base policy without the edit policy and the critic."""
    learning_curve: _LearningCurve
    intervention_rate: float


class _TaskExperiment:
    """Trains and evaluates the arms of one task, which share its demonstrations."""

    def __init__(
        self, task: str, demo_count: int, config: ExpoExperimentConfig, stages: ExperimentStages
    ) -> None:
        self._task, self._config, self._stages = task, config, stages
        self._arena, self._seed = make_task_arena(task), stages.seed
        expert = TaskEnv.compute_expert_chunk
        self._demos = collect_demonstrations(self._arena, expert, demo_count, self._seed).recordings

    def train_base_policy(self, max_prefix_length: int = 0) -> WaypointPolicy:
        config = self._config.base.model_copy(update={"longest_prefix": max_prefix_length})
        name = self._task + "-prefixed" * bool(max_prefix_length)
        train = partial(train_policy_from_recordings, self._demos, config, seed=self._seed)
        return self._stages.load_or_train_policy(name, train)

    def _create_learner(self, base: ChunkPolicy, config: ExpoConfig) -> Learner:
        agent = Agent(deepcopy(base), self._arena.get_env(), config, self._seed)
        learner = Learner(agent, self._seed)
        for demo in self._demos:
            learner.add_episode(demo, is_demo=True)
        return learner

    def _run_arm(self, name: str, base: ChunkPolicy, learner_config: ExpoConfig) -> _ArmResult:
        """Train and evaluate. The suffixes `base` and `interventions` of `name` select the mode."""
        config, arena = self._config, self._arena
        learner = self._create_learner(base, learner_config)
        evaluate = partial(finetuning.evaluate_agent, learner.agent, arena, seed=self._seed)
        if name.endswith("base"):
            outcomes = evaluate(config.episodes, base_only=True)
            return _ArmResult(outcomes, outcomes, [], 0)
        curve = [(0, compute_success_rate(evaluate(config.curve_episodes, base_only=True)))]
        # Evaluate more often early in training, where the curves are steep.
        fractions = np.linspace(0, 1, config.curve_points + 1)[1:-1] ** 1.5
        milestones = learner_config.episodes * fractions
        if name.endswith("interventions"):
            wrapper = partial(ExpertInterventionWrapper, expert=TaskEnv.compute_expert_chunk)
            arena = arena.wrap_envs(wrapper)
        metrics_logger, intervened = self._stages.create_metrics_log(name), []
        with metrics_logger.open_at_step(0):
            for episodes in finetuning.iter_rollout_batches(learner, arena, self._seed):
                for episode in episodes:
                    learner.add_episode(episode)
                    intervened += episode.intervened.tolist()
                finetuning.run_pending_updates(learner, metrics_logger)
                if ((curve[-1][0] < milestones) & (milestones <= learner.episode_count)).any():
                    success_rate = compute_success_rate(evaluate(config.curve_episodes))
                    curve.append((learner.episode_count, success_rate))
        outcomes = evaluate(config.episodes)
        curve.append((learner.episode_count, compute_success_rate(outcomes)))
        base_only_outcomes = evaluate(config.episodes, base_only=True)
        return _ArmResult(outcomes, base_only_outcomes, curve, float(np.mean(intervened)))

    def evaluate_arms(
        self, base: ChunkPolicy, configs: Mapping[str, ExpoConfig]
    ) -> dict[str, _ArmResult]:
        """Return the result of each named arm, from the stage cache if it is there."""
        return {
            name: self._stages.load_or_compute_result(
                name, _ArmResult, partial(self._run_arm, name, base, config)
            )
            for name, config in configs.items()
        }

    def _time_updates(self, base: WaypointPolicy, config: ExpoConfig, flow_steps: int) -> ResultRow:
        """Time interleaved updates with the noise critic and with every candidate denoised."""
        policy = WaypointPolicy(base.config.model_copy(update={"flow_steps": flow_steps}))
        policy.to(base.device).load_state_dict(base.state_dict())
        baseline_config = config.model_copy(update={"noises": 0, "candidates": config.noises})
        learners = [self._create_learner(policy, c) for c in (config, baseline_config)]
        seconds = np.zeros((_TIMED_UPDATE_COUNT + 1, len(learners)))
        for repetition, index in np.ndindex(seconds.shape):
            start_time = time.perf_counter()
            learners[index].run_update()
            seconds[repetition, index] = time.perf_counter() - start_time
        speedup = compute_t_interval(seconds[1:, 1] / seconds[1:, 0])
        return ResultRow(f"{flow_steps} Euler steps", _TIMED_UPDATE_COUNT, {"speedup": speedup})

    def measure_speedups(self, base: WaypointPolicy, config: ExpoConfig) -> list[ResultRow]:
        """Measure at the `flow_steps` of `base`, and at those of a policy trained on logs."""
        step_counts = base.config.flow_steps, WaypointPolicyConfig().flow_steps
        return [self._time_updates(base, config, count) for count in step_counts]


def _build_success_row(name: str, arm: _ArmResult) -> ResultRow:
    metrics = {
        "success": compute_success_rate(arm.test_outcomes),
        "base_alone_success": compute_success_rate(arm.base_only_outcomes),
        "intervened": compute_t_interval([arm.intervention_rate]),
    }
    return ResultRow(name, len(arm.test_outcomes), metrics)


def _build_sample_efficiency_row(name: str, curve: _LearningCurve) -> ResultRow:
    """Return the episode count at which the interpolated `curve` first reaches each threshold."""
    metrics = {}
    for threshold in _SUCCESS_THRESHOLDS:
        for (start, start_rate), (end, end_rate) in pairwise([curve[0], *curve]):
            if end_rate.mean >= threshold:
                count = float(np.interp(threshold, [start_rate.mean, end_rate.mean], [start, end]))
                metrics[f"episodes_to_{threshold:.0%}"] = compute_t_interval([count])
                break
    return ResultRow(name, 1, metrics)


def _get_curves(arms: Mapping[str, _ArmResult]) -> dict[str, _LearningCurve]:
    return {name: arm.learning_curve for name, arm in arms.items() if arm.learning_curve}


def run_experiment(config: ExpoExperimentConfig, stages: ExperimentStages) -> None:
    """Train and evaluate every arm, and write the report to `stages.output_directory`."""
    task = _TaskExperiment(config.still, config.base.demos, config, stages)
    expo, expo_ft = config.build_variant_config("expo"), config.build_variant_config("expo-ft")
    configs = {"base": expo_ft, "expo": expo, "expo-ft": expo_ft, "expo-ft-interventions": expo_ft}
    static_arms = task.evaluate_arms(task.train_base_policy(), configs)

    task = _TaskExperiment(config.moving, config.moving_demos, config, stages)
    base, prefixed_base = task.train_base_policy(), task.train_base_policy(config.delay)
    delayed = config.build_variant_config("expo-ft", delay=config.delay)
    real_time = config.build_variant_config("real-time", delay=config.delay)
    dynamic_arms = task.evaluate_arms(base, {"delayed-base": delayed, "delayed-expo-ft": delayed})
    dynamic_arms |= task.evaluate_arms(prefixed_base, {"real-time": real_time})
    measure_speedups = partial(task.measure_speedups, prefixed_base, real_time)
    speedups = stages.load_or_compute_result("speed", list[ResultRow], measure_speedups)

    gain = compute_paired_gain(
        dynamic_arms["real-time"].test_outcomes, dynamic_arms["delayed-expo-ft"].test_outcomes
    )
    notes = [
        f"On unseen missions with no intervention, after {expo_ft.episodes} episodes of practice. "
        f"The first four rows are of the task {config.still}. The rest are of {config.moving}, "
        f"with a base policy that takes {config.delay} steps to answer.",
        "base alone: the same policy without edits and critic. intervened: the share of practice "
        "that the scripted expert drove.",
        f"real-time against delayed-expo-ft: {format_percentage_points(gain)}.",
    ]
    curves = {"still": _get_curves(static_arms), "moving": _get_curves(dynamic_arms)}
    tables = {
        "Practice needed": list(starmap(_build_sample_efficiency_row, curves["still"].items())),
        "An update with the noise critic, against one with every candidate denoised": speedups,
    }
    images = {}
    for stem, task_name in ("still", config.still), ("moving", config.moving):
        path = images[f"Learning curves: {task_name}"] = stages.output_directory / f"{stem}.svg"
        with open_chart(path, "episodes of practice", "success") as axes:
            draw_curves(axes, curves[stem])
    rows = [_build_success_row(name, arm) for name, arm in (static_arms | dynamic_arms).items()]
    results = Results(rows, notes, tables=tables, style=TABLE_STYLE)
    write_experiment_report("The EXPO family", results, stages.output_directory, images)
