"""Fields that are given in memory: arrays, masked arrays, tensors, Quantities and lists of them."""

from os import PathLike
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np
import torch

from skysieve.errors import InputError
from skysieve.io.arrays import Stack, open_array, with_attributes
from skysieve.io.headers import Described, Header, converted, described, header_of
from skysieve.io.units import stated_unit
from skysieve.io.views import View


class InMemory(str):
    """Stands for an object where a configuration would name a file."""

    values: Any
    suffix = ".npy"
    """Readers take it for a file of one array."""

    def __new__(cls, key: str, values: Any = None) -> Self:
        self = super().__new__(cls, f"<{key} in memory>")
        self.values = values
        return self


def is_in_memory(location: str) -> bool:
    """Also once the configuration has been stored."""
    return location.startswith("<") and location.endswith(" in memory>")


def paths_in(fields: Any) -> list[Path]:
    """The path or the list of paths that `fields` is, or else an empty list."""
    if isinstance(fields, InMemory):
        return []
    listed = fields if isinstance(fields, list | tuple) else [fields]
    return [*map(Path, listed)] if all(isinstance(x, str | PathLike) for x in listed) else []


def name_of(fields: Any) -> str:
    """What messages call the fields."""
    if not (paths := paths_in(fields)):
        return fields if isinstance(fields, InMemory) else "The array of fields"
    return f"{paths[0]}" + (f" (with {len(paths) - 1} more in its list)" if paths[1:] else "")


def open_fields(fields: Any) -> Any:
    """The array that a path, a list of paths or an object in memory stands for."""
    return open_array(fields) if paths_in(fields) else in_memory(fields)


def in_memory(fields: Any) -> Any:
    """An array that is NaN where `fields` is masked, and that keeps its unit."""
    if isinstance(fields, InMemory):
        return in_memory(fields.values)
    if isinstance(fields, Described | Stack | View):
        return fields
    if isinstance(fields, h5py.Dataset):
        return with_attributes(fields)
    if isinstance(fields, torch.Tensor):
        native = fields.dtype in (torch.float16, torch.float32, torch.float64)
        widen = fields.is_floating_point() and not native  # NumPy has no bfloat16
        return (fields.float() if widen else fields).numpy(force=True)
    if isinstance(fields, list | tuple) and not all(map(np.isscalar, fields)):
        return _joined([in_memory(part) for part in fields])
    data = fields.data if np.ma.isMaskedArray(fields) else fields
    named = (getattr(one, key, None) for one in (fields, data) for key in ("unit", "units"))
    unit = next((str(unit) for unit in named if unit is not None), "")  # astropy's, or unyt's
    x, mask = _as_array(data), np.ma.getmask(fields)
    if x.dtype.kind in "fiub" and np.any(mask):
        x = np.where(mask, np.nan, x)
    return described(x, Header(unit=stated_unit(unit)))


def _joined(parts: list[Any]) -> Any:
    """Stack `parts` along a new first axis, in the first unit that any of them has."""
    headers = [header_of(part) for part in parts]
    unit = next((header.unit for header in headers if header.unit), "")
    header = Header(unit=unit, sizes=tuple({size: 0 for h in headers for size in h.sizes}))
    each = [np.asarray(converted(x, header, "An array in the list", "the first")) for x in parts]
    return described(_as_array(each), header)


def _as_array(fields: Any) -> np.ndarray:
    try:
        return np.asarray(fields)
    except ValueError as error:
        raise InputError(f"The fields do not form one array: {error}") from error
