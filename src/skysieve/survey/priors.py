"""A survey's parameters, and the design of its simulations (DES paper, III.1.1 and Table 1)."""

from collections.abc import Iterable
from dataclasses import dataclass
from string import digits

import numpy as np
from scipy.special import ndtr
from scipy.stats import qmc

from skysieve.config.analysis import Config
from skysieve.config.survey import SurveySimulations
from skysieve.errors import InputError, suggest
from skysieve.parameters.priors import Marginal, Prior
from skysieve.streams import stream
from skysieve.survey import des_y3
from skysieve.survey.cosmology import BARYONS, COSMOLOGY, M_NU, MATTER, Point
from skysieve.survey.survey import Survey

TABLE_1 = {
    "Omega_m": (0.26, (0.1, 0.5), (0.08, 0.7)),
    "sigma_8": (0.84, (0.4, 1.4), (0.3, 1.6)),
    "w": (-1.0, (-2.0, -0.333), (-2.5, -0.3)),
    "n_s": (0.9649, (0.87, 1.07), (0.7, 1.3)),
    "Omega_b": (0.0493, (0.03, 0.06), (0.02, 0.07)),
    "H0": (67.36, (64.0, 82.0), (50.0, 100.0)),
    "m_nu": (M_NU, None, (0.0, 2.0)),
    "log10_Mc": (13.82, (12.0, 15.0), (10.0, 16.0)),
    "nu": (0.0, (-2.0, 2.0), (-4.0, 4.0)),
    "A_IA": (0.5, (-3.0, 3.0), (-20.0, 20.0)),
    "eta_IA": (1.5, (-4.0, 6.0), (-10.0, 10.0)),
    "b_TA": (1.0, (0.0, 2.0), (-10.0, 10.0)),
    "b_2": (0.0, None, (-20.0, 20.0)),
    "depth": (0.0, None, (-0.5, 0.5)),
    "additive_shear": (0.0, None, (-0.1, 0.1)),
    "b_g": (1.5, (0.8, 3.0), (0.0, 10.0)),
    "m_": (0.0, None, (-0.5, 0.5)),
    "dz_s": (0.0, None, (-0.3, 0.3)),
    "dz_l": (0.0, None, (-0.3, 0.3)),
    "sz_l": (1.0, None, (0.3, 3.0)),
}
"""The fiducial value, the uniform prior, and our limits. The last five are numbered by bin."""

NARROW = {
    "Omega_m": (0.15, 0.45),
    "sigma_8": (0.5, 1.3),
    "w": (-1.25, -0.75),
    "n_s": (0.93, 1.0),
    "Omega_b": (0.04, 0.05),
    "H0": (65.0, 75.0),
}
CONSTRAINTS = {
    "polygon": (("Omega_m", "sigma_8"), "1.15 <= sigma_8 + 2.5 * Omega_m <= 1.9"),
    "w_cut": (("Omega_m", "w"), "w >= -1 / (1 - Omega_m) + 0.01"),
}
NARROW_POLYGON = "1.275 <= sigma_8 + 2.5 * Omega_m <= 1.8"
PHOTO_Z = ("dz_", "sz_")
ASTROPHYSICS = ("A_IA", "eta_IA", "b_TA", "b_g")
SHEAR_BIAS = tuple(f"m_{digit}" for digit in digits)  # and not m_nu
SWITCHES = ("b_2", "depth", "additive_shear")
"""Systematics that the paper lacks. A model has one only if its configuration names it."""


def _row(name: str) -> tuple[float, tuple[float, float] | None, tuple[float, float]]:
    return TABLE_1.get(name) or TABLE_1[name.rstrip(digits)]


def _uniform(name: str) -> Marginal | None:
    ends = _row(name)[1]
    return Marginal("uniform", *ends) if ends else None


def latin_levels(shape: tuple[int, int], axis: int, rng: np.random.Generator) -> np.ndarray:
    """Latin hypercube levels from 0 to 1: along `axis`, one falls in each equal stratum."""
    strata = rng.permuted(np.indices(shape)[axis], axis=axis)
    return np.asarray((strata + rng.random(shape)) / shape[axis])


