"""HDF5 files whose layout is known, with errors that name what is missing."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from skysieve.errors import InputError
from skysieve.io.opening import reading


@contextmanager
def open_hdf5(path: Path) -> Iterator[Any]:
    with reading(path), h5py.File(path, "r") as file:
        yield file


def dataset(file: Any, *names: str) -> Any:
    """The first of `names` that the file has."""
    for name in names:
        if isinstance(found := file.get(name), h5py.Dataset):
            return found
    raise InputError(
        f"{file.file.filename} has no dataset {names[0]}, or no file that it links to."
    )


def with_columns(table: np.ndarray, names: Sequence[str], source: object) -> np.ndarray:
    if missing := [name for name in names if name not in (table.dtype.names or ())]:
        raise InputError(f"A table in {source} has no column {missing[0]!r}.")
    return table
