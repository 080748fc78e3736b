"""`foresight drive`: the table of closed-loop missions, with an animation for each row."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np

from foresight_train.benchmark.closed_loop import missions
from foresight_train.benchmark.closed_loop.animation import write_animation
from foresight_train.benchmark.closed_loop.missions import DriveConfig, InterventionCause
from foresight_train.benchmark.closed_loop.planners import (
    MissionPlanner,
    plan_expert_routes,
    plan_straight_routes,
)
from foresight_train.benchmark.metrics import TABLE_STYLE
from foresight_train.reporting.intervals import ClusterBootstrap, compute_wilson_interval
from foresight_train.reporting.report import write_experiment_report
from foresight_train.reporting.results import ResultRow, Results, check_row_names

logger = logging.getLogger(__name__)


class _MissionOutcome(NamedTuple):
    category: str
    success: bool
    arrived: bool
    interventions: list[InterventionCause]
    efficiency: float

    @classmethod
    def from_rollout(cls, rollout: missions.MissionRollout) -> _MissionOutcome:
        robot, success, causes = rollout.robot, rollout.is_success, rollout.interventions
        efficiency = rollout.path_efficiency if success else np.nan
        return cls(robot.mission.category, success, robot.has_arrived, causes, efficiency)


def _make_bootstrap(outcomes: Sequence[_MissionOutcome]) -> ClusterBootstrap:
    """Missions are independent, so each is a cluster."""
    return ClusterBootstrap(list(map(str, range(len(outcomes)))))


def _build_summary_row(name: str, outcomes: Sequence[_MissionOutcome]) -> ResultRow:
    _, successes, _, interventions, efficiencies = zip(*outcomes, strict=True)
    bootstrap = _make_bootstrap(outcomes)
    collisions = ["about to collide" in causes for causes in interventions]
    metrics = {
        "success": compute_wilson_interval(successes),
        "interventions": bootstrap.estimate_mean(list(map(len, interventions))),
        "collisions": compute_wilson_interval(collisions),
    }
    if any(successes):
        metrics["efficiency"] = bootstrap.estimate_mean(efficiencies)
    return ResultRow(name, len(outcomes), metrics)


def _build_cause_row(name: str, outcomes: Sequence[_MissionOutcome]) -> ResultRow:
    bootstrap, metrics = _make_bootstrap(outcomes), {}
    for cause in get_args(InterventionCause):
        counts = [outcome.interventions.count(cause) for outcome in outcomes]
        metrics[cause.replace(" ", "_")] = bootstrap.estimate_mean(counts)
    metrics["arrived"] = compute_wilson_interval([outcome.arrived for outcome in outcomes])
    return ResultRow(name, len(outcomes), metrics)


def _build_change_row(
    name: str, outcomes: Sequence[_MissionOutcome], reference: Sequence[_MissionOutcome]
) -> ResultRow:
    """Return the paired change in failures and interventions, as a fraction of the reference's."""
    counts, reference_counts = (
        np.transpose([(not outcome.success, len(outcome.interventions)) for outcome in row])
        for row in (outcomes, reference)
    )
    bootstrap = _make_bootstrap(outcomes)
    metrics = {
        metric: bootstrap.estimate_ratio(counts[i] - reference_counts[i], reference_counts[i])
        for i, metric in enumerate(["failures_change", "interventions_change"])
        if reference_counts[i].any()
    }
    return ResultRow(name, len(outcomes), metrics)


def _build_notes(config: DriveConfig) -> list[str]:
    return [
        "success: arrived with no intervention. collisions: missions in which one was averted. "
        "efficiency: the expert's route over the way driven, in successes. Intervals are 95%.",
        f"The operator steps in if the robot is stuck (under {missions.STUCK_METERS:g} m in "
        f"{missions.STUCK_SECONDS:g} s), about to collide (within "
        f"{missions.MIN_CLEARANCE_METERS:g} m) or off the route (by "
        f"{missions.OFF_ROUTE_METERS:g} m), and gives up after {missions.MAX_INTERVENTIONS} times.",
        f"Replanning is every {config.replan_seconds:g} s, and each answer takes "
        f"{config.latency:g} s. Wheels slip by up to {config.slip:.0%}, and people walk at "
        f"{config.walking_speed:g} m/s.",
    ]


def evaluate_closed_loop(
    planners: Sequence[tuple[str, MissionPlanner]],
    config: DriveConfig,
    output_directory: str | Path,
    seed: int = 0,
    pairs: Sequence[tuple[str, str]] = (),
    notes: Sequence[str] = (),
) -> Results:
    """Run each planner, and the `expert` and `straight` baselines, on the same missions.

    Args:
        planners: (row name, planner) pairs.
        config: The number of missions and their conditions.
        output_directory: Receives results.*, report.html and a GIF of each row's first mission.
        seed: The seed of the missions.
        pairs: (row, reference row) names for the table of paired changes.
        notes: Additional notes to show under the table.
    """
    planners = [("expert", plan_expert_routes), ("straight", plan_straight_routes), *planners]
    check_row_names([name for name, _ in planners])
    outcomes: dict[str, list[_MissionOutcome]] = {}
    output_directory, animations = Path(output_directory), {}
    for name, planner in planners:
        logger.info(f"Driving {config.missions} missions: {name}")
        outcomes[name], path = [], output_directory / "missions" / f"{name}.gif"
        for rollout in missions.run_missions(planner, config, seed):
            outcomes[name].append(_MissionOutcome.from_rollout(rollout))
            if rollout.mission_index == 0:
                write_animation(rollout, path)
        animations[f"The first mission: {name}"] = path
    categories = {
        category: [
            _build_summary_row(name, [outcome for outcome in row if outcome.category == category])
            for name, row in outcomes.items()
        ]
        for category in sorted({outcome.category for outcome in outcomes["expert"]})
    }
    tables = {"Interventions by cause": [_build_cause_row(*row) for row in outcomes.items()]}
    if pairs:
        tables["Paired changes"] = [
            _build_change_row(f"{name} vs {reference}", outcomes[name], outcomes[reference])
            for name, reference in pairs
        ]
    rows = [_build_summary_row(*row) for row in outcomes.items()]
    results = Results(rows, [*_build_notes(config), *notes], categories, tables, TABLE_STYLE)
    return write_experiment_report("Closed-loop missions", results, output_directory, animations)
