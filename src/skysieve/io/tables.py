"""Text tables of named columns, and plain lists of numbers."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from skysieve.errors import InputError, suggest
from skysieve.io.arrays import open_array
from skysieve.io.cells import (
    COMMENT,
    NUMBER,
    SEPARATORS,
    SPREADSHEET_ERROR,
    UNIT,
    Line,
    Row,
    count_numbers,
    folded,
    has_decimal_commas,
    numbers,
    read_lines,
    split,
    trimmed,
    uncommented,
)

MAX_CATEGORIES = 20
"""A column with no more distinct values than this labels kinds, not single rows."""

_ARRAY_FILE = re.compile(r"\.(npy|npz|h5|hdf5)(:.*)?$", re.I)
_SUMMARY = re.compile(r"(grand )?(totals?|sum|mean|average):?", re.I)
_MISTYPED = re.compile(r"[+-]?(\.?\d|[OlI][\d.])[\d.]*([^\s\d.][\d.]*)?")
"""A number with one stray character, such as 1O23."""
_GAP = re.compile(rf"{SPREADSHEET_ERROR}.*|n/?a|null|none|[-?]", re.I)
"""What stands where a number was meant to be, and so is no title."""


def _matches(header: Sequence[str], name: str) -> list[int]:
    """The columns called `name`, or else those that differ in case, spacing or a unit alone."""
    for form in (str, str.casefold, folded):
        if found := [i for i, cell in enumerate(header) if cell and form(cell) == form(name)]:
            break
    return found


@dataclass(frozen=True)
class _Reading:
    """One guess at which line is the header, and at what separates the cells."""

    at: int
    header: list[str]
    separator: str | None
    columns: list[list[int]]
    merit: tuple[int, int, bool]
    numbers: int
    """In rows of any length. It picks the separator for a message where no row fits."""


def _readings(lines: Sequence[Line], names: Sequence[str]) -> list[_Reading]:
    data = [(i, line) for i, (_, line) in enumerate(lines) if not COMMENT.match(line)]
    rows = {s: [(i, split(line, s)) for i, line in data[:100]] for s in SEPARATORS}
    totals = {s: sum(count_numbers(cells) for _, cells in rows[s]) for s in SEPARATORS}
    end = data[:50][-1][0] + 1 if data else len(lines)
    readings = []
    for at, (_, line) in enumerate(lines[:end]):
        commented = bool(COMMENT.match(line))
        for separator in SEPARATORS:
            # numpy.savetxt leaves the header as it was given, whatever the delimiter.
            for way in SEPARATORS if commented else (separator,):
                header = trimmed(split(uncommented(line), way))
                if not header or any(map(NUMBER.fullmatch, header)):
                    continue
                columns = [_matches(header, name) for name in names]
                agreeing = sum(
                    count_numbers(cells)
                    for i, cells in rows[separator]
                    if i > at and len(cells) >= len(header) and not any(cells[len(header) :])
                )
                merit = (sum(map(bool, columns)), agreeing, not commented)
                readings.append(_Reading(at, header, separator, columns, merit, totals[separator]))
    return readings


def _choose(path: Path, lines: Sequence[Line], names: Sequence[str]) -> _Reading:
    """The reading that finds most of `names`, and then most numbers below them."""
    readings = _readings(lines, names)
    best = max(readings, key=lambda reading: (reading.merit, reading.numbers), default=None)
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
    """The `values` (n_rows, n_names) of the columns asked for."""

    path: Path
    names: Sequence[str]
    values: np.ndarray
    read_unlisted: Callable[[], dict[str, np.ndarray]]

    @cached_property
    def unlisted(self) -> dict[str, np.ndarray]:
        """The other columns, of numbers or words. A fault in them matters only to those who ask."""
        return self.read_unlisted()

    @cached_property
    def others(self) -> np.ndarray:
        """Those as numbers (n_rows, m). Words give a column for each kind but the first, if few."""
        columns = [np.empty((len(self.values), 0))]
        for x in self.unlisted.values():
            if x.dtype.kind == "f":
                columns.append(x[:, None])
            elif len(kinds := np.unique(x)) <= MAX_CATEGORIES:
                columns.append(x[:, None] == kinds[1:])
        return np.hstack(columns)

    def column(self, name: str) -> np.ndarray | None:
        columns = dict(zip(self.names, self.values.T, strict=True)) | self.unlisted
        found = _matches([*columns], name)
        return [*columns.values()][found[0]] if found else None


def _unlisted(
    header: Sequence[str], read: Callable[[int], np.ndarray], listed: Sequence[int]
) -> dict[str, np.ndarray]:
    """The columns that are not `listed`, by name. Those with none of their own get a number."""
    return {
        name if name and header.count(name) == 1 else f"{name} column {i + 1}".strip(): read(i)
        for i, name in enumerate(header)
        if i not in listed
    }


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
    return Table(
        path, names, values[:, chosen], lambda: _unlisted(columns, lambda i: values[:, i], chosen)
    )


def _rows(path: Path, lines: Sequence[Line], reading: _Reading, names: Sequence[str]) -> list[Row]:
    width, rows = len(reading.header), list[Row]()
    for number, line in lines[reading.at + 1 :]:
        cells = split(uncommented(line), reading.separator)
        if all(_matches(cells, name) for name in names):  # joined files repeat their header
            if [_matches(cells, name) for name in names] != reading.columns and rows:
                raise InputError(f"{path}, line {number}: a second header, in another order.")
        elif COMMENT.match(line) or (not rows and all(UNIT.fullmatch(c) for c in cells if c)):
            continue
        elif len(cells) < width or any(cells[width:]):
            raise InputError(f"{path}, line {number}: {len(cells)} values under {width} names.")
        else:
            rows.append((number, cells[:width]))
    if not rows:
        raise InputError(f"{path} has no rows under its header.")
    for i, cell in enumerate(rows[-1][1]):
        if _SUMMARY.fullmatch(cell) and len(rows) > 2 and [c[i] for _, c in rows].count(cell) == 1:
            raise InputError(f"{path}, line {rows[-1][0]}: {cell!r} is no simulation. Remove it.")
    return rows


def _other(cells: Sequence[Line], where: str, commas: bool) -> np.ndarray:
    """A column that was not asked for, as numbers or else as words."""
    try:
        return numbers(cells, where, commas)
    except InputError as error:
        words = np.array([cell for _, cell in cells])
        kinds = np.unique(words)
        # Read as words, a nuisance would go unmarginalised.
        if len(kinds) > MAX_CATEGORIES and count_numbers(kinds) > len(kinds) / 2:
            raise InputError(
                f"{error} Mend the column, or remove it if it is no parameter."
            ) from None
        return words


def read_table(path: Path, names: Sequence[str]) -> Table:
    """The columns `names` of a table split by spaces, commas, semicolons or tabs.

    The header is plain or starts with `#`. Titles may stand above it, and comments anywhere.
    """
    if _ARRAY_FILE.search(path.name):
        raise InputError(f"{path} has no header: name its columns, with `columns = [...]`.")
    lines = read_lines(path)
    reading = _choose(path, lines, names)
    rows = _rows(path, lines, reading, names)
    commas = has_decimal_commas(cell for _, cells in rows for cell in cells)

    def column(i: int) -> tuple[list[Line], str, bool]:
        where = f"{path}, line {{}}, column {reading.header[i]!r}"
        return [(n, cells[i]) for n, cells in rows], where, commas

    listed = [i for (i,) in reading.columns]
    values = np.column_stack([numbers(*column(i)) for i in listed])
    return Table(
        path, names, values, lambda: _unlisted(reading.header, lambda i: _other(*column(i)), listed)
    )


def _without_index(path: Path, title: str, lines: list[Line]) -> list[Line]:
    """Lines like 0,5 are decimals, unless they are rows "index,value", as pandas and R write."""
    pairs = [split(line, ",") for _, line in lines[:100]]
    if len(lines) < 2 or any(len(pair) != 2 for pair in pairs):
        return lines
    heads, index = trimmed(split(title, ",")), [first for first, _ in pairs]
    counts = any(index == [str(start + i) for i in range(len(index))] for start in (0, 1))
    if counts and len(heads) == 2 and not heads[0]:
        return [(n, line.partition(",")[2]) for n, line in lines]
    if counts or len(heads) == 2:
        raise InputError(
            f"{path} may have two columns, or decimal commas. Keep one, with decimal points."
        )
    return lines


def _listed(path: Path) -> list[Line]:
    """The cells of one column or one row, below any titles."""

    def starts(line: str) -> bool:
        word = re.split(r'[\s;,"]', line.lstrip('"'))[0]
        return bool(NUMBER.fullmatch(word) or _GAP.fullmatch(line))

    every = [(n, line.strip().rstrip(",;")) for n, line in read_lines(path)]
    lines = [(n, line) for n, line in every if not COMMENT.match(line)]
    if lines and lines[-1][1][:1] in (",", ";"):  # the list is in a spreadsheet's later column
        lines = [(n, line.lstrip(",; ")) for n, line in lines]
    start = next((i for i, (_, line) in enumerate(lines) if starts(line)), None)
    if start is None:
        raise InputError(f"{path} must hold one column or one row of numbers, but has none.")
    if start and _MISTYPED.fullmatch(lines[start - 1][1]):
        start -= 1  # a fault to report, and not a title
    lines = _without_index(path, lines[start - 1][1] if start else "", lines[start:])
    cells = [(n, cell) for n, line in lines for cell in split(line.replace(";", " "), None)]
    if len(lines) > 1 and len(cells) > len(lines):
        raise InputError(f"{path} must hold one column or one row of numbers.")
    if len(lines) == 1 and (len(cells) == 1 or cells[0][1].endswith(",")):
        return [(lines[0][0], cell) for cell in split(lines[0][1], ",")]
    return cells


def read_numbers(path: Path, nan: bool = False) -> np.ndarray:
    """A list of numbers: a 1-D array file, or text with one column or one row, titled or not."""
    if _ARRAY_FILE.search(str(path)):
        array = open_array(path)
        if array.dtype.kind not in "fiu" or array.size != max(array.shape, default=1):
            raise InputError(f"{path} must hold a list of numbers, not shape {array.shape}.")
        return np.asarray(array, dtype=float).ravel()
    cells = _listed(path)
    return numbers(cells, f"{path}, line {{}}", has_decimal_commas(c for _, c in cells), nan)


def read_names(path: Path, lengths: Sequence[int]) -> np.ndarray:
    """A list of labels, numbers or words. A title is told by the `lengths` that are expected."""
    if _ARRAY_FILE.search(str(path)):
        return np.asarray(open_array(path)).ravel()
    lines = [line.strip() for _, line in read_lines(path) if not COMMENT.match(line)]
    if len(lines) <= 2:
        lines = re.split(r"[\s,;]+", lines[-1]) if lines else []
    lines = lines[len(lines) not in lengths and len(lines) - 1 in lengths :]
    if lines and re.match(r"\W*\d+\W*[,;\s]\W*\w", lines[0]):
        return read_numbers(path)  # it takes off an index, and refuses other second columns
    return np.array(lines)
