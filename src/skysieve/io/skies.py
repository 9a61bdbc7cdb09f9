"""HEALPix fields, from FITS tables and from arrays, as the observed pixels in NEST order."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from skysieve.errors import InputError
from skysieve.geometry.pixels import Pixels
from skysieve.io.arrays import files_of
from skysieve.io.catalogues import warn_of_outdated_maps
from skysieve.io.fields import Fields
from skysieve.io.headers import (
    UNSEEN,
    Header,
    blanked,
    check_polarisation,
    header_of,
    polarisation_of,
)
from skysieve.io.healpix import MapTable, nside_of
from skysieve.io.memory import name_of, open_fields, paths_in
from skysieve.io.opening import FITS, KeptOpen, open_fits
from skysieve.io.units import unit_factor
from skysieve.io.views import View, as_fields

UNNAMED = re.compile(r"(COLUMN|COL|UNKNOWN)\d*|[TIQU]|TEMPERATURE|[QU]POLARISATION")
"""What healpy and astropy call columns by default."""

STOKES_U = re.compile(r"(.*[\W_]|STOKES|MAP)?[IQT]?U(STOKES|POL[A-Z]*|MAP)?([\W_\d].*)?", re.I)
"""U, U_STOKES, map_U and so on, and U's covariances with I and Q, which change sign with it."""

NOT_STOKES_U = re.compile(r"(.*[\W_])?([TIQEB]|TEMP[A-Z]*|INTENSITY|KAPPA)([\W_\d].*)?", re.I)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).upper()


def _field_tables(path: Path, file: Any) -> list[MapTable]:
    """The first table of maps, and those with the same columns. A catalogue's others are not."""
    tables = [MapTable(path, file, hdu) for hdu in file if hasattr(hdu, "columns")]
    if not (tables := [table for table in tables if table.names]):
        raise InputError(f"{path} holds no map: it has no table, or only pixel numbers or text.")
    columns = {*map(_plain, tables[0].names)}
    return [table for table in tables if {*map(_plain, table.names)} == columns]


def _open_tables(path: Path) -> list[MapTable]:
    with open_fits(path, unpack=True) as file:
        return _field_tables(path, file)


@dataclass(frozen=True)
class MapTables:
    """HEALPix FITS files, with a field in each table and a channel in each column."""

    places: list[tuple[Path, int | None]]
    """Each field's file and, if that holds several, its number there."""
    nside: int
    columns: list[str]
    coordinates: str
    angles: list[float]
    dtype: np.dtype
    units: list[str]
    header: Header
    files: KeptOpen = field(default_factory=lambda: KeptOpen(_open_tables))

    @classmethod
    def open(cls, locations: Sequence[Path]) -> "MapTables":
        """The coordinates, POLCCONV and each column's unit are the first that any file states."""
        places: list[tuple[Path, int | None]] = []
        units: dict[str, str] = {}
        coordinates = polarisation = ""
        counts = []
        for path in (path for location in locations for path in files_of(location)):
            with open_fits(path, unpack=True) as file:
                warn_of_outdated_maps(file, path)
                tables = _field_tables(path, file)
            if not places:
                first = tables[0]
            for table in tables:
                coordinates = coordinates or table.coordinates
                polarisation = polarisation or polarisation_of(table.cards, path)
                units = {_plain(name): unit for name, unit in table.units.items() if unit} | units
            places += [(path, i if tables[1:] else None) for i in range(len(tables))]
            counts.append(len(tables))
        values = first.column(first.names[0])
        nside = first.cards.get("NSIDE") or nside_of(values.size, first.path)
        each = [units.get(_plain(name), "") for name in first.names]
        header = Header(polarisation=polarisation, per_file=counts)
        return cls(
            places, nside, first.names, coordinates, first.angles, values.dtype, each, header
        )

    def table(self, row: int) -> MapTable:
        path, number = self.places[row]
        return _open_tables(path)[0] if number is None else self.files.open(path)[number]


