"""Text tables of named columns, and plain lists of numbers."""

import csv
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from skysieve.data.arrays import open_array
from skysieve.errors import InputError, suggest

MAX_BYTES = 2**28
MAX_CATEGORIES = 20
"""A column with no more distinct values than this labels kinds, not single rows."""

SEPARATORS = (";", "\t", ",", None)
"""None is any run of white space."""

_NUMBER = re.compile(r"[+-]?((\d+[.,]?\d*|[.,]\d+)([ed][+-]?\d+)?|nan|inf|infinity)", re.I | re.A)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_COMMENT = re.compile(r"\s*#(?!N/A|DIV/0|NUM!|VALUE!|REF!)")  # those are spreadsheets' errors
_UNIT = re.compile(r"\[.*\]|\(.*\)|-{3,}|={3,}")
_ARRAY_FILE = re.compile(r"\.(npy|npz|h5|hdf5)(:.*)?$", re.I)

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


def _lines(path: Path) -> list[Line]:
    """Numbered lines, without the empty rows that spreadsheets leave."""
    lines = enumerate(read_text(path).replace("\N{MINUS SIGN}", "-").split("\n"), 1)
    return [(number, line) for number, line in lines if re.search(r'[^\s,;"]', line)]


def _split(line: str, separator: str | None) -> list[str]:
    """A line's cells, without a closing comment."""
    line = re.split(r"(?<=[^,;\t]) +# ", line, maxsplit=1)[0]
    if separator is None:
        return [quoted or bare for quoted, bare in re.findall(r'"([^"]*)"|(\S+)', line)]
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        cells = [line]
    return [cell.strip() for cell in cells]


def _numbers(cells: Sequence[Line], where: str) -> np.ndarray:
    """One column's values. `where` names the file and column, with {} for the line."""
    texts = [cell for _, cell in cells]
    # "1,234" is a decimal only in a column where some other value cannot be thousands.
    ambiguous = all(_THOUSANDS.fullmatch(t) for t in texts if "," in t) or "." in "".join(texts)
    values = np.empty(len(cells))
    for i, (line, cell) in enumerate(cells):
        plain = cell.lower().replace(",", ".").replace("d", "e")
        values[i] = float(plain) if _NUMBER.fullmatch(cell) else math.nan
        place = f"{where.replace('{}', str(line), 1)}: {cell[:40]!r}"
        if not math.isfinite(values[i]):
            raise InputError(f"{place} is not a finite number.")
        if ambiguous and "," in cell:
            raise InputError(
                f"{place} may have a decimal comma or a thousands separator. Use a decimal point."
            )
    return values


def _matches(header: Sequence[str], name: str) -> list[int]:
    """The columns called `name`, or failing that those that differ in letter case alone."""
    exact = [i for i, cell in enumerate(header) if cell == name]
    return exact or [i for i, cell in enumerate(header) if cell.casefold() == name.casefold()]


@dataclass(frozen=True)
class _Reading:
    """One guess at which line is the header, and at what separates the cells."""

    at: int
    header: list[str]
    separator: str | None
    columns: list[list[int]]
    merit: tuple[int, int, bool]


def _readings(lines: Sequence[Line], names: Sequence[str]) -> list[_Reading]:
    data = [(i, line) for i, (_, line) in enumerate(lines) if not _COMMENT.match(line)]
    rows = {s: [(i, _split(line, s)) for i, line in data[:100]] for s in SEPARATORS}
    end = data[:50][-1][0] + 1 if data else len(lines)
    readings = []
    for at, (_, line) in enumerate(lines[:end]):
        commented = bool(_COMMENT.match(line))
        for separator in SEPARATORS:
            # numpy.savetxt leaves the header as it was given, whatever the delimiter.
            for way in SEPARATORS if commented else (separator,):
                header = _split(line.lstrip().lstrip("#") if commented else line, way)
                while header and not header[-1]:
                    header.pop()
                if not header or any(map(_NUMBER.fullmatch, header)):
                    continue
                columns = [_matches(header, name) for name in names]
                agreeing = sum(
                    sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)
                    for i, cells in rows[separator]
                    if i > at and len(cells) >= len(header) and not any(cells[len(header) :])
                )
                merit = (sum(map(bool, columns)), agreeing, not commented)
                readings.append(_Reading(at, header, separator, columns, merit))
    return readings


