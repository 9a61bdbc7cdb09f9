"""The posterior predictive check of the band powers (DES paper, VI.1.3 and eq. 20)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from scipy.special import ndtri

from skysieve.checks.chi_squared import ChiSquared
from skysieve.checks.ranks import rank_p_values
from skysieve.summaries.emulator import Emulator
from skysieve.summaries.statistics import Family, Statistic


@dataclass(frozen=True)
class Replicas:
    """Standardised statistics y (n, p) of simulated data, with parameters (n, d) and origins."""

    y: np.ndarray
    u: np.ndarray
    ids: np.ndarray


@dataclass(frozen=True, repr=False)
class Predictive:
    """Observed spectra, or a vector's entries, beside those that the posterior predicts."""

    labels: list[Statistic]
    used: np.ndarray
    """(p,) which lie within the cut."""
    observed: np.ndarray
    """(p,) in the field's own units. For a power, the natural logarithm of the variance in its
    band; for a correlation, its inverse tanh; for a vector, its entries."""
    predicted: np.ndarray
    """(3, p) the 2.5%, 50% and 97.5% points."""
    p_value: float
    """How often replicated data have the larger chi-squared, within the cut."""
    p_value_all: float
    """The same with the scales beyond the cut, which the posterior did not see."""
    relative: bool = False
    """Whether the values are differences from the predicted median."""
    centres: np.ndarray = field(default_factory=lambda: np.empty(0))
    """(p,) for maps, each band's mean wavenumber or multipole."""
    modes: np.ndarray = field(default_factory=lambda: np.empty(0))
    """(p,) for maps, what a band's variance is divided by to give P(k) or C_l."""
    abscissa: str = ""
    spectrum: str = ""
    """The names of those two, with their units."""

    def differences(self) -> Self:
        """Values less the predicted median. A vector's are in sigmas of the prediction.

        Sigma is that on the value's own side of the median, so the band is always +-1.96: its
        width and skew in the entry's units would tell where the entry lies.
        """
        if self.relative:
            return self
        low, median, high = self.predicted
        offsets = np.vstack([self.observed, self.predicted]) - median
        sigma = np.where(offsets > 0, high - median, median - low) / ndtri(0.975)
        is_entry = np.array([label.family == Family.ENTRIES for label in self.labels])
        with np.errstate(divide="ignore"):  # an entry may be constant
            np.divide(offsets, sigma, out=offsets, where=is_entry & (offsets != 0))
        return replace(self, observed=offsets[0], predicted=offsets[1:], relative=True)

    def blinded(self) -> Self:
        """Differences from the prediction, within the cut. Beyond it, that may be the prior's."""
        found = self.differences()
        return replace(
            found,
            observed=np.where(self.used, found.observed, np.nan),
            predicted=np.where(self.used, found.predicted, np.nan),
        )

    def __repr__(self) -> str:
        return (
            f"Predictive check of {self.used.sum()} values within the cut: p = {self.p_value:.2g}"
        )


class Predictor:
    """Data are replicated as the fitted mean and scatter, with held-out simulations' residuals."""

    def __init__(
        self,
        labels: Sequence[Statistic],
        restore: Callable[[np.ndarray], np.ndarray],
        fitted: Replicas,
        held: Replicas,
    ) -> None:
        self.labels, self.restore, self.fitted, self.held = list(labels), restore, fitted, held
        self.expectation = Emulator.fit(fitted.y, fitted.u, len(np.unique(fitted.ids)))

    def _near(self, data: Replicas, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The residuals and origins of those nearest to u (d,): their correlations vary."""
        distance = np.linalg.norm(data.u - u, axis=1)
        share = min(1.0, max(1 / 3, 200 / len(np.unique(data.ids))))
        near = distance <= np.quantile(distance, share)
        return self.expectation.residuals(data.y[near], data.u[near]), data.ids[near]

    def __call__(
        self, y: np.ndarray, draws: np.ndarray, used: np.ndarray, rng: np.random.Generator
    ) -> Predictive:
        """For observed y (p,), and posterior `draws` (m, d) that saw the statistics `used`."""
        (r, ids), (held, boxes) = (self._near(d, draws.mean(0)) for d in (self.fitted, self.held))
        observed = self.expectation.residuals(y, draws)

        def p_value(columns: np.ndarray) -> float:
            if not columns.any():
                return np.nan
            chi2 = ChiSquared.fit(r[:, columns], ids)
            ours, null = chi2(observed[:, columns]), chi2(held[:, columns])
            return float(rank_p_values(ours, null, np.ones(len(null)), boxes).mean())

        noise = self.expectation.scatter(draws) * rng.choice(held, len(draws))
        replicas = self.restore(self.expectation.mean(draws) + noise)
        predicted = np.quantile(replicas, [0.025, 0.5, 0.975], axis=0)
        p = p_value(used), p_value(np.ones_like(used))
        return Predictive(self.labels, used, self.restore(y[None])[0], predicted, *p)
