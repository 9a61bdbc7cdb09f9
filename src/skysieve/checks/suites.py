"""A suite against the simulations: is it detected, and is it biased? (CAMELS paper, 3.3-3.4)"""

from dataclasses import dataclass

import numpy as np
from scipy import stats
from scipy.integrate import trapezoid

from skysieve.checks.coverage import coverage_curve
from skysieve.checks.robustness import MAX_SHIFT
from skysieve.simulations.grouped import mean_and_error

AREA_LEVELS = np.linspace(0, 1, 101)
MIN_SIMULATIONS = 5
"""Fewer simulations get no case."""

CASES = {
    (False, False): "undetected and unbiased",
    (True, False): "detected but unbiased",
    (True, True): "detected and biased",
    (False, True): "undetected but biased",
    (False, None): "undetected",
    (True, None): "detected",
}
"""The paper's Figure 3, by (detected, biased). Bias is None where it cannot be judged."""


def threshold(simulations: int) -> float:
    """How many standard errors are as rare as three sigma, if they come from so few simulations."""
    return float(stats.t.isf(stats.norm.sf(3), max(simulations - 1, 1)))


@dataclass(frozen=True)
class Sample:
    """A value at each scale (n, n_scales) for fields with `weights` and simulation `ids` (n,)."""

    values: np.ndarray
    weights: np.ndarray
    ids: np.ndarray

    def percentiles(self, values: np.ndarray) -> np.ndarray:
        """The percentage of this sample below each of `values` (m, n_scales). Ties count half."""
        columns = []
        for ours, theirs in zip(self.values.T, values.T, strict=True):
            order = np.argsort(ours)
            below = np.concatenate([[0.0], np.cumsum(self.weights[order])]) / self.weights.sum()
            sides = [np.searchsorted(ours[order], theirs, side) for side in ("left", "right")]
            columns.append(50 * (below[sides[0]] + below[sides[1]]))
        return np.stack(columns, axis=1)


def mean_percentile(suite: Sample, reference: Sample) -> tuple[np.ndarray, np.ndarray]:
    """The suite's mean percentile in the reference (n_scales,), which is 50 if they are alike.

    The error counts simulations, and includes the reference's own scatter (DeLong et al. 1988).
    """
    mean, error = mean_and_error(reference.percentiles(suite.values), suite.weights, suite.ids)
    _, more = mean_and_error(suite.percentiles(reference.values), reference.weights, reference.ids)
    return mean, np.hypot(error, more)


def is_underconfident(fractions: np.ndarray, weights: np.ndarray) -> bool:
    """Too wide a posterior gathers TARP's fractions in the middle; other faults, at the ends."""
    return bool(np.average(np.abs(2 * fractions - 1), weights=weights) < 0.5)


def miscalibration_area(
    fractions: np.ndarray, weights: np.ndarray, ids: np.ndarray, rng: np.random.Generator
) -> tuple[float, float]:
    """The area between TARP's curve and the diagonal: its bootstrap mean and error.

    For an underconfident posterior, areas above and below cancel (the paper's Appendix B).
    """
    gap = coverage_curve(fractions, weights, ids, rng, AREA_LEVELS) - AREA_LEVELS
    signed = is_underconfident(fractions, weights)
    areas = np.abs(trapezoid(gap if signed else np.abs(gap), AREA_LEVELS))
    return float(areas.mean()), float(areas.std()) if len(np.unique(ids)) > 1 else np.nan


@dataclass(frozen=True)
class Tarp:
    """TARP of the parameters `names` at each scale."""

    names: list[str]
    fractions: np.ndarray
    """(n, n_scales)."""
    weights: np.ndarray
    area: np.ndarray
    area_error: np.ndarray
    underconfident: np.ndarray

    @classmethod
    def of(cls, names: list[str], fractions: Sample, rng: np.random.Generator) -> "Tarp":
        f, w = fractions.values, fractions.weights
        areas = np.array([miscalibration_area(column, w, fractions.ids, rng) for column in f.T])
        wide = np.array([is_underconfident(column, w) for column in f.T])
        return cls(names, f, w, areas[:, 0], areas[:, 1], wide)


def is_shifted(suite: Sample, reference: Sample, width: np.ndarray) -> np.ndarray:
    """Whether posterior means (n, n_scales, d) differ between two sets at the same parameters."""
    (a, error), (b, more) = (mean_and_error(s.values, s.weights, s.ids) for s in (suite, reference))
    sigmas = threshold(min(len(set(s.ids)) for s in (suite, reference)))
    shifted: np.ndarray = np.abs(a - b) > np.maximum(
        sigmas * np.hypot(error, more), MAX_SHIFT * width
    )
    return np.asarray(shifted.any(-1))


@dataclass(frozen=True, repr=False)
class Suite:
    """Fields judged as a set. Arrays have an entry for each scale."""

    reference: str
    """What it is ranked against."""
    simulations: int
    """In the suite, or in the reference if that has fewer."""
    log_evidence: np.ndarray
    """(n, n_scales) log p(t | scale)."""
    reference_log_evidence: np.ndarray
    percentile: np.ndarray
    """The mean percentile of the log-evidence: the paper's measure."""
    percentile_error: np.ndarray
    joint_percentile: np.ndarray
    """The same for the verdict's tests, joined. This decides whether the suite is detected."""
    joint_percentile_error: np.ndarray
    tarp: Tarp | None
    biased: np.ndarray | None

    @property
    def detected(self) -> np.ndarray:
        return (
            self.joint_percentile < 50 - threshold(self.simulations) * self.joint_percentile_error
        )

    @property
    def cases(self) -> list[str]:
        if self.simulations < MIN_SIMULATIONS:
            return ["too few simulations to say"] * len(self.percentile)
        biased = [None] * len(self.percentile) if self.biased is None else self.biased.tolist()
        return [CASES[pair] for pair in zip(self.detected.tolist(), biased, strict=True)]

    def __repr__(self) -> str:
        return f"Suite against {self.reference}, from coarse to fine: {'; '.join(self.cases)}"