def _choose(path: Path, lines: Sequence[Line], names: Sequence[str]) -> _Reading:
    """The reading that finds most of `names`, and then most numbers below them."""
    readings = _readings(lines, names)
    best = max(readings, key=lambda reading: reading.merit, default=None)
    if best is None or not any(best.merit[:2]):
        raise InputError(
            f"{path} needs a header that names each column, such as '# {' '.join(names)}'."
        )
    for name, found in zip(names, best.columns, strict=True):
        if not found:
            raise InputError(f"{path} has no column {name!r}. {suggest(name, best.header)}")
        if len(found) > 1:
            raise InputError(f"{path} has {len(found)} columns called {name!r}.")
        if best.columns.count(found) > 1:
            raise InputError(f"Two priors name the column {name!r} of {path}.")
    for other in readings:
        if other.merit == best.merit and other.at != best.at and other.columns != best.columns:
            raise InputError(
                f"{path}: lines {lines[best.at][0]} and {lines[other.at][0]} could each be the "
                "header, and they disagree. Remove one."
            )
    return best


@dataclass(frozen=True)
class Table:
    """The columns asked for (n_rows, n_names), and the others as numbers."""

    path: Path
    values: np.ndarray
    others: np.ndarray


def read_labels(path: Path, names: Sequence[str], columns: Sequence[str]) -> Table:
    """The columns `names` of an array (..., n_columns), whose columns are called `columns`."""
    if not _ARRAY_FILE.search(path.name):
        raise InputError(f"`columns` is for arrays. The header of {path} must name its columns.")
    array = open_array(path)
    if len(array.shape) < 2 or array.shape[-1] != len(columns) or array.dtype.kind not in "fiu":
        raise InputError(f"{path} must be numbers (..., {len(columns)}), not {array.shape}.")
    values = np.array(array, dtype=float).reshape(-1, len(columns))
    if not len(values) or not np.isfinite(values).all():
        raise InputError(f"{path} is empty, or has a value that is not finite.")
    for name in names:
        if list(columns).count(name) != 1:
            raise InputError(f"`columns` must list {name!r} once. {suggest(name, columns)}")
    chosen = [columns.index(name) for name in names]
    return Table(path, values[:, chosen], np.delete(values, chosen, 1))


def read_table(path: Path, names: Sequence[str]) -> Table:
    """The columns `names` of a table split by spaces, commas, semicolons or tabs.

    The header is plain or starts with `#`. Titles may stand above it, and comments anywhere.
    """
    if _ARRAY_FILE.search(path.name):
        raise InputError(f"{path} has no header: name its columns, with `columns = [...]`.")
    lines = _lines(path)
    reading = _choose(path, lines, names)
    width, rows = len(reading.header), list[tuple[int, list[str]]]()
    for number, line in lines[reading.at + 1 :]:
        cells = _split(
            line.lstrip().lstrip("#") if _COMMENT.match(line) else line, reading.separator
        )
        if all(_matches(cells, name) for name in names):  # joined files repeat their header
            if [_matches(cells, name) for name in names] != reading.columns and rows:
                raise InputError(f"{path}, line {number}: a second header, in another order.")
        elif _COMMENT.match(line) or (not rows and all(_UNIT.fullmatch(c) for c in cells if c)):
            continue
        elif len(cells) < width or any(cells[width:]):
            raise InputError(f"{path}, line {number}: {len(cells)} values under {width} names.")
        else:
            rows.append((number, cells[:width]))
    if not rows:
        raise InputError(f"{path} has no rows under its header.")
    columns = [
        _numbers([(n, cells[i]) for n, cells in rows], f"{path}, line {{}}, column {name!r}")
        for name, (i,) in zip(names, reading.columns, strict=True)
    ]
    others = [np.empty((len(rows), 0))]
    for i in (i for i in range(width) if [i] not in reading.columns):
        try:
            others.append(_numbers([(n, cells[i]) for n, cells in rows], "")[:, None])
        except InputError:  # words: a column for each kind but the first
            words = np.array([cells[i] for _, cells in rows])
            if len(kinds := np.unique(words)) <= MAX_CATEGORIES:
                others.append((words[:, None] == kinds[1:]).astype(float))
    return Table(path, np.stack(columns, axis=1), np.hstack(others))


