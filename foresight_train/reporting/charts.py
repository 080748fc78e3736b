"""Matplotlib charts, written as reproducible SVG files."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from typing import Any

from foresight_train.reporting.results import ConfidenceInterval
from foresight_train.utils.files import write_text

COLORS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#882255"
"""A colorblind-safe palette."""

_RC_PARAMS: Any = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}

Curve = Sequence[tuple[float, ConfidenceInterval]]
"""(x, estimate of y) for each point."""


@contextmanager
def open_chart(
    path: Path, x_label: str, y_label: str, size: tuple[float, float] = (7.5, 4)
) -> Iterator[Any]:
    """Yield Matplotlib axes, then save the chart at `path`. `size` is (width, height) in inches.

    Every artist that has a label appears in the legend.
    """
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_RC_PARAMS):
        figure = Figure(size, layout="constrained")
        axes = figure.subplots()
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.set_prop_cycle(color=COLORS)
        yield axes
        if axes.get_legend_handles_labels()[0]:
            figure.legend(loc="outside right upper")
        buffer = io.StringIO()
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Date", "Creator"]))
    write_text(path, buffer.getvalue())


def draw_curves(axes: Any, curves: Mapping[str, Curve]) -> None:
    """Plot each of `curves`, which are keyed by legend label, with its 95% confidence band."""
    for (name, curve), marker in zip(curves.items(), cycle("osD^vP*")):
        x, mean, low, high = zip(*((x, y.mean, y.low, y.high) for x, y in curve), strict=True)
        (line,) = axes.plot(x, mean, marker=marker, ms=4, label=name)
        axes.fill_between(x, low, high, color=line.get_color(), alpha=0.13, linewidth=0)
