"""A Gaussian mixture. The samplers refit it often, and scikit-learn's is 2 to 5 times slower."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import logsumexp, softmax

MAX_COMPONENTS = 12
ITERATIONS = 12


@dataclass(frozen=True)
class Mixture:
    """Weights (k,), means (k, d), and the Cholesky roots (k, d, d) of the covariances."""

    weights: np.ndarray
    means: np.ndarray
    roots: np.ndarray

    @classmethod
    def fit(cls, x: np.ndarray, rng: np.random.Generator) -> Self:
        """A proposal for x (n, d): one component, or as many as x allows if that fits better."""
        n, d = x.shape
        n_free = (d + 1) * (d + 2) / 2
        trials = [cls._fit(x, k, rng) for k in {1, int(np.clip(n / 6 / n_free, 1, MAX_COMPONENTS))}]
        return max(trials, key=lambda m: m.log_density(x).sum() - 1.5 * n_free * len(m.weights))

    @classmethod
    def smooth(cls, x: np.ndarray, rng: np.random.Generator) -> Self:
        """A density for x (n, d), with few components: spare ones would move its peak."""
        n, d = x.shape
        cost = np.log(n) * (d + 1) * (d + 2) / 2
        trials = [cls._fit(x, k, rng, 5 * ITERATIONS) for k in (1, 2, 3, 5, 8)]
        return max(trials, key=lambda m: m.log_density(x).sum() - cost * len(m.weights))

    @classmethod
    def _fit(
        cls, x: np.ndarray, k: int, rng: np.random.Generator, iterations: int = ITERATIONS
    ) -> Self:
        """Expectation maximisation, with at most k components."""
        d = x.shape[1]
        spread = x.std(0) + 1e-12
        distances = [(((x - x[rng.integers(len(x))]) / spread) ** 2).sum(1)]
        for _ in range(k - 1):  # k-means++, so that each mode gets a component
            far = np.min(distances, axis=0) + 1e-12
            distances.append((((x - rng.choice(x, p=far / far.sum())) / spread) ** 2).sum(1))
        memberships = 1.0 * (np.argmin(distances, axis=0) == np.arange(k)[:, None])
        for _ in range(iterations if k > 1 else 1):
            memberships = memberships[memberships.sum(1) >= min(d + 2, memberships.sum(1).max())]
            counts = memberships.sum(1)
            means = memberships @ x / counts[:, None]
            r = x - means[:, None]
            covariances = (r * memberships[..., None]).swapaxes(1, 2) @ r / counts[:, None, None]
            floor = 1e-6 * covariances.diagonal(axis1=1, axis2=2) + 1e-10 * spread**2
            roots = np.linalg.cholesky(covariances + floor[:, None] * np.eye(d))
            mixture = cls(counts / counts.sum(), means, roots)
            memberships = softmax(mixture._log_components(x), axis=0)
        return mixture

    def widened(self) -> "Mixture":
        """With the heavier tails that a proposal needs."""
        wider = 1 + 1.5 / np.sqrt(self.means.shape[1])
        weights = np.outer([0.85, 0.15], self.weights).ravel()
        return Mixture(
            weights, np.vstack([self.means] * 2), np.vstack([self.roots, wider * self.roots])
        )

    def _log_components(self, x: np.ndarray) -> np.ndarray:
        z = np.linalg.inv(self.roots) @ (x.T - self.means[..., None])
        log_volume = np.log(np.sqrt(2 * np.pi) * self.roots.diagonal(axis1=1, axis2=2)).sum(1)
        return np.asarray((np.log(self.weights) - log_volume)[:, None] - (z * z).sum(1) / 2)

    def log_density(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(logsumexp(self._log_components(x), axis=0))

    def draw(self, n: int, rng: np.random.Generator) -> np.ndarray:
        k = rng.choice(len(self.weights), n, p=self.weights)
        z = rng.standard_normal((n, self.means.shape[1], 1))
        return np.asarray(self.means[k] + (self.roots[k] @ z)[..., 0])
