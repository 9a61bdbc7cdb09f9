"""Independent priors, and the coordinates in which flows work."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import ndtr, ndtri

EDGE = math.sqrt(3)
"""A uniform distribution on (-EDGE, EDGE) has unit variance."""

NORMAL_EDGE = 8.0
"""A normal prior is cut off here, in sigmas, which drops a mass of 1e-15."""


@dataclass(frozen=True)
class Marginal:
    """One parameter's prior: (a, b) is (low, high), or (mean, sigma) for a normal."""

    kind: Literal["uniform", "log_uniform", "normal"]
    a: float
    b: float

    @property
    def edge(self) -> float:
        return NORMAL_EDGE if self.kind == "normal" else EDGE

    @property
    def support(self) -> tuple[float, float]:
        return (-math.inf, math.inf) if self.kind == "normal" else (self.a, self.b)

    @property
    def _affine(self) -> tuple[float, float]:
        """Mean and standard deviation of theta, or of log theta for a log-uniform."""
        if self.kind == "normal":
            return self.a, self.b
        a, b = np.log([self.a, self.b]) if self.kind == "log_uniform" else (self.a, self.b)
        return (a + b) / 2, (b - a) / (2 * EDGE)

    def standardise(self, theta: np.ndarray) -> np.ndarray:
        mean, std = self._affine
        if self.kind == "log_uniform":
            theta = np.log(np.maximum(theta, 1e-300))
        return (theta - mean) / std

    def physical(self, u: np.ndarray) -> np.ndarray:
        mean, std = self._affine
        theta = mean + std * u
        return np.clip(np.exp(theta) if self.kind == "log_uniform" else theta, *self.support)

    def log_jacobian(self, theta: np.ndarray) -> np.ndarray:
        """log |du / dtheta|."""
        stretch = np.maximum(theta, 1e-300) if self.kind == "log_uniform" else np.ones_like(theta)
        return -np.log(stretch) - np.log(self._affine[1])

    def log_density(self, u: np.ndarray) -> np.ndarray:
        """The prior's log density in u, inside its support."""
        if self.kind == "normal":
            return -(u**2 + math.log(2 * math.pi)) / 2
        return np.full_like(u, -math.log(2 * EDGE))

    def cdf(self, theta: np.ndarray) -> np.ndarray:
        u = self.standardise(theta)
        return ndtr(u) if self.kind == "normal" else np.clip((u / EDGE + 1) / 2, 0, 1)

    def quantile(self, p: np.ndarray) -> np.ndarray:
        return self.physical(ndtri(p) if self.kind == "normal" else EDGE * (2 * p - 1))


class Prior:
    """A product of named marginals. Arrays have the parameters on their last axis, in order.

    Flows see standard coordinates u: theta, or its log, at zero mean and unit variance.
    """

    def __init__(self, marginals: Mapping[str, Marginal]) -> None:
        self.marginals = dict(marginals)
        self.names = list(marginals)
        self.edges = np.array([m.edge for m in marginals.values()])

    def _each(self, method: str, x: np.ndarray) -> np.ndarray:
        x = np.asarray(x, dtype=float)
        columns = [getattr(m, method)(x[..., i]) for i, m in enumerate(self.marginals.values())]
        return np.stack(columns, axis=-1)

    def standardise(self, theta: np.ndarray) -> np.ndarray:
        return self._each("standardise", theta)

    def physical(self, u: np.ndarray) -> np.ndarray:
        return self._each("physical", u)

    def cdf(self, theta: np.ndarray) -> np.ndarray:
        return self._each("cdf", theta)

    def quantile(self, p: np.ndarray) -> np.ndarray:
        return self._each("quantile", p)

    def log_jacobian(self, theta: np.ndarray) -> np.ndarray:
        return self._each("log_jacobian", theta).sum(-1)

    def log_density(self, u: np.ndarray) -> np.ndarray:
        """Each marginal's log density in standard coordinates, shape (..., n_parameters)."""
        return self._each("log_density", u)

    def contains(self, theta: np.ndarray) -> np.ndarray:
        # The margin keeps a simulation that sits on an edge, whatever the rounding.
        return (np.abs(self.standardise(theta)) <= self.edges * (1 + 1e-6)).all(-1)
