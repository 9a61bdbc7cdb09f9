"""The reader of text tables, however people and spreadsheets save them."""

import csv
import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from skysieve.errors import InputError

MAX_BYTES = 2**28

SEPARATORS = (";", "\t", ",", None)
"""None is any run of white space."""

NUMBER = re.compile(r"[+-]?((\d+([.,]\d*)?|\.\d+)([ed][+-]?\d+)?|nan|inf|infinity)", re.I | re.A)
_SPREADSHEET_ERROR = r"#(N/A|DIV/0|NUM!|VALUE!|REF!|NAME\?|NULL!|NV\b|WERT!|ZAHL!)"
COMMENT = re.compile(rf"\s*(?!{_SPREADSHEET_ERROR})#")
_UNIT = re.compile(r"\[.*\]|\(.*\)|-+|={3,}")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[,.]\d{3}")
_BAD_NUMBER = re.compile(
    rf"(?i:{_SPREADSHEET_ERROR}.*|n/?a|null|none|[-?])|[+-]?(\.?\d|[OlI][\d.])[\d.]*[^\s\d.]?[\d.]*"
)
"""A missing value, or a number with one stray character, such as 1O23."""

Line = tuple[int, str]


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


def _split(line: str, separator: str | None) -> list[str]:
    """A line's cells, without a leading # or a closing comment."""
    if "#" in line:
        line = line.lstrip().lstrip("#") if COMMENT.match(line) else line
        line = re.split(r"(?<=[^,;\t]) +# ", line, maxsplit=1)[0]
    if separator is None:
        words = re.findall(r'"([^"]*)"|(\S+)', line.rstrip(",; \t"))
        return [quoted or bare for quoted, bare in words]
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        cells = [line]
    return [cell.strip() for cell in cells]


def _width(cells: Sequence[str]) -> int:
    """The number of cells up to the last that is not empty."""
    return max((i + 1 for i, cell in enumerate(cells) if cell), default=0)


def _fits(cells: Sequence[str], width: int) -> bool:
    return len(cells) >= width and not any(cells[width:])


def folded(name: str) -> str:
    """A name without case, spacing or unit: "Z_LOW", "z low" and "z_low [-]" become "zlow"."""
    return re.sub(r"\s+[\[(].*|[\s_-]", "", name).casefold()


def find_columns(header: Sequence[str], name: str) -> list[int]:
    """The columns called `name`, or else those that differ in case, spacing or a unit alone."""
    for form in (str, str.casefold, folded):
        if found := [i for i, cell in enumerate(header) if cell and form(cell) == form(name)]:
            break
    return found


def count_numbers(cells: Iterable[str]) -> int:
    return sum(bool(NUMBER.fullmatch(cell)) for cell in cells)


@dataclass(frozen=True)
class Cells:
    """A table's rows of text, all of one length. `header` is empty if the file has none."""

    path: Path
    separator: str | None
    header: list[str]
    rows: list[list[str]]
    line_numbers: list[int]

    @cached_property
    def _has_decimal_commas(self) -> bool:
        """Whether some number has a comma that cannot separate thousands."""
        cells = (cell for row in self.rows for cell in row if "," in cell)
        return any(NUMBER.fullmatch(cell) and not _THOUSANDS.fullmatch(cell) for cell in cells)

    def numbers(self, column: int, nan: bool = False) -> np.ndarray:
        """One column's values. 1,234 or 1.234 is refused if the file leaves its meaning open."""
        cells = [row[column] for row in self.rows]
        points = [cell for cell in cells if "." in cell]
        doubtful = ""
        if any("," in cell for cell in cells) and (points or not self._has_decimal_commas):
            doubtful = ","
        elif self._has_decimal_commas and all(map(_THOUSANDS.fullmatch, points)):
            doubtful = "."
        values = np.empty(len(cells))
        for i, cell in enumerate(cells):
            plain = cell.lower().replace(",", ".").replace("d", "e")
            values[i] = value = float(plain) if NUMBER.fullmatch(cell) else math.inf
            if math.isinf(value) or (math.isnan(value) and not nan):
                fault = "is not a finite number."
            elif doubtful and doubtful in cell:
                fault = "may hold a decimal or a thousands separator. Use decimal points."
            else:
                continue
            name = f", column {self.header[column]!r}" if len(self.header) > 1 else ""
            where = f"{self.path}, line {self.line_numbers[i]}{name}"
            raise InputError(f"{where}: {cell[:40]!r} {fault}")
        return values


