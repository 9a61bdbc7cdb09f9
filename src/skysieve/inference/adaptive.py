"""Adaptive importance sampling, for the checks on many fields that are far from the simulations.

The trained proposal fails for such fields, and a chain for each takes 50 times as long as this. It
can miss all but one mode of a posterior, so it must not give a posterior that is quoted.
"""

import numpy as np
from scipy import stats
from scipy.special import ndtr, softmax

from skysieve.inference.importance import LogDensity, floored
from skysieve.parameters.priors import Prior

DEGREES_OF_FREEDOM = 7
MAX_ROUNDS = 16
BETAS = 2.0 ** -np.arange(0, 20, 0.5)


class StudentProposal:
    """A Student's t for each of n observations, in coordinates z where the prior is a unit normal.

    Such fields press their posterior against the prior's edges, which those coordinates remove.
    """

    def __init__(self, prior: Prior, n: int) -> None:
        d = len(prior.names)
        self.prior = prior
        self.unit = stats.multivariate_t(np.zeros(d), df=DEGREES_OF_FREEDOM)
        self.mean = np.zeros((n, d))
        self.cholesky = np.tile(np.eye(d), (n, 1, 1))

    def _draw(
        self, rows: np.ndarray, size: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Points z and u (len(rows), size, d), and their log density in u."""
        t = self.unit.rvs(len(rows) * size, rng).reshape(len(rows), size, -1)
        z = self.mean[rows, None] + t @ self.cholesky[rows].swapaxes(1, 2)
        u = self.prior.standardise(self.prior.quantile(ndtr(z.clip(-7, 7))))
        log_q = self.unit.logpdf(t) - np.linalg.slogdet(self.cholesky[rows])[1][:, None]
        return z, u, log_q + (self.prior.log_factors(u) - stats.norm.logpdf(z)).sum(-1)

    def __call__(
        self, rows: np.ndarray, size: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        return self._draw(rows, size, rng)[1:]

    def fit(self, log_density: LogDensity, rows: np.ndarray, rng: np.random.Generator) -> None:
        """Match the moments of its own weighted draws, until two rounds needed no tempering."""
        d = self.mean.shape[1]
        size = 96 * (d + 2)
        untempered = np.zeros(len(rows))
        for _ in range(MAX_ROUNDS):
            z, u, log_q = self._draw(rows, size, rng)
            log_p = log_density(rows.repeat(size), np.concatenate(u)).reshape(log_q.shape)
            # The weights are raised to the largest beta that leaves a sixth of the draws effective.
            weights = softmax(BETAS[:, None, None] * floored(log_p - log_q), axis=2)
            enough = (weights**2).sum(2) < 6 / size
            enough[-1] = True
            weights = weights[enough.argmax(0), np.arange(len(rows))][..., None]
            self.mean[rows] = (weights * z).sum(1)
            r = z - self.mean[rows, None]
            covariance = (weights * r).swapaxes(1, 2) @ r
            self.cholesky[rows] = np.linalg.cholesky(covariance + 1e-10 * np.eye(d))
            untempered += enough[0]
            rows, untempered = rows[untempered < 2], untempered[untempered < 2]
            if not len(rows):
                break
