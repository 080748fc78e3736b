"""The planner that runs on a robot: images and a goal in, a plan out."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foresight_train.control.chunks import WaypointProjector
from foresight_train.geometry.overlay import OverlayStyle, Pixels, draw_plan
from foresight_train.geometry.paths import Points
from foresight_train.loop.episode import Episode
from foresight_train.loop.format import EpisodeFormat
from foresight_train.models.backends.sources import open_backend
from foresight_train.models.options import Precision, Sampling
from foresight_train.models.rollout import RolloutState, iter_turns, run_rollouts
from foresight_train.serving.images import ImageSource, load_frame_history
from foresight_train.utils.errors import InputError

MAX_GOAL_LENGTH = 1000
MAX_REFINEMENT_ROUNDS = 8


@dataclass(frozen=True, eq=False)
class PlanResult:
    """The planner's response for one scene."""

    episode: Episode
    """Every turn that was generated."""
    trajectory: Points | None
    """[10, 2] points (x, y) in the last image, from 0 to 1. None if no plan could be parsed."""
    waypoints: Points | None
    """[10, 2] points in meters, x ahead and y left. None if the planner has no `grounding`."""
    accepted: bool | None
    """The critic's verdict on `trajectory`, or None if it gave none."""
    timed_out: bool
    """Whether the deadline ended the episode."""

    def to_json_dict(self) -> dict[str, Any]:
        """Return the fields that `foresight plan` prints and the server sends."""
        return {
            "trajectory": None if self.trajectory is None else self.trajectory.tolist(),
            "waypoints": None if self.waypoints is None else self.waypoints.tolist(),
            "accepted": self.accepted,
            "timed_out": self.timed_out,
            "turns": [{"role": turn.role, "text": turn.text} for turn in self.episode.turns],
        }

    def overlay(self) -> Pixels:
        """Return the last image as [height, width, 3] RGB bytes, with the plan drawn on it."""
        frame = self.episode.history[-1].decode_pixels()
        scale = max(1, round(frame.shape[1] / 400))
        style = OverlayStyle(line_width=2 * scale, dot_radius=2 * scale)
        return frame if self.trajectory is None else draw_plan(frame, self.trajectory, style)


class Planner:
    """Keeps a model loaded, and caches the features of recent frames. It is not thread-safe.

    Args:
        model: A checkpoint, a hub name, `vllm:DIRECTORY`, `URL#MODEL` or `python:MODULE:NAME`.
        refinements: The maximum number of times that a rejected plan is refined.
        sampling: The default is greedy decoding.
        grounding: Turns plans into waypoints in meters, as `flat_ground(camera)` does.
        format: The prompts and image size for a model that has none of its own.
        precision: The compute precision of a local model.
        judge_last: Also critique the last plan. It is returned whatever the verdict is.
    """

    def __init__(
        self,
        model: str | Path,
        refinements: int = 1,
        sampling: Sampling | None = None,
        grounding: WaypointProjector | None = None,
        format: EpisodeFormat | None = None,
        precision: Precision = "auto",
        judge_last: bool = False,
    ) -> None:
        if not 0 <= refinements <= MAX_REFINEMENT_ROUNDS:
            raise InputError(f"refinements must be from 0 to {MAX_REFINEMENT_ROUNDS}.")
        self._refinements, self._projector = refinements, grounding
        self._max_turns = 2 * refinements + 1 + judge_last
        self._backend = open_backend(model, sampling or Sampling(temperature=0), format, precision)
        with self._backend.open_session():
            pass  # This loads the model now, instead of within the first request's deadline.

    def create_rollout_state(
        self,
        images: ImageSource | Sequence[ImageSource],
        goal: str,
        deadline: float | None = None,
        seed: int = 0,
    ) -> RolloutState:
        """Validate the arguments of `plan`, and start the request's clock."""
        end_time = time.monotonic() + (math.inf if deadline is None else deadline)
        if not (text := goal.strip()) or len(goal) > MAX_GOAL_LENGTH:
            raise InputError(f"A goal needs 1 to {MAX_GOAL_LENGTH} characters, not {len(text)}.")
        if deadline is not None and not deadline >= 0:
            raise InputError(f"A deadline is in seconds from now, and cannot be {deadline}.")
        episode = Episode(load_frame_history(images), text, self._backend.format, self._refinements)
        return RolloutState.from_episode(episode, "", seed, 1, self._max_turns, end_time)

    def get_latest_plan(self, state: RolloutState) -> PlanResult:
        """Return the newest valid plan of `state`, which may still be running."""
        episode, trajectory, accepted, waypoints = state.episode, None, None, None
        for turn in episode.turns:
            if turn.plan is not None:
                trajectory, accepted = turn.plan, None
            elif turn.role == "critique":
                accepted = turn.is_accept_verdict
        if self._projector and trajectory is not None:
            waypoints = self._projector([episode.history[-1].decode_pixels()], trajectory[None])[0]
        timed_out = episode.next_role is not None and len(episode.turns) < self._max_turns
        return PlanResult(episode, trajectory, waypoints, accepted, timed_out)

    def iter_turns(self, states: Sequence[RolloutState]) -> Iterator[Sequence[RolloutState]]:
        """Run `states` as one batch. After each turn, yield those that took part in it."""
        return iter_turns(states, self._backend)

    def plan_batch(self, states: Sequence[RolloutState]) -> list[PlanResult]:
        """Run `states` as one batch, and return their plans."""
        run_rollouts(states, self._backend)
        return list(map(self.get_latest_plan, states))

    def plan(
        self,
        images: ImageSource | Sequence[ImageSource],
        goal: str,
        deadline: float | None = None,
        seed: int = 0,
    ) -> PlanResult:
        """Run the plan-critique-refine loop for one scene.

        Args:
            images: 1 to 4 images, oldest first. Each is a JPEG or PNG file or its bytes, a
                [height, width, 3] RGB array of bytes, or a PIL image.
            goal: Where to go, in words.
            deadline: Seconds after which the latest plan is returned. The first plan is always
                finished, however long it takes.
            seed: Seeds sampling at a temperature above 0.
        """
        return self.plan_batch([self.create_rollout_state(images, goal, deadline, seed)])[0]
