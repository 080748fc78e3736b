"""Task assignment, agreement statistics and member keys."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import krippendorff
import numpy as np
import pytest
from sample_rankings import make_ranking, make_task

from foresight_train.preferences.agreement import compute_krippendorff_alpha
from foresight_train.preferences.member_store import Member, MemberStore
from foresight_train.preferences.queue import AnnotationQueue, QueueConfig, shuffle_candidates
from foresight_train.preferences.store import RankingStore
from foresight_train.preferences.summary import summarize_rankings
from foresight_train.utils.errors import InputError


def create_queue(store, task_count, **options):
    store.add_tasks(make_task(f"a/{index}") for index in range(task_count))
    return AnnotationQueue(store, QueueConfig(**options))


def rank_task(task, annotator, ranks=(1, 2, 3), **fields):
    return make_ranking(places=ranks, candidates=task.candidates, ranker=annotator, **fields)


def drain_queue(queue, annotator):
    assignment, scene_ids = queue.lease_next_task(annotator), []
    while assignment.task:
        scene_ids.append(assignment.task.scene_id)
        assignment = queue.submit_ranking(rank_task(assignment.task, annotator))
    return scene_ids


def test_new_tasks_are_assigned_first_and_scripted_rankings_do_not_finish_tasks(store):
    queue = create_queue(store, 2)
    assert store.add_tasks([make_task("b/0"), make_task("a/1"), make_task("b/1")]) == 2
    store.add_rankings([make_ranking("a/0", author="script")])
    assert drain_queue(queue, "one") == ["b/0", "b/1", "a/0", "a/1"]


def test_lease_reserves_task_until_expiry_and_late_ranking_is_stored(store, monkeypatch):
    queue = create_queue(store, 1)
    leased = queue.lease_next_task("one").task
    assert (queue.lease_next_task("one").task, queue.lease_next_task("two").task) == (leased, None)
    later = time.time() + 601
    monkeypatch.setattr(time, "time", lambda: later)
    assert queue.lease_next_task("two").task.task_id == leased.task_id
    queue.submit_ranking(rank_task(leased, "one"))
    assert len(store.rankings()) == 1


def test_concurrent_annotators_on_two_servers_reach_exact_overlap(store, store_location):
    queue = create_queue(store, 30, overlap=2)
    queues = queue, AnnotationQueue(RankingStore(store_location), QueueConfig(overlap=2))
    with ThreadPoolExecutor(4) as pool:
        histories = list(pool.map(drain_queue, queues * 2, "wxyz"))
    assert all(len(ids) == len(set(ids)) for ids in histories)
    assert Counter(id for ids in histories for id in ids) == {f"a/{n}": 2 for n in range(30)}


def test_fractional_overlap_assigns_that_fraction_of_tasks_twice(store):
    queue = create_queue(store, 100, overlap=1.2)
    first, second, third = (len(drain_queue(queue, name)) for name in "xyz")
    assert (first, third) == (100, 0)
    assert 10 <= second <= 30
    assert summarize_rankings(store, queue.config).finished_tasks == 100


def test_resubmission_is_idempotent_and_new_ranking_replaces_previous(store):
    queue = create_queue(store, 2)
    task = queue.lease_next_task("one").task
    first, second = rank_task(task, "one"), rank_task(task, "one", (3, 2, 1))
    assignments = [queue.submit_ranking(ranking) for ranking in (first, first, second, first)]
    assert {
        (assignment.task.scene_id, assignment.completed_count) for assignment in assignments
    } == {("a/1", 1)}
    assert (store.rankings(), len(list(store.iter_all_rankings()))) == ([second], 2)


def test_undo_reopens_task_only_for_the_submitting_annotator(store):
    queue = create_queue(store, 2)
    task = queue.lease_next_task("one").task
    queue.submit_ranking(ranking := rank_task(task, "one"))
    assert [queue.get_previous_ranking("one", offset) for offset in (0, 1)] == [ranking, None]
    assert queue.undo_ranking("two", ranking.id) is None
    assert queue.undo_ranking("one", ranking.id).task == task
    assert (store.rankings(), queue.lease_next_task("two").task.scene_id) == ([], "a/1")


def test_skipped_task_is_assigned_to_another_annotator(store):
    queue = create_queue(store, 1)
    skip = rank_task(queue.lease_next_task("one").task, "one", (), skipped="dark")
    assert queue.submit_ranking(skip).task is None
    assert drain_queue(queue, "two") == ["a/0"]


def test_gold_tasks_are_interleaved_and_scored(store):
    queue = create_queue(store, 6, gold_every=3)
    task = shuffle_candidates("one", make_task("a/5"))
    store.add_rankings([rank_task(task, "lead", (1, 3, 2), gold=True)])
    assert drain_queue(queue, "one") == ["a/0", "a/1", "a/5", "a/2", "a/3", "a/4"]
    accuracy = {r.name: r.gold_accuracy for r in summarize_rankings(store, queue.config).rankers}
    assert accuracy == {"lead": None, "one": pytest.approx(2 / 3)}


def test_candidate_shuffle_is_uniform():
    first_counts = Counter(
        shuffle_candidates("one", make_task(f"a/{n}")).candidates[0].source for n in range(900)
    )
    assert all(250 < count < 350 for count in first_counts.values())


def test_krippendorff_alpha_matches_reference_implementation():
    rng = np.random.default_rng(0)
    values = np.where(
        rng.random((4, 60)) < 0.6, rng.integers(3, size=60), rng.integers(3, size=(4, 60))
    )
    values = np.where(rng.random(values.shape) < 0.4, np.nan, values)
    alpha = compute_krippendorff_alpha(unit[~np.isnan(unit)].tolist() for unit in values.T)
    assert alpha == pytest.approx(krippendorff.alpha(values, level_of_measurement="nominal"))
    assert compute_krippendorff_alpha([[1], [0]]) is None


def test_summary_reports_disputes_and_position_bias(store, store_location, run_cli):
    queue = create_queue(store, 60, overlap=2)
    for index, task in enumerate(store.tasks()):
        for name in "x", "y":
            shuffled = shuffle_candidates(name, task)
            ranks = [int(candidate.source[-1]) + 1 for candidate in shuffled.candidates]
            ranks = [4 - rank for rank in ranks] if (name, index) == ("y", 7) else ranks
            store.add_rankings([rank_task(shuffled, name, ranks, seconds=index)])
    summary = summarize_rankings(store, queue.config)
    assert (summary.disputed, summary.median_seconds) == ({"a/7": 0}, 29.5)
    assert summary.agreement == pytest.approx(59 / 60)
    assert 0.95 < summary.alpha < 1
    store.add_rankings([rank_task(shuffle_candidates("z", t), "z") for t in store.tasks()])
    annotators = summarize_rankings(store, queue.config).rankers
    is_biased = {annotator.name: annotator.position_p_value < 0.01 for annotator in annotators}
    assert is_biased == {"x": False, "y": False, "z": True}
    assert "180 by people" in run_cli("prefs", "stats", "--rankings", store_location).out


def test_new_invitation_or_revocation_invalidates_keys(store):
    members, member = MemberStore(store), Member(name="one")
    link_key = members.invite_member(member)
    session_key = members.create_session_key(link_key)
    assert (members.authenticate_key(session_key), members.create_session_key("guess")) == (
        member,
        None,
    )
    members.invite_member(member, keep_sessions=True)
    assert (members.authenticate_key(link_key), members.authenticate_key(session_key)) == (
        None,
        member,
    )
    new_key = members.invite_member(member)
    assert members.authenticate_key(session_key) is None
    members.revoke_member("one")
    assert (members.authenticate_key(new_key), members.list_members()) == (None, [])
    with pytest.raises(InputError, match="No member"):
        members.revoke_member("one")
