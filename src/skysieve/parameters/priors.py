"""Priors, with their constraints and derived parameters, and their standard coordinates u."""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from scipy.special import ndtr, ndtri
from scipy.stats import qmc, truncnorm

from skysieve.errors import InputError, suggest
from skysieve.parameters.expressions import Expression

EDGE = math.sqrt(3)
"""A uniform distribution on (-EDGE, EDGE) has unit variance."""

NORMAL_EDGE = 8.0
"""A normal prior is cut off here, in sigmas, which drops a mass of 1e-15."""

REFERENCE = 2**16
"""How many Sobol points are tried at a time, to fill the prior."""

MIN_VOLUME = 2e-3
"""The least share of the marginals' mass that constraints may keep."""


@dataclass(frozen=True)
class Marginal:
    """One parameter's prior: (a, b) is (low, high), or (mean, sigma) for a normal.

    A periodic one is uniform, and its two ends are the same point. The samplers call it at every
    step, where scipy.stats would take ten times as long.
    """

    kind: Literal["uniform", "log_uniform", "normal", "periodic"]
    a: float
    b: float

    @property
    def edge(self) -> float:
        """The largest |u| inside the prior."""
        return EDGE if np.isfinite(self.support).all() else NORMAL_EDGE

    @property
    def support(self) -> tuple[float, float]:
        return (-math.inf, math.inf) if self.kind == "normal" else (self.a, self.b)

    @property
    def _affine(self) -> tuple[float, float]:
        """Mean and standard deviation of theta, or of log theta for a log-uniform."""
        a, b = np.log(self.support) if self.kind == "log_uniform" else self.support
        if math.isinf(b):
            return self.a, self.b
        return (a + b) / 2, (b - a) / (2 * EDGE)

    def standardise(self, theta: np.ndarray) -> np.ndarray:
        mean, std = self._affine
        if self.kind == "log_uniform":
            theta = np.log(np.maximum(theta, 1e-300))
        return (theta - mean) / std

    def physical(self, u: np.ndarray) -> np.ndarray:
        mean, std = self._affine
        theta = mean + std * u
        return np.clip(np.exp(theta) if self.kind == "log_uniform" else theta, *self.support)

    def log_jacobian(self, theta: np.ndarray) -> np.ndarray:
        """log |du / dtheta|."""
        stretch = np.maximum(theta, 1e-300) if self.kind == "log_uniform" else np.ones_like(theta)
        return -np.log(stretch) - np.log(self._affine[1])

    def log_density(self, u: np.ndarray) -> np.ndarray:
        """The prior's log density in u, inside its support."""
        if self.kind == "normal":
            return -(u**2 + math.log(2 * math.pi)) / 2
        return np.full_like(u, -math.log(2 * EDGE))

    def cdf(self, theta: np.ndarray) -> np.ndarray:
        u = self.standardise(theta)
        return ndtr(u) if self.kind == "normal" else np.clip((u / EDGE + 1) / 2, 0, 1)

    def quantile(self, p: np.ndarray) -> np.ndarray:
        return self.physical(ndtri(p) if self.kind == "normal" else EDGE * (2 * p - 1))

    def log_pdf(self, theta: np.ndarray) -> np.ndarray:
        """The log density of theta itself. It is -inf outside the support."""
        u = self.standardise(theta)
        inside = (theta >= self.support[0]) & (theta <= self.support[1])
        return np.where(inside, self.log_density(u) + self.log_jacobian(theta), -np.inf)

    def __str__(self) -> str:
        ends = "from {:.4g} to {:.4g}".format(*self.support)
        if self.kind != "normal":
            return f"{self.kind.replace('_', '-')} {ends}"
        return f"normal, {self.a:.4g} ± {self.b:.4g}" + f", {ends}" * (self.edge == EDGE)

    def within(self, low: float, high: float) -> "Marginal":
        """The same prior, cut to the range from `low` to `high`."""
        low, high = max(low, self.support[0]), min(high, self.support[1])
        if self.kind != "normal":
            return Marginal("uniform" if self.kind == "periodic" else self.kind, low, high)
        reach = NORMAL_EDGE * self.b
        low, high = max(low, self.a - reach), min(high, self.a + reach)
        return TruncatedNormal("normal", self.a, self.b, low, high)


