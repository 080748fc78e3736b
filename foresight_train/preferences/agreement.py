"""Inter-annotator agreement over pairwise comparisons of candidate plans."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

from sqlalchemy import Row

from foresight_train.preferences.records import Ranking, iter_pairwise_comparisons

CandidateIdPair = tuple[str, str]
PairwiseVotes = dict[CandidateIdPair, int]
"""Maps a sorted pair of candidate ids to 1 (first is better), -1 (second is better) or 0 (tie)."""


def compute_pairwise_votes(ranking: Ranking | Row[Any]) -> PairwiseVotes:
    """Convert a `Ranking`, or a row of the rankings table, to votes."""
    candidate_ids, votes = ranking.candidate_ids, {}
    for better, worse, tied in iter_pairwise_comparisons(ranking.places, ranking.none_acceptable):
        first, second = candidate_ids[better], candidate_ids[worse]
        votes[min(first, second), max(first, second)] = 0 if tied else 1 if first < second else -1
    return votes


def compute_krippendorff_alpha(units: Iterable[Sequence[Hashable]]) -> float | None:
    """Return Krippendorff's alpha for nominal data.

    Args:
        units: For each rated item, the values that the annotators assigned to it.

    Returns:
        None if alpha is undefined: no unit has two values, or all values are equal.
    """
    totals: Counter[Hashable] = Counter()
    observed = 0.0
    for values in units:
        if (count := len(values)) > 1:
            totals.update(values)
            observed += (count**2 - sum(n**2 for n in Counter(values).values())) / (count - 1)
    expected = totals.total() ** 2 - sum(n**2 for n in totals.values())
    return 1 - (totals.total() - 1) * observed / expected if expected else None


def iter_agreement_scores(votes: PairwiseVotes, reference: PairwiseVotes) -> Iterator[float]:
    """Score each common pair that `reference` does not tie: 1 same order, 0 opposite, 0.5 tie."""
    return ((1 + votes[p] * vote) / 2 for p, vote in reference.items() if vote and p in votes)


@dataclass(frozen=True)
class AnnotatorAgreement:
    """Agreement on the scenes that at least two annotators ranked."""

    alpha: float | None
    """Krippendorff's alpha, where a unit is a pair of candidates and its values are the votes."""
    by_scene: dict[str, float]
    """Pairwise accuracy of one annotator against another, comparable to a reward model's."""
    by_annotator: dict[str, float]
    """Each annotator's pairwise accuracy against the others, averaged over scenes."""

    @classmethod
    def from_rankings(cls, rankings: Iterable[Ranking | Row[Any]]) -> Self:
        """Compute agreement from `rankings` (records or table rows), ordered oldest first.

        If an annotator voted on a pair more than once, the latest vote is used.
        """
        scenes: dict[str, dict[str, PairwiseVotes]] = defaultdict(lambda: defaultdict(dict))
        for ranking in rankings:
            scenes[ranking.scene_id][ranking.ranker] |= compute_pairwise_votes(ranking)
        units: dict[CandidateIdPair, list[int]] = defaultdict(list)
        by_scene: dict[str, list[float]] = defaultdict(list)
        by_annotator = defaultdict(list)
        for scene_id, scene_votes in scenes.items():
            for annotator, votes in scene_votes.items() if len(scene_votes) > 1 else ():
                for pair, vote in votes.items():
                    units[pair].append(vote)
                others = (other for name, other in scene_votes.items() if name != annotator)
                if scores := [s for other in others for s in iter_agreement_scores(votes, other)]:
                    by_scene[scene_id] += scores
                    by_annotator[annotator].append(fmean(scores))
        return cls(
            compute_krippendorff_alpha(units.values()),
            {scene_id: fmean(scores) for scene_id, scores in by_scene.items()},
            {annotator: fmean(scores) for annotator, scores in by_annotator.items()},
        )
