"""The evaluation's report.html: the tables, then a gallery of plans and critiques on images."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from foresight_train.benchmark.cases import EvalCase
from foresight_train.benchmark.critic_metrics import FAILURE_SOURCES, FailureSource
from foresight_train.benchmark.scores import PerCaseMetrics, Plans
from foresight_train.geometry.distances import compute_plan_error
from foresight_train.geometry.paths import select_evenly_spaced_indices
from foresight_train.loop.episode import Episode, Turn
from foresight_train.reporting.charts import draw_curves, open_chart
from foresight_train.reporting.pages import embed_frame, render_page
from foresight_train.reporting.report import build_template_context
from foresight_train.reporting.results import Results
from foresight_train.utils.files import write_text

_MAX_WORST_SCENES, _MAX_OTHER_SCENES = 60, 40


def plot_refinement_rounds(
    results: Results, round_rows: Mapping[str, Sequence[str]], output_directory: Path
) -> dict[str, Path]:
    """Plot the mean Hausdorff distance against refinement rounds, as rounds.svg.

    Args:
        results: The table that holds the rows.
        round_rows: By model name, its row name after 0, 1, ... rounds.
        output_directory: Where to write the chart.

    Returns:
        The chart's path by its caption, or nothing if `round_rows` is empty.
    """
    if not round_rows:
        return {}
    curves = {
        name: list(enumerate(results.get_row(row).metrics["hausdorff"] for row in rows))
        for name, rows in round_rows.items()
    }
    path = output_directory / "rounds.svg"
    with open_chart(path, "refinement rounds, at most", "mean Hausdorff distance") as axes:
        draw_curves(axes, curves)
        axes.set_xticks(range(max(map(len, curves.values()))))
        means = [estimate.mean for curve in curves.values() for _, estimate in curve]
        if max(means) > 3 * min(means) > 0:
            # On a linear axis, one model with large errors would flatten the other curves.
            axes.set(yscale="log", ylim=(min(means) / 1.4, max(means) * 1.4))
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter("{x:g}")
        else:
            axes.set_ylim(bottom=0)
    return {"Distance against refinement rounds": path}


def write_report(
    output_directory: Path,
    results: Results,
    cases: Sequence[EvalCase],
    metrics: Mapping[str, PerCaseMetrics],
    episodes: Mapping[str, Sequence[Episode]],
    failures: Mapping[str, Sequence[FailureSource | None]],
    file_plans: Mapping[str, Plans],
    round_rows: Mapping[str, Sequence[str]],
) -> None:
    """Write report.html. The gallery has the 60 worst cases and 40 evenly spaced others.

    `metrics`, `episodes`, `failures` and `file_plans` map a row name to one item for each case.
    `round_rows` is as in `plot_refinement_rounds`.
    """

    def build_gallery_item(index: int) -> dict[str, object]:
        turns: dict[str, Sequence[Turn]] = {
            name: [Turn("plan", "", plans[index])] for name, plans in file_plans.items()
        }
        turns |= {name: episodes[name][index].turns for name in episodes}
        panels = [
            {
                "name": name,
                "turns": row_turns,
                "failure": (failures[name][index] or "none") if name in failures else "",
                "distance": metrics[name]["hausdorff"][index] if row_turns else 0,
            }
            for name, row_turns in (turns or {"expert": []}).items()
        ]
        case = cases[index]
        image = embed_frame(case.scene.history[-1].decode_pixels() if case.scene else None)
        return {"case": case, "image": image, "panels": panels}

    names = [*file_plans, *episodes]
    errors = np.mean([metrics[name]["hausdorff"] for name in names or ["straight"]], axis=0)
    worst, others = np.split(np.argsort(-errors, kind="stable"), [_MAX_WORST_SCENES])
    others = others[select_evenly_spaced_indices(len(others), _MAX_OTHER_SCENES)]
    charts = plot_refinement_rounds(results, round_rows, output_directory)
    page = render_page(
        "report.html",
        __package__,
        scenes=list(map(build_gallery_item, (*worst, *others))),
        case_count=len(cases),
        worst_count=len(worst),
        names=names,
        failure_sources=FAILURE_SOURCES if failures else (),
        compute_plan_error=compute_plan_error,
        **build_template_context(results, charts),
    )
    write_text(output_directory / "report.html", page)
