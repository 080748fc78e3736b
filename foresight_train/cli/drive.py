"""`foresight drive`."""

from typing import Annotated

from cyclopts import Parameter, validators

from foresight_train.cli.parameters import Format, NamedModelSources, Output, Policy, Seed, Ticket
from foresight_train.cli.shared import parse_config, parse_named_source, print_report


def run_drive_command(
    *overrides: Annotated[str, Parameter(help="Such as slip=0.1 or limits.speed=0.5.")],
    output_directory: Output,
    model: NamedModelSources = (),
    missions: int = 300,
    refinements: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=8))] = 1,
    temperature: float = 0.0,
    policy: Policy = None,
    ticket: Ticket = None,
    format: Format = None,
    seed: Seed = 0,
) -> None:
    """Run closed-loop missions in the built-in world, with expert and straight-line baselines.

    Parameters
    ----------
    output_directory
        A new directory for the tables, report.html and a GIF of each row's first mission.
    refinements
        Maximum refinement rounds for a rejected plan. The row NAME-k0 uses none.
    temperature
        Sampling temperature; 0 is greedy decoding.
    """
    from foresight_train.benchmark.closed_loop.missions import DriveConfig
    from foresight_train.experiments.drive import evaluate_models_on_missions
    from foresight_train.models.backends.sources import read_episode_format
    from foresight_train.models.options import Sampling

    results = evaluate_models_on_missions(
        list(map(parse_named_source, model)),
        parse_config(DriveConfig, overrides, missions=missions),
        output_directory,
        parse_config(Sampling, temperature=temperature),
        refinements,
        policy,
        ticket,
        read_episode_format(format) if format else None,
        seed,
    )
    print_report(results, output_directory)
