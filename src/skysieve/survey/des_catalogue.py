"""The DES Y3 catalogues, read through their index file. Tested on imitation files only."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from skysieve.errors import InputError
from skysieve.io.catalogues import CHUNK
from skysieve.io.hdf5 import dataset, open_hdf5
from skysieve.survey.catalogues import GalaxyChunk, ellipticity
from skysieve.survey.des_y3 import LENS_EDGES

METACAL = "catalog/metacal/unsheared"
SHEAR_STEP = 0.02
SOURCE_COLUMNS = (
    *("catalog/gold/ra", "catalog/gold/dec"),
    *(f"{METACAL}/{name}" for name in ("weight", "e_1", "e_2", "R11", "R22")),
)
LENS_COLUMNS = ("catalog/maglim/ra", "catalog/maglim/dec", "catalog/dnf/unsheared/zmean_sof")
LENS_WEIGHT = "catalog/maglim/weight"
PUBLISHED = [0.0046, 0.0083, 0.0126, 0.0145]
"""DES Y3's selection responses."""


def _rows(file: Any, selection: str) -> np.ndarray:
    """The ascending row numbers that the dataset `selection` lists."""
    rows = dataset(file, selection)[()]
    if rows.dtype.kind not in "iu" or not len(rows) or rows.min() < 0:
        raise InputError(f"In {file.filename}, {selection} is not a list of rows.")
    rows.sort()
    if not np.diff(rows).all():
        raise InputError(f"In {file.filename}, {selection} lists a row twice.")
    return np.asarray(rows, np.int64)


def _read(file: Any, rows: np.ndarray, names: Sequence[str]) -> Iterator[list[np.ndarray]]:
    """The columns `names` at the ascending `rows`, a chunk at a time."""
    columns = [dataset(file, name) for name in names]
    if len({column.shape for column in columns}) > 1:
        raise InputError(f"In {file.filename}, {', '.join(names)} differ in length.")
    if rows[-1] >= (size := len(columns[0])):
        raise InputError(f"{file.filename} selects row {rows[-1]}, but {names[0]} has {size} rows.")
    for part in np.split(rows, np.searchsorted(rows, np.arange(0, size, 4 * CHUNK))):
        if len(part):
            yield [x[part[0] : part[-1] + 1][part - part[0]].astype(float) for x in columns]


def _source_rows(file: Any, number: int, binning: str | None, shear: str = "") -> np.ndarray:
    """The rows of source bin `number`, as selected after the artificial `shear`, such as "1p".

    The catalogue may bin them in two ways: by SOMPZ's "bhat", and by lists in its "index".
    Unless `binning` chooses one, those that it has must agree.
    """
    selection = f"index/select_{shear}" if shear else "index/select"
    bhat = f"catalog/sompz/{f'sheared_{shear}' if shear else 'unsheared'}/bhat"
    listed = f"{selection}_bin{number}"
    found = []
    if binning != "index" and file.get(bhat) is not None and selection in file:
        rows = _rows(file, selection)
        found.append(rows[np.concatenate([x == number - 1 for (x,) in _read(file, rows, [bhat])])])
    if binning != "bhat" and listed in file:
        found.append(_rows(file, listed))
    if len(found) == 2 and not np.array_equal(*found):
        raise InputError(
            f"{file.filename} bins its sources in two ways, which differ in "
            f"{len(np.setxor1d(*found)):,} galaxies of bin {number}: by {bhat}, and by {listed}. "
            'Choose the one that your n(z) describe, with source_bins = "bhat" or "index" under '
            "[catalogue]."
        )
    if not found or not len(found[0]):
        places = {"bhat": f"{selection} with {bhat}", "index": listed}
        wanted = places[binning] if binning else " or ".join(places.values())
        remedy = f", or state `selection_response` (DES Y3's is {PUBLISHED})" if shear else ""
        raise InputError(
            f"{file.filename} has no galaxies of source bin {number} in {wanted}. Put the files "
            f"that it links to beside it{remedy}."
        )
    return found[0]


def selection_response(index: Path, numbers: np.ndarray, binning: str | None = None) -> list[float]:
    """R_s of each source bin: the mean over components of (<e>_+ - <e>_-) / 0.02.

    <e>_+ is the mean unsheared ellipticity of the galaxies selected after a shear of +0.01, with
    the weights that they get after that shear: weights respond to shear as cuts do.
    """

    def mean(file: Any, component: int, sign: str, number: int) -> float:
        shear = f"{component}{sign}"
        names = f"{METACAL}/e_{component}", f"catalog/metacal/sheared_{shear}/weight"
        chunks = _read(file, _source_rows(file, number, binning, shear), names)
        total, weight = np.sum([(e[w != 0] @ w[w != 0], w.sum()) for e, w in chunks], axis=0)
        return float(total / weight)

    with open_hdf5(index) as file:
        return [
            sum(mean(file, c, "p", i) - mean(file, c, "m", i) for c in (1, 2)) / (2 * SHEAR_STEP)
            for i in numbers
        ]


def des_sources(index: Path, numbers: np.ndarray, binning: str | None) -> Iterator[GalaxyChunk]:
    """The Metacalibration sources in the bins `numbers`."""
    with open_hdf5(index) as file:
        for i, number in enumerate(numbers):
            rows = _source_rows(file, number, binning)
            for ra, dec, w, e1, e2, r1, r2 in _read(file, rows, SOURCE_COLUMNS):
                yield GalaxyChunk(i, ra, dec, w, ellipticity(e1, e2, "des"), (r1 + r2) / 2)


def des_lenses(index: Path, numbers: np.ndarray, weighted: bool) -> Iterator[GalaxyChunk]:
    """The Maglim lenses in the bins `numbers`, with the catalogue's weights if `weighted`."""
    if not len(numbers):
        return
    with open_hdf5(index) as file:
        if weighted and file.get(LENS_WEIGHT) is None:
            raise InputError(
                f"{index} has no {LENS_WEIGHT}. Without Maglim's weights, observing conditions "
                "would pass for clustering. Give its weight maps as simulations.lenses.weights, or "
                "set unweighted_lenses = true under [catalogue]."
            )
        names = (*LENS_COLUMNS, LENS_WEIGHT) if weighted else LENS_COLUMNS
        for ra, dec, z, *weight in _read(file, _rows(file, "index/maglim/select"), names):
            w = weight[0] if weighted else np.ones(len(z))
            bins = np.searchsorted(LENS_EDGES, z, "right")
            for i, number in enumerate(numbers):
                yield GalaxyChunk(i, ra, dec, w).take(bins == number)
