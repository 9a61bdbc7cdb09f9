"""A polynomial emulator of the mean and scatter of statistics, given the parameters."""

from dataclasses import dataclass
from functools import cache
from itertools import combinations_with_replacement
from math import comb
from typing import Self

import numpy as np


@cache
def _factors(d: int, degree: int) -> np.ndarray:
    """Which of (1, u_1, ..., u_d) multiply to each monomial, shape (degree, n_terms)."""
    return np.array([*combinations_with_replacement(range(d + 1), degree)]).T


def polynomials(u: np.ndarray, degree: int) -> np.ndarray:
    """Every monomial of u (n, d) up to `degree`, the constant first."""
    x, factors = np.hstack([np.ones_like(u[:, :1]), u]), _factors(u.shape[1], int(degree))
    terms = x.take(factors[0], 1)
    for columns in factors[1:]:
        terms *= x.take(columns, 1)
    return terms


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
class Emulator:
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
