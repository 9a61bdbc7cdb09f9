"""Matched filters for smooth faults in one series of statistics, such as a spectrum.

A chi-squared spreads its power over every pattern of residuals. Real faults are smooth in scale,
and a filter for each bump and ramp finds them at a lower amplitude.
"""

from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np

from skysieve.summaries.emulator import Scatter

MAX_LENGTH = 64
SHRINKAGE = 0.02
SIGNAL_TO_NOISE = 3.0
"""A fault worth looking for is about this many times its filter's noise."""

QUANTILES = np.array([0, 0.01, 0.1, 0.3, 0.5, 0.7, 0.85, 0.95, 0.985])


@cache
def templates(n: int) -> np.ndarray:
    """Shapes (n_templates, n) that peak at 1: each entry alone, bumps of every width, and ramps."""
    x = np.arange(n)
    widths = [2**i for i in range(6) if 2**i <= n / 2]
    bumps = [np.exp(-(((x - c) / w) ** 2) / 2) for w in widths for c in x[:: -max(1, w // 2)]]
    ramps = [(x - start).clip(0) / (n - 1 - start) for start in x[: -2 : 1 + n // 20]]
    return np.array([*np.eye(n), *bumps, *ramps])


@dataclass(frozen=True)
class Scan:
    """The Bayes factor for "some template is present", averaged over the templates."""

    columns: np.ndarray
    covariance: np.ndarray
    filters: np.ndarray
    scatter: Scatter
    rho: np.ndarray
    """Each template's expected amplitude, in units of its noise."""
    knots: np.ndarray
    """The `QUANTILES` of the log Bayes factor in training."""

    @classmethod
    def fit(
        cls,
        columns: np.ndarray,
        r: np.ndarray,
        r_true: np.ndarray,
        sigma: np.ndarray,
        amplitude: float,
        u: np.ndarray,
        simulations: int,
    ) -> Self:
        """From training residuals (n, p) about the inferred parameters u, and about the true ones.

        The filter C^-1 T takes C from the latter: inferring the parameters removes scatter in some
        directions, but removes the fault there too. A residual of 1 is `sigma` (p,) in the
        statistic's own units, in which faults are taken to be no larger than about `amplitude`.
        """
        r, r_true, n = r[:, columns], r_true[:, columns], len(columns)
        covariance = r_true.T @ r_true / len(r) + SHRINKAGE * np.eye(n)
        filters = np.linalg.solve(covariance, (templates(n) / sigma[columns]).T)
        noise = np.sqrt(((r @ filters) ** 2).mean(0) + 1e-4 * (filters**2).sum(0))
        filters, rho = filters / noise, np.minimum(amplitude * noise, SIGNAL_TO_NOISE)
        scatter = Scatter.fit(r @ filters, u, simulations)
        knots = np.quantile(_log_bayes(r @ filters / scatter(u), rho), QUANTILES)
        return cls(columns, covariance, filters, scatter, rho, knots)

    def sigmas(self, r: np.ndarray, u: np.ndarray) -> np.ndarray:
        """Each template's amplitude over its noise, shape (n, n_templates)."""
        sigmas: np.ndarray = r[:, self.columns] @ self.filters / self.scatter(u)
        return sigmas

    def minus_log_p(self, r: np.ndarray, u: np.ndarray) -> np.ndarray:
        """About -log p (n,), so that a series with heavy tails does not drown the others."""
        x, y = _log_bayes(self.sigmas(r, u), self.rho), -np.log1p(-QUANTILES)
        if (span := self.knots[-1] - self.knots[-3]) < 1e-9:  # it is constant in training
            return np.maximum(x - self.knots[-1], 0)
        tail = (y[-1] - y[-3]) / span * np.maximum(x - self.knots[-1], 0)
        minus_log_p: np.ndarray = np.interp(x, self.knots, y) + tail
        return minus_log_p


def _log_bayes(s: np.ndarray, rho: np.ndarray) -> np.ndarray:
    """For amplitudes s ~ N(0, 1 + rho^2) against N(0, 1)."""
    each = s**2 * (rho**2 / (1 + rho**2) / 2) - np.log1p(rho**2) / 2
    top = each.max(1)  # scipy's logsumexp takes several times as long
    return np.asarray(top + np.log(np.exp(each - top[:, None]).mean(1)))
