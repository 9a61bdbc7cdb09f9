"""What a file states about its array, and how the array is made to agree with a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from skysieve.errors import InputError
from skysieve.io.cells import NUMBER
from skysieve.io.sizes import Size, stated_sizes
from skysieve.io.units import stated_unit, unit_factor

UNSEEN = -1.6375e30
"""HEALPix's value for a pixel without data."""

ANGLE_TOLERANCE = 0.1
"""The mean separation of the pairs in a bin differs a little from one catalogue to another."""


@dataclass(frozen=True)
class Header:
    """A FITS header, HDF5 attributes or a Quantity's unit. What is not stated is empty."""

    unit: str = ""
    polarisation: str = ""
    """POLCCONV: "COSMO" or "IAU", which differ in the sign of Stokes U."""
    entries: Sequence[Sequence[Any]] = ()
    """For each value of a two-point data vector, its label and its angle."""
    ordering: str = ""
    coordinates: str = ""
    sizes: Sequence[Size] = ()
    per_file: Sequence[int] = ()
    """If the array joins several files, the number of rows that each gives."""

    @classmethod
    def of(cls, cards: Mapping[str, Any], source: object) -> "Header":
        """The header that `cards`, with keywords in upper case, describe."""
        unit = next((cards[key] for key in ("BUNIT", "UNIT", "UNITS") if key in cards), "")
        return cls(
            unit=stated_unit(unit),
            polarisation=polarisation_of(cards, source),
            ordering=ordering_of(cards) or "",
            coordinates=coordinates_of(cards),
            sizes=stated_sizes(cards, source),
        )

    def remembered(self) -> dict[str, Any]:
        """The part of a run's `geometry` with which observations must agree."""
        facts = {key: getattr(self, key) for key in ("unit", "polarisation", "entries")}
        stated = {key: value for key, value in facts.items() if value}
        return {"header": stated} if stated else {}


def ordering_of(cards: Mapping[str, Any], column: str | None = None) -> str | None:
    """The ordering, "ring" or "nested", from the name of the pixel `column` or the header."""
    named = (column or "").upper().partition("HPIX_")[2]
    flag = {"True": "NEST", "1": "NEST", "False": "RING", "0": "RING"}.get(
        str(cards.get("NEST", cards.get("NESTED"))), ""
    )
    written = named or str(cards.get("ORDERING", flag)).strip().upper()[:4]
    return {"RING": "ring", "NEST": "nested"}.get(written)


def coordinates_of(cards: Mapping[str, Any]) -> str:
    """C for equatorial, G for galactic, E for ecliptic, or empty if the header does not say."""
    name = str(cards.get("COORDSYS", "")).strip().upper()
    return "C" if name in ("Q", "EQUATORIAL", "ICRS") else name[:1].strip("U")


def polarisation_of(cards: Mapping[str, Any], source: object) -> str:
    written = stated_unit(cards.get("POLCCONV", cards.get("POLCONV"))).upper()
    convention = "COSMO" if written in ("HEALPIX", "COSMOLOGICAL") else written
    if convention not in ("", "COSMO", "IAU"):
        raise InputError(f"{source} has POLCCONV = {written!r}. It must be 'COSMO' or 'IAU'.")
    return convention


def missing_values(cards: Mapping[str, Any], column: int | None = None) -> list[float]:
    """The values that mark a lack of data, in an image or in a table's `column` (from 1)."""

    def numbers(*keys: str) -> list[float]:
        texts = [str(cards[key]).upper().replace("D", "E") for key in keys if key in cards]
        return [float(text) for text in texts if NUMBER.fullmatch(text) and "," not in text]

    keys = ("TNULL", "TSCAL", "TZERO") if column else ("BLANK", "BSCALE", "BZERO")
    blank, scale, zero = (f"{key}{column or ''}" for key in keys)
    scaled = [x * cards.get(scale, 1) + cards.get(zero, 0) for x in numbers(blank)]
    return scaled + numbers("BAD_DATA", "_FILLVALUE", "FILL_VALUE", "MISSING_VALUE")


def blanked(x: np.ndarray, missing: Sequence[float]) -> np.ndarray:
    """`x` with NaN for the `missing` values, which a header gives to about six digits."""
    for value in missing if x.dtype.kind in "fiu" else ():
        tolerance = 1e-5 * abs(value) if x.dtype.kind == "f" else 0
        with np.errstate(over="ignore", invalid="ignore"):
            found = np.abs(x - np.float64(value)) <= tolerance
        x = np.where(found, np.nan, x) if found.any() else x
    return x


@dataclass(frozen=True)
class Described:
    """An unread array with its header. Reading scales it by `factor`; `missing` values are NaN."""

    array: Any
    header: Header
    missing: Sequence[float] = ()
    factor: float = 1.0

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape or ())

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.array.dtype if self.factor == 1 else float)

    def __getitem__(self, index: Any) -> np.ndarray:
        x = blanked(np.asarray(self.array[index]), self.missing)
        return x if self.factor == 1 else x * np.float64(self.factor)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self[np.arange(self.shape[0]) if self.shape else ()], dtype)


def described(array: Any, header: Header, missing: Sequence[float] = ()) -> Any:
    """`array` with its header attached, or unchanged if the header is empty."""
    return Described(array, header, missing) if missing or header != Header() else array


def header_of(array: Any) -> Header:
    return getattr(array, "header", Header())


def converted(array: Any, wanted: Header, source: object, other: str = "the simulations") -> Any:
    """`array` in the unit, and the order of two-point entries, that the `other` fields have."""
    header = header_of(array)
    if header.entries and wanted.entries:
        values = np.asarray(array)[..., _entry_order(header, wanted, source, other)]
        array = Described(values, header := replace(header, entries=wanted.entries))
    factor = unit_factor(header.unit, wanted.unit, source, other)
    if factor == 1 or array.dtype.kind not in "fiub":
        return array
    return Described(array, replace(header, unit=wanted.unit), [UNSEEN], factor)


def _entry_order(header: Header, wanted: Header, source: object, other: str) -> list[int]:
    found = {label: (i, angle) for i, (label, angle) in enumerate(header.entries)}
    for label, angle in wanted.entries:
        if label not in found:
            raise InputError(f"{source} lacks {label}, which is in the data vector of {other}.")
        ours = found[label][1]
        if angle and ours and abs(ours / angle - 1) > ANGLE_TOLERANCE:
            raise InputError(
                f"{source} has {label} at ANG = {ours:g}, against {angle:g} in {other}. Measure "
                "both in the same angular bins."
            )
    return [found[label][0] for label, _ in wanted.entries]


def check_polarisation(found: str, wanted: str, source: object, other: str) -> None:
    """Refuse another POLCCONV where it is unknown which channel is Stokes U."""
    if found and wanted and found != wanted:
        raise InputError(
            f"{source} has POLCCONV = {found}, against {wanted} in {other}. Change the sign of "
            f"Stokes U, and set POLCCONV = {wanted}."
        )
