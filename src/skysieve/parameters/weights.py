"""Importance weights, from the distribution of the simulations' parameters to a prior.

Most functions take ranks p: each parameter's quantile in the prior, from `Prior.ranks`.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations
from math import comb

import numpy as np
from scipy import stats
from scipy.spatial import ConvexHull
from scipy.special import rel_entr

from skysieve.parameters.priors import NORMAL_EDGE, Marginal, Prior

FALSE_ALARM = 1e-3
"""How often simulations that were drawn from the prior are reweighted all the same."""

MIN_EMPTY = 0.06
"""The share of a plane that must have no simulation, for a design to count as leaving it empty."""

MIN_CELL = 8
SPLIT_COST = 5.0
"""In nats."""
MAX_LEVELLING = 3.0
MIN_REACHED = 0.01
FENCE = 1.5
"""Tukey's fence for outliers, in interquartile ranges. No flat design reaches it."""


def effective_size(weights: np.ndarray) -> float:
    """Kish's effective sample size."""
    return float(weights.sum() ** 2 / (weights**2).sum())


def prior_weights(prior: Prior, theta: np.ndarray) -> np.ndarray:
    """prior(theta) / density of the simulations, for theta (n, d), with mean 1 where not 0.

    The weights are exactly 1 if the simulations inside the prior follow it. If not, they are
    matched to each marginal and, where that is not enough, to the simulations' local density.
    """
    inside = prior.contains(theta)
    if inside.sum() < 20:
        return inside.astype(float)  # the caller refuses so few
    w = _matched(prior.ranks(theta[inside]), prior.ranks(prior.reference))
    weights = np.zeros(len(theta))
    weights[inside] = w / w.mean()
    return weights


