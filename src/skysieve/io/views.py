"""Arrays that are rearranged as their rows are read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from skysieve.io.headers import Header, described, header_of


@dataclass(frozen=True)
class View:
    """Like a file's array, it is indexed by rising row numbers."""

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


def as_one_field(array: Any) -> Any:
    """(...) as (1, ...)."""
    header = replace(header_of(array), per_file=())
    return described(array[np.arange(array.shape[0])][None], header)


def holds_realisations(array: Any, layouts: Sequence[tuple[int, ...]]) -> bool:
    """Whether two axes count the fields, as (cosmology, realisation, ...) or (file, field, ...).

    `layouts` are the shapes that one field may have. Within one array, the second axis could
    be channels instead, unless a field's own axis of channels follows it.
    """
    rest = tuple(array.shape or ())[2:]
    has_channels = len(rest) == max(map(len, layouts))
    return rest in layouts and (has_channels or bool(header_of(array).per_file))


def how_to_reshape(array: Any, layouts: Sequence[tuple[int, ...]]) -> str:
    """The end of a message, for an array that `holds_realisations` could not decide."""
    if (rest := tuple(array.shape or ())[2:]) not in layouts:
        return ""
    return (
        " If its second axis counts realisations, and not channels, reshape it with "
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
