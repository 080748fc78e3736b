"""The plan-critique-refine episode, as a state machine that any sampler can drive."""

from dataclasses import dataclass, replace
from string import Template
from typing import Literal, Self

from foresight_train.geometry.paths import Points
from foresight_train.loop import parsing
from foresight_train.loop.format import EpisodeFormat
from foresight_train.loop.messages import ImageRef, Message
from foresight_train.scenes.frame import Frame
from foresight_train.scenes.scene import Scene

Role = Literal["plan", "critique", "refine"]


@dataclass(frozen=True, eq=False)
class Turn:
    """One completion, with the [10, 2] plan or the critique that was parsed from it."""

    role: Role
    text: str
    plan: Points | None = None
    critique: parsing.Critique | None = None

    @property
    def is_valid(self) -> bool:
        """Whether the completion could be parsed."""
        return self.plan is not None or self.critique is not None

    @property
    def is_accept_verdict(self) -> bool:
        """Whether this is a critique that accepts. An invalid critique counts as a rejection."""
        return self.critique is not None and self.critique.accept


@dataclass(frozen=True, eq=False)
class Episode:
    """A scene's frames and goal, and the turns so far. `refinements` is the maximum number."""

    history: tuple[Frame, ...]
    goal: str
    format: EpisodeFormat
    refinements: int = 1
    turns: tuple[Turn, ...] = ()

    @classmethod
    def from_scene(cls, scene: Scene, format: EpisodeFormat, refinements: int = 1) -> Self:
        """Return an episode with no turns."""
        return cls(scene.history, scene.goal, format, refinements)

    @property
    def plans(self) -> list[Points | None]:
        """The first plan and each refinement: [10, 2] points from 0 to 1, or None if invalid."""
        return [turn.plan for turn in self.turns[::2]]

    def get_plan_after_round(self, rounds: int) -> Points | None:
        """Return the plan after at most `rounds` refinements."""
        return self.plans[: rounds + 1][-1]

    @property
    def can_refine(self) -> bool:
        """Whether the limit allows another refinement."""
        return len(self.plans) <= self.refinements

    @property
    def next_role(self) -> Role | None:
        """The next turn's role, or None after an accepted, invalid or last critiqued plan."""
        if not self.turns:
            return "plan"
        last = self.turns[-1]
        if last.role != "critique":
            return "critique" if last.is_valid else None
        return "refine" if self.can_refine and not last.is_accept_verdict else None

    def build_next_messages(self) -> tuple[Message, ...]:
        """Return the messages between the last completion and the next."""
        role, format = self._require_role(), self.format
        fields = {"goal": self.goal}
        images: tuple[ImageRef, ...] = ()
        if role == "plan":
            images = tuple(ImageRef(f, format.image_size) for f in self.history[-format.frames :])
        elif (plan := self.turns[-1].plan) is not None:
            fields["plan"] = parsing.format_points(plan, format.decimals)
            images = (
                ImageRef(self.history[-1], format.image_size).with_plan(plan, format.overlay),
            )
        message = Message(
            "user", Template(getattr(format.prompts, role)).substitute(fields), images
        )
        if role == "plan" and format.prompts.system:
            return Message("system", Template(format.prompts.system).substitute()), message
        return (message,)

    def build_chat_messages(self) -> list[Message]:
        """Return the whole chat, up to the next completion."""
        messages: list[Message] = []
        for index, turn in enumerate(self.turns):
            messages += replace(self, turns=self.turns[:index]).build_next_messages()
            messages.append(Message("assistant", turn.text))
        return [*messages, *self.build_next_messages()]

    def build_completion_regex(self) -> str:
        """Return a regular expression for a well-formed next completion."""
        if self._require_role() == "critique":
            return parsing.build_critique_regex(self.format.longest_reason)
        return parsing.build_plan_regex(self.format.decimals)

    def with_completion(self, text: str) -> Self:
        """Return a copy with `text` parsed as the next turn."""
        role = self._require_role()
        if role == "critique":
            turn = Turn(role, text, critique=parsing.parse_critique(text))
        else:
            turn = Turn(role, text, plan=parsing.parse_plan(text))
        return replace(self, turns=(*self.turns, turn))

    def _require_role(self) -> Role:
        if (role := self.next_role) is None:
            raise RuntimeError("The episode is over.")
        return role
