"""Reasons not to trust a posterior, apart from the verdict on its observation."""

from collections.abc import Iterable

import numpy as np
from scipy import stats

from skysieve.checks.coverage import FALSE_ALARM, Coverage
from skysieve.checks.robustness import MAX_SHIFT, Robustness, Shift
from skysieve.checks.validation import Validation
from skysieve.inference.estimator import PosteriorEstimator
from skysieve.inference.posterior import Posterior
from skysieve.inference.summary import covariance
from skysieve.parameters.support import MAX_LOST, inequality, share_cut_off
from skysieve.simulations.observations import Observed
from skysieve.streams import stream

MIN_BITS = 0.02
NOTHING_LEARNED = "nothing was learned from the simulations"


def has_learned(validation: Validation) -> bool:
    """Whether the held-out posteriors know more than the prior, beyond chance.

    The information gain misses a posterior that is overconfident, and the correlation of its mean
    with the truth misses one with symmetric modes. So either will do.
    """
    coverage, predictions = validation.coverage, validation.predictions
    if (coverage.information_bits - 3 * coverage.information_errors > MIN_BITS).any():
        return True
    n, d = predictions.truth.shape
    ranks = (stats.rankdata(x, axis=0) - (n + 1) / 2 for x in (predictions.truth, predictions.mean))
    correlation = 12 * np.mean(np.multiply(*ranks), 0) / n**2  # Spearman's
    sigmas = np.arctanh(correlation) * np.sqrt(max(min(n, coverage.n_simulations) - 3, 0))
    return bool(sigmas.max() > stats.norm.isf(FALSE_ALARM / d))


def doubts(
    validation: Validation,
    procedure: Coverage | None,
    probes: Iterable[str],
    cut: np.ndarray,
    two_point: bool = False,
    usual: np.ndarray | None = None,
) -> list[str]:
    """For posteriors at `cut` (n, n_probes), each one's first reason for distrust, or "".

    `procedure` is the post-selection coverage, if the verdict picked the cut. `two_point` says
    that the posteriors are the baseline's. At the `usual` cut (n_probes,), which nearly all of the
    procedure's fields have, that test stands in for the one over all rungs.
    """
    coverage = validation.gains.baseline if two_point and validation.gains else validation.coverage
    if not has_learned(validation):
        return [NOTHING_LEARNED] * len(cut)
    reasons = np.full(len(cut), "", object)
    if procedure and not procedure.passes:
        reasons[:] = "posteriors at the default cut fail their coverage test"
    if not coverage.passes:
        is_tested = (cut == usual).all(1) if procedure and usual is not None else False
        reasons[~np.broadcast_to(is_tested, len(cut))] = "the run fails its coverage test"
    for name, used, alone in zip(probes, cut.T > 0, validation.probes, strict=False):
        if not alone.coverage.passes:
            reasons[used & (np.count_nonzero(cut, 1) == 1) & (reasons == "")] = (
                f"{name} alone fails its coverage test"
            )
    return list(reasons)


def likelihood_doubt(validation: Validation, together: bool, other_prior: bool) -> str:
    """Why posteriors that take the likelihood, unlike the quoted ones, are distrusted, or ""."""
    if together and validation.together:
        return "" if validation.together.passes else "fields together fail their coverage test"
    fails = (together or other_prior) and validation.likelihood and not validation.likelihood.passes
    return "the likelihood fails its coverage test" if fails else ""


def shifted_together(
    estimator: PosteriorEstimator, observed: Observed, cut: np.ndarray, robustness: Robustness
) -> str:
    """How a listed contamination biases the posterior of fields together, or "" if none does.

    The fields' summaries at `cut` (1, n_probes) are moved as the twins' are, and fitted again. So a
    posterior that measures the contamination's amplitude gets the credit for that.
    """
    prior, ladder = estimator.design.prior, estimator.design.cuts.ladder

    def samples(joint: Posterior) -> np.ndarray:
        u = joint.draw(4000, stream(0, "joint shift"))
        return prior.with_derived(prior.physical(u))[..., prior.index(robustness.plane)]

    def moved(shift: Shift) -> float:
        if shift.summaries is None or not (robustness.tried == cut).all(1).any():
            return shift.in_widths_of(covariance(before[0]))
        t = estimator.compressor.at(observed.data, cut.repeat(len(observed.data), 0))
        after = samples(estimator.together(t + shift.summaries, observed.boxes, cut, prior))
        return np.inf if np.isnan(after).any() else Shift.of(after, before, np.zeros(1)).sigmas

    if (key := (estimator, cut.tobytes(), "shifted")) not in observed.posteriors:
        before, observed.posteriors[key] = samples(estimator(observed, cut)), ""
        shifts = {} if np.isnan(before).any() else robustness.shifts_at(cut[0], ladder)
        for name, shift in shifts.items():
            if np.isfinite(shift.sigmas) and (sigmas := moved(shift)) > MAX_SHIFT:
                observed.posteriors[key] = (
                    f"“{name}” would shift the fields' joint posterior by about "
                    f"{sigmas:.1f} sigma at this cut"
                )
                break
    return str(observed.posteriors[key])


def past_the_simulations(posterior: Posterior) -> list[str]:
    """For each of the posteriors, how cutting its prior has changed it, or "" if it has not."""
    prior = posterior.prior
    if not prior.boundaries:
        return [""] * len(posterior)
    samples = prior.physical(posterior.draw(2000, stream(0, "boundaries")))
    reason = "the prior and the data both reach beyond the simulations, which have"
    return [
        f"{reason} {inequality(prior.boundaries[shares.argmax()])}"
        if shares.max() > MAX_LOST
        else ""
        for shares in share_cut_off(prior, samples)
    ]