def _matched(p: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Weights (n,) that make the ranks p (n, d) follow those of `reference` (m, d)."""
    w = np.ones(len(p))
    p_values = uniformity(p)
    if min(p_values) < FALSE_ALARM / len(p_values) or _pairs_misfit(p, w, reference):
        w = _rake(p, w)
    if _pairs_misfit(p, w, reference):
        w = _rake(p, _cell_weights(p, reference)[0])
    return w


def follows_closely(prior: Prior, theta: np.ndarray) -> bool:
    """Whether the means and widths of theta (n, d) are the prior's, to 2.5 / sqrt(n) or 5%.

    An offset too small to be reweighted would still bias NPE, which learns the simulations' prior.
    """
    u = prior.standardise(theta)
    offsets = np.abs([u.mean(0), u.std(0) - 1])
    return bool(offsets.max() < max(0.05, 2.5 / np.sqrt(len(u))))


def own_marginal(values: np.ndarray) -> Marginal:
    """The distribution that simulated `values` (n,) follow, or else a flat one over their range."""
    low, high = values.min(), values.max()
    gap = 1 / (len(np.unique(values)) - 1)  # draws stop this short of their limits
    flat = [Marginal("uniform", low - gap * (high - low), high + gap * (high - low))]
    if low > 0 and high > 2 * low:
        flat.append(Marginal("log_uniform", low * (low / high) ** gap, high * (high / low) ** gap))
    best = max(flat, key=lambda m: m.log_jacobian(values).mean())
    normal = Marginal("normal", values.mean(), values.std())
    fits = {m: min(uniformity(m.cdf(values)[:, None])) for m in (best, normal)}
    bounded = np.abs(normal.standardise(values)).max() < NORMAL_EDGE
    return normal if bounded and fits[normal] > max(fits[best], FALSE_ALARM) else best


def in_thin_tail(values: np.ndarray, prior: Marginal) -> np.ndarray:
    """Which simulated `values` (n,) are outside their prior, and far from most of the others.

    They say little about the prior's range, but their leverage would bend every fit.
    """
    u = prior.standardise(values)
    low, high = np.quantile(u, [0.25, 0.75])
    outside = np.abs(u) > (prior.edge * (1 + 1e-6) if np.isfinite(prior.support).all() else 5)
    return np.asarray(outside & (np.maximum(low - u, u - high) > FENCE * (high - low)))


def levelling_weights(frame: Prior, theta: np.ndarray) -> np.ndarray:
    """Capped weights (n,) that even out the density of simulations theta (n, d) over `frame`.

    Corners with no simulations are left out, or their neighbours would be weighted to fill them.
    Simulations outside the frame play no part, and keep a weight of 1.
    """
    inside, weights = frame.contains(theta), np.ones(len(theta))
    p, reference = frame.ranks(theta[inside]), frame.ranks(frame.reference)
    reached = np.ones(len(reference), bool)
    for pair, _ in empty_cells(p, reference):
        sides = ConvexHull(p[:, pair], qhull_options="QJ").equations
        reached &= (reference[:, pair] @ sides[:, :2].T + sides[:, 2]).max(1) < 1 / len(p)
    if MIN_REACHED < reached.mean() < 1:
        reference = reference[reached]
        p, reference = _ranks(p, reference), _ranks(reference, reference)
    w = _matched(p, reference)
    weights[inside] = np.minimum(w / w.mean(), MAX_LEVELLING)
    return weights


def _ranks(x: np.ndarray, among: np.ndarray) -> np.ndarray:
    """The share of each column of `among` (m, d) that lies below x (n, d)."""
    return np.column_stack([*map(np.searchsorted, np.sort(among, axis=0).T, x.T)]) / len(among)


def uniformity(p: np.ndarray) -> list[float]:
    """P-values that each column of prior quantiles (n, d) is uniform, whole and in its spread."""
    return [stats.kstest(x, "uniform").pvalue for x in (*p.T, *np.abs(2 * p.T - 1))]


def _effective_distinct(x: np.ndarray, w: np.ndarray) -> float:
    """The effective number of distinct rows of x (n, k), with weights w. Repeats count once."""
    return effective_size(np.bincount(np.unique(x, axis=0, return_inverse=True)[1].ravel(), w))


def _cells(p: np.ndarray, pair: list[int], side: int) -> np.ndarray:
    """Where the ranks p (n, d) fall on a side x side grid over the plane of `pair`."""
    return np.asarray(np.minimum((p[:, pair] * side).astype(int), side - 1) @ [side, 1])


def _planes(
    p: np.ndarray, w: np.ndarray, reference: np.ndarray, expected: float
) -> Iterator[tuple[list[int], float, np.ndarray, np.ndarray]]:
    """Each pair of parameters, its effective number of points, and two histograms of its plane.

    They are the simulations' and the prior's shares of a grid with `expected` points in a cell.
    """
    repeats = [len(np.unique(x)) < len(x) for x in p.T]
    for pair in map(list, combinations(range(p.shape[1]), 2)):
        n = (
            _effective_distinct(p[:, pair], w)
            if all(repeats[i] for i in pair)
            else effective_size(w)
        )
        side = int(np.clip(np.sqrt(n / expected), 2, 6))
        share = np.bincount(_cells(p, pair, side), w, side**2) / w.sum()
        mass = np.bincount(_cells(reference, pair, side), None, side**2) / len(reference)
        yield pair, n, share, mass


def _pairs_misfit(p: np.ndarray, w: np.ndarray, reference: np.ndarray) -> bool:
    """Whether the weighted counts in any plane are not the prior's, by a chi-squared test."""
    for _, points, share, mass in _planes(p, w, reference, 12):
        n = 1 / (1 / points + 1 / len(reference))
        # The floor is for slivers of cells that a constraint leaves.
        chi2 = n * ((share - mass) ** 2 / np.maximum(mass, 3 / n)).sum()
        if stats.chi2.sf(chi2, np.count_nonzero(mass) - 1) < FALSE_ALARM / comb(p.shape[1], 2):
            return True
    return False


def empty_cells(
    p: np.ndarray, reference: np.ndarray
) -> Iterator[tuple[list[int], Callable[[np.ndarray], np.ndarray]]]:
    """The planes with cells where `reference` expects a dozen of the ranks p (n, d), and none is.

    Each comes with a function that tells which of other ranks (m, d) lie in those cells.
    """

    def is_empty(pair: list[int], empty: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        return np.asarray(empty[_cells(ranks, pair, round(np.sqrt(len(empty))))])

    for pair, n, share, mass in _planes(p, np.ones(len(p)), reference, 16):
        if mass[empty := (share == 0) & (mass * n >= 12)].sum() > MIN_EMPTY:
            yield pair, partial(is_empty, pair, empty)


def _rake(p: np.ndarray, w: np.ndarray) -> np.ndarray:
    """Raking: rescale `w` until every marginal of the ranks p (n, d) is flat.

    Bins are even in the mean of two cumulative distributions, the simulations' and the prior's, so
    that none holds much of either.
    """
    count = int(np.clip(np.sqrt(len(p)) / 1.5, 5, 60))
    bins = []
    for x in p.T:
        distinct, repeats = np.unique(x, return_counts=True)
        between = np.concatenate([[0.0], (distinct[1:] + distinct[:-1]) / 2, [1.0]])
        rank = np.cumsum(repeats) / len(x)
        progress = np.floor((np.concatenate([[0.0], rank]) + between) / 2 * count + 1e-9)
        edges = between[np.unique(progress, return_index=True)[1]]
        edges[-1] = 1.0
        index = np.clip(np.searchsorted(edges, x, side="right") - 1, 0, len(edges) - 2)
        bins.append((index, np.diff(edges)))
    for _ in range(30):
        for index, mass in bins:
            w = w * mass[index] / np.bincount(index, w)[index]
    return w


def _cell_weights(p: np.ndarray, reference: np.ndarray) -> tuple[np.ndarray, float]:
    """Prior mass over share of simulations, in cells that follow the steps in their density.

    The space is split where that gains most likelihood, and each part likewise. Splits that do
    not repay `SPLIT_COST` are undone. Returns the weights (n,) and the net gain in nats.
    """
    n = len(p)
    if n < 2 * MIN_CELL or len(reference) < 20 * MIN_CELL:
        return np.ones(n), 0.0
    ordered = np.sort(p, axis=0)
    below = np.arange(1, n)[:, None] / n
    edges = (ordered[1:] + ordered[:-1]) / 2
    counts = [np.searchsorted(np.sort(r), e) for r, e in zip(reference.T, edges.T, strict=True)]
    mass = (np.column_stack(counts) + 0.5) / (len(reference) + 1)
    gains = (rel_entr(below, mass) + rel_entr(1 - below, 1 - mass)) / (1 / n + 1 / len(reference))
    least = max(MIN_CELL, n // 50)
    gains[ordered[1:] == ordered[:-1]] = gains[: least - 1] = gains[n - least :] = -1
    at = np.unravel_index(gains.argmax(), gains.shape)
    if gains[at] < 0:
        return np.ones(n), 0.0
    w = np.empty(n)
    gain = gains[at] - SPLIT_COST
    left, lower = (x[:, at[1]] < edges[at] for x in (p, reference))
    for part, prior, share in ((left, lower, mass[at]), (~left, ~lower, 1 - mass[at])):
        within, more = _cell_weights(p[part], reference[prior])
        w[part] = within * share / part.mean()
        gain += more
    return (w, gain) if gain > 0 else (np.ones(n), 0.0)
