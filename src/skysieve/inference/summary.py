"""What is quoted of a posterior: its peak, moments, intervals and figure of merit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from skysieve.errors import InputError
from skysieve.parameters.priors import Prior

ROUNDS = 24
TRIALS = 96
ELITE = 12


def covariance(samples: np.ndarray) -> np.ndarray:
    """Shape (..., k, k), from samples (..., m, k)."""
    r = samples - samples.mean(-2, keepdims=True)
    return np.asarray(r.swapaxes(-1, -2) @ r / (samples.shape[-2] - 1))


def figure_of_merit(covariance: np.ndarray) -> np.ndarray:
    """det(C)^(-1/2), the DES paper's eq. 21. NaN stays NaN."""
    with np.errstate(invalid="ignore"):
        return np.asarray(np.exp(-np.linalg.slogdet(covariance)[1] / 2))


def peak(
    log_prob: Callable[[np.ndarray], np.ndarray],
    samples: np.ndarray,
    prior: Prior,
    rng: np.random.Generator,
) -> np.ndarray:
    """The MAP (n, d) of n posteriors, by a random search from the best of `samples` (n, m, d).

    It moves all n at once, where scipy's optimisers would take one at a time.
    """
    n, m, _ = samples.shape
    rows = np.arange(n)
    centred = samples - samples.mean(1, keepdims=True)
    low, high = np.array([marginal.support for marginal in prior.marginals.values()]).T
    trials = samples[:, :1000]
    for reach in np.geomspace(0.5, 0.005, ROUNDS):
        ranked = trials[rows[:, None], np.argsort(-log_prob(trials), axis=1)[:, :ELITE]]
        steps = reach * centred[:, rng.integers(m, size=TRIALS // 2)]
        best, mean = ranked[:, :1], ranked.mean(1, keepdims=True)
        trials = np.hstack([best, mean, best + steps, best - steps]).clip(low, high)
    return np.asarray(trials[rows, log_prob(trials).argmax(1)])


@dataclass(frozen=True)
class Summary:
    """Point estimates and credible intervals of n posteriors, in physical units.

    `mean`, `std`, `median` and `map` have shape (n, k). The last axis follows `names`: the
    parameters, and then the derived ones.

    Example:
        ```python
        summary = analysis.posterior(sky).summary()
        low, high = summary.interval(0.95)
        ```
    """

    prior: Prior
    samples: np.ndarray
    """(n, m, k) equally weighted draws."""
    map: np.ndarray
    """(n, k) the maximum a posteriori: the point of highest joint density."""

    @property
    def names(self) -> list[str]:
        return list(self.prior.all_names)

    @property
    def mean(self) -> np.ndarray:
        return np.asarray(self.samples.mean(1))

    @property
    def std(self) -> np.ndarray:
        return np.asarray(self.samples.std(1))

    @property
    def median(self) -> np.ndarray:
        return np.asarray(np.median(self.samples, axis=1))

    def interval(self, level: float = 0.6827) -> np.ndarray:
        """Lower and upper limits (2, n, k) of the equal-tailed interval of probability `level`."""
        if not 0 < level < 1:
            raise InputError(f"A level lies between 0 and 1, as 0.95 does, not {level!r}.")
        return np.asarray(np.quantile(self.samples, [(1 - level) / 2, (1 + level) / 2], axis=1))

    def figure_of_merit(self, names: Sequence[str]) -> np.ndarray:
        """det(C)^(-1/2) (n,), with C the covariance of `names` (Thomsen et al. 2025, eq. 21)."""
        return figure_of_merit(covariance(self.samples[..., self.prior.plane(names)]))

    def table(self) -> dict[str, np.ndarray]:
        """Each (n, k), under its key in results.json."""
        low, high = self.interval()
        low95, high95 = self.interval(0.95)
        centres = {"mean": self.mean, "std": self.std, "median": self.median, "map": self.map}
        return centres | {"low": low, "high": high, "low95": low95, "high95": high95}
