"""The EXPO learner's configuration and its three named variants."""

from collections.abc import Sequence
from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from foresight_train.utils.config import Config, apply_overrides, validate_record

Variant = Literal["expo", "expo-ft", "real-time"]

VARIANTS: dict[Variant, dict[str, Any]] = {
    "expo": {"execute": 1, "imitate": "all", "augment": False, "edit_scale": 0.05},
    "expo-ft": {},
    "real-time": {"real_time": True, "delay": 4, "noises": 32, "candidates": 32, "edit_scale": 0.5},
}


class ExpoConfig(Config):
    """The hyperparameters of EXPO. The defaults are those of the `expo-ft` variant."""

    episodes: PositiveInt = 1024
    """The total number of online episodes."""
    execute: PositiveInt = 4
    """The number of actions executed from each chunk. The critic scores them together."""
    delay: NonNegativeInt = 0
    """The base policy's inference delay in environment steps. At most `execute`."""
    real_time: bool = False
    """Condition the base policy on the committed actions, and edit on the newest observation."""
    candidates: PositiveInt = 8
    """The number of chunks sampled from the base policy for each decision."""
    noises: NonNegativeInt = 0
    """The number of noises from which the noise critic selects one to denoise in the Bellman
    backup. 0 disables the noise critic, and the backup denoises every candidate."""
    edit_scale: float = Field(0.2, gt=0, le=1)
    """The largest edit, as a fraction of half of each action's range."""
    imitate: Literal["successes", "all"] = "successes"
    """The episodes that the base policy is trained to imitate."""
    augment: bool = True
    """Jitter the images that the critic is trained on."""
    critics: int = Field(4, ge=2)
    """The size of the critic ensemble. A target value is the minimum of two random members."""
    width: PositiveInt = 128
    """The hidden size of the critics and the edit policy."""
    discount: float = Field(0.99, gt=0, lt=1)
    """The discount factor per environment step."""
    polyak: float = Field(0.02, gt=0, le=1)
    """The soft update coefficient (tau) of the target critics."""
    batch_size: PositiveInt = 64
    """The number of replay buffer samples in each gradient step."""
    learning_rate: PositiveFloat = 1e-3
    """The learning rate of the critics and the edit policy."""
    base_learning_rate: PositiveFloat = 3e-4
    """The learning rate of the base policy."""
    critic_steps: PositiveInt = 2
    """The critic's gradient steps per update. The base and edit policies take one each."""
    steps_per_update: PositiveFloat = 10
    """The number of environment steps per update."""
    round: PositiveInt = 16
    """The number of episodes collected between two series of updates."""
    save_seconds: NonNegativeFloat = 20
    """The minimum interval between training checkpoints. Episodes are saved immediately."""

    @model_validator(mode="after")
    def _check_delay(self) -> Self:
        if self.delay > self.execute:
            raise ValueError(
                f"delay ({self.delay}) must be <= execute ({self.execute}), or the action queue "
                "empties before the next chunk arrives"
            )
        return self


def make_expo_config(variant: Variant, overrides: Sequence[str] = ()) -> ExpoConfig:
    """Return the config of `variant`, with `key=value` overrides applied."""
    return validate_record(ExpoConfig, apply_overrides(VARIANTS[variant], overrides), "Options")
