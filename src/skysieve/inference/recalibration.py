"""The recalibration: the likelihood's power beta that makes posteriors as wide as their errors.

It is fitted on out-of-fold posteriors, and log beta is linear in the features of the cut.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import softmax

from skysieve.inference.neighbours import neighbour_log_density
from skysieve.inference.posterior import Posterior
from skysieve.simulations.grouped import group_totals

COMMON, BY_CUT = 0.3, 0.05
"""The widths of Gaussian priors on the constant in log beta, and on each feature of the cut."""

DRAWS, ROUNDS = 100, 3
REACH = 0.4
"""Draws are reweighted for a change of log beta up to this, and beyond it are made again."""

LEVELS = np.linspace(0, 1, 21)


def terms_of(
    cut: np.ndarray, code: np.ndarray, scales: tuple[float, float] = (COMMON, BY_CUT)
) -> np.ndarray:
    """What log beta is linear in (n, K), each scaled so that its coefficient is a unit normal.

    Cuts (n, n_probes) that turn a probe off have their own terms. `code` encodes the cut.
    """
    whole = cut.all(1, keepdims=True)
    return np.hstack([x * on for on in (whole, ~whole) for x in (scales[0], scales[1] * code)])


def mid_ranks(fractions: np.ndarray, m: int) -> np.ndarray:
    """Shares of m samples, moved to the middle of each rank's cell so that their mean is 1/2."""
    return (fractions * m + 0.5) / (m + 1)


@dataclass(frozen=True)
class _Ranked:
    """The truths of n fields among their posterior draws."""

    log_l: np.ndarray
    """(n, m) the log likelihood of the draws."""
    below: np.ndarray
    """(n, m, k) where a draw's parameter is below the truth."""
    likelier: np.ndarray
    """(n, m) where a draw is likelier than the truth."""

    def levels(self, log_power: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The credible levels that just hold the truth, with the likelihood raised to a power.

        They are those of each central interval (n, k), and each field's mean (n,). Both average 1/2
        if the posterior is calibrated. The likeliest region counts for half of the mean.
        """
        w = softmax(np.expm1(log_power)[:, None] * self.log_l, 1)
        central = np.abs(2 * mid_ranks(np.einsum("nm,nmk->nk", w, self.below), DRAWS) - 1)
        return central, (central.mean(1) + (w * self.likelier).sum(1)) / 2


def _rank(
    posterior: Posterior, truth: np.ndarray, rng: np.random.Generator
) -> tuple[_Ranked, np.ndarray]:
    """Also returns which fields were sampled."""
    u, k = posterior.draw(DRAWS, rng), truth.shape[1]
    sampled, is_whole = np.isfinite(u).all((1, 2)), k == u.shape[2]
    u = np.where(sampled[:, None, None], u, posterior.prior.draw(1, rng))
    points = np.hstack([u[..., :k], truth[:, None]])
    log_l = posterior.relative_likelihood(points if is_whole else u)[sampled]
    # Each parameter's own interval is blind to a degeneracy's thin direction.
    height = log_l if is_whole else neighbour_log_density(points)[sampled]
    likelier = height[:, :DRAWS] > height[:, DRAWS:]
    return _Ranked(log_l[:, :DRAWS], (u[..., :k] < truth[:, None])[sampled], likelier), sampled


@dataclass(frozen=True)
class Recalibration:
    coefficients: np.ndarray
    raw_coverage: np.ndarray
    """How often each parameter's central interval held the truth before, at each of `LEVELS`."""
    ids: np.ndarray
    influence: np.ndarray
    """How far each of the simulations `ids` pulled the fit. The coverage test's null repeats it."""
    strength: float
    """The share of an error of width that the fit removes. The prior on beta keeps the rest."""

    @classmethod
    def given(cls, coefficients: np.ndarray) -> Self:
        return cls(coefficients, np.empty(0), np.empty(0, int), np.empty(0), 0.0)

    def power(self, terms: np.ndarray) -> np.ndarray:
        """beta (n,)."""
        return np.asarray(np.exp(terms @ self.coefficients))

    @classmethod
    def fit(
        cls,
        posterior_at: Callable[[np.ndarray], Posterior],
        truth: np.ndarray,
        terms: np.ndarray,
        ids: np.ndarray,
        rng: np.random.Generator,
    ) -> Self:
        """The beta at which the credible level of the truth is 1/2 on average.

        Ranks are used, so that a few stray fields do not decide.

        Args:
            posterior_at: From each field's beta (n,), to the posteriors of n held-out fields.
            truth: (n, k) their first k parameters, standardised.
            terms: (n, K) of their cuts.
            ids: (n,) their simulations, which the noise of the fit is counted in.
            rng: For the draws.
        """
        x, raw = np.zeros(terms.shape[1]), None
        for _ in range(ROUNDS):
            start = x.copy()
            ranked, sampled = _rank(posterior_at(np.exp(terms @ start)), truth, rng)
            if len(np.unique(ids[sampled])) < 2:
                return cls.given(x)
            own, own_ids = terms[sampled], ids[sampled]
            if raw is None:
                raw = (ranked.levels(np.zeros(len(own)))[0].reshape(-1, 1) < LEVELS).mean(0)
            for _ in range(6):  # Gauss-Newton
                change = own @ (x - start)
                excess = ranked.levels(change)[1] - 0.5
                wider, tighter = (ranked.levels(change + step)[1].mean() for step in (-0.1, 0.1))
                slope, totals = (
                    (tighter - wider) / 0.2,
                    group_totals(excess - excess.mean(), own_ids),
                )
                weight = slope * len(own) / (totals @ totals + 1e-12)
                curvature = weight * slope * own.T @ own + np.eye(len(x))
                x -= np.linalg.solve(curvature, weight * excess @ own + x)
                reach = np.abs(own @ (x - start)).max()
                x = start + (x - start) * min(1.0, 2 * REACH / (reach + 1e-12))
            if np.abs(own @ (x - start)).max() < REACH:
                break
        information = weight * slope * len(own) * COMMON**2
        return cls(x, np.asarray(raw), np.unique(own_ids), totals, information / (1 + information))
