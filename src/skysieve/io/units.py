"""Units as headers spell them, and the factors between them."""

import re
import warnings
from functools import cache

from skysieve.errors import InputError

_UNSTATED = ("unknown", "none", "n/a", "na", "-", "arbitrary", "undefined")
_TEMPERATURE_SCALES = {"cmb": "cmb", "thermo": "cmb", "rj": "rj", "antenna": "rj"}
_TEMPERATURE_SCALE = re.compile(
    r"[\s_,]*(?P<bracket>[({])?(?P<name>cmb|thermo|rj|antenna)(dynamic)?(?(bracket)[)}])", re.I
)
_SPELLINGS = {
    r"\b(mu|micro|[uµμ])[ _-]?k(elvin)?(?![a-z])": "uK",
    r"\bmilli[ _-]?k(elvin)?\b": "mK",
    r"\bk(elvin)?(?![a-z])": "K",
    r"\bdeg(rees?)?\b": "deg",
    r"\barc[ _-]?min(ute)?s?\b": "arcmin",
    r"\barc[ _-]?sec(ond)?s?\b": "arcsec",
    r"\brad(ians?)?\b": "rad",
    r"\bcounts?\b": "ct",
    r"\((\w+)\)(?=[\^*])": r"\1",
    r"^(dimensionless|unitless)$": "1",
}


def stated_unit(text: object) -> str:
    """A header's unit, or "" where it has none or a placeholder such as "unknown"."""
    unit = str(text or "").strip().strip("[]")
    return "" if unit.casefold() in _UNSTATED else unit


def respelled(unit: str) -> str:
    """As astropy spells it, and without a temperature scale: "muK_CMB" becomes "uK"."""
    unit, temperatures = _TEMPERATURE_SCALE.subn("", unit)
    for pattern, spelling in _SPELLINGS.items():
        unit = re.sub(pattern, spelling, unit, flags=re.I)
    return unit.replace("MK", "mK") if temperatures else unit


@cache
def _factor(unit: str, wanted: str) -> float | None:
    from astropy import units  # slow to import

    scales = (_TEMPERATURE_SCALE.search(text) for text in (unit, wanted))
    if len({_TEMPERATURE_SCALES[found["name"].lower()] for found in scales if found}) > 1:
        return None  # from antenna to thermodynamic temperature takes the frequency
    unit, wanted = respelled(unit), respelled(wanted)
    try:
        with warnings.catch_warnings(action="ignore"):
            return float(units.Unit(unit).to(wanted))
    except (ValueError, TypeError):
        return 1.0 if unit.casefold() == wanted.casefold() else None


def unit_factor(unit: str, wanted: str, source: object, other: str = "the simulations") -> float:
    """What turns values in `unit` into values in `wanted`. It is 1 if either is not stated."""
    if not unit or not wanted or unit == wanted:
        return 1.0
    if (factor := _factor(unit, wanted)) is None:
        raise InputError(
            f"{source} is in the unit {unit!r}, which cannot be converted to {wanted!r}, the unit "
            f"of {other}. Convert the values, or correct the stated unit (BUNIT or TUNITn in FITS)."
        )
    return factor
