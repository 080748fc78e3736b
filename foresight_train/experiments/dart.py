"""`foresight run dart`: compare types of action noise at an equal number of demonstrations."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from pydantic import Field, PositiveFloat

from foresight_train.control.cloning import train_policy_from_recordings
from foresight_train.control.dart.noise import ActionNoise, compute_action_errors
from foresight_train.control.dart.training import DartConfig, DemonstrationCollector
from foresight_train.control.metrics import TABLE_STYLE
from foresight_train.control.outcomes import (
    compute_paired_gain,
    compute_success_rate,
    format_percentage_points,
    get_success_flags,
)
from foresight_train.control.protocol import ChunkPolicy
from foresight_train.control.recordings import Recording
from foresight_train.control.rollouts import EpisodeOutcome, get_episode_seeds, make_labeling_actor
from foresight_train.control.task_env import TaskEnv, TaskName, make_task_arena
from foresight_train.experiments.policy_stages import ExperimentStages
from foresight_train.reporting.charts import draw_curves, open_chart
from foresight_train.reporting.intervals import compute_t_interval, compute_wilson_interval
from foresight_train.reporting.report import write_experiment_report
from foresight_train.reporting.results import ConfidenceInterval, ResultRow, Results
from foresight_train.world.robot import Robot

_COVARIATE_SHIFT_EPISODES = 40
_FORCED_TURN_STEPS = range(2, 4)
_H1_MIN_GAIN = 0.05


class DartExperimentConfig(DartConfig):
    """The DART experiment."""

    tasks: tuple[TaskName, ...] = Field(min_length=1)
    """The built-in tasks to run."""
    sigma: PositiveFloat = 0.2
    """Noise standard deviation of the noisy-labels and clean-labels arms. Actions span [-1, 1]."""
    sweep: tuple[PositiveFloat, ...] = (0.4, 0.8, 1.6)
    """Standard deviations of isotropic noise to try besides `sigma` and the fitted noise's."""


class _ForcedTurnWrapper(gymnasium.ActionWrapper[Any, Any, Any]):
    """Overrides the turn rate with its maximum, left or right, during `_FORCED_TURN_STEPS`."""

    def action(self, action: np.ndarray) -> np.ndarray:
        robot: Robot = self.get_wrapper_attr("robot")
        if robot.step_count // 2 not in _FORCED_TURN_STEPS:  # Two simulator steps per command.
            return action
        return np.array([action[0], 1 - 2 * (robot.mission.look % 2)], np.float32)


class _ArmResult(NamedTuple):
    """One arm's measurements on one task. Cached as a JSON array, so the field order is fixed."""

    sigma: float
    test_outcomes: list[EpisodeOutcome]
    perturbed_outcomes: list[EpisodeOutcome]
    validation_success_rate: float
    attempt_successes: list[bool]
    covariate_shift_gaps: list[float]


def _compute_episode_mse(policy: ChunkPolicy, recordings: list[Recording], seed: int) -> np.ndarray:
    errors = compute_action_errors(policy, recordings, seed)
    return np.array([np.square(episode_errors).sum(2).mean() for episode_errors in errors])


