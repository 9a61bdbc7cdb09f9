"""HEALPix fields, from FITS tables and from arrays, as the observed pixels in NEST order."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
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
    coordinates_of,
    header_of,
    ordering_of,
    polarisation_of,
)
from skysieve.io.healpix import (
    FITS,
    PIXEL_COLUMNS,
    fits_tables,
    map_columns,
    nside_of,
    open_fits,
    read_column,
)
from skysieve.io.memory import name_of, open_fields, paths_in
from skysieve.io.units import stated_unit, unit_factor
from skysieve.io.views import View, as_one_field, holds_realisations, how_to_reshape, merged

UNNAMED = re.compile(r"(COLUMN|COL|UNKNOWN)\d*|[TIQU]|TEMPERATURE|[QU]POLARISATION")
"""What healpy and astropy call columns by default."""

STOKES_U = re.compile(r"(.*[\W_]|STOKES|MAP)?[IQT]?U(STOKES|POL[A-Z]*|MAP)?([\W_\d].*)?", re.I)
"""U, U_STOKES, map_U and so on, and U's covariances with I and Q, which change sign with it."""

NOT_STOKES_U = re.compile(r"(.*[\W_])?([TIQEB]|TEMP[A-Z]*|INTENSITY|KAPPA)([\W_\d].*)?", re.I)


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


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).upper()


def _kind(table: Any) -> set[str]:
    return {*map(_plain, map_columns(table))}


def _units(table: Any, names: Sequence[str], header: dict[str, Any]) -> list[str]:
    return [stated_unit(table.columns[name].unit or header.get("BUNIT")) for name in names]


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
    units: list[str]
    header: Header

    @classmethod
    def open(cls, locations: Sequence[Path]) -> "Tables":
        """Tables whose columns differ from a file's first, as a catalogue's do, are no fields.

        The coordinates, POLCCONV and each column's unit are the first that any file states.
        """
        places: list[Place] = []
        units: dict[str, str] = {}
        coordinates, polarisation, counts = "", "", []
        for path in (path for location in locations for path in files_of(location)):
            with open_fits(path) as file:
                warn_of_outdated_maps(file)
                if not (tables := [table for table in fits_tables(file) if map_columns(table)]):
                    raise InputError(f"{path} holds no map: it has only pixel numbers or text.")
                tables = [table for table in tables if _kind(table) == _kind(tables[0])]
                if not places:
                    first, columns = tables[0], map_columns(tables[0])
                    values, angles = first.data[columns[0]], frame_of(file, first)[1]
                    nside = first.header.get("NSIDE") or nside_of(values.size, path)
                for table in tables:
                    cards, names = {**file[0].header, **table.header}, map_columns(table)
                    coordinates = coordinates or coordinates_of(cards)
                    polarisation = polarisation or polarisation_of(cards, path)
                    stated = zip(map(_plain, names), _units(table, names, cards), strict=True)
                    units = {name: unit for name, unit in stated if unit} | units
                places += [Place.of(path, table) for table in tables]
                counts.append(len(tables))
        each = [units.get(_plain(name), "") for name in columns]
        header = Header(polarisation=polarisation, per_file=counts)
        return cls(places, nside, columns, coordinates, angles, values.dtype, each, header)


def open_skies(fields: Any) -> tuple[Any, str]:
    """`Tables` or an array, from paths or from memory, and what to call it."""
    paths = paths_in(fields)
    is_fits = paths and all(path.suffix.lower() in FITS for path in paths)
    return Tables.open(paths) if is_fits else open_fields(fields), name_of(fields)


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
        if isinstance(stored, Tables):
            n = len(stored.places)

            def read(rows: np.ndarray) -> np.ndarray:
                return np.array([self._table(stored.places[i], pixels) for i in rows])

        else:
            n, stored, places = self._bare(stored, source, pixels)
            factors = self._unit_factors([header_of(stored).unit] * self.channels, source)

            def read(rows: np.ndarray) -> np.ndarray:
                x = blanked(np.asarray(stored[rows]).take(places, -1), [UNSEEN])
                return x if (factors == 1).all() else x * factors

        shape = (self.channels, len(pixels))
        fields = Fields(View((n, *shape), stored.dtype, read, header_of(stored)), n, shape, source)
        fields.pixels = pixels.pixels
        return fields

    def _unit_factors(self, units: Sequence[str], source: object) -> np.ndarray:
        """What brings each channel (channels, 1) into the simulations' unit."""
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

    def _bare(self, array: Any, source: str, pixels: Pixels) -> tuple[int, Any, np.ndarray]:
        """The number of fields, the array with an axis for them, and the places of `pixels`."""
        shape, whole = tuple(array.shape or ()), 12 * pixels.nside**2
        sizes, channels = sorted({whole, len(pixels)}), (self.channels,)
        layouts = [
            (*lead, size) for size in sizes for lead in {channels, channels * (channels != (1,))}
        ]
        if shape[1:] not in layouts:
            if shape in layouts:
                array = as_one_field(array)
            elif holds_realisations(array, layouts):
                array = merged(array)
            else:
                raise InputError(
                    f"{source} has shape {shape}, but a field has {self.channels} channel(s) of "
                    f"{' or '.join(map(str, sizes))} pixels, at nside {pixels.nside}."
                    + how_to_reshape(array, layouts)
                )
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

    def _check_frame(self, source: object, coordinates: str, angles: Sequence[float]) -> None:
        if len({coordinates, self.coordinates} - {""}) > 1 or not np.allclose(angles, self.angles):
            raise InputError(
                f"{source} is in another frame than the simulations: COORDSYS = {coordinates!r} "
                f"and ROT_Y, ROT_Z = {angles}, against {self.coordinates!r} and "
                f"{list(self.angles)}."
            )

    def _table(self, place: Place, pixels: Pixels) -> np.ndarray:
        path = place.path
        with open_fits(path) as file:
            table = place.read(file)
            names, cards = self._names(path, map_columns(table)), {**file[0].header, **table.header}
            self._check_frame(path, *frame_of(file, table))
            listed = next((n for n in table.columns.names if n.upper() in PIXEL_COLUMNS), None)
            ordering = ordering_of(cards, listed) or self.ordering
            factors = self._unit_factors(_units(table, names, cards), path)
            factors *= self._signs(path, names, polarisation_of(cards, path))
            maps = np.array([read_column(table, name, cards) for name in names])
            maps = maps if (factors == 1).all() else maps * factors
            nside = table.header.get("NSIDE") if listed else nside_of(maps.shape[1], path)
            known = table.data[listed].ravel().astype(np.int64) if listed else None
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
