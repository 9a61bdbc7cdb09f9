"""Tests of each probe alone, and of whether the probes agree with each other."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from skysieve.checks.chi_squared import ChiSquared
from skysieve.checks.goodness import (
    GoodnessOfFit,
    TrainingSet,
    Twin,
    bonferroni_weights,
    names_of_tests,
)
from skysieve.checks.ranks import Calibration
from skysieve.summaries.emulator import Emulator


@dataclass(frozen=True)
class Prediction:
    """A Gaussian model of one probe's estimates of the parameters, given those of others."""

    expectation: Emulator
    chi_squared: ChiSquared

    @classmethod
    def fit(cls, u: np.ndarray, given: np.ndarray, ids: np.ndarray) -> Self:
        expectation = Emulator.fit(u, given, len(np.unique(ids)), most=3)
        return cls(expectation, ChiSquared.fit(expectation.residuals(u, given), ids))

    def minus_log_p(self, u: np.ndarray, given: np.ndarray) -> np.ndarray:
        """-log p (n,), up to a constant."""
        chi2 = self.chi_squared(self.expectation.residuals(u, given))
        return np.asarray(chi2 / 2 + np.log(self.expectation.scatter(given)).sum(1))


def _given(u: np.ndarray, p: int) -> list[np.ndarray]:
    """What probe p is predicted from: the others' mean estimate, and nothing."""
    others = np.delete(u, p, 1).mean(1)
    return [others, 0 * others[:, :1]]


@dataclass(frozen=True)
class ProbeTests:
    """Lists run over probes and then rungs. Estimates u are (n, n_probes, n_scales, d).

    Each probe is tested at the parameters that it prefers itself, so another's fault cannot fail
    it. Agreement is the log of the Bayes ratio p(u_a) / p(u_a | u_others), summed over probes.
    """

    goodness: list[list[GoodnessOfFit]]
    predictions: list[list[list[Prediction]]]
    standards: list[Calibration]

    @classmethod
    def fit(
        cls,
        training: TrainingSet,
        allowed: np.ndarray,
        u: np.ndarray,
        validation: tuple[np.ndarray, np.ndarray],
        used: np.ndarray | None = None,
        twins: Sequence[Twin] = (),
    ) -> Self:
        """`allowed` is (n_probes, n_scales, p). `validation` is z and u. `used` picks the tests."""
        self = cls([], [], [])
        for p, rungs in enumerate(allowed):
            each = list(enumerate(rungs))
            moved = [t for t in twins if np.ptp(t[0], 0)[:, rungs[-1]].any()]
            weights = bonferroni_weights(names_of_tests(training.labels, bool(moved)))
            weights = weights if used is None else np.where(used, weights, 1e-300)
            self.goodness.append(
                [
                    GoodnessOfFit.fit(
                        training, a, u[:, p, j], [(z, x[:, :, p, j]) for z, x in moved]
                    )
                    for j, a in each
                ]
            )
            self.predictions.append(
                [
                    [Prediction.fit(u[:, p, j], x, training.ids) for x in _given(u[:, :, j], p)]
                    for j, _ in each
                ]
            )
            scores, none = self._own(p, *validation), np.empty(0)
            self.standards.append(Calibration.fit(scores, none, none, none, weights))
        return self

    def _own(self, p: int, z: np.ndarray, u: np.ndarray) -> np.ndarray:
        return np.stack([t.scores(z, u[:, p, j]) for j, t in enumerate(self.goodness[p])], 1)

    def scores(self, z: np.ndarray, u: np.ndarray) -> np.ndarray:
        """Shape (n, n_scales, n_probes + 1): each probe's strangest test, and then agreement."""
        own = [s.standard(self._own(p, z, u)).max(2) for p, s in enumerate(self.standards)]
        tension = np.zeros_like(own[0])
        for p, j in np.ndindex(u.shape[1:3]):
            pairs = zip(self.predictions[p][j], _given(u[:, :, j], p), strict=True)
            given_others, alone = (model.minus_log_p(u[:, p, j], x) for model, x in pairs)
            tension[:, j] += given_others - alone
        return np.dstack([*own, tension])
