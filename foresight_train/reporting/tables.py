"""Format result tables as cells of text, for the terminal, the HTML report and the exports."""

from collections.abc import Iterator, Sequence
from itertools import batched

from rich import box
from rich.console import Console
from rich.table import Table

from foresight_train.reporting.results import ResultRow, Results, TableStyle

TableCells = list[list[str]]
"""The header, followed by the cells of each row."""

_MAX_PRIMARY_COLUMNS, _MAX_SECONDARY_COLUMNS, _MAX_CATEGORY_COLUMNS = 4, 5, 3


def _format_cell(row: ResultRow, metric: str, style: TableStyle, show_interval: bool) -> str:
    if (estimate := row.metrics.get(metric)) is None:
        return "-"
    spec = ".1%" if style.is_rate(metric) else ".1f" if abs(estimate.mean) >= 10 else ".3f"
    if show_interval and estimate.low < estimate.high:
        return f"{estimate.mean:{spec}} [{estimate.low:{spec}}, {estimate.high:{spec}}]"
    return f"{estimate.mean:{spec}}"


def _list_metrics(rows: Sequence[ResultRow]) -> list[str]:
    return list(dict.fromkeys(metric for row in rows for metric in row.metrics))


def _format_cells(
    rows: Sequence[ResultRow], metrics: Sequence[str], style: TableStyle, interval_count: int = 2
) -> TableCells:
    """Only the first `interval_count` metrics show their intervals, to limit the table's width."""
    return [["row", "n", *map(style.get_title, metrics)]] + [
        [row.name, str(row.n)]
        + [_format_cell(row, metric, style, i < interval_count) for i, metric in enumerate(metrics)]
        for row in rows
    ]


def select_primary_metrics(results: Results) -> list[str]:
    """Return the style's headline metrics if the rows have them all, or else the first four."""
    metrics, headline = _list_metrics(results.rows), list(results.style.headline)
    has_headline = headline and set(headline) <= set(metrics)
    return headline if has_headline else metrics[:_MAX_PRIMARY_COLUMNS]


def format_primary_table(results: Results) -> TableCells:
    """Return the cells of `results.rows` for the primary metrics."""
    return _format_cells(results.rows, select_primary_metrics(results), results.style)


def iter_secondary_tables(results: Results) -> Iterator[tuple[str, TableCells]]:
    """Yield (title, cells) for the remaining metrics, the categories and `results.tables`."""
    primary_metrics, style = select_primary_metrics(results), results.style
    remaining = [metric for metric in _list_metrics(results.rows) if metric not in primary_metrics]
    for metrics in batched(remaining, _MAX_SECONDARY_COLUMNS, strict=False):
        yield "Other measures", _format_cells(results.rows, metrics, style, interval_count=0)
    metric = primary_metrics[0]
    for names in batched(results.categories, _MAX_CATEGORY_COLUMNS, strict=False):
        header = ["row", *(f"{name} (n={results.categories[name][0].n})" for name in names)]
        body = [
            [rows[0].name, *(_format_cell(row, metric, style, True) for row in rows)]
            for rows in zip(*(results.categories[name] for name in names), strict=True)
        ]
        yield f"By category: {style.titles.get(metric, metric)}", [header, *body]
    for title, table in results.tables.items():
        yield title, _format_cells(table, _list_metrics(table), style)


def print_cells(cells: TableCells, notes: Sequence[str] = (), title: str = "") -> None:
    """Print `title`, a table and `notes` to standard output, without interpreting markup."""
    header, *body = cells
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, name in enumerate(header):
        table.add_column(name, justify="right" if index else "left", overflow="fold")
    for row in body:
        table.add_row(*row)
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 160
    if title:
        console.print(title, style="bold")
    console.print(table)
    for note in notes:
        console.print(note, soft_wrap=True)


def print_results(results: Results) -> None:
    """Print every table. The primary table comes last, so that it stays on the screen."""
    for title, cells in iter_secondary_tables(results):
        print_cells(cells, title=title)
    print_cells(format_primary_table(results), results.notes, "Results")
