"""Smooth densities for samples that may stop at hard limits."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtr, ndtri

from skysieve.inference.mixture import Mixture

SEEN = 0.005
"""Beyond this quantile of the samples, the density does not rise towards a limit."""


def hard_limits(x: np.ndarray) -> np.ndarray:
    """The ends (2,) at which samples x (m,) stop abruptly, as at a prior's edge, or else inf."""
    ends = np.array([x.min(), x.max()])
    tails = np.abs(ends - np.quantile(x, [0.05, 0.95])) / x.std()  # a Gaussian's are 1 to 2
    return np.where(tails < 0.7, ends, [-np.inf, np.inf])


def _unbounded(x: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Coordinates in which a flat density between finite `limits` (2, k) is a unit normal."""
    w, bounded = x.astype(float), np.isfinite(limits[0])
    low, high = limits[:, bounded]
    w[..., bounded] = ndtri(((x[..., bounded] - low) / (high - low)).clip(1e-9, 1 - 1e-9))
    return w


@dataclass(frozen=True)
class FittedDensity:
    """A Gaussian mixture, in coordinates that take each pair of `limits` (2, k) to infinity."""

    mixture: Mixture
    limits: np.ndarray
    seen: np.ndarray
    """(2, k) the range of the samples in those coordinates, where they have limits."""

    @classmethod
    def fit(cls, x: np.ndarray, limits: np.ndarray, rng: np.random.Generator) -> Self:
        """To samples (m, k). A column has both limits, or neither."""
        w = _unbounded(x, limits)
        seen = np.where(np.isfinite(limits), np.quantile(w, [SEEN, 1 - SEEN], axis=0), limits)
        return cls(Mixture.smooth(w, rng), limits, seen)

    def log_density(self, x: np.ndarray) -> np.ndarray:
        """Shape (m,), at x (m, k). Past a limit it is as on it."""
        w, bounded = _unbounded(x, self.limits), np.isfinite(self.limits[0])
        log_volume = np.log(np.diff(self.limits[:, bounded], axis=0) / np.sqrt(2 * np.pi)).sum()
        # A component that is a little too wide would otherwise make a spike at the limit.
        each = [
            self.mixture.log_density(v) + (v[:, bounded] ** 2).sum(1) / 2
            for v in (w, w.clip(*self.seen))
        ]
        return np.asarray(np.minimum(*each) - log_volume)

    def draw(self, size: int, rng: np.random.Generator) -> np.ndarray:
        x, bounded = self.mixture.draw(size, rng), np.isfinite(self.limits[0])
        low, high = self.limits[:, bounded]
        x[:, bounded] = low + (high - low) * ndtr(x[:, bounded])
        return x
