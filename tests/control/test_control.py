"""Back-projection, pure pursuit, the waypoint policy and closed-loop missions."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from foresight_train.benchmark.closed_loop.missions import DriveConfig, run_missions
from foresight_train.benchmark.closed_loop.planners import (
    PlannerOutput,
    plan_expert_routes,
    plan_straight_routes,
)
from foresight_train.control.chunks import back_project_plan, flat_ground, resample_to_chunk
from foresight_train.control.imitation import ChunkDataset, ImitationConfig, train_behavior_cloning
from foresight_train.control.pitched_views import render_pitched_view
from foresight_train.control.policy import WaypointPolicy, WaypointPolicyConfig, build_policy_inputs
from foresight_train.control.protocol import index_observations
from foresight_train.control.pursuit import Limits, PurePursuit
from foresight_train.geometry.distances import compute_hausdorff_distance
from foresight_train.geometry.paths import resample_polyline
from foresight_train.geometry.poses import append_zero_height, make_planar_pose, to_body_frame_2d
from foresight_train.scenes.importing import import_logs
from foresight_train.training.metrics import MetricsLogger
from foresight_train.utils.errors import InputError
from foresight_train.world.layout import CAMERA, WorldState
from foresight_train.world.render import render_view
from foresight_train.world.robot import integrate_pose
from foresight_train.world.scenery import build_scenery

STATIC_CONFIG = DriveConfig(missions=12, slip=0, walking_speed=0)


def read_rows(directory):
    rows = json.loads((directory / "results.json").read_text())["rows"]
    return {row["name"]: row for row in rows}


def test_back_projection_recovers_the_path_on_flat_ground(world_dataset):
    errors = [
        back_project_plan(scene.trajectory, scene.camera) - resample_to_chunk(scene.path)
        for scene in world_dataset.scenes
    ]
    assert np.median(np.linalg.norm(errors, axis=2).mean(1)) < 0.05


@pytest.mark.parametrize("heading", [0, 1, math.pi])
def test_pure_pursuit_tracks_an_arc_within_its_limits_and_stops(heading):
    angles = np.linspace(0, math.pi, 50)
    path = np.column_stack([np.sin(angles), 1 - np.cos(angles)])
    limits, poses = Limits(speed=0.8, turn_rate=0.5, lookahead=0.3), [np.array([0, 0, heading])]
    tracker = PurePursuit(path, limits)
    while any(command := tracker.command(poses[-1])):
        assert 0 <= command[0] <= 0.8
        assert abs(command[1]) <= 0.5 + 1e-9
        assert len(poses) < 300
        poses.append(integrate_pose(poses[-1], command[0] / 10, command[1] / 10))
    assert compute_hausdorff_distance(np.array(poses)[:, :2], path) < 0.15


def test_pitched_view_matches_a_render_from_a_pitched_camera(world_dataset):
    scene = world_dataset.scenes[0]
    state = WorldState.model_validate_json(scene.metadata["world"])
    view, angle, pitch = render_pitched_view(scene, 5), math.radians(5), np.eye(4)
    pitch[:3:2, :3:2] = [[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]]
    pitch[:3, 3] = (0, 0, 1.2) - pitch[:3, :3] @ (0, 0, 1.2)
    expected = render_view(build_scenery(state.mission), make_planar_pose(*state.pose) @ pitch)

    def compute_pixel_error(frame):
        return np.abs(np.asarray(Image.fromarray(frame).resize((160, 96)), float) - expected).mean()

    def compute_chunk_error(camera):
        return np.abs(back_project_plan(view.plan, camera) - view.chunk).mean()

    unpitched_error = compute_pixel_error(render_pitched_view(scene).frame)
    assert compute_pixel_error(view.frame) < unpitched_error / 3
    assert compute_chunk_error(CAMERA.add_pitch_offset(5)) < 0.05
    assert compute_chunk_error(CAMERA) > 0.15


def test_flow_head_samples_both_modes_and_regression_head_ignores_noise(world_dataset, tmp_path):
    view = render_pitched_view(world_dataset.scenes[0])
    frames, plans = [view.frame] * 2, np.array([view.plan] * 2)
    chunks = torch.tensor(np.array([resample_to_chunk(np.array([[3.0, y]])) for y in (-1, 1)]))
    inputs, indices = build_policy_inputs(WaypointPolicyConfig(), frames, plans), [0, 1] * 4
    dataset = ChunkDataset(index_observations(inputs, indices), chunks.float()[indices])
    noise, final_y = np.random.default_rng(0).normal(size=(40, 10, 2)), {}
    for head in "regression", "flow":
        log = MetricsLogger(tmp_path / "metrics.jsonl", head)
        config = WaypointPolicyConfig(head=head)
        train_behavior_cloning(config, dataset, ImitationConfig(steps=700), log).save(
            tmp_path / head
        )
        policy = WaypointPolicy.load(str(tmp_path / head))
        waypoints = policy.waypoints(frames * 20, plans.repeat(20, 0), noise)
        assert np.array_equal(waypoints, policy.waypoints(frames * 20, plans.repeat(20, 0), noise))
        final_y[head] = waypoints[:, -1, 1]
    assert np.ptp(final_y["regression"]) < 1e-4
    assert min(np.mean(final_y["flow"] > 0.6), np.mean(final_y["flow"] < -0.6)) > 0.25
    with pytest.raises(InputError, match=r"shape \[8, 2\]"):
        policy.waypoints(frames, plans, np.zeros((8, 2)))


def test_policy_train_output_is_usable_by_drive(
    world_dataset, tiny_model_directory, tmp_path, run_cli, run_cli_expecting_error
):
    policies, drive_output = tmp_path / "policy", tmp_path / "drive"
    run_cli("policy", "train", "steps=150", "--data", world_dataset.directory, "--out", policies)
    errors = {name: row["mean_metres"]["mean"] for name, row in read_rows(policies).items()}
    assert errors["back-projection-pitched"] > 2 * errors["back-projection"]
    assert max(errors["flow"], errors["regression"]) < 0.5
    drive = "drive", "--missions", 2, "--model", f"m={tiny_model_directory}", "--out", drive_output
    assert "policy/flow" in run_cli_expecting_error(*drive, "--policy", policies)
    run_cli(*drive, "--policy", policies / "flow")
    assert list(read_rows(drive_output)) == ["expert", "straight", "m-k0", "m"]
    assert Image.open(drive_output / "missions" / "expert.gif").n_frames > 30


def test_policy_train_uses_the_pretrained_encoder_on_real_logs(
    real_logs_directory, tmp_path, run_cli
):
    import_logs([real_logs_directory / "recon"], tmp_path / "data")
    overrides = "steps=30", "pitched_copies=0", "heads=[regression]"
    run_cli("policy", "train", *overrides, "--data", tmp_path / "data", "--out", tmp_path / "out")
    policy = WaypointPolicy.load(tmp_path / "out/regression")
    assert policy.config.encoder == "facebook/dinov2-small"
    assert read_rows(tmp_path / "out")["regression"]["mean_metres"]["mean"] < 0.5


def test_expert_route_succeeds_directly_and_after_projection_through_the_image():
    def plan_through_image(robots):
        routes = [to_body_frame_2d(r.expert.compute_route(r.pose[:2]), r.pose) for _, r in robots]
        paths = [append_zero_height(resample_polyline(route, 25)) for route in routes]
        plans, project = map(CAMERA.project_path_to_plan, paths), flat_ground(CAMERA)
        return [PlannerOutput(None if plan is None else project([], [plan])[0]) for plan in plans]

    for planner, min_successes in (plan_expert_routes, 12), (plan_through_image, 11):
        successes = [run for run in run_missions(planner, STATIC_CONFIG) if run.is_success]
        assert len(successes) >= min_successes
        assert min(rollout.path_efficiency for rollout in successes) > 0.9


def plan_backward_chunk(robot):
    return resample_to_chunk(to_body_frame_2d(np.array([[-20.0, 0]]), robot.pose))


@pytest.mark.parametrize(
    ("plan_chunk", "cause"), [(lambda _: None, "stuck"), (plan_backward_chunk, "off the route")]
)
def test_operator_intervenes_with_the_matching_cause(plan_chunk, cause):
    def plan_routes(robots):
        return [PlannerOutput(plan_chunk(robot)) for _, robot in robots]

    for rollout in run_missions(plan_routes, STATIC_CONFIG):
        assert rollout.interventions[0] == cause
        assert not rollout.is_success


def test_operator_stops_the_straight_planner_before_a_collision():
    rollouts = list(run_missions(plan_straight_routes, STATIC_CONFIG))
    assert any("about to collide" in rollout.interventions for rollout in rollouts)
    assert not any(rollout.is_success for rollout in rollouts)


def test_latency_slip_and_walking_speed_change_a_rollout_and_batch_size_does_not():
    def run_mission_with_people(**overrides):
        rollouts = run_missions(plan_expert_routes, STATIC_CONFIG.model_copy(update=overrides))
        return next(rollout for rollout in rollouts if rollout.robot.mission.people)

    baseline = run_mission_with_people().robot
    assert np.array_equal(baseline.pose, run_mission_with_people(batch_size=1).robot.pose)
    assert baseline.pose == pytest.approx(baseline.odometry)
    delayed = run_mission_with_people(latency=0.9).robot
    assert delayed.elapsed_seconds >= baseline.elapsed_seconds + 0.7
    slipping = run_mission_with_people(slip=0.2).robot
    assert math.dist(slipping.pose[:2], slipping.odometry[:2]) > 0.2
    steps = run_mission_with_people(walking_speed=0.5).trajectory_steps
    assert np.ptp([step.mission.people[0][1] for step in steps]) == pytest.approx(0.8, abs=0.05)


def test_policy_saved_by_release_0_2_predicts_the_same_waypoints():
    policy = WaypointPolicy.load(Path(__file__).parents[1] / "released" / "policy-0.2.0")
    frame = np.arange(96 * 160 * 3).reshape(96, 160, 3).astype(np.uint8)
    plan, noise = np.linspace((0.5, 1), (0.3, 0.6), 10), np.linspace(-1, 1, 20).reshape(10, 2)
    expected = np.array([[0.506848, 0.619676], [0.751732, 0.479837], [1.035861, 0.759644]])
    assert policy.waypoints([frame], plan[None], noise)[0, -3:] == pytest.approx(expected, abs=1e-3)
