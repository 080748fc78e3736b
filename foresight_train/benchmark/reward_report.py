"""A reward model's held-out report: accuracy, calibration, worst errors and probe plans."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from foresight_train.benchmark.metrics import TABLE_STYLE
from foresight_train.geometry.paths import select_evenly_spaced_indices
from foresight_train.preferences.agreement import AnnotatorAgreement
from foresight_train.preferences.records import Ranking
from foresight_train.reporting.intervals import ClusterBootstrap
from foresight_train.reporting.pages import embed_frame, render_page
from foresight_train.reporting.results import ResultRow, Results
from foresight_train.reporting.tables import format_primary_table
from foresight_train.reward.comparisons import SceneComparisons, build_comparisons
from foresight_train.reward.model import RewardModel
from foresight_train.reward.probes import build_probe_plans
from foresight_train.scenes.scene import Scene
from foresight_train.utils.config import describe_label_sources
from foresight_train.utils.files import write_text
from foresight_train.utils.logging import track_progress

_MODEL_ROW_NAME = "reward-model"
_MAX_PROBE_SCENES = 100
_MAX_ERROR_EXAMPLES = 12
_CONFIDENCE_BIN_EDGES = np.linspace(0.5, 1, 6)
_MIN_PROBE_ACCURACY = 0.9


@dataclass(frozen=True)
class _ScoredScene:
    comparisons: SceneComparisons
    probabilities: np.ndarray
    """For each untied pair, the model's probability of the annotator's preference."""

    @property
    def accuracy(self) -> float:
        """A probability of 0.5 counts as half correct."""
        return float(np.mean((np.sign(self.probabilities.round(9) - 0.5) + 1) / 2))


def _score_scenes(model: RewardModel, comparisons: list[SceneComparisons]) -> list[_ScoredScene]:
    untied = [item for item in comparisons if not item.tie_mask.all()]
    predictions = model.assess([item.scene for item in untied], [item.plans for item in untied])
    return [
        _ScoredScene(item, prediction.preference[item.untied_pairs])
        for item, prediction in zip(track_progress(untied, "Scoring"), predictions, strict=True)
    ]


def _build_row(name: str, scenes: Sequence[Scene], accuracies: Sequence[float]) -> ResultRow:
    accuracy = ClusterBootstrap([scene.episode for scene in scenes]).estimate_mean(accuracies)
    return ResultRow(name, len(scenes), {"accuracy": accuracy})


def _compute_calibration(scored: Sequence[_ScoredScene]) -> list[tuple[float, float, int]]:
    """Return (mean confidence, accuracy, pair count) for each non-empty confidence bin."""
    probabilities = np.concatenate([item.probabilities for item in scored])
    confidence = np.maximum(probabilities, 1 - probabilities)
    bins = np.digitize(confidence, _CONFIDENCE_BIN_EDGES[1:-1])
    return [
        (confidence[mask].mean(), (probabilities[mask] > 0.5).mean(), mask.sum())
        for mask in (bins == index for index in np.unique(bins))
    ]


def _build_example(scene: Scene, **values: Any) -> dict[str, Any]:
    return values | {"scene": scene, "image": embed_frame(scene.history[-1].decode_pixels())}


def _build_error_example(scored: _ScoredScene) -> dict[str, Any]:
    comparisons, worst = scored.comparisons, scored.probabilities.argmin()
    return _build_example(
        comparisons.scene,
        plans=[comparisons.plans[indices[worst]] for indices in comparisons.untied_pairs],
        annotator=comparisons.annotators[np.flatnonzero(~comparisons.tie_mask)[worst]],
        confidence=1 - scored.probabilities[worst],
    )


def _run_probes(
    model: RewardModel, scenes: Sequence[Scene]
) -> tuple[list[ResultRow], list[dict[str, Any]]]:
    """For each probe, return the expert plan's win rate and the scene with its lowest margin."""
    scenes = [scenes[i] for i in select_evenly_spaced_indices(len(scenes), _MAX_PROBE_SCENES)]
    probes = [build_probe_plans(scene.trajectory) for scene in scenes]
    plans = [[scene.trajectory, *probes[index].values()] for index, scene in enumerate(scenes)]
    scores = np.array(model.score_plans(scenes, plans))
    rows, examples = [], []
    for name, margins in zip(probes[0], (scores[:, :1] - scores[:, 1:]).T, strict=True):
        rows.append(_build_row(name, scenes, (margins > 0).tolist()))
        worst = margins.argmin()
        scene, plan = scenes[worst], probes[worst][name]
        examples.append(_build_example(scene, name=name, margin=margins[worst], plan=plan))
    return rows, examples


def write_reward_report(
    model: RewardModel,
    held_out: Sequence[Scene],
    rankings: Sequence[Ranking],
    output_directory: Path,
) -> Results:
    """Evaluate `model` on `held_out` scenes, and write results.json and report.html.

    `rankings` of other scenes are ignored.
    """
    scenes = {scene.id: scene for scene in held_out}
    rankings = [ranking for ranking in rankings if ranking.scene_id in scenes]
    rows, notes = [], []
    if scored := _score_scenes(model, build_comparisons(held_out, rankings)):
        ranked_scenes = [item.comparisons.scene for item in scored]
        label_sources = describe_label_sources(ranking.author for ranking in rankings)
        rows.append(_build_row(_MODEL_ROW_NAME, ranked_scenes, [item.accuracy for item in scored]))
        notes.append(
            f"{_MODEL_ROW_NAME}: the share of a held-out scene's untied pairs that it orders as "
            f"the annotator did. Those rankings are {label_sources}."
        )
    else:
        notes.append("No held-out scene is ranked, so the model's accuracy is unknown.")
    if agreement := AnnotatorAgreement.from_rankings(rankings).by_scene:
        shared_scenes = [scenes[scene_id] for scene_id in agreement]
        rows.append(_build_row("between-rankers", shared_scenes, list(agreement.values())))
        notes.append("between-rankers: the same, with another annotator in the model's place.")
    else:
        notes.append("No held-out scene has two annotators, so their agreement is unknown.")
    probe_rows, probe_examples = _run_probes(model, held_out)
    notes.append("The other rows: how often the expert's plan scores above that absurd plan.")
    if exploits := [r.name for r in probe_rows if r.metrics["accuracy"].mean < _MIN_PROBE_ACCURACY]:
        notes.append(
            f"{', '.join(exploits).capitalize()} plans often score as well as the expert's: "
            "keep grpo.reward.expert above 0."
        )
    results = Results(rows + probe_rows, notes, style=TABLE_STYLE)

    errors = [item for item in scored if item.probabilities.min() < 0.5]
    errors.sort(key=lambda item: item.probabilities.min())
    page = render_page(
        "reward.html",
        __package__,
        results=results,
        cells=format_primary_table(results),
        calibration=_compute_calibration(scored) if scored else [],
        reliability=model.annotator_reliability,
        errors=list(map(_build_error_example, errors[:_MAX_ERROR_EXAMPLES])),
        probes=probe_examples,
    )
    write_text(output_directory / "report.html", page)
    write_text(output_directory / "results.json", results.to_json())
    return results
