"""Tension with another experiment, and the Bayes factor of a nested model.

Both hold for the run's summaries at the cut that was used, and not for the whole field. Their
errors include the scatter between the likelihood's members, which a sampler's error would miss.
"""

from dataclasses import dataclass

import numpy as np
from scipy import stats
from scipy.special import logsumexp, ndtri_exp, softmax

from skysieve.errors import SamplingError
from skysieve.inference.external import External
from skysieve.inference.mixture import Mixture
from skysieve.inference.sampled import LikelihoodPosterior

DRAWS, TAIL_DRAWS, BATCHES = 10000, 40000, 5
SCOPE = "It holds for this run's summaries, at this cut, and given:"
EXTRAPOLATED = 4.0
"""Beyond this many sigmas, a tension rests on tails that no sample has reached."""


def _in_words(prior: dict[str, str]) -> str:
    return "".join(f"\n  {name}: {words}" for name, words in prior.items())


@dataclass(frozen=True, repr=False)
class Tension:
    """The parameter shift between two independent experiments (Raveri & Doux 2021)."""

    sigmas: float
    """The two-sided Gaussian equivalent of `p_value`."""
    error: float
    p_value: float
    """The probability of a difference that is less likely than none at all."""
    names: list[str]
    """The parameters that were compared."""
    prior: dict[str, str]
    """Ours, as it was really used."""
    trusted: bool = True

    def __repr__(self) -> str:
        far = ", from the tails' extrapolation" * (self.sigmas > EXTRAPOLATED)
        size = f"{self.sigmas:.2f} ± {self.error:.2f} sigma in {', '.join(self.names)}"
        text = f"Tension of {size} (p = {self.p_value:.2g}{far})."
        text += " NOT trusted." * (not self.trusted)
        return f"{text}\n{SCOPE}{_in_words(self.prior)}"


@dataclass(frozen=True, repr=False)
class BayesFactor:
    """Of a model with some parameters `fixed`, over that in which they are free."""

    log_ratio: float
    """ln Z(fixed) - ln Z(free). It is positive where the data prefer the fixed values."""
    error: float
    fixed: dict[str, float]
    prior: dict[str, str]
    """The free model's, as it was really used."""
    trusted: bool = True

    def __repr__(self) -> str:
        model = ", ".join(f"{name} = {value:g}" for name, value in self.fixed.items())
        text = f"ln Z({model}) - ln Z(free) = {self.log_ratio:.2f} ± {self.error:.2f}."
        return f"{text}{' NOT trusted.' * (not self.trusted)}\n{SCOPE}{_in_words(self.prior)}"


def draws_and_members(
    posterior: LikelihoodPosterior, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Draws u (m, d) of one posterior, and each member's log likelihood over the ensemble's."""
    u, rows = posterior.draw(DRAWS, rng)[0], np.zeros(DRAWS, int)
    if np.isnan(u).any():
        raise SamplingError("The sampler failed. Infer fewer parameters, or use a coarser cut.")
    log_l = posterior.log_likelihood(rows, u)
    return u, np.array([member(rows, u) - log_l for member in posterior.members] or [0 * log_l])


def _scatter(values: np.ndarray) -> float:
    return float(np.std(values, ddof=1)) if len(values) > 1 else 0.0


def _sigmas(log_p: np.ndarray) -> np.ndarray:
    return np.asarray(-ndtri_exp(np.minimum(log_p, 0) - np.log(2)))


def _log_shift_probability(q: Mixture, rng: np.random.Generator) -> float:
    """The log of the mass where q is below q(0), by importance sampling that reaches that far."""
    k = q.means.shape[1]
    at_zero = q.log_density(np.zeros((1, k)))[0]
    reach = np.sqrt(max(1.0, 2 * (q.log_density(q.means).max() - at_zero) / k))
    wide = Mixture(
        np.tile(q.weights / 2, 2), np.vstack([q.means] * 2), np.vstack([q.roots, reach * q.roots])
    )
    x = wide.draw(TAIL_DRAWS, rng)
    log_q = q.log_density(x)
    log_w = log_q - wide.log_density(x)
    return float(logsumexp(log_w[log_q < at_zero]) - logsumexp(log_w))


def _gaussian_sigmas(shifts: np.ndarray, log_weights: np.ndarray) -> float:
    w = softmax(log_weights)
    mean, c = w @ shifts, np.atleast_2d(np.cov(shifts.T, aweights=w))
    return float(_sigmas(stats.chi2.logsf(min(mean @ np.linalg.solve(c, mean), 1400), len(mean))))


def shift_tension(
    ours: np.ndarray, members: np.ndarray, other: External, rng: np.random.Generator
) -> tuple[float, float, float]:
    """Its sigmas, their error and the p-value, from our draws (m, k) of what is shared."""
    shifts = ours - other.density.draw(len(ours), rng)
    shifts = shifts / shifts.std(0)
    log_p = _log_shift_probability(Mixture.smooth(shifts, rng), rng)
    by_member = np.array([_gaussian_sigmas(shifts, log_w) for log_w in members])
    by_batch = np.array([_gaussian_sigmas(x, 0 * x[:, 0]) for x in np.array_split(shifts, BATCHES)])
    error = np.hypot(_scatter(by_member), _scatter(by_batch) / np.sqrt(BATCHES))
    return float(_sigmas(np.array(log_p))), float(error), float(np.exp(log_p))


def log_bayes_factor(
    nested: LikelihoodPosterior, free: LikelihoodPosterior, rng: np.random.Generator
) -> tuple[float, float]:
    """ln Z(nested) - ln Z(free), and its error."""
    both = nested, free
    by_member = [logsumexp(draws_and_members(one, rng)[1], 1) for one in both]
    (log_z, error), (log_z_free, error_free) = (one.chains(0).evidence for one in both)
    return log_z - log_z_free, float(
        np.linalg.norm([error, error_free, _scatter(np.subtract(*by_member))])
    )
