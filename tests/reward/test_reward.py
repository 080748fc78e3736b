import numpy as np
import pytest
import torch
from sample_rankings import make_ranking

from foresight_train.benchmark.reward_report import write_reward_report
from foresight_train.geometry.distances import compute_plan_error
from foresight_train.models import checkpoint
from foresight_train.models.finetuning import FinetuningConfig
from foresight_train.oracle.candidates import (
    CandidateGenerationConfig,
    generate_candidate_tasks,
    select_scenes,
)
from foresight_train.oracle.ranking import add_scripted_rankings
from foresight_train.pipeline import stages
from foresight_train.pipeline.recipe import Recipe
from foresight_train.preferences.records import Candidate, Task
from foresight_train.preferences.store import RankingStore
from foresight_train.reward.active_learning import sort_by_uncertainty
from foresight_train.reward.comparisons import build_comparisons
from foresight_train.reward.model import REWARD_HEAD_FILENAME, RewardModel
from foresight_train.reward.prediction import RewardPrediction
from foresight_train.reward.reliability import AnnotatorReliabilityModel
from foresight_train.reward.trainer import RewardTrainingConfig, train_reward_model
from foresight_train.training.metrics import MetricsLogger
from foresight_train.utils.errors import InputError

PREFERRED_RANKS = (3, 1, 2)


@pytest.fixture(scope="module")
def reward_model(tiny_model_directory, world_dataset, tmp_path_factory):
    """A reward model trained on two consistent annotators and one random annotator."""
    torch.manual_seed(0)
    rng, scenes = np.random.default_rng(0), world_dataset.split("train")
    rankings = [
        make_ranking(scene.id, PREFERRED_RANKS, ranker=name) for scene in scenes for name in "xy"
    ]
    rankings += [
        make_ranking(s.id, (rng.permutation(3) + 1).tolist(), ranker="<z>") for s in scenes
    ]
    finetuning_config = FinetuningConfig(lora_rank=0)
    model = RewardModel(
        checkpoint.load(tiny_model_directory, finetuning_config=finetuning_config, precision="fp32")
    )
    metrics_logger = MetricsLogger(tmp_path_factory.mktemp("reward") / "metrics.jsonl", "reward")
    config = RewardTrainingConfig(steps=80, batch_size=4, learning_rate=1e-3)
    train_reward_model(model, build_comparisons(scenes, rankings), config, metrics_logger)
    return model


def test_candidates_are_distinct_and_exclude_test_split(
    tiny_model_directory, world_dataset, tmp_path
):
    store = RankingStore(tmp_path / "rankings.db")
    recipe = Recipe(proposals=CandidateGenerationConfig(train_scenes=6, validation_scenes=2))
    stages.run_candidates_stage(recipe, world_dataset, tiny_model_directory, store)
    splits = {scene.id: scene.split for scene in world_dataset.scenes}
    order = [splits[task.scene_id] for task in store.tasks()]
    assert order == ["train", "validation", "train", "train"] * 2
    for task in store.tasks():
        plans = [np.array(candidate.trajectory) for candidate in task.candidates]
        assert sum(compute_plan_error(a, b) > 0.02 for a in plans for b in plans) == 4 * 3
    assert (
        add_scripted_rankings(store, world_dataset),
        add_scripted_rankings(store, world_dataset),
    ) == (8, 0)
    assert {stored.author for stored in store.rankings()} == {"script"}


def test_scenes_without_tasks_are_selected_first(world_dataset, tiny_model):
    first = select_scenes(world_dataset.scenes, 5, {}, 0)
    queued = {
        task.scene_id: 1
        for task in generate_candidate_tasks(tiny_model.vlm, first, CandidateGenerationConfig())
    }
    assert not set(first) & set(
        select_scenes(world_dataset.scenes, len(world_dataset.scenes) - 5, queued, 0)
    )


def test_tie_decreases_and_preference_increases_score_difference(world_dataset):
    def compute_negative_gradient(ranks):
        (comparisons,) = build_comparisons(
            world_dataset.scenes, [make_ranking(world_dataset.scenes[0].id, ranks)]
        )
        scores = torch.zeros(2)
        scores[comparisons.chosen_indices] = 1
        AnnotatorReliabilityModel([comparisons]).compute_loss(
            scores.requires_grad_(), comparisons
        ).backward()
        return -scores.grad[comparisons.chosen_indices].item()

    assert compute_negative_gradient((1, 1)) < 0 < compute_negative_gradient((1, 2))


