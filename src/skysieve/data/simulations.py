"""Which simulation each field belongs to, and the split that respects it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from skysieve.data.fields import Fields
from skysieve.data.tables import read_table
from skysieve.errors import InputError
from skysieve.streams import stream

MIN_SIMULATIONS = 100


def identify_simulations(
    fields: Fields, path: Path, names: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """The named parameters (n_simulations, len(names)), and each field's row in them (n_fields,).

    n_fields / n_rows consecutive fields belong to each row of the table at `path`. Rows that
    repeat are one simulation: if split apart, they would leak between the sets.
    """
    table = read_table(path, names)
    theta = table.values
    if len(fields) % len(theta):
        raise InputError(
            f"{fields.source} has {len(fields)} fields and {path} has {len(theta)} rows. "
            "The number of fields must be a multiple of the number of rows."
        )
    ids = np.empty(len(theta), dtype=int)
    seen: dict[tuple[str, ...], int] = {}
    firsts: list[int] = []
    for i, row in enumerate(table.rows):
        # Neighbours may differ in a column that only counts the fields.
        follows = i > 0 and (theta[i] == theta[i - 1]).all()
        ids[i] = seen.setdefault(row, ids[i - 1] if follows else len(firsts))
        if ids[i] == len(firsts):
            firsts.append(i)
    return theta[firsts], ids.repeat(len(fields) // len(theta))


@dataclass(frozen=True)
class Split:
    """The rows of the fields in each set. No simulation is in two."""

    training: np.ndarray
    validation: np.ndarray
    calibration: np.ndarray


def split_by_simulation(ids: np.ndarray, usable: np.ndarray, seed: int) -> Split:
    """Share out the `usable` simulations (a mask), given each field's simulation in `ids`.

    Calibration takes 20% up to 100 simulations, and at least 10%. Validation takes 10%, and
    at least 20.
    """
    shuffled = stream(seed, "split").permutation(np.flatnonzero(usable))
    n = len(shuffled)
    calibration = max(-(-n // 10), min(100, -(-n // 5)))
    validation = max(n // 10, 20)
    sets = np.split(shuffled, [n - validation - calibration, n - calibration])
    return Split(*(np.flatnonzero(np.isin(ids, members)) for members in sets))
