"""Posteriors of some parameters alone, with the others marginalised by dropping their samples."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from skysieve.inference.fitted import FittedDensity
from skysieve.inference.posterior import Posterior
from skysieve.parameters.priors import NORMAL_EDGE, Prior
from skysieve.streams import stream

FITTED_DRAWS = 8000


def fitted_log_density(
    prior: Prior, draws: np.ndarray, rng: np.random.Generator
) -> Callable[[np.ndarray], np.ndarray]:
    """Of a posterior's `draws` (m, d), in the prior's coordinates. It is NaN if they are.

    An integral over the other parameters at every point would cost more than the sampling did.
    """
    if np.isnan(draws).any():
        return lambda u: np.full(len(u), np.nan)
    limits = np.where(prior.edges < NORMAL_EDGE, prior.edges, np.inf) * [[-1], [1]]
    density = FittedDensity.fit(draws, limits, rng)
    return lambda u: np.where(prior.log_density(u) > -np.inf, density.log_density(u), -np.inf)


class MarginalPosterior(Posterior):
    """`whole`, for its first parameters, which are those of `prior`."""

    def __init__(self, whole: Posterior, prior: Prior, seed: int) -> None:
        super().__init__(prior, whole.cut)
        self.whole, self.seed = whole, seed

    def draw(self, size: int, rng: np.random.Generator) -> np.ndarray:
        self.whole.diagnostics = self.diagnostics
        u = self.whole.draw(size, rng)
        self.diagnostics = self.whole.diagnostics
        return u[..., : len(self.prior.names)]

    @cached_property
    def _densities(self) -> list[Callable[[np.ndarray], np.ndarray]]:
        rng = stream(self.seed, "marginal density")
        u = self.whole.draw(int(np.clip(10**6 // len(self), 1000, FITTED_DRAWS)), rng)
        return [fitted_log_density(self.prior, x[:, : len(self.prior.names)], rng) for x in u]

    def log_density(self, u: np.ndarray) -> np.ndarray:
        return np.array([density(x) for density, x in zip(self._densities, u, strict=True)])
