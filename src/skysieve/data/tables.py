"""Text tables of named columns, and plain lists of numbers."""

import csv
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from skysieve.data.fields import open_array
from skysieve.errors import InputError, suggest

MAX_BYTES = 2**28
_NUMBER = re.compile(r"[+-]?((\d+[.,]?\d*|[.,]\d+)([ed][+-]?\d+)?|nan|inf|infinity)", re.I | re.A)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_WORD = re.compile(r'"([^"]*)"|(\S+)')


def read_text(path: Path) -> str:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MB for text files.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


@dataclass(frozen=True)
class Table:
    """Cells as text, each row with its line number. Only the columns asked for must be numbers."""

    path: Path
    names: list[str]
    rows: list[list[str]]
    lines: list[int]

    def __len__(self) -> int:
        return len(self.rows)

    def index(self, name: str) -> int:
        """The column called `name`, or failing that the one that differs in letter case alone."""
        found = [i for i, other in enumerate(self.names) if other == name]
        found = found or [i for i, n in enumerate(self.names) if n.casefold() == name.casefold()]
        if len(found) > 1:
            raise InputError(f"{self.path} has {len(found)} columns called {name!r}.")
        if not found:
            raise InputError(f"{self.path} has no column {name!r}. {suggest(name, self.names)}")
        return found[0]

    def columns(self, names: Sequence[str]) -> np.ndarray:
        """The named columns (n_rows, len(names))."""
        indices = [self.index(name) for name in names]
        for name, index in zip(names, indices, strict=True):
            if indices.count(index) > 1:
                raise InputError(f"Two priors name the column {name!r} of {self.path}.")
        return np.stack([self.numbers(i) for i in indices], axis=1)

    def numbers(self, index: int) -> np.ndarray:
        cells = [row[index] for row in self.rows]
        commas = [cell for cell in cells if "," in cell]
        # "1,234" is a decimal only in a column where some other value cannot be thousands.
        ambiguous = all(map(_THOUSANDS.fullmatch, commas)) or any("." in cell for cell in cells)
        values = np.empty(len(cells))
        for i, cell in enumerate(cells):
            text = cell.replace(",", ".").lower().replace("d", "e")
            values[i] = float(text) if _NUMBER.fullmatch(cell) else math.nan
            if not math.isfinite(values[i]) or (ambiguous and "," in cell):
                fault = "is not a finite number"
                if math.isfinite(values[i]):
                    fault = (
                        "may have a decimal comma or a thousands separator; write it with a point"
                    )
                raise InputError(
                    f"{self.path}, line {self.lines[i]}, column {self.names[index]!r}: "
                    f"{cell[:40]!r} {fault}."
                )
        return values


def _split(line: str, separator: str | None) -> list[str]:
    """A line's cells. A separator of None is any run of white space."""
    if separator is None:
        return [quoted or bare for quoted, bare in _WORD.findall(line)]
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return [line]
    return [cell.strip() for cell in cells]


def _numeric(cells: Sequence[str]) -> int:
    return sum(_NUMBER.fullmatch(cell) is not None for cell in cells)


def _lines(path: Path) -> list[tuple[int, str]]:
    """Numbered lines, without the empty rows that spreadsheets leave."""
    lines = enumerate(read_text(path).replace("\N{MINUS SIGN}", "-").split("\n"), 1)
    return [(number, line) for number, line in lines if re.search(r'[^\s,;"]', line)]


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith("#") and not line.lstrip().startswith(("#N/A", "#DIV", "#NUM"))


def _uncommented(line: str) -> str:
    return re.split(r"(?<=[^,;\t])\s#\s", line, maxsplit=1)[0]


