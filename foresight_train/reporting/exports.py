"""Export results as JSON, CSV, Markdown and LaTeX. Names come from users, and are escaped."""

import re
from dataclasses import astuple
from pathlib import Path

from foresight_train.reporting.results import Results
from foresight_train.reporting.tables import TableCells, format_primary_table, iter_secondary_tables
from foresight_train.utils.files import write_text

_CSV_COLUMNS = ["table", "category", "row", "n", "metric", "mean", "low", "high"]
# pandas does not escape <, > or |, which LaTeX's default font encoding prints as other glyphs.
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "\n": " "}
)


def _list_tables(results: Results) -> list[tuple[str, TableCells]]:
    return [("Results", format_primary_table(results)), *iter_secondary_tables(results)]


def _escape_formula(text: str) -> str:
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_<>|&~$!]|\((?<=\]\()", r"\\\g<0>", " ".join(text.split()))


def format_csv(results: Results) -> str:
    """Return one unrounded CSV record for each metric of each row of each table."""
    import pandas as pd

    tables = [("results", "", results.rows)]
    tables += [("results", category, rows) for category, rows in results.categories.items()]
    tables += [(title, "", rows) for title, rows in results.tables.items()]
    records = [
        [*map(_escape_formula, (title, category, row.name)), row.n, metric, *astuple(estimate)]
        for title, category, rows in tables
        for row in rows
        for metric, estimate in row.metrics.items()
    ]
    return str(pd.DataFrame(records, columns=_CSV_COLUMNS).to_csv(index=False, lineterminator="\n"))


def format_markdown(results: Results) -> str:
    """Return a Markdown section for each table, with the notes after the primary table."""
    blocks = []
    for title, cells in _list_tables(results):
        lines = [f"| {' | '.join(map(_escape_markdown, row))} |" for row in cells]
        lines.insert(1, "|---|" + "---:|" * (len(cells[0]) - 1))
        blocks += [f"## {_escape_markdown(title)}", "\n".join(lines)]
    blocks.insert(2, "\n".join(f"- {_escape_markdown(note)}" for note in results.notes))
    return "\n\n".join(blocks) + "\n"


def format_latex(results: Results) -> str:
    """Return a `tabular` environment for each table. The document must load booktabs."""
    import pandas as pd

    blocks = []
    for title, cells in _list_tables(results):
        table = pd.DataFrame(cells).map(lambda cell: cell.translate(_LATEX_ESCAPES))
        # Without the braces, a leading [ or * would be an argument of the previous line's \\.
        table[0] = "{}" + table[0]
        table = table[1:].set_axis(list(table.loc[0]), axis="columns")
        tabular = table.to_latex(index=False, column_format="l".ljust(len(cells[0]), "r"))
        blocks.append(f"% {' '.join(title.split())}\n{tabular}")
    return "\n".join(blocks)


def write_tables(results: Results, output_directory: Path) -> None:
    """Write results.csv, .md, .tex and .json. results.json comes last: it marks a finished run."""
    formatters = {"csv": format_csv, "md": format_markdown, "tex": format_latex}
    for suffix, format_results in (formatters | {"json": Results.to_json}).items():
        write_text(output_directory / f"results.{suffix}", format_results(results))
