"""HEALPix maps in files: whole ones, and lists of pixels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from skysieve.errors import InputError, suggest
from skysieve.geometry.harmonics import healpix
from skysieve.io.arrays import split_location
from skysieve.io.headers import (
    UNSEEN,
    blanked,
    coordinates_of,
    header_of,
    missing_values,
    ordering_of,
)
from skysieve.io.memory import InMemory, open_fields
from skysieve.io.opening import FITS, HDF5, fits_tables, open_fits
from skysieve.io.tables import read_numbers
from skysieve.io.units import stated_unit

MAX_NSIDE = 8192
PIXEL_COLUMNS = ("PIXEL", "HPIX", "HEALPIX", "HPIX_RING", "HPIX_NEST", "IPIX", "PIX", "PIXELS")


def nside_of(npix: int, source: object) -> int:
    nside = math.isqrt(npix // 12)
    if 12 * nside**2 != npix or nside.bit_count() != 1:
        raise InputError(f"{source} has {npix} values, which is not 12 nside^2 for a power of 2.")
    return nside


def seen(values: np.ndarray) -> np.ndarray:
    """Where values are neither NaN nor UNSEEN, in whichever precision."""
    return np.asarray(np.abs(values) < 0.999 * -UNSEEN)


class MapTable:
    """A FITS table with a HEALPix map in each numeric column, and perhaps a column of pixels.

    Its values stay memory-mapped after the file is closed.
    """

    def __init__(self, path: Path, file: Any, hdu: Any) -> None:
        self.path = path
        self.cards = {**file[0].header, **hdu.header}
        self._data = hdu.data
        self._numbers = {column.name: i for i, column in enumerate(hdu.columns, 1)}
        numeric = [column for column in hdu.columns if "A" not in column.format]
        self._pixels = next((c.name for c in numeric if c.name.upper() in PIXEL_COLUMNS), None)
        self.units = {
            column.name: stated_unit(column.unit or self.cards.get("BUNIT"))
            for column in numeric
            if column.name.upper() not in PIXEL_COLUMNS
        }
        self.names = list(self.units)
        self.ordering = ordering_of(self.cards, self._pixels)
        self.coordinates = coordinates_of(self.cards)

    @property
    def angles(self) -> list[float]:
        """The rotation of the axes about y and z, in radians."""
        return [float(self.cards.get(f"ROT_{axis}", 0)) for axis in "YZ"]

    def column(self, name: str) -> np.ndarray:
        # From a slice, since astropy would keep each scaled column with the table.
        return np.array(self._data[:][name]).ravel()

    def pixels(self) -> np.ndarray | None:
        """The numbers of the listed pixels, or None if the maps cover the whole sky."""
        return self.column(self._pixels) if self._pixels else None

    def maps(self, names: Sequence[str]) -> list[np.ndarray]:
        """The columns `names`, with NaN where they are UNSEEN, BAD_DATA or TNULLn."""
        return [
            blanked(self.column(name), [UNSEEN, *missing_values(self.cards, self._numbers[name])])
            for name in names
        ]


@dataclass(frozen=True)
class Sparse:
    """A map's `values` at ascending NEST `pixels`. It says nothing of the others."""

    nside: int
    pixels: np.ndarray
    values: np.ndarray

    def at(self, vectors: np.ndarray, otherwise: float = 0.0) -> np.ndarray:
        """The values in the directions (..., 3)."""
        wanted = healpix(self.nside, "NEST").vec2pix(vectors)
        places = np.searchsorted(self.pixels, wanted).clip(max=len(self.pixels) - 1)
        return np.where(self.pixels[places] == wanted, self.values[places], otherwise)


def _agreed(path: Path, key: str, in_file: Any, stated: Any) -> Any:
    """The value of `key` that the file or the user gives. If both do, they must agree."""
    if in_file is None and stated is None:
        raise InputError(
            f'{path} does not give its {key}. Write {{ file = "{path.name}", ordering = ..., '
            'nside = ... }, where the ordering is "ring" or "nested".'
        )
    if None not in (in_file, stated) and in_file != stated:
        raise InputError(f"{path} has {key} {in_file}, not {stated}.")
    return stated if in_file is None else in_file


