"""Reasons not to trust a posterior, apart from the verdict on its observation."""

from collections.abc import Iterable

import numpy as np
from scipy import stats

from skysieve.checks.coverage import FALSE_ALARM, Coverage
from skysieve.checks.robustness import MAX_SHIFT, Robustness
from skysieve.checks.validation import Validation
from skysieve.inference.posterior import Posterior
from skysieve.inference.summary import covariance
from skysieve.parameters.support import MAX_LOST, inequality, share_cut_off
from skysieve.streams import stream

MIN_BITS = 0.02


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
) -> list[str]:
    """For posteriors at `cut` (n, n_probes), each one's first reason for distrust, or "".

    `procedure` is the post-selection coverage, if the verdict picked the cut. `two_point` says
    that the posteriors are the baseline's.
    """
    coverage = validation.gains.baseline if two_point and validation.gains else validation.coverage
    if not has_learned(validation):
        return ["nothing was learned from the simulations"] * len(cut)
    if not coverage.passes:
        return ["the run fails its coverage test"] * len(cut)
    if procedure and not procedure.passes:
        return ["posteriors at the default cut fail their coverage test"] * len(cut)
    reasons = np.full(len(cut), "", object)
    for name, used, alone in zip(probes, cut.T > 0, validation.probes, strict=False):
        if not alone.coverage.passes:
            reasons[used & (np.count_nonzero(cut, 1) == 1)] = (
                f"{name} alone fails its coverage test"
            )
    return list(reasons)


def shifted_together(joint: Posterior, robustness: Robustness, ladder: np.ndarray) -> str:
    """How a listed contamination biases the posterior of fields together, or "" if none does.

    The robust cut holds for one field. Many fields share its shift, and their posterior is tighter.
    """
    prior, u = joint.prior, joint.draw(2000, stream(0, "joint shift"))[0]
    if np.isnan(u).any():  # sampling it raises
        return ""
    c = covariance(prior.with_derived(prior.physical(u))[:, prior.index(robustness.plane)])
    for name, shift in robustness.shifts_at(joint.cut[0], ladder).items():
        if np.isfinite(shift.sigmas) and (sigmas := shift.in_widths_of(c)) > MAX_SHIFT:
            return (
                f"“{name}” would shift the fields' joint posterior by about "
                f"{sigmas:.1f} sigma at this cut"
            )
    return ""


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
