"""Other experiments' results, as densities of some parameters.

Each serves as that experiment's likelihood, so its own prior stays in it.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from getdist import MCSamples

from skysieve.config.priors import Experiment
from skysieve.errors import InputError, suggest
from skysieve.inference.constraints import unwrapped
from skysieve.inference.fitted import FittedDensity, hard_limits
from skysieve.inference.mixture import Mixture
from skysieve.io.chains import read_chain
from skysieve.io.memory import InMemory
from skysieve.parameters.priors import Prior
from skysieve.parameters.resampling import Resampler
from skysieve.parameters.weights import effective_size
from skysieve.simulations.sources import resolve
from skysieve.store.files import plain
from skysieve.streams import stream

MOST_SAMPLES, SAMPLES_EACH = 20000, 50
"""A chain is thinned to the first. It must be worth the second for each parameter."""

WALL = 100.0
"""Past a chain's hard limit, the log density falls by this for each standard deviation. A sampler
that started there would not find its way back from -inf."""


@dataclass(frozen=True)
class External:
    """A density of the parameters `names`."""

    names: list[str]
    density: FittedDensity
    mean: np.ndarray
    std: np.ndarray

    def stored(self) -> dict[str, Any]:
        parts = vars(self.density.mixture) | vars(self.density) | vars(self)
        return dict(plain({k: x for k, x in parts.items() if k not in ("mixture", "density")}))

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        def arrays(*keys: str) -> list[Any]:
            return [np.array(stored[key], float) for key in keys]

        density = FittedDensity(
            Mixture(*arrays("weights", "means", "roots")), *arrays("limits", "seen")
        )
        return cls(list(stored["names"]), density, *arrays("mean", "std"))

    def points(self, values: Mapping[str, np.ndarray], prior: Prior) -> np.ndarray:
        """Its parameters (m, k) among `values`, a periodic one on the turn nearest its mean."""
        x = np.column_stack([values[name] for name in self.names])
        for i, marginal in enumerate(map(prior.marginals.get, self.names)):
            if marginal and marginal.kind == "periodic":
                period = marginal.b - marginal.a
                x[:, i] -= period * np.round((x[:, i] - self.mean[i]) / period)
        return x

    def log_density(self, x: np.ndarray) -> np.ndarray:
        past = np.abs(x - x.clip(*self.density.limits)) / self.std
        return np.asarray(self.density.log_density(x) - WALL * past.sum(1))


def _gaussian(names: list[str], mean: np.ndarray, covariance: np.ndarray) -> External:
    mixture = Mixture(np.ones(1), mean[None], np.linalg.cholesky(covariance)[None])
    limits = np.outer([-np.inf, np.inf], np.ones(len(names)))
    return External(
        names, FittedDensity(mixture, limits, limits), mean, covariance.diagonal() ** 0.5
    )


def _columns(entry: Experiment, base: Path) -> tuple[dict[str, np.ndarray], np.ndarray]:
    if not isinstance(entry.chain, InMemory):
        return read_chain(resolve(base, str(entry.chain)), entry.burn_in)
    if not isinstance(samples := entry.chain.values, MCSamples):
        raise InputError(f"`chain` must be a path or MCSamples, not {type(samples).__name__}.")
    kept = slice(round((entry.burn_in or 0) * samples.numrows), None)
    names = samples.getParamNames().list()
    return dict(zip(names, samples.samples[kept].T, strict=True)), samples.weights[kept]


def _determines(prior: Prior, names: Sequence[str]) -> bool:
    """Whether one of these parameters is a function of the others."""
    try:
        prior.plane([name for name in names if name in prior.all_names] or prior.names)
    except InputError:
        return True
    return False


def _shared(theirs: Sequence[str], prior: Prior, ours: Sequence[str]) -> dict[str, str]:
    """The parameters of the same name, less any derived one that the earlier ones determine."""

    def folded(name: str) -> str:
        return re.sub(r"[\W_]", "", name).lower()

    # omega_b and Omega_b differ by h^2, so a near match is no match, and must not go unnoticed.
    near = {
        a: b
        for a in ours
        for b in theirs
        if folded(a) == folded(b) and a not in theirs and b not in ours
    }
    if near or not set(ours) & set(theirs):
        example = ", ".join(f'{a} = "{b}"' for a, b in (near or {ours[0]: "..."}).items())
        raise InputError(
            f"The chain's names differ from this run's. Say which are the same quantity, as in "
            f"parameters = {{ {example} }}. The chain has {', '.join(theirs[:30])}."
        )
    shared: dict[str, str] = {}
    for name in (name for name in ours if name in theirs):
        shared |= {} if _determines(prior, [*shared, name]) else {name: name}
    return shared


def _of_chain(entry: Experiment, base: Path, prior: Prior, ours: Sequence[str]) -> External:
    (columns, weights), given = _columns(entry, base), entry.parameters
    names = dict(zip(given, given, strict=True)) if isinstance(given, list) else given
    names = names or _shared(list(columns), prior, ours)
    for name in (name for name in names.values() if name not in columns):
        raise InputError(f"The chain has no parameter {name!r}. {suggest(name, columns)}")
    x = np.column_stack([columns[name] for name in names.values()])
    if not (np.isfinite(x).all() and np.isfinite(weights).all() and (weights >= 0).all()):
        raise InputError("The chain has a value that is not finite, or a negative weight.")
    size = effective_size(weights) if weights.any() else 0
    if size < SAMPLES_EACH * len(names):
        raise InputError(
            f"The chain is worth {size:.0f} samples, and {len(names)} parameters need "
            f"{SAMPLES_EACH * len(names)}. Give its mean and covariance instead."
        )
    x = x[Resampler(np.arange(len(x)), weights).systematic(min(round(size), MOST_SAMPLES))]
    if not x.std(0).all() or np.linalg.eigvalsh(np.atleast_2d(np.corrcoef(x.T)))[0] < 1e-8:
        raise InputError(
            f"Of {', '.join(names)}, one is constant in the chain, or follows the rest."
        )
    for i, marginal in enumerate(map(prior.marginals.get, names)):
        if marginal and marginal.kind == "periodic":
            x[:, i] = unwrapped(x[:, i] % (marginal.b - marginal.a), *marginal.support)
    limits = np.column_stack([hard_limits(column) for column in x.T])
    ends = np.array([x.min(0), x.max(0)]) + np.outer([-1, 1], np.ptp(x, axis=0)) * np.where(
        np.isfinite(limits), 1 / len(x), 1
    )
    limits = np.where(np.isfinite(limits).any(0), ends, limits)
    return External(
        list(names), FittedDensity.fit(x, limits, stream(0, "chain")), x.mean(0), x.std(0)
    )


def open_external(
    name: str, entry: Experiment, base: Path, prior: Prior, nuisances: Sequence[str]
) -> External:
    """It may constrain what `prior` shows, and the marginalised `nuisances`."""
    ours = [*prior.shown, *nuisances]
    try:
        for given in (given for given in entry.parameters or () if given not in ours):
            raise InputError(f"This run has no parameter {given!r}. {suggest(given, ours)}")
        names = list(entry.parameters or ())
        if len(set(names)) < len(names) or (names and _determines(prior, names)):
            raise InputError(
                f"One of {', '.join(names)} is determined by the others. Leave it out."
            )
        if entry.chain:
            return _of_chain(entry, base, prior, ours)
        return _gaussian(names, np.array(entry.mean), np.array(entry.covariance))
    except InputError as error:
        raise InputError(f"external.{name}: {error}") from None
