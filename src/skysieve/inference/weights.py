"""Weights that make simulations stand for the stated prior, whatever they were drawn from."""

from itertools import combinations

import numpy as np
from scipy import stats
from scipy.special import rel_entr

from skysieve.errors import InputError
from skysieve.inference.priors import Prior

FALSE_ALARM = 1e-3
"""How often simulations that were drawn from the prior are reweighted all the same."""

MAX_UNCOVERED = 0.03
MAX_DISTANCE = 0.1
MIN_CELL, SPLIT_COST = 8, 5.0


def effective_size(weights: np.ndarray) -> float:
    return float(weights.sum() ** 2 / (weights**2).sum())


def prior_weights(prior: Prior, theta: np.ndarray) -> np.ndarray:
    """prior(theta) / density of the simulations, for theta (n, d), with mean 1 where not 0.

    The weights are exactly 1 if the simulations inside the prior follow it. If not, they are
    matched to each marginal and, where that is not enough, to the simulations' local density.
    A prior that reaches well beyond the simulations is refused.
    """
    _refuse_uncovered(prior, theta)
    inside = prior.contains(theta)
    p = prior.cdf(theta[inside])
    w = np.ones(len(p))
    if len(p) < 20:
        return inside.astype(float)  # the caller refuses so few
    if _marginal_misfit(p) or _worst_pair(p, w):
        w = _rake(p, w)
    if _worst_pair(p, w):
        w = _rake(p, _cell_weights(p)[0])
    if pair := _worst_pair(p, w) or _empty_pair(p):
        a, b = (prior.names[i] for i in pair)
        raise InputError(
            f"The prior reaches well beyond the simulations: they leave part of the plane of "
            f"{a} and {b} empty, or nearly so. Narrow the prior, or add simulations there."
        )
    weights = np.zeros(len(theta))
    weights[inside] = w / w.mean()
    return weights


def _refuse_uncovered(prior: Prior, theta: np.ndarray) -> None:
    inside = prior.contains(theta)
    for name, values, p in zip(prior.names, theta.T, prior.cdf(theta).T, strict=True):
        low, high = values.min(), values.max()
        if high - low <= 1e-7 * max(abs(low), abs(high)):
            raise InputError(
                f"{name} is {low:g} in every simulation, so it cannot be inferred. Drop its prior."
            )
        gaps = np.diff(np.concatenate([[0.0], np.unique(p), [1.0]]))
        ends = (p.min(), 1 - p.max())
        # n draws from the prior leave gaps of about 1 / n, and rarely ten times that.
        chance = 10 / max(inside.sum(), 100)
        if sum(ends) > MAX_UNCOVERED + chance:
            raise InputError(
                f"The prior of {name} reaches well beyond the simulations, which span {low:.4g} to "
                f"{high:.4g}: {sum(ends):.0%} of it lies outside. Narrow the prior."
            )
        if inside.sum() >= 100 and gaps.max() > MAX_DISTANCE + chance:
            raise InputError(
                f"The prior of {name} reaches well beyond the simulations: a stretch that holds "
                f"{gaps.max():.0%} of it has none. Narrow the prior, or add simulations."
            )


def uniformity(p: np.ndarray) -> list[float]:
    """P-values that each column of prior quantiles (n, d) is uniform, whole and in its spread."""
    return [stats.kstest(x, "uniform").pvalue for x in (*p.T, *np.abs(2 * p.T - 1))]


def _marginal_misfit(p: np.ndarray) -> bool:
    tests = uniformity(p)
    return bool(min(tests) < FALSE_ALARM / len(tests))


def _cells(p: np.ndarray, per_cell: float) -> tuple[int, dict[tuple[int, int], np.ndarray]]:
    """The number of cells in a grid on each pair's plane, and each simulation's cell."""
    side = int(np.clip(np.sqrt(len(p) / per_cell), 2, 6))
    bins = np.minimum((p * side).astype(int), side - 1)
    pairs = combinations(range(p.shape[1]), 2)
    return side**2, {(i, j): bins[:, i] * side + bins[:, j] for i, j in pairs}


def _worst_pair(p: np.ndarray, w: np.ndarray) -> tuple[int, int] | None:
    """A pair of parameters whose weighted counts are not flat, by a chi-squared, if any."""
    n = effective_size(w)
    size, cells = _cells(p, 12 * len(p) / n)
    for pair, cell in cells.items():
        share = np.bincount(cell, w, size) / w.sum()
        chi2 = n * size * ((share - 1 / size) ** 2).sum()
        if stats.chi2.sf(chi2, size - 1) < FALSE_ALARM / len(cells):
            return pair
    return None


def _empty_pair(p: np.ndarray) -> tuple[int, int] | None:
    """A pair whose plane has cells with no simulation, where the prior expects 16 or more."""
    size, cells = _cells(p, 16)
    empty = {pair: np.mean(np.bincount(cell, minlength=size) == 0) for pair, cell in cells.items()}
    return next((pair for pair, share in empty.items() if share > 2 * MAX_UNCOVERED), None)


def _rake(p: np.ndarray, w: np.ndarray) -> np.ndarray:
    """Rescale `w` until every marginal is flat (iterative proportional fitting).

    Bins hold equal numbers of simulations, so they are narrow where those crowd, and are split
    where that would leave one with much of the prior.
    """
    count = int(np.clip(np.sqrt(len(p)) / 1.5, 5, 60))
    bins = []
    for x in p.T:
        distinct = np.unique(x)
        between = np.concatenate([[0.0], (distinct[1:] + distinct[:-1]) / 2, [1.0]])
        rank = np.cumsum(np.unique(x, return_counts=True)[1]) / len(x)
        progress = np.floor((np.concatenate([[0.0], rank]) + between) / 2 * count + 1e-9)
        edges = between[np.unique(progress, return_index=True)[1]]
        edges[-1] = 1.0
        index = np.clip(np.searchsorted(edges, x, side="right") - 1, 0, len(edges) - 2)
        bins.append((index, np.diff(edges)))
    for _ in range(30):
        for index, mass in bins:
            w = w * mass[index] / np.bincount(index, w)[index]
    return w


def _cell_weights(p: np.ndarray) -> tuple[np.ndarray, float]:
    """Prior mass over share of simulations, in cells that follow the steps in their density.

    The unit cube is split where that gains most likelihood, and each part likewise. Splits that
    do not repay `SPLIT_COST` are undone. Returns the weights (n,) and the net gain in nats.
    """
    n = len(p)
    if n < 2 * MIN_CELL:
        return np.ones(n), 0.0
    ordered, below = np.sort(p, axis=0), np.arange(1, n)[:, None] / n
    edges = np.clip((ordered[1:] + ordered[:-1]) / 2, 1e-9, 1 - 1e-9)
    gains = n * (rel_entr(below, edges) + rel_entr(1 - below, 1 - edges))
    least = max(MIN_CELL, n // 50)
    gains[ordered[1:] == ordered[:-1]] = gains[: least - 1] = gains[n - least :] = -1
    at = np.unravel_index(gains.argmax(), gains.shape)
    if gains[at] < 0:
        return np.ones(n), 0.0
    w, gain, left = np.empty(n), gains[at] - SPLIT_COST, p[:, at[1]] < edges[at]
    for part, start, width in ((left, 0.0, edges[at]), (~left, edges[at], 1 - edges[at])):
        inside = p[part]
        inside[:, at[1]] = (inside[:, at[1]] - start) / width
        within, more = _cell_weights(inside)
        w[part], gain = within * width / part.mean(), gain + more
    return (w, gain) if gain > 0 else (np.ones(n), 0.0)
