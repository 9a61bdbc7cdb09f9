"""Arrays in FITS files: an image, or the data vector of a two-point file."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from skysieve.errors import InputError
from skysieve.io.headers import Described, Header, described, missing_values
from skysieve.io.units import stated_unit, unit_factor


def _cards(file: Any, hdu: Any) -> dict[str, Any]:
    """An HDU's keywords, over those of an empty primary header. KEY_UNIT is KEY's comment."""
    headers = [hdu.header] if file[0].header.get("NAXIS") else [file[0].header, hdu.header]
    values, comments = {}, {}
    for card in (card for header in headers for card in header.cards):
        card.verify("silentfix+ignore")  # one malformed card need not make the image unreadable
        values[card.keyword.upper()] = (
            card.value if isinstance(card.value, str | float | int) else ""
        )
        comments[f"{card.keyword.upper()}_UNIT"] = card.comment
    return comments | values


def is_covariance(hdu: Any) -> bool:
    named = re.fullmatch(r"COV(MAT|ARIANCE)?", hdu.name.upper())
    return bool(hdu.is_image and (named or hdu.header.get("COVDATA")))


def image_of(path: Path, file: Any, hdu: Any) -> Any:
    cards = _cards(file, hdu)  # before the data, whose scaling takes BLANK out of the header
    return described(hdu.data, Header.of(cards, path), missing_values(cards))


def two_point_tables(path: Path, file: Any) -> list[Any]:
    """The 2PTDATA tables, in the order of the covariance if that states one."""
    tables = [hdu for hdu in file if hdu.header.get("2PTDATA") and not hdu.is_image]
    covariance: Any = next((hdu.header for hdu in file if is_covariance(hdu)), {})
    numbers = [int(key[5:]) for key in covariance if re.fullmatch(r"NAME_\d+", key)]
    if not (tables and numbers):
        return tables
    numbers.sort(key=lambda i: covariance.get(f"STRT_{i}", i))
    names = [str(covariance[f"NAME_{i}"]).upper() for i in numbers]
    by_name = {table.name.upper(): table for table in tables}
    if lacking := [name for name in names if name not in by_name]:
        raise InputError(f"The covariance in {path} lists {lacking[0]}, but it has no such table.")
    return [by_name[name] for name in names]


def data_vector(path: Path, tables: Sequence[Any]) -> Described:
    """The tables' VALUE columns end to end, each value labelled with its table and bins."""
    values, entries = [], []
    for table in tables:
        columns = {column.name.upper(): column for column in table.columns}
        if "VALUE" not in columns:
            raise InputError(f"The two-point table {table.name} of {path} has no VALUE column.")
        data, n = table.data, len(table.data)
        keys = [key for key in ("BIN1", "BIN2", "ANGBIN") if key in columns]
        bins = [", ".join(f"{key} = {data[key][i]:g}" for key in keys) for i in range(n)]
        bins = bins if len(set(bins)) == n else [f"row {i}" for i in range(n)]
        angles = np.zeros(n)
        if "ANG" in columns:
            unit = stated_unit(columns["ANG"].unit)
            is_angle = unit.lower().startswith(("arc", "deg", "rad"))  # and not a multipole
            angles = data["ANG"] * unit_factor(unit if is_angle else "", "arcmin", path, "angles")
        labels = [f"{table.name.lower()} ({where})" for where in bins]
        entries += [[*pair] for pair in zip(labels, np.nan_to_num(angles).tolist(), strict=True)]
        values.append(data["VALUE"])
    return Described(np.concatenate(values), Header(entries=entries))
