"""Ablations that test whether a model's gain from refinement comes from its critiques."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean

import numpy as np

from foresight_train.benchmark.config import Ablation
from foresight_train.benchmark.evaluation_run import (
    EvaluationRun,
    compute_cost_metrics,
    get_completions_through_round,
    get_predictions_after_rounds,
)
from foresight_train.benchmark.scores import PlanScorer, Predictions
from foresight_train.geometry.distances import compute_hausdorff_distance
from foresight_train.geometry.paths import Points
from foresight_train.loop.parsing import Critique, format_critique, parse_critique
from foresight_train.models.backends.base import (
    Completion,
    GenerateFunction,
    GenerationBackend,
    GenerationRequest,
)
from foresight_train.oracle.scripted_critic import generate_scripted_critique

_CritiqueEditor = Callable[[GenerationRequest, Critique | None], Critique | None]
"""Maps a request and the critic's critique (None if unparsable) to a replacement, or to None."""

_EMPTY_REASON = " "


class _CritiqueEditingBackend(GenerationBackend):
    """Wraps a critic, and edits its critiques before the refiner reads them."""

    def __init__(self, critic: GenerationBackend, edit_critique: _CritiqueEditor) -> None:
        super().__init__(critic.sampling, critic.format)
        self._critic, self._edit_critique = critic, edit_critique

    @property
    def fingerprint(self) -> str:
        raise TypeError("Edited critiques have no fingerprint. Cache the wrapped critic instead.")

    def _apply_edit(self, request: GenerationRequest, completion: Completion) -> Completion:
        if not (critique := self._edit_critique(request, parse_critique(completion.text))):
            return completion
        # The sampled tokens encode the original text, so an edited completion has none.
        return completion._replace(text=format_critique(critique), tokens=None)

    def generate(self, requests: Sequence[GenerationRequest]) -> list[Completion]:
        with self.open_session() as generate:
            return generate(requests)

    @contextmanager
    def open_session(self) -> Iterator[GenerateFunction]:
        with self._critic.open_session() as generate:
            yield lambda batch: list(map(self._apply_edit, batch, generate(batch), strict=True))


def _run_with_edited_critiques(run: EvaluationRun, edit_critique: _CritiqueEditor) -> Predictions:
    critic, rounds = _CritiqueEditingBackend(run.critic, edit_critique), run.config.refinements
    return get_predictions_after_rounds(run.generate_rollouts(critic, 2 * rounds + 1), rounds)


def _run_with_replaced_reasons(
    run: EvaluationRun, get_reason: Callable[[GenerationRequest], str]
) -> Predictions:
    """Keep the critic's verdicts, and replace the reason of each rejection."""

    def replace_reason(request: GenerationRequest, critique: Critique | None) -> Critique:
        return critique if critique and critique.accept else Critique(False, get_reason(request))

    return _run_with_edited_critiques(run, replace_reason)


def _run_with_shuffled_reasons(run: EvaluationRun) -> Predictions:
    """Replace each reason with one that the critic wrote for a scene of another episode."""
    episode_ids = {scene.id: scene.episode for scene in run.scenes}
    reasons = [
        (scene.episode, turn.critique.reason)
        for scene, state in zip(run.scenes, run.rollout_states, strict=True)
        for turn in state.episode.turns
        if turn.critique and not turn.is_accept_verdict
    ]

    def sample_reason(request: GenerationRequest) -> str:
        start = np.random.default_rng(request.seed).integers(max(1, len(reasons)))
        rotated = (reasons[(start + offset) % len(reasons)] for offset in range(len(reasons)))
        candidates = (text for source_id, text in rotated if source_id != episode_ids[request.name])
        return next(candidates, _EMPTY_REASON)

    return _run_with_replaced_reasons(run, sample_reason)


def _run_with_oracle_critiques(run: EvaluationRun) -> Predictions:
    """Replace each critique with the scripted critic's. The row reports no cost."""
    scenes = {scene.id: scene for scene in run.scenes}

    def generate_critique(request: GenerationRequest, _: Critique | None) -> Critique | None:
        plan = request.episode.plans[-1] if request.episode else None
        assert plan is not None
        return generate_scripted_critique(scenes[request.name], plan, run.config.tolerance)

    return Predictions(_run_with_edited_critiques(run, generate_critique).plans)


def _count_equal_cost_samples(run: EvaluationRun) -> int:
    """Return how many first plans cost as many tokens as an episode, rounded up.

    Rounding up favors the baseline. Characters stand in for token counts that are not reported.
    """
    episodes = get_completions_through_round(run.rollout_states, run.config.refinements)
    lengths = [[turn.token_count or len(turn.text) for turn in turns] for turns in episodes]
    return math.ceil(fmean(map(sum, lengths)) / max(1, fmean(first for first, *_ in lengths)))


def _score_centrality(plans: Sequence[Points]) -> list[float]:
    """Score each plan by its negated total distance to the others, so that the medoid wins."""
    stack = np.array(plans)
    return (-compute_hausdorff_distance(stack[:, None], stack).sum(1)).tolist() if plans else []


def _run_best_of_n(run: EvaluationRun, score_plans: PlanScorer) -> Predictions:
    """Spend an episode's tokens on independent first plans, and keep the best-scoring one."""
    states = run.generate_rollouts(run.critic, 1, _count_equal_cost_samples(run))
    candidates = [
        [plan for leaf in state.leaves if (plan := leaf.episode.plans[0]) is not None]
        for state in states
    ]
    best_plans = [
        plans[np.argmax(scores)] if plans else None
        for plans, scores in zip(candidates, score_plans(run.scenes, candidates), strict=True)
    ]
    completions = [[leaf.completions[0] for leaf in state.leaves] for state in states]
    return Predictions(best_plans, compute_cost_metrics(completions))


def run_ablation(
    run: EvaluationRun, ablation: Ablation, score_plans: PlanScorer | None
) -> Predictions:
    """Repeat `run` under `ablation`. `score_plans` is the reward model that best-of-n requires."""
    match ablation:
        case "resample":
            return _run_best_of_n(run, lambda _, groups: list(map(_score_centrality, groups)))
        case "best-of-n":
            assert score_plans is not None
            return _run_best_of_n(run, score_plans)
        case "empty":
            return _run_with_replaced_reasons(run, lambda _: _EMPTY_REASON)
        case "shuffled":
            return _run_with_shuffled_reasons(run)
        case "oracle":
            return _run_with_oracle_critiques(run)
