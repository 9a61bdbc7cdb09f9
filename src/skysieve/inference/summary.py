"""What is quoted of a posterior: its peak, moments, intervals and figure of merit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from skysieve.errors import InputError
from skysieve.inference.chains import label_of
from skysieve.inference.constraints import (
    LEVELS,
    Constraint,
    constraints_of,
    latex_table,
    unwrapped,
)
from skysieve.parameters.priors import Prior
from skysieve.progress import text_table

ROUNDS = 24
TRIALS = 96
ELITE = 12
MAX_PRINTED = 4
TABLE = ("mean", "std", "median", "map", "low", "high", "low95", "high95")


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


@dataclass(frozen=True, repr=False)
class Summary:
    """Point estimates and credible intervals of n posteriors, in physical units.

    `mean`, `std`, `median` and `map` have shape (n, k). The last axis follows `names`: the
    parameters, and then the derived ones. To quote a parameter, use `constraints`: a mean and a
    standard deviation misdescribe a limit, or a posterior with several modes.

    Example:
        ```python
        summary = analysis.posterior(sky).summary()
        low, high = summary.interval(0.95)
        print(summary.latex())
        ```
    """

    prior: Prior
    samples: np.ndarray
    """(n, m, k) equally weighted draws."""
    map: np.ndarray
    """(n, k) the maximum a posteriori: the point of highest joint density."""

    @property
    def names(self) -> list[str]:
        return list(self.prior.shown)

    @cached_property
    def _unwrapped(self) -> np.ndarray:
        """The samples, with each periodic parameter's on one unbroken turn."""
        samples = self.samples.copy()
        for name, marginal in self.prior.marginals.items():
            if marginal.kind == "periodic":
                i = self.names.index(name)
                samples[..., i] = unwrapped(samples[..., i], *marginal.support)
        return samples

    @property
    def mean(self) -> np.ndarray:
        return np.asarray(self._unwrapped.mean(1))

    @property
    def std(self) -> np.ndarray:
        return np.asarray(self._unwrapped.std(1))

    @property
    def median(self) -> np.ndarray:
        return np.asarray(np.median(self._unwrapped, axis=1))

    def interval(self, level: float = 0.6827) -> np.ndarray:
        """Lower and upper limits (2, n, k) of the equal-tailed interval of probability `level`."""
        if not 0 < level < 1:
            raise InputError(f"A level lies between 0 and 1, as 0.95 does, not {level!r}.")
        return np.asarray(np.quantile(self._unwrapped, [(1 - level) / 2, (1 + level) / 2], axis=1))

    def figure_of_merit(self, names: Sequence[str]) -> np.ndarray:
        """det(C)^(-1/2) (n,), with C the covariance of `names` (Thomsen et al. 2025, eq. 21)."""
        self.prior.plane(names)
        return figure_of_merit(covariance(self._unwrapped[..., [*map(self.names.index, names)]]))

    @cached_property
    def _constraints(self) -> list[dict[str, list[Constraint]]]:
        return [constraints_of(table, self.prior) for table in self.samples]

    def constraints(self, level: float = 0.68) -> list[dict[str, Constraint]]:
        """For each posterior, each parameter as GetDist quotes it, at a `level` of 0.68 or 0.95.

        A parameter that its prior bounds is a limit, and separate modes are quoted apart.
        """
        if level not in LEVELS:
            raise InputError(f"Constraints are quoted at 0.68 or 0.95, not at {level!r}.")
        return [{n: c[LEVELS.index(level)] for n, c in one.items()} for one in self._constraints]

    def _columns(self) -> dict[str, dict[str, Constraint]]:
        if len(self.samples) == 1:
            return {f"{level:.0%} limits": self.constraints(level)[0] for level in LEVELS}
        return {f"field {i}, 68%": one for i, one in enumerate(self.constraints())}

    def latex(self) -> str:
        """A LaTeX tabular of the `constraints`: at both levels, or at 68% for each of several."""
        columns = self._columns()
        rows = [
            (label_of(n, self.prior), [c[n].latex for c in columns.values()]) for n in self.names
        ]
        return latex_table(list(columns), rows)

    def __repr__(self) -> str:
        if len(self.samples) > MAX_PRINTED:
            return f"Summary of {len(self.samples)} posteriors of {', '.join(self.names)}"
        columns = self._columns()
        rows = [[name, *(str(c[name]) for c in columns.values())] for name in self.names]
        return text_table([["", *columns], *rows])

    def table(self) -> dict[str, np.ndarray]:
        """Each (n, k), under its key in results.json."""
        values = self.mean, self.std, self.median, self.map, *self.interval(), *self.interval(0.95)
        return dict(zip(TABLE, values, strict=True))
