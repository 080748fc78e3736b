"""Critiques that annotators wrote, as SFT examples."""

from collections.abc import Iterable, Iterator

from foresight_train.oracle.critique_examples import CritiqueExample
from foresight_train.preferences.records import DRAWN_SOURCE, Candidate, Ranking


def _find_better_candidate(ranking: Ranking, index: int) -> Candidate | None:
    """Return the annotator's first choice, if it is acceptable and beats candidate `index`."""
    if ranking.skipped:
        return None
    best = min(range(len(ranking.places)), key=ranking.places.__getitem__)
    acceptable = ranking.candidates[best].source == DRAWN_SOURCE or not ranking.none_acceptable
    is_better = ranking.places[best] < ranking.places[index]
    return ranking.candidates[best] if acceptable and is_better else None


def extract_annotator_critique_examples(rankings: Iterable[Ranking]) -> Iterator[CritiqueExample]:
    """Yield a rejection for each written critique, with the better-ranked plan as refinement."""
    for ranking in rankings:
        for index, reason in ranking.critiques.items():
            better = _find_better_candidate(ranking, index)
            yield CritiqueExample(
                id=ranking.scene_id,
                trajectory=ranking.candidates[index].trajectory,
                verdict=0,
                reason=reason,
                author=ranking.author,
                kind="written",
                refinement=better.trajectory if better else None,
            )
