"""`foresight eval`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from foresight_train.cli.parameters import MULTIPLE, Format, NamedModelSources, Output, Seed
from foresight_train.cli.shared import parse_named_source, print_report

_Ablation = Literal["resample", "best-of-n", "shuffled", "empty", "oracle"]


def _drop_none_values(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def run_eval_command(
    *,
    data: Path,
    output_directory: Output,
    model: NamedModelSources = (),
    predictions: Annotated[tuple[Path, ...], MULTIPLE] = (),
    critic: Annotated[tuple[str, ...], MULTIPLE] = (),
    reward: Path | None = None,
    suite: str | None = None,
    ablations: Annotated[tuple[_Ablation, ...], MULTIPLE, Parameter(name="--controls")] = (),
    split: Literal["train", "validation", "test", "all"] | None = None,
    max_scenes: int | None = None,
    refinements: int | None = None,
    temperature: float | None = None,
    unconstrained: bool = False,
    tolerance: float | None = None,
    batch_size: int | None = None,
    allow_trained: bool = False,
    format: Format = None,
    cache: Path | None = None,
    seed: Seed = 0,
) -> None:
    """Measure the Hausdorff distance to the expert's plan, with image-free baselines.

    Parameters
    ----------
    data
        A dataset directory, or a JSON Lines file with `id` and `trajectory`.
    output_directory
        A new directory for the tables, report.html and each row's plans, or that of an
        interrupted evaluation.
    predictions
        JSON Lines files with `id` and `trajectory`. A file's stem names its row.
    critic
        Each model is also evaluated with each of these as its critic. They take the forms of
        --model, python:MODULE:NAME included.
    reward
        A reward model, for the reward column and best-of-n.
    suite
        Defaults for the options below: quick, rounds, critique, or a YAML file.
    ablations
        Additional rows for each model, which measure the contribution of its critiques.
    split
        By default, a dataset's test split or every line of a file.
    max_scenes
        Evaluate at most this many scenes, evenly spaced.
    refinements
        Maximum refinement rounds for a rejected plan; by default 1.
    temperature
        Sampling temperature; by default 0, which is greedy decoding.
    unconstrained
        Disable constrained decoding.
    tolerance
        The Hausdorff distance above which a plan counts as failed; by default 0.08.
    batch_size
        Scenes per generation batch; by default 16.
    allow_trained
        Allow a model to be scored on episodes that it was trained on.
    cache
        A completion cache to read and extend; by default OUT/answers.db.
    """
    from foresight_train.benchmark import evaluate as benchmark
    from foresight_train.benchmark.config import EvalConfig, read_suite
    from foresight_train.models.backends.sources import read_episode_format
    from foresight_train.utils.config import merge_dicts, validate_record
    from foresight_train.utils.files import check_output_path_is_empty

    # An interrupted evaluation leaves only the files of its completion cache.
    prefix, paths = benchmark.COMPLETION_CACHE_FILENAME, output_directory.glob("*")
    if not (output_directory.is_dir() and all(path.name.startswith(prefix) for path in paths)):
        check_output_path_is_empty(output_directory)
    constrained = False if unconstrained else None
    options = _drop_none_values(
        controls=ablations or None,
        split=split,
        max_scenes=max_scenes,
        refinements=refinements,
        tolerance=tolerance,
        batch_size=batch_size,
        allow_trained=allow_trained or None,
        sampling=_drop_none_values(temperature=temperature, constrained=constrained),
    )
    defaults = merge_dicts({"sampling": {"temperature": 0}}, read_suite(suite) if suite else {})
    config_source = f"Suite {suite}" if suite else "Options"
    results = benchmark.evaluate(
        data,
        output_directory,
        list(map(parse_named_source, model)),
        predictions,
        validate_record(EvalConfig, merge_dicts(defaults, options), config_source),
        read_episode_format(format) if format else None,
        seed=seed,
        critics=list(map(parse_named_source, critic)),
        reward=reward,
        cache=cache,
    )
    print_report(results, output_directory)
