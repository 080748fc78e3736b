"""Conversion of rankings to pairwise comparisons, grouped by scene."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from foresight_train.geometry.paths import Points, to_plan
from foresight_train.preferences.records import Ranking
from foresight_train.scenes.scene import Scene


@dataclass(frozen=True)
class SceneComparisons:
    """One scene's distinct plans. The last four fields have one entry per comparison."""

    scene: Scene
    plans: list[Points]
    chosen_indices: NDArray[np.int64]
    """The index in `plans` of the preferred plan, or of either plan of a tie."""
    rejected_indices: NDArray[np.int64]
    """The index in `plans` of the other plan."""
    tie_mask: NDArray[np.bool_]
    annotators: tuple[str, ...]

    @property
    def untied_pairs(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """`chosen_indices` and `rejected_indices` without the ties."""
        return self.chosen_indices[~self.tie_mask], self.rejected_indices[~self.tie_mask]


def build_comparisons(
    scenes: Sequence[Scene], rankings: Sequence[Ranking]
) -> list[SceneComparisons]:
    """Return the comparisons of each of `scenes` that has any, in the order of `scenes`."""
    rankings_by_scene = defaultdict(list)
    for ranking in rankings:
        rankings_by_scene[ranking.scene_id].append(ranking)
    comparisons = []
    for scene in scenes:
        scene_rankings = rankings_by_scene[scene.id]
        if rows := [(*pair, r.ranker) for r in scene_rankings for pair in r.iter_comparisons()]:
            chosen, rejected, ties, annotators = zip(*rows, strict=True)
            trajectories = {c.id: c.trajectory for c in chosen + rejected}
            index_by_id = {id: index for index, id in enumerate(sorted(trajectories))}
            plans = [to_plan(trajectories[id]) for id in index_by_id]
            indices = [np.array([index_by_id[c.id] for c in side]) for side in (chosen, rejected)]
            columns = indices[0], indices[1], np.array(ties), annotators
            comparisons.append(SceneComparisons(scene, plans, *columns))
    return comparisons
