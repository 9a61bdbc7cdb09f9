"""The sizes of pixels, patches and boxes that headers state, checked against the configuration."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from skysieve.errors import InputError
from skysieve.io.units import respelled

TOLERANCE = 0.01
"""It allows for a size that was rounded when it was typed."""

MASK_TOLERANCE = 0.03
"""A mask is applied pixel by pixel, and is often shared by maps of slightly different sides."""

ARCMIN = {"deg": 60.0, "arcmin": 1.0, "arcsec": 1 / 60, "mas": 1 / 60000, "rad": 10800 / math.pi}
MPC_H = {"mpc/h": 1.0, "kpc/h": 1e-3, "gpc/h": 1e3}
HUBBLE = (0.6, 0.8)
"""The range of h that is allowed for a length in Mpc, since a run does not know the file's."""

_PIXEL = r"(PIX(EL)?|CELL|VOXEL)(SIZE|SCALE?|WIDTH|RES)[12XY]?|RESO|SECPIX[12]?"
_PIXEL_WITH_UNIT = r"PIX(EL)?|RES|DX"
_PATCH = r"FOV|FIELDOFVIEW|SIDEANGLE|OPENINGANGLE"
_BOX = r"BOX(SIZE|LENGTH|LEN|SIDE)|LBOX"
_KEYWORD = re.compile(
    rf"(?:(?P<pixel>{_PIXEL}|(?:{_PIXEL_WITH_UNIT})(?=.))|(?P<patch>{_PATCH})|(?P<box>{_BOX})"
    r"|SIDE(?=.)|SIDELENGTH)(?P<unit>DEG(REES)?|ARCMIN|ARCSEC|RAD|[KMG]PCH?)?"
)


@dataclass(frozen=True)
class Size:
    """The side of a pixel or, if `whole`, of the field."""

    keyword: str
    value: float
    units: tuple[str, ...]
    """Those that it may be in: all the usual ones, where the file names none."""
    whole: bool
    source: str = field(compare=False)


def _units_in(text: object) -> tuple[str, ...]:
    """The first angle or length that `text` names, as in the comment "[arcmin] pixel size"."""
    plain = respelled(str(text)).lower()
    if length := re.search(r"(h\^?\{?-1\}? ?)?([kmg]pc)( ?/ ?h|_?h| h\^?-1)?", plain):
        return (length[2] + ("/h" if length[1] or length[3] else ""),)
    return tuple(re.findall(rf"\b({'|'.join(ARCMIN)})\b", plain)[:1])


def _positive(value: Any) -> list[float]:
    values = np.ravel(value)
    return [float(x) for x in values if 0 < x < np.inf] if values.dtype.kind in "fiu" else []


def _wcs_sizes(cards: Mapping[str, Any], source: object) -> list[Size]:
    """From the CD matrix, or CDELT and the PC matrix (Greisen & Calabretta 2002, section 2.1)."""

    def number(key: str, default: float) -> float:
        return float(value) if isinstance(value := cards.get(key), int | float) else default

    axes, sizes = (1, 2), []
    has_cd = any(f"CD{i}_{j}" in cards for i in axes for j in axes)
    has_pc = any(f"PC{i}_{j}" in cards for i in axes for j in axes)
    celestial = re.match(r"RA-|DEC-|.LON|.LAT|(RA|DEC)$", str(cards.get("CTYPE1", "")).upper())
    for j in axes:
        if has_cd:
            keyword, steps = f"CD{j}_{j}", [number(f"CD{i}_{j}", 0) for i in axes]
        elif has_pc or f"CDELT{j}" in cards:
            keyword = f"CDELT{j}" + " times PC" * has_pc
            steps = [number(f"CDELT{i}", 1) * number(f"PC{i}_{j}", i == j) for i in axes]
        else:
            continue
        value, unit = math.hypot(*steps), str(cards.get(f"CUNIT{j}", "")).strip()
        units = _units_in(unit or ("deg" if celestial else ""))
        if not (unit or units or math.isclose(value, 1)):  # 1 is the default of an empty WCS
            units = (*ARCMIN, *MPC_H)
        if units and value:
            sizes.append(Size(keyword, value, units, False, str(source)))
    return sizes


def stated_sizes(cards: Mapping[str, Any], source: object) -> tuple[Size, ...]:
    """Keywords are in upper case, and "KEY_UNIT" holds the unit or the FITS comment of "KEY".

    A WCS overrules the other keywords, which resampling tends to leave as they were.
    """
    if sizes := _wcs_sizes(cards, source):
        return tuple(sizes)
    for key, value in cards.items():
        note = cards.get(f"{key}_UNIT") or cards.get(f"{key}_UNITS", "")
        # LensTools writes the side as ANGLE, which elsewhere may be a rotation.
        lenstools = key == "ANGLE" and not re.search("rot|position|orient", str(note), re.I)
        if found := _KEYWORD.fullmatch("FOV" if lenstools else re.sub(r"[\W_]", "", key)):
            usual = (*(() if found["box"] else ARCMIN), *(() if found["patch"] else MPC_H))
            units = _units_in(found["unit"] or note) or usual
            sizes += [
                Size(key, x, units, not found["pixel"], str(source)) for x in _positive(value)
            ]
    return tuple(sizes)


def _ranges(size: Size, units: Mapping[str, float], tolerance: float) -> list[tuple[float, float]]:
    """The intervals in which `size` may lie, in the unit that is 1 in `units`."""
    values = [size.value * units[unit] for unit in size.units if unit in units]
    without_h = [size.value * units[f"{u}/h"] for u in size.units if f"{u}/h" in units]
    exact = [(x * (1 - tolerance), x * (1 + tolerance)) for x in values + without_h]
    return exact + [(x * HUBBLE[0], x * HUBBLE[1]) for x in without_h]


def check_pixel_size(
    sizes: Sequence[Size], pixel_arcmin: float, shape: Sequence[int], tolerance: float = TOLERANCE
) -> None:
    """Refuse an angle that contradicts a patch of `shape`."""
    _check(sizes, ARCMIN, pixel_arcmin, shape, f"pixel_arcmin = {pixel_arcmin:g}", tolerance)


def check_box_side(sizes: Sequence[Size], side_mpc_h: float, pixels: int) -> None:
    """Refuse a length that contradicts a box with `pixels` on a side."""
    _check(sizes, MPC_H, side_mpc_h / pixels, [pixels], f"side_mpc_h = {side_mpc_h:g}")


def _check(
    sizes: Sequence[Size],
    units: Mapping[str, float],
    pixel: float,
    counts: Sequence[int],
    setting: str,
    tolerance: float = TOLERANCE,
) -> None:
    for size in sizes:
        ranges = _ranges(size, units, tolerance)
        expected = [pixel * n for n in counts] if size.whole else [pixel]
        if ranges and not any(low <= x <= high for low, high in ranges for x in expected):
            unit = f" {size.units[0]}" if len(size.units) == 1 else ""
            raise InputError(
                f"{size.source} states a {'side' if size.whole else 'pixel size'} of "
                f"{size.value:g}{unit} ({size.keyword}), but the run has {setting}, with "
                f"{counts[-1]} pixels across. Resample the field to the run's pixels, or "
                "correct the header or [geometry], whichever is wrong."
            )