class _Format(NamedTuple):
    """One way to read a file: its separator, its header, and the line where its rows start."""

    score: tuple[int, int, int, bool]
    """The expected names in the header, the rows that fit, their numbers less their words, and
    whether the header is outside a comment."""
    header_line: int
    header: list[str]
    separator: str | None
    first_line: int
    width: int


def _is_data(cells: list[str], width: int) -> bool:
    """Whether a line is a row, and not a title. One with a bad cell is a row, to be reported."""
    first, *rest = [*filter(None, cells)] or [""]
    if NUMBER.fullmatch(first) or not rest:
        return bool(NUMBER.fullmatch(first) or _BAD_NUMBER.fullmatch(first))
    numbered = all(cell.isdigit() for cell in rest)  # as the bins are in the header "z 1 2"
    return _fits(cells, width) and count_numbers(rest) == len(rest) and not numbered


def _is_units(cells: list[str]) -> bool:
    """Whether a row holds units or a rule. A lone dash is a missing value."""
    return cells != ["-"] and all(_UNIT.fullmatch(cell) for cell in cells if cell)


def _headers(line: str, separator: str | None, other_ways: bool) -> Iterator[list[str]]:
    """The ways to split a header, which numpy.savetxt writes as given, whatever the delimiter."""
    for way in SEPARATORS if other_ways else [separator]:
        cells = _split(line, way)
        if names := [cell for cell in cells if cell and not _UNIT.fullmatch(cell)]:
            yield cells[: _width(cells)] if way == separator else names


def _formats(lines: list[Line], names: Collection[str], separator: str | None) -> Iterator[_Format]:
    """The ways to read the first `lines` with `separator`: without a header, and with each."""
    rows = {n: _split(line, separator) for n, line in lines if not COMMENT.match(line)}
    counts = {n: count_numbers(cells) for n, cells in rows.items()}
    if separator and not any(counts[n] and len(cells) > 1 for n, cells in rows.items()):
        return
    last_width = _width([[], *rows.values()][-1])
    start = next((n for n, cells in rows.items() if _is_data(cells, last_width)), 0)
    first = rows.get(start, [])
    width = _width(first)
    margin = len(first) - _width(first[::-1])  # a spreadsheet's empty columns on the left

    def scored(known: int, at: int, header: list[str], first_line: int) -> _Format:
        size = len(header) or width
        below = [n for n in rows if n >= first_line and counts[n]]
        fitting = [n for n in below if _fits(rows[n], size)]
        # If no row fits, the numbers still pick the separator for the message.
        numbers = sum(2 * counts[n] - len(rows[n][:size]) for n in fitting or below)
        score = (known, len(fitting), numbers, at in rows)
        return _Format(score, at, header, separator, first_line, size)

    if start:
        yield scored(0, 0, [], start)
    expected = {*map(folded, names)}
    above = max((n for n in rows if n < start), default=0)
    # Above rows like 0,5, a title of two words would turn decimals into two columns.
    may_be_decimals = separator == "," and NUMBER.fullmatch(",".join(first[:width]))
    for n, line in lines:
        other_ways = not may_be_decimals or len(expected & {*map(folded, _split(line, None))}) > 1
        for header in _headers(line, separator, other_ways):
            if len(header) + margin == width:
                header = [""] * margin + header
            known = len(expected & {*map(folded, header)})
            # Names that fit no row are a title's words, unless they are most of the line.
            mostly_names = known > max(1, len(header) / 2)
            if known and ((named := scored(known, n, header, n + 1)).score[1] or mostly_names):
                yield named
            elif n < start and len(header) == width and (n == above or n not in rows):
                yield scored(0, n, header, start)


