"""Text files as lines, cells and numbers, however people and spreadsheets separate them."""

import csv
import math
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np

from skysieve.errors import InputError

MAX_BYTES = 2**28

SEPARATORS = (";", "\t", ",", None)
"""None is any run of white space."""

NUMBER = re.compile(r"[+-]?((\d+([.,]\d*)?|\.\d+)([ed][+-]?\d+)?|nan|inf|infinity)", re.I | re.A)
UNIT = re.compile(r"\[.*\]|\(.*\)|-{3,}|={3,}")
SPREADSHEET_ERROR = r"#(N/A|DIV/0|NUM!|VALUE!|REF!|NAME\?|NULL!|NV\b|WERT!|ZAHL!)"
COMMENT = re.compile(rf"\s*(?!{SPREADSHEET_ERROR})#")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[,.]\d{3}")

Line = tuple[int, str]
Row = tuple[int, list[str]]


def read_text(path: Path) -> str:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MB for text files.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def read_lines(path: Path) -> list[Line]:
    """Numbered lines, without the empty rows that spreadsheets leave."""
    lines = enumerate(read_text(path).replace("\N{MINUS SIGN}", "-").split("\n"), 1)
    return [(number, line) for number, line in lines if re.search(r'[^\s,;"]', line)]


def uncommented(line: str) -> str:
    return line.lstrip().lstrip("#") if COMMENT.match(line) else line


def split(line: str, separator: str | None) -> list[str]:
    """A line's cells, without a closing comment."""
    line = re.split(r"(?<=[^,;\t]) +# ", line, maxsplit=1)[0]
    if separator is None:
        words = re.findall(r'"([^"]*)"|(\S+)', line.rstrip(",; \t"))
        return [quoted or bare for quoted, bare in words]
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        cells = [line]
    return [cell.strip() for cell in cells]


def trimmed(cells: list[str]) -> list[str]:
    """Without the empty cells at the end."""
    return cells[: max((i + 1 for i, cell in enumerate(cells) if cell), default=0)]


def folded(name: str) -> str:
    """What "Z_LOW", "z low" and "z_low [-]" have in common."""
    return re.sub(r"\s+[\[(].*|[\s_-]", "", name).casefold()


def count_numbers(cells: Iterable[str]) -> int:
    return sum(bool(NUMBER.fullmatch(cell)) for cell in cells)


def has_decimal_commas(cells: Iterable[str]) -> bool:
    """Whether some number has a comma that cannot separate thousands."""
    return any("," in c and NUMBER.fullmatch(c) and not _THOUSANDS.fullmatch(c) for c in cells)


def numbers(cells: Sequence[Line], where: str, commas: bool, nan: bool = False) -> np.ndarray:
    """One column's values. `where` names the file and column, with {} for the line.

    `commas` says that the file has decimal commas. Only then is 1,234 a decimal, and then 1.234
    may be none.
    """
    marked = {mark: [cell for _, cell in cells if mark in cell] for mark in ",."}
    doubtful = ""
    if marked[","] and (marked["."] or not commas):
        doubtful = ","
    elif commas and marked["."] and all(map(_THOUSANDS.fullmatch, marked["."])):
        doubtful = "."
    values = np.empty(len(cells))
    for i, (line, cell) in enumerate(cells):
        plain = cell.lower().replace(",", ".").replace("d", "e")
        values[i] = value = float(plain) if NUMBER.fullmatch(cell) else math.inf
        if math.isinf(value) or (math.isnan(value) and not nan):
            fault = "is not a finite number."
        elif doubtful and doubtful in cell:
            fault = "may hold a decimal or a thousands separator. Use decimal points throughout."
        else:
            continue
        raise InputError(f"{where.replace('{}', str(line), 1)}: {cell[:40]!r} {fault}")
    return values


def _separator(lines: Sequence[str]) -> str | None:
    """The one that leaves most rows of numbers alone, and then most numbers."""

    def merit(separator: str | None) -> tuple[int, int]:
        rows = [
            cells for line in lines if len(cells := [*filter(None, split(line, separator))]) > 1
        ]
        counts = [count_numbers(cells) for cells in rows]
        return sum(n == len(cells) for n, cells in zip(counts, rows, strict=True)), sum(counts)

    return max(SEPARATORS, key=merit)


def _is_data(cells: list[str]) -> bool:
    """A row with one bad cell is a fault to report, and not a title."""
    first, *rest = [*filter(None, cells)] or [""]
    numbered = all(cell.isdigit() for cell in rest)  # as the bins are in the header "z 1 2"
    return len(cells) > 1 and bool(
        NUMBER.fullmatch(first) or (count_numbers(rest) == len(rest) and not numbered)
    )


def _header(
    path: Path, above: Sequence[Line], margin: int, width: int, names: Collection[str]
) -> list[str]:
    """Of the lines `above` the data, the nearest that fits them and holds most of `names`."""
    wanted = {*map(folded, names)}

    def known(cells: list[str]) -> int:
        return sum(folded(cell) in wanted for cell in cells)

    # numpy.savetxt leaves the header as it was given, whatever the delimiter.
    ways = [(n, split(uncommented(line), way)) for n, line in above[::-1] for way in SEPARATORS]
    ways = [(n, trimmed(cells if any(cells[:margin]) else cells[margin:])) for n, cells in ways]
    fitting = [h for _, h in ways if len(h) == width and not all(map(UNIT.fullmatch, h))]
    header = max(fitting, key=known, default=[])
    for number, cells in ways:
        if not known(header) and known(cells) > max(1, len(cells) / 2):
            raise InputError(f"{path}, line {number}: {len(cells)} names over {width} columns.")
    return header


def read_rows(path: Path, names: Collection[str] = ()) -> tuple[list[str], list[Row]]:
    """A table that needs no header: that, or an empty list, and its rows of equal length.

    The `names` that a header may hold tell it from a title.
    """
    lines = read_lines(path)
    data = [(n, line) for n, line in lines if not COMMENT.match(line)]
    separator = _separator([line for _, line in data[:100]])
    rows = [(n, split(line, separator)) for n, line in data]
    start = next((i for i, (_, cells) in enumerate(rows) if _is_data(cells)), None)
    if start is None:
        raise InputError(f"{path} must hold two or more columns of numbers.")
    # A spreadsheet's table need not start in its first column.
    margin = min(next((i for i, c in enumerate(cells) if c), 0) for _, cells in rows[start:])
    rows = [(n, trimmed(cells[margin:])) for n, cells in rows[start:]]
    first, width = rows[0][0], len(rows[0][1])
    if rows[0][1] == [str(i) for i in range(width)]:
        raise InputError(
            f"{path}, line {first}: these may be the columns' numbers. Name the columns instead, "
            "or write values with a decimal point."
        )
    for number, cells in rows:
        if len(cells) != width:
            raise InputError(
                f"{path}, line {number}: {len(cells)} values, where line {first} has {width}."
            )
    return _header(path, [line for line in lines if line[0] < first], margin, width, names), rows


def as_numbers(path: Path, rows: Sequence[Row], columns: Iterable[int]) -> np.ndarray:
    """(n_rows, n_columns)."""
    commas = has_decimal_commas(cell for _, cells in rows for cell in cells)
    where = f"{path}, line {{}}"
    return np.column_stack([numbers([(n, c[i]) for n, c in rows], where, commas) for i in columns])


def read_matrix(path: Path, names: Collection[str] = ()) -> tuple[list[str], np.ndarray]:
    """As `read_rows`, for a table of numbers alone."""
    header, rows = read_rows(path, names)
    return header, as_numbers(path, rows, range(len(rows[0][1])))
