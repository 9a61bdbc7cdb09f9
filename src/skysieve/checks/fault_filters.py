"""The test for synthetic faults: a linear classifier, or matched filter, for each of a bank.

Each filter is C^-1 d, where d is what its fault does to the residuals of all the fixed statistics
and C is their covariance. Statistics that move together in every simulation so become sharp tests.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import logsumexp

from skysieve.checks.chi_squared import ChiSquared, principal_axes
from skysieve.checks.goodness import SYNTHETIC
from skysieve.checks.scan import templates
from skysieve.checks.test import Test
from skysieve.progress import track
from skysieve.simulations.field_set import FieldSet
from skysieve.stage import Job, Notes
from skysieve.store.stage_files import StageFiles
from skysieve.summaries.emulator import Emulator, Scatter
from skysieve.summaries.responses import FaultResponses
from skysieve.systematics.synthetic import BANDS

SHRINKAGES = np.geomspace(1e-3, 3, 8)
DEGREES = 30
"""Of the Student t that a filter's noise is taken to follow. A few faithful fields lie far out."""

PLAUSIBLE = 6.0
"""A fault may be the cause if its chi-squared is within this of the best one's."""


def smooth_faults(changes: np.ndarray) -> np.ndarray:
    """From what each fault changes (n_kinds, n_faults, ...), the same for the filters' faults.

    Those of single bands are joined into bumps of every width, and ramps.
    """
    joined = np.einsum("tb,kb...->kt...", templates(BANDS), changes[:, :BANDS])
    return np.concatenate([joined, changes[:, BANDS:]], 1).reshape(-1, *changes.shape[2:])


