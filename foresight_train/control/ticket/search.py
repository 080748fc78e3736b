"""Random search and successive halving over tickets, and validation on held-out episodes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from pydantic import Field

from foresight_train.control.outcomes import get_success_flags
from foresight_train.control.protocol import ChunkPolicy
from foresight_train.control.rollouts import Arena, EpisodeOutcome, get_episode_seeds
from foresight_train.control.ticket.file import Ticket
from foresight_train.reporting.intervals import compute_t_interval
from foresight_train.reporting.results import ConfidenceInterval
from foresight_train.utils.config import Config
from foresight_train.utils.logging import track_progress

SearchMethod = Literal["halving", "random-search"]

_MIN_FIRST_ROUND_EPISODES = 4
_LOCAL_BUDGET_FRACTION = 0.4
_LOCAL_SEARCH_STD = 0.3


class TicketSettings(Config):
    """The search for a ticket, and its validation."""

    method: SearchMethod = "halving"
    """The search: successive `halving`, first global and then local, or `random-search`."""
    episodes: int = Field(1000, ge=32)
    """Total episode budget of the search."""
    episodes_each: int = Field(40, ge=2)
    """Number of episodes per candidate in random search."""
    confirm: int = Field(300, ge=10)
    """Number of validation episodes, for the best candidate and again for Gaussian noise."""


@dataclass(eq=False)
class TicketCandidate:
    """An initial noise and the episodes evaluated with it."""

    noise: np.ndarray
    outcomes: list[EpisodeOutcome] = field(default_factory=list)
    """The outcomes on a prefix of the search's seeds, which all candidates share."""

    @property
    def success_rate(self) -> float:
        """The fraction of successful episodes."""
        return float(np.mean(get_success_flags(self.outcomes)))

    @property
    def mean_steps_to_success(self) -> float:
        """The mean length of the successful episodes, or infinity if there is none."""
        step_counts = [outcome.step_count for outcome in self.outcomes if outcome.success]
        return float(np.mean(step_counts)) if step_counts else math.inf

    def get_sort_key(self) -> tuple[float, float, float]:
        """Return a key that orders by success rate, then return, then speed. Larger is better."""
        mean_return = float(np.mean([outcome.reward for outcome in self.outcomes]))
        return self.success_rate, mean_return, -self.mean_steps_to_success


class _TicketSearch:
    def __init__(self, policy: ChunkPolicy, arena: Arena, seed: int) -> None:
        self._policy, self._arena, self._seed = policy, arena, seed
        self._rng = np.random.default_rng(seed)

    def sample_candidates(
        self, count: int, mean: np.ndarray | float = 0, std: float = 1
    ) -> list[TicketCandidate]:
        samples = self._rng.standard_normal((count, *self._policy.noise_shape))
        return [TicketCandidate(mean + std * sample) for sample in samples]

    def rank_candidates(
        self, candidates: Sequence[TicketCandidate], episode_count: int
    ) -> list[TicketCandidate]:
        """Evaluate each candidate up to a total of `episode_count` episodes. Sort best first."""
        seeds = get_episode_seeds(self._seed, "search", episode_count)
        jobs = [(c, seed) for c in candidates for seed in seeds[len(c.outcomes) :]]
        actor = self._arena.make_actor(self._policy, lambda run: jobs[run.episode_index][0].noise)
        runs = self._arena.play(actor, (seed for _, seed in jobs))
        for run in track_progress(runs, "Searching", len(jobs)):
            jobs[run.episode_index][0].outcomes.append(run.get_outcome())
        # Outcomes beyond `episode_count` are ignored, so that all are compared on the same seeds.
        return sorted(
            candidates,
            key=lambda c: TicketCandidate(c.noise, c.outcomes[:episode_count]).get_sort_key(),
            reverse=True,
        )

    def run_successive_halving(
        self, candidates: list[TicketCandidate], budget: int
    ) -> list[TicketCandidate]:
        """Split `budget` evenly over rounds that keep the best half. Return all, best first."""
        round_count, episode_count = math.ceil(math.log2(len(candidates))), 0
        eliminated: list[TicketCandidate] = []
        for _ in range(round_count):
            episode_count += budget // round_count // len(candidates)
            ranked = self.rank_candidates(candidates, episode_count)
            cutoff = math.ceil(len(ranked) / 2)
            candidates, eliminated = ranked[:cutoff], ranked[cutoff:] + eliminated
        return candidates + eliminated


def _compute_candidate_count(budget: int) -> int:
    """Return the largest count (at least 2) that leaves each enough first-round episodes."""
    count = 2
    while (count + 1) * math.ceil(math.log2(count + 1)) * _MIN_FIRST_ROUND_EPISODES <= budget:
        count += 1
    return count


def search_tickets(
    policy: ChunkPolicy, arena: Arena, config: TicketSettings, seed: int = 0
) -> list[TicketCandidate]:
    """Return every evaluated candidate, the best first.

    Selection biases the best candidate's score upward. `validate_ticket` measures it afresh.
    """
    search = _TicketSearch(policy, arena, seed)
    if config.method == "random-search":
        episode_count = min(config.episodes_each, config.episodes)
        candidates = search.sample_candidates(config.episodes // episode_count)
        return search.rank_candidates(candidates, episode_count)
    local_budget = round(config.episodes * _LOCAL_BUDGET_FRACTION)
    global_budget = config.episodes - local_budget
    # Most unit-variance tickets are worse than resampled noise, so variances range from 0 to 1.
    stds = np.linspace(0, 1, _compute_candidate_count(global_budget)) ** 0.5
    candidates = [search.sample_candidates(1, 0, std)[0] for std in stds]
    ranked = search.run_successive_halving(candidates, global_budget)
    # The mean of the top quarter keeps their common component and averages out the rest.
    elite_mean = np.mean([c.noise for c in ranked[: math.ceil(len(ranked) / 4)]], axis=0)
    midpoint, count = (elite_mean + ranked[0].noise) / 2, _compute_candidate_count(local_budget)
    neighbors = search.sample_candidates(count - 2, midpoint, _LOCAL_SEARCH_STD)
    candidates = [ranked[0], TicketCandidate(elite_mean), *neighbors]
    return search.run_successive_halving(candidates, local_budget) + ranked[1:]


class TicketValidation(NamedTuple):
    """A paired comparison of the best candidate with Gaussian noise, and the resulting ticket."""

    ticket: Ticket
    gaussian_outcomes: list[EpisodeOutcome]
    winner_outcomes: list[EpisodeOutcome]
    gain: ConfidenceInterval
    """The gain in success rate, or in return if no episode reports a success."""


def validate_ticket(
    policy: ChunkPolicy, arena: Arena, noise: np.ndarray, episode_count: int, seed: int = 0
) -> TicketValidation:
    """Compare `noise` with Gaussian noise on `episode_count` episodes that the search did not use.

    The ticket contains `noise` only if the gain exceeds one standard error.
    """
    seeds = get_episode_seeds(seed, "confirm", episode_count)
    gaussian = arena.collect_outcomes(arena.make_actor(policy), seeds)
    winner = arena.collect_outcomes(arena.make_actor(policy, lambda _: noise), seeds)
    scores = np.array([[(bool(o.success), o.reward) for o in arm] for arm in (gaussian, winner)])
    before, after = scores[..., 0 if scores[..., 0].any() else 1]
    gain = compute_t_interval(after - before)
    is_better = gain.mean > np.std(after - before, ddof=1) / episode_count**0.5
    ticket = Ticket.from_noise(policy, noise if is_better else None)
    return TicketValidation(ticket, gaussian, winner, gain)
