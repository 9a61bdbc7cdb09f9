"""What held-out simulations say of the posteriors: coverage, widths, and gains over a baseline."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from skysieve.checks.calibrator import CrossConformal, HeldOut
from skysieve.checks.coverage import Coverage, assess, rank_truths
from skysieve.checks.learning_curve import LearningCurve, learning_curve
from skysieve.errors import InputError, SamplingError
from skysieve.inference.estimator import PosteriorEstimator
from skysieve.inference.npe_or_nle import NPEorNLE
from skysieve.inference.posterior import Posterior
from skysieve.inference.recalibration import Recalibration
from skysieve.inference.summary import covariance, figure_of_merit
from skysieve.parameters.priors import Prior
from skysieve.parameters.weights import effective_size
from skysieve.progress import track
from skysieve.simulations.grouped import group_totals
from skysieve.simulations.simulations import Simulations
from skysieve.simulations.split import MIN_HELD_OUT
from skysieve.simulations.thinning import thin, thinned_weights
from skysieve.stage import Job, Notes, Stage
from skysieve.store.stage_files import StageFiles
from skysieve.streams import stream

MOCKS, BASELINE_MOCKS, BOXES, SHOWN_PREDICTIONS = 1000, 250, 400, 300
KEPT_FIELDS = 20000


@dataclass(frozen=True)
class Predictions:
    """True parameters (n, d) beside the posteriors' means, medians and 68% intervals."""

    truth: np.ndarray
    mean: np.ndarray
    median: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(cls, truth: np.ndarray, samples: np.ndarray) -> "Predictions":
        median, low, high = np.quantile(samples, [0.5, 0.15865, 0.84135], axis=1)
        return cls(truth, samples.mean(1), median, low, high)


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
    fit: Recalibration | None = None,
    prior: Prior | None = None,
) -> CoverageTrial:
    """TARP, HPD and SBC rank tests of the named `parameters`, with posteriors for each scale.

    Derived parameters are ranked too. `fit` is the posteriors' recalibration, and `prior` theirs
    if not the run's.
    """
    design, prior, draws = estimator.design, prior or estimator.design.prior, estimator.draws
    chosen, rng = design.subset(parameters), stream(design.seed, "coverage")
    truth, sampled = prior.standardise(mocks.theta), np.ones(len(mocks.theta), bool)
    log_prior, references = prior.log_marginal(truth, chosen), prior.draw(len(truth), rng)
    d = len(prior.names)
    ranks, std, merit = [], [], []
    for posterior in track(posteriors, "testing coverage"):
        u, log_q = posterior.for_checks().draw(draws, rng), None
        failed = np.isnan(u).any((1, 2))
        sampled &= ~failed
        theta = prior.with_derived(prior.physical(u))
        std.append(theta.std(1))
        merit.append(figure_of_merit(covariance(theta[..., prior.index(design.plane)])))
        u[failed] = prior.draw(draws, rng)  # stand-ins, which are dropped below
        if len(chosen) == len(posterior.names):
            log_q = posterior.log_density(np.concatenate([truth[:, None], u], axis=1))
            sampled &= ~np.isnan(log_q).any(1)
        arguments = u[..., chosen], truth[:, chosen], references[:, chosen], log_prior, log_q
        derived = np.hstack([prior.with_derived(mocks.theta)[:, None], theta])[..., d:]
        ranks.append(rank_truths(*arguments, derived))
    if sampled.sum() < 2:
        raise SamplingError(
            "The sampler failed for the held-out simulations. Infer fewer parameters."
        )
    names, kept = [prior.names[i] for i in chosen], mocks.take(sampled)
    ranks = [r.take(sampled) for r in ranks]
    found = assess(ranks, names, scales, kept.weights, kept.ids, rng, [*prior.derived], fit)
    shown = rng.permutation(np.flatnonzero(sampled))[:SHOWN_PREDICTIONS]
    return CoverageTrial(
        replace(found, n_failed=int((~sampled).sum())),
        np.array(std),
        np.array(merit),
        Predictions.of(mocks.theta[shown], theta[shown, :, : len(prior.names)]),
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


@dataclass(frozen=True, repr=False)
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
    likelihood: Coverage | None = None
    """At the finest rung, of the NLE that another prior takes in a run that quotes NPE."""
    together: Coverage | None = None
    """Of each held-out simulation's fields together, at the finest rung."""

    def __repr__(self) -> str:
        return f"Validation: {self.coverage!r}"


class ValidationStage(Stage):
    """It tests the posteriors before any observation is looked at."""

    name, version = "validation", 2
    has_learning_curve = True
    result: Validation
    held_out: HeldOut
    """From every fold alike. One fold alone would also show the noise of the others' fit."""

    def __init__(
        self,
        estimator: PosteriorEstimator,
        calibrator: CrossConformal,
        baseline: PosteriorEstimator | None,
    ) -> None:
        super().__init__(estimator.design, estimator, *calibrator.stages, *filter(None, [baseline]))
        self.estimator, self.calibrator, self.baseline = estimator, calibrator, baseline

    def settings(self, job: Job) -> list[Any]:
        return [job.config.coverage.parameters, self.design.plane, self.design.derived]

    @property
    def mocks(self) -> HeldOut:
        return self.held_out.at_most(MOCKS)

    def coverage(self, parameters: list[str] | None, prior: Prior | None = None) -> CoverageTrial:
        """At every rung, for all the parameters or those named. The mocks follow `prior`."""
        cuts, mocks = self.design.cuts, self.mocks if prior is None else self._under(prior)
        posteriors = self.estimator.at_cuts(mocks.summaries, cuts.rungs, mocks.rows, prior)
        fit = None if prior else self.estimator.recalibration
        return try_coverage(self.estimator, posteriors, mocks, cuts.ladder, parameters, fit, prior)

    def _under(self, prior: Prior) -> HeldOut:
        held = self.held_out
        new, old = (
            p.log_density(p.standardise(held.theta)) + p.log_jacobian(held.theta)
            for p in (prior, self.design.prior)
        )
        weights = held.weights * np.exp(new - old)
        effective = effective_size(group_totals(weights, held.ids)) if weights.any() else 0
        outside = 1 - self.design.prior.contains(prior.reference).mean()
        if effective < MIN_HELD_OUT or outside > 0.01:
            raise InputError(
                f"Coverage cannot be tested under this prior. The held-out simulations are worth "
                f"{effective:.0f} drawn from it, and {outside:.0%} of it lies outside the run's."
            )
        return replace(held, weights=weights).take(weights > 0).at_most(BASELINE_MOCKS)

    def _try(
        self, job: Job, estimator: PosteriorEstimator, mocks: HeldOut, cuts: np.ndarray
    ) -> CoverageTrial:
        t = estimator.compressor(job.simulations.take(mocks.rows), cuts)
        each = estimator.at_cuts(t, cuts, mocks.rows)
        tested, fit = job.config.coverage.parameters, estimator.recalibration
        return try_coverage(estimator, each, mocks, cuts.max(1), tested, fit)

    def _by_likelihood(self, job: Job) -> tuple[Coverage | None, Coverage | None]:
        """`Validation.likelihood`, and `Validation.together`."""
        estimator, held, cuts = self.estimator, self.held_out, self.design.cuts
        if not (isinstance(estimator, NPEorNLE) and estimator.is_recalibrated):
            return None, None

        def test(posterior: Posterior, mocks: HeldOut, fit: Recalibration | None) -> Coverage:
            tested = job.config.coverage.parameters
            return try_coverage(
                estimator, [posterior], mocks, cuts.ladder[-1:], tested, fit
            ).coverage

        single = together = None
        most = estimator.affordable(BOXES) if estimator.nle.is_fitted else 0
        if estimator.route == "flow" and most:
            mocks = held.at_most(most)
            cut = np.tile(cuts.rungs[-1], (len(mocks.rows), 1))
            folds = estimator.compressor.linear.folds_of_rows(mocks.rows)
            posterior = estimator.by_likelihood(mocks.summaries[:, -1], cut, folds)
            single = test(posterior, mocks, estimator.recalibrations.likelihood)
        if estimator.has_whole_boxes:
            boxes = job.simulations.whole_boxes(held.rows, most)
            places, cut = (
                np.searchsorted(held.rows, boxes),
                np.tile(cuts.rungs[-1], (len(boxes), 1)),
            )
            at = estimator.by_box(job.simulations, boxes, held.summaries[places, -1], cut)
            mocks = replace(held.take(places[:, 0]), weights=np.ones(len(boxes)))
            fit = estimator.of_together
            together = test(at(estimator.power(fit, cut)), mocks, fit)
        return single, together

    def _gains(self, job: Job, whole: CoverageTrial, cuts: np.ndarray) -> Gains | None:
        if self.baseline is None:
            return None
        fewer = self.mocks.at_most(BASELINE_MOCKS)
        baseline, rows = self._try(job, self.baseline, fewer, cuts), self.mocks.positions(fewer)
        std = np.nanmedian([baseline.std, whole.std[:, rows]], axis=2)
        merit = np.nanmedian([baseline.merit, whole.merit[:, rows]], axis=2)
        return Gains(std, merit, baseline.coverage)

    def _of_every_fold(self, simulations: Simulations) -> HeldOut:
        rows, groups = simulations.inside_prior(simulations.split.training), simulations.groups
        most = max(KEPT_FIELDS, BOXES * self.design.box_size)
        rows = thin(rows, groups, most, stream(self.design.seed, "mocks"), self.design.box_size)
        t = self.estimator.compressor.at_rungs(simulations.take(rows))
        weights = thinned_weights(simulations.weights, rows, groups)
        return HeldOut(rows, t, simulations.theta[rows], weights, groups[rows])

    def fit(self, job: Job, files: StageFiles) -> Notes:
        self.held_out = self.calibrator.held_out
        if job.simulations.is_cross_fitted:
            self.held_out = self._of_every_fold(job.simulations)
            files.write("held_out", self.held_out)
        cuts, trial, probes = self.design.cuts, self.coverage(job.config.coverage.parameters), []
        for cut in cuts.alone(cuts.ladder[-1]) if len(cuts.probes) > 1 else ():
            alone = self._try(job, self.estimator, self.mocks, cut[None])
            probes.append(ProbeValidation(alone.coverage, self._gains(job, alone, cut[None])))
        gains = self._gains(job, trial, cuts.rungs)
        curve = None
        if self.has_learning_curve:
            curve = learning_curve(self.estimator, job.simulations, self.mocks)
        others = self._by_likelihood(job)
        found = Validation(trial.coverage, trial.predictions, gains, curve, probes, *others)
        files.write("validation", found)
        return {"has_own_mocks": job.simulations.is_cross_fitted}

    def load(self, files: StageFiles) -> None:
        self.result = files.read("validation", Validation)
        has_own = self.notes.get("has_own_mocks")
        self.held_out = files.read("held_out", HeldOut) if has_own else self.calibrator.held_out