@dataclass(frozen=True)
class TruncatedNormal(Marginal):
    """A normal prior between two limits. Its standard coordinate is that of a uniform one."""

    low: float
    high: float

    @property
    def support(self) -> tuple[float, float]:
        return self.low, self.high

    @cached_property
    def _distribution(self) -> Any:
        low, high = (np.array(self.support) - self.a) / self.b
        return truncnorm(low, high, self.a, self.b)

    def log_density(self, u: np.ndarray) -> np.ndarray:
        return np.asarray(self._distribution.logpdf(self.physical(u)) + math.log(self._affine[1]))

    def cdf(self, theta: np.ndarray) -> np.ndarray:
        return np.asarray(self._distribution.cdf(theta))

    def quantile(self, p: np.ndarray) -> np.ndarray:
        return np.asarray(self._distribution.ppf(p))


def marginal_of(kind: Any, *numbers: float) -> Marginal:
    """The inverse of `dataclasses.astuple`."""
    return Marginal(kind, *numbers) if len(numbers) == 2 else TruncatedNormal(kind, *numbers)


@dataclass(frozen=True)
class Boundary:
    """Where a prior was cut to the simulations: sum(coefficients * parameters) <= limit."""

    names: list[str]
    coefficients: list[float]
    limit: float
    depth: float
    """How far past the limit the stated prior reaches."""

    def distance(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """How far inside the parameters' `values` are, in the units of `limit`."""
        terms = zip(self.coefficients, self.names, strict=True)
        return np.asarray(self.limit - sum(c * values[name] for c, name in terms))


class Prior:
    """A product of named marginals, kept where the `constraints` hold and inside the `boundaries`.

    Arrays have the parameters on their last axis, in order. Flows and samplers see standard
    coordinates u: theta, or its log, at the marginal's zero mean and unit variance.

    `fixed` parameters have no coordinate. Formulas may use them, and users' samples have them as
    constant columns, at their places in `order`.
    """

    def __init__(
        self,
        marginals: Mapping[str, Marginal],
        constraints: Mapping[str, str] | None = None,
        derived: Mapping[str, str] | None = None,
        labels: Mapping[str, str] | None = None,
        boundaries: Sequence[Boundary] = (),
        fixed: Mapping[str, float] | None = None,
        order: Sequence[str] = (),
    ) -> None:
        self.fixed, self.order = dict(fixed or {}), list(order)
        every = [*marginals, *self.fixed]
        self.columns = [name for name in dict.fromkeys([*order, *every]) if name in every]
        """The parameters of users' samples: `names`, and the fixed ones."""
        self.boundaries = list(boundaries)
        self._corners = [boundary for boundary in boundaries if len(boundary.names) > 1]
        self.is_constrained = bool(constraints or self._corners)
        """Whether it is less than the whole product of its marginals."""
        self.marginals, self.names = dict(marginals), list(marginals)
        self.constraints, self.derived = dict(constraints or {}), dict(derived or {})
        self.labels = dict(labels or {})
        self.edges = np.array([m.edge for m in marginals.values()])
        self.all_names = list(self.names)
        """The parameters, and then the derived ones."""
        self._formulas, known = {}, list(self.columns)
        for name, text in self.derived.items():
            if name in self.columns:
                raise InputError(f"{name!r} is under both [priors] and [derived].")
            self._formulas[name] = Expression(text, known, f"derived.{name}", False)
            self.all_names.append(name)
            known.append(name)
        self.shown = known
        """`columns`, and then the derived parameters."""
        # A fixed value may lie on a constraint's edge, as w = -1 does on "-1 < w".
        self._conditions = [
            Expression(text, known, f"constraints.{name}", True, closed=bool(self.fixed))
            for name, text in self.constraints.items()
        ]

    def changed(self, **changes: Any) -> "Prior":
        """A copy with other values for some of the constructor's arguments."""
        keys = ("marginals", "constraints", "derived", "labels", "boundaries", "fixed", "order")
        return Prior(**{key: getattr(self, key) for key in keys} | changes)

    def joined(self, more: Mapping[str, Marginal]) -> "Prior":
        """With further, independent parameters after these."""
        return self.changed(marginals=self.marginals | dict(more))

    def fixing(self, values: Mapping[str, float]) -> "Prior":
        """The prior of the other parameters, given that these have their `values`."""
        free = {name: m for name, m in self.marginals.items() if name not in values}
        boundaries = [b for b in self.boundaries if free.keys() & b.names]
        fixed = self.fixed | dict(values)
        return self.changed(marginals=free, boundaries=boundaries, fixed=fixed, order=self.columns)

    def without(self, names: Collection[str]) -> "Prior":
        """The prior of the other parameters, with what is derived from them alone."""
        kept = {name: m for name, m in self.marginals.items() if name not in names}
        derived: dict[str, str] = {}
        for name, text in self.derived.items():
            with suppress(InputError):
                derived = Prior(kept, {}, derived | {name: text}, fixed=self.fixed).derived
        boundaries = [b for b in self.boundaries if kept.keys() >= set(b.names)]
        return Prior(kept, self.constraints, derived, boundaries=boundaries, fixed=self.fixed)

    def index(self, names: Sequence[str]) -> list[int]:
        """Where `names` stand in `all_names`."""
        if isinstance(names, str) or not len(names) or len(set(names)) < len(names):
            raise InputError(f"Give a list of different parameters, not {names!r}.")
        for name in names:
            if name not in self.all_names:
                known = suggest(str(name), self.all_names)
                raise InputError(f"{name!r} is not an inferred or derived parameter. {known}")
        return [self.all_names.index(name) for name in names]

    def plane(self, names: Sequence[str]) -> list[int]:
        """As `index`, but refuses a parameter that is a function of the others in `names`."""
        index = self.index(names)
        if any(name in self.derived for name in names):
            # Such parameters have a Jacobian of deficient rank at every point.
            theta = self.reference[:16, None]
            step = 1e-6 * self.reference.std(0)
            values = self.with_derived(theta + np.vstack([0 * step, np.diag(step)]))
            slopes = np.nan_to_num(values[:, 1:] - values[:, :1])[..., index]
            slopes /= np.linalg.norm(slopes, axis=1, keepdims=True) + 1e-300
            if np.linalg.matrix_rank(slopes, 1e-4).max() < len(index):
                raise InputError(f"The plane {names} has a parameter that the others determine.")
        return index

    def check(self) -> None:
        """Refuse constraints that keep too little, and formulas that fail inside the prior."""
        if not (self.constraints or self.derived):
            return
        for name, values in self.values(self.reference).items():
            if not np.isfinite(values).all():
                raise InputError(f"derived.{name} is not a finite number everywhere in the prior.")
            if name in self.derived and np.ptp(values) == 0:
                raise InputError(f"derived.{name} is the same everywhere in the prior.")

    def _each(self, method: str, x: np.ndarray) -> np.ndarray:
        x = np.asarray(x, dtype=float)
        columns = [getattr(m, method)(x[..., i]) for i, m in enumerate(self.marginals.values())]
        return np.stack(columns, axis=-1)

    def standardise(self, theta: np.ndarray) -> np.ndarray:
        return self._each("standardise", theta)

    def physical(self, u: np.ndarray) -> np.ndarray:
        return self._each("physical", u)

    def cdf(self, theta: np.ndarray) -> np.ndarray:
        """Each marginal's cumulative distribution (..., d), ignoring the constraints."""
        return self._each("cdf", theta)

    def quantile(self, p: np.ndarray) -> np.ndarray:
        """The inverse of `cdf`."""
        return self._each("quantile", p)

    def log_jacobian(self, theta: np.ndarray) -> np.ndarray:
        return self._each("log_jacobian", theta).sum(-1)

    def values(self, theta: np.ndarray) -> dict[str, np.ndarray]:
        """The parameters and the derived ones (...), by name. It has the fixed ones too."""
        values = dict(zip(self.names, np.moveaxis(theta, -1, 0), strict=True))
        values |= {name: np.full(theta.shape[:-1], x) for name, x in self.fixed.items()}
        for name, formula in self._formulas.items():
            values[name] = formula(values)
        return values

    def with_derived(self, theta: np.ndarray) -> np.ndarray:
        """theta (..., d), followed by the derived parameters."""
        return self.table(theta, self.all_names)

    def table(self, theta: np.ndarray, names: Sequence[str]) -> np.ndarray:
        """The values (..., len(names)) of any free, fixed or derived parameters."""
        values = self.values(theta)
        return np.stack([values[name] for name in names], axis=-1)

    def describe(self) -> dict[str, str]:
        """Each column's prior, in words."""
        fixed = {name: f"fixed at {value:g}" for name, value in self.fixed.items()}
        return {name: fixed.get(name) or str(self.marginals[name]) for name in self.columns}

    def allows(self, theta: np.ndarray) -> np.ndarray:
        """Whether the constraints hold."""
        values = self.values(theta)
        allowed = np.ones(theta.shape[:-1], bool)
        for condition in self._conditions:
            allowed &= condition(values)
        for corner in self._corners:
            allowed &= corner.distance(values) >= 0
        return allowed

    def contains(self, theta: np.ndarray) -> np.ndarray:
        # The margin keeps a simulation that sits on an edge, whatever the rounding.
        inside = (np.abs(self.standardise(theta)) <= self.edges * (1 + 1e-6)).all(-1)
        return np.asarray(inside & self.allows(theta))

    @cached_property
    def _reference_and_volume(self) -> tuple[np.ndarray, float]:
        sobol = qmc.Sobol(len(self.names), seed=0)
        kept: list[np.ndarray] = []
        while sum(map(len, kept)) < REFERENCE / 2:
            theta = self.quantile(sobol.random(REFERENCE).clip(1e-12))
            kept.append(theta[self.allows(theta)])
            if len(kept[0]) < MIN_VOLUME * REFERENCE:
                raise InputError(
                    f"The constraints keep {len(kept[0]) / REFERENCE:.2%} of the priors; the limit "
                    f"is {MIN_VOLUME:.1%}. Check them, or narrow the priors to fit."
                )
        return np.concatenate(kept), sum(map(len, kept)) / sobol.num_generated

    @property
    def reference(self) -> np.ndarray:
        """Fixed points (m, d) that fill the prior evenly."""
        return self._reference_and_volume[0]

    @property
    def volume(self) -> float:
        """The share of the marginals' mass that the constraints keep."""
        return self._reference_and_volume[1] if self.is_constrained else 1.0

    def ranks(self, theta: np.ndarray) -> np.ndarray:
        """The share of the whole prior below each value of theta (n, d)."""
        if not self.is_constrained:
            return self.cdf(theta)
        levels = np.linspace(0, 1, 1001)
        pairs = zip(theta.T, np.quantile(self.reference, levels, axis=0).T, strict=True)
        return np.column_stack([np.interp(x, knots, levels) for x, knots in pairs])

    def draw(self, n: int, rng: np.random.Generator) -> np.ndarray:
        """n random points of the prior (n, d), in standard coordinates."""
        theta = np.empty((0, len(self.names)))
        while len(theta) < n:
            size = min(math.ceil((n - len(theta)) / self.volume), REFERENCE)
            more = self.quantile(rng.random((size, len(self.names))).clip(1e-15))
            theta = np.vstack([theta, more[self.allows(more)]])
        return self.standardise(theta[:n])

    def log_factors(self, u: np.ndarray) -> np.ndarray:
        """Each marginal's log density (..., d), inside its support."""
        return self._each("log_density", u)

    def log_density(self, u: np.ndarray) -> np.ndarray:
        """The log density (...) of standard coordinates (..., d). It is -inf outside the prior."""
        inside = (np.abs(u) <= self.edges * (1 + 1e-6)).all(-1)
        if self.is_constrained:
            inside &= self.allows(self.physical(u.clip(-self.edges, self.edges)))
        log_p = self.log_factors(u).sum(-1) - math.log(self.volume)
        return np.where(inside, log_p, -np.inf)

    def log_marginal(self, u: np.ndarray, chosen: list[int]) -> np.ndarray:
        """The log density (n,) of the `chosen` columns of points u (n, d) inside the prior."""
        log_p: np.ndarray = self.log_factors(u)[:, chosen].sum(1) - math.log(self.volume)
        if not self.is_constrained:
            return log_p
        others = self.quantile(qmc.Sobol(len(self.names), seed=0).random(512).clip(1e-12))
        theta = np.tile(others, (len(u), 1, 1))
        theta[..., chosen] = self.physical(u)[:, None, chosen]
        return np.asarray(log_p + np.log(self.allows(theta).mean(1).clip(1 / len(others))))
