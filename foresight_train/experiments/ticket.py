"""`foresight run ticket`: one policy for several tasks, and a ticket for each task."""

from functools import partial
from typing import NamedTuple, get_args

import numpy as np
from pydantic import Field, PositiveInt

from foresight_train.control.cloning import CloneConfig, train_policy_from_recordings
from foresight_train.control.demonstrations import collect_demonstrations
from foresight_train.control.metrics import TABLE_STYLE
from foresight_train.control.outcomes import (
    build_outcome_rows,
    compute_paired_gain,
    compute_success_rate,
    format_percentage_points,
    get_success_flags,
    merge_task_outcomes,
)
from foresight_train.control.protocol import ChunkPolicy
from foresight_train.control.rollouts import EpisodeOutcome, get_episode_seeds
from foresight_train.control.task_env import TaskEnv, TaskName, make_task_arena
from foresight_train.control.ticket import report
from foresight_train.control.ticket.file import Ticket
from foresight_train.control.ticket.search import (
    SearchMethod,
    TicketCandidate,
    TicketSettings,
    search_tickets,
    validate_ticket,
)
from foresight_train.experiments.policy_stages import ExperimentStages
from foresight_train.reporting.intervals import compute_t_interval
from foresight_train.reporting.report import write_experiment_report
from foresight_train.reporting.results import ResultRow, Results
from foresight_train.utils.config import Config

_METHODS: tuple[SearchMethod, ...] = get_args(SearchMethod)[::-1]


class TicketExperimentConfig(Config):
    """The Golden Ticket experiment."""

    tasks: tuple[TaskName, ...] = Field(min_length=1)
    """The built-in tasks to run."""
    base: CloneConfig = CloneConfig()
    """Training of the shared base policy. `demos` is the number of demonstrations per task."""
    search: TicketSettings = TicketSettings(episodes=3840)
    """The random search. Successive halving gets a quarter of its episodes."""
    episodes: PositiveInt = 500
    """Number of evaluation episodes per task and method."""
    transfer_episodes: PositiveInt = 150
    """Number of evaluation episodes per ticket and task in the transfer table."""


class _TaskResult(NamedTuple):
    """The searches on one task. Cached as a JSON array, so the field order is fixed."""

    outcomes_by_method: dict[str, list[EpisodeOutcome]]
    tickets: dict[str, Ticket]
    episode_counts: dict[str, int]
    objective_points: list[report.ParetoPoint]
    split_half_success_rates: list[tuple[float, float]]
    """Each random-search candidate's success rate on its even and on its odd episodes."""


def _evaluate_ticket(
    policy: ChunkPolicy, task: str, ticket: Ticket, episode_count: int, seed: int
) -> list[EpisodeOutcome]:
    arena = make_task_arena(task)
    actor = arena.make_actor(policy, lambda run: ticket.draw(run.rng))
    return arena.collect_outcomes(actor, get_episode_seeds(seed, "test", episode_count))


