"""What held-out simulations say of a trained model: coverage, widths, and gains over a baseline."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from skysieve.checks.coverage import Coverage, assess, rank_truths
from skysieve.errors import SamplingError
from skysieve.inference.posterior import Posterior
from skysieve.inference.summary import Summary, covariance, figure_of_merit
from skysieve.parameters.priors import Prior
from skysieve.progress import track

MOCKS, SHOWN_PREDICTIONS = 1000, 300


@dataclass(frozen=True)
class Mocks:
    """Held-out fields: their places in the calibration set, parameters, weights and origins."""

    index: np.ndarray
    theta: np.ndarray
    weights: np.ndarray
    ids: np.ndarray

    def take(self, chosen: np.ndarray) -> "Mocks":
        return Mocks(*(values[chosen] for values in vars(self).values()))

    def from_prior(self, most: int) -> "Mocks":
        """At most that many, spread over the simulations, with weights as equal as they can be."""
        if len(self.index) <= most:
            return self
        order = np.argsort(self.ids, kind="stable")
        points = (np.arange(most) + 0.5) / most * self.weights.sum()
        places = np.searchsorted(self.weights[order].cumsum(), points)
        chosen, counts = np.unique(order[places], return_counts=True)
        return replace(self.take(chosen), weights=counts.astype(float))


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
class Widths:
    """Of n posteriors at each rung, for the parameters and the derived ones. NaN where failed."""

    std: np.ndarray
    """(n_scales, n, k)."""
    merit: np.ndarray
    """(n_scales, n) the figure of merit in the plane."""


@dataclass(frozen=True)
class Tested:
    coverage: Coverage
    widths: Widths
    predictions: Predictions
    """At the last of the scales."""


def try_posteriors(
    posteriors: Sequence[Posterior],
    mocks: Mocks,
    scales: np.ndarray,
    chosen: list[int],
    plane: list[int],
    draws: int,
    rng: np.random.Generator,
) -> Tested:
    """TARP, HPD and rank tests of the `chosen` parameters, with one posterior for each scale."""
    prior, ranks, std, merit = posteriors[0].prior, [], [], []
    truth, sampled = prior.standardise(mocks.theta), np.ones(len(mocks.theta), bool)
    log_prior, references = prior.log_marginal(truth, chosen), prior.draw(len(truth), rng)
    for q in track(posteriors, "testing coverage"):
        u, log_q = q.draw(draws, rng), None
        failed = np.isnan(u).any((1, 2))
        sampled &= ~failed
        theta = prior.with_derived(prior.physical(u))
        std.append(theta.std(1))
        merit.append(figure_of_merit(covariance(theta[..., plane])))
        u[failed] = prior.draw(draws, rng)  # stand-ins, which are dropped below
        if len(chosen) == len(prior.names):
            log_q = q.log_density(np.concatenate([truth[:, None], u], axis=1))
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
    return Tested(
        replace(found, n_failed=int((~sampled).sum())),
        Widths(np.array(std), np.array(merit)),
        Predictions.of(prior, mocks.theta[shown], theta[shown, :, : len(prior.names)]),
    )


@dataclass(frozen=True)
class Gains:
    """The DES paper's Table 6 at each rung: medians over held-out simulations.

    The first axis is the two-point baseline, and then the whole model.
    """

    std: np.ndarray
    """(2, n_scales, k)."""
    merit: np.ndarray
    """(2, n_scales)."""
    baseline: Coverage

    @classmethod
    def of(cls, baseline: Tested, whole: Widths, rows: np.ndarray) -> "Gains":
        """The baseline was tested on these `rows` of those that the whole model was."""
        std = np.nanmedian([baseline.widths.std, whole.std[:, rows]], axis=2)
        merit = np.nanmedian([baseline.widths.merit, whole.merit[:, rows]], axis=2)
        return cls(std, merit, baseline.coverage)


@dataclass(frozen=True)
class Sufficiency:
    """Whether more simulations would help."""

    fractions: np.ndarray
    """Of the simulations, for the next two."""
    errors: np.ndarray | None
    """The regression's error for each parameter, over that with all of them."""
    bits_lost: np.ndarray | None
    """How much worse one member of the likelihood's ensemble fits."""
    scatter: float | None
    """Between the members' posterior means at the finest rung, in units of the width."""

    @property
    def more_would_help(self) -> bool:
        """If the last doubling gained 5% in the errors or 0.2 bits, or the members disagree."""
        gained = self.errors is not None and self.errors[-1] > 1.05
        fitted = self.bits_lost is not None and self.bits_lost[-1] > 0.2
        return bool(gained or fitted or (self.scatter or 0) > 0.2)


@dataclass(frozen=True)
class Alone:
    """One probe of several, at the finest rung."""

    coverage: Coverage
    gains: Gains | None


@dataclass(frozen=True)
class Validation:
    coverage: Coverage
    predictions: Predictions
    gains: Gains | None
    sufficiency: Sufficiency | None
    probes: list[Alone]
