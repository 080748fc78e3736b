"""95% confidence intervals: cluster bootstrap, Wilson and Student's t."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from foresight_train.reporting.results import ConfidenceInterval

_RESAMPLE_COUNT = 1000
_MAX_CLUSTERS = 2000


class ClusterBootstrap:
    """A percentile bootstrap that resamples whole episodes, whose frames are highly correlated.

    All estimates of one instance use the same resamples. More than 2000 episodes are merged at
    random into 2000 clusters, which gives the same variance at a fixed cost.

    Args:
        episodes: The episode id of each sample. The methods take arrays in the same order.
    """

    def __init__(self, episodes: Sequence[str]) -> None:
        episode_indices = {name: index for index, name in enumerate(sorted(set(episodes)))}
        rng, cluster_count = np.random.default_rng(0), min(len(episode_indices), _MAX_CLUSTERS)
        episode_clusters = rng.permutation(len(episode_indices)) % cluster_count
        self._clusters = episode_clusters[[episode_indices[name] for name in episodes]]
        draws = rng.integers(cluster_count, size=(_RESAMPLE_COUNT, cluster_count))
        self._weights = np.array(
            [np.bincount(row, minlength=cluster_count) for row in draws], float
        )

    def estimate_ratio(self, values: ArrayLike, counts: ArrayLike) -> ConfidenceInterval:
        """Estimate `sum(values) / sum(counts)`. The sum of `counts` must be positive."""
        numerators, denominators = (np.bincount(self._clusters, x) for x in (values, counts))
        ratio, totals = numerators.sum() / denominators.sum(), self._weights @ denominators
        resampled = (self._weights @ numerators)[totals > 0] / totals[totals > 0]
        low, high = np.percentile(resampled, [2.5, 97.5])
        return ConfidenceInterval(float(ratio), float(min(low, ratio)), float(max(high, ratio)))

    def estimate_mean(self, values: ArrayLike) -> ConfidenceInterval:
        """Estimate the mean of `values`. NaN marks a sample to which the metric does not apply."""
        values = np.asarray(values, dtype=np.float64)
        is_defined = ~np.isnan(values)
        return self.estimate_ratio(np.where(is_defined, values, 0), is_defined)

    def estimate_quantile(self, values: ArrayLike, quantile: float) -> ConfidenceInterval:
        """Estimate a `quantile` in [0, 1] of `values`, ignoring NaN.

        This is Woodruff's interval: the interval of the empirical CDF at the quantile, mapped
        through the inverse CDF.
        """
        values = np.asarray(values, dtype=np.float64)
        is_below = values < np.nanquantile(values, quantile)
        cdf = self.estimate_mean(np.where(np.isnan(values), np.nan, is_below))
        levels = quantile + np.array([0, cdf.mean - cdf.high, cdf.mean - cdf.low])
        return ConfidenceInterval(*np.nanquantile(values, levels.clip(0, 1)).tolist())


def compute_wilson_interval(outcomes: ArrayLike) -> ConfidenceInterval:
    """Return the success rate of independent boolean `outcomes`, with its Wilson score interval."""
    from scipy.stats import binomtest

    result = binomtest(int(np.count_nonzero(outcomes)), np.size(outcomes))
    return ConfidenceInterval(
        *map(float, (result.statistic, *result.proportion_ci(0.95, "wilson")))
    )


def compute_t_interval(samples: ArrayLike) -> ConfidenceInterval:
    """Return the mean of independent `samples`, such as one per seed, with Student's t interval.

    The interval has zero width for one sample or equal samples, where `scipy.stats.t` gives NaN.
    """
    from scipy.special import stdtrit

    values = np.asarray(samples, dtype=np.float64)
    mean, count = float(values.mean()), len(values)
    margin = float(stdtrit(count - 1, 0.975) * values.std(ddof=1) / count**0.5) if count > 1 else 0
    return ConfidenceInterval(mean, mean - margin, mean + margin)