def _reordered(cells: Sequence[str], header: Sequence[str], names: Collection[str]) -> bool | None:
    """Whether `cells` hold the `names` of `header` in other places. None if they lack one."""
    ours, theirs = ([find_columns(line, name) for name in names] for line in (header, cells))
    same_names = any(ours) and [*map(bool, ours)] == [*map(bool, theirs)]
    return ours != theirs if same_names else None


def _best_format(
    path: Path, lines: list[Line], names: Collection[str], separators: Sequence[str | None]
) -> _Format:
    data = [i for i, (_, line) in enumerate(lines[:10_000]) if not COMMENT.match(line)][:100]
    head = lines[: data[-1] + 1 if data else 100]
    formats = [one for separator in separators for one in _formats(head, names, separator)]
    if not formats:
        raise InputError(f"{path} must hold rows of numbers, but has none.")
    best = max(formats, key=lambda one: (one.score, one.header_line))
    for other in formats:
        rival = other.score == best.score and other.header_line < best.header_line
        if rival and _reordered(other.header, best.header, names):
            raise InputError(
                f"{path}: lines {other.header_line} and {best.header_line} could each be the "
                "header, and they disagree. Remove one."
            )
    return best


def read_cells(
    path: Path, names: Collection[str] = (), separators: Sequence[str | None] = SEPARATORS
) -> Cells:
    """Read a table that is split by spaces, commas, semicolons or tabs.

    The header is optional, and may start with #. The `names` that it is expected to hold tell it
    from a title. Titles may stand above it, a row of units below it, and comments anywhere.
    """
    lines = read_lines(path)
    _, _, header, separator, first_line, width = _best_format(path, lines, names, separators)
    rows: dict[int, list[str]] = {}
    for number, line in lines:
        cells = _split(line, separator)
        is_comment = COMMENT.match(line)
        if number < first_line:
            if not is_comment and 1 < width == count_numbers(cells) == _width(cells):
                raise InputError(f"{path}, line {number}: a row of numbers above the header.")
        elif header and not count_numbers(cells) and _reordered(cells, header, names) is not None:
            if rows and _reordered(cells, header, names):  # joined files repeat their header
                raise InputError(f"{path}, line {number}: a second header, in another order.")
        elif is_comment or (not rows and header and _is_units(cells)):
            continue
        elif _fits(cells, width):
            rows[number] = cells[:width]
        else:
            expected = (
                f" under {width} names" if header else f", where line {first_line} has {width}"
            )
            raise InputError(f"{path}, line {number}: {_width(cells)} values{expected}.")
    if not rows:
        raise InputError(f"{path} has no rows under its header.")
    margin = next(i for i in range(width) if any(row[i] for row in (header, *rows.values()) if row))
    return Cells(path, separator, header[margin:], [row[margin:] for row in rows.values()], [*rows])


def read_matrix(path: Path, names: Collection[str] = ()) -> tuple[list[str], np.ndarray]:
    """The header, which may be empty, and the values (n_rows, n_columns) of a table of numbers."""
    cells = read_cells(path, names)
    first = cells.rows[0]
    if len(first) < 2:
        raise InputError(f"{path} must hold two or more columns of numbers.")
    if first == [str(i) for i in range(len(first))]:
        raise InputError(
            f"{path}, line {cells.line_numbers[0]}: these may be the columns' numbers. Name the "
            "columns instead, or write values with a decimal point."
        )
    return cells.header, np.column_stack([cells.numbers(i) for i in range(len(first))])
