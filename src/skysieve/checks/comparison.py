"""A suite of fields against a reference: held-out simulations, or a set at fixed parameters."""

from contextlib import suppress

import numpy as np
from scipy.spatial.distance import cdist

from skysieve.checks.calibrator import Calibrator
from skysieve.checks.coverage import FALSE_ALARM, joint_p_value, tarp_fractions
from skysieve.checks.goodness import EVIDENCE
from skysieve.checks.suites import Sample, Suite, Tarp, is_shifted, mean_percentile
from skysieve.errors import SamplingError
from skysieve.inference.estimator import PosteriorEstimator
from skysieve.inference.recalibration import mid_ranks
from skysieve.parameters.weights import uniformity
from skysieve.progress import track
from skysieve.simulations.observations import Observed, varies
from skysieve.simulations.split import MIN_HELD_OUT
from skysieve.streams import stream

HELD_OUT = "held-out simulations"
MAX_AMORTISED, MAX_SAMPLED = 750, 250
"""The most fields whose posteriors are drawn: from NPE, or by a sampler."""

LOCAL_ERROR = 5.0
"""In percentiles: how much one point of the prior may differ from its neighbourhood."""


class _Set:
    """A suite's summaries (n, n_scales, size), scores, true parameters, weights and boxes.

    Without an observation it is the held-out simulations.
    """

    def __init__(
        self, estimator: PosteriorEstimator, calibrator: Calibrator, observed: Observed | None
    ) -> None:
        self.estimator, self.calibrator, self.design = estimator, calibrator, estimator.design
        held = calibrator.held_out
        self.truth: np.ndarray | None = held.theta
        self.t, self.scores = held.summaries, calibrator.calibration.null
        self.weights, self.ids = held.weights, held.ids
        self.rows = held.rows
        """Among the simulations, or -1."""
        if observed is not None:
            self.rows = np.full(len(observed.data), -1)
            self.t, self.truth = estimator.compressor.at_rungs(observed.data), observed.truth
            self.scores = calibrator.scores(observed.data)
            self.weights, self.ids = np.ones(len(self.t)), observed.boxes

    @property
    def is_fixed(self) -> bool:
        return not varies(self.truth)

    def sample(self, values: np.ndarray, rows: np.ndarray | slice = slice(None)) -> Sample:
        return Sample(values, self.weights[rows], self.ids[rows])

    def typicality(self) -> Sample:
        """Minus the largest standardised test statistic at each rung."""
        return self.sample(-self.calibrator.calibration.standard(self.scores).max(2))

    def evidence(self) -> Sample:
        """The log evidence, or the typicality in a recipe without that test."""
        if EVIDENCE not in (columns := self.calibrator.columns):
            return self.typicality()
        log_evidence = -self.scores[..., columns.index(EVIDENCE)].astype(float)
        return self.sample(np.nan_to_num(log_evidence, nan=-1e30, neginf=-1e30))

    def draws(self, chosen: list[int], rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Some rows (m,), and their posterior draws (m, n_scales, draws, len(chosen)) of u."""
        most = MAX_AMORTISED if self.estimator.route == "flow" else MAX_SAMPLED
        rows = np.sort(rng.permutation(len(self.t))[:most])
        posteriors = track(
            self.estimator.at_rungs(self.t[rows], self.rows[rows]), "comparing a suite"
        )
        u = np.stack([q.draw(self.estimator.draws, rng)[..., chosen] for q in posteriors], 1)
        if not (sampled := np.isfinite(u).all((1, 2, 3))).any():
            raise SamplingError("The sampler failed for every field of a suite.")
        return rows[sampled], u[sampled]


def _follows_prior(suite: _Set, chosen: list[int]) -> bool:
    if suite.truth is None or suite.is_fixed or not chosen or len(set(suite.ids)) < MIN_HELD_OUT:
        return False
    quantiles = np.unique(suite.design.prior.ranks(suite.truth)[:, chosen], axis=0)
    return bool(min(uniformity(quantiles)) > 1e-3)


def _locally(
    suite: _Set, held: _Set, ours: Sample, theirs: Sample
) -> tuple[np.ndarray, np.ndarray]:
    """The mean percentile among the held-out simulations nearest to the suite's fits."""
    assert held.truth is not None
    rng = stream(suite.design.seed, "nearby")
    fits = (
        suite.estimator.at_rungs(suite.t[rng.permutation(len(suite.t))[:100]])[-1]
        .draw(20, rng)
        .mean(1)
    )
    distance = cdist(suite.design.prior.standardise(held.truth), np.nan_to_num(fits)).mean(1)
    share = min(1.0, max(0.25, MIN_HELD_OUT / len(set(held.ids))))
    near = distance <= np.quantile(distance, share)
    percentile, error = mean_percentile(ours, held.sample(theirs.values[near], near))
    return percentile, np.hypot(error, LOCAL_ERROR)


def _bias(suite: _Set, reference: _Set, chosen: list[int]) -> tuple[Tarp, np.ndarray | None]:
    """TARP, and whether the posterior is biased at each scale.

    Coverage judges a suite that follows the prior. One at fixed parameters is rightly pulled
    towards the prior, so it needs a faithful reference at the same point.
    """
    assert suite.truth is not None
    prior, rng = suite.design.prior, stream(suite.design.seed, "suite")
    rows, u = suite.draws(chosen, rng)
    truth = prior.standardise(suite.truth[rows])[:, chosen]
    points = prior.draw(len(rows), rng)[:, chosen]
    f = np.stack([tarp_fractions(draws, truth, points) for draws in u.swapaxes(0, 1)], axis=1)
    tarp = Tarp.of([prior.names[i] for i in chosen], suite.sample(f, rows), rng)
    if suite.is_fixed:
        same = reference.truth is None or np.allclose(
            reference.truth[:, chosen], suite.truth[0, chosen]
        )
        if not (reference.is_fixed and same):
            return tarp, None
        others, v = reference.draws(chosen, rng)
        means = suite.sample(u.mean(2), rows), reference.sample(v.mean(2), others)
        return tarp, is_shifted(*means, v.std(2).mean(0))
    if not _follows_prior(suite, chosen):
        return tarp, None
    ranks = np.dstack([f, (u < truth[:, None, None]).mean(2)]).swapaxes(0, 1)
    ranks = mid_ranks(ranks, u.shape[2])
    p = np.array([joint_p_value(r, suite.weights[rows], suite.ids[rows], rng)[0] for r in ranks])
    return tarp, (p <= FALSE_ALARM) & ~tarp.underconfident


def compare(
    estimator: PosteriorEstimator,
    calibrator: Calibrator,
    observed: Observed,
    reference: tuple[str, Observed] | None,
    chosen: list[int],
) -> Suite:
    """The `chosen` parameters are those that bias is judged on, where their truth is known.

    A named `reference` is used for a suite at fixed or unknown parameters. One whose parameters
    vary is like the held-out simulations, and is ranked against those. So is the reference itself,
    in all but the paper's percentile of the log-evidence, for which it defines 50.
    """
    suite = _Set(estimator, calibrator, observed)
    name, other = reference if reference and suite.is_fixed else (HELD_OUT, None)
    against = _Set(estimator, calibrator, other)
    ours, theirs = suite.evidence(), against.evidence()
    if other is observed:  # against itself it could never be detected, or biased
        other, against = None, _Set(estimator, calibrator, None)
    known = [i for i in chosen if suite.truth is not None and np.isfinite(suite.truth[:, i]).all()]
    tarp, biased = None, None
    with suppress(SamplingError):
        tarp, biased = _bias(suite, against, known) if known else (None, None)
    typicality = suite.typicality(), against.typicality()
    if other is None and not _follows_prior(suite, known):
        # The tests are calibrated over the prior, and one point of it may score above or below.
        percentile, error = _locally(suite, against, *typicality)
    else:
        percentile, error = mean_percentile(*typicality)
    return Suite(
        name,
        min(len(set(suite.ids)), len(set(against.ids))),
        ours.values,
        theirs.values,
        *mean_percentile(ours, theirs),
        percentile,
        error,
        tarp,
        biased,
    )