def _read_fits(path: Path, column: str | None) -> tuple[Any, Any, dict[str, Any]]:
    """The listed pixels and the values, either of which may be None, and the header."""
    with open_fits(path) as file:
        table = MapTable(path, file, fits_tables(file)[0])
    pixels = table.pixels()
    names = [name for name in table.names if not column or name.upper() == column.upper()]
    if pixels is None and not table.names:
        raise InputError(f"{path} has no column of numbers.")
    if column and not names:
        raise InputError(f"{path} has no column {column!r}. {suggest(column, table.names)}")
    if len(names) > 1:
        raise InputError(f"{path} has several maps: name a `column`. {suggest('', names)}")
    values = table.maps(names)[0] if names else None
    return pixels, values, table.cards | {"ORDERING": table.ordering}


def _read_list(path: Path, nside: int | None) -> tuple[Any, Any, dict[str, Any]]:
    """As `_read_fits`, for an array or text. It is a list of pixels unless it fits `nside`."""
    file = path if isinstance(path, InMemory) else split_location(path)[0]
    binary = file.suffix.lower() in (".npy", ".npz", *HDF5, *FITS)
    stored = open_fields(path) if binary else read_numbers(path, nan=True)
    array, stated = np.array(stored).squeeze(), header_of(stored)
    header = {"ORDERING": stated.ordering or None, "COORDSYS": stated.coordinates}
    if array.ndim != 1 or array.dtype.kind not in "fiub":
        raise InputError(f"{path} must hold one map, or a list of pixels, not {array.shape}.")
    if not nside or len(array) == 12 * nside**2:
        return None, array, header
    if not binary and array[0] == 0 and 1 not in array:
        raise InputError(
            f"{path} starts with a lone 0, which may be a column's name, as pandas writes it. "
            "Remove it, or if it is a pixel, move it to the end."
        )
    return array, None, header


def read_sparse(
    path: Path,
    ordering: str | None = None,
    nside: int | None = None,
    column: str | None = None,
    coordinates: str | None = "C",
) -> Sparse:
    """Read a map in `coordinates`, without its zeros and unseen pixels. A list of pixels gives 1s.

    `ordering` ("ring" or "nested") and `nside` are needed where the file does not give them.
    """
    is_fits = path.suffix.lower() in FITS
    pixels, values, header = _read_fits(path, column) if is_fits else _read_list(path, nside)
    if coordinates and (frame := coordinates_of(header)) not in ("", coordinates):
        wanted = "equatorial" if coordinates == "C" else "the maps'"
        raise InputError(f"{path} has COORDSYS = {frame}. Rotate it to {wanted} coordinates.")
    ordering = _agreed(path, "ordering", header.get("ORDERING"), ordering)
    if pixels is None:
        if not nside and values.dtype.kind != "b" and (values > 100).any():  # pixel numbers
            _agreed(path, "nside", None, None)
        size = _agreed(path, "nside", nside_of(len(values), path), nside)
        pixels = np.flatnonzero(seen(values) & (values != 0))
        values = values[pixels]
    else:
        size = _agreed(path, "nside", header.get("NSIDE"), nside)
        values = np.ones(len(pixels), np.float32) if values is None else values
        if pixels.dtype.kind not in "fiu" or (pixels % 1).any() or (pixels < 0).any():
            raise InputError(f"{path} is not a whole map at nside {size}, or a list of pixels.")
        if pixels.max(initial=0) >= 12 * size**2:
            raise InputError(f"{path} lists pixel {pixels.max()}, which nside {size} lacks.")
        kept = seen(values) & (values != 0)
        pixels, values = pixels[kept].astype(np.int64), values[kept]
    if not (isinstance(size, int) and size.bit_count() == 1 and size <= MAX_NSIDE):
        raise InputError(f"{path} has nside {size}. It must be a power of 2, up to {MAX_NSIDE}.")
    if not len(pixels):
        raise InputError(f"{path} has no pixel with a value other than 0.")
    nested = healpix(size).ring2nest(pixels) if ordering == "ring" else pixels
    order = np.argsort(nested)
    if not np.diff(nested[order]).all():
        raise InputError(f"{path} lists a pixel twice.")
    return Sparse(size, nested[order], values[order].astype(np.float32))
