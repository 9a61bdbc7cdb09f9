"""Weights that make simulations stand for the stated prior, whatever they were drawn from."""

from collections.abc import Iterator
from itertools import combinations
from math import comb

import numpy as np
from scipy import stats
from scipy.spatial import ConvexHull
from scipy.special import rel_entr

from skysieve.errors import InputError
from skysieve.inference.priors import NORMAL_EDGE, Marginal, Prior

FALSE_ALARM = 1e-3
"""How often simulations that were drawn from the prior are reweighted all the same."""

MAX_UNCOVERED = 0.03
MAX_DISTANCE = 0.1
MIN_CELL, SPLIT_COST = 8, 5.0
MAX_LEVELLING, MIN_REACHED = 3.0, 0.01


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
    if inside.sum() < 20:
        return inside.astype(float)  # the caller refuses so few
    p, reference = prior.ranks(theta[inside]), prior.ranks(prior.reference)
    w = _matched(p, reference)
    if pair := _worst_pair(p, w, reference) or next(_empty_pairs(p, reference), None):
        a, b = (prior.names[i] for i in pair)
        raise InputError(
            f"The prior reaches well beyond the simulations: they leave part of the plane of "
            f"{a} and {b} empty, or nearly so. Narrow the prior, cut that part off under "
            "[constraints], or add simulations there."
        )
    weights = np.zeros(len(theta))
    weights[inside] = w / w.mean()
    return weights


