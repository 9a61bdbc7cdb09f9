"""What the regressions estimate: the parameters u, and their products."""

import numpy as np

from skysieve.summaries.emulator import polynomials, ridge

MODAL = 0.7
"""A product's estimate tells modes apart if it cuts the variance that the others leave to this."""

LEAST_LEFT = 0.05
"""That variance must be more than rounding, or a polynomial's misfit."""


def products(d: int) -> tuple[np.ndarray, ...]:
    """The pairs of parameters whose products are estimated: all, or for d > 4 the squares."""
    return np.triu_indices(d) if d <= 4 else np.diag_indices(d)


def moments(u: np.ndarray) -> np.ndarray:
    """The parameters (n, d), their squares and, for d <= 4, their products, at zero mean."""
    i, j = products(u.shape[1])
    return np.hstack([u, u[:, i] * u[:, j] - (i == j)])


def targets(u: np.ndarray) -> np.ndarray:
    """What a node's summaries (n, width) estimate."""
    return np.hstack([u, moments(u)])


def modal_columns(t: np.ndarray, u: np.ndarray) -> np.ndarray:
    """The columns of the summaries t (n, width) that say more than the estimates of u (n, d) do.

    Where the data know a^2 but not the sign of a, the estimate of a is 0 for both modes.
    """
    d, truth, chosen = u.shape[1], targets(u), list[int]()
    for column, pair in enumerate(zip(*products(d), strict=True), 2 * d):
        x = np.hstack([polynomials(t[:, sorted({*pair})], 4), t[:, :d], t[:, chosen]])
        without, with_it = (
            (truth[:, column] - terms @ ridge(terms, truth[:, column])).var()
            for terms in (x, np.hstack([x, t[:, [column]]]))
        )
        if with_it < MODAL * without and without > LEAST_LEFT:
            chosen.append(column)
    return np.array(chosen, int)
