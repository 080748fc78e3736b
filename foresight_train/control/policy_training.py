"""`foresight policy train`: train waypoint policies and compare them with back-projection."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from pydantic import Field, PositiveInt

from foresight_train.control.chunks import back_project_plan
from foresight_train.control.encoders import PRETRAINED_ENCODER, SMALL_ENCODER
from foresight_train.control.imitation import ChunkDataset, ImitationConfig, train_behavior_cloning
from foresight_train.control.metrics import TABLE_STYLE
from foresight_train.control.network import HeadType
from foresight_train.control.pitched_views import render_pitched_view
from foresight_train.control.policy import CHUNK_SHAPE, WaypointPolicyConfig, build_policy_inputs
from foresight_train.control.protocol import (
    ChunkPolicy,
    concatenate_observations,
    index_observations,
    predict_chunks,
)
from foresight_train.geometry.distances import FloatArray
from foresight_train.geometry.paths import Points
from foresight_train.reporting.intervals import ClusterBootstrap
from foresight_train.reporting.report import write_experiment_report
from foresight_train.reporting.results import ResultRow, Results
from foresight_train.scenes.dataset import SceneSet
from foresight_train.scenes.scene import Scene, Split
from foresight_train.training.metrics import MetricsLogger
from foresight_train.utils.errors import InputError
from foresight_train.utils.files import atomic_write, check_output_path_is_empty
from foresight_train.utils.logging import track_progress

logger = logging.getLogger(__name__)

_PITCH_ERROR_DEGREES = 3.0
_VIEW_BATCH_SIZE = 256


class PolicyTrainingConfig(ImitationConfig):
    """Training of waypoint policies on a scene dataset."""

    encoder: str | None = None
    """The image encoder. By default `small` for simulated scenes and DINOv2-small for real logs."""
    heads: tuple[HeadType, ...] = Field(("regression", "flow"), min_length=1)
    """The action heads. One policy is trained for each."""
    width: PositiveInt = 128
    """Hidden size of the policy network."""
    pitch_range: int = Field(5, ge=0, le=15)
    """Maximum camera pitch offset of the augmentation, in degrees."""
    pitched_copies: int = Field(3, ge=0, le=16)
    """Number of integer pitch offsets within `pitch_range` sampled for each training scene."""
    split: Split = "test"
    """The split to evaluate on."""


class PreparedDataset(NamedTuple):
    """Preprocessed examples, with the episode id and the back-projection baseline of each."""

    examples: ChunkDataset
    episode_ids: list[str]
    back_projected_chunks: Points


def get_default_encoder(scenes: Sequence[Scene]) -> str:
    """Return the small encoder if all `scenes` are simulated, and otherwise the pretrained one."""
    is_simulated = all(scene.metadata.get("world") for scene in scenes)
    return SMALL_ENCODER if is_simulated else PRETRAINED_ENCODER


def prepare_dataset(
    config: WaypointPolicyConfig, scene_pitches: Sequence[tuple[Scene, float]]
) -> PreparedDataset:
    """Render and preprocess each (scene, pitch offset in degrees), skipping those with no view."""
    inputs, chunks, episode_ids, back_projected = [], [], [], []
    for start in track_progress(range(0, len(scene_pitches), _VIEW_BATCH_SIZE), "Encoding"):
        views = []
        for scene, pitch in scene_pitches[start : start + _VIEW_BATCH_SIZE]:
            if view := render_pitched_view(scene, pitch):
                views.append(view)
                chunks.append(view.chunk)
                back_projected.append(back_project_plan(view.plan, view.camera))
                episode_ids.append(scene.episode)
        if views:
            plans = np.array([view.plan for view in views])
            inputs.append(build_policy_inputs(config, [view.frame for view in views], plans))
    if not inputs:
        raise InputError("No scene has a camera and a path in meters, which a policy needs.")
    targets = torch.tensor(np.array(chunks), dtype=torch.float32)
    examples = ChunkDataset(concatenate_observations(inputs), targets)
    return PreparedDataset(examples, episode_ids, np.array(back_projected))


def _iter_predictions(
    policies: Mapping[str, ChunkPolicy], dataset: PreparedDataset, seed: int
) -> Iterator[tuple[str, Points]]:
    """Yield each row's name and its predicted chunks."""
    yield "back-projection", dataset.back_projected_chunks
    inputs, example_count = dataset.examples.inputs, len(dataset.episode_ids)
    gaussian = torch.randn(example_count, *CHUNK_SHAPE, generator=torch.manual_seed(seed))
    for name, policy in policies.items():
        noises = {name: 0 * gaussian} | ({"flow-sampled": gaussian} if name == "flow" else {})
        for row_name, noise in noises.items():
            chunks = [
                predict_chunks(policy, index_observations(inputs, indices), noise[indices])
                for indices in torch.arange(example_count).split(_VIEW_BATCH_SIZE)
            ]
            yield row_name, torch.cat(chunks).numpy()