def _matched(p: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Weights (n,) that make the ranks p (n, d) follow those of `reference` (m, d)."""
    w = np.ones(len(p))
    if _marginal_misfit(p) or _worst_pair(p, w, reference):
        w = _rake(p, w)
    if _worst_pair(p, w, reference):
        w = _rake(p, _cell_weights(p, reference)[0])
    return w


def follows_closely(prior: Prior, theta: np.ndarray) -> bool:
    """Whether the means and widths of theta (n, d) are the prior's, to 2.5 / sqrt(n) or 5%.

    An offset that is too small to reweight for would still pass whole into an amortised posterior.
    """
    u = prior.standardise(theta)
    offsets = np.abs([u.mean(0), u.std(0) - 1])
    return bool(offsets.max() < max(0.05, 2.5 / np.sqrt(len(u))))


def own_marginal(values: np.ndarray) -> Marginal:
    """The distribution that simulated `values` (n,) follow, or else a flat one over their range."""
    low, high, flat = values.min(), values.max(), []
    gap = 1 / (len(np.unique(values)) - 1)  # draws stop this short of their limits
    flat.append(Marginal("uniform", low - gap * (high - low), high + gap * (high - low)))
    if low > 0 and high > 2 * low:
        flat.append(Marginal("log_uniform", low * (low / high) ** gap, high * (high / low) ** gap))
    best = max(flat, key=lambda m: m.log_jacobian(values).mean())
    normal = Marginal("normal", values.mean(), values.std())
    fits = {m: min(uniformity(m.cdf(values)[:, None])) for m in (best, normal)}
    bounded = np.abs(normal.standardise(values)).max() < NORMAL_EDGE
    return normal if bounded and fits[normal] > max(fits[best], FALSE_ALARM) else best


def levelling_weights(frame: Prior, theta: np.ndarray) -> np.ndarray:
    """Weights (n,) that thin out crowds of simulations, with no regard to the stated prior.

    Corners that the design leaves empty are cut off first: their neighbours must not fill them.
    """
    p, reference = frame.ranks(theta), frame.ranks(frame.reference)
    reached = np.ones(len(reference), bool)
    for pair in map(list, _empty_pairs(p, reference)):
        sides = ConvexHull(p[:, pair], qhull_options="QJ").equations
        reached &= (reference[:, pair] @ sides[:, :2].T + sides[:, 2]).max(1) < 1 / len(p)
    if MIN_REACHED < reached.mean() < 1:
        ordered = np.sort(reference[reached], axis=0)
        p, reference = (_ranks(x, ordered) for x in (p, reference[reached]))
    w = _matched(p, reference)
    return np.asarray(np.minimum(w / w.mean(), MAX_LEVELLING))


def _ranks(x: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """The share of each column of `ordered` (m, d) that lies below x (n, d)."""
    return np.column_stack([*map(np.searchsorted, ordered.T, x.T)]) / len(ordered)


def _refuse_uncovered(prior: Prior, theta: np.ndarray) -> None:
    inside = prior.contains(theta)
    for name, values, p in zip(prior.names, theta.T, prior.ranks(theta).T, strict=True):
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


def _planes(
    p: np.ndarray, w: np.ndarray, reference: np.ndarray, expected: float
) -> Iterator[tuple[tuple[int, int], np.ndarray, np.ndarray]]:
    """For each pair of parameters, the simulations' and the prior's shares of a grid's cells."""
    side = int(np.clip(np.sqrt(effective_size(w) / expected), 2, 6))
    ours, theirs = (np.minimum((x.T * side).astype(int), side - 1) for x in (p, reference))
    for i, j in combinations(range(p.shape[1]), 2):
        share = np.bincount(ours[i] * side + ours[j], w, side**2) / w.sum()
        yield (
            (i, j),
            share,
            np.bincount(theirs[i] * side + theirs[j], None, side**2) / len(theirs.T),
        )


def _worst_pair(p: np.ndarray, w: np.ndarray, reference: np.ndarray) -> tuple[int, int] | None:
    """A pair of parameters whose weighted counts are not the prior's, by a chi-squared, if any."""
    n = 1 / (1 / effective_size(w) + 1 / len(reference))
    for pair, share, mass in _planes(p, w, reference, 12):
        # The floor is for slivers of cells that a constraint leaves.
        chi2 = n * ((share - mass) ** 2 / np.maximum(mass, 3 / n)).sum()
        if stats.chi2.sf(chi2, np.count_nonzero(mass) - 1) < FALSE_ALARM / comb(p.shape[1], 2):
            return pair
    return None


def _empty_pairs(p: np.ndarray, reference: np.ndarray) -> Iterator[tuple[int, int]]:
    """Those whose plane has cells with no simulation, where the prior expects a dozen or more."""
    for pair, share, mass in _planes(p, np.ones(len(p)), reference, 16):
        if mass[(share == 0) & (mass * len(p) >= 12)].sum() > 2 * MAX_UNCOVERED:
            yield pair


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


def _cell_weights(p: np.ndarray, reference: np.ndarray) -> tuple[np.ndarray, float]:
    """Prior mass over share of simulations, in cells that follow the steps in their density.

    The space is split where that gains most likelihood, and each part likewise. Splits that do
    not repay `SPLIT_COST` are undone. Returns the weights (n,) and the net gain in nats.
    """
    n = len(p)
    if n < 2 * MIN_CELL or len(reference) < 20 * MIN_CELL:
        return np.ones(n), 0.0
    ordered, below = np.sort(p, axis=0), np.arange(1, n)[:, None] / n
    edges = (ordered[1:] + ordered[:-1]) / 2
    counts = [np.searchsorted(np.sort(r), e) for r, e in zip(reference.T, edges.T, strict=True)]
    mass = (np.column_stack(counts) + 0.5) / (len(reference) + 1)
    gains = (rel_entr(below, mass) + rel_entr(1 - below, 1 - mass)) / (1 / n + 1 / len(reference))
    least = max(MIN_CELL, n // 50)
    gains[ordered[1:] == ordered[:-1]] = gains[: least - 1] = gains[n - least :] = -1
    at = np.unravel_index(gains.argmax(), gains.shape)
    if gains[at] < 0:
        return np.ones(n), 0.0
    w, gain = np.empty(n), gains[at] - SPLIT_COST
    left, lower = (x[:, at[1]] < edges[at] for x in (p, reference))
    for part, prior, share in ((left, lower, mass[at]), (~left, ~lower, 1 - mass[at])):
        within, more = _cell_weights(p[part], reference[prior])
        w[part], gain = within * share / part.mean(), gain + more
    return (w, gain) if gain > 0 else (np.ones(n), 0.0)
