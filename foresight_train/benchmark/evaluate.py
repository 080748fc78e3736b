"""`foresight eval`: score models and predictions files, and write the tables and the report."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic_core import to_json

from foresight_train.benchmark import baselines, critic_metrics
from foresight_train.benchmark.cases import EvalCase, read_cases, read_predictions
from foresight_train.benchmark.config import EvalConfig
from foresight_train.benchmark.metrics import TABLE_STYLE
from foresight_train.benchmark.model_runs import (
    ModelSource,
    ModelSpec,
    add_reward_metrics,
    build_model_specs,
    check_model_specs,
    run_models,
)
from foresight_train.benchmark.report import write_report
from foresight_train.benchmark.scores import Plans, Predictions, Scorer, summarize_metrics
from foresight_train.geometry.paths import select_evenly_spaced_indices
from foresight_train.loop.episode import Episode
from foresight_train.loop.format import EpisodeFormat
from foresight_train.models.options import Precision
from foresight_train.reporting.exports import write_tables
from foresight_train.reporting.results import Results, check_row_names
from foresight_train.utils.errors import InputError
from foresight_train.utils.files import atomic_write

if TYPE_CHECKING:
    from foresight_train.scenes.dataset import SceneSet

COMPLETION_CACHE_FILENAME = "answers.db"


def _load_cases(data: str | Path | SceneSet) -> tuple[Path, list[EvalCase]]:
    if isinstance(data, str | Path):
        if (path := Path(data)).is_file():
            return path, read_cases(path)
        from foresight_train.scenes.dataset import SceneSet

        data = SceneSet(path)
    return data.directory, list(map(EvalCase.from_scene, data.scenes))


def _describe_cases(cases: Sequence[EvalCase], split: str, data_path: Path) -> list[str]:
    episode_count, name = len({case.episode for case in cases}), data_path.resolve().name
    notes = [
        f"{len(cases)} scenes from {episode_count} episodes of {name}, split: {split}.",
        "Distances are symmetric Hausdorff, in image coordinates scaled to [0, 1], with 95% "
        "intervals over episodes. A missing or unreadable plan scores √2 and counts as invalid.",
    ]
    return notes + ["With one episode, the intervals say nothing."] * (episode_count == 1)


def _build_baseline_and_file_rows(
    cases: Sequence[EvalCase], all_cases: Sequence[EvalCase], paths: list[Path], notes: list[str]
) -> dict[str, Predictions]:
    """Return the predictions by row name, and append to `notes` what they do not cover."""
    rows = {"straight": Predictions(list(map(baselines.make_straight_plan, cases)))}
    if train_cases := [case for case in all_cases if case.split == "train"]:
        rows["goal-mean"] = Predictions(baselines.compute_goal_mean_plans(cases, train_cases))
    else:
        notes.append("There is no goal-mean row, because the data has no train split.")
    for path in paths:
        plans = read_predictions(path, {case.id for case in all_cases})
        rows[path.stem] = Predictions([plans.get(case.id) for case in cases])
        match_count = sum(case.id in plans for case in cases)
        if match_count != len(cases) or match_count != len(plans):
            notes.append(
                f"{path.name} lacks {len(cases) - match_count} of these scenes, "
                f"and has {len(plans) - match_count} others, which are not scored."
            )
    return rows


def _iter_default_pairs(
    specs: Sequence[ModelSpec], names: Sequence[str], baseline: str, refinements: int
) -> Iterator[tuple[str, str]]:
    """Compare `names` with `baseline` and each other, and each spec with its k0 and ablations."""
    yield from ((name, baseline) for name in names)
    yield from ((later, earlier) for earlier, later in combinations(names, 2))
    for spec in specs:
        references = *spec.get_round_row_names(refinements)[:-1][:1], *spec.ablation_rows
        yield from ((spec.name, reference) for reference in references)


def _write_predictions(path: Path, cases: Sequence[EvalCase], plans: Plans) -> None:
    with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
        for case, plan in zip(cases, plans, strict=True):
            points = None if plan is None else plan.tolist()
            file.write(to_json({"id": case.id, "trajectory": points}) + b"\n")


def evaluate(
    data: str | Path | SceneSet,
    out: str | Path,
    models: Sequence[tuple[str, ModelSource] | ModelSpec] = (),
    predictions: Sequence[str | Path] = (),
    settings: EvalConfig | None = None,
    format: EpisodeFormat | None = None,
    precision: Precision = "auto",
    seed: int = 0,
    notes: Sequence[str] = (),
    *,
    critics: Sequence[tuple[str, ModelSource]] = (),
    reward: str | Path | None = None,
    cache: str | Path | None = None,
    pairs: Sequence[tuple[str, str]] | None = None,
) -> Results:
    """Score models and predictions files against the expert plans, beside image-free baselines.

    Args:
        data: A dataset, its directory, or a JSON Lines file of expert plans.
        out: The directory that receives results.*, report.html and predictions/.
        models: (row name, source) pairs or `ModelSpec`s. They require a dataset as `data`.
        predictions: JSON Lines files of plans. Each becomes a row that is named by its stem.
        settings: The split, sampling and ablations. Defaults to `EvalConfig()`.
        format: The episode format of models that have no manifest.
        precision: The precision of local models and of the reward model.
        seed: The sampling seed.
        notes: Additional notes to show under the table.
        critics: (name, source) pairs. Each (row name, source) model also runs with each critic.
        reward: The directory of a reward model, for the `reward` metric and for best-of-n.
        cache: The completion cache file. Defaults to answers.db in `out`.
        pairs: (row, reference row) names for the paired differences, in place of the defaults.

    Raises:
        InputError: If the arguments conflict, a file is malformed or the split is empty.
    """
    config, output_directory = settings or EvalConfig(), Path(out)
    rounds, paths = config.refinements, list(map(Path, predictions))
    specs = list(build_model_specs(models, critics, config.controls))
    file_names = [path.stem for path in paths]
    model_names = [
        name for spec in specs for name in (*spec.get_round_row_names(rounds), *spec.ablation_rows)
    ]
    check_row_names(["straight", "goal-mean", *model_names, *file_names])
    if (critics or config.controls) and not models:
        raise InputError("Critics and controls need a --model to plan.")
    data_path, all_cases = _load_cases(data)
    if data_path.is_file() and (models or reward):
        raise InputError(f"{data_path} has no images, so it cannot test a model. Pass a dataset.")
    split = config.split or ("all" if data_path.is_file() else "test")
    if not (cases := [case for case in all_cases if split in (case.split, "all")]):
        raise InputError(f"{data_path} has no {split} scenes. Choose another --split.")
    cases = [cases[index] for index in select_evenly_spaced_indices(len(cases), config.max_scenes)]
    scenes = [case.scene for case in cases if case.scene]
    notes = [*_describe_cases(cases, split, data_path), *notes]
    notes += check_model_specs(specs, reward, scenes, config)

    rows, score_plans = _build_baseline_and_file_rows(cases, all_cases, paths, notes), None
    if reward:
        from foresight_train.reward.model import RewardModel

        score_plans = RewardModel.load(Path(reward), precision).score_plans
    episodes: dict[str, list[Episode]] = {}
    if specs:
        cache_path = Path(cache or output_directory / COMPLETION_CACHE_FILENAME)
        model_rows, episodes = run_models(
            specs, scenes, config, score_plans, cache_path, format, precision, seed
        )
        rows |= model_rows
        notes.append(
            f"A model's row is its plan after up to {rounds} refinement(s), and -kN after up to "
            f"N. {config.sampling} A plan beyond {config.tolerance:g} has failed."
        )
    if score_plans:
        add_reward_metrics(list(rows.values()), scenes, score_plans)

    scorer = Scorer(cases)
    bootstrap, tolerance = scorer.bootstrap, config.tolerance
    metrics = {name: scorer.compute_metrics(row) for name, row in rows.items()}
    failures, critic_rows, failure_rows = {}, [], []
    for name in episodes:
        failures[name] = [
            critic_metrics.attribute_failure(episode, case.expert_plan, tolerance)
            for episode, case in zip(episodes[name], cases, strict=True)
        ]
        critic_rows.append(
            critic_metrics.build_critic_row(name, cases, episodes[name], tolerance, bootstrap)
        )
        failure_rows.append(critic_metrics.build_failure_row(name, failures[name], bootstrap))
    baseline = "goal-mean" if "goal-mean" in rows else "straight"
    pairs = pairs or list(_iter_default_pairs(specs, [*file_names, *episodes], baseline, rounds))
    tables = {
        "Paired differences": scorer.compute_paired_differences(metrics, pairs),
        "Verdicts and redraws": critic_rows,
        "Failures": failure_rows,
    }
    results = Results(
        [summarize_metrics(name, values, bootstrap) for name, values in metrics.items()],
        notes,
        scorer.summarize_by_category(metrics),
        {title: table for title, table in tables.items() if table},
        TABLE_STYLE,
    )
    for name, row in rows.items():
        _write_predictions(output_directory / "predictions" / f"{name}.jsonl", cases, row.plans)
    file_plans = {name: rows[name].plans for name in file_names}
    round_rows = {spec.name: spec.get_round_row_names(rounds) for spec in specs if rounds}
    write_report(
        output_directory, results, cases, metrics, episodes, failures, file_plans, round_rows
    )
    write_tables(results, output_directory)
    return results
