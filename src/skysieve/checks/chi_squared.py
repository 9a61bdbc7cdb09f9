"""A chi-squared with a shrunk covariance, for more statistics than simulations."""

from dataclasses import dataclass
from typing import Self

import numpy as np

MAX_COMPONENTS = 600
SHRINKAGES = np.geomspace(1e-4, 3, 16)


def principal_axes(r: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The leading principal axes (p, k) of rows r (n, p), and their variances (k,)."""
    if r.shape[1] <= len(r):
        variances, axes = np.linalg.eigh(r.T @ r / len(r))
        variances, axes = np.maximum(variances[::-1], 0), axes[:, ::-1]
    else:
        axes, singular, _ = np.linalg.svd(r.T, full_matrices=False)
        variances = singular**2 / len(r)
    return np.ascontiguousarray(axes[:, :MAX_COMPONENTS]), variances[:MAX_COMPONENTS].copy()


@dataclass(frozen=True)
class ChiSquared:
    """r^T (C + shrinkage)^-1 r, with the covariance C held as its leading components."""

    axes: np.ndarray
    variances: np.ndarray
    shrinkage: np.ndarray

    @classmethod
    def fit(cls, r: np.ndarray, ids: np.ndarray, least: float = 0.0) -> Self:
        """The shrinkage is that which best predicts a quarter of the simulations from the rest."""
        held = np.unique(ids, return_inverse=True)[1] % 4 == 0
        axes, variances = principal_axes(r[~held])
        trials = [cls(axes, variances, np.array([shrinkage + least])) for shrinkage in SHRINKAGES]
        best = min(trials, key=lambda trial: trial(r[held]).mean() + trial.log_determinant())
        return cls(*principal_axes(r), best.shrinkage)

    def log_determinant(self) -> float:
        rest = (self.axes.shape[0] - len(self.variances)) * np.log(self.shrinkage[0])
        return float(np.log(self.variances + self.shrinkage).sum() + rest)

    def solve(self, r: np.ndarray) -> np.ndarray:
        """(C + shrinkage)^-1 r, for rows r (n, p)."""
        kept = self.variances / (self.variances + self.shrinkage)
        return np.asarray((r - r @ self.axes * kept @ self.axes.T) / self.shrinkage)

    def __call__(self, r: np.ndarray) -> np.ndarray:
        along = (r @ self.axes) ** 2
        rest = np.maximum((r**2).sum(1) - along.sum(1), 0)
        chi2: np.ndarray = along @ (1 / (self.variances + self.shrinkage)) + rest / self.shrinkage
        return chi2
