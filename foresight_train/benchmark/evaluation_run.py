"""Roll out one planner and one critic on the evaluation scenes."""

import math
from collections.abc import Sequence

import numpy as np

from foresight_train.benchmark.config import EvalConfig
from foresight_train.benchmark.scores import PerCaseMetrics, Predictions
from foresight_train.loop.episode import Episode
from foresight_train.models.backends.base import Completion, GenerationBackend
from foresight_train.models.rollout import RolloutState, run_rollouts
from foresight_train.scenes.scene import Scene
from foresight_train.utils.logging import track_progress


class EvaluationRun:
    """One complete episode for each scene. The constructor generates them as `rollout_states`."""

    def __init__(
        self,
        planner: GenerationBackend,
        critic: GenerationBackend,
        scenes: Sequence[Scene],
        config: EvalConfig,
        seed: int,
    ) -> None:
        self.planner, self.critic = planner, critic
        self.scenes, self.config, self.seed = scenes, config, seed
        self.rollout_states = self.generate_rollouts(critic)

    def generate_rollouts(
        self, critic: GenerationBackend, max_turns: float = math.inf, num_samples: int = 1
    ) -> list[RolloutState]:
        """Sample `num_samples` episodes of at most `max_turns` turns for each scene.

        The seeds are the same in every call, so rollouts with different critics are paired.
        """
        states, batch_size = [], self.config.batch_size
        for scene in self.scenes:
            episode = Episode.from_scene(scene, self.planner.format, self.config.refinements)
            state = RolloutState.from_episode(episode, scene.id, self.seed, num_samples, max_turns)
            states.append(state)
        for start in track_progress(range(0, len(states), batch_size), "Sampling"):
            run_rollouts(states[start : start + batch_size], self.planner, critic)
        return states


def compute_cost_metrics(completions: Sequence[Sequence[Completion]]) -> PerCaseMetrics:
    """Return the total `tokens` and `latency` (seconds) of each scene's `completions`."""
    tokens = np.array([sum(turn.token_count for turn in turns) for turns in completions], float)
    latency = np.array([sum(turn.seconds for turn in turns) for turns in completions])
    # A count of 0 means that the endpoint did not report its token usage.
    return {"tokens": np.where(tokens > 0, tokens, np.nan), "latency": latency}


def get_completions_through_round(
    states: Sequence[RolloutState], rounds: int
) -> list[Sequence[Completion]]:
    """Return each scene's completions up to its plan after `rounds` refinement rounds.

    The critique of that plan is excluded, because it cannot change the plan.
    """
    return [state.leaves[0].completions[: 2 * rounds + 1] for state in states]


def get_predictions_after_rounds(states: Sequence[RolloutState], rounds: int) -> Predictions:
    """Return each scene's plan after at most `rounds` refinement rounds, with its cost."""
    plans = [state.episode.get_plan_after_round(rounds) for state in states]
    return Predictions(plans, compute_cost_metrics(get_completions_through_round(states, rounds)))
