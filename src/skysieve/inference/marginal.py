"""Posteriors of some parameters alone, with the others marginalised by dropping their samples."""

from functools import cached_property

import numpy as np
from scipy import stats
from scipy.special import ndtri

from skysieve.inference.mixture import Mixture
from skysieve.inference.posterior import Posterior
from skysieve.parameters.priors import Prior
from skysieve.streams import stream

FITTED_DRAWS = 8000


class FittedDensity:
    """A Gaussian mixture for samples u (m, d) of one posterior. It is NaN if they are.

    An integral over the other parameters at every point would cost more than the sampling did.
    """

    def __init__(self, prior: Prior, u: np.ndarray, rng: np.random.Generator) -> None:
        self.prior = prior
        self.mixture = None if np.isnan(u).any() else Mixture.smooth(self._normal(u), rng)

    def _normal(self, u: np.ndarray) -> np.ndarray:
        """Coordinates in which each marginal prior is a unit normal, and so has no edges."""
        return np.asarray(ndtri(self.prior.cdf(self.prior.physical(u)).clip(1e-9, 1 - 1e-9)))

    def __call__(self, u: np.ndarray) -> np.ndarray:
        """The log density (m,) at u (m, d)."""
        if self.mixture is None:
            return np.full(len(u), np.nan)
        w, log_prior = self._normal(u), self.prior.log_density(u) + np.log(self.prior.volume)
        return np.asarray(self.mixture.log_density(w) - stats.norm.logpdf(w).sum(-1) + log_prior)


class MarginalPosterior(Posterior):
    """`whole`, for its first parameters, which are those of `prior`."""

    def __init__(self, whole: Posterior, prior: Prior, seed: int) -> None:
        super().__init__(prior, whole.cut)
        self.whole, self.seed = whole, seed

    def draw(self, size: int, rng: np.random.Generator) -> np.ndarray:
        self.whole.diagnostics = self.diagnostics
        u = self.whole.draw(size, rng)
        self.diagnostics = self.whole.diagnostics
        return u[..., : len(self.names)]

    @cached_property
    def _densities(self) -> list[FittedDensity]:
        rng = stream(self.seed, "marginal density")
        u = self.whole.draw(int(np.clip(10**6 // len(self), 1000, FITTED_DRAWS)), rng)
        return [FittedDensity(self.prior, x[:, : len(self.names)], rng) for x in u]

    def log_density(self, u: np.ndarray) -> np.ndarray:
        return np.array([density(x) for density, x in zip(self._densities, u, strict=True)])
