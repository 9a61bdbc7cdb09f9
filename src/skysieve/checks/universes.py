"""Synthetic universes: the mean statistics of many fields that share all their parameters.

Each is an emulator's prediction at one simulation's parameters, marginalised ones included, plus
the residuals of whole boxes drawn from the simulations nearby. So what fields share is counted
once, and the emulator's local misfit does not average away.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse, stats
from scipy.spatial import KDTree

from skysieve.checks.ranks import simulation_totals
from skysieve.checks.residuals import Expectation, polynomials, ridge
from skysieve.inference.priors import EDGE

MIN_POOL, WIDER, MAX_NUISANCES = 20, 4, 32
JITTER = 0.1


def box_means(values: np.ndarray, ids: np.ndarray, size: float = np.inf) -> np.ndarray:
    """The mean of `values` (n, p) over the first `size` fields of each simulation."""
    order = np.argsort(ids, kind="stable")
    place = np.empty(len(ids))
    place[order] = np.arange(len(ids)) - np.searchsorted(ids[order], ids[order])
    first = place < size
    totals = simulation_totals(np.column_stack([values[first], np.ones(first.sum())]), ids[first])
    means: np.ndarray = totals[:, :-1] / totals[:, -1:]
    return means


def relevant_nuisances(
    y: np.ndarray, u: np.ndarray, others: np.ndarray, ids: np.ndarray
) -> np.ndarray:
    """Of the columns `others` (n, q), those that move some statistic, as standardised ranks.

    A table's other columns also hold seeds and row numbers. Strong ones are taken out first, so
    that weaker ones can show.
    """
    ranks = EDGE * (2 * (stats.rankdata(others, axis=0) - 0.5) / len(others) - 1)
    simulations, kept = len(np.unique(ids)), list[int]()
    varies = [i for i in range(others.shape[1]) if np.ptp(others[:, i]) > 0]
    while len(kept) < MAX_NUISANCES and (left := [i for i in varies if i not in kept]):
        known = np.hstack([u, ranks[:, kept]])
        r = Expectation.fit(y, known, simulations).residuals(y, known)
        # Its effect on the mean, alone or through a parameter, and on the scatter.
        both, p = np.hstack([r, np.abs(r) - np.abs(r).mean(0)]), {}
        for i in left:
            x = ranks[:, [i]]
            terms = np.hstack([x, x**2 - 1, x * u])
            totals = (simulation_totals(both * term[:, None], ids) for term in terms.T)
            most = max((np.abs(t.sum(0)) / np.sqrt((t**2).sum(0) + 1e-300)).max() for t in totals)
            p[i] = 2 * stats.norm.sf(most) * both.shape[1] * terms.shape[1]
        if not (found := [i for i in left if p[i] < 0.05]):
            break
        kept += sorted(found, key=p.__getitem__)[: MAX_NUISANCES - len(kept)]
    chosen: np.ndarray = ranks[:, kept]
    return chosen


def _leverage(x: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """The variance of a fit on terms x at each simulation, in units of one box's variance."""
    each = (x * np.linalg.solve(x.T @ x + np.eye(x.shape[1]), x.T).T).sum(1)
    return np.minimum(simulation_totals(each, ids), 0.8)


def _emulator(y: np.ndarray, phi: np.ndarray, ids: np.ndarray) -> Expectation:
    """Of the degree that best predicts boxes left out: each term's error stays in a large mean."""
    best = Expectation.fit(y, phi, ids.max() + 1)
    sigma, errors = best.scatter(phi), []
    for degree in range(1, best.degree[0] + 1):
        x = polynomials(phi, degree)
        r = box_means((y - x @ ridge(x, y)) / sigma, ids) / (1 - _leverage(x, ids)[:, None])
        errors.append(np.log((r**2).mean(0) + 1e-12).sum())
    return Expectation.fit(y, phi, ids.max() + 1, most=1 + int(np.argmin(errors)))


@dataclass(frozen=True)
class Drawn:
    """For each universe: the statistics' mean and variance over its fields, and its place."""

    mean: np.ndarray
    variance: np.ndarray
    phi: np.ndarray
    ids: np.ndarray


class Universes:
    """From statistics y (n, p), all the parameters phi (n, q), and simulations `ids` (n,)."""

    def __init__(
        self, y: np.ndarray, phi: np.ndarray, weights: np.ndarray, ids: np.ndarray
    ) -> None:
        self.phi, self.weights, self.ids = phi, weights, np.unique(ids, return_inverse=True)[1]
        counts = np.bincount(self.ids)
        self.emulator = _emulator(y, phi, self.ids)
        x = polynomials(phi, self.emulator.degree[0])
        self.leverage = _leverage(x, self.ids)
        self.r = self.emulator.residuals(y, phi)
        for half in (self.ids % 2 == 0, self.ids % 2 == 1):
            # Each half would else be offset from the emulator, one way and the other.
            r, index = self.r[half] - x[half] @ ridge(x[half], self.r[half]), self.ids[half] // 2
            lost = 1 / np.sqrt(1 - _leverage(x[half], index)[:, None]) - 1
            self.r[half] = r + (lost * box_means(r, index))[index]
        self.pool = max(MIN_POOL, len(counts) // x.shape[1])

    def draw(self, sizes: Sequence[int], count: int, half: int, rng: np.random.Generator) -> Drawn:
        """`count` universes whose boxes hold `sizes` fields, taken from one `half` of the suite.

        A box with more fields than a simulation has counts as one whole simulation.
        """
        members = np.arange(half, self.ids.max() + 1, 2)
        rows = rng.choice(len(self.phi), count, p=self.weights / self.weights.sum())
        # Between the simulations too, and reflected at their ends.
        phi = self.phi[rows] + JITTER * rng.standard_normal((count, self.phi.shape[1]))
        phi = 2 * phi.clip(self.phi.min(0), self.phi.max(0)) - phi
        k = min(WIDER * self.pool, len(members))
        near = KDTree(box_means(self.phi, self.ids)[members]).query(phi, k)[1]

        def mix(amounts: np.ndarray, values: np.ndarray) -> np.ndarray:
            parts = (amounts.ravel(), members[near].ravel(), k * np.arange(count + 1))
            mixed: np.ndarray = sparse.csr_array(parts, shape=(count, len(values))) @ values
            return mixed

        # Scatter comes from a wide pool, which has a steadier covariance, and misfit from its core.
        misfit = np.tile((np.arange(k) < self.pool) / min(k, self.pool) - 1 / k, (count, 1))
        first, second = np.zeros((2, count, self.r.shape[1]))
        for size, boxes in Counter(sizes).items():
            amounts = rng.multinomial(boxes, np.full(k, 1 / k), count) * size / sum(sizes)
            first += mix(amounts, box_means(self.r, self.ids, size))
            second += mix(amounts, box_means(self.r**2, self.ids, size))
        amounts = rng.standard_normal((count, k)) * np.sqrt(self.leverage[self.ids[rows], None] / k)
        error = mix(amounts + misfit, box_means(self.r, self.ids))
        mean, sigma = self.emulator.mean(phi), self.emulator.scatter(phi)
        return Drawn(
            mean + sigma * (first + error),
            sigma**2 * (second - first**2).clip(0),
            phi,
            self.ids[rows],
        )
