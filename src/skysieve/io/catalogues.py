"""Galaxy tables in FITS, HDF5 and Parquet files, read a chunk at a time."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from skysieve.errors import InputError, suggest
from skysieve.io.arrays import files_of
from skysieve.io.hdf5 import open_hdf5
from skysieve.io.opening import FITS, HDF5, fits_tables, open_fits, reading
from skysieve.progress import console

CHUNK = 2**20
MAPS_VERSION = "MAPSVER", 2
"""The card in the primary header of the output of `skysieve maps`. Version 1 had none."""

Columns = dict[str, np.ndarray]


def _find(path: Path, name: str, known: Iterable[str]) -> str:
    known = list(known)
    found = [k for k in known if k == name] or [k for k in known if k.lower() == name.lower()]
    if len(found) != 1:
        raise InputError(f"{path} has no column {name!r}. {suggest(name, known)}")
    return found[0]


def _fits(path: Path, names: Sequence[str]) -> Iterator[list[np.ndarray]]:
    with open_fits(path) as file:
        tables = fits_tables(file)
        fitting = [t for t in tables if names[0].lower() in map(str.lower, t.columns.names)]
        if len(fitting) > 1:
            raise InputError(f"{path} has {len(fitting)} tables with a column {names[0]!r}.")
        table = (fitting or tables)[0]
        names = [_find(path, name, table.columns.names) for name in names]
        for start in range(0, len(table.data), CHUNK):
            rows = table.data[start : start + CHUNK]
            yield [np.array(rows[name]) for name in names]


def _hdf5_column(path: Path, file: Any, name: str) -> Any:
    """A dataset by its path, or by its name alone, or a field of a compound one."""
    if isinstance(found := file.get(name), h5py.Dataset):
        return found
    columns: dict[str, Any] = {}

    def visit(key: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset):
            fields = {f"{key}/{field}": item.fields(field) for field in item.dtype.names or ()}
            columns.update(fields or {key: item})

    file.visititems(visit)
    ending = [key for key in columns if f"/{key}".lower().endswith(f"/{name}".lower())]
    if len(ending) > 1:
        raise InputError(f"{path} has several columns {name!r}: write one of {ending[:4]}.")
    return columns[ending[0] if ending else _find(path, name, columns)]


def _hdf5(path: Path, names: Sequence[str]) -> Iterator[list[np.ndarray]]:
    with open_hdf5(path) as file:
        columns = [_hdf5_column(path, file, name) for name in names]
        if any(isinstance(column, h5py.Dataset) and not column.shape for column in columns):
            raise InputError(f"In {path}, one of {', '.join(names)} is a single number.")
        if len({len(column) for column in columns}) > 1:
            raise InputError(f"In {path}, the columns {', '.join(names)} differ in length.")
        for start in range(0, len(columns[0]), CHUNK):
            yield [column[start : start + CHUNK] for column in columns]


def _parquet(path: Path, names: Sequence[str]) -> Iterator[list[np.ndarray]]:
    import pyarrow.parquet  # slow to import

    def values(column: Any) -> np.ndarray:
        if not hasattr(column, "flatten"):
            return np.asarray(column.to_numpy(zero_copy_only=False))
        return values(column.flatten()).reshape(len(column), -1)

    with reading(path, pyarrow.ArrowException):
        file = pyarrow.parquet.ParquetFile(path)
        names = [_find(path, name, file.schema_arrow.names) for name in names]
        for batch in file.iter_batches(CHUNK, columns=sorted(set(names))):
            yield [values(batch[name]) for name in names]


def read_flat(path: Path) -> np.ndarray:
    """Every value of a Parquet table, row by row, without the index that pandas may store."""
    import pyarrow.parquet  # slow to import

    with reading(path, pyarrow.ArrowException):
        table = pyarrow.parquet.read_table(path)
    index = (table.schema.pandas_metadata or {}).get("index_columns", [])
    if not (columns := [table[n].to_numpy() for n in table.column_names if n not in index]):
        raise InputError(f"{path} has no columns.")
    return np.column_stack(columns).ravel()


READERS = (
    dict.fromkeys(FITS, _fits)
    | dict.fromkeys(HDF5, _hdf5)
    | dict.fromkeys((".parquet", ".pq"), _parquet)
)


def read_chunks(pattern: Path, **columns: str) -> Iterator[Columns]:
    """The `columns` as float64, under their keywords. "NAME[2]" is an entry of a vector column."""
    parsed = [re.fullmatch(r"(.*?)(?:\[(\d+)\])?", name, re.S) for name in columns.values()]
    wanted = [(match[1], match[2]) for match in parsed if match]
    names = list(dict.fromkeys(name for name, _ in wanted))
    for path in files_of(pattern, any_order=True):
        if path.suffix.lower() not in READERS:
            raise InputError(f"Cannot read {path}: a catalogue is a FITS, HDF5 or Parquet file.")
        for arrays in READERS[path.suffix.lower()](path, names):
            chunk = {}
            for key, (name, entry) in zip(columns, wanted, strict=True):
                x = arrays[names.index(name)]
                if entry and not (x.ndim == 2 and int(entry) < x.shape[1]):
                    raise InputError(f"In {path}, {name} has no entry {entry}.")
                x = x[:, int(entry)] if entry else x
                if x.ndim != 1 or x.dtype.kind not in "fiub":
                    raise InputError(f"In {path}, {columns[key]} is not one number for each row.")
                chunk[key] = x.astype(float)
            yield chunk


def read_whole(pattern: Path, **columns: str) -> Columns:
    if not (chunks := list(read_chunks(pattern, **columns))):
        raise InputError(f"{pattern} has no rows.")
    return {key: np.concatenate([chunk[key] for chunk in chunks]) for key in columns}


def warn_of_outdated_maps(file: Any, path: Path | None = None) -> None:
    """Warn if the open FITS `file` is from version 1 of `skysieve maps`.

    Those files do not name their catalogue, and the maps of plain tables are right.
    """
    if MAPS_VERSION[0] not in file[0].header and "SAMPLE_1" in file:
        console.print(
            f"WARNING: {path or file.filename()} is from an earlier `skysieve maps`, which "
            'miscalibrated the shear of kind = "des-y3" and took other magnitudes for kind = '
            '"buzzard". If it is from either, make it again.',
            soft_wrap=True,
        )
