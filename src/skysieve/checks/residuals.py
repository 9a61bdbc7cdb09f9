"""Goodness of fit: the fixed statistics' residuals, given the inferred parameters."""

from dataclasses import dataclass
from itertools import combinations_with_replacement
from math import comb
from typing import Self

import numpy as np

MAX_COMPONENTS = 600
SHRINKAGES = np.geomspace(1e-4, 3, 16)


def polynomials(u: np.ndarray, degree: int) -> np.ndarray:
    """Every monomial of u (n, d) up to `degree`, the constant first."""
    orders = (combinations_with_replacement(range(u.shape[1]), k) for k in range(degree + 1))
    return np.stack([u[:, list(term)].prod(1) for order in orders for term in order], axis=1)


def degree_for(d: int, terms: float, most: int) -> int:
    """The highest degree, up to `most`, that has no more than `terms` monomials."""
    return max([1] + [k for k in range(1, most + 1) if comb(d + k, k) <= min(terms, 500)])


def ridge(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Least squares on polynomials x, with a light penalty on all but the constant."""
    return np.linalg.solve(x.T @ x + np.diag([1e-9] + [1.0] * (x.shape[1] - 1)), x.T @ y)


@dataclass(frozen=True)
class Scatter:
    """The r.m.s. of each column, whose logarithm is a polynomial in the parameters."""

    degree: np.ndarray
    log_sigma: np.ndarray
    limits: np.ndarray

    @classmethod
    def fit(cls, r: np.ndarray, u: np.ndarray, simulations: int) -> Self:
        degree = degree_for(u.shape[1], min(len(r), 2 * simulations) / 40, 2)
        # A constant column gets unit scatter, so that it counts once it leaves its tolerance.
        x, size = polynomials(u, degree), np.where(r.any(0), np.abs(r), 1.0)
        log_sigma = np.zeros((x.shape[1], r.shape[1]))
        for _ in range(3):
            # The floor under the logarithm flattens the fit, until it follows the scatter too.
            ratio = size / np.exp(x @ log_sigma)
            log_sigma += ridge(x, np.log(ratio + 0.3 * ratio.mean(0) + 1e-9))
        log_sigma[0] += np.log(((size / np.exp(x @ log_sigma)) ** 2).mean(0) + 1e-9) / 2
        return cls(np.array([degree]), log_sigma, np.quantile(x @ log_sigma, [0.01, 0.99], axis=0))

    def __call__(self, u: np.ndarray) -> np.ndarray:
        log_sigma = polynomials(u, self.degree[0]) @ self.log_sigma
        sigma: np.ndarray = np.exp(np.clip(log_sigma, *self.limits))
        return sigma


@dataclass(frozen=True)
class Expectation:
    """The mean and scatter of each statistic, as polynomials in the parameters."""

    degree: np.ndarray
    coefficients: np.ndarray
    scatter: Scatter

    @classmethod
    def fit(cls, z: np.ndarray, u: np.ndarray, simulations: int, most: int = 5) -> Self:
        """From standardised statistics (n, p) and the parameters (n, d) of each row."""
        degree = degree_for(u.shape[1], min(len(z), 2 * simulations) / 12, most)
        x = polynomials(u, degree)
        coefficients = ridge(x, z)
        return cls(
            np.array([degree]), coefficients, Scatter.fit(z - x @ coefficients, u, simulations)
        )

    def mean(self, u: np.ndarray) -> np.ndarray:
        mean: np.ndarray = polynomials(u, self.degree[0]) @ self.coefficients
        return mean

    def residuals(self, z: np.ndarray, u: np.ndarray) -> np.ndarray:
        """(z - mean) / sigma, shape (n, p)."""
        residuals: np.ndarray = (z - self.mean(u)) / self.scatter(u)
        return residuals


def _components(r: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The leading principal axes (p, k) of rows r (n, p), and their variances (k,)."""
    if r.shape[1] <= len(r):
        variances, axes = np.linalg.eigh(r.T @ r / len(r))
        variances, axes = np.maximum(variances[::-1], 0), axes[:, ::-1]
    else:
        axes, singular, _ = np.linalg.svd(r.T, full_matrices=False)
        variances = singular**2 / len(r)
    return np.ascontiguousarray(axes[:, :MAX_COMPONENTS]), variances[:MAX_COMPONENTS].copy()


@dataclass(frozen=True)
class ChiSquared:
    """r^T (C + shrinkage)^-1 r, with the covariance C held as its leading components."""

    axes: np.ndarray
    variances: np.ndarray
    shrinkage: np.ndarray

    @classmethod
    def fit(cls, r: np.ndarray, ids: np.ndarray, least: float = 0.0) -> Self:
        """The shrinkage is that which best predicts a quarter of the simulations from the rest."""
        held = np.unique(ids, return_inverse=True)[1] % 4 == 0
        axes, variances = _components(r[~held])
        trials = [cls(axes, variances, np.array([shrinkage + least])) for shrinkage in SHRINKAGES]
        best = min(trials, key=lambda trial: trial(r[held]).mean() + trial.log_determinant())
        return cls(*_components(r), best.shrinkage)

    def log_determinant(self) -> float:
        rest = (self.axes.shape[0] - len(self.variances)) * np.log(self.shrinkage[0])
        return float(np.log(self.variances + self.shrinkage).sum() + rest)

    def solve(self, r: np.ndarray) -> np.ndarray:
        """(C + shrinkage)^-1 r, for rows r (n, p)."""
        kept = self.variances / (self.variances + self.shrinkage)
        return np.asarray((r - r @ self.axes * kept @ self.axes.T) / self.shrinkage)

    def __call__(self, r: np.ndarray) -> np.ndarray:
        along = (r @ self.axes) ** 2
        rest = np.maximum((r**2).sum(1) - along.sum(1), 0)
        chi2: np.ndarray = along @ (1 / (self.variances + self.shrinkage)) + rest / self.shrinkage
        return chi2
