"""Tables as spreadsheets save them: any separator, letter case, title rows and blank rows."""

import csv
import io
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import charset_normalizer

from foresight_train.utils.errors import InputError

MAX_TABLE_BYTES = 256 << 20
_MAX_TITLE_ROWS = 30
_UNIT = re.compile(r"[(\[](.*?)[)\]]|[_ ](m|s|ms|us|ns|rad|deg|degrees|cm|mm)$")


def read_text(path: Path) -> str:
    """Decode a UTF-8, UTF-16 or Windows-1252 file of at most 256 MiB."""
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise InputError(f"{path} is over 256 MiB, the limit for a table.")
    encodings = ["utf_8", "utf_16", "cp1252"]
    decodings = charset_normalizer.from_path(path, cp_isolation=encodings, threshold=10)
    # Valid UTF-8 takes precedence, however rare its characters look to the library.
    text = min(
        decodings, key=lambda match: "utf_8" not in match.could_be_from_charset, default=None
    )
    if text is None:
        raise InputError(f"{path} is not text. Save it as CSV, in UTF-8.")
    return str(text)


@dataclass(frozen=True)
class CsvTable:
    """A table with normalized column names."""

    units: dict[str, str]
    """Each column's name, with the unit that its heading gives, if any."""
    rows: list[tuple[str, dict[str, str]]]
    """Each row's location ('FILE, line N') and cells."""

    def parse_float_column(self, column: str) -> list[float]:
        """Parse decimal points or commas. A mix could mark thousands, so it is an error."""
        values = []
        has_points = any("." in cells[column] for _, cells in self.rows)
        for location, cells in self.rows:
            cell = cells[column].replace("\N{MINUS SIGN}", "-")
            try:
                values.append(float(cell if has_points else cell.replace(",", ".")))
            except ValueError:
                values.append(math.nan)
            if not math.isfinite(values[-1]):
                raise InputError(
                    f"{location}: {column} is '{cell}', "
                    "not a finite number without thousands marks."
                )
        return values


def _parse_heading(cell: str, aliases: Mapping[str, str]) -> tuple[str, str]:
    cell = cell.strip().lower()
    unit = _UNIT.search(cell)
    name = re.sub(r"[\W_]+", "_", _UNIT.sub("", cell)).strip("_")
    return aliases.get(name, name), (unit[1] or unit[2] or "").strip() if unit else ""


def find_header(
    text: str, layouts: Sequence[set[str]], aliases: Mapping[str, str]
) -> tuple[str, int] | None:
    """Return the delimiter, and the index of the first row with all columns of a layout."""
    for delimiter in ",;\t|":
        rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        try:
            for index, row in enumerate(islice(rows, _MAX_TITLE_ROWS)):
                names = {_parse_heading(cell, aliases)[0] for cell in row}
                if any(layout <= names for layout in layouts):
                    return delimiter, index
        except csv.Error:
            continue
    return None


def read_table(
    path: Path, layouts: Sequence[set[str]], aliases: Mapping[str, str] | None = None
) -> CsvTable:
    """Read a table that has every column of one of `layouts`. `aliases` renames columns."""
    text, aliases = read_text(path), aliases or {}
    if (match := find_header(text, layouts, aliases)) is None:
        options = "; or ".join(", ".join(sorted(layout)) for layout in layouts)
        raise InputError(f"{path} has no header row with the columns {options}.")
    delimiter, start = match
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    header = [cell.strip() for cell in next(islice(reader, start, None))]
    headings = [_parse_heading(cell, aliases) for cell in header]
    names = [name for name, _ in headings]
    if duplicates := {name for name in set().union(*layouts) if names.count(name) > 1}:
        raise InputError(f"{path} has two columns for '{min(duplicates)}'.")
    rows = []
    try:
        for row in reader:
            location, cells = f"{path}, line {reader.line_num}", [cell.strip() for cell in row]
            if not any(cells) or cells == header:
                continue
            if any(cells[len(names) :]):
                raise InputError(
                    f"{location} has more cells than the header. Is a '{delimiter}' unquoted?"
                )
            if any(delimiter in cell and "\n" in cell for cell in cells):
                raise InputError(
                    f"{location}: a quoted field contains a newline and the delimiter "
                    f"{delimiter!r}; check for an unclosed quote."
                )
            cells += [""] * len(names)
            rows.append((location, dict(zip(names, cells, strict=False))))
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}") from None
    if not rows:
        raise InputError(f"{path} has a header, but no rows.")
    return CsvTable(dict(headings), rows)
