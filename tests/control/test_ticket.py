"""Ticket search, validation, and the use of a ticket file."""

import json

import numpy as np
import pytest
import torch
from other_worlds import NoisyReachPolicy, ReachEnv

from foresight_train.control.policy import WaypointPolicy, WaypointPolicyConfig
from foresight_train.control.rollouts import Arena
from foresight_train.control.ticket.file import Ticket
from foresight_train.control.ticket.report import compute_pareto_front
from foresight_train.control.ticket.search import TicketSettings, search_tickets, validate_ticket
from foresight_train.control.waypoint_projectors import make_waypoint_projector
from foresight_train.utils.errors import InputError


class PlantedTicketPolicy(NoisyReachPolicy):
    """Equals the expert at `optimal_noise`. Its error grows with the distance from that noise."""

    noise_shape = (1, 2)
    optimal_noise = np.array([[0.6, -0.9]], np.float32)

    def __call__(self, observations, noise):
        offset = noise - torch.tensor(self.optimal_noise)
        return super().__call__(observations, offset.repeat(1, 4, 1))


@pytest.mark.parametrize(("method", "episodes"), [("random-search", 4000), ("halving", 1000)])
def test_search_finds_a_planted_ticket_within_its_budget(method, episodes):
    policy, arena = PlantedTicketPolicy(), Arena(ReachEnv, 2)
    candidates = search_tickets(policy, arena, TicketSettings(method=method, episodes=episodes))
    assert sum(len(candidate.outcomes) for candidate in candidates) <= episodes
    best_noise = candidates[0].noise
    assert np.linalg.norm(best_noise - policy.optimal_noise) < 0.35
    assert validate_ticket(policy, arena, best_noise, 100).ticket.noise == tuple(best_noise.flat)


def test_validation_falls_back_to_gaussian_noise_without_a_gain():
    arena = Arena(ReachEnv, 2)
    for policy in NoisyReachPolicy(), NoisyReachPolicy(np.zeros((8, 8))):
        ticket = validate_ticket(policy, arena, np.ones((4, 2)), 50).ticket
        assert ticket.noise is None
    rng = np.random.default_rng(0)
    assert not np.allclose(ticket.draw(rng), ticket.draw(rng))


def test_ticket_improves_the_return_of_a_custom_policy_in_a_gymnasium_env(run_cli, tmp_path):
    options = "--policy", "other_worlds:MountainCarPolicy", "--env", "MountainCarContinuous-v0"
    run_cli("policy", "ticket", "episodes=64", "confirm=12", *options, "--out", tmp_path)
    gaussian, winner = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert "success" not in winner
    assert winner["reward"]["low"] > gaussian["reward"]["high"]
    assert json.loads((tmp_path / "ticket.json").read_text())["noise"]


def test_pareto_front_drops_dominated_points():
    points = [(9, 0.5), (5, 0.4), (7, 0.3), (5, 0.2), (12, 0.9)]
    assert compute_pareto_front(points) == [(5, 0.4), (9, 0.5), (12, 0.9)]


def test_ticket_applies_to_its_policy_and_is_rejected_by_others(
    run_cli, run_cli_expecting_error, tiny_model_directory, tmp_path
):
    policy_path, ticket_path = tmp_path / "policy", tmp_path / "search" / "ticket.json"
    for path in policy_path, tmp_path / "other":
        WaypointPolicy(WaypointPolicyConfig()).save(path)
    search = "policy", "ticket", "episodes=32", "confirm=10", "--task", "gap"
    run_cli(*search, "--policy", policy_path, "--out", ticket_path.parent)
    policy, noise = WaypointPolicy.load(policy_path), np.linspace(-1, 1, 20).reshape(10, 2)
    Ticket.load(str(ticket_path), policy)

    Ticket.from_noise(policy, noise).save(ticket_path)
    inputs = [np.zeros((96, 160, 3), np.uint8)], np.linspace((0.5, 1), (0.4, 0.6), 10)[None]
    project_plans = make_waypoint_projector(policy_path, None, ticket_path)
    assert project_plans(*inputs) == pytest.approx(policy.waypoints(*inputs, noise))
    assert not np.allclose(policy.waypoints(*inputs), policy.waypoints(*inputs, noise))
    options = "--model", tiny_model_directory, "--ticket", ticket_path
    drive = "drive", *options, "--missions", 1, "--refinements", 0
    run_cli(*drive, "--policy", policy_path, "--out", tmp_path / "drive")

    drive += "--out", tmp_path / "rejected"
    assert "other weights" in run_cli_expecting_error(*drive, "--policy", tmp_path / "other")
    assert "--policy" in run_cli_expecting_error(*drive)
    Ticket.from_noise(NoisyReachPolicy(), np.zeros((4, 2))).save(ticket_path)
    serve = "serve", *options, "--port", 0, "--policy", policy_path
    assert "shape [4, 2], and this policy takes [10, 2]" in run_cli_expecting_error(*serve)
    ticket_path.write_text(ticket_path.read_text().replace("0.0,", "", 1))
    with pytest.raises(InputError, match="noise has 7 values"):
        Ticket.load(ticket_path, NoisyReachPolicy())
