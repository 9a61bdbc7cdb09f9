"""What held-out simulations say of the posteriors: coverage, widths, and gains over a baseline."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from skysieve.checks.calibrator import Calibrator, HeldOut
from skysieve.checks.coverage import Coverage, assess, rank_truths
from skysieve.checks.learning_curve import LearningCurve, learning_curve
from skysieve.errors import SamplingError
from skysieve.inference.estimator import PosteriorEstimator
from skysieve.inference.posterior import Posterior
from skysieve.inference.summary import Summary, covariance, figure_of_merit
from skysieve.parameters.priors import Prior
from skysieve.progress import track
from skysieve.stage import Job, Stage
from skysieve.store.stage_files import StageFiles
from skysieve.streams import stream

MOCKS, BASELINE_MOCKS, SHOWN_PREDICTIONS = 1000, 250, 300


@dataclass(frozen=True)
class Predictions:
    """True parameters (n, d) beside the posteriors' means, medians and 68% intervals."""

    truth: np.ndarray
    mean: np.ndarray
    median: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(cls, prior: Prior, truth: np.ndarray, samples: np.ndarray) -> "Predictions":
        summary = Summary(prior, samples, truth)
        return cls(truth, summary.mean, summary.median, *summary.interval())


@dataclass(frozen=True)
class CoverageTrial:
    """The coverage of n posteriors at each of several cuts, and their widths. NaN where failed."""

    coverage: Coverage
    std: np.ndarray
    """(n_cuts, n, k) for the parameters and the derived ones."""
    merit: np.ndarray
    """(n_cuts, n) the figure of merit in the plane."""
    predictions: Predictions
    """At the last cut."""


def try_coverage(
    estimator: PosteriorEstimator,
    posteriors: Sequence[Posterior],
    mocks: HeldOut,
    scales: np.ndarray,
    parameters: list[str] | None,
) -> CoverageTrial:
    """TARP, HPD and SBC rank tests of the named `parameters`, with posteriors for each scale."""
    design, prior, draws = estimator.design, estimator.design.prior, estimator.draws
    chosen, rng = design.subset(parameters), stream(design.seed, "coverage")
    truth, sampled = prior.standardise(mocks.theta), np.ones(len(mocks.theta), bool)
    log_prior, references = prior.log_marginal(truth, chosen), prior.draw(len(truth), rng)
    ranks, std, merit = [], [], []
    for posterior in track(posteriors, "testing coverage"):
        u, log_q = posterior.draw(draws, rng), None
        failed = np.isnan(u).any((1, 2))
        sampled &= ~failed
        theta = prior.with_derived(prior.physical(u))
        std.append(theta.std(1))
        merit.append(figure_of_merit(covariance(theta[..., prior.index(design.plane)])))
        u[failed] = prior.draw(draws, rng)  # stand-ins, which are dropped below
        if len(chosen) == len(prior.names):
            log_q = posterior.log_density(np.concatenate([truth[:, None], u], axis=1))
            sampled &= ~np.isnan(log_q).any(1)
        arguments = u[..., chosen], truth[:, chosen], references[:, chosen], log_prior, log_q
        ranks.append(rank_truths(*arguments))
    if sampled.sum() < 2:
        raise SamplingError(
            "The sampler failed for the held-out simulations. Infer fewer parameters."
        )
    names, kept = [prior.names[i] for i in chosen], mocks.take(sampled)
    found = assess([r.take(sampled) for r in ranks], names, scales, kept.weights, kept.ids, rng)
    shown = rng.permutation(np.flatnonzero(sampled))[:SHOWN_PREDICTIONS]
    return CoverageTrial(
        replace(found, n_failed=int((~sampled).sum())),
        np.array(std),
        np.array(merit),
        Predictions.of(prior, mocks.theta[shown], theta[shown, :, : len(prior.names)]),
    )


@dataclass(frozen=True)
class Gains:
    """Median widths over held-out simulations at each rung (Thomsen et al. 2025, Table 6).

    The first axis is the two-point baseline, and then the whole model.
    """

    std: np.ndarray
    """(2, n_scales, k)."""
    merit: np.ndarray
    """(2, n_scales) the figure of merit."""
    baseline: Coverage


@dataclass(frozen=True)
class ProbeValidation:
    """One probe of several, alone at the finest rung."""

    coverage: Coverage
    gains: Gains | None


@dataclass(frozen=True)
class Validation:
    """What the held-out simulations say of a run's posteriors."""

    coverage: Coverage
    predictions: Predictions
    """At the finest rung."""
    gains: Gains | None
    """Over the two-point baseline, if there is one."""
    sufficiency: LearningCurve | None
    """Whether more simulations would help."""
    probes: list[ProbeValidation]


class ValidationStage(Stage):
    """It tests the posteriors before any observation is looked at."""

    name = "validation"
    has_learning_curve = True
    result: Validation

    def __init__(
        self,
        estimator: PosteriorEstimator,
        calibrator: Calibrator,
        baseline: PosteriorEstimator | None,
    ) -> None:
        super().__init__(estimator.design, estimator, calibrator, *filter(None, [baseline]))
        self.estimator, self.calibrator, self.baseline = estimator, calibrator, baseline

    def settings(self, job: Job) -> list[Any]:
        return [job.config.coverage.parameters, self.design.plane, self.design.derived]

    @property
    def mocks(self) -> HeldOut:
        return self.calibrator.held_out.at_most(MOCKS)

    def coverage(self, parameters: list[str] | None) -> CoverageTrial:
        """At every rung, for all the parameters or those named."""
        mocks, ladder = self.mocks, self.design.cuts.ladder
        posteriors = self.estimator.at_rungs(mocks.summaries)
        return try_coverage(self.estimator, posteriors, mocks, ladder, parameters)

    def _try(
        self, job: Job, estimator: PosteriorEstimator, mocks: HeldOut, cuts: np.ndarray
    ) -> CoverageTrial:
        t = estimator.compressor(job.simulations.take(mocks.rows), cuts).swapaxes(0, 1)
        each = [
            estimator.posterior(s, np.tile(cut, (len(s), 1)), self.design.prior)
            for s, cut in zip(t, cuts, strict=True)
        ]
        return try_coverage(estimator, each, mocks, cuts.max(1), job.config.coverage.parameters)

    def _gains(self, job: Job, whole: CoverageTrial, cuts: np.ndarray) -> Gains | None:
        if self.baseline is None:
            return None
        fewer = self.mocks.at_most(BASELINE_MOCKS)
        baseline, rows = self._try(job, self.baseline, fewer, cuts), self.mocks.positions(fewer)
        std = np.nanmedian([baseline.std, whole.std[:, rows]], axis=2)
        merit = np.nanmedian([baseline.merit, whole.merit[:, rows]], axis=2)
        return Gains(std, merit, baseline.coverage)

    def fit(self, job: Job, files: StageFiles) -> None:
        cuts, trial, probes = self.design.cuts, self.coverage(job.config.coverage.parameters), []
        for cut in cuts.alone(cuts.ladder[-1]) if len(cuts.probes) > 1 else ():
            alone = self._try(job, self.estimator, self.mocks, cut[None])
            probes.append(ProbeValidation(alone.coverage, self._gains(job, alone, cut[None])))
        gains = self._gains(job, trial, cuts.rungs)
        curve = None
        if self.has_learning_curve:
            curve = learning_curve(self.estimator, job.simulations, self.mocks)
        files.write(
            "validation", Validation(trial.coverage, trial.predictions, gains, curve, probes)
        )

    def load(self, files: StageFiles) -> None:
        self.result = files.read("validation", Validation)
