"""Demonstrations from recorded episodes, logged scenes or a path drawn in the annotator."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from foresight_train.control.chunks import back_project_plan
from foresight_train.control.flow_policy import get_observation_spec
from foresight_train.control.imitation import ChunkDataset
from foresight_train.control.network import PolicyConfig
from foresight_train.control.pdp.encoder import resample_paths
from foresight_train.control.policy import WaypointPolicyConfig, build_policy_inputs
from foresight_train.control.recordings import Recording
from foresight_train.control.task_env import TASK_OBSERVATION_SPEC
from foresight_train.control.velocity_commands import convert_commands_to_waypoints
from foresight_train.geometry.paths import Points, resample_polyline, to_plan
from foresight_train.geometry.poses import to_body_frame_2d
from foresight_train.preferences.records import DRAWN_SOURCE, Ranking
from foresight_train.scenes.scene import Scene
from foresight_train.utils.errors import InputError


def _normalize_path(path: Points) -> Points:
    """Rotate and scale a body-frame path so that it ends at (1, 0)."""
    points, (x, y) = resample_polyline(np.vstack([np.zeros(2), path]), 64), path[-1]
    return to_body_frame_2d(points, np.array([0, 0, np.arctan2(y, x)])) / max(np.hypot(x, y), 0.1)


class Demos(NamedTuple):
    """Behavior cloning examples, with the path of the demonstration that each belongs to."""

    examples: ChunkDataset
    paths: Tensor
    """[demos, NUM_PATH_POINTS, axes]."""
    demo_indices: Tensor
    """[examples]: each example's index in `paths`."""

    @classmethod
    def from_chunks(cls, examples: ChunkDataset) -> Demos:
        """Treat each chunk of body-frame waypoints as one complete demonstration."""
        paths = resample_paths([_normalize_path(chunk) for chunk in examples.chunks.numpy()])
        return cls(examples, paths, torch.arange(len(paths)))

    @classmethod
    def of_recordings(
        cls, recordings: Sequence[Recording], steps: int, paths: Sequence[Points] = ()
    ) -> Demos:
        """Treat each recording as one demonstration, with one example per environment step.

        Args:
            steps: The chunk length.
            paths: Each recording's positions, [points, axes]. By default, its actions are
                integrated as velocities.
        """
        if not paths:
            is_task_env = get_observation_spec(recordings[0].observations) == TASK_OBSERVATION_SPEC
            paths = [
                _normalize_path(convert_commands_to_waypoints(a)) if is_task_env else a.cumsum(0)
                for a in (recording.actions.numpy() for recording in recordings)
            ]
        indices = torch.repeat_interleave(torch.tensor(list(map(len, recordings))))
        return cls(ChunkDataset.from_recordings(recordings, steps), resample_paths(paths), indices)


def build_demo_from_drawn_path(
    policy_config: PolicyConfig,
    rankings: Iterable[Ranking],
    scenes: Iterable[Scene],
    scene_id: str | None,
) -> Demos:
    """Return the newest path drawn on `scene_id`, which may be None if only one scene has any."""
    if not (isinstance(policy_config, WaypointPolicyConfig) and policy_config.emits == "waypoints"):
        raise InputError("A drawn path can steer only a policy trained on scenes, with --data.")
    plans = {
        candidate.scene_id: to_plan(candidate.trajectory)
        for ranking in sorted(rankings, key=lambda ranking: ranking.created_at)
        for candidate in ranking.candidates
        if candidate.source == DRAWN_SOURCE
    }
    if not plans:
        raise InputError("Nobody has drawn a path in these rankings.")
    if (scene_id := scene_id or (min(plans) if len(plans) == 1 else None)) not in plans:
        raise InputError(
            f"Set --scene to one of the {len(plans)} scenes with a drawn path, such as "
            f"{', '.join(list(plans)[-5:])}."
        )
    scene = next((scene for scene in scenes if scene.id == scene_id), None)
    if scene is None or scene.camera is None:
        raise InputError(
            f"The dataset has no scene {scene_id} with a camera, which is needed to convert the "
            "path to meters."
        )
    plan = plans[scene.id]
    chunk = torch.tensor(back_project_plan(plan, scene.camera)[None], dtype=torch.float32)
    inputs = build_policy_inputs(policy_config, [scene.history[-1].decode_pixels()], plan[None])
    return Demos.from_chunks(ChunkDataset(inputs, chunk))
