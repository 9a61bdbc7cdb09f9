"""Redshift distributions in text files, and in the FITS files of two-point analyses."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from skysieve.errors import InputError, suggest
from skysieve.io.arrays import split_location
from skysieve.io.cells import folded, read_matrix
from skysieve.io.opening import FITS, fits_tables, open_fits

MAX_REDSHIFT = 6.0
MAX_NEGATIVE = 0.05
"""The share of a bin's integral that may be negative."""
MIDDLES = ("zmid", "zcenter", "zcentre", "z", "redshift")
EDGES = (*("zlow", "zlo", "zlower", "zmin", "zleft"), *("zhigh", "zhi", "zupper", "zmax", "zright"))
NO_BIN = re.compile(r".*(err|sigma|std).*")
TOTAL = re.compile(r".*(total|combined|nontomo).*|(n|nz|n\(z\)|dndz|bins?)?(tot|sum|all)(bins)?")


def _extension(path: Path, name: str | None, kind: str) -> tuple[list[str], np.ndarray]:
    """The n(z) table called `name`, or else the one whose name holds `kind`, or the only one."""
    with open_fits(path) as file:
        found = {hdu.name.lower(): hdu for hdu in fits_tables(file) if hdu.header.get("NZDATA")}
        if not found:
            raise InputError(f"{path} has no extension with NZDATA = T.")
        other = {"source": "lens", "lens": "source"}[kind]
        likely = [n for n in found if kind in n] or [n for n in found if other not in n]
        chosen = [n for n in found if n == name.lower()] if name else likely
        if len(chosen) != 1:
            raise InputError(
                f"Say which n(z) is the {kind} sample's, as in {path.name}:NAME. "
                + suggest(name or "", found)
            )
        table = found[chosen[0]]
        names = table.columns.names
        return names, np.column_stack([table.data[n] for n in names]).astype(float)


def _columns(path: Path, header: Sequence[str], x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The redshifts z (m,) and the bins' n (bins, m), among the columns of `x`."""
    names = [folded(name) for name in header]
    middle = [names.index(name) for name in MIDDLES if name in names]
    edges = [i for i, name in enumerate(names) if name in EDGES]
    if not middle and len(edges) == 1:
        raise InputError(f"{path} gives {header[edges[0]]} alone. Give the bins' middles, as z.")
    z_columns = middle[:1] or edges or [0]
    # A column with no name is a spreadsheet's row numbers.
    spare = [*z_columns, *middle, *edges, *(i for i, name in enumerate(names) if not name)]
    totals = [i for i, name in enumerate(names) if TOTAL.fullmatch(name) and (middle or edges)]
    if len({*spare, *totals}) < x.shape[1]:  # alone, the total is the one bin
        spare += totals
    z, n = x[:, z_columns].mean(1), np.delete(x, spare, 1).T
    for i, name in enumerate(names if middle or edges else ()):  # or it may be a title
        if NO_BIN.fullmatch(name) and len(n) > 1:
            raise InputError(f"{path} has a column {header[i]!r}, which is no bin. Remove it.")
    bins = [re.fullmatch(r"(\D*)(\d+)", name) for i, name in enumerate(names) if i not in spare]
    if all(bins) and len({found[1] for found in bins if found}) == 1:
        n = n[np.argsort([int(found[2]) for found in bins if found], kind="stable")]
    if len(z) < 5 or not len(n):
        raise InputError(f"{path} needs a column of redshifts, one for each bin, and 5 rows.")
    if (np.diff(z) > 0).any() and (np.diff(z) < 0).any():
        raise InputError(
            f"Column {z_columns[0] + 1} of {path} is taken for the redshift, but is not in order. "
            "Sort the rows, or name the columns in a header, such as 'z bin1 bin2'."
        )
    if any((np.diff(row[z.argsort()]) > 0).all() for row in n):
        raise InputError(
            f"{path} has a column that only rises, as a redshift or a row number does. Name the "
            "columns in a header, such as 'z_low z_mid z_high bin1', and leave out row numbers."
        )
    return z, n


def _total_among(n: np.ndarray) -> int | None:
    """The row of n (bins, m) that is a weighted sum of all the others, to 1%, if there is one."""
    if not 2 < len(n) < n.shape[1]:
        return None
    vectors, values, _ = np.linalg.svd(n / np.linalg.norm(n, axis=1)[:, None], full_matrices=False)
    # The combination of the rows that comes nearest to zero. No other may come as near.
    if values[-1] > 0.01 or values[-2] < 0.02:
        return None
    for weights in (vectors[:, -1], -vectors[:, -1]):
        total = int(weights.argmax())
        if (np.delete(weights, total) < -0.01 * weights[total]).all() and weights[total] > 0:
            return total
    return None


def read_redshifts(location: Path, kind: str) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each bin's z and n, in any normalisation. `kind` is "source" or "lens".

    "FILE:NAME" picks a FITS extension. Small negative values, which estimates have, become 0.
    """
    path, name = split_location(location)
    is_fits = path.suffix.lower() in FITS
    table = _extension(path, name, kind) if is_fits else read_matrix(path, MIDDLES + EDGES)
    z, n = _columns(path, *table)
    z, n = np.sort(z), n[:, z.argsort()]
    if not (np.isfinite(n).all() and np.isfinite(z).all()) or z[0] < 0 or not np.diff(z).all():
        raise InputError(f"{path} has a value that is not finite, or a z twice or below 0.")
    for i, row in enumerate(n, 1):
        total, far = np.trapezoid(row.clip(0), z), np.trapezoid(row * (z > MAX_REDSHIFT), z)
        if not -np.trapezoid(row.clip(max=0), z) < MAX_NEGATIVE * total:
            raise InputError(f"Bin {i} of {path} is empty, or largely negative.")
        if far > 1e-3 * total:
            raise InputError(f"Bin {i} of {path} reaches z = {z[-1]:g}; the limit is 6.")
    if (summed := _total_among(n)) is not None:
        raise InputError(
            f"Bin {summed + 1} of {path} is the sum of the others, so its galaxies would count "
            "twice. Remove that column, or name it 'total' in a header such as 'z bin1 bin2 total'."
        )
    return [(z, row.clip(0)) for row in n]