def _run_searches(
    policy: ChunkPolicy, task: str, config: TicketExperimentConfig, seed: int
) -> _TaskResult:
    arena, full_budget = make_task_arena(task), config.search.episodes
    tickets = {
        "gaussian": Ticket.from_noise(policy, None),
        "zero": Ticket.from_noise(policy, np.zeros(policy.noise_shape)),
    }
    candidates, episode_counts = {}, {}
    for method, budget in zip(_METHODS, (full_budget, full_budget // 4), strict=True):
        search = config.search.model_copy(update={"method": method, "episodes": budget})
        candidates[method] = ranked = search_tickets(policy, arena, search, seed)
        episode_counts[str(method)] = sum(len(candidate.outcomes) for candidate in ranked)
        validation = validate_ticket(policy, arena, ranked[0].noise, search.confirm, seed)
        tickets[method] = validation.ticket
    outcomes = {
        name: _evaluate_ticket(policy, task, ticket, config.episodes, seed)
        for name, ticket in tickets.items()
    }
    successes = [get_success_flags(candidate.outcomes) for candidate in candidates["random-search"]]
    rates = [(float(np.mean(flags[::2])), float(np.mean(flags[1::2]))) for flags in successes]
    points = report.get_pareto_points(candidates["random-search"])
    return _TaskResult(outcomes, tickets, episode_counts, points, rates)


def _evaluate_transfer(
    policy: ChunkPolicy, tickets: dict[str, Ticket], config: TicketExperimentConfig, seed: int
) -> list[ResultRow]:
    """Evaluate Gaussian noise and each of `tickets` on every task."""
    rows = []
    for name, ticket in ({"gaussian": Ticket.from_noise(policy, None)} | tickets).items():
        metrics = {}
        for task in config.tasks:
            outcomes = _evaluate_ticket(policy, task, ticket, config.transfer_episodes, seed)
            metrics[f"{task}_success"] = compute_success_rate(outcomes)
        rows.append(ResultRow(name, config.transfer_episodes, metrics))
    return rows


def _format_notes(
    tasks: dict[str, _TaskResult], pooled_outcomes: dict[str, list[EpisodeOutcome]]
) -> list[str]:
    notes = [
        "On episodes that neither search nor its confirmation met. A ticket that was not confirmed "
        "gives way to Gaussian noise. zero is the ticket of zeros, which needs no search."
    ]
    task_outcomes = [result.outcomes_by_method for result in tasks.values()]
    for method in _METHODS:
        gains = [compute_paired_gain(rows[method], rows["gaussian"]) for rows in task_outcomes]
        max_episodes = max(result.episode_counts[method] for result in tasks.values())
        notes.append(
            f"{method} spent up to {max_episodes} episodes a task, and beats gaussian on "
            f"{sum(gain.mean > 0 for gain in gains)} of {len(gains)} tasks, "
            f"{sum(gain.low > 0 for gain in gains)} of them beyond the 95% interval."
        )
    for baseline in "random-search", "zero":
        gain = compute_paired_gain(pooled_outcomes["halving"], pooled_outcomes[baseline])
        notes.append(f"halving against {baseline}: {format_percentage_points(gain)}.")
    return notes


def _build_split_half_row(task: str, result: _TaskResult) -> ResultRow:
    even, odd = np.array(result.split_half_success_rates).T
    r_squared = float(np.corrcoef(even, odd)[0, 1] ** 2) if even.std() and odd.std() else 0.0
    return ResultRow(task, len(even), {"r_squared": compute_t_interval([r_squared])})


def run_experiment(config: TicketExperimentConfig, stages: ExperimentStages) -> None:
    """Train the base policy, search on each task, and write the tickets and the report."""
    seed, output_directory = stages.seed, stages.output_directory
    # A generator, so that no demonstration is collected if the policy is cached.
    demos = (
        recording
        for index, task in enumerate(config.tasks)
        for recording in collect_demonstrations(
            make_task_arena(task), TaskEnv.compute_expert_chunk, config.base.demos, seed + index
        ).recordings
    )
    policy = stages.load_or_train_policy(
        "base", lambda log: train_policy_from_recordings(list(demos), config.base, log, seed)
    )
    tasks = {
        task: stages.load_or_compute_result(
            task, _TaskResult, partial(_run_searches, policy, task, config, seed)
        )
        for task in config.tasks
    }
    tickets = {task: result.tickets["halving"] for task, result in tasks.items()}
    for task, ticket in tickets.items():
        ticket.save(output_directory / "tickets" / f"{task}.json")
    tables = {
        "Transfer: what halving kept for each task, on every task": stages.load_or_compute_result(
            "transfer", list[ResultRow], partial(_evaluate_transfer, policy, tickets, config, seed)
        ),
        "Random tickets' success on half their episodes, against the other half": [
            _build_split_half_row(task, result) for task, result in tasks.items()
        ],
    }
    fronts = {}
    for task, result in tasks.items():
        gaussian = TicketCandidate(np.zeros(0), result.outcomes_by_method["gaussian"])
        fronts[task] = result.objective_points, report.get_pareto_points([gaussian])
    report.plot_pareto_fronts(fronts, chart_path := output_directory / "pareto.svg")
    outcomes = {task: result.outcomes_by_method for task, result in tasks.items()}
    pooled_outcomes = merge_task_outcomes(outcomes)
    rows, notes = build_outcome_rows(pooled_outcomes), _format_notes(tasks, pooled_outcomes)
    categories = {task: build_outcome_rows(outcomes[task]) for task in tasks}
    results = Results(rows, notes, categories, tables, style=TABLE_STYLE)
    images = {report.PARETO_CAPTION: chart_path}
    write_experiment_report("Golden tickets", results, output_directory, images)
