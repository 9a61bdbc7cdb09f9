"""Which simulation each field belongs to, and the split that respects it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from skysieve.errors import InputError
from skysieve.io.fields import Fields
from skysieve.io.tables import Table
from skysieve.streams import stream

MIN_SIMULATIONS, MIN_HELD_OUT = 100, 20


def rows_of(fields: Fields, table: Table) -> np.ndarray:
    """Each field's row (n_fields,): its file's, or else one for each n_fields / n_rows fields."""
    rows = len(table.values)
    if len(per_file := fields.header.per_file) == rows:
        return np.arange(rows).repeat(per_file)
    if len(fields) % rows:
        raise InputError(
            f"{fields.source} has {len(fields)} fields and {table.path} has {rows} rows. "
            "The number of fields must be a multiple of the number of rows."
        )
    return np.arange(rows).repeat(len(fields) // rows)


def fields_each(ids: np.ndarray) -> int:
    """How many fields a simulation usually has."""
    return int(np.median(np.bincount(ids)))


def consecutive_boxes(n: int, size: int, theta: np.ndarray | None = None) -> np.ndarray:
    """The box (n,) of observed fields: `size` in a row share one, while `theta` stays the same."""
    new = np.arange(n) == 0
    if theta is not None:
        new[1:] = (theta[1:] != theta[:-1]).any(1)
    place = np.arange(n) - np.flatnonzero(new)[np.cumsum(new) - 1]
    return np.cumsum(place % size == 0) - 1


def named_boxes(groups: Sequence[object] | np.ndarray, n: int) -> np.ndarray:
    """The box (n,) of each field, from the user's labels."""
    labels = np.asarray(
        groups if all(map(np.isscalar, np.atleast_1d(np.array(groups, object)))) else ()
    )
    if labels.shape != (n,) or labels.dtype.kind not in "iufUSb":
        raise InputError(f"groups must give one label for each of the {n} fields: {labels.shape}.")
    if labels.dtype.kind == "f" and not np.isfinite(labels).all():
        raise InputError(f"groups has no label for field {np.isfinite(labels).argmin()}.")
    return np.unique(labels, return_inverse=True)[1]


@dataclass(frozen=True)
class Split:
    """The rows of the fields in each set. No simulation is in two."""

    training: np.ndarray
    validation: np.ndarray
    calibration: np.ndarray

    @classmethod
    def of(cls, ids: np.ndarray, order: np.ndarray, validation: int, calibration: int) -> "Split":
        """The last simulations in `order` are for calibration, and those before for validation."""
        sets = np.split(order, [len(order) - validation - calibration, len(order) - calibration])
        return cls(*(np.flatnonzero(np.isin(ids, members)) for members in sets))


def split_by_simulation(
    ids: np.ndarray,
    usable: np.ndarray,
    seed: int,
    validation: float = 0.1,
    calibration: int | None = None,
) -> Split:
    """Share out the `usable` simulations (a mask), given each field's simulation in `ids`.

    Unless its size is given, calibration takes 20% up to 100 simulations, and at least 10%.
    Validation takes its share, and at least 20.
    """
    order = stream(seed, "split").permutation(np.flatnonzero(usable))
    n = len(order)
    held = max(-(-n // 10), calibration or min(100, -(-n // 5)))
    if calibration and not MIN_HELD_OUT <= calibration <= n / 2:
        raise InputError(
            f"coverage.simulations must be from {MIN_HELD_OUT} to half of the {n} simulations."
        )
    return Split.of(ids, order, max(int(n * validation + 1e-9), MIN_HELD_OUT), held)


def paper_split(ids: np.ndarray, usable: np.ndarray) -> Split:
    """The CAMELS paper's 90/5/5, with its authors' shuffle, but enough held out for a 5% test."""
    order = np.random.default_rng(1).permutation(np.flatnonzero(usable))
    held = max(len(order) // 20, MIN_HELD_OUT)
    return Split.of(ids, order, held, held)
