"""Do the posterior's credible regions hold the truth as often as they claim?

Each test gives every held-out field a fraction f: the share of the posterior that outranks the
true value. For a calibrated posterior f is uniform.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from skysieve.inference.neighbours import neighbour_log_density
from skysieve.inference.recalibration import LEVELS, Recalibration, mid_ranks
from skysieve.simulations.grouped import group_totals, mean_and_error

FALSE_ALARM, MAX_FAILED = 0.01, 0.02


def tarp_fractions(samples: np.ndarray, truth: np.ndarray, references: np.ndarray) -> np.ndarray:
    """The share of `samples` (n, m, d) nearer to each reference (n, d) than the truth (n, d) is.

    TARP, from Lemos et al. 2023. All three are in the same units, and are rescaled together by
    the truths' range, so no parameter counts for more through its units.
    """
    span = np.where(np.ptp(truth, axis=0) > 0, np.ptp(truth, axis=0), samples.std((0, 1)))
    radius = (((truth - references) / span) ** 2).sum(-1)
    distance = (((samples - references[:, None]) / span) ** 2).sum(-1)
    fractions: np.ndarray = (distance < radius[:, None]).mean(1)
    return fractions


def hpd_fractions(log_q_samples: np.ndarray, log_q_truth: np.ndarray) -> np.ndarray:
    """The share of samples (n, m) whose density is above the truth's (n,)."""
    fractions: np.ndarray = (log_q_samples > log_q_truth[:, None]).mean(1)
    return fractions


def coverage_curve(
    fractions: np.ndarray,
    weights: np.ndarray,
    ids: np.ndarray,
    rng: np.random.Generator,
    levels: np.ndarray = LEVELS,
) -> np.ndarray:
    """Bootstrap replicas (200, n_levels) of the share of `fractions` (n,) below each level.

    Whole simulations are resampled, each with its own samples, truth and reference.
    """
    below = (fractions[:, None] < levels) | (levels == 1)
    totals = group_totals(weights[:, None] * below, ids)
    counts = rng.multinomial(len(totals), np.full(len(totals), 1 / len(totals)), 200)
    replicas: np.ndarray = counts @ totals / (counts @ totals[:, -1:])
    return replicas


def _refitted(totals: np.ndarray, ids: np.ndarray, fit: Recalibration) -> np.ndarray:
    """What flipping each simulation's sign adds to the statistics, if the fit is then repeated.

    A flip reverses the simulation's pull on the recalibration, which takes some of it back. To
    first order, that is the regression of the `totals` (n, k) of simulations `ids` on their pulls.
    """
    _, tested, fitted = np.intersect1d(ids, fit.ids, return_indices=True)
    if len(tested) < len(ids) / 2:
        return totals
    pull = fit.influence[fitted]
    response = pull @ totals[tested] / (pull @ pull + 1e-300) * len(tested) / len(fit.ids)
    refitted = -fit.strength * np.outer(fit.influence, response)
    refitted[fitted] += totals[tested]
    return np.vstack([refitted, np.delete(totals, tested, 0)])


def joint_p_value(
    fractions: np.ndarray,
    weights: np.ndarray,
    ids: np.ndarray,
    rng: np.random.Generator,
    fit: Recalibration | None = None,
) -> tuple[float, np.ndarray]:
    """One p-value for "every column of `fractions` (n, k) is uniform", and each column's sigmas.

    Both f and |2f - 1| are uniform under that hypothesis: the first sees a shift, the second a
    wrong width. The largest deviation is ranked among random flips of each simulation's sign,
    which keeps the correlations between columns and between one simulation's fields. If the
    posteriors were recalibrated on these simulations, each flip repeats that `fit`.
    """
    scores = np.stack([fractions, np.abs(2 * fractions - 1)], axis=-1) - 0.5
    totals = group_totals(weights[:, None, None] * scores, ids).reshape(-1, scores[0].size)
    found = totals.sum(0)
    totals = _refitted(totals, np.unique(ids), fit) if fit else totals
    spread = np.sqrt((totals**2).sum(0)) + 1e-300
    flips = [rng.choice([-1.0, 1.0], (100, len(totals))) @ totals for _ in range(40)]
    null, sigmas = np.abs(np.concatenate(flips) / spread).max(1), np.abs(found / spread)
    p = (1 + (null >= sigmas.max() - 1e-12).sum()) / (len(null) + 1)
    return float(p), sigmas.reshape(-1, 2).max(1)


