"""GRPO's settings."""

import inspect
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from foresight_train.loop.episode import Episode
from foresight_train.models.options import Sampling
from foresight_train.training.config import TrainingConfig
from foresight_train.utils.config import Config
from foresight_train.utils.extensions import import_object
from foresight_train.utils.files import compute_content_digest


class RewardWeights(Config):
    """The weight of each reward. Several rewards are each divided by their standard deviation."""

    learned: NonNegativeFloat = 1.0
    """The weight of the reward model's score."""
    expert: NonNegativeFloat = 1.0
    """The weight of closeness to the expert's plan."""
    format_penalty: NonNegativeFloat = 0.5
    """The amount subtracted for each completion that cannot be parsed."""
    random: bool = False
    """An ablation that replaces the learned and expert rewards with noise."""
    # Omitted when empty, because stored runs are identified by a hash of these settings.
    custom: dict[str, float] = Field(default_factory=dict, exclude_if=lambda value: not value)
    """Your own reward functions, as `{MODULE:NAME: weight}`."""

    @model_validator(mode="after")
    def _check_custom_names(self) -> Self:
        names = ["expert", "learned", *(path.rpartition(":")[2] for path in self.custom)]
        if len(set(names)) < len(names):
            raise ValueError(f"each reward's name must be unique, and they are {', '.join(names)}")
        return self

    def hash_custom_sources(self) -> list[str]:
        """Return a digest of each custom reward's source file, so that an edit is noticed."""
        modules = (inspect.getmodule(import_object(path)) for path in self.custom)
        paths = (getattr(module, "__file__", None) for module in modules)
        return [compute_content_digest(Path(path)) for path in paths if path]


class GrpoConfig(TrainingConfig):
    """GRPO samples a tree for each scene: plans, critiques of each plan, and refinements."""

    learning_rate: float = Field(1e-5, gt=0)
    """The peak learning rate."""
    plans: PositiveInt = 4
    """The number of first plans for each scene (TRL's `num_generations`)."""
    critiques: NonNegativeInt = 2
    """The number of critiques of each plan. 0 trains the planner alone."""
    redraws: PositiveInt = 2
    """The number of refinements after each critique that rejects."""
    refinements: int = Field(1, ge=1, le=8)
    """The maximum number of rounds of critique and refinement."""
    credit: Literal["outcome", "roles"] = "roles"
    """The advantage estimator: one advantage for each episode, or one for each turn."""
    waypoint_credit: NonNegativeFloat = 1.5
    """The weight of per-coordinate advantages. It applies with `roles` and the expert reward."""
    round_cost: NonNegativeFloat = 0.02
    """With `roles`, the penalty on a critique that asks for another round."""
    sampling: Sampling = Sampling()
    """How rollouts are sampled."""
    reward: RewardWeights = RewardWeights()
    """The rewards and their weights."""
    kl: NonNegativeFloat = 0.01
    """The coefficient of the KL penalty against the starting model (TRL's `beta`)."""
    clip: float = Field(0.2, gt=0, lt=1)
    """The clipping range of the probability ratio (TRL's `epsilon`)."""
    validate_every: NonNegativeInt = 50
    """Steps between validations. The step nearest to the expert is kept; 0 keeps the last step."""
    validation_scenes: PositiveInt = 256
    """The maximum number of scenes in a validation."""

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        if self.plans < 2 and self.critiques * self.redraws < 2:
            raise ValueError("plans, critiques or redraws must be over 1, to make a group")
        if not self.sampling.temperature:
            raise ValueError("sampling.temperature must be over 0, or all completions are equal")
        return self

    @property
    def waypoint_advantage_weight(self) -> float:
        """`waypoint_credit` where it applies. It refines the expert reward, and so needs it."""
        applies = self.credit == "roles" and self.reward.expert and not self.reward.random
        return self.waypoint_credit if applies else 0.0

    def get_branching_factor(self, episode: Episode) -> int:
        """Return how many completions to sample for the next turn of `episode`."""
        if episode.next_role == "critique":
            # No reward could depend on a critique of the last plan.
            return self.critiques if episode.can_refine else 0
        return self.plans if episode.next_role == "plan" else self.redraws