def _evaluate_policies(
    policies: Mapping[str, ChunkPolicy], dataset: PreparedDataset, seed: int, suffix: str = ""
) -> Iterator[ResultRow]:
    bootstrap = ClusterBootstrap(dataset.episode_ids)
    for name, chunks in _iter_predictions(policies, dataset, seed):
        errors: FloatArray = np.linalg.norm(chunks - dataset.examples.chunks.numpy(), axis=2)
        metrics = {
            "mean_metres": bootstrap.estimate_mean(errors.mean(1)),
            "median_metres": bootstrap.estimate_quantile(errors.mean(1), 0.5),
            "last_metres": bootstrap.estimate_mean(errors[:, -1]),
        }
        yield ResultRow(name + suffix, len(errors), metrics)


def train_policies(
    dataset: SceneSet, config: PolicyTrainingConfig, output_directory: str | Path, seed: int = 0
) -> Results:
    """Train and evaluate one policy per head. Write `output_directory/<head>/` and the report."""
    check_output_path_is_empty(output_directory := Path(output_directory))
    train_scenes, eval_scenes = dataset.split("train"), dataset.split(config.split)
    encoder = config.encoder or get_default_encoder(train_scenes)
    base_config = WaypointPolicyConfig(encoder=encoder, width=config.width)
    rng, max_pitch = np.random.default_rng(seed), config.pitch_range
    train_pitches = [
        (scene, float(pitch))
        for scene in train_scenes
        for pitch in {0, *rng.integers(-max_pitch, max_pitch + 1, config.pitched_copies).tolist()}
    ]
    examples = prepare_dataset(base_config, train_pitches).examples
    unpitched = prepare_dataset(base_config, [(scene, 0) for scene in eval_scenes])
    pitches = [(scene, sign * _PITCH_ERROR_DEGREES) for scene in eval_scenes for sign in (-1, 1)]
    with atomic_write(output_directory) as temporary_directory:
        policies: dict[str, ChunkPolicy] = {}
        for head in dict.fromkeys(config.heads):
            logger.info(f"Training the {head} head on {len(examples.chunks)} views")
            policy_config = base_config.model_copy(update={"head": head})
            metrics_log = MetricsLogger(temporary_directory / "metrics.jsonl", head)
            policy = train_behavior_cloning(policy_config, examples, config, metrics_log, seed)
            policy.save(temporary_directory / head)
            policies[head] = policy
        pitched = prepare_dataset(base_config, pitches)
        rows = list(_evaluate_policies(policies, unpitched, seed))
        rows += _evaluate_policies(policies, pitched, seed, "-pitched")
        notes = [
            f"Metres between 10 waypoints and the driven ones, given the expert's plan, on "
            f"{len(unpitched.episode_ids)} of {len(eval_scenes)} {config.split} scenes: those with "
            "a camera and a path. Intervals are 95%, over episodes.",
            f"-pitched: frames and plans are redrawn for a camera {_PITCH_ERROR_DEGREES:g}° above "
            "and below its calibration, where the path stays in view.",
            f"The encoder is {encoder}. flow starts from zero noise, flow-sampled from Gaussian.",
        ]
        results = Results(rows, notes, style=TABLE_STYLE)
        return write_experiment_report("From plans to metres", results, temporary_directory)
