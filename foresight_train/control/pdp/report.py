"""The training report of `foresight policy steer`, with plots of the latent space."""

from pathlib import Path

import numpy as np
import torch
from scipy.stats import pearsonr
from torch import Tensor

from foresight_train.control.metrics import TABLE_STYLE
from foresight_train.control.network import PolicyConfig
from foresight_train.control.pdp.demos import Demos
from foresight_train.control.pdp.soft_dtw import compute_path_distance
from foresight_train.control.pdp.steerable import Steerable, SteeringConfig, train_steerable
from foresight_train.geometry.paths import select_evenly_spaced_indices
from foresight_train.reporting.charts import open_chart
from foresight_train.reporting.report import write_experiment_report
from foresight_train.reporting.results import ConfidenceInterval, ResultRow, Results
from foresight_train.utils.files import atomic_write, check_output_path_is_empty

_MAX_PLOTTED_LATENTS = 600


def _assign_modes(steerable: Steerable, paths: Tensor) -> Tensor:
    return torch.cdist(steerable.encoder(paths), steerable.mode_centers).argmin(1)


def plot_latents(
    steerable: Steerable, paths: Tensor, output_path: Path, named_latents: dict[str, Tensor]
) -> None:
    """Plot the first two latent dimensions of `paths` by mode, and up to three `named_latents`."""
    paths = paths[select_evenly_spaced_indices(len(paths), _MAX_PLOTTED_LATENTS)]
    latents, modes = steerable.encoder(paths), _assign_modes(steerable, paths)
    with open_chart(output_path, "latent 1", "latent 2") as axes:
        for mode, center in enumerate(steerable.mode_centers):
            axes.scatter(*latents[modes == mode, :2].T, s=10, label=f"mode {mode}")
            axes.plot(*center[:2], "k+")
        for (name, latent), marker in zip(named_latents.items(), "*sD", strict=False):
            axes.plot(*latent[:2], marker, color="k", mfc="none", ms=10, label=name)
        axes.set_aspect("equal", "datalim")


def _plot_modes(steerable: Steerable, paths: Tensor, output_path: Path) -> None:
    modes = _assign_modes(steerable, paths)
    with open_chart(output_path, "first axis, from the start", "last axis, from the start") as axes:
        for mode in range(len(steerable.mode_centers)):
            axes.plot(*paths[modes == mode].mean(0)[:, [0, -1]].T, label=f"mode {mode}")


def build_distance_correlation_row(name: str, steerable: Steerable, paths: Tensor) -> ResultRow:
    """Return the Pearson correlation of latent and soft-DTW distances over disjoint path pairs."""
    order, pair_count = np.random.default_rng(0).permutation(len(paths)), len(paths) // 2
    first, second = paths[order[:pair_count]], paths[order[pair_count : 2 * pair_count]]
    latent_distances = (steerable.encoder(first) - steerable.encoder(second)).norm(dim=1)
    result = pearsonr(latent_distances, compute_path_distance(first.numpy(), second.numpy()))
    interval = ConfidenceInterval(*map(float, (result.statistic, *result.confidence_interval())))
    return ResultRow(name, pair_count, {"correlation": interval})


def train_and_save_steerable(
    policy_config: PolicyConfig,
    demos: Demos,
    config: SteeringConfig,
    output_directory: str | Path,
    seed: int = 0,
) -> Results:
    """Train a steerable policy, and write it to `output_directory/policy` beside its report."""
    check_output_path_is_empty(output_directory := Path(output_directory))
    with atomic_write(output_directory) as directory:
        metrics_path = directory / "metrics.jsonl"
        steerable = train_steerable(policy_config, demos, config, metrics_path, seed=seed)
        steerable.save(directory / "policy")
        _plot_modes(steerable, demos.paths, modes_path := directory / "modes.svg")
        plot_latents(steerable, demos.paths, latents_path := directory / "latents.svg", {})
        images = {
            "Each mode's mean path": modes_path,
            "The demonstrations' latents. Crosses are the modes' centres": latents_path,
        }
        note = "correlation: of latent and soft-DTW distances, over pairs of training paths."
        row = build_distance_correlation_row("latents", steerable, demos.paths)
        results = Results([row], [note], style=TABLE_STYLE)
        return write_experiment_report("A steerable policy", results, directory, images)
