"""Text formatting of a `Summary`, shared by the terminal output and the admin page."""

from foresight_train.preferences.summary import CANDIDATE_LABELS, Summary
from foresight_train.utils.config import LABEL_SOURCE_DESCRIPTIONS

ANNOTATOR_COLUMNS = [
    "ranker",
    "rankings",
    "skips",
    "median time",
    "agreement",
    "gold",
    "position p",
]


def _format_value(value: float | None, template: str = "{:.2f}") -> str:
    return "n/a" if value is None else template.format(value)


def format_summary_fields(summary: Summary) -> dict[str, str]:
    """Return the overall statistics as a mapping from title to display text."""
    bias = summary.position_bias
    positions = zip(CANDIDATE_LABELS, bias.firsts, bias.expected, strict=False)
    firsts = ", ".join(f"{label} {n:.0f} ({expected:.0f})" for label, n, expected in positions)
    bias_text = f"first places (expected): {firsts}; p = {_format_value(bias.p_value, '{:.3f}')}"
    counts = [f"{n} {LABEL_SOURCE_DESCRIPTIONS[source]}" for source, n in summary.by_author.items()]
    return {
        "Progress": f"{summary.finished_tasks} of {summary.tasks} tasks finished by people, "
        f"{summary.gold_tasks} gold",
        "Rankings": ", ".join(counts) or "none",
        "Time per ranking": _format_value(summary.median_seconds, "{:.1f} s (median)"),
        "Agreement": f"Krippendorff's alpha {_format_value(summary.alpha)}, pair agreement "
        f"{_format_value(summary.agreement)}, on {summary.shared_scenes} scenes"
        if summary.shared_scenes
        else "unknown until two people rank the same scene (--overlap)",
        "Position bias": bias_text if bias.firsts else "n/a",
        "None acceptable": str(summary.none_acceptable),
        "Skips": "; ".join(f"{text} ({n})" for text, n in summary.skip_reasons.items()) or "none",
    }


def format_annotator_rows(summary: Summary) -> list[list[str]]:
    """Return one table row per annotator, with cells in the order of `ANNOTATOR_COLUMNS`."""
    return [
        [
            annotator.name,
            str(annotator.rankings),
            str(annotator.skips),
            _format_value(annotator.median_seconds, "{:.1f} s"),
            _format_value(annotator.agreement),
            _format_value(annotator.gold_accuracy, f"{{:.2f}} on {annotator.gold_scenes}"),
            _format_value(annotator.position_p_value, "{:.3f}"),
        ]
        for annotator in summary.rankers
    ]
