"""Confidence intervals, table styles, exports and aggregation over seeds."""

import numpy as np
import pytest
from scipy import stats

from foresight_train.benchmark.metrics import TABLE_STYLE
from foresight_train.reporting.exports import format_latex
from foresight_train.reporting.intervals import (
    ClusterBootstrap,
    compute_t_interval,
    compute_wilson_interval,
)
from foresight_train.reporting.results import ConfidenceInterval, ResultRow, Results, TableStyle
from foresight_train.reporting.seeds import aggregate_over_seeds
from foresight_train.reporting.tables import format_primary_table


def make_row(name, count, metrics, mean):
    return ResultRow(name, count, dict.fromkeys(metrics, ConfidenceInterval(mean, 0, 1)))


def test_aggregation_over_seeds_gives_t_intervals_and_clips_success():
    means, metrics = [0.4, 0.5, 0.9], ["hausdorff", "success"]
    runs = {
        f"seed {seed}": Results(
            [make_row("m", 10, metrics, mean)], [f"{seed}", "a"], style=TABLE_STYLE
        )
        for seed, mean in enumerate(means)
    }
    results = Results.from_json(aggregate_over_seeds(runs).to_json())
    expected = {"hausdorff": compute_t_interval(means), "success": ConfidenceInterval(0.6, 0, 1)}
    assert results.rows == [ResultRow("m", 30, expected)]
    assert results.tables["seed 2"] == [make_row("m", 10, ["hausdorff"], 0.9)]
    assert results.notes[1:3] == ["a", "seed 0: 0"]


def test_style_selects_columns_titles_and_percentages():
    rows = [make_row("m", 1, ["a", "long_name", "lift_rate"], 0.5)]
    style = TableStyle({"*_rate": "*"}, frozenset({"*_rate"}), ("lift_rate", "long_name"))
    assert format_primary_table(Results(rows, style=style)) == [
        ["row", "n", "lift", "long name"],
        ["m", "1", "50.0% [0.0%, 100.0%]", "0.500 [0.000, 1.000]"],
    ]
    assert Results(rows, style=style).to_json() == Results(rows).to_json()


def test_latex_export_escapes_commands_and_allows_equal_column_titles():
    text = format_latex(Results([make_row(r"[\input{x}", 1, ["a b", "a_b"], 0.5)]))
    assert r"{}row & n & a b & a b \\" in text
    assert r"{}[\textbackslash{}input\{x\} & 1 &" in text


def test_bootstrap_resamples_episodes_not_frames():
    values = np.random.default_rng(0).normal(size=100)
    independent = ClusterBootstrap(list(map(str, range(100)))).estimate_mean(values)
    bootstrap = ClusterBootstrap(np.arange(100).repeat(25).astype(str))
    repeated = bootstrap.estimate_mean(values.repeat(25))
    median = bootstrap.estimate_quantile(values.repeat(25), 0.5)
    assert independent.high - independent.low == pytest.approx(3.92 * values.std() / 10, rel=0.1)
    assert (repeated.low, repeated.high) == pytest.approx((independent.low, independent.high))
    assert median.low < median.mean == np.median(values) < median.high


def test_bootstrap_over_many_episodes_has_the_asymptotic_width():
    values = np.random.default_rng(0).normal(size=40_000)
    bootstrap = ClusterBootstrap(list(map(str, range(len(values)))))
    mean, p90 = bootstrap.estimate_mean(values), bootstrap.estimate_quantile(values, 0.9)
    assert mean.high - mean.low == pytest.approx(3.92 / 200, rel=0.1)
    density = stats.norm.pdf(stats.norm.ppf(0.9))
    assert p90.high - p90.low == pytest.approx(3.92 * 0.3 / 200 / density, rel=0.2)


def test_wilson_and_t_intervals_match_scipy():
    rate = compute_wilson_interval([True] * 17 + [False] * 3)
    expected = stats.binomtest(17, 20).proportion_ci(method="wilson")
    assert (rate.low, rate.high) == pytest.approx(expected)
    mean = compute_t_interval([1, 2, 4])
    expected = stats.ttest_1samp([1, 2, 4], 0).confidence_interval()
    assert (mean.low, mean.high) == pytest.approx(expected)
