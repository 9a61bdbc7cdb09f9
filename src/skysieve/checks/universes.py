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
from skysieve.checks.residuals import Expectation, polynomials
from skysieve.inference.priors import EDGE

MIN_POOL, MAX_NUISANCES = 20, 32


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


@dataclass(frozen=True)
class Drawn:
    """For each universe: the statistics' mean and variance over its fields, and its source."""

    mean: np.ndarray
    variance: np.ndarray
    rows: np.ndarray


class Universes:
    """From statistics y (n, p), all the parameters phi (n, q), and simulations `ids` (n,)."""

    def __init__(
        self, y: np.ndarray, phi: np.ndarray, weights: np.ndarray, ids: np.ndarray
    ) -> None:
        self.phi, self.weights, self.ids = phi, weights, np.unique(ids, return_inverse=True)[1]
        counts = np.bincount(self.ids)
        self.emulator = Expectation.fit(y, phi, len(counts))
        x = polynomials(phi, self.emulator.degree[0])
        # The variance of the emulator's own error, in units of one box's.
        leverage = (x * np.linalg.solve(x.T @ x + np.eye(x.shape[1]), x.T).T).sum(1)
        self.leverage = np.minimum(simulation_totals(leverage, self.ids), 0.5)
        own = self.leverage[self.ids, None]
        r = self.emulator.residuals(y, phi)
        # As if each simulation had been left out of the fit, less the error that this adds.
        self.r = r + (1 / np.sqrt(1 - own) - 1) * box_means(r, self.ids)[self.ids]
        self.pool = max(MIN_POOL, len(counts) // x.shape[1])

    def draw(self, sizes: Sequence[int], count: int, half: int, rng: np.random.Generator) -> Drawn:
        """`count` universes whose boxes hold `sizes` fields, from one `half` of the simulations.

        A box with more fields than a simulation has counts as one whole simulation.
        """
        members = np.arange(half, self.ids.max() + 1, 2)
        candidates = np.flatnonzero(self.ids % 2 == half)
        chance = self.weights[candidates] / self.weights[candidates].sum()
        rows, k = rng.choice(candidates, count, p=chance), min(self.pool, len(members))
        near = KDTree(box_means(self.phi, self.ids)[members]).query(self.phi[rows], k)[1]

        def mix(amounts: np.ndarray, values: np.ndarray) -> np.ndarray:
            parts = (amounts.ravel(), members[near].ravel(), k * np.arange(count + 1))
            mixed: np.ndarray = sparse.csr_array(parts, shape=(count, len(values))) @ values
            return mixed

        first, second = np.zeros((2, count, self.r.shape[1]))
        for size, boxes in Counter(sizes).items():
            amounts = rng.multinomial(boxes, np.full(k, 1 / k), count) * size / sum(sizes)
            first += mix(amounts, box_means(self.r, self.ids, size))
            second += mix(amounts, box_means(self.r**2, self.ids, size))
        amounts = rng.standard_normal((count, k)) * np.sqrt(self.leverage[self.ids[rows], None] / k)
        error = mix(amounts, box_means(self.r, self.ids))
        mean, sigma = self.emulator.mean(self.phi[rows]), self.emulator.scatter(self.phi[rows])
        return Drawn(mean + sigma * (first + error), sigma**2 * (second - first**2).clip(0), rows)
