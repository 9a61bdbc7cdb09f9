"""Would more simulations help?"""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from skysieve.checks.calibrator import HeldOut
from skysieve.inference.estimator import PosteriorEstimator
from skysieve.inference.likelihood import at
from skysieve.inference.nle import FRACTIONS
from skysieve.inference.npe_or_nle import NPEorNLE
from skysieve.simulations.simulations import Simulations
from skysieve.simulations.thinning import thin, thinned_weights
from skysieve.streams import stream
from skysieve.summaries.linear import LinearCompression
from skysieve.summaries.regression import Regression

SCATTER_FIELDS, REGRESSION_FIELDS = 50, 8000


@dataclass(frozen=True)
class LearningCurve:
    """How the fits depend on the number of simulations."""

    fractions: np.ndarray
    """The shares of the simulations that `errors` and `bits_lost` are for."""
    errors: np.ndarray | None
    """The linear compression's error in a parameter, over that with all the simulations."""
    bits_lost: np.ndarray | None
    """How much lower the log likelihood of one member of the ensemble is."""
    scatter: float | None
    """Between the members' posterior means at the finest rung, in units of the width."""

    @property
    def more_would_help(self) -> bool:
        """If the last doubling gained 5% in the errors or 0.2 bits, or the members disagree."""
        gained = self.errors is not None and self.errors[-1] > 1.05
        fitted = self.bits_lost is not None and self.bits_lost[-1] > 0.2
        return bool(gained or fitted or (self.scatter or 0) > 0.2)


def _errors(linear: LinearCompression, simulations: Simulations) -> np.ndarray:
    """The uncut regression's error with each fraction of the simulations, over that with all."""
    design, statistics, groups = linear.design, linear.statistics, simulations.groups
    rng, validation = stream(design.seed, "learning"), simulations.validation.rows
    training = thin(simulations.split.training, groups, REGRESSION_FIELDS, rng)
    order = rng.permutation(np.unique(groups[training]))

    def arrays(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        z = statistics.of_simulations(rows) * statistics.standardiser.varies
        return z[:, linear.allowed[-1]], design.frame.standardise(simulations.theta[rows])

    def log_error(chosen: np.ndarray) -> float:
        rows = training[np.isin(groups[training], chosen)]
        weights = thinned_weights(simulations.flat_weights, rows, groups)
        r = Regression.fit(*arrays(rows), weights)(z)[:, : linear.d] - u
        return float(np.linalg.slogdet(r.T @ r + 1e-12 * np.eye(linear.d))[1] / 2 / linear.d)

    z, u = arrays(validation[:: -(-len(simulations.split.validation) // 4000)])
    parts = [np.array_split(order, round(1 / fraction)) for fraction in FRACTIONS]
    errors = [np.mean([log_error(part) for part in split]) for split in parts]
    return np.asarray(np.exp(np.array(errors) - log_error(order)))


def _scatter(estimator: NPEorNLE, held: HeldOut) -> float | None:
    """Each member's posterior is had by reweighting draws of the run's own."""
    nle, design, prior = estimator.nle, estimator.design, estimator.design.prior
    if nle.single.density.members == 1:
        return None
    t = held.at_most(SCATTER_FIELDS).summaries[:, -1]
    cut = np.tile(design.cuts.rungs[-1], (len(t), 1))
    posterior, observed = estimator.posterior(t, cut, prior), nle.batch(nle.data(t, cut), cut)
    u, variances = posterior.draw(400, stream(design.seed, "members")), []
    log_ratio = prior.log_density(u) - posterior.log_density(np.nan_to_num(u))
    for row in np.flatnonzero(np.isfinite(log_ratio).all(1)):
        batch = at(observed, np.full(u.shape[1], row), nle.in_frame(prior, u[row]))
        weights = softmax(nle.single.each(batch).numpy(force=True) + log_ratio[row], axis=1)
        variances.append(np.mean((weights @ u[row]).var(0, ddof=1) / u[row].var(0)))
    return float(np.sqrt(np.median(variances)))


def learning_curve(
    estimator: PosteriorEstimator, simulations: Simulations, held: HeldOut
) -> LearningCurve | None:
    """None for an estimator or a compressor that these measures say nothing of."""
    linear = estimator.compressor.linear
    if not (isinstance(estimator, NPEorNLE) and linear.is_fitted):
        return None
    uncompressed = estimator.route == "likelihood" and len(estimator.nle.layout.entries)
    errors = _errors(linear, simulations) if linear.design.statistics and not uncompressed else None
    lost = estimator.nle.notes.get("bits_lost")
    scatter = _scatter(estimator, held)
    return LearningCurve(np.array(FRACTIONS), errors, lost and np.array(lost, float), scatter)