def _matched(
    r: np.ndarray, ids: np.ndarray, responses: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Filters (p, m), from residuals r (n, p) and each fault's `responses` (m, n_fields, p).

    Each shrinks C as far as gives the best signal-to-noise ratio on what it was not fitted to. Also
    returns how much noisier (m,) each is there than on the rows that it was fitted to.
    """
    held = np.unique(ids, return_inverse=True)[1] % 4 == 0
    fitted, tested = responses[:, ::2].mean(1), responses[:, 1::2].mean(1)
    part, whole = principal_axes(r[~held]), principal_axes(r)
    ratios, filters, noisier = [], [], []
    for shrinkage in SHRINKAGES[:, None]:
        trial = ChiSquared(*part, shrinkage).solve(fitted)
        outside, inside = ((r[rows] @ trial.T).std(0) + 1e-300 for rows in (held, ~held))
        ratios.append((trial * tested).sum(1) / outside)
        noisier.append(outside / inside)
        filters.append(ChiSquared(*whole, shrinkage).solve(responses.mean(1)))
    best = np.argmax(ratios, 0), np.arange(len(fitted))
    return np.array(filters)[best].T, np.array(noisier)[best]


@dataclass(frozen=True)
class FaultFilters:
    """The filters at one cut, for statistics z (n, p) with estimated parameters u (n, d)."""

    columns: np.ndarray
    expectation: Emulator
    filters: np.ndarray
    scatter: Scatter
    signals: np.ndarray
    """(m,) what each fault adds to its own filter."""
    shifts: np.ndarray
    """(m, d) what each fault adds to u."""
    errors: np.ndarray
    """(d, d) the covariance of u about the true parameters."""

    @classmethod
    def fit(
        cls,
        allowed: np.ndarray,
        training: tuple[np.ndarray, np.ndarray],
        truth: np.ndarray,
        ids: np.ndarray,
        clean: tuple[np.ndarray, np.ndarray],
        faulty: tuple[np.ndarray, np.ndarray],
    ) -> Self:
        """Each pair is z and u. Those of `faulty` have two more axes, as `FaultResponses` does."""
        columns, (z, u), simulations = np.flatnonzero(allowed), training, len(np.unique(ids))
        expectation = Emulator.fit(z[:, columns], u, simulations)

        def residuals(z: np.ndarray, u: np.ndarray) -> np.ndarray:
            flat = z.reshape(-1, z.shape[-1])[:, columns], u.reshape(-1, u.shape[-1])
            return expectation.residuals(*flat).reshape(*z.shape[:-1], -1)

        r, responses = residuals(z, u), smooth_faults(residuals(*faulty) - residuals(*clean))
        filters, noisier = _matched(r, ids, responses)
        filters = filters / (noisier * (r @ filters).std(0) + 1e-300)
        signals = (responses.mean(1) * filters.T).sum(1)
        shifts = smooth_faults((faulty[1] - clean[1]).mean(2))
        scatter, errors = (
            Scatter.fit(noisier * (r @ filters), u, simulations),
            np.cov((u - truth).T),
        )
        return cls(columns, expectation, filters, scatter, signals, shifts, np.atleast_2d(errors))

    def outputs(self, z: np.ndarray, u: np.ndarray) -> np.ndarray:
        """Shape (n, m). A fault at the amplitude a adds a times its `signals`."""
        return np.asarray(self.expectation.residuals(z[:, self.columns], u) @ self.filters)

    def score(self, z: np.ndarray, u: np.ndarray) -> np.ndarray:
        """About the log Bayes factor (n,) for one of the faults, up to a constant.

        A fault that is too weak to see gets little weight, so that it does not dilute the rest.
        """
        squares = (self.outputs(z, u) / self.scatter(u)) ** 2
        weights = self.signals**2 / (1 + self.signals**2) + 1e-12
        return np.asarray(logsumexp(DEGREES / 2 * np.log1p(squares / DEGREES), 1, weights))


class SyntheticFaultTest(Test):
    """The Bayes factor for "one of the bank's faults is present", at each rung."""

    name, columns = "fault_filters", (SYNTHETIC,)
    responses: FaultResponses
    at_rungs: list[FaultFilters]

    def use(self, responses: FaultResponses) -> None:
        self.responses, self.inputs = responses, [self.compressor.linear, responses]

    def is_needed(self, job: Job) -> bool:
        return self.responses.is_fitted

    def _estimates(self, data: FieldSet) -> np.ndarray:
        """Shape (n_scales, n, d). They are the linear ones, which need the statistics alone."""
        linear = self.compressor.linear
        return linear.at_rungs(linear(data.for_member(self.notes.get("member", data.member))))

    def fit(self, job: Job, files: StageFiles) -> Notes:
        linear, simulations = self.compressor.linear, job.simulations
        data = self.statistics.training_set(simulations)
        z, u = self.statistics(data), self._estimates(data)
        clean, faulty = self.responses.without(data.member)
        truth = self.design.prior.standardise(simulations.theta[data.rows])
        before = linear.at_rungs(linear.project(clean, data.member))
        after = linear.at_rungs(linear.project(faulty.reshape(-1, faulty.shape[-1]), data.member))
        allowed, fits = self.statistics.allowed(self.design.cuts.rungs), []
        for j in track(range(len(allowed)), "fitting the filters"):
            pairs = (clean, before[j]), (faulty, after[j].reshape(*faulty.shape[:-1], -1))
            ids = simulations.groups[data.rows]
            fits.append(FaultFilters.fit(allowed[j], (z, u[j]), truth, ids, *pairs))
        files.write("filters", fits)
        return {"member": data.member}

    def load(self, files: StageFiles) -> None:
        self.at_rungs = files.read("filters", list[FaultFilters])

    def scores(self, data: FieldSet) -> np.ndarray:
        z, u = self.statistics(data), self._estimates(data)
        return np.transpose([[fit.score(z, u[j]) for j, fit in enumerate(self.at_rungs)]])

    def on_every_scale(self, data: FieldSet) -> float:
        """The significance, in sigmas, of the clearest gain or offset in the fields' mean."""
        z, u = self.statistics(data), self._estimates(data)[-1]
        sigmas = (self.at_rungs[-1].outputs(z, u) / self.at_rungs[-1].scatter(u)).mean(0)
        of_raw_fields = sigmas.reshape(len(self.design.cuts.probes), 2, -1)[:, 0]
        return float(np.abs(of_raw_fields[:, -2:]).max())

    def bias(self, data: FieldSet, rung: int, d: int) -> np.ndarray:
        """How far the misfit at `rung` could move the first d parameters, at each rung (n_scales,).

        The fields' mean residuals are fitted with each fault in turn. Of those that fit about as
        well as the best, the largest shift counts. It is in the sigmas of one field.
        """
        z, u = self.statistics(data), self._estimates(data)[rung]
        seen = self.at_rungs[rung]
        outputs = seen.outputs(z, u).mean(0)
        squares = len(z) * (outputs / seen.scatter(u).mean(0)) ** 2
        likely = (squares >= min(squares.max() - PLAUSIBLE, 0.9 * squares.max())) & (
            seen.signals > 0
        )
        amplitudes = np.abs(outputs[likely]) / seen.signals[likely]
        bias = []
        for fit in self.at_rungs:
            shifts = amplitudes[:, None] * fit.shifts[likely, :d]
            chi2 = (shifts @ np.linalg.pinv(fit.errors[:d, :d]) * shifts).sum(1)
            bias.append(np.sqrt(chi2.max(initial=0)))
        return np.array(bias)
