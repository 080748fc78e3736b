"""Aggregate several seeds of an experiment in one table, with a plot of its refinement rounds."""

import argparse
from pathlib import Path

from foresight_train.benchmark.metrics import TABLE_STYLE
from foresight_train.benchmark.report import plot_refinement_rounds
from foresight_train.reporting.report import write_experiment_report
from foresight_train.reporting.results import Results
from foresight_train.reporting.seeds import aggregate_over_seeds


def main() -> None:
    """Read results.json from each run directory, and write the aggregate report to --out."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    texts = {run.name: (run / "results.json").read_text(encoding="utf-8") for run in options.runs}
    runs = {name: Results.from_json(text, TABLE_STYLE) for name, text in texts.items()}
    results = aggregate_over_seeds(runs)
    names = [row.name for row in results.rows]
    round_rows = {
        name: [*(f"{name}-k{k}" for k in range(8) if f"{name}-k{k}" in names), name]
        for name in names
        if f"{name}-k0" in names
    }
    images = plot_refinement_rounds(results, round_rows, options.out)
    write_experiment_report("Several seeds", results, options.out, images)


if __name__ == "__main__":
    main()
