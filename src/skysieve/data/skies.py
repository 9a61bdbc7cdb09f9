"""HEALPix fields, from FITS tables and from arrays, as the observed pixels in NEST order."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from skysieve.data.arrays import files_of, open_array
from skysieve.data.fields import Fields, in_memory
from skysieve.data.healpix import (
    FITS,
    PIXEL_COLUMNS,
    UNSEEN,
    coordinates_of,
    fits_tables,
    nside_of,
    open_fits,
    ordering_of,
)
from skysieve.data.views import View
from skysieve.errors import InputError
from skysieve.geometry.pixels import Pixels

UNNAMED = re.compile(r"(COLUMN|COL|UNKNOWN)\d*|[TIQU]|TEMPERATURE|[QU]POLARISATION")
"""What healpy and astropy call columns by default."""


@dataclass(frozen=True)
class Place:
    """One table of a FITS file, by its bytes: astropy would find it by reading all before it."""

    path: Path
    kind: Any
    start: int
    end: int

    @classmethod
    def of(cls, path: Path, table: Any) -> "Place":
        info = table.fileinfo()
        return cls(path, type(table), info["hdrLoc"], info["datLoc"] + info["datSpan"])

    def read(self, file: Any) -> Any:
        stream = file[0].fileinfo()["file"]
        stream.seek(self.start)
        return self.kind.fromstring(stream.read(self.end - self.start), uint=True)


def _maps(table: Any) -> list[str]:
    return [name for name in table.columns.names if name.upper() not in PIXEL_COLUMNS]


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).upper()


def _kind(table: Any) -> set[str]:
    return {*map(_plain, _maps(table))}


def frame_of(file: Any, table: Any) -> tuple[str, list[float]]:
    """The coordinates that a table names, as a letter or none, and the turn of its axes."""
    header = {**file[0].header, **table.header}
    return coordinates_of(header), [float(header.get(f"ROT_{axis}", 0)) for axis in "YZ"]


@dataclass(frozen=True)
class Tables:
    """HEALPix FITS files, with a field in each table and a channel in each column."""

    places: list[Place]
    nside: int
    columns: list[str]
    coordinates: str
    angles: list[float]
    dtype: np.dtype

    @classmethod
    def open(cls, location: Path) -> "Tables":
        """Tables whose columns differ from a file's first, as a catalogue's do, are no fields."""
        places: list[Place] = []
        for path in files_of(location):
            with open_fits(path) as file:
                tables = fits_tables(file)
                first, columns = tables[0], _maps(tables[0])
                if not columns:
                    raise InputError(f"{path} lists pixels, but holds no map.")
                if not places:
                    values = first.data[columns[0]]
                    nside = first.header.get("NSIDE") or nside_of(values.size, path)
                    layout = nside, columns, *frame_of(file, first), values.dtype
                places += [Place.of(path, t) for t in tables if _kind(t) == _kind(first)]
        return cls(places, *layout)


def open_skies(fields: Any) -> tuple[Any, str]:
    """`Tables` or an array, from a path or from memory, and what to call it."""
    if isinstance(fields, str | Path):
        is_fits = Path(fields).suffix.lower() in FITS
        return Tables.open(Path(fields)) if is_fits else open_array(fields), str(fields)
    return in_memory(fields), "The array of fields"


@dataclass(frozen=True)
class Layout:
    """How a run's fields are stored. A FITS file gives its own ordering."""

    channels: int
    ordering: str | None
    """Of bare arrays: "ring" or "nested"."""
    packed: str | None
    """The same for arrays that hold the observed pixels alone."""
    columns: Sequence[str]
    """The channels' names, if they have any."""
    coordinates: str
    angles: Sequence[float]

    def fields(self, stored: Any, source: str, pixels: Pixels) -> Fields:
        """From what `open_skies` gives. An observed pixel that is UNSEEN reads as NaN."""
        if isinstance(stored, Tables):
            n = len(stored.places)

            def read(rows: np.ndarray) -> np.ndarray:
                return np.array([self._table(stored.places[i], pixels) for i in rows])

        else:
            n, stored, places = self._bare(stored, source, pixels)

            def read(rows: np.ndarray) -> np.ndarray:
                return np.asarray(stored[rows]).take(places, -1)

        def finite(rows: np.ndarray) -> np.ndarray:
            x = read(rows)
            return (
                np.where(np.abs(x / UNSEEN - 1) < 1e-5, np.nan, x)
                if x.itemsize > 2 and x.dtype.kind == "f"
                else x
            )

        shape = (self.channels, len(pixels))
        return Fields(View((n, *shape), stored.dtype, finite), n, shape, source)

    def _bare(self, array: Any, source: str, pixels: Pixels) -> tuple[int, Any, np.ndarray]:
        """The number of fields, the array with an axis for them, and the places of `pixels`."""
        shape, whole = tuple(array.shape or ()), 12 * pixels.nside**2
        sizes, channels = sorted({whole, len(pixels)}), (self.channels,)
        layouts = [
            (*lead, size) for size in sizes for lead in {channels, channels * (channels != (1,))}
        ]
        if shape[1:] not in layouts:
            if shape not in layouts:
                raise InputError(
                    f"{source} has shape {shape}, but a field has {self.channels} channel(s) of "
                    f"{' or '.join(map(str, sizes))} pixels, at nside {pixels.nside}."
                )
            array = array[np.arange(shape[0])][None]
        if len(pixels) == whole and self.ordering != self.packed:
            raise InputError(
                f"{source} could be in RING order, as a whole sky is, or in NEST order, as "
                "Mock.maps is. For a survey of the whole sky, use FITS files."
            )
        ordering = self.ordering if shape[-1] == whole else self.packed
        if ordering is None:
            raise InputError(
                f'{source} does not say how its pixels are ordered. Set ordering = "ring" or '
                '"nested" under [geometry], or use FITS files.'
            )
        places = pixels.base.nest2ring(pixels.pixels) if ordering == "ring" else pixels.pixels
        return array.shape[0], array, places if shape[-1] == whole else places.argsort().argsort()

    def _names(self, path: Path, found: list[str]) -> list[str]:
        """By the simulations' names. In the file's order only if either's names say nothing."""
        known, ours = {_plain(name): name for name in found}, [*map(_plain, self.columns)]
        if ours and len(set(ours)) == len(ours) and known.keys() >= set(ours):
            return [known[name] for name in ours]
        unnamed = any(all(map(UNNAMED.fullmatch, names)) for names in (known, ours))
        if len(found) != self.channels or not (
            unnamed or self.channels == 1 or found == self.columns
        ):
            wanted = list(self.columns) or self.channels
            raise InputError(f"{path} has the maps {found}, but the simulations have {wanted}.")
        return found

    def _table(self, place: Place, pixels: Pixels) -> np.ndarray:
        path = place.path
        with open_fits(path) as file:
            table = place.read(file)
            names, (coordinates, angles) = self._names(path, _maps(table)), frame_of(file, table)
            listed = next((n for n in table.columns.names if n.upper() in PIXEL_COLUMNS), None)
            ordering = ordering_of({**file[0].header, **table.header}, listed) or self.ordering
            maps = np.array([table.data[name].ravel() for name in names])
            nside = table.header.get("NSIDE") if listed else nside_of(maps.shape[1], path)
            known = table.data[listed].ravel().astype(np.int64) if listed else None
        if nside != pixels.nside:
            raise InputError(f"{path} has nside {nside}, but the simulations have {pixels.nside}.")
        if ordering is None:
            raise InputError(f"{path} has no ORDERING. Set `ordering` under [geometry].")
        if len({coordinates, self.coordinates} - {""}) > 1 or not np.allclose(angles, self.angles):
            raise InputError(
                f"{path} is in another frame than the simulations: COORDSYS = {coordinates!r} and "
                f"ROT_Y, ROT_Z = {angles}, against {self.coordinates!r} and {list(self.angles)}."
            )
        wanted = pixels.base.nest2ring(pixels.pixels) if ordering == "ring" else pixels.pixels
        if known is None:
            return maps.take(wanted, 1)
        if len(np.unique(known)) < len(known) or not np.isin(wanted, known).all():
            raise InputError(f"{path} lists a pixel twice, or lacks one that the mask keeps.")
        order = known.argsort()
        return maps.take(order[np.searchsorted(known[order], wanted)], 1)
