"""Per-case metrics of predicted plans, and the result rows that summarize them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from foresight_train.benchmark.cases import EvalCase
from foresight_train.geometry.camera import MAX_GROUND_DISTANCE, Camera
from foresight_train.geometry.distances import (
    MAX_PLAN_DISTANCE,
    FloatArray,
    compute_frechet_distance,
    compute_hausdorff_distance,
)
from foresight_train.geometry.paths import Points
from foresight_train.reporting.intervals import ClusterBootstrap
from foresight_train.reporting.results import ConfidenceInterval, ResultRow
from foresight_train.scenes.scene import Scene

Plans = Sequence[Points | None]
"""A plan for each case, in normalized image coordinates. None is a missing or invalid plan."""
PerCaseMetrics = dict[str, FloatArray]
"""Arrays of shape (cases,) by metric name, with NaN where the metric does not apply."""
PlanScorer = Callable[[Sequence[Scene], Sequence[Sequence[Points]]], list[list[float]]]
"""Maps scenes and the plans of each scene to a score for each plan. Higher is better."""

_METRICS_WITH_QUANTILES = "hausdorff", "hausdorff_metres"
_QUANTILES = {"median": 0.5, "p90": 0.9}


@dataclass(frozen=True)
class Predictions:
    """The plans of one result row."""

    plans: Plans
    extra_metrics: PerCaseMetrics = field(default_factory=dict)
    """Metrics that cannot be computed from `plans`, such as the generation cost."""


class Scorer:
    """Scores predictions against the expert plans of `cases`."""

    def __init__(self, cases: Sequence[EvalCase]) -> None:
        self._cases = cases
        self._expert_plans = np.array([case.expert_plan for case in cases])
        self._indices_by_camera: dict[Camera, list[int]] = defaultdict(list)
        for index, case in enumerate(cases):
            if case.scene and case.scene.camera:
                self._indices_by_camera[case.scene.camera].append(index)
        self.bootstrap = ClusterBootstrap([case.episode for case in cases])

    def _compute_ground_distances(self, plans: Points) -> FloatArray:
        """Return Hausdorff distances on the ground plane in meters, or NaN without a camera."""
        meters = np.full(len(plans), np.nan)
        for camera, indices in self._indices_by_camera.items():
            points = np.stack([plans[indices], self._expert_plans[indices]]).reshape(-1, 2)
            paths = camera.back_project_points(points)[:, :2].reshape(2, len(indices), -1, 2)
            meters[indices] = compute_hausdorff_distance(*paths)
        return meters

    def _detect_violations(self, plans: Plans) -> FloatArray:
        from foresight_train.world.ranker import judge

        violations = np.full(len(plans), np.nan)
        for index, (case, plan) in enumerate(zip(self._cases, plans, strict=True)):
            if case.scene and case.scene.metadata.get("world"):
                violations[index] = plan is None or judge(case.scene, plan).has_social_violation
        return violations

    def compute_metrics(self, predictions: Predictions) -> PerCaseMetrics:
        """Compute each metric for each case. An invalid plan gets the maximum distance."""
        is_invalid = np.array([plan is None for plan in predictions.plans])
        targets = self._expert_plans
        plans = np.array([targets[0] if plan is None else plan for plan in predictions.plans])
        distances = {
            "hausdorff": compute_hausdorff_distance(plans, targets),
            "frechet": compute_frechet_distance(plans, targets),
            "endpoint": np.linalg.norm(plans[:, -1] - targets[:, -1], axis=1),
        }
        metrics = {k: np.where(is_invalid, MAX_PLAN_DISTANCE, v) for k, v in distances.items()}
        metrics["invalid"] = is_invalid.astype(float)
        if self._indices_by_camera:
            metrics["hausdorff_metres"] = meters = self._compute_ground_distances(plans)
            meters[is_invalid & ~np.isnan(meters)] = MAX_GROUND_DISTANCE
            metrics["violations"] = self._detect_violations(predictions.plans)
        return metrics | predictions.extra_metrics

    def summarize_by_category(
        self, rows: Mapping[str, PerCaseMetrics]
    ) -> dict[str, list[ResultRow]]:
        """Summarize `rows` on each category's cases. With a single category, return no tables."""
        category_indices = defaultdict(list)
        for index, case in enumerate(self._cases):
            category_indices[case.category or "other"].append(index)
        tables = {}
        for category, indices in sorted(category_indices.items()):
            if len(indices) < len(self._cases):
                bootstrap = ClusterBootstrap([self._cases[index].episode for index in indices])
                tables[category] = [
                    summarize_metrics(name, {key: row[key][indices] for key in row}, bootstrap)
                    for name, row in rows.items()
                ]
        return tables

    def compute_paired_differences(
        self, rows: Mapping[str, PerCaseMetrics], pairs: Iterable[tuple[str, str]]
    ) -> list[ResultRow]:
        """For each (name, reference name) in `pairs`, summarize the per-case differences.

        `change` is the Hausdorff difference as a fraction of the reference's distance.
        """
        table = []
        for name, reference_name in dict.fromkeys(pairs):
            row, reference = rows[name], rows[reference_name]
            reference_errors = reference["hausdorff"]
            differences = row["hausdorff"] - reference_errors
            metrics = {"hausdorff": self.bootstrap.estimate_mean(differences)}
            if reference_errors.any():
                metrics["change"] = self.bootstrap.estimate_ratio(differences, reference_errors)
            if _has_values(row.get("violations")):
                extra_violations = row["violations"] - reference["violations"]
                metrics["violations"] = self.bootstrap.estimate_mean(extra_violations)
            table.append(ResultRow(f"{name} vs {reference_name}", len(differences), metrics))
        return table


def _has_values(values: FloatArray | None) -> bool:
    return values is not None and not np.isnan(values).all()


def summarize_metrics(name: str, metrics: PerCaseMetrics, bootstrap: ClusterBootstrap) -> ResultRow:
    """Estimate the mean of each metric that has values, and the Hausdorff distances' quantiles."""
    estimates: dict[str, ConfidenceInterval] = {}
    for metric, values in metrics.items():
        if _has_values(values):
            estimates[metric] = bootstrap.estimate_mean(values)
            for suffix, quantile in _QUANTILES.items() if metric in _METRICS_WITH_QUANTILES else ():
                estimates[f"{metric}_{suffix}"] = bootstrap.estimate_quantile(values, quantile)
    return ResultRow(name, len(metrics["hausdorff"]), estimates)
