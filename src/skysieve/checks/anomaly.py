"""Where on a field it is unlike the simulations."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from skysieve.checks.ranks import ALPHA
from skysieve.checks.residuals import Expectation


@dataclass(frozen=True)
class AnomalyMap:
    """The Mahalanobis distance of each cell's local features, given the inferred parameters.

    Features f have shape (n, n_features, n_cells). The unit is the distance that only 5% of
    faithful fields reach anywhere.
    """

    pattern: np.ndarray
    expectation: Expectation
    whitening: np.ndarray

    @classmethod
    def fit(cls, f: np.ndarray, u: np.ndarray, f_held: np.ndarray, u_held: np.ndarray) -> Self:
        """Fit on training fields with parameters u (n, d), and set the unit on held-out ones."""
        pattern = f.mean(0)  # what edges and uneven depth do to every field
        expectation = Expectation.fit((f - pattern).mean(2), u, len(f))
        r = cls(pattern, expectation, np.empty(0))._residuals(f, u)
        variances, axes = np.linalg.eigh(np.tensordot(r, r, ([0, 2], [0, 2])) / r[:, 0].size)
        whitening = (axes / np.sqrt(variances.clip(0) + 1e-4 * variances.max() + 1e-12)).T
        peaks = cls(pattern, expectation, whitening)(f_held, u_held).max(1)
        return cls(pattern, expectation, whitening / max(np.quantile(peaks, 1 - ALPHA), 1e-12))

    def _residuals(self, f: np.ndarray, u: np.ndarray) -> np.ndarray:
        residuals: np.ndarray = f - self.pattern - self.expectation.mean(u)[..., None]
        return residuals

    def __call__(self, f: np.ndarray, u: np.ndarray) -> np.ndarray:
        """Shape (n, n_cells)."""
        distance: np.ndarray = np.linalg.norm(self.whitening @ self._residuals(f, u), axis=1)
        return distance
