"""A CSV or Parquet file as named columns."""

import csv
import gzip
import io
import math
import re
import zlib
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

Sheet = dict[str, np.ndarray]
CSV_SUFFIXES = (".csv", ".tsv", ".gz")

_DELIMITERS = "\t;,|"
_TWO_CELLS = re.compile(r'[^\s;,|"][ "]*[\t;,|][\s;,|"]*[^\s;,|"]')
_MISSING = {"", "?", "-", "na", "n/a", "#n/a", "nan", "null", "none"}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_FIGURES = re.compile(r"\W*\d[\d\W]*([eE][-+]?\d+)?")  # also amounts, shares and dates
_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def read(path: Path, as_text: Collection[str] = ()) -> Sheet:
    """Each column by its name: floats with NaN for empty cells if it holds numbers, or else strings.

    Args:
        as_text: Columns that stay strings whatever they hold. Letter case does not matter.
    """
    kept = {name.lower() for name in as_text}
    return _parquet(path, kept) if path.suffix.lower() == ".parquet" else _csv(path, kept)


def _parquet(path: Path, as_text: set[str]) -> Sheet:
    import pyarrow
    from pyarrow import parquet, types

    table, sheet = parquet.read_table(path), {}
    _check_names(table.column_names, "it")
    for name, column in zip(table.column_names, table.columns, strict=True):
        numeric = types.is_integer(column.type) or types.is_floating(column.type) or types.is_decimal(column.type)
        if numeric and name.lower() not in as_text:
            sheet[name] = column.cast(pyarrow.float64(), safe=False).to_numpy()
        else:
            sheet[name] = np.array(["" if cell is None else str(cell).strip() for cell in column.to_pylist()], object)
    return sheet


def _csv(path: Path, as_text: set[str]) -> Sheet:
    rows, delimiter = _rows(_lines(path))
    first = min(rows)
    header, lines = rows.pop(first), list(rows)
    if not rows:
        raise ValueError("it has a header and no rows")
    where = f"its header on line {first}"
    for line, row in rows.items():
        if len(row) < len(header) - _blank_end(header) or any(row[len(header) :]):
            raise ValueError(
                f"line {line} has {len(row)} cells between {delimiter!r}, but {where} has {len(header)}. "
                f"Delete any title or note, and put cells that hold {delimiter!r} in quotes"
            )
        if row == header:
            raise ValueError(f"line {line} repeats the header; delete it")
        row += [""] * (len(header) - len(row))
    columns = [(name, [row[at] for row in rows.values()]) for at, name in enumerate(header)]
    if nameless := [at for at, (name, cells) in enumerate(columns, 1) if not name and any(cells)]:
        raise ValueError(f"column {nameless[0]} has no name in {where}. Name or delete it, and delete any title")
    _check_names([name for name in header if name], where)
    named = {name: cells for name, cells in columns if name}

    numeric = {name: set(cells) for name, cells in named.items() if name.lower() not in as_text and _is_numeric(cells)}
    commas = [cell for cells in numeric.values() for cell in cells if _DECIMAL_COMMA.fullmatch(cell)]
    # 1,234 alone could be either, but spreadsheets write semicolons where the comma is the decimal mark.
    mark = "," if any(delimiter == ";" or not _THOUSANDS.fullmatch(cell) for cell in commas) else "."
    return {
        name: _numbers(name, cells, lines, mark) if name in numeric else np.array(cells, object)
        for name, cells in named.items()
    }


def _lines(path: Path) -> list[str]:
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
        return list(io.StringIO(content.decode("utf-8-sig"), newline=None))
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not text in UTF-8 (byte {error.start:,}); save it as 'CSV UTF-8'") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"it cannot be unpacked: {error}") from error


def _rows(lines: list[str]) -> tuple[dict[int, list[str]], str]:
    """The rows that are not empty by their line's number, from the header on, and the delimiter."""
    # A title fills one cell, so the header is the first line with two.
    start = next((at for at, line in enumerate(lines) if _TWO_CELLS.search(line)), None)
    first = next((line for line in lines if line.strip()), None)
    if first is None:
        raise ValueError("it is empty")
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_DELIMITERS)
    try:
        delimiter = "," if start is None else sniffer.sniff(lines[start], _DELIMITERS).delimiter
    except csv.Error as error:
        raise ValueError(f"line {(start or 0) + 1} is no header with commas, semicolons or tabs in it") from error
    start = start or 0
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = {}
    try:
        for row in reader:
            rows[start + reader.line_num] = [cell.strip() for cell in row]
    except csv.Error as error:
        raise ValueError(f"line {start + reader.line_num} is not CSV ({error}); check its quotes") from error
    if not (filled := {line: row for line, row in rows.items() if any(row)}):
        raise ValueError("it is empty")
    return filled, delimiter


def _blank_end(row: list[str]) -> int:
    return next(at for at, cell in enumerate(reversed(row)) if cell)


def _check_names(names: Sequence[str], where: str) -> None:
    if twice := [name for name, count in Counter(map(str.lower, names)).items() if count > 1]:
        raise ValueError(f"{where} has two columns named {twice[0]!r}")


def _is_numeric(cells: list[str]) -> bool:
    filled = {cell: count for cell, count in Counter(cells).items() if cell.lower() not in _MISSING}
    return 2 * sum(count for cell, count in filled.items() if _FIGURES.fullmatch(cell)) > sum(filled.values())


def _numbers(name: str, cells: list[str], lines: list[int], mark: str) -> np.ndarray:
    swapped = str.maketrans(",.−", ".,-") if mark == "," else str.maketrans("−", "-")
    numbers = {}
    for cell in dict.fromkeys(cells):
        if cell.lower() in _MISSING:
            numbers[cell] = math.nan
        elif _NUMBER.fullmatch(plain := cell.translate(swapped)):
            numbers[cell] = float(plain)
        else:
            raise ValueError(
                f"column {name!r} holds figures, but {cell!r} on line {lines[cells.index(cell)]} is no plain number "
                f"with the decimal mark {mark!r}. Write it with no unit or thousands mark, "
                "or list the column as categorical or ignored"
            )
    return np.array([numbers[cell] for cell in cells])
