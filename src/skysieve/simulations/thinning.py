"""Fewer fields for a fit, from as many simulations as possible."""

import numpy as np


def thin(
    rows: np.ndarray, ids: np.ndarray, most: int, rng: np.random.Generator, least: int = 1
) -> np.ndarray:
    """At most `most` of the fields in `rows`, in order. `ids` has every field's simulation.

    Each simulation keeps the same number of random fields, or all that it has. Simulations are
    dropped only where they could not each keep `least`.
    """
    if len(rows) <= most:
        return rows
    simulations = rng.permutation(np.unique(ids[rows]))[: max(1, most // least)]
    rows = rng.permutation(rows[np.isin(ids[rows], simulations)])
    rows = rows[np.argsort(ids[rows], kind="stable")]
    place = np.arange(len(rows)) - np.searchsorted(ids[rows], ids[rows])
    return np.sort(rows[place < most // len(simulations)])


def thinned_weights(weights: np.ndarray, rows: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """The `weights` of the fields in `rows`, raised so that each simulation keeps its total."""
    kept = ids[rows]
    return np.asarray(weights[rows] * (np.bincount(ids)[kept] / np.bincount(kept)[kept]))
