"""Which simulation each field belongs to, and the split and the folds that respect it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from skysieve.errors import InputError
from skysieve.io.fields import Fields
from skysieve.io.tables import Table
from skysieve.parameters.weights import effective_size
from skysieve.streams import stream

MIN_SIMULATIONS, MIN_HELD_OUT, ENOUGH_HELD_OUT = 100, 20, 30
FOLDS = 5
ENOUGH_RANKED = 2000
"""The tests are fitted for as many folds as it takes to rank a sky among this many simulations."""


def rows_of(fields: Fields, table: Table) -> np.ndarray:
    """Each field's row (n_fields,): its file's, or else one for each n_fields / n_rows fields."""
    rows = len(table.values)
    if len(per_file := fields.header.per_file) == rows:
        return np.arange(rows).repeat(per_file)
    if len(fields) % rows:
        count = f"{len(fields)} fields"
        if len(per_file) == len(fields) < sum(per_file):
            count = f"{len(per_file)} files, with {sum(per_file)} along their first axes in all,"
        raise InputError(
            f"{fields.source} has {count} and {table.path} has {rows} rows. "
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
    """The rows of the fields in each set. No simulation is in two.

    A cross-fitted run trains on them all. Its other two sets are empty, and its folds stand in.
    """

    training: np.ndarray
    validation: np.ndarray
    calibration: np.ndarray

    @property
    def fitted(self) -> np.ndarray:
        """All but the calibration set."""
        return np.union1d(self.training, self.validation)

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


def _effective(rows: np.ndarray, ids: np.ndarray, weights: np.ndarray) -> float:
    """The effective number of simulations among the fields in `rows`."""
    return effective_size(w) if (w := weights[np.unique(ids[rows])]).any() else 0.0


def split_for_prior(
    ids: np.ndarray, weights: np.ndarray, seed: int, validation: float, calibration: int | None
) -> Split:
    """As `split_by_simulation`, given each simulation's importance weight under the stated prior.

    The split ignores the prior, so that a new prior needs no new compressor. If that holds out too
    few inside the prior, only simulations inside it are held out.
    """
    inside = weights > 0
    split = split_by_simulation(ids, np.ones_like(inside), seed, validation, calibration)
    sizes = [_effective(rows, ids, weights) for rows in (split.calibration, split.validation)]
    if min(sizes[0], 2 * sizes[1]) < ENOUGH_HELD_OUT:
        # Under a tight prior few of those inside it count, so up to half are held out.
        total, n = _effective(np.arange(len(ids)), ids, weights), int(inside.sum())
        if (
            calibration is None
            and n >= MIN_SIMULATIONS
            and total < min(n / 2, 10 * ENOUGH_HELD_OUT)
        ):
            calibration = min(n // 2, int(1.3 * ENOUGH_HELD_OUT * n / total))
        split = split_by_simulation(ids, inside, seed, validation, calibration)
        split = replace(split, training=np.union1d(split.training, np.flatnonzero(~inside[ids])))
    return check_calibration(split, ids, weights)


def check_calibration(split: Split, ids: np.ndarray, weights: np.ndarray) -> Split:
    """Refuse a split whose calibration set cannot give a p-value of 0.05."""
    inside, total = np.count_nonzero(weights), _effective(np.arange(len(ids)), ids, weights)
    # Half of a cross-fitted run's simulations must do, as in the largest calibration set.
    ranked = _effective(split.calibration, ids, weights) if len(split.calibration) else total / 2
    if inside < MIN_SIMULATIONS or ranked < MIN_HELD_OUT - 1:
        raise InputError(
            f"Too few simulations for this prior: {inside} of {len(weights)} lie inside it, with "
            f"an effective sample size of {total:.0f}, too few to calibrate a 5% test. Run with a "
            "wider prior, and give this one to Analysis.posterior as `priors`, which takes any "
            "that lies within the simulations. Or add simulations."
        )
    return split


def no_split(ids: np.ndarray, weights: np.ndarray) -> Split:
    """The split of a cross-fitted run."""
    none = np.empty(0, int)
    return check_calibration(Split(np.arange(len(ids)), none, none), ids, weights)


def assign_folds(ids: np.ndarray, seed: int) -> np.ndarray:
    """Each field's fold (n_fields,). It ignores the prior, so a new one needs no new compressor."""
    return np.asarray(stream(seed, "folds").permutation(ids.max() + 1)[ids] % FOLDS)


def without_fold(
    rows: np.ndarray, held: np.ndarray, ids: np.ndarray, weights: np.ndarray, seed: int
) -> Split:
    """The fields in `rows`, of which those that are `held` (a mask) are for calibration.

    A tenth of the simulations, and an effective 20 under their `weights`, are for validation.
    """
    others = rows[~held]
    usable = np.intersect1d(ids[others], np.flatnonzero(weights))
    share = np.clip(MIN_HELD_OUT / _effective(others, ids, weights), 1 / 8, 0.4)
    chosen = stream(seed, "validation").permutation(usable)[: round(share * len(usable))]
    validates = np.isin(ids[others], chosen)
    return Split(others[~validates], others[validates], rows[held])