def test_scene_loss_is_independent_of_ranking_count(world_dataset):
    once, thrice = (
        build_comparisons(world_dataset.scenes, [make_ranking(world_dataset.scenes[0].id)] * n)
        for n in (1, 3)
    )
    losses = [
        AnnotatorReliabilityModel(dataset)
        .compute_loss(torch.tensor([0.0, 1, 3]), dataset[0])
        .item()
        for dataset in (once, thrice)
    ]
    assert losses[0] == pytest.approx(losses[1])


def test_fisher_information_equals_loss_hessian(world_dataset):
    (comparisons,) = build_comparisons(
        world_dataset.scenes, [make_ranking(world_dataset.scenes[0].id, (1, 2))]
    )
    annotator_model, scores = AnnotatorReliabilityModel([comparisons]), torch.tensor([0.3, -1.0])
    hessian = torch.autograd.functional.hessian(
        lambda values: annotator_model.compute_loss(values, comparisons), scores
    )
    assert annotator_model.compute_fisher_information(scores, comparisons).item() == pytest.approx(
        hessian[0, 0].item(), 1e-4
    )


def test_random_annotator_gets_low_reliability(reward_model):
    assert reward_model.annotator_reliability["<z>"] < 0.3 * min(
        reward_model.annotator_reliability[name] for name in "xy"
    )


def test_save_and_load_preserve_scores_and_uncertainties(reward_model, world_dataset, tmp_path):
    reward_model.save(tmp_path / "reward")
    loaded, scenes = RewardModel.load(str(tmp_path / "reward"), "fp32"), world_dataset.split("test")
    inputs = scenes[:2], [[], [scene.trajectory for scene in scenes]]
    assert loaded.score_plans(*inputs) == reward_model.score_plans(*inputs)
    original, reloaded = (list(model.assess(*inputs))[1] for model in (reward_model, loaded))
    assert (original.gap_deviation == reloaded.gap_deviation).all()
    assert loaded.annotator_reliability == reward_model.annotator_reliability
    (tmp_path / "reward" / REWARD_HEAD_FILENAME).unlink()
    with pytest.raises(InputError, match="not a reward model"):
        RewardModel.load(tmp_path / "reward")


def test_uncertainty_is_high_only_when_order_is_unknown():
    def compute_uncertainty(difference, std):
        return RewardPrediction(np.array([difference, 0.0]), std * (1 - np.eye(2))).uncertainty

    assert compute_uncertainty(0, 2) > 10 * max(
        compute_uncertainty(0, 0.1), compute_uncertainty(12, 2)
    )


def test_out_of_distribution_plans_sort_first(reward_model, world_dataset):
    scene = world_dataset.split("test")[0]
    known = Task(candidates=make_ranking(scene.id).candidates[:2])
    unusual_paths = [[(0, 0), (1, 0.1)], [(1, 0.9), (0, 0.8)]]
    unknown = Task(
        candidates=[Candidate(scene_id=scene.id, trajectory=p, source="x") for p in unusual_paths]
    )
    assert sort_by_uncertainty(reward_model, [known, unknown], {scene.id: scene}) == [
        unknown,
        known,
    ]


def test_report_includes_accuracy_and_annotator_agreement(reward_model, world_dataset, tmp_path):
    scenes = world_dataset.split("test")
    rankings = [make_ranking(scene.id, PREFERRED_RANKS, ranker="x") for scene in scenes]
    rankings += [make_ranking(scene.id, (2, 1, 3), ranker="<z>") for scene in scenes]
    rows = {
        r.name: r.metrics["accuracy"].mean
        for r in write_reward_report(reward_model, scenes, rankings, tmp_path).rows
    }
    assert rows["reward-model"] == pytest.approx(5 / 6)
    assert rows["between-rankers"] == pytest.approx(2 / 3)
    assert {"zero-length", "zigzag", "off-ground"} < rows.keys()
    page = (tmp_path / "report.html").read_text()
    assert "Calibration" in page
    assert "against &lt;z&gt;" in page
    assert "<z>" not in page


def test_report_notes_missing_held_out_rankings(reward_model, world_dataset, tmp_path):
    results = write_reward_report(reward_model, world_dataset.split("test"), [], tmp_path)
    assert "accuracy is unknown" in results.notes[0]
