"""A parametric bootstrap of universes: sets of many fields that share all their parameters.

A universe's mean statistics are an emulator's prediction at one simulation's parameters, nuisances
included, plus the residuals of whole boxes drawn from the simulations nearby. So what fields share
is counted once, and the emulator's misfit does not average away.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from skysieve.simulations.grouped import group_means, group_totals
from skysieve.summaries.emulator import Emulator, polynomials, ridge

MIN_POOL = 80
JITTER = 0.1
"""Universes lie between the simulations too: their parameters are moved by this much."""

NEIGHBOURS, MAX_DECAY = 8, 0.75


@dataclass(frozen=True)
class Allowances:
    """The emulator's errors, beyond its statistical error and the misfit of the next degree."""

    apart: float
    """Each statistic's own further error of the mean, in units of the fit's uncertainty."""
    scatter: float
    """The relative error of the emulated variance."""
    margin: float
    """The factor on the next degree's misfit, for the still higher degrees."""


def _leverage(x: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """The variance of a fit on terms x at each simulation, in units of one box's variance."""
    each = (x * np.linalg.solve(x.T @ x + np.eye(x.shape[1]), x.T).T).sum(1)
    return np.minimum(group_totals(each, ids), 0.8)


def _emulator(y: np.ndarray, phi: np.ndarray, ids: np.ndarray) -> Emulator:
    """The emulator of the lowest degree that predicts every column well for boxes left out.

    Each term's error stays in the mean of many fields, and so does any one column's misfit.
    """
    best = Emulator.fit(y, phi, ids.max() + 1)
    sigma, errors = best.scatter(phi), []
    for degree in range(1, best.degree[0] + 1):
        x = polynomials(phi, degree)
        r = group_means((y - x @ ridge(x, y)) / sigma, ids) / (1 - _leverage(x, ids)[:, None])
        errors.append((r**2).mean(0) + 1e-12)
    enough = (errors / np.min(errors, axis=0)).max(1) < 1 + 5 / (ids.max() + 1)
    degree = 1 + int(enough.argmax()) if enough.any() else len(errors)
    return Emulator.fit(y, phi, ids.max() + 1, most=max(3, degree))


def _misfit(r: np.ndarray, phi: np.ndarray, degree: int) -> np.ndarray:
    """The emulator's bias: the part of the residuals (n, p) that the next degree explains.

    If that degree has too many terms, a regular subset is fitted and scaled up.
    """
    known, x = polynomials(phi, degree).shape[1], polynomials(phi, degree + 1)
    wanted = x.shape[1] - known
    step = -(-wanted // max(1, (len(r) - known) // 3))
    basis = np.linalg.qr(np.hstack([x[:, :known], x[:, known::step]]))[0][:, known:]
    found, terms = basis @ (basis.T @ r), max(1, basis.shape[1])
    chance = ((r - found) ** 2).sum(0) * terms / max(1, len(r) - known - terms)
    real = (1 - chance / ((found**2).sum(0) + 1e-300)).clip(0)
    misfit: np.ndarray = found * np.sqrt(real * wanted / terms)
    return misfit


def _shared_with_neighbours(r: np.ndarray, phi: np.ndarray) -> float:
    """The variance of the part of residuals r (n, p) that is smooth in the parameters phi (n, q).

    Neighbours' noise is independent, so their covariance is the emulator's squared error. One
    standard error is added, since few simulations cannot show that there is none.
    """
    near = KDTree(phi).query(phi, NEIGHBOURS + 1)[1][:, 1:]
    r = r - r.mean(0)
    products = (r * sum(r[column] for column in near.T)).mean(1) / NEIGHBOURS
    return max(products.mean(), 0) + products.std() * np.sqrt(2 / len(r))


@dataclass(frozen=True)
class Universes:
    """For each universe: the statistics' mean and variance over its fields, and its parameters."""

    mean: np.ndarray
    variance: np.ndarray
    phi: np.ndarray
    ids: np.ndarray


class Bootstrap:
    """From statistics y (n, p), all the parameters phi (n, q), and simulations `ids` (n,)."""

    def __init__(
        self,
        y: np.ndarray,
        phi: np.ndarray,
        weights: np.ndarray,
        ids: np.ndarray,
        allowances: Allowances | None = None,
    ) -> None:
        self.phi, self.weights, self.ids = phi, weights, np.unique(ids, return_inverse=True)[1]
        counts = np.bincount(self.ids)
        self.emulator = _emulator(y, phi, self.ids)
        x = polynomials(phi, self.emulator.degree[0])
        self.leverage = _leverage(x, self.ids)
        self.r = self.emulator.residuals(y, phi)
        boxes = group_means(self.r, self.ids)
        self.misfit = _misfit(boxes, group_means(phi, self.ids), self.emulator.degree[0])
        self.allowances = allowances or self._measure(y)
        for half in (self.ids % 2 == 0, self.ids % 2 == 1):
            # Each half would else be offset from the emulator, one way and the other.
            r, index = self.r[half] - x[half] @ ridge(x[half], self.r[half]), self.ids[half] // 2
            lost = 1 / np.sqrt(1 - _leverage(x[half], index)[:, None]) - 1
            self.r[half] = r + (lost * group_means(r, index))[index]
        self.pool = max(MIN_POOL, len(counts) // 12)

    def _measure(self, y: np.ndarray) -> Allowances:
        """From what the residuals of neighbouring simulations have in common."""
        phi, boxes = group_means(self.phi, self.ids), group_means(self.r, self.ids)
        shared = _shared_with_neighbours(boxes / (boxes.std(0) + 1e-12), phi)
        squares = group_means(self.r**2, self.ids)
        variance = _shared_with_neighbours(squares / (squares.mean(0) + 1e-12), phi)
        # Each further degree is taken to explain the same share of the one before it.
        degree, sigma = self.emulator.degree[0], self.emulator.scatter(self.phi)
        lower = Emulator.fit(y, self.phi, len(phi), most=degree - 1).mean(self.phi)
        last = np.mean(((self.emulator.mean(self.phi) - lower) / sigma) ** 2)
        decay = min(np.mean(self.misfit**2) / (last + 1e-12), MAX_DECAY)
        return Allowances(
            np.sqrt(shared / self.leverage.mean()), np.sqrt(variance), (1 - decay) ** -0.5
        )

    def draw(
        self, sizes: Sequence[int], count: int, half: int, rng: np.random.Generator
    ) -> Universes:
        """`count` universes whose boxes hold `sizes` fields, taken from one `half` of the suite.

        A box with more fields than a simulation has counts as one whole simulation.
        """
        members = np.arange(half, self.ids.max() + 1, 2)
        rows = rng.choice(len(self.phi), count, p=self.weights / self.weights.sum())
        # Between the simulations too, and reflected at their ends.
        phi = self.phi[rows] + JITTER * rng.standard_normal((count, self.phi.shape[1]))
        phi = 2 * phi.clip(self.phi.min(0), self.phi.max(0)) - phi
        k = min(self.pool, len(members))
        near = KDTree(group_means(self.phi, self.ids)[members]).query(phi, k)[1]

        def mix(amounts: np.ndarray, values: np.ndarray) -> np.ndarray:
            parts = (amounts.ravel(), members[near].ravel(), k * np.arange(count + 1))
            mixed: np.ndarray = sparse.csr_array(parts, shape=(count, len(values))) @ values
            return mixed

        first, second = np.zeros((2, count, self.r.shape[1]))
        for size, boxes in Counter(sizes).items():
            amounts = rng.multinomial(boxes, np.full(k, 1 / k), count) * size / sum(sizes)
            first += mix(amounts, group_means(self.r, self.ids, size))
            second += mix(amounts, group_means(self.r**2, self.ids, size))
        uncertainty = np.sqrt(self.leverage[self.ids[rows], None])
        residuals = group_means(self.r, self.ids)
        error = mix(uncertainty * rng.standard_normal((count, k)) / np.sqrt(k), residuals)
        error += self.allowances.margin * self.misfit[self.ids[rows]]
        # No polynomial keeps the statistics' tightest relations, or knows their scatter exactly.
        error += (
            self.allowances.apart
            * uncertainty
            * residuals.std(0)
            * rng.standard_normal(error.shape)
        )
        wrong = np.exp(
            (self.allowances.scatter + uncertainty)
            * (rng.standard_normal((count, 1)) + 0.7 * rng.standard_normal(error.shape))
        )
        mean, sigma = self.emulator.mean(phi), self.emulator.scatter(phi)
        return Universes(
            mean + sigma * (first + error),
            wrong * sigma**2 * (second - first**2).clip(0),
            phi,
            self.ids[rows],
        )