def read_numbers(path: Path) -> np.ndarray:
    """A list of numbers: a 1-D array file, or text with one column or one row, titled or not."""
    if _ARRAY_FILE.search(str(path)):
        array = open_array(path)
        if array.dtype.kind not in "fiu" or array.size != max(array.shape, default=1):
            raise InputError(f"{path} must hold a list of numbers, not shape {array.shape}.")
        return np.asarray(array, dtype=float).ravel()
    lines = [(n, line.strip().rstrip(",;")) for n, line in _lines(path) if not _COMMENT.match(line)]
    while lines and not _NUMBER.fullmatch(re.split(r'[\s;,"]', lines[0][1].lstrip('"'))[0]):
        del lines[0]
    cells = [(n, cell) for n, line in lines for cell in _split(line.replace(";", " "), None)]
    if len(lines) > 1 and len(cells) > len(lines):
        raise InputError(f"{path} must hold one column or one row of numbers.")
    if len(lines) == 1 and (len(cells) == 1 or cells[0][1].endswith(",")):
        cells = [(lines[0][0], cell) for cell in _split(lines[0][1], ",")]
    return _numbers(cells, f"{path}, line {{}}")


def read_matrix(path: Path) -> tuple[list[str], np.ndarray]:
    """A table of numbers alone: its header, which is empty if it has none, and its rows."""

    def is_numeric(cells: list[str]) -> bool:
        return len(cells) > 1 and all(map(_NUMBER.fullmatch, cells))

    def is_data(cells: list[str]) -> bool:
        """A row with one bad cell is a fault to report, and not a title."""
        numbered = len(cells) > 1 and all(cell.isdigit() for cell in cells[1:])
        rest = len(cells) > 1 and all(map(_NUMBER.fullmatch, cells[1:])) and not numbered
        return rest or (len(cells) > 1 and bool(_NUMBER.fullmatch(cells[0])))

    def cells_of(line: str, separator: str | None) -> list[str]:
        return _split(line.rstrip(",;\t\r "), separator)

    lines = _lines(path)
    data = [(n, line) for n, line in lines if not _COMMENT.match(line)]
    counts = {s: sum(is_numeric(cells_of(line, s)) for _, line in data[:100]) for s in SEPARATORS}
    separator = max(counts, key=lambda s: counts[s])
    rows = [(n, cells_of(line, separator)) for n, line in data]
    while rows and not is_data(rows[0][1]):
        del rows[0]
    if not rows:
        raise InputError(f"{path} must hold two or more columns of numbers.")
    width = len(rows[0][1])
    if rows[0][1] == [str(i) for i in range(width)]:
        raise InputError(
            f"{path}, line {rows[0][0]}: these may be the columns' numbers. Name the columns "
            "instead, or write values with a decimal point."
        )
    for number, cells in rows:
        if len(cells) != width:
            raise InputError(f"{path}, line {number}: {len(cells)} values, after rows of {width}.")
    above = [line.lstrip().lstrip("#") for n, line in lines if n < rows[0][0]]
    headers = [cells_of(line, way) for line in above[::-1] for way in SEPARATORS]
    named = (h for h in headers if len(h) == width and not all(map(_UNIT.fullmatch, h)))
    columns = [
        _numbers([(n, cells[i]) for n, cells in rows], f"{path}, line {{}}") for i in range(width)
    ]
    return next(named, []), np.column_stack(columns)
