"""What a posterior assumes: its prior, fixed values and other experiments."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from skysieve.config.priors import Changes, PriorEntry
from skysieve.errors import InputError, suggest
from skysieve.inference.external import External, open_external
from skysieve.parameters.priors import Marginal, Prior, marginal_of
from skysieve.parameters.support import (
    MAX_UNCOVERED,
    cut_sentence,
    cut_to_simulations,
    reach_of,
    refuse_uncovered,
    simulated_region,
)
from skysieve.simulations.design import Design
from skysieve.streams import stream

MIN_OVERLAP = 1e-4
"""The least share of the prior that one on a derived parameter may keep, and the least share of
another experiment that must lie inside it."""

MIN_COVERED = 0.8


@dataclass(frozen=True)
class Simulated:
    """What the likelihood was trained on."""

    theta: np.ndarray
    """(n, d) the inferred parameters."""
    nuisances: Mapping[str, np.ndarray]
    """The values of those marginalised parameters that it can be told, by name."""


@dataclass(frozen=True)
class Assumptions:
    prior: Prior
    """Of every inferred parameter, as if none were fixed. If unchanged, it is the run's object."""
    fixed: dict[str, float] = field(default_factory=dict)
    """Inferred or marginalised parameters."""
    derived: dict[str, Marginal] = field(default_factory=dict)
    """Priors on derived parameters. They multiply `prior`."""
    nuisances: dict[str, Marginal] = field(default_factory=dict)
    """New priors of marginalised parameters."""
    external: dict[str, External] = field(default_factory=dict)

    @property
    def is_only_a_prior(self) -> bool:
        return not (self.fixed or self.derived or self.nuisances or self.external)

    @cached_property
    def quoted(self) -> Prior:
        """The prior of the samples that users get."""
        inferred = {name: x for name, x in self.fixed.items() if name in self.prior.names}
        return self.prior.fixing(inferred) if inferred else self.prior

    def describe(self) -> dict[str, str]:
        """All of it in words, as it is really used: by parameter, constraint or experiment."""
        words = self.prior.describe() | {name: str(m) for name, m in self.nuisances.items()}
        words |= {name: f"fixed at {value:g}" for name, value in self.fixed.items()}
        words |= {name: f"times a factor that is {m}" for name, m in self.derived.items()}
        for name, other in self.external.items():
            words[f"experiment {name}"] = (
                f"combined in {', '.join(other.names)}, with its own prior left in"
            )
        cut = {"cut": cut_sentence(self.prior)} if self.prior.boundaries else {}
        return words | {f"constraint {n}": text for n, text in self.prior.constraints.items()} | cut

    def stored(self) -> dict[str, Any]:
        """Of a run's own, whose design has the rest."""
        derived = {name: astuple(marginal) for name, marginal in self.derived.items()}
        external = {name: one.stored() for name, one in self.external.items()}
        return {"fixed": self.fixed, "derived": derived, "external": external}

    @classmethod
    def of(cls, design: Design) -> Self:
        fixed, derived, external = (
            design.quoted.get(k, {}) for k in ("fixed", "derived", "external")
        )
        return cls(
            design.prior,
            dict(fixed),
            {name: marginal_of(*entry) for name, entry in derived.items()},
            external={name: External.from_stored(entry) for name, entry in external.items()},
        )

    def changed(self, changes: Changes, design: Design, simulated: Simulated, base: Path) -> Self:
        """With `changes` that replace these by name. A prior is cut to the `simulated` range."""
        known = [*self.prior.shown, *simulated.nuisances]
        for name in (name for name in changes.priors if name not in known):
            raise InputError(
                f"{name!r} is not an inferred or derived parameter, nor a marginalised one that "
                f"the likelihood knows by itself. {suggest(name, known)}"
            )
        fixed = {name: x for name, x in self.fixed.items() if name not in changes.priors}
        marginals, derived, nuisances = (
            dict[str, Marginal](),
            dict(self.derived),
            dict(self.nuisances),
        )
        for name, entry in changes.priors.items():
            self._check(name, entry, simulated)
            if entry.fixed is None:
                kind = derived if name in self.prior.derived else nuisances
                (marginals if name in self.prior.names else kind)[name] = entry.marginal()
            elif name not in self.prior.fixed:
                fixed[name] = entry.fixed
        prior = self.prior
        if marginals or changes.constraints:
            stated = design.stated_prior
            constraints = prior.constraints | changes.constraints
            prior = stated.changed(marginals=stated.marginals | marginals, constraints=constraints)
            prior.check()
            prior = cut_to_simulations(prior, simulated.theta)
            refuse_uncovered(prior, simulated.theta)
        external = self.external | {
            name: open_external(name, entry, base, prior, [*simulated.nuisances])
            for name, entry in changes.external.items()
        }
        nuisances = {name: m for name, m in nuisances.items() if name not in fixed}
        new = replace(
            self, prior=prior, fixed=fixed, derived=derived, nuisances=nuisances, external=external
        )
        if new.quoted.names and new.log_normalisation < np.log(MIN_OVERLAP):
            raise InputError(
                f"The prior on {', '.join(derived)} lies outside that of the parameters."
            )
        new._refuse_extrapolation(simulated)
        for name in changes.external:
            new._refuse_disjoint(name, simulated)
        return new

    def _refuse_extrapolation(self, simulated: Simulated) -> None:
        """The prior is known to lie among the simulations, but a value may be fixed outside it."""
        prior, quoted = self.prior, self.quoted
        supports = {name: prior.marginals[name].support for name in self.fixed.keys() & prior.names}
        outside = [
            name for name, (low, high) in supports.items() if not low <= self.fixed[name] <= high
        ]
        if outside and quoted.names:
            region = simulated_region(prior.names, simulated.theta)
            if region.contains(quoted.table(quoted.reference, prior.names)).mean() < MIN_COVERED:
                raise InputError(
                    f"With {', '.join(outside)} fixed there, the other parameters' priors reach "
                    "beyond the simulations. Narrow them."
                )

    def _refuse_disjoint(self, name: str, simulated: Simulated) -> None:
        """Most often the units differ. The posterior would pile up on the prior's edge."""
        other, ours = (
            self.external[name],
            self.prior.values(self.prior.reference) | dict(simulated.nuisances),
        )
        draws = other.density.draw(round(10 / MIN_OVERLAP), stream(0, "overlap"))
        for parameter, x in zip(other.names, draws.T, strict=True):
            low, high, marginal = (
                ours[parameter].min(),
                ours[parameter].max(),
                self.prior.marginals.get(parameter),
            )
            is_bounded = low < high and not (marginal and marginal.kind == "periodic")
            if is_bounded and np.mean((low <= x) & (x <= high)) < MIN_OVERLAP:
                raise InputError(
                    f"external.{name} has {parameter} = {x.mean():.4g} ± {x.std():.2g}, and this "
                    f"run allows only {low:.4g} to {high:.4g}. Check its units."
                )

    def _check(self, name: str, entry: PriorEntry, simulated: Simulated) -> None:
        prior = self.prior
        if name in prior.derived and entry.fixed is not None:
            raise InputError(f"{name!r} is derived, and cannot be fixed. Give it a narrow prior.")
        if name in prior.fixed and entry.fixed != prior.fixed[name]:
            raise InputError(f"{name} is {prior.fixed[name]:g} in every simulation.")
        values = (
            dict(zip(prior.names, simulated.theta.T, strict=True)) | dict(simulated.nuisances)
        ).get(name)
        if values is None:
            return
        # n draws stop about 1 / n short of their limits, and a value may be fixed on one.
        low, high = values.min(), values.max()
        ends = np.array([low, high]) + np.array([-1, 1]) * (high - low) * max(
            0.01, reach_of(len(simulated.theta))
        )
        if entry.fixed is not None:
            is_beyond = not ends[0] <= entry.fixed <= ends[1]
        else:
            is_beyond = (
                name not in prior.names and np.ptp(entry.marginal().cdf(ends)) < 1 - MAX_UNCOVERED
            )
        if is_beyond:
            raise InputError(
                f"The prior of {name} reaches beyond the simulations, which span {low:.4g} to "
                f"{high:.4g}."
            )

    def log_factor(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """Of the priors on derived parameters at `values`, each over its density at its median."""
        total = np.zeros(next(iter(values.values())).shape)
        for name, marginal in self.derived.items():
            total += marginal.log_pdf(values[name]) - marginal.log_pdf(
                marginal.quantile(np.array(0.5))
            )
        return total

    @cached_property
    def log_normalisation(self) -> float:
        """The log of the mean of that factor over the prior."""
        points = self.quoted.values(self.quoted.reference)
        with np.errstate(divide="ignore"):
            return float(np.log(np.exp(self.log_factor(points)).mean()))
