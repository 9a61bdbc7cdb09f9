"""The DES Y3 catalogues, through their index file. This reader has met only stand-ins."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from skysieve.data.catalogues import CHUNK
from skysieve.data.hdf5 import dataset, open_hdf5
from skysieve.errors import InputError
from skysieve.survey.catalogues import Galaxies, ellipticity
from skysieve.survey.des_y3 import LENS_EDGES

METACAL, SHEAR_STEP = "catalog/metacal/unsheared", 0.02
SOURCE_COLUMNS = (
    *("catalog/gold/ra", "catalog/gold/dec"),
    *(f"{METACAL}/{name}" for name in ("weight", "e_1", "e_2", "R11", "R22")),
)
LENS_COLUMNS = ("catalog/maglim/ra", "catalog/maglim/dec", "catalog/dnf/unsheared/zmean_sof")


def _selected(file: Any, selection: str, names: tuple[str, ...]) -> Iterator[list[np.ndarray]]:
    """The columns `names` at a selection, which is a list of rows."""
    rows, columns = dataset(file, f"index/{selection}")[()], [dataset(file, n) for n in names]
    if len({column.shape for column in columns}) > 1:
        raise InputError(f"In {file.filename}, {', '.join(names)} differ in length.")
    size = len(columns[0])
    if rows.dtype.kind not in "iu" or not len(rows) or rows.min() < 0 or rows.max() >= size:
        raise InputError(f"In {file.filename}, index/{selection} is not a list of its rows.")
    rows.sort()
    if not np.diff(rows).all():
        raise InputError(f"In {file.filename}, index/{selection} lists a row twice.")
    for part in np.split(rows, np.searchsorted(rows, np.arange(0, size, 4 * CHUNK))):
        if len(part):
            yield [x[part[0] : part[-1] + 1][part - part[0]].astype(float) for x in columns]


def selection_response(index: Path, numbers: np.ndarray) -> list[float]:
    """R_s of each bin: how the mean ellipticity moves with the selection of a sheared catalogue."""

    def mean(file: Any, component: int, sign: str, number: int) -> float:
        selection = f"select_{component}{sign}_bin{number}"
        if f"index/{selection}" not in file:
            raise InputError(
                f"{index} has no index/{selection}, so state `selection_response`. DES Y3's is "
                "[0.0046, 0.0083, 0.0126, 0.0145]."
            )
        chunks = _selected(file, selection, (f"{METACAL}/e_{component}", f"{METACAL}/weight"))
        total, weight = np.sum([(e @ w, w.sum()) for e, w in chunks], axis=0)
        return float(total / weight)

    with open_hdf5(index) as file:
        return [
            sum(mean(file, c, "p", i) - mean(file, c, "m", i) for c in (1, 2)) / (2 * SHEAR_STEP)
            for i in numbers
        ]


def des_galaxies(index: Path, sources: np.ndarray, lenses: np.ndarray) -> Iterator[Galaxies]:
    """The bins of Metacalibration and of Maglim that have these numbers."""
    with open_hdf5(index) as file:
        for ra, dec, z in _selected(file, "maglim/select", LENS_COLUMNS) if len(lenses) else ():
            bins = np.searchsorted(LENS_EDGES, z, "right")
            for i, number in enumerate(lenses):
                yield Galaxies(i, ra, dec, np.ones(len(z))).take(bins == number)
        for i, number in enumerate(sources):
            for ra, dec, w, e1, e2, r1, r2 in _selected(
                file, f"select_bin{number}", SOURCE_COLUMNS
            ):
                yield Galaxies(i, ra, dec, w, ellipticity(e1, e2, "des"), (r1 + r2) / 2)
