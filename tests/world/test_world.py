from collections import defaultdict
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from foresight_train.geometry.distances import compute_plan_error
from foresight_train.geometry.poses import make_planar_pose
from foresight_train.world.env import PlazaEnv
from foresight_train.world.layout import CAMERA, CATEGORIES, Box, WorldState
from foresight_train.world.missions import SIGN_COLORS, sample_mission
from foresight_train.world.ranker import judge
from foresight_train.world.render import render_view
from foresight_train.world.scenery import build_scenery
from foresight_train.world.simulate import WorldConfig, iter_simulated_scenes


def run_episode(env, seed, policy):
    env.reset(seed=seed)
    while True:
        _, _, terminated, truncated, info = env.step(policy())
        if terminated or truncated:
            return info


def test_env_passes_gymnasium_checker():
    check_env(gymnasium.make("foresight/Plaza-v0").unwrapped)


@pytest.mark.parametrize("category", CATEGORIES)
def test_expert_succeeds_and_straight_policy_collides(category):
    env = PlazaEnv(category)
    assert all(run_episode(env, seed, env.expert_action)["success"] for seed in range(15))
    assert all(run_episode(env, seed, lambda: np.array([1, 0]))["collision"] for seed in range(3))


def test_goal_text_is_independent_of_route_side():
    rng, goes_left = np.random.default_rng(0), defaultdict(list)
    for _ in range(1200):
        mission, expert = sample_mission(rng)
        route = expert.compute_route(np.array(mission.start[:2]))
        goes_left[mission.goal].append(route[np.abs(route[:, 1]).argmax(), 1] > 0)
    for sides in goes_left.values():
        assert abs(np.mean(sides) - 0.5) < 3.5 * 0.5 / np.sqrt(len(sides))


def test_rendered_image_matches_camera_projection():
    mission, _ = sample_mission(np.random.default_rng(0), "signs")
    mission = mission.model_copy(update={"people": ()})
    image = render_view(build_scenery(mission), make_planar_pose(-5, 0, 0))
    for gate in mission.gates:
        (point,), _ = CAMERA.project_points(np.array([[5, gate.y, 1.85]]))
        x, y = np.rint(point * (159, 95)).astype(int)
        assert tuple(image[y, x]) == SIGN_COLORS[gate.sign]


def test_expert_plan_has_near_zero_cost(world_dataset):
    for scene in world_dataset.scenes:
        if scene.frame == 0:
            assert judge(scene, scene.trajectory).cost < 0.1


@pytest.mark.parametrize("violation", ["is_on_lawn", "violates_personal_space"])
def test_judge_distinguishes_plans_equidistant_from_expert(world_dataset, violation):
    scene = world_dataset.scenes[0]
    left, right = (
        CAMERA.project_path_to_plan(np.array([[0, y, 0], [4, y, 0]])) for y in (0.6, -0.6)
    )
    mission = WorldState.model_validate_json(scene.metadata["world"]).mission
    lawns = (Box(x=-2, y=0.6, half_depth=0.3, half_width=0.3),) if violation == "is_on_lawn" else ()
    changes = {"barriers": (), "lawns": lawns, "people": () if lawns else ((-2, 1.1),)}
    state = WorldState(mission=mission.model_copy(update=changes), pose=(-4.5, 0, 0))
    middle = CAMERA.project_path_to_plan(np.array([[0, 0, 0], [4, 0, 0.0]]))
    scene = replace(scene, metadata={"world": state.model_dump_json()}, trajectory=middle)
    assert compute_plan_error(left, middle) == pytest.approx(compute_plan_error(right, middle))
    assert getattr(judge(scene, left), violation)
    assert not getattr(judge(scene, right), violation)


def test_simulation_is_deterministic_and_live_frames_are_unique():
    config = WorldConfig(train=20, validation=5, test=10)
    first, repeated, other_seed = (list(iter_simulated_scenes(config, seed)) for seed in (0, 0, 1))
    assert [scene.history for scene in first] == [scene.history for scene in repeated]
    assert len({scene.history[-1] for scene in first + other_seed}) == 70
