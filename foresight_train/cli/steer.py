"""`foresight policy steer`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from foresight_train.cli.parameters import Output, Recordings, Seed
from foresight_train.cli.shared import parse_config, print_report
from foresight_train.utils.errors import InputError


def run_steer_command(
    *overrides: Annotated[str, Parameter(help="Such as modes=4 or adaptation.steps=100.")],
    output_directory: Output,
    policy: Path | None = None,
    data: Path | None = None,
    recordings: Recordings = (),
    rankings: str | None = None,
    scene: str | None = None,
    mode: int | None = None,
    target_mode: Annotated[int | None, Parameter(name="--towards")] = None,
    interpolation_weight: Annotated[
        float, Parameter(name="--share", validator=validators.Number(gte=0, lte=1))
    ] = 0.5,
    seed: Seed = 0,
) -> None:
    """Train a latent-conditioned policy, or with --policy, set its latent.

    Parameters
    ----------
    output_directory
        A new directory.
    policy
        A steerable policy, to set to a mode or to adapt to one recording or drawn path.
    data
        The dataset to train on, or the one on which a path was drawn.
    rankings
        The rankings store that holds a path drawn in the annotator.
    scene
        The id of that path's scene, if paths were drawn on several.
    mode
        The index of a mode in the policy's report.
    target_mode
        A second mode, toward which --mode is interpolated.
    interpolation_weight
        The weight of --towards, from 0 to 1.
    """
    from foresight_train.control.pdp import commands
    from foresight_train.control.pdp.steerable import Steerable, SteeringConfig
    from foresight_train.utils.files import check_output_path_is_empty

    check_output_path_is_empty(output_directory)
    config = parse_config(SteeringConfig, overrides)
    if policy is None:
        if bool(data) == bool(recordings) or rankings or scene or {mode, target_mode} != {None}:
            raise InputError("To train, give either --data or --recordings. To steer, --policy.")
        results = commands.train_steerable_from_files(
            data, recordings, config, output_directory, seed
        )
        print_report(results, output_directory)
        return
    method_count = sum([mode is not None, bool(rankings and data), bool(recordings)])
    is_incomplete = bool(rankings) != bool(data) or (target_mode is not None and mode is None)
    if method_count != 1 or is_incomplete:
        raise InputError("Steer by one of --mode, --recordings, or --rankings with --data.")
    steerable = Steerable.load(policy)
    if mode is not None:
        target_mode = mode if target_mode is None else target_mode
        latent = steerable.between(mode, target_mode, interpolation_weight)
    else:
        demonstration = commands.load_demonstration(steerable, recordings, data, rankings, scene)
        latent = steerable.adapt(demonstration, config.adaptation, seed)
    steerable.steer(latent)
    steerable.save(output_directory)
    values = [round(value, 3) for value in latent.tolist()]
    print(f"Wrote the policy {output_directory}, with the latent {values}.")
