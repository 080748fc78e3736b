"""Result tables, their display style and the results.json format."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from foresight_train.utils.errors import InputError


@dataclass(frozen=True)
class ConfidenceInterval:
    """A point estimate with its 95% interval. `mean` holds the estimate, even of a quantile."""

    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class ResultRow:
    """The metrics of one method, by metric name, estimated from `n` samples."""

    name: str
    n: int
    metrics: dict[str, ConfidenceInterval]


@dataclass(frozen=True)
class TableStyle:
    """How a table displays its metrics. A pattern is a metric name or `*suffix`."""

    titles: Mapping[str, str] = field(default_factory=dict)
    """Column titles by pattern. A `*` in a title stands for the name without the suffix."""
    rates: frozenset[str] = frozenset()
    """Patterns of the metrics that are displayed as percentages."""
    headline: tuple[str, ...] = ()
    """The columns of the primary table, if the rows have all of these metrics."""
    bounded: frozenset[str] = frozenset()
    """Patterns of the metrics whose interval over seeds is clipped to [0, 1]."""

    def get_title(self, metric: str) -> str:
        """Return the column title of `metric`: by default its name, with spaces for underscores."""
        pattern = next((key for key in self.titles if fnmatchcase(metric, key)), "*")
        stem = metric.removesuffix(pattern.removeprefix("*")).replace("_", " ")
        return self.titles.get(pattern, "*").replace("*", stem)

    def is_rate(self, metric: str) -> bool:
        """Return whether `metric` matches a pattern in `rates`."""
        return any(fnmatchcase(metric, pattern) for pattern in self.rates)

    def is_bounded(self, metric: str) -> bool:
        """Return whether `metric` matches a pattern in `bounded`."""
        return any(fnmatchcase(metric, pattern) for pattern in self.bounded)


def check_row_names(names: Sequence[str]) -> None:
    """Raise `InputError` unless `names` are valid file names that differ in more than case."""
    lowercase_names = set()
    for name in names:
        if re.search(r"[/\\]", name) or not name:
            raise InputError(f"'{name}' cannot name a row: a row name must be a valid file name.")
        if name.lower() in lowercase_names:
            raise InputError(
                f"Two rows would be named '{name}'. Rename the file, or pass --model NAME=MODEL."
            )
        lowercase_names.add(name.lower())


def _serialize_rows(rows: list[ResultRow]) -> dict[str, Any]:
    return {"rows": [{"name": row.name, "n": row.n} | asdict(row)["metrics"] for row in rows]}


def _deserialize_rows(table: dict[str, Any]) -> list[ResultRow]:
    return [
        ResultRow(row.pop("name"), row.pop("n"), {k: ConfidenceInterval(**row[k]) for k in row})
        for row in table["rows"]
    ]


@dataclass(frozen=True)
class Results:
    """The tables that one command produces."""

    rows: list[ResultRow]
    notes: list[str] = field(default_factory=list)
    categories: dict[str, list[ResultRow]] = field(default_factory=dict)
    """`rows` computed on the scenes of each category, by category."""
    tables: dict[str, list[ResultRow]] = field(default_factory=dict)
    """Additional tables, by title."""
    style: TableStyle = field(default_factory=TableStyle, compare=False, repr=False)
    """Not written to results.json."""

    def get_row(self, name: str) -> ResultRow:
        """Return the element of `rows` with this `name`."""
        return next(row for row in self.rows if row.name == name)

    def to_json(self) -> str:
        """Return the content of results.json."""
        values = _serialize_rows(self.rows) | {"notes": self.notes}
        for key, tables in ("categories", self.categories), ("tables", self.tables):
            if tables:
                values[key] = {title: _serialize_rows(rows) for title, rows in tables.items()}
        return json.dumps(values, indent=2) + "\n"

    @classmethod
    def from_json(cls, text: str, style: TableStyle | None = None) -> Results:
        """Parse the content of results.json, and attach `style`."""
        values = json.loads(text)
        categories, tables = (
            {title: _deserialize_rows(table) for title, table in values.get(key, {}).items()}
            for key in ("categories", "tables")
        )
        rows = _deserialize_rows(values)
        return cls(rows, values["notes"], categories, tables, style or TableStyle())
