"""Would more simulations help?"""

from dataclasses import dataclass

import numpy as np

from skysieve.checks.calibrator import HeldOut
from skysieve.inference.estimator import PosteriorEstimator
from skysieve.inference.nle import FRACTIONS
from skysieve.inference.npe_or_nle import NPEorNLE
from skysieve.simulations.field_set import FieldSet
from skysieve.simulations.grouped import mean_and_error
from skysieve.simulations.simulations import Simulations
from skysieve.simulations.split import FOLDS
from skysieve.simulations.thinning import thin
from skysieve.streams import stream
from skysieve.summaries.linear import LinearCompression
from skysieve.summaries.regression import Blend, excess_error, log_error

SCATTER_FIELDS, SCATTER_DRAWS, REGRESSION_FIELDS = 40, 500, 10000
MIN_GAIN, MIN_BITS, MAX_SCATTER = 0.03, 0.2, 0.15


@dataclass(frozen=True)
class LearningCurve:
    """How the fits depend on the number of simulations."""

    fractions: np.ndarray
    """The shares of the simulations that `errors` and `bits_lost` are for."""
    errors: np.ndarray | None
    """The regression's out-of-fold error in a parameter, over that with all the simulations."""
    bits_lost: np.ndarray | None
    """How much lower the likelihood's out-of-fold log density is."""
    scatter: float | None
    """Of the quoted posterior's mean between trainings, at the finest rung, over its width."""
    uncertainties: np.ndarray | None = None
    """The standard errors of `errors`."""

    @property
    def more_would_help(self) -> bool:
        """If the last doubling clearly gained 3% in the errors or 0.2 bits, or trainings differ."""
        noise = 0.0 if self.uncertainties is None else self.uncertainties[-1]
        gained = self.errors is not None and self.errors[-1] - 1 > max(MIN_GAIN, 2 * noise)
        fitted = self.bits_lost is not None and self.bits_lost[-1] > MIN_BITS
        return bool(gained or fitted or (self.scatter or 0) > MAX_SCATTER)


def _errors(linear: LinearCompression, simulations: Simulations) -> np.ndarray:
    """The uncut regression's error with each fraction, over that with all, and its uncertainty."""
    groups, rng = simulations.groups, stream(linear.design.seed, "learning")
    rows = thin(linear.fitting_rows(simulations), groups, REGRESSION_FIELDS, rng)
    node, folds = len(linear.allowed) - 1, simulations.fold[rows]
    x = linear.inputs_of(FieldSet(simulations.fields, rows, True), [])(node, 0)[0]
    u, weights = linear.design.frame.standardise(simulations.theta[rows]), simulations.weights[rows]
    errors = np.empty((len(FRACTIONS) + 1, *u.shape))
    for k, blend in enumerate(linear.members.blends[node]):
        order = rng.permutation(np.unique(groups[rows[folds != k]]))
        for out, fraction in zip(errors, (*FRACTIONS, 1), strict=True):
            used = np.isin(groups[rows], order[: round(fraction * len(order))])
            fits = linear.regress(simulations, rows[used], x[used], node)
            out[folds == k] = (
                Blend(fits, blend.shares)(x[folds == k])[:, : linear.d] - u[folds == k]
            )
    weighted = errors * np.sqrt(weights / weights.mean())[:, None]
    ratios = np.exp([log_error(e) - log_error(weighted[-1]) for e in weighted[:-1]])
    excess = np.transpose([excess_error(e, errors[-1]) for e in errors[:-1]])
    return np.array([ratios, mean_and_error(excess, weights, groups[rows])[1]])


def _scatter(estimator: NPEorNLE, simulations: Simulations, held: HeldOut) -> float:
    """From whole members, compressor and density, on fields that they saw alike.

    The quoted posterior averages them, so its scatter is smaller by the root of their number.
    """
    design, rows = estimator.design, held.at_most(SCATTER_FIELDS).rows
    data, cut = FieldSet(simulations.fields, rows), np.tile(design.cuts.rungs[-1], (len(rows), 1))
    each = []
    for k in range(FOLDS):
        t = estimator.compressor.at(data.for_member(k), cut)
        posterior = estimator.out_of_fold(t, cut, design.prior, np.full(len(t), k))
        each.append(posterior.draw(SCATTER_DRAWS, stream(design.seed, "members", k)))
    u = np.array(each)[..., : simulations.reported]
    alike = estimator.compressor.linear.folds_of_rows(rows) != np.arange(FOLDS)[:, None]
    variance = u.mean(2).var(0, ddof=1, where=alike[..., None]) / u.var(2).mean(0)
    return float(np.sqrt(max(np.nanmean(variance) - 1 / SCATTER_DRAWS, 0) / FOLDS))


def learning_curve(
    estimator: PosteriorEstimator, simulations: Simulations, held: HeldOut
) -> LearningCurve | None:
    """None for an estimator or a compressor that these measures say nothing of."""
    linear = estimator.compressor.linear
    if not (isinstance(estimator, NPEorNLE) and linear.is_fitted):
        return None
    uncompressed = estimator.route == "likelihood" and len(estimator.nle.layout.entries)
    errors = uncertainties = scatter = None
    if linear.design.statistics and not uncompressed:
        errors, uncertainties = _errors(linear, simulations)
    if estimator.compressor.is_cross_fitted:
        scatter = _scatter(estimator, simulations, held)
    lost = estimator.nle.notes.get("bits_lost")
    return LearningCurve(
        np.array(FRACTIONS), errors, lost and np.array(lost, float), scatter, uncertainties
    )
