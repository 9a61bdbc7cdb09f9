"""Text tables of named columns, and plain lists of numbers."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from skysieve.errors import InputError, suggest
from skysieve.io.cells import COMMENT, Cells, count_numbers, find_columns, read_cells, read_lines
from skysieve.io.memory import InMemory, open_fields

MAX_CATEGORIES = 20
"""A column with no more distinct values than this is categorical."""

_ARRAY_FILE = re.compile(r"\.(npy|npz|h5|hdf5)(:.*)?$", re.I)
_SUMMARY = re.compile(r"(grand )?(totals?|sum|mean|average):?", re.I)


def _is_array(path: Path) -> bool:
    return isinstance(path, InMemory) or bool(_ARRAY_FILE.search(str(path)))


@dataclass(frozen=True)
class Table:
    """The `values` (n_rows, n_names) of the columns asked for."""

    path: Path
    names: Sequence[str]
    values: np.ndarray
    read_unlisted: Callable[[], dict[str, np.ndarray]]

    @cached_property
    def unlisted(self) -> dict[str, np.ndarray]:
        """The other columns, as numbers or words. They are parsed, and checked, only on demand."""
        return self.read_unlisted()

    @cached_property
    def _coded(self) -> list[tuple[str, np.ndarray]]:
        columns = []
        for name, x in self.unlisted.items():
            if x.dtype.kind == "f":
                columns.append((name, x))
            elif len(kinds := np.unique(x)) <= MAX_CATEGORIES:
                columns += [("", x == kind) for kind in kinds[1:]]
        return columns

    @cached_property
    def others(self) -> np.ndarray:
        """The unlisted columns as numbers (n_rows, m), with categorical words dummy-coded."""
        return np.column_stack([np.empty((len(self.values), 0)), *(x for _, x in self._coded)])

    @property
    def other_names(self) -> list[str]:
        """Of `others`. A dummy column's is empty."""
        return [name for name, _ in self._coded]

    def column(self, name: str) -> np.ndarray | None:
        columns = dict(zip(self.names, self.values.T, strict=True)) | self.unlisted
        found = find_columns([*columns], name)
        return [*columns.values()][found[0]] if found else None


def _table(
    path: Path,
    names: Sequence[str],
    header: Sequence[str],
    read_listed: Callable[[int], np.ndarray],
    read_other: Callable[[int], np.ndarray],
) -> Table:
    """Find `names` in `header`. The other columns get a number if they lack a name of their own."""
    listed: list[int] = []
    for name in names:
        if not (found := find_columns(header, name)):
            raise InputError(f"{path} has no column {name!r}. {suggest(name, header)}")
        if len(found) > 1:
            raise InputError(f"{path} has {len(found)} columns called {name!r}.")
        if found[0] in listed:
            raise InputError(f"Two priors name the column {name!r} of {path}.")
        listed += found
    others = {
        name if name and header.count(name) == 1 else f"{name} column {i + 1}".strip(): i
        for i, name in enumerate(header)
        if i not in listed
    }
    values = np.column_stack([read_listed(i) for i in listed])
    return Table(path, names, values, lambda: {name: read_other(i) for name, i in others.items()})


def from_columns(given: InMemory, names: Sequence[str]) -> Table:
    """The columns `names` of a dict of columns, a DataFrame, an astropy Table or a record array."""
    table = given.values
    keys = table.keys() if hasattr(table, "keys") else np.asarray(table).dtype.names
    if keys is None or not len(keys):
        raise InputError(
            f"{given} must map each name to its column. For a 2-D array, add `columns = [...]`."
        )
    header, columns = [*map(str, keys)], [np.atleast_1d(np.asarray(table[key])) for key in keys]
    for name, x in zip(header, columns, strict=True):
        if x.shape != (len(columns[0]),) or not len(x):
            raise InputError(
                f"{given}: each column needs a value for each row, but {name!r} has the shape "
                f"{x.shape}, and {header[0]!r} has {columns[0].shape}."
            )
    masked = [np.ma.is_masked(table[key]) for key in keys]

    def numbers(i: int) -> np.ndarray:
        if columns[i].dtype.kind not in "fiub" or masked[i] or not np.isfinite(columns[i]).all():
            raise InputError(f"{given}: every value of {header[i]!r} must be a finite number.")
        return columns[i].astype(float)

    def numbers_or_words(i: int) -> np.ndarray:
        return numbers(i) if columns[i].dtype.kind in "fiub" else columns[i].astype(str)

    return _table(Path(given), names, header, numbers, numbers_or_words)


