"""A posterior from a likelihood, by adaptive importance sampling."""

from collections.abc import Callable

import numpy as np
from scipy import stats
from scipy.special import logsumexp, ndtr, softmax

from skysieve.errors import SamplingError
from skysieve.inference.posterior import Posterior
from skysieve.inference.priors import Prior
from skysieve.inference.weights import effective_size

POPULATION, ROUNDS, FREEDOM = 8000, 40, 5
MIN_EFFICIENCY = 0.01


class ImportancePosterior(Posterior):
    """One observation's posterior, for a `log_likelihood` from u (m, d) to (m,).

    Proposals are Student's t in coordinates w where the prior is a unit normal. They follow the
    likelihood as its power is raised from 0 to 1.
    """

    def __init__(
        self,
        prior: Prior,
        cut: np.ndarray,
        log_likelihood: Callable[[np.ndarray], np.ndarray],
        rng: np.random.Generator,
    ) -> None:
        super().__init__(prior, cut)
        self.log_likelihood, d = log_likelihood, len(prior.names)
        self.centre, self.shape, settled = np.zeros(d), np.eye(d), 0
        for _ in range(ROUNDS):
            w, u, log_ratio = self._propose(rng)
            log_l, power = log_likelihood(u), 1.0
            enough = min(POPULATION / 20, effective_size(softmax(log_ratio + 0 * log_l)) / 2)
            while effective_size(softmax(log_ratio + power * log_l)) < enough:
                power *= 0.7
            weights = softmax(log_ratio + power * log_l)
            self.centre = weights @ w
            self.shape = (weights * (w - self.centre).T) @ (w - self.centre) + 1e-12 * np.eye(d)
            if (settled := settled + (power == 1)) == 3:
                break
        _, log_weights = self._weighted(rng)
        self.efficiency = effective_size(softmax(log_weights)) / POPULATION
        self.log_evidence = logsumexp(log_weights) - np.log(POPULATION)
        if self.efficiency < MIN_EFFICIENCY:
            raise SamplingError(
                "The posterior of these fields together is too far from Gaussian to sample. Infer "
                "fewer parameters, or take each field alone."
            )

    def _propose(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Draws w, the same as u, and log(prior / proposal)."""
        proposal = stats.multivariate_t(self.centre, self.shape, FREEDOM, allow_singular=True)
        w = proposal.rvs(POPULATION, rng).reshape(POPULATION, -1)
        u = self.prior.standardise(self.prior.quantile(ndtr(w).clip(1e-15, 1 - 1e-15)))
        return w, u, stats.norm.logpdf(w).sum(1) - proposal.logpdf(w)

    def _weighted(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        _, u, log_ratio = self._propose(rng)
        return u, log_ratio + self.log_likelihood(u)

    def draw(self, size: int, rng: np.random.Generator) -> np.ndarray:
        # A quarter of each population's effective size, so that few draws are repeated.
        each, draws = int(self.efficiency * POPULATION / 4), []
        for _ in range(-(-size // each)):
            u, log_weights = self._weighted(rng)
            draws.append(rng.choice(u, each, p=softmax(log_weights)))
        return np.concatenate(draws)[None, :size]

    def log_density(self, u: np.ndarray) -> np.ndarray:
        inside = u[0].clip(-self.prior.edges, self.prior.edges)
        log_p = self.log_likelihood(inside) + self.prior.log_density(inside).sum(-1)
        log_density: np.ndarray = log_p[None] - self.log_evidence
        return log_density
