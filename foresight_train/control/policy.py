"""The waypoint policy, which maps a camera frame and an image-space plan to metric waypoints."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from foresight_train.control.encoders import (
    SMALL_ENCODER,
    SmallEncoder,
    get_feature_dim,
    preprocess_frames,
    render_plan_masks,
)
from foresight_train.control.heads import build_mlp
from foresight_train.control.network import ChunkNetwork, PolicyConfig
from foresight_train.control.protocol import Observations, predict_chunks
from foresight_train.control.velocity_commands import convert_commands_to_waypoints
from foresight_train.geometry.overlay import Pixels
from foresight_train.geometry.paths import NUM_WAYPOINTS, Points
from foresight_train.utils.errors import InputError

CHUNK_SHAPE = NUM_WAYPOINTS, 2


class WaypointPolicyConfig(PolicyConfig):
    """The architecture of a `WaypointPolicy`."""

    encoder: str = SMALL_ENCODER
    """The image encoder: `small`, or the hub name or directory of a DINOv2 model."""
    reads: Literal["plan", "end"] = "plan"
    """The plan input: the whole `plan`, or only its `end`, so that the policy picks the route."""
    emits: Literal["waypoints", "commands"] = "waypoints"
    """The action type: metric `waypoints`, or normalized speed and turn rate `commands`."""


def build_policy_inputs(
    config: WaypointPolicyConfig, frames: Sequence[Pixels], plans: Points
) -> dict[str, Tensor]:
    """Compute the inputs of the trainable layers, so that training preprocesses each frame once."""
    inputs = {
        "image": preprocess_frames(config.encoder, frames),
        "plan": torch.tensor(np.asarray(plans), dtype=torch.float32),
    }
    return inputs | ({"mask": render_plan_masks(plans)} if config.reads == "plan" else {})


def check_observation_keys(observations: Observations) -> None:
    """Raise `InputError` unless `observations` has the keys that a waypoint policy reads."""
    if not {"image", "plan"} <= observations.keys():
        raise InputError(f"A waypoint policy reads 'image' and 'plan', got {list(observations)}.")


class WaypointPolicy(ChunkNetwork[WaypointPolicyConfig]):
    """A chunking policy whose context is the sum of image and plan embeddings."""

    manifest_filename = "foresight-policy.json"
    config_class = WaypointPolicyConfig

    def __init__(self, config: WaypointPolicyConfig) -> None:
        super().__init__(config)
        is_small, has_mask = config.encoder == SMALL_ENCODER, config.reads == "plan"
        width = config.width
        self._cnn_keys = ["image"] * is_small + ["mask"] * has_mask
        # The CNN, the projection of pretrained features and the plan's MLP. Names are saved keys.
        self.picture = SmallEncoder(3 * is_small + has_mask, width) if self._cnn_keys else None
        self.features = None if is_small else nn.Linear(get_feature_dim(config.encoder), width)
        self._plan_length = NUM_WAYPOINTS if has_mask else 1
        self.plan = build_mlp(2 * self._plan_length, width, width, num_hidden_layers=1)
        self._add_head(CHUNK_SHAPE)

    def encode_observations(self, observations: Observations) -> Tensor:
        check_observation_keys(observations)
        if "mask" in self._cnn_keys and "mask" not in observations:
            observations = {**observations, "mask": render_plan_masks(observations["plan"].numpy())}
        inputs = {key: batch.to(self.device) for key, batch in observations.items()}
        context = self.plan(4 * inputs["plan"][:, -self._plan_length :].flatten(1) - 2)
        if self.picture:
            context = context + self.picture(torch.cat([inputs[key] for key in self._cnn_keys], -1))
        if self.features:
            context = context + self.features(nn.functional.normalize(inputs["image"].float()))
        return context

    def waypoints(
        self, frames: Sequence[Pixels], plans: Points, noise: Points | None = None
    ) -> Points:
        """Predict waypoints [batch, 10, 2] in the robot frame (x forward, y left, meters).

        Args:
            frames: RGB uint8 images of any size.
            plans: [batch, 10, 2] in normalized image coordinates.
            noise: The flow's initial noise, [10, 2] or [batch, 10, 2]. By default, zeros.
        """
        initial = torch.tensor(np.zeros(CHUNK_SHAPE) if noise is None else noise).float()
        if initial.shape[-2:] != CHUNK_SHAPE:
            raise InputError(f"The noise has shape {list(initial.shape)}, not {list(CHUNK_SHAPE)}.")
        inputs = build_policy_inputs(self.config, frames, plans)
        chunks = predict_chunks(self, inputs, initial.expand(len(frames), -1, -1)).double().numpy()
        if self.config.emits == "commands":
            return np.array([convert_commands_to_waypoints(chunk) for chunk in chunks])
        return chunks
