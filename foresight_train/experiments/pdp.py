"""`foresight run pdp`: training on six routes, then one-shot adaptation to a barrier."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from foresight_train.control.chunks import resample_to_chunk
from foresight_train.control.imitation import ChunkDataset, train_behavior_cloning
from foresight_train.control.metrics import TABLE_STYLE
from foresight_train.control.outcomes import (
    build_outcome_rows,
    compute_paired_gain,
    format_percentage_points,
    merge_task_outcomes,
)
from foresight_train.control.pdp.demos import Demos
from foresight_train.control.pdp.report import build_distance_correlation_row, plot_latents
from foresight_train.control.pdp.steerable import (
    Steerable,
    SteeringConfig,
    optimize_tensor,
    train_steerable,
)
from foresight_train.control.policy import CHUNK_SHAPE, WaypointPolicy, WaypointPolicyConfig
from foresight_train.control.protocol import predict_chunks
from foresight_train.control.rollouts import (
    EpisodeOutcome,
    Run,
    SeedStream,
    get_episode_seeds,
    stack_observations,
)
from foresight_train.control.task_env import (
    MAX_TASK_STEPS,
    PurePursuitWrapper,
    TaskEnv,
    make_task_arena,
)
from foresight_train.experiments.policy_stages import ExperimentStages
from foresight_train.geometry.poses import to_body_frame_2d
from foresight_train.reporting.charts import open_chart
from foresight_train.reporting.report import write_experiment_report
from foresight_train.reporting.results import Results
from foresight_train.world.tasks import (
    BARRIER_GAP_POSITIONS,
    ROUTE_LATERAL_OFFSETS,
    make_course_route,
)

_POLICY_CONFIG = WaypointPolicyConfig(reads="end")
_NUM_INITIAL_NOISES = 8
_ROUTE_STD_METERS = 0.1
"""The standard deviation of the offset and skew among demonstrations of one route."""


class PdpExperimentConfig(SteeringConfig):
    """The configuration of `foresight run pdp`."""

    demos: PositiveInt = 15
    """The number of demonstrations of each route."""
    episodes: PositiveInt = 200
    """The number of test episodes for each condition and method."""
    noise_rates: tuple[PositiveFloat, ...] = (3e-3, 3e-2, 3e-1)
    """The learning rates of the `noise-optimised` baseline. It runs each from 8 initial noises,
    and keeps the noise that best reconstructs the demonstration."""


def _generate_demos(task: str, shapes: np.ndarray, seed: int, stream: SeedStream) -> Demos:
    """Return a first observation and a full route for each (lateral offset, skew) in `shapes`."""
    env, observations, chunks = TaskEnv(task), [], []
    for env_seed, shape in zip(get_episode_seeds(seed, stream, len(shapes)), shapes, strict=True):
        observations.append(Run(env, env_seed).observations[0])
        route = make_course_route(env.robot.mission, *shape)
        chunks.append(resample_to_chunk(to_body_frame_2d(route, env.robot.pose)))
    targets = torch.tensor(np.array(chunks)).float()
    return Demos.from_chunks(ChunkDataset(stack_observations(observations), targets))


def _sample_route_demos(count_per_route: int, seed: int, stream: SeedStream) -> Demos:
    offsets = np.repeat(ROUTE_LATERAL_OFFSETS, count_per_route)
    rng = np.random.default_rng([seed, len(stream)])
    shapes = rng.normal(0, _ROUTE_STD_METERS, (len(offsets), 2))
    shapes[:, 0] += offsets
    return _generate_demos("course", shapes, seed, stream)


def _optimize_noise(
    policy: WaypointPolicy, demo: Demos, config: PdpExperimentConfig, seed: int
) -> np.ndarray:
    """Return the input noise from which `policy` best reconstructs `demo`."""

    def compute_errors(noise: Tensor) -> Tensor:
        chunks = policy(demo.examples.inputs, noise).cpu()
        return (chunks - demo.examples.chunks).square().mean((0, 2, 3))

    generator = torch.Generator().manual_seed(seed)
    initial_noise = torch.randn(1, _NUM_INITIAL_NOISES, *CHUNK_SHAPE, generator=generator)
    trials = (config.adaptation.model_copy(update={"learning_rate": r}) for r in config.noise_rates)
    optimize = partial(optimize_tensor, initial_noise, lambda noise: compute_errors(noise).sum())
    noises = torch.cat(list(map(optimize, trials)), 1)
    return noises[0, compute_errors(noises).argmin()].numpy()


def _evaluate_policy(
    policy: Any, task: str, episode_count: int, seed: int, noise: Any = None
) -> list[EpisodeOutcome]:
    """Track one chunk, predicted from the first observation, for the whole of each episode."""
    arena = make_task_arena(task, n_action_steps=MAX_TASK_STEPS)
    tracker = PurePursuitWrapper(policy, MAX_TASK_STEPS)
    actor = arena.make_actor(tracker, None if noise is None else lambda _: noise)
    return arena.collect_outcomes(actor, get_episode_seeds(seed, "test", episode_count))


def _evaluate_condition(
    baseline: WaypointPolicy,
    steerable: Steerable,
    config: PdpExperimentConfig,
    seed: int,
    condition: str,
    lateral_offset: float,
) -> tuple[dict[str, list[EpisodeOutcome]], list[float]]:
    """Adapt each method to one demonstration at `lateral_offset` meters, and evaluate it."""
    task = f"course-{condition}".removesuffix("-original")
    demo = _generate_demos(task, np.array([[lateral_offset, 0]]), seed, "fit")
    steerable.steer(latent := steerable.adapt(demo, config.adaptation, seed))
    evaluate = partial(_evaluate_policy, task=task, episode_count=config.episodes, seed=seed)
    outcomes = {
        "unadapted": evaluate(baseline),
        "noise-optimised": evaluate(baseline, noise=_optimize_noise(baseline, demo, config, seed)),
        "pdp": evaluate(steerable.policy),
    }
    return outcomes, latent.tolist()


def _plot_interpolation(steerable: Steerable, output_path: Path, seed: int) -> None:
    shapes = np.array([[offset, 0] for offset in ROUTE_LATERAL_OFFSETS])
    demos = _generate_demos("course", shapes, seed, "fit")
    observations = {key: values[:1] for key, values in demos.examples.inputs.items()}
    noise = torch.zeros(1, *CHUNK_SHAPE)
    with open_chart(output_path, "metres ahead", "metres to the left") as axes:
        for mode in range(len(ROUTE_LATERAL_OFFSETS) - 1):
            for weight in (0, 1 / 3, 2 / 3, 1)[bool(mode) :]:
                latent = steerable.between(mode, mode + 1, weight)
                chunk = predict_chunks(steerable.policy, observations, noise, latent=latent)[0]
                is_mode = weight in (0, 1)
                style = {"label": f"mode {mode + weight}"} if is_mode else {"color": "0.6", "lw": 1}
                axes.plot(*np.vstack([np.zeros(2), chunk]).T, **style)


def run_experiment(config: PdpExperimentConfig, stages: ExperimentStages) -> None:
    """Train both policies, evaluate every condition, and write the report."""
    seed, directory = stages.seed, stages.output_directory
    demos = _sample_route_demos(config.demos, seed, "demos")
    train_baseline = partial(train_behavior_cloning, _POLICY_CONFIG, demos.examples, config)
    baseline = stages.load_or_train_policy("plain", partial(train_baseline, seed=seed))
    labels = np.repeat(range(len(ROUTE_LATERAL_OFFSETS)), config.demos).tolist()
    metrics_path, path = directory / "metrics" / "pdp.jsonl", directory / "policies" / "steerable"
    train = partial(train_steerable, _POLICY_CONFIG, demos, config, metrics_path, labels, seed)
    stages.stage_cache.run_stage("train steerable", path, None, lambda: train().save(path))
    steerable = Steerable.load(path)
    evaluate = partial(_evaluate_condition, baseline, steerable, config, seed)
    outcomes, latents = {}, {}
    for name, offset in ({"original": ROUTE_LATERAL_OFFSETS[0]} | BARRIER_GAP_POSITIONS).items():
        outcomes[name], latents[name] = stages.load_or_compute_result(
            name,
            tuple[dict[str, list[EpisodeOutcome]], list[float]],
            partial(evaluate, name, offset),
        )
    images = {
        "Latents of the demonstrations, modes and adaptations": directory / "latents.svg",
        "Routes for each mode, and in grey for latents between": directory / "interpolation.svg",
    }
    adapted_latents = {name: torch.tensor(latents[name]) for name in BARRIER_GAP_POSITIONS}
    plot_latents(steerable, demos.paths, directory / "latents.svg", adapted_latents)
    _plot_interpolation(steerable, directory / "interpolation.svg", seed)
    pooled = merge_task_outcomes({name: outcomes[name] for name in BARRIER_GAP_POSITIONS})
    gain = compute_paired_gain(pooled["pdp"], pooled["noise-optimised"])
    notes = [
        "Over the three conditions with a barrier, from unseen starts. Each has one new "
        "demonstration. In all-blocked the only gap lies between two demonstrated routes.",
        f"pdp against noise-optimised: {format_percentage_points(gain)}.",
    ]
    categories = {name: build_outcome_rows(by_method) for name, by_method in outcomes.items()}
    held_out_paths = _sample_route_demos(config.demos, seed, "confirm").paths
    correlation_row = build_distance_correlation_row("held-out", steerable, held_out_paths)
    tables = {"Latent distance against soft-DTW": [correlation_row]}
    results = Results(build_outcome_rows(pooled), notes, categories, tables, TABLE_STYLE)
    write_experiment_report("Steering by a latent", results, directory, images)
