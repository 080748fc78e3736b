import json

import numpy as np
import pytest
import torch
from tslearn.metrics import soft_dtw as tslearn_soft_dtw

from foresight_train.control.flow_policy import FlowPolicyConfig
from foresight_train.control.imitation import ChunkDataset
from foresight_train.control.pdp.demos import Demos
from foresight_train.control.pdp.report import build_distance_correlation_row
from foresight_train.control.pdp.soft_dtw import compute_path_distance, compute_soft_dtw
from foresight_train.control.pdp.steerable import Steerable, SteeringConfig, train_steerable
from foresight_train.control.policy import WaypointPolicy
from foresight_train.control.protocol import compute_policy_fingerprint, predict_chunks
from foresight_train.preferences.records import DRAWN_SOURCE, Candidate, Ranking
from foresight_train.preferences.store import RankingStore


@pytest.mark.parametrize("gamma", [1e-5, 0.1, 2.0])
def test_soft_dtw_matches_tslearn(gamma):
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(6, 9, 2)), rng.normal(size=(6, 14, 2))
    expected = [tslearn_soft_dtw(*pair, gamma=gamma) for pair in zip(first, second, strict=True)]
    assert compute_soft_dtw(first, second, gamma) == pytest.approx(expected, rel=1e-6)
    assert compute_soft_dtw(second, first, gamma) == pytest.approx(expected, rel=1e-6)
    assert compute_path_distance(first, first, gamma) == pytest.approx(0)


def make_arc_demos(amplitudes):
    times = np.linspace(0.1, 1, 10)
    paths = [np.column_stack([4 * times, a * np.sin(np.pi * times)]) for a in amplitudes]
    observations = {"observation": torch.zeros(len(paths), 1)}
    return Demos.from_chunks(ChunkDataset(observations, torch.tensor(np.array(paths)).float()))


def test_latent_distances_match_paths_and_adaptation_keeps_weights_frozen(tmp_path):
    rng, labels = np.random.default_rng(0), [0, 1, 2] * 12
    demos = make_arc_demos(np.array(labels) - 1 + rng.normal(0, 0.1, 36))
    policy_config = FlowPolicyConfig(
        observations={"observation": ("numbers", (1,))}, chunk=(10, 2), width=64
    )
    config = SteeringConfig(steps=800, encoder_steps=500)
    train_steerable(policy_config, demos, config, str(tmp_path / "log.jsonl"), labels).save(
        tmp_path / "policy"
    )
    steerable = Steerable.load(str(tmp_path / "policy"))

    def predict_amplitude(latent):
        observations, noise = make_arc_demos([0] * 32).examples.inputs, torch.randn(32, 10, 2)
        return (
            predict_chunks(steerable.policy, observations, noise, latent=latent)[:, 4, 1]
            .mean()
            .item()
        )

    held_out_paths = make_arc_demos(rng.uniform(-1, 1, 60)).paths
    assert (
        build_distance_correlation_row("", steerable, held_out_paths).metrics["correlation"].low
        > 0.85
    )
    assert list(map(predict_amplitude, steerable.mode_centers)) == pytest.approx(
        [-1, 0, 1], abs=0.15
    )
    assert predict_amplitude(steerable.between(0, 1, 0.5)) == pytest.approx(-0.5, abs=0.25)
    fingerprint = compute_policy_fingerprint(steerable.policy)
    assert predict_amplitude(steerable.adapt(make_arc_demos([0.55]))) == pytest.approx(
        0.55, abs=0.12
    )
    assert compute_policy_fingerprint(steerable.policy) == fingerprint
    assert all(parameter.grad is None for parameter in steerable.policy.parameters())


def test_a_path_drawn_in_the_annotator_steers_the_policy(
    run_cli, run_cli_expecting_error, world_dataset, tmp_path
):
    data = "--data", world_dataset.directory
    train = "policy", "steer", "steps=30", "encoder_steps=20", "modes=3"
    run_cli(*train, *data, "--out", tmp_path / "trained")
    steer = "policy", "steer", "adaptation.steps=5", "--policy", tmp_path / "trained" / "policy"
    store, scene = RankingStore(tmp_path / "rankings.db"), world_dataset.scenes[0]
    drawn_path_command = (
        *steer,
        *data,
        "--rankings",
        tmp_path / "rankings.db",
        "--out",
        tmp_path / "drawn",
    )
    assert "Nobody has drawn" in run_cli_expecting_error(*drawn_path_command)

    expert = Candidate(scene_id=scene.id, trajectory=scene.trajectory.tolist(), source="expert")
    drawn = Candidate(
        scene_id=scene.id, trajectory=[(0.5, 1), (0.1, 0.8), (0.5, 0.6)], source=DRAWN_SOURCE
    )
    store.add_rankings(
        [Ranking(candidates=(expert, drawn), places=(2, 1), ranker="test", author="script")]
    )
    run_cli(*drawn_path_command)
    run_cli(*steer, "--mode", 0, "--towards", 2, "--share", 0.25, "--out", tmp_path / "between")
    modes = np.array(json.loads((tmp_path / "drawn/foresight-steering.json").read_text())["modes"])
    first, second = (WaypointPolicy.load(tmp_path / name) for name in ("drawn", "between"))
    assert second.latent.tolist() == pytest.approx(0.75 * modes[0] + 0.25 * modes[2], abs=1e-5)
    inputs = [scene.history[-1].decode_pixels()], scene.trajectory[None]
    assert not np.allclose(first.waypoints(*inputs), second.waypoints(*inputs))
    assert "modes are 0 to 2" in run_cli_expecting_error(
        *steer, "--mode", 3, "--out", tmp_path / "none"
    )


def test_a_recorded_episode_steers_the_policy(run_cli, run_cli_expecting_error, tmp_path):
    collect = "policy", "dart", "demos=5", "held_out=1", "noisy_demos=5", "steps=5", "episodes=2"
    env_options = "--env", "other_worlds:Reach-v0", "--expert", "other_worlds:compute_reach_chunk"
    run_cli(*collect, "scale=0.01", *env_options, "--out", tmp_path / "dart")
    episodes, trained = tmp_path / "dart" / "episodes", tmp_path / "trained"
    steer = "policy", "steer", "steps=20", "encoder_steps=20", "adaptation.steps=5"
    run_cli(*steer, "--recordings", episodes, "--out", trained)
    steer += "--policy", trained / "policy", "--out", tmp_path / "steered", "--recordings"
    assert "one demonstration, and not 10" in run_cli_expecting_error(*steer, episodes)
    run_cli(*steer, episodes / "000003.episode")
    assert Steerable.load(tmp_path / "steered").policy.latent.any()
