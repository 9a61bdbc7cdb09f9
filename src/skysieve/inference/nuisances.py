"""Marginalised parameters as independent unit normals, so that a sampler can share them."""

import numpy as np
from scipy.special import ndtr

from skysieve.parameters.weights import own_marginal

GRID = np.linspace(-4, 4, 1601)
LEVELS = ndtr(GRID)
"""A nuisance's table holds its values at these quantiles of its prior."""


def at_normal(table: np.ndarray, w: np.ndarray) -> np.ndarray:
    """The nuisances (m, q) at unit normals w (m, q), from their `table` (q, len(LEVELS))."""
    columns = [np.interp(x, GRID, values) for x, values in zip(w.T, table, strict=True)]
    return np.reshape(columns, w.shape[::-1]).T


def independent(columns: np.ndarray, known: np.ndarray, simulations: int) -> np.ndarray:
    """What each of `columns` (n, q) adds to the parameters `known` (n, d) and to those before it.

    A table may list S_8 beside sigma_8 and Omega_m. Varied freely, it would take the likelihood
    where no simulation is, so such a column is dropped, and a correlated one is regressed.
    """
    first = known.shape[1]
    for x in columns.T:
        simple = [np.ones((len(x), 1)), known, known**2, known**3]
        i, j = np.triu_indices(known.shape[1], 1)
        terms = np.hstack([*simple, known[:, i] * known[:, j]])[:, : simulations // 10]
        r = x - terms @ np.linalg.lstsq(terms, x)[0]
        left = r.var() / x.var() / (1 - terms.shape[1] / simulations)
        if left > 0.05:
            # Not its ranks, in which a linear effect would saturate, and lose its tails.
            own = x if left > 0.85 else r
            known = np.column_stack([known, own_marginal(own).standardise(own)])
    return known[:, first:]