@dataclass(frozen=True, repr=False)
class Coverage:
    """Coverage of the parameters `names` at each scale, on `n_simulations` held out."""

    names: list[str]
    scales: np.ndarray
    n_simulations: int
    p_value: float
    """Joint, over all scales and tests."""
    tests: list[str]
    """TARP, HPD, then the rank of each parameter, and of each derived one."""
    sigmas: np.ndarray
    """(n_scales, n_tests) each test's deviation."""
    curves: np.ndarray
    """(n_scales, 2, n_levels) the coverage of TARP and HPD at `LEVELS`."""
    curve_errors: np.ndarray
    information_bits: np.ndarray
    """(n_scales,) mean log2(posterior / prior) at the truth. Returning the prior scores 0."""
    information_errors: np.ndarray
    mean_z2: np.ndarray
    """(n_scales, d) mean squared error in units of the posterior's width; 1 if calibrated."""
    n_mocks: int
    n_failed: int = 0
    """Mocks that were left out because a sampler failed."""

    @property
    def passes(self) -> bool:
        return self.p_value > FALSE_ALARM and self.n_failed <= MAX_FAILED * self.n_mocks

    def __repr__(self) -> str:
        outcome = "passes" if self.passes else "FAILS"
        return (
            f"Coverage of {', '.join(self.names)} {outcome} on {self.n_simulations} simulations "
            f"(p = {self.p_value:.2g})"
        )


@dataclass(frozen=True)
class Ranks:
    """What coverage needs of n posteriors at one scale."""

    fractions: np.ndarray
    gain: np.ndarray
    z: np.ndarray

    def take(self, chosen: np.ndarray) -> "Ranks":
        return Ranks(self.fractions[chosen], self.gain[chosen], self.z[chosen])


def rank_truths(
    samples: np.ndarray,
    truth: np.ndarray,
    references: np.ndarray,
    log_prior: np.ndarray,
    log_q: np.ndarray | None = None,
    derived: np.ndarray | None = None,
) -> Ranks:
    """Rank `truth` (n, d) among `samples` (n, m, d).

    `log_q` (n, 1 + m) is the posterior density at the truth and then the samples. Without it, as
    for a subset of the parameters, it is estimated from the samples. `derived` (n, 1 + m, k) are
    further values to rank, likewise.
    """
    if log_q is None:
        log_q = neighbour_log_density(np.concatenate([truth[:, None], samples], axis=1))
    fractions = np.column_stack(
        [
            tarp_fractions(samples, truth, references),
            hpd_fractions(log_q[:, 1:], log_q[:, 0]),
            (samples < truth[:, None]).mean(1),
            *([] if derived is None else [(derived[:, 1:] < derived[:, :1]).mean(1)]),
        ]
    )
    m = samples.shape[1]
    z = (samples.mean(1) - truth) / samples.std(1, ddof=1) / np.sqrt(1 + 1 / m)
    return Ranks(mid_ranks(fractions, m), (log_q[:, 0] - log_prior) / np.log(2), z)


def assess(
    ranks: Sequence[Ranks],
    names: Sequence[str],
    scales: np.ndarray,
    weights: np.ndarray,
    ids: np.ndarray,
    rng: np.random.Generator,
    derived: Sequence[str] = (),
    fit: Recalibration | None = None,
) -> Coverage:
    """Join each scale's `ranks` into one test. `weights` and `ids` (n,) are the fields'."""
    p, sigmas = joint_p_value(np.hstack([r.fractions for r in ranks]), weights, ids, rng, fit)
    fractions = np.stack([r.fractions[:, :2] for r in ranks], axis=1)
    below = (fractions[..., None] < LEVELS).astype(float)
    replicas = [[coverage_curve(f, weights, ids, rng) for f in r.fractions.T[:2]] for r in ranks]
    gain, gain_error = mean_and_error(np.stack([r.gain for r in ranks], 1), weights, ids)
    return Coverage(
        names=list(names),
        scales=scales,
        n_simulations=len(np.unique(ids)),
        p_value=p,
        tests=["TARP", "HPD", *(f"rank of {name}" for name in (*names, *derived))],
        sigmas=sigmas.reshape(len(ranks), -1),
        curves=np.average(below, axis=0, weights=weights),
        curve_errors=np.std(replicas, axis=2),
        information_bits=gain,
        information_errors=gain_error,
        mean_z2=np.average(np.stack([r.z for r in ranks], 1) ** 2, axis=0, weights=weights),
        n_mocks=len(ids),
    )
