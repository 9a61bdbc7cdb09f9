"""HEALPix maps in files: whole ones, and lists of pixels."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from skysieve.errors import InputError, suggest
from skysieve.geometry.harmonics import healpix
from skysieve.io.arrays import _MEMBER, open_array
from skysieve.io.headers import UNSEEN as UNSEEN
from skysieve.io.headers import blanked, coordinates_of, header_of, missing_values, ordering_of
from skysieve.io.tables import read_numbers

MAX_NSIDE = 8192
FITS = (".fits", ".fit", ".fts", ".gz")
PIXEL_COLUMNS = ("PIXEL", "HPIX", "HEALPIX", "HPIX_RING", "HPIX_NEST", "IPIX", "PIX", "PIXELS")


def nside_of(npix: int, source: object) -> int:
    nside = math.isqrt(npix // 12)
    if 12 * nside**2 != npix or nside.bit_count() != 1:
        raise InputError(f"{source} has {npix} values, which is not 12 nside^2 for a power of 2.")
    return nside


def seen(values: np.ndarray) -> np.ndarray:
    """Where values are neither NaN nor UNSEEN, in whichever precision."""
    return np.asarray(np.abs(values) < 0.999 * -UNSEEN)


@contextmanager
def open_fits(path: Path) -> Iterator[Any]:
    from astropy.io import fits  # slow to import

    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    try:
        with warnings.catch_warnings(action="ignore"), fits.open(path) as file:
            yield file
    except InputError:
        raise
    except (OSError, TypeError, ValueError, EOFError) as error:
        raise InputError(f"Cannot read {path}, which may be cut short: {error}") from error


def fits_tables(file: Any) -> list[Any]:
    if not (tables := [hdu for hdu in file if hasattr(hdu, "columns")]):
        raise InputError(f"{file.filename()} holds no table.")
    return tables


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
    if in_file is None and stated is None:
        raise InputError(
            f'{path} does not give its {key}. Write {{ file = "{path.name}", ordering = ..., '
            'nside = ... }, where the ordering is "ring" or "nested".'
        )
    if None not in (in_file, stated) and in_file != stated:
        raise InputError(f"{path} has {key} {in_file}, not {stated}.")
    return stated if in_file is None else in_file


def map_columns(table: Any) -> list[str]:
    """The names of the columns that hold neither pixel numbers nor text."""
    numeric = [column.name for column in table.columns if "A" not in column.format]
    return [name for name in numeric if name.upper() not in PIXEL_COLUMNS]


def read_column(table: Any, name: str, header: dict[str, Any]) -> np.ndarray:
    """One map, with NaN where it is UNSEEN or the `header`'s BAD_DATA or TNULLn."""
    number = [column.upper() for column in table.columns.names].index(name.upper()) + 1
    return blanked(np.array(table.data[name]).ravel(), [UNSEEN, *missing_values(header, number)])


def _read_fits(path: Path, column: str | None) -> tuple[Any, Any, dict[str, Any]]:
    """The listed pixels and the values, either of which may be None, and the header."""
    with open_fits(path) as file:
        table = fits_tables(file)[0]
        names = [name.upper() for name in table.columns.names]
        index = next((name for name in names if name in PIXEL_COLUMNS), None)
        others = [name.upper() for name in map_columns(table)]
        if not (index or others):
            raise InputError(f"{path} has no column of numbers.")
        if column and column.upper() not in others:
            raise InputError(f"{path} has no column {column!r}. {suggest(column, others)}")
        if not column and len(others) > 1:
            raise InputError(f"{path} has several maps: name a `column`. {suggest('', others)}")
        header, chosen = {**file[0].header, **table.header}, column or next(iter(others), None)
        pixels = index and np.array(table.data[index]).ravel()
        values = chosen and read_column(table, chosen, header)
        return pixels, values, header | {"ORDERING": ordering_of(header, index)}


def read_sparse(
    path: Path,
    ordering: str | None = None,
    nside: int | None = None,
    column: str | None = None,
    coordinates: str | None = "C",
) -> Sparse:
    """A map in `coordinates`, without its zeros and unseen pixels. Those just listed get 1.

    `ordering` ("ring" or "nested") and `nside` are needed where the file does not give them.
    """
    header: dict[str, Any] = {}
    if path.suffix.lower() in FITS:
        pixels, values, header = _read_fits(path, column)
    else:
        binary = path.suffix.lower() in (".npy", ".npz", ".h5", ".hdf5") or _MEMBER.match(str(path))
        stored = open_array(path) if binary else read_numbers(path, nan=True)
        array, stated = np.array(stored).squeeze(), header_of(stored)
        header = {"ORDERING": stated.ordering or None, "COORDSYS": stated.coordinates}
        if array.ndim != 1 or array.dtype.kind not in "fiub":
            raise InputError(f"{path} must hold one map, or a list of pixels, not {array.shape}.")
        listed = nside and len(array) != 12 * nside**2
        if listed and not binary and array[0] == 0 and 1 not in array:
            raise InputError(
                f"{path} starts with a lone 0, which may be a column's name, as pandas writes it. "
                "Remove it, or if it is a pixel, move it to the end."
            )
        pixels, values = (array, None) if listed else (None, array)
    if coordinates and (frame := coordinates_of(header)) not in ("", coordinates):
        wanted = "equatorial" if coordinates == "C" else "the maps'"
        raise InputError(f"{path} has COORDSYS = {frame}. Rotate it to {wanted} coordinates.")
    ordering = _agreed(path, "ordering", header.get("ORDERING"), ordering)
    if pixels is None:
        if not nside and values.dtype.kind != "b" and (values > 100).any():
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
