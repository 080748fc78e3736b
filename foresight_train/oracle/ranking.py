"""Scripted rankings, which stand in until people have ranked."""

from collections.abc import Sequence

import numpy as np

from foresight_train.geometry.distances import compute_plan_error
from foresight_train.geometry.paths import to_plan
from foresight_train.preferences.records import Candidate, Ranking
from foresight_train.preferences.store import RankingStore
from foresight_train.scenes.dataset import SceneSet
from foresight_train.scenes.scene import Scene
from foresight_train.world.ranker import judge

_TIE_METERS = 0.15
_TIE_DISTANCE = 0.01


def generate_scripted_ranking(scene: Scene, candidates: Sequence[Candidate]) -> Ranking:
    """Rank by the built-in world's cost, or on real logs by the distance to the expert's plan."""
    plans = [to_plan(candidate.trajectory) for candidate in candidates]
    if scene.metadata.get("world"):
        annotator, tie, costs = "world-ranker", _TIE_METERS, [judge(scene, p).cost for p in plans]
    else:
        annotator, tie = "expert-distance", _TIE_DISTANCE
        costs = [compute_plan_error(plan, scene.trajectory) for plan in plans]
    ranks, rank, rank_cost = [0] * len(costs), 0, -np.inf
    for index in np.argsort(costs):
        if costs[index] > rank_cost + tie:
            rank, rank_cost = rank + 1, costs[index]
        ranks[index] = rank
    return Ranking(
        candidates=tuple(candidates), places=tuple(ranks), ranker=annotator, author="script"
    )


def add_scripted_rankings(store: RankingStore, dataset: SceneSet) -> int:
    """Rank the tasks that have no ranking yet, and return their number."""
    ranked = {ranking.task_id for ranking in store.rankings()}
    scenes = {scene.id: scene for scene in dataset.scenes}
    tasks = (t for t in store.tasks() if t.scene_id in scenes and t.task_id not in ranked)
    return store.add_rankings(
        generate_scripted_ranking(scenes[t.scene_id], t.candidates) for t in tasks
    )
