"""Arrays that are rearranged as their rows are read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class View:
    """Like a file's array, it is indexed by rising row numbers."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[np.ndarray], np.ndarray]

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self.read(rows)


def as_channels(arrays: Sequence[Any]) -> View:
    """Arrays (n, ...) as one (n, channels, ...)."""
    n, *rest = arrays[0].shape
    dtype = min((a.dtype for a in arrays), key=lambda dtype: dtype.itemsize)  # the coarsest
    return View((n, len(arrays), *rest), dtype, lambda r: np.stack([a[r] for a in arrays], 1))


def merged(array: Any) -> View:
    """(a, b, ...) as (a * b, ...)."""
    a, b, *rest = array.shape
    return View((a * b, *rest), array.dtype, lambda r: np.stack([array[divmod(i, b)] for i in r]))


def unpacked(array: Any, mask: np.ndarray) -> View:
    """(n, ..., unmasked pixels), in the order of NumPy's boolean indexing, as (n, ..., *mask)."""

    def read(rows: np.ndarray) -> np.ndarray:
        values = array[rows]
        maps = np.zeros((*values.shape[:-1], *mask.shape), values.dtype)
        maps[..., mask] = values
        return maps

    return View((*array.shape[:-1], *mask.shape), array.dtype, read)
