"""Arrays that are rearranged as their rows are read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from skysieve.errors import InputError
from skysieve.io.headers import Header, described, header_of


@dataclass(frozen=True)
class View:
    """An array whose rows are computed by `read`, from rising row numbers."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[np.ndarray], np.ndarray]
    header: Header = field(default_factory=Header)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self.read(rows)


def as_channels(arrays: Sequence[Any]) -> View:
    """Arrays (n, ...) as one (n, channels, ...)."""
    n, *rest = arrays[0].shape
    dtype = min((a.dtype for a in arrays), key=lambda dtype: dtype.itemsize)  # the coarsest
    return View((n, len(arrays), *rest), dtype, lambda r: np.stack([a[r] for a in arrays], 1))


def merged(array: Any) -> View:
    """(a, b, ...) as (a * b, ...)."""
    (a, b, *rest), header = array.shape, header_of(array)
    header = replace(header, per_file=[b * count for count in header.per_file])

    def read(rows: np.ndarray) -> np.ndarray:
        return np.stack([array[divmod(i, b)] for i in rows])

    return View((a * b, *rest), array.dtype, read, header)


def as_fields(
    array: Any, layouts: Sequence[tuple[int, ...]], mismatch: str, realisations: bool = False
) -> Any:
    """`array` with one leading axis that counts fields, each of a shape in `layouts`.

    It may hold one field, or count them along two axes, as (cosmology, realisation, ...). The
    second could be channels instead, so that needs `realisations`, several files, or a field's
    own axis of channels. `mismatch` is the message for any other shape.
    """
    shape, header = tuple(array.shape or ()), header_of(array)
    if shape[1:] in layouts:
        return array
    if shape in layouts:
        return described(array[np.arange(shape[0])][None], replace(header, per_file=()))
    if (rest := shape[2:]) not in layouts:
        raise InputError(mismatch)
    if realisations or header.per_file or len(rest) == max(map(len, layouts)):
        return merged(array)
    raise InputError(
        f"{mismatch} If its second axis counts realisations, and not channels, reshape it with "
        f"x.reshape(-1, {', '.join(map(str, rest))})."
    )


def unpacked(array: Any, mask: np.ndarray) -> View:
    """(n, ..., unmasked pixels), in the order of NumPy's boolean indexing, as (n, ..., *mask)."""

    def read(rows: np.ndarray) -> np.ndarray:
        values = array[rows]
        maps = np.zeros((*values.shape[:-1], *mask.shape), values.dtype)
        maps[..., mask] = values
        return maps

    return View((*array.shape[:-1], *mask.shape), array.dtype, read, header_of(array))