class _TaskExperiment:
    def __init__(self, task: str, config: DartExperimentConfig, stages: ExperimentStages) -> None:
        self._task, self._config, self._stages = task, config, stages
        arena, expert = make_task_arena(task), TaskEnv.compute_expert_chunk
        self._collector = DemonstrationCollector(arena, expert, config, stages.seed)
        self._clean_demos = self._collector.collect_episodes("demos", config.demos).recordings

    def _evaluate_arm(self, name: str, noise: ActionNoise | None) -> _ArmResult:
        collector, config, seed = self._collector, self._config, self._stages.seed
        demos, attempt_successes = collector.collect_episodes("collect", config.noisy_demos, noise)
        if name == "noisy-labels":
            demos = [
                dataclasses.replace(demo, actions=demo.actions + demo.pushes, labels=None)
                for demo in demos
                if demo.pushes is not None
            ]
        metrics_log = self._stages.create_metrics_log(f"{self._task}-{name}")
        policy = train_policy_from_recordings(self._clean_demos + demos, config, metrics_log, seed)
        arena = collector.arena
        actor, seeds = arena.make_actor(policy), get_episode_seeds(seed, "test", config.episodes)
        half_count = len(seeds) // 2 + 1
        validation = arena.collect_outcomes(actor, get_episode_seeds(seed, "confirm", half_count))
        labeling_actor = make_labeling_actor(actor, collector.expert)
        fit_seeds = get_episode_seeds(seed, "fit", _COVARIATE_SHIFT_EPISODES)
        on_policy = arena.collect_recordings(labeling_actor, fit_seeds)
        held_out = collector.collect_episodes("fit", _COVARIATE_SHIFT_EPISODES, noise).recordings
        on_policy_mse = _compute_episode_mse(policy, on_policy, seed)
        return _ArmResult(
            noise.sigma if noise else 0,
            arena.collect_outcomes(actor, seeds),
            arena.wrap_envs(_ForcedTurnWrapper).collect_outcomes(actor, seeds[:half_count]),
            float(np.mean(get_success_flags(validation))),
            attempt_successes,
            (on_policy_mse - _compute_episode_mse(policy, held_out, seed)).tolist(),
        )

    def evaluate_arms(self) -> dict[str, _ArmResult]:
        """Return the result of every arm, including each value of `config.sweep`."""
        config, stages, task = self._config, self._stages, self._task
        train = partial(train_policy_from_recordings, self._clean_demos, config, seed=stages.seed)
        fitted_noise = self._collector.fit_noise(stages.load_or_train_policy(task, train))
        fitted_noise.save(stages.output_directory / "noise" / f"{task}.json")
        make_isotropic = partial(ActionNoise.from_isotropic_std, size=2)
        noises = {
            "clean": None,
            "noisy-labels": make_isotropic(config.sigma),
            "clean-labels": make_isotropic(config.sigma),
            "isotropic-equal": make_isotropic(fitted_noise.sigma),
            "dart-step": fitted_noise.to_per_step_noise(),
            "dart-chunk": fitted_noise,
        } | {f"isotropic-{sigma:g}": make_isotropic(sigma) for sigma in config.sweep}
        return {
            name: stages.load_or_compute_result(
                f"{task}-{name}", _ArmResult, partial(self._evaluate_arm, name, noise)
            )
            for name, noise in noises.items()
        }


def _get_isotropic_arms(arms: Mapping[str, _ArmResult]) -> list[_ArmResult]:
    names = (name for name in arms if name.startswith(("isotropic-", "clean-labels")))
    return sorted((arms[name] for name in names), key=lambda arm: arm.sigma)


def _build_noise_curve(arms: Mapping[str, _ArmResult]) -> list[tuple[float, ConfidenceInterval]]:
    sweep = arms["clean"], *_get_isotropic_arms(arms)
    return [(arm.sigma, compute_success_rate(arm.test_outcomes)) for arm in sweep]


def _select_reported_arms(arms: Mapping[str, _ArmResult]) -> dict[str, _ArmResult]:
    """Replace the sweep with its best arm on the validation episodes, named `isotropic`."""
    best_arm = max(_get_isotropic_arms(arms), key=lambda arm: arm.validation_success_rate)
    names = "clean", "noisy-labels", "clean-labels", "isotropic", "isotropic-equal"
    return {name: arms.get(name, best_arm) for name in (*names, "dart-step", "dart-chunk")}


def _build_row(name: str, arms: list[_ArmResult]) -> ResultRow:
    successes = [flag for arm in arms for flag in get_success_flags(arm.test_outcomes)]
    recoveries = [flag for arm in arms for flag in get_success_flags(arm.perturbed_outcomes)]
    metrics = {
        "success": compute_wilson_interval(successes),
        "recovery": compute_wilson_interval(recoveries),
        "shift_gap": compute_t_interval([gap for arm in arms for gap in arm.covariate_shift_gaps]),
        "yield": compute_wilson_interval([flag for arm in arms for flag in arm.attempt_successes]),
        "sigma": compute_t_interval([np.mean([arm.sigma for arm in arms])]),
    }
    return ResultRow(name, len(successes), metrics)


