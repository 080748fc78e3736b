"""How a scene is presented to a model. A checkpoint stores the format it was trained with."""

from string import Template
from typing import Annotated

from pydantic import Field, ValidationInfo, field_validator

from foresight_train.geometry.overlay import OverlayStyle
from foresight_train.loop.parsing import MAX_REASON_LENGTH
from foresight_train.scenes.scene import NUM_HISTORY_FRAMES
from foresight_train.utils.config import Config

_PLACEHOLDERS = {
    "system": set(),
    "plan": {"goal"},
    "critique": {"goal", "plan"},
    "refine": {"goal"},
}
_PLAN_RULES = (
    'Answer {"trajectory":[[x,y],...]} with 10 points in the last camera frame, from 0 to 1 with '
    "the origin at the top left. Start at the bottom edge and stay on walkable ground."
)
_ImageSide = Annotated[int, Field(ge=16, le=4096)]


class Prompts(Config):
    """`$goal` stands for the goal and `$plan` for the plan's points; `$$` is a dollar sign."""

    system: str = "You plan paths for a ground robot from its front camera, and check your plans."
    """The system message. An empty one is left out."""
    plan: str = f"The frames run from oldest to newest. Goal: $goal\n{_PLAN_RULES}"
    """The request for the first plan."""
    critique: str = (
        "Your plan $plan is drawn on the frame. Does it lead to the goal, avoid collisions and "
        'keep to ground fit for walking? If so, answer {"verdict":1,"reason":"good"}. If not, '
        'answer {"verdict":0,"reason":"..."} with one or two <fix>..</fix> items, each naming a '
        "visible cue and a direction to move, and followed by the [x,y] it concerns."
    )
    """The request for a critique, which comes with the plan drawn on the frame."""
    refine: str = f"Redraw the path to meet your critique. Goal: $goal\n{_PLAN_RULES}"
    """The request for a refinement."""

    @field_validator("*")
    @classmethod
    def _check_placeholders(cls, text: str, info: ValidationInfo) -> str:
        template, allowed = Template(text), _PLACEHOLDERS[str(info.field_name)]
        used = set(template.get_identifiers())
        if not template.is_valid() or used - allowed:
            names = ", ".join(f"${name}" for name in sorted(allowed)) or "none"
            raise ValueError(f"unknown placeholder (it may use: {names}); write $$ for a dollar")
        if info.field_name == "plan" and "goal" not in used:
            raise ValueError("it must contain $goal")
        return text


class EpisodeFormat(Config):
    """The prompts, the images and the number format of an episode."""

    prompts: Prompts = Prompts()
    """The prompt templates."""
    frames: int = Field(NUM_HISTORY_FRAMES, ge=1, le=NUM_HISTORY_FRAMES)
    """The number of recent frames that the model sees."""
    image_size: tuple[_ImageSide, _ImageSide] = (384, 224)
    """The width and height in pixels to which frames are resized."""
    overlay: OverlayStyle = OverlayStyle()
    """How a plan is drawn on the frame for the critic."""
    decimals: int = Field(2, ge=1, le=4)
    """The number of decimals in each coordinate."""
    longest_reason: int = Field(240, ge=1, le=MAX_REASON_LENGTH)
    """The maximum number of characters in a critique's reason, under constrained decoding."""