@dataclass(frozen=True)
class Parameters:
    """The forward model's parameters. One without a marginal prior stays at its fiducial value."""

    fiducial: dict[str, float]
    marginals: dict[str, Marginal]
    hidden: list[str]
    """The parameters that this model lacks, or that its skies have built in."""

    @classmethod
    def of(
        cls,
        config: Config,
        settings: SurveySimulations,
        survey: Survey,
        absent: tuple[str, ...],
        neutrinos: bool,
    ) -> "Parameters":
        """Table 1 with the user's changes. Names with an `absent` prefix are hidden."""
        sources, lenses = len(survey.sources), len(survey.lenses)
        bins = {"b_g": lenses, "m_": sources, "dz_s": sources, "dz_l": lenses, "sz_l": lenses}
        names = [name for name in TABLE_1 if name not in bins and (neutrinos or name != "m_nu")]
        named = {*config.priors, *config.marginalised, *settings.fiducial, *settings.fixed}
        names = [name for name in names if name not in SWITCHES or name in named]
        names += [f"{name}{i + 1}" for name, count in bins.items() for i in range(count)]
        fiducial, marginals = {n: _row(n)[0] for n in names}, {n: _uniform(n) for n in names}
        if settings.survey:
            fiducial |= {f"b_g{i}": b for i, b in enumerate(des_y3.LENS_BIAS, 1)}
            for name, rows in des_y3.NUISANCES.items():
                marginals |= {f"{name}{i}": Marginal("normal", *x) for i, x in enumerate(rows, 1)}
        absent += () if sources else (*ASTROPHYSICS[:3], "additive_shear")
        absent += () if lenses else ("b_2",)
        self = cls(fiducial, {}, [name for name in names if name.startswith(absent)])
        stated = config.marginals | {n: e.marginal() for n, e in config.marginalised.items()}
        self.check(settings.fiducial)
        self.check_names([*stated, *settings.fixed])
        if both := stated.keys() & settings.fixed:
            raise InputError(f"{min(both)!r} is `fixed`, and has a prior too.")
        for name, marginal in stated.items():
            for value in marginal.quantile(ndtr(np.array([-5.0, 5.0]))):
                self.check({name: value})
        for name, m in (marginals | stated).items():
            has_own = _uniform(name) or name in SWITCHES
            if m and not (has_own and m.support[0] <= fiducial[name] <= m.support[1]):
                fiducial[name] = float(m.quantile(np.array(0.5)))
            if m and name not in (*self.hidden, *settings.fixed):
                self.marginals[name] = m
        fiducial |= settings.fiducial
        if config.constraints:
            self.prior(config)
        return self

    def check_names(self, names: Iterable[str]) -> None:
        known = [name for name in self.fiducial if name not in self.hidden]
        for name in names:
            if name in SWITCHES and name not in self.fiducial:
                raise InputError(
                    f"{name} is off. Name it under [priors], [marginalised] or `fiducial`."
                )
            if name not in known:
                raise InputError(
                    f"This forward model has no parameter {name!r}. {suggest(name, known)}"
                )

    def check(self, point: Point) -> None:
        self.check_names(point)
        for name, value in point.items():
            low, high = _row(name)[2]
            if not low <= value <= high:
                raise InputError(
                    f"{name} must lie from {low:g} to {high:g}, and reaches {value:.3g}."
                )

    def shown(self, point: Point) -> dict[str, float]:
        return {name: float(point[name]) for name in self.fiducial if name not in self.hidden}

    def draw(self, kinds: tuple[str, ...], rng: np.random.Generator) -> dict[str, float]:
        """Draw the parameters with the prefixes `kinds`. Photo-z errors stay within 3 sigma."""
        edge = ndtr(-3) if kinds == PHOTO_Z else 1e-15
        names = self._named(kinds)
        return self._quantiles(names, rng.uniform(edge, 1 - edge, len(names)))

    def hypercube(self, n: int, rng: np.random.Generator) -> list[dict[str, float]]:
        """A Latin hypercube of alignment and bias, for the n cut-outs of one cosmology."""
        names = self._named(ASTROPHYSICS)
        return [self._quantiles(names, row) for row in latin_levels((n, len(names)), 0, rng)]

    def _named(self, kinds: tuple[str, ...]) -> list[str]:
        return [name for name in self.fiducial if name.startswith(kinds)]

    def _quantiles(self, names: list[str], levels: np.ndarray) -> dict[str, float]:
        pairs = zip(names, levels, strict=True)
        return {n: float(self.marginals[n].quantile(p)) for n, p in pairs if n in self.marginals}

    def _as_published(self, names: Iterable[str]) -> bool:
        return all(self.marginals.get(name) == _uniform(name) for name in names)

    def prior(self, config: Config) -> Prior:
        """The joint prior of the cosmology and baryons, which alone may be constrained.

        The paper's constraints apply while its priors do. A user's of the same name replaces one.
        """
        own = {k: text for k, (names, text) in CONSTRAINTS.items() if self._as_published(names)}
        whole = Prior(self.marginals, own | config.constraints, config.derived)
        try:
            return whole.without(self.marginals.keys() - {*MATTER})
        except InputError:
            raise InputError(
                "A survey's [constraints] may hold only the cosmology and baryons. Limit "
                "alignment, bias and the other nuisances by their priors."
            ) from None

    def design(self, config: Config, n: int, narrow: bool) -> dict[int, Point]:
        """Sobol points. With the paper's priors, every second one is from its narrow prior.

        A larger `n` only adds points.
        """
        wide = self.prior(config)
        if not wide.names:
            return {i: {} for i in range(n)}
        wide.check()
        if not (narrow and self._as_published(NARROW)) or config.constraints:
            return dict(enumerate(_sobol(wide, n, stream(config.seed, "wide design"))))
        box = {name: Marginal("uniform", *ends) for name, ends in NARROW.items()}
        inner = Prior(wide.marginals | box, wide.constraints | {"polygon": NARROW_POLYGON})
        halves = [
            _sobol(prior, (n + 1) // 2, stream(config.seed, f"{name} design"))
            for name, prior in (("wide", wide), ("narrow", inner))
        ]
        return {i: halves[i % 2][i // 2] for i in range(n)}


def _sobol(prior: Prior, n: int, rng: np.random.Generator) -> list[Point]:
    """The first n points of a Sobol sequence that the prior's constraints allow."""
    names = [*COSMOLOGY, *BARYONS]
    sobol = qmc.Sobol(len(names), seed=rng)
    columns = [names.index(name) for name in prior.names]
    points: list[Point] = []
    while len(points) < n:
        theta = prior.quantile(sobol.random(1024)[:, columns].clip(1e-6, 1 - 1e-6))
        kept = theta[prior.allows(theta)]
        points += [dict(zip(prior.names, row, strict=True)) for row in kept.tolist()]
    return points[:n]