def read_labels(path: Path, names: Sequence[str], columns: Sequence[str]) -> Table:
    """The columns `names` of an array (..., n_columns), whose columns are called `columns`."""
    if not _is_array(path):
        raise InputError(f"`columns` is for arrays. The header of {path} must name its columns.")
    array = open_fields(path)
    if len(array.shape) < 2 or array.shape[-1] != len(columns) or array.dtype.kind not in "fiu":
        raise InputError(f"{path} must be numbers (..., {len(columns)}), not {array.shape}.")
    values = np.array(array, dtype=float).reshape(-1, len(columns))
    if not len(values) or not np.isfinite(values).all():
        raise InputError(f"{path} is empty, or has a value that is not finite.")
    return _table(path, names, columns, lambda i: values[:, i], lambda i: values[:, i])


def _numbers_or_words(cells: Cells, column: int) -> np.ndarray:
    try:
        return cells.numbers(column)
    except InputError as error:
        words = np.array([row[column] for row in cells.rows])
        kinds = np.unique(words)
        # Read as words, a nuisance parameter would not be marginalised.
        numeric = count_numbers(re.sub(r"[\s,']", "", kind) for kind in kinds)  # 1 250,5 counts
        if len(kinds) > MAX_CATEGORIES and numeric > len(kinds) / 2:
            raise InputError(
                f"{error} Mend the column, or remove it if it is no parameter."
            ) from None
        return words


def read_table(path: Path, names: Sequence[str]) -> Table:
    """The columns `names` of a text table with a header, in any form that `read_cells` takes."""
    if _is_array(path):
        raise InputError(f"{path} has no header: name its columns, with `columns = [...]`.")
    cells = read_cells(path, names)
    rows = cells.rows
    if not cells.header:
        raise InputError(
            f"{path} needs a header that names each column, such as '# {' '.join(names)}'."
        )
    for i, cell in enumerate(rows[-1]):
        if _SUMMARY.fullmatch(cell) and len(rows) > 2 and [r[i] for r in rows].count(cell) == 1:
            line = cells.line_numbers[-1]
            raise InputError(f"{path}, line {line}: {cell!r} is no simulation. Remove it.")
    return _table(path, names, cells.header, cells.numbers, partial(_numbers_or_words, cells))


def _without_index(cells: Cells) -> Cells:
    """Two comma-separated columns as one: "index,value" from pandas or R, or decimal commas."""
    if cells.rows[0] == ["", "0"]:  # pandas' header for a series without a name
        cells = Cells(cells.path, ",", cells.rows[0], cells.rows[1:], cells.line_numbers[1:])
    index = [row[0] for row in cells.rows[:100]]
    counts = any(index == [str(start + i) for i in range(len(index))] for start in (0, 1))
    if counts and cells.header[:1] == [""]:
        return replace(cells, header=[], rows=[row[1:] for row in cells.rows])
    if counts or cells.header:
        raise InputError(
            f"{cells.path} may have two columns, or decimal commas. Keep one, with decimal points."
        )
    return read_cells(cells.path, separators=[None])


def read_numbers(path: Path, nan: bool = False) -> np.ndarray:
    """A list of numbers: a 1-D array file, or text with one column or one row, titled or not."""
    if _is_array(path):
        array = open_fields(path)
        if array.dtype.kind not in "fiu" or array.size != max(array.shape, default=1):
            raise InputError(f"{path} must hold a list of numbers, not shape {array.shape}.")
        return np.asarray(array, dtype=float).ravel()
    cells = read_cells(path)
    if len(cells.rows) == 1:
        column = [[cell] for cell in cells.rows[0]]
        cells = Cells(path, None, [], column, cells.line_numbers * len(column))
    elif cells.separator == "," and len(cells.rows[0]) == 2:
        cells = _without_index(cells)
    if len(cells.rows[0]) > 1:
        raise InputError(f"{path} must hold one column or one row of numbers.")
    return cells.numbers(0, nan)


def read_names(path: Path, lengths: Sequence[int]) -> np.ndarray:
    """A list of labels. The first is a title if that leaves one of the expected `lengths`."""
    if _is_array(path):
        return np.asarray(open_fields(path)).ravel()
    lines = [line.strip() for _, line in read_lines(path) if not COMMENT.match(line)]
    if len(lines) <= 2:
        lines = re.split(r"[\s,;]+", lines[-1]) if lines else []
    lines = lines[len(lines) not in lengths and len(lines) - 1 in lengths :]
    if lines and re.match(r"\W*\d+\W*[,;\s]\W*\w", lines[0]):
        return read_numbers(path)  # it takes off an index, and refuses other second columns
    return np.array(lines)
