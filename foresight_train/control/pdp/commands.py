"""`foresight policy steer`: loading demonstrations from the command's input files."""

import logging
from collections.abc import Sequence
from pathlib import Path

from foresight_train.control.cloning import filter_recordings, infer_policy_config
from foresight_train.control.loaders import load_recordings
from foresight_train.control.pdp.demos import Demos, build_demo_from_drawn_path
from foresight_train.control.pdp.report import train_and_save_steerable
from foresight_train.control.pdp.steerable import Steerable, SteeringConfig
from foresight_train.control.policy import WaypointPolicyConfig
from foresight_train.control.policy_training import get_default_encoder, prepare_dataset
from foresight_train.preferences.store import RankingStore
from foresight_train.reporting.results import Results
from foresight_train.scenes.dataset import SceneSet
from foresight_train.utils.errors import InputError

logger = logging.getLogger(__name__)


def train_steerable_from_files(
    dataset_directory: str | Path | None,
    recording_paths: Sequence[str | Path],
    config: SteeringConfig,
    output_directory: str | Path,
    seed: int,
) -> Results:
    """Train and save a steerable policy on a dataset's train split, or else on recordings.

    On scenes, the policy's input is only the plan's endpoint; the latent determines the route.
    """
    if dataset_directory:
        scenes = SceneSet(Path(dataset_directory)).split("train")
        policy_config = WaypointPolicyConfig(encoder=get_default_encoder(scenes), reads="end")
        examples = prepare_dataset(policy_config, [(scene, 0) for scene in scenes]).examples
        demos = Demos.from_chunks(examples)
        logger.info(f"Learning from {len(demos.paths)} of {len(scenes)} scenes, which have a path.")
        return train_and_save_steerable(policy_config, demos, config, output_directory, seed)
    recordings = filter_recordings(load_recordings(recording_paths), config.successes_only)
    inferred_config, horizon = infer_policy_config(recordings[0])
    demos = Demos.of_recordings(recordings, horizon)
    return train_and_save_steerable(inferred_config, demos, config, output_directory, seed)


def load_demonstration(
    steerable: Steerable,
    recording_paths: Sequence[str | Path],
    dataset_directory: str | Path | None,
    store_location: str | None,
    scene_id: str | None,
) -> Demos:
    """Load the demonstration for `Steerable.adapt`.

    It is a path drawn in the annotator if `dataset_directory` and the ranking store's
    `store_location` are set, and otherwise the recording in `recording_paths`.
    """
    policy_config, horizon = steerable.policy.config, steerable.policy.noise_shape[0]
    if dataset_directory and store_location:
        rankings = RankingStore(store_location, create=False).rankings()
        scenes = SceneSet(Path(dataset_directory)).scenes
        return build_demo_from_drawn_path(policy_config, rankings, scenes, scene_id)
    if isinstance(policy_config, WaypointPolicyConfig) and policy_config.emits == "waypoints":
        raise InputError(
            "This policy was trained on scenes, so it adapts to a drawn path (--rankings with "
            "--data) and not to --recordings."
        )
    return Demos.of_recordings(load_recordings(recording_paths), horizon)
