"""Factories for the tasks and rankings that tests use."""

from foresight_train.preferences.records import Candidate, Ranking, Task


def make_task(scene_id="a/0", plan_count=3):
    paths = [[(0.5, 1), (0.1 + index * 0.16, 0.5)] for index in range(plan_count)]
    candidates = [
        Candidate(scene_id=scene_id, trajectory=path, source=f"secret-{index}")
        for index, path in enumerate(paths)
    ]
    return Task(candidates=candidates)


def make_ranking(scene_id="a/0", places=(1, 2, 2), **fields):
    defaults = {"ranker": "'; drop --", "author": "person"}
    candidates = make_task(scene_id, len(places) or 3).candidates
    return Ranking(**{"candidates": candidates, "places": places} | defaults | fields)


def make_drawn_candidate(scene_id="a/0"):
    return Candidate(scene_id=scene_id, trajectory=[(0.5, 1), (1 / 3, 0.2)], source="drawn")
