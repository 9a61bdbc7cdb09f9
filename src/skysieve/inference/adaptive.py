"""Proposals fitted to many posteriors at once, for data that the trained proposal does not know."""

from dataclasses import dataclass

import numpy as np
from scipy import stats
from scipy.special import gammaln, ndtr, softmax

from skysieve.inference.importance import LogDensity
from skysieve.parameters.priors import Prior

FREEDOM, LEVELS = 7, 16
POWERS = 2.0 ** -np.arange(0, 20, 0.5)


@dataclass
class Adapted:
    """A Student's t for each observation, in coordinates where each marginal is a unit normal.

    Such data press their posterior against the prior's edges, which those coordinates remove.
    """

    prior: Prior
    mean: np.ndarray
    """(n, d)."""
    root: np.ndarray
    """(n, d, d)."""

    def _draw(
        self, rows: np.ndarray, size: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Points w and u (n, size, d), and their log density in u."""
        d, root = self.mean.shape[1], self.root[rows]
        t = rng.standard_normal((len(rows), size, d))
        t /= np.sqrt(rng.chisquare(FREEDOM, (len(rows), size, 1)) / FREEDOM)
        w = self.mean[rows, None] + t @ root.swapaxes(1, 2)
        log_q = gammaln((FREEDOM + d) / 2) - gammaln(FREEDOM / 2) - d / 2 * np.log(FREEDOM * np.pi)
        log_q -= (FREEDOM + d) / 2 * np.log1p((t**2).sum(-1) / FREEDOM)
        log_q -= np.linalg.slogdet(root)[1][:, None] + stats.norm.logpdf(w).sum(-1)
        u = self.prior.standardise(self.prior.quantile(ndtr(w.clip(-7, 7))))
        return w, u, log_q + self.prior.log_factors(u).sum(-1)

    def __call__(
        self, rows: np.ndarray, size: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        return self._draw(rows, size, rng)[1:]

    def fit(self, log_density: LogDensity, rows: np.ndarray, rng: np.random.Generator) -> None:
        """Match the moments of draws whose weights are flattened until enough of them count."""
        d, whole = self.mean.shape[1], np.zeros(len(rows))
        size = 96 * (d + 2)
        for _ in range(LEVELS):
            w, u, log_q = self._draw(rows, size, rng)
            log_w = log_density(rows.repeat(size), u.reshape(-1, d)).reshape(log_q.shape) - log_q
            log_w = np.nan_to_num(log_w, nan=-1e30, neginf=-1e30)
            weights = softmax(POWERS[:, None, None] * log_w, axis=2)
            enough = (weights**2).sum(2) < 6 / size
            enough[-1] = True
            weights = weights[enough.argmax(0), np.arange(len(rows))][..., None]
            self.mean[rows] = (weights * w).sum(1)
            r = w - self.mean[rows, None]
            self.root[rows] = np.linalg.cholesky(
                (weights * r).swapaxes(1, 2) @ r + 1e-10 * np.eye(d)
            )
            whole += enough[0]
            rows, whole = rows[whole < 2], whole[whole < 2]
            if not len(rows):
                break
