"""The goodness-of-fit tests at one cut."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from skysieve.checks.residuals import ChiSquared, Expectation
from skysieve.compression.statistics import Statistic


def families(labels: Sequence[Statistic]) -> list[str]:
    return list(dict.fromkeys(label.family for label in labels))


@dataclass(frozen=True)
class GoodnessOfFit:
    """A chi-squared for each family of the statistics that the cut allows."""

    columns: np.ndarray
    family: np.ndarray
    expectation: Expectation
    chi_squared: list[ChiSquared]

    @classmethod
    def fit(
        cls,
        labels: Sequence[Statistic],
        allowed: np.ndarray,
        z: np.ndarray,
        u: np.ndarray,
        ids: np.ndarray,
    ) -> Self:
        """From training fields' statistics z (n, p) and the parameters u inferred at this cut."""
        columns, names = np.flatnonzero(allowed), families(labels)
        family = np.array([names.index(labels[i].family) for i in columns.tolist()])
        expectation = Expectation.fit(z[:, columns], u, len(np.unique(ids)))
        r = expectation.residuals(z[:, columns], u)
        tests = [ChiSquared.fit(r[:, family == i], ids) for i in range(len(names))]
        return cls(columns, family, expectation, tests)

    def scores(self, z: np.ndarray, u: np.ndarray) -> np.ndarray:
        """log(1 + chi^2), shape (n, n_families)."""
        r = self.expectation.residuals(z[:, self.columns], u)
        chi2 = [test(r[:, self.family == i]) for i, test in enumerate(self.chi_squared)]
        return np.log1p(np.stack(chi2, axis=1))
