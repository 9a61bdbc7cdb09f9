"""An observation's likelihood, for samplers other than skysieve's."""

import warnings
from dataclasses import dataclass

import numpy as np

from skysieve.errors import InputError, UntrustedScaleWarning
from skysieve.inference.combination import ObservedLikelihood
from skysieve.parameters.priors import Prior


@dataclass(frozen=True, repr=False)
class LogLikelihood:
    """log L of one observation, up to a constant. It holds no prior, and no other experiment.

    Call it on points (m, k), whose columns are `names` and then `latent`, for values (m,). Beyond
    the simulations nothing is known, so there it warns and gives -inf.
    """

    _likelihood: ObservedLikelihood
    _simulated: Prior
    trusted: bool
    """As for a posterior."""

    @property
    def names(self) -> list[str]:
        """The inferred parameters, in physical units."""
        return list(self._likelihood.parameters)

    @property
    def latent(self) -> list[str]:
        """The amplitudes of systematics, and shared nuisances. Each has a unit normal prior."""
        return list(self._likelihood.latent)

    def __repr__(self) -> str:
        return f"Log likelihood of {', '.join(self.names + self.latent)}"

    def __call__(self, points: np.ndarray) -> np.ndarray:
        x, columns = np.asarray(points, float), self.names + self.latent
        if x.shape[1:] != (len(columns),) or not np.isfinite(x).all():
            raise InputError(f"Give finite points (m, {len(columns)}) of {columns}, not {x.shape}.")
        inside = self._simulated.contains(x[:, : len(self.names)])
        if not inside.all():
            message = (
                "The likelihood is taken to be zero beyond the simulations. Narrow the priors."
            )
            warnings.warn(message, UntrustedScaleWarning, stacklevel=2)
        return np.where(inside, self._likelihood(np.zeros(len(x), int), x), -np.inf)