def _format_hypothesis_notes(tasks: Mapping[str, Mapping[str, _ArmResult]]) -> list[str]:
    def compute_gain(name: str, baseline: str, task: str | None = None) -> ConfidenceInterval:
        """Return the gain of arm `name` over arm `baseline` on `task`, or pooled over all tasks."""
        selected = [tasks[task]] if task else tasks.values()
        after = [outcome for arms in selected for outcome in arms[name].test_outcomes]
        before = [outcome for arms in selected for outcome in arms[baseline].test_outcomes]
        return compute_paired_gain(after, before)

    def format_comparison(name: str, baseline: str) -> str:
        gain = compute_gain(name, baseline)
        verdict = "supported" if gain.low > 0 else "contradicted" if gain.high < 0 else "not shown"
        return f"{name} beats {baseline}: {verdict}, at {format_percentage_points(gain)}."

    def format_h1_verdict(name: str) -> str:
        gains = (compute_gain(name, "isotropic-equal", task) for task in tasks)
        win_count = sum(gain.mean >= _H1_MIN_GAIN for gain in gains)
        verdict = "supported" if 3 * win_count >= 2 * len(tasks) else "not shown"
        return f"{verdict} for {name} ({win_count} of {len(tasks)})"

    h1 = ", and ".join(map(format_h1_verdict, ("dart-step", "dart-chunk")))
    noisy_names = [name for name in next(iter(tasks.values())) if name != "clean"]
    best_name = max(noisy_names, key=lambda name: compute_gain(name, "clean").mean)
    best_gain = format_percentage_points(compute_gain(best_name, "clean"))
    return [
        f"H1, calibrated noise beats isotropic-equal by 5 points on two tasks in three: {h1}.",
        f"H2, {format_comparison('dart-chunk', 'dart-step')}",
        f"H3, {format_comparison('clean-labels', 'noisy-labels')}",
        f"The best arm with noise is {best_name}, at {best_gain} over clean.",
    ]


def run_experiment(config: DartExperimentConfig, stages: ExperimentStages) -> None:
    """Evaluate every arm on every task, and write the report to `stages.output_directory`."""
    sweeps = {task: _TaskExperiment(task, config, stages).evaluate_arms() for task in config.tasks}
    tasks = {task: _select_reported_arms(arms) for task, arms in sweeps.items()}
    chart_path = stages.output_directory / "noise.svg"
    with open_chart(chart_path, "size of the noise", "success") as axes:
        draw_curves(axes, {task: _build_noise_curve(arms) for task, arms in sweeps.items()})
        for line, arms in zip(list(axes.lines), tasks.values(), strict=True):
            for name, marker in ("dart-step", "x"), ("dart-chunk", "*"):
                point = arms[name].sigma, np.mean(get_success_flags(arms[name].test_outcomes))
                axes.plot(*point, marker, color=line.get_color(), ms=10)
    names = list(next(iter(tasks.values())))
    notes = [
        f"Each arm adds {config.noisy_demos} successful demonstrations to {config.demos} clean "
        "ones, from the same starts. isotropic is the sweep's best, chosen on other episodes. "
        "Intervals are over episodes, for one training run of each arm and task.",
        "recovery: success after a hard turn of 0.4 s. shift gap: squared error to the expert on "
        "the policy's own states, less that on held-out demonstrations. yield: the expert's "
        "success under the noise, whose size is sigma.",
        *_format_hypothesis_notes(tasks),
    ]
    rows = [_build_row(name, [arms[name] for arms in tasks.values()]) for name in names]
    categories = {task: [_build_row(name, [tasks[task][name]]) for name in names] for task in tasks}
    results = Results(rows, notes, categories, style=TABLE_STYLE)
    caption = "Isotropic noise with clean labels. Crosses are dart-step, and stars dart-chunk"
    write_experiment_report("DART", results, stages.output_directory, {caption: chart_path})
