"""`foresight policy ticket`: search for a ticket, validate it, and write it with a report."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from foresight_train.control.metrics import TABLE_STYLE
from foresight_train.control.outcomes import build_outcome_rows
from foresight_train.control.protocol import ChunkPolicy
from foresight_train.control.rollouts import Arena
from foresight_train.control.ticket.search import (
    TicketCandidate,
    TicketSettings,
    search_tickets,
    validate_ticket,
)
from foresight_train.reporting.charts import open_chart
from foresight_train.reporting.report import write_experiment_report
from foresight_train.reporting.results import Results
from foresight_train.utils.files import atomic_write, check_output_path_is_empty

ParetoPoint = tuple[float, float]
"""Mean steps to success (lower is better), and success rate."""

PARETO_CAPTION = (
    "Pareto fronts of tickets, on the search's own episodes. Crosses are Gaussian noise, on others"
)


def get_pareto_points(candidates: Sequence[TicketCandidate]) -> list[ParetoPoint]:
    """Return the point of each candidate that succeeded at least once."""
    return [(c.mean_steps_to_success, c.success_rate) for c in candidates if c.success_rate]


def compute_pareto_front(points: Sequence[ParetoPoint]) -> list[ParetoPoint]:
    """Return the non-dominated `points`, in increasing order of steps."""
    front: list[ParetoPoint] = []
    for steps, success_rate in sorted(points, key=lambda point: (point[0], -point[1])):
        if not front or success_rate > front[-1][1]:
            front.append((steps, success_rate))
    return front


def plot_pareto_fronts(
    tasks: Mapping[str, tuple[Sequence[ParetoPoint], Sequence[ParetoPoint]]], path: Path
) -> None:
    """Plot each task's front. `tasks` maps a name to the points of (tickets, Gaussian noise)."""
    with open_chart(path, "mean steps of a success", "success") as axes:
        for name, (tickets, gaussian) in tasks.items():
            front = np.reshape(compute_pareto_front(tickets), (-1, 2)).T
            (line,) = axes.step(*front, "o-", where="post", ms=4, label=name)
            for points, style in (tickets, {"s": 7, "alpha": 0.3}), (gaussian, {"marker": "x"}):
                if points:
                    axes.scatter(*zip(*points, strict=True), color=line.get_color(), **style)


def find_ticket(
    policy: ChunkPolicy,
    arena: Arena,
    config: TicketSettings,
    output_directory: str | Path,
    seed: int = 0,
) -> Results:
    """Search for a ticket and validate it. Write `output_directory/ticket.json` and the report."""
    check_output_path_is_empty(output_directory := Path(output_directory))
    candidates = search_tickets(policy, arena, config, seed)
    noise = candidates[0].noise
    ticket, gaussian, winner, gain = validate_ticket(policy, arena, noise, config.confirm, seed)
    episode_count = sum(len(candidate.outcomes) for candidate in candidates)
    note = (
        f"{len(candidates)} tickets were tried, in {episode_count} episodes. "
        f"On fresh ones the winner gains {gain.mean:.3f} [{gain.low:.3f}, {gain.high:.3f}], "
        f"so ticket.json {'keeps Gaussian noise' if ticket.noise is None else 'holds it'}."
    )
    rows = build_outcome_rows({"gaussian": gaussian, config.method: winner})
    with atomic_write(output_directory) as temporary_directory:
        ticket.save(temporary_directory / "ticket.json")
        images = {}
        if points := get_pareto_points(candidates):
            gaussian_points = get_pareto_points([TicketCandidate(noise, gaussian)])
            images[PARETO_CAPTION] = temporary_directory / "pareto.svg"
            plot_pareto_fronts({"front": (points, gaussian_points)}, images[PARETO_CAPTION])
        results = Results(rows, [note], style=TABLE_STYLE)
        return write_experiment_report("A golden ticket", results, temporary_directory, images)