def read_table(path: Path) -> Table:
    """A table split by spaces, commas, semicolons or tabs, under a plain or `#` header.

    The separator is the one under which the most rows agree with a header. Titles and comments
    may stand above the header, and comments among the rows.
    """
    lines = _lines(path)
    if path.suffix.lower() in (".npy", ".npz", ".h5", ".hdf5") or not lines:
        raise InputError(f"{path} must be a text table with a header and a row per simulation.")
    readings = [(_header(lines[:500], s), s) for s in (";", "\t", ",", None)]
    (agreeing, start, names), separator = max(readings, key=lambda reading: reading[0][0])
    if not agreeing[0]:
        raise InputError(
            f"{path} needs a header with one name for each column, above its rows of numbers, "
            "such as '# Omega_m sigma_8'."
        )
    rows, numbers = [], []
    for number, line in lines[start:]:
        cells = _split(_uncommented(line), separator)
        if _is_comment(line) or cells[: len(names)] == names:  # a header repeats in joined files
            continue
        if len(cells) < len(names) or any(cells[len(names) :]):
            raise InputError(
                f"{path}, line {number}: {len(cells)} values under {len(names)} column names."
            )
        rows.append(cells[: len(names)])
        numbers.append(number)
    return Table(path, names, rows, numbers)


def _trimmed(cells: list[str]) -> list[str]:
    filled = [i for i, cell in enumerate(cells) if cell]
    return cells[: filled[-1] + 1] if filled else []


def _header(
    lines: Sequence[tuple[int, str]], separator: str | None
) -> tuple[tuple[int, int], int, list[str]]:
    """How well `separator` reads the table, the index of the first row, and the column names."""
    cells = [_trimmed(_split(_uncommented(line), separator)) for _, line in lines]
    data = [i for i, (_, line) in enumerate(lines) if not _is_comment(line) and _numeric(cells[i])]
    if not data:
        return (0, 0), 0, []
    widths = [len(cells[i]) for i in data]
    width = max(set(widths), key=widths.count)
    typical = sorted(_numeric(cells[i]) for i in data)[len(data) // 2]
    first = next(i for i in data if len(cells[i]) == width and 2 * _numeric(cells[i]) >= typical)
    # A plain header wins over comments. Of several, the first names; the next may give units.
    above = [(_is_comment(line), line.lstrip(" #")) for _, line in lines[:first]]
    candidates = [
        (commented, i, names)
        for i, (commented, line) in enumerate(above)
        for way in ({separator, None} if commented else {separator})
        if len(names := _trimmed(_split(line, way))) == width and not _numeric(names)
    ]
    if not candidates:
        return (0, 0), 0, []
    _, at, names = min(candidates, key=lambda c: (c[0], _looks_like_units(c[2]), -c[1]))
    # Anything with a number between the header and the first whole row is a broken row.
    start = next(i for i in data if i > at)
    return (widths.count(width), width), start, names


def _looks_like_units(cells: Sequence[str]) -> bool:
    return all(re.fullmatch(r"\[.*\]|\(.*\)|[-=]*", cell) for cell in cells)


def read_numbers(path: Path) -> np.ndarray:
    """A list of numbers: a 1-D array file, or text with one column or one row, header or not."""
    if re.search(r"\.(npy|npz|h5|hdf5)(:.*)?$", str(path), re.IGNORECASE):
        array = open_array(path)
        if array.dtype.kind not in "fiu" or array.size != max(array.shape, default=1):
            raise InputError(f"{path} must hold a list of numbers, not shape {array.shape}.")
        return np.asarray(array, dtype=float).ravel()
    lines = [(n, _uncommented(line)) for n, line in _lines(path) if not _is_comment(line)]
    lines = [(n, line.strip(' \t,;"')) for n, line in lines]
    while lines and not _NUMBER.fullmatch(re.split(r"[\s;,]", lines[0][1])[0]):
        lines.pop(0)
    if len(lines) == 1:
        number, line = lines[0]
        separator = next((s for s in ";\t" if s in line), None if "." not in line else ",")
        cells = _split(line, separator if separator and separator in line else None)
        lines = [(number, cell) for cell in (cells if len(cells) > 1 else _split(line, ","))]
    elif any(re.search(r"[\s;]", line) for _, line in lines):
        raise InputError(f"{path} must hold one column or one row of numbers.")
    return Table(path, ["scale"], [[cell] for _, cell in lines], [n for n, _ in lines]).numbers(0)
