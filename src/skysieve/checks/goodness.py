"""The goodness-of-fit tests at one cut, and each test's weight in the overall p-value."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import logsumexp

from skysieve.checks.chi_squared import ChiSquared
from skysieve.checks.ranks import PROBES_AGREE
from skysieve.checks.scan import MAX_LENGTH, Scan
from skysieve.summaries.emulator import Emulator, Scatter
from skysieve.summaries.statistics import Family, Statistic

EVIDENCE, JOINT, TYPICAL = "evidence", "all statistics", "too typical"
KNOWN, SYNTHETIC = "known faults", "synthetic faults"
"""The tests' keys. TYPICAL is the joint chi-squared being too low."""

WEIGHTS: dict[str, float] = {
    EVIDENCE: 0.18,
    Family.POWER: 0.5,
    Family.SHAPE: 0.2,
    Family.DIRECTION: 0.06,
    Family.ONE_POINT: 0.03,
    Family.CHANNELS: 0.15,
    Family.MOMENTS: 0.1,
    Family.ENTRIES: 0.3,
    Family.OWN: 0.3,
    Family.AGREEMENT: 0.05,
    KNOWN: 0.5,
    SYNTHETIC: 0.5,
    TYPICAL: 0.01,
    PROBES_AGREE: 0.1,
}
"""Weighted-Bonferroni weights. Each test dilutes the others, so each is weighted by how many
faults it is the first to see."""

FINEST_SYNTHETIC = 8.0
"""At the finest rung the synthetic faults weigh this much more: they see most of what others do."""

OTHER_WEIGHT = 0.5
"""For a probe alone, and for a user's own test."""

FAULT_IN_POWER = 0.15
"""Faults in a spectrum are tens of per cent, so bands that scatter by more get little weight."""


Twin = tuple[np.ndarray, np.ndarray]
"""Statistics (2, n, p) and inferred parameters (2, n, ...) of contaminated and of clean mocks."""


def names_of_tests(labels: Sequence[Statistic], known: bool = False) -> list[str]:
    present = {label.family for label in labels}
    families = (family.value for family in Family if family in present)
    return [*families, JOINT, TYPICAL, *[KNOWN] * known]


def bonferroni_weights(tests: Sequence[str]) -> np.ndarray:
    """The joint chi-squared takes what is left, which is much where there are few other tests."""
    rest = max(0.02, 1 - sum(WEIGHTS.get(test, 0) for test in tests if test != SYNTHETIC))
    return np.array([rest if test == JOINT else WEIGHTS.get(test, OTHER_WEIGHT) for test in tests])


def _series(labels: Sequence[Statistic]) -> list[np.ndarray]:
    """The columns of each series, from coarse to fine."""
    named: dict[tuple[str, tuple[int, ...]], list[int]] = {}
    for i in sorted(range(len(labels)), key=lambda i: labels[i].band[1]):
        named.setdefault((labels[i].name, labels[i].channels), []).append(i)
    return [part for s in named.values() for part in np.array_split(s, -(-len(s) // MAX_LENGTH))]


@dataclass(frozen=True)
class TrainingSet:
    """Statistics z (n, p), with their true parameters (n, d) and simulations (n,).

    A step of 1 in z is about `units` (p,) in the statistic itself.
    """

    labels: Sequence[Statistic]
    units: np.ndarray
    z: np.ndarray
    truth: np.ndarray
    ids: np.ndarray
    shrinkage: float = 0.0
    """The minimum shrinkage of their covariance, for rows that are correlated."""
    points: int = 0
    """How many different parameters they have. A survey's simulation has several."""


@dataclass(frozen=True)
class KnownFaults:
    """A matched filter (p, m) for what each of m known faults does to the residuals."""

    filters: np.ndarray
    scatter: Scatter

    def score(self, r: np.ndarray, u: np.ndarray) -> np.ndarray:
        """Roughly -log p (n,) of the most significant fault. One that moves nothing gives 0."""
        sigmas = r @ self.filters / self.scatter(u)
        return np.asarray((sigmas * np.abs(sigmas)).max(1) / 2)


@dataclass(frozen=True)
class GoodnessOfFit:
    """Tests of the statistics that a cut allows, given the parameters inferred at that cut.

    Each family combines the matched filters of its spectra. A two-sided chi-squared tests all the
    statistics jointly.
    """

    columns: np.ndarray
    expectation: Emulator
    scans: list[Scan]
    families: np.ndarray
    """(n_families, n_scans) which scans belong to each."""
    chi_squared: ChiSquared
    typical: Emulator
    known: KnownFaults | None

    @classmethod
    def fit(
        cls, training: TrainingSet, allowed: np.ndarray, u: np.ndarray, twins: Sequence[Twin] = ()
    ) -> Self:
        columns, simulations = np.flatnonzero(allowed), len(np.unique(training.ids))
        z, labels = training.z[:, columns], [training.labels[i] for i in columns.tolist()]
        expectation = Emulator.fit(z, u, max(simulations, training.points))
        scatter = expectation.scatter(u)
        r, r_true = ((z - expectation.mean(at)) / scatter for at in (u, training.truth))
        sigma = np.median(scatter, axis=0) * training.units[columns]
        scans, family = [], []
        finest = max(label.scale for label in labels)
        for series in _series(labels):
            first = labels[series[0]]
            if first.family == Family.POWER and not first.is_two_point and first.scale < finest:
                continue  # a coarser cut's Gaussianised spectrum repeats part of this one's
            family.append(first.family)
            amplitude = FAULT_IN_POWER if first.family == Family.POWER else np.inf
            scans.append(Scan.fit(series, r, r_true, sigma, amplitude, u, simulations))
        families = np.array(names_of_tests(training.labels)[:-2])[:, None] == np.array(family)
        chi_squared = ChiSquared.fit(r, training.ids, training.shrinkage)
        typical = Emulator.fit(np.log(chi_squared(r) + 1e-6)[:, None], u, simulations // 10)
        known = None
        if twins:
            means = [
                [
                    expectation.residuals(y[:, columns], at).mean(0)
                    for y, at in zip(*twin, strict=True)
                ]
                for twin in twins
            ]
            filters = chi_squared.solve(-np.diff(means, axis=1)[:, 0]).T
            filters /= (r @ filters).std(0) + 1e-300
            known = KnownFaults(filters, Scatter.fit(r @ filters, u, simulations))
        return cls(columns, expectation, scans, families, chi_squared, typical, known)

    def residuals(self, z: np.ndarray, u: np.ndarray) -> np.ndarray:
        return self.expectation.residuals(z[:, self.columns], u)

    def scores(self, z: np.ndarray, u: np.ndarray) -> np.ndarray:
        """Shape (n, n_tests), in the order of `names_of_tests`, and larger where more unusual."""
        r = self.residuals(z, u)
        minus_log_p = np.stack([scan.minus_log_p(r, u) for scan in self.scans], axis=1)
        joined = [
            logsumexp(minus_log_p[:, f], 1) if f.any() else 0 * r[:, 0] for f in self.families
        ]
        excess = np.log(self.chi_squared(r) + 1e-6) - self.typical.mean(u)[:, 0]
        known = [self.known.score(r, u)] if self.known else []
        return np.column_stack([*joined, excess, -excess, *known])