def open_skies(fields: Any) -> tuple[Any, str]:
    """`MapTables` or an array, from paths or from memory, and what to call it."""
    paths = paths_in(fields)
    is_fits = paths and all(path.suffix.lower() in FITS for path in paths)
    return MapTables.open(paths) if is_fits else open_fields(fields), name_of(fields)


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
    units: Sequence[str] = ()
    """Each channel's, or "" where the simulations state none."""
    polarisation: str | None = None
    """The simulations' POLCCONV: "" if they state none, and None if that was not recorded."""

    def fields(self, stored: Any, source: str, pixels: Pixels) -> Fields:
        """From what `open_skies` gives. A pixel that is UNSEEN or BAD_DATA reads as NaN."""
        if isinstance(stored, MapTables):
            n = len(stored.places)

            def read(rows: np.ndarray) -> np.ndarray:
                return np.array([self._table(stored.table(i), pixels) for i in rows])

        else:
            stored, places = self._bare(stored, source, pixels)
            n = stored.shape[0]
            factors = self._unit_factors([header_of(stored).unit] * self.channels, source)

            def read(rows: np.ndarray) -> np.ndarray:
                x = blanked(np.asarray(stored[rows]).take(places, -1), [UNSEEN])
                return x if (factors == 1).all() else x * factors

        shape = (self.channels, len(pixels))
        fields = Fields(View((n, *shape), stored.dtype, read, header_of(stored)), n, shape, source)
        fields.pixels = pixels.pixels
        return fields

    def _unit_factors(self, units: Sequence[str], source: object) -> np.ndarray:
        """The factors (channels, 1) that convert `units` to the simulations'."""
        pairs = zip(units, self.units or [""] * self.channels, strict=True)
        return np.array([[unit_factor(unit, wanted, source)] for unit, wanted in pairs])

    def _signs(self, path: Path, names: Sequence[str], convention: str) -> np.ndarray:
        """-1 for the channels (channels, 1) that are Stokes U in the other convention."""
        conventions = {convention, self.polarisation}
        if self.polarisation is None or "IAU" not in conventions or len(conventions) == 1:
            return np.ones((self.channels, 1))
        aliases = [*zip(names, self.columns or names, strict=True)]
        is_u = np.array([[any(map(STOKES_U.fullmatch, pair))] for pair in aliases])
        harmless = self.channels == 1 or all(any(map(NOT_STOKES_U.fullmatch, p)) for p in aliases)
        if "" in conventions and (is_u.any() or not harmless):
            raise InputError(
                f"{path} has POLCCONV = {convention or 'none'}, and the simulations have "
                f"{self.polarisation or 'none'}, so the sign of Stokes U is in doubt. State "
                "POLCCONV in both, or give U the simulations' sign and state it in neither."
            )
        if not (is_u.any() or harmless):
            check_polarisation(convention, self.polarisation, path, "the simulations")
        return np.where(is_u, -1.0, 1.0)

    def _bare(self, array: Any, source: str, pixels: Pixels) -> tuple[Any, np.ndarray]:
        """The array with one axis for fields, and the places of `pixels` along its last."""
        shape, whole = tuple(array.shape or ()), 12 * pixels.nside**2
        sizes, channels = sorted({whole, len(pixels)}), (self.channels,)
        layouts = [
            (*lead, size) for size in sizes for lead in {channels, channels * (channels != (1,))}
        ]
        mismatch = (
            f"{source} has shape {shape}, but a field has {self.channels} channel(s) of "
            f"{' or '.join(map(str, sizes))} pixels, at nside {pixels.nside}."
        )
        array = as_fields(array, layouts, mismatch)
        header = header_of(array)
        self._check_frame(source, header.coordinates, self.angles)
        if self.channels > 1:
            wanted = self.polarisation or ""
            check_polarisation(header.polarisation, wanted, source, "the simulations")
        if len(pixels) == whole and self.ordering != self.packed and not header.ordering:
            raise InputError(
                f"{source} could be in RING order, as a whole sky is, or in NEST order, as "
                "Mock.maps is. For a survey of the whole sky, use FITS files."
            )
        ordering = header.ordering or (self.ordering if shape[-1] == whole else self.packed)
        if ordering is None:
            raise InputError(
                f'{source} does not say how its pixels are ordered. Set ordering = "ring" or '
                '"nested" under [geometry], or use FITS files.'
            )
        places = pixels.base.nest2ring(pixels.pixels) if ordering == "ring" else pixels.pixels
        return array, places if shape[-1] == whole else places.argsort().argsort()

    def _names(self, path: Path, found: list[str]) -> list[str]:
        """Each channel's column: by name, or by position if either side has default names."""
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

    def _check_frame(self, source: object, coordinates: str, angles: Sequence[float]) -> None:
        if len({coordinates, self.coordinates} - {""}) > 1 or not np.allclose(angles, self.angles):
            raise InputError(
                f"{source} is in another frame than the simulations: COORDSYS = {coordinates!r} "
                f"and ROT_Y, ROT_Z = {angles}, against {self.coordinates!r} and "
                f"{list(self.angles)}."
            )

    def _table(self, table: MapTable, pixels: Pixels) -> np.ndarray:
        """One field (channels, n_pixels), in the simulations' units and sign of Stokes U."""
        path = table.path
        names = self._names(path, table.names)
        self._check_frame(path, table.coordinates, table.angles)
        factors = self._unit_factors([table.units[name] for name in names], path)
        factors *= self._signs(path, names, polarisation_of(table.cards, path))
        maps = np.array(table.maps(names))
        maps = maps if (factors == 1).all() else maps * factors
        known = table.pixels()
        nside = nside_of(maps.shape[1], path) if known is None else table.cards.get("NSIDE")
        ordering = table.ordering or self.ordering
        if nside != pixels.nside:
            raise InputError(f"{path} has nside {nside}, but the simulations have {pixels.nside}.")
        if ordering is None:
            raise InputError(f"{path} has no ORDERING. Set `ordering` under [geometry].")
        wanted = pixels.base.nest2ring(pixels.pixels) if ordering == "ring" else pixels.pixels
        if known is None:
            return maps.take(wanted, 1)
        if len(np.unique(known)) < len(known) or not np.isin(wanted, known).all():
            raise InputError(f"{path} lists a pixel twice, or lacks one that the mask keeps.")
        order = known.argsort()
        return maps.take(order[np.searchsorted(known[order], wanted)], 1)
