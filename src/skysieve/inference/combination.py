"""An observation's likelihood as a function of named parameters, and its product with the rest."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from skysieve.errors import InputError
from skysieve.inference.assumptions import Assumptions
from skysieve.inference.estimator import PosteriorEstimator
from skysieve.inference.nuisances import NamedNuisance
from skysieve.inference.sampled import LikelihoodPosterior
from skysieve.parameters.priors import Marginal, Prior
from skysieve.simulations.observations import Observed

NORMAL = Marginal("normal", 0.0, 1.0)


@dataclass(frozen=True)
class ObservedLikelihood:
    """The likelihoods of n results. Its columns are the `parameters`, and then the `latent` ones.

    The latter are the systematics' amplitudes and any nuisance parameters, each as a unit normal.
    """

    parameters: list[str]
    latent: list[str]
    named: dict[str, NamedNuisance]
    """By the name that each has in `latent`."""
    each: list[LikelihoodPosterior]
    """One for all the results, or one for each. Their coordinates are physical."""

    @classmethod
    def of(
        cls,
        estimator: PosteriorEstimator,
        observed: Observed,
        cut: np.ndarray,
        rows: Sequence[int],
        parameters: list[str],
        with_nuisances: bool,
    ) -> Self:
        """For the results in `rows` (n,), at `cut` (n, n_probes).

        A single field's nuisance parameters are marginalised already, unless `with_nuisances`.
        """
        estimator.require_other_priors()
        physical = Prior(dict.fromkeys(estimator.design.priors, NORMAL))  # its u is theta itself
        if with_nuisances and not observed.together:
            data = observed.data if observed.mean else observed.data.take(list(rows))
            t = estimator.compressor.at(data, np.broadcast_to(cut, (len(data), cut.shape[1])))
            t = t.mean(0, keepdims=True) if observed.mean else t
            each = [
                estimator.together(s[None], np.zeros(1), k[None], physical)
                for s, k in zip(t, cut, strict=True)
            ]
        else:
            each = [estimator(observed, cut, list(rows), physical)]
        found = [one for one in each if isinstance(one, LikelihoodPosterior)]
        if not found:
            raise InputError(f"{type(estimator).__name__} gives no likelihood, and this needs one.")
        nuisances = [f"nuisance {i}" for i in range(found[0].nuisances)]
        named = {nuisances[one.column]: one for one in estimator.named_nuisances if nuisances}
        return cls(parameters, [*physical.names[len(parameters) :], *nuisances], named, found)

    @property
    def members(self) -> range:
        return range(len(self.each[0].members))

    def __call__(self, rows: np.ndarray, x: np.ndarray, member: int | None = None) -> np.ndarray:
        """log L (m,) of the results in `rows` (m,) at x (m, k): the ensemble's, or a member's."""
        own = [one.log_likelihood if member is None else one.members[member] for one in self.each]
        if len(own) == 1:
            return own[0](rows, x)
        log_l = np.empty(len(x))
        for row in np.unique(rows):
            log_l[rows == row] = own[row](0 * rows[rows == row], x[rows == row])
        return log_l


def marginalised_in(assumptions: Assumptions) -> set[str]:
    """The marginalised parameters that they say anything of."""
    external = (name for one in assumptions.external.values() for name in one.names)
    return {*assumptions.fixed, *assumptions.nuisances, *external} - {*assumptions.prior.shown}


def values_at(
    u: np.ndarray, prior: Prior, likelihood: ObservedLikelihood, assumptions: Assumptions
) -> dict[str, np.ndarray]:
    """Every parameter by name, at points u (m, d) of the `prior` that `combine` samples."""
    values = prior.values(prior.physical(u))
    values |= {name: np.full(len(u), x) for name, x in assumptions.fixed.items()}
    for key, one in likelihood.named.items():
        is_sampled = key in values
        values |= (
            {one.name: one.at(values[key])} if is_sampled else {key: one.normal(values[one.name])}
        )
    return values


def combine(
    likelihood: ObservedLikelihood, assumptions: Assumptions, cut: np.ndarray, seed: int
) -> LikelihoodPosterior:
    """The posterior of the free parameters, followed by all else that is sampled.

    Its evidence is that of the observation and the other experiments together.
    """
    given = {*assumptions.fixed, *assumptions.nuisances}
    told = {key for key, one in likelihood.named.items() if one.name in given}
    latent = {name: NORMAL for name in likelihood.latent if name not in told}
    others = assumptions.nuisances | latent
    if not (others or assumptions.quoted.names):
        others = {"unused": NORMAL}  # a sampler needs something to sample
    prior = assumptions.quoted.joined(others)
    offset = assumptions.log_normalisation if assumptions.derived else 0.0

    def log_likelihood(rows: np.ndarray, u: np.ndarray, member: int | None = None) -> np.ndarray:
        values = values_at(u, prior, likelihood, assumptions)
        x = np.column_stack([values[name] for name in likelihood.parameters + likelihood.latent])
        external = (
            one.log_density(one.points(values, prior)) for one in assumptions.external.values()
        )
        return np.asarray(
            likelihood(rows, x, member) + assumptions.log_factor(values) - offset + sum(external)
        )

    posterior = LikelihoodPosterior(prior, cut, log_likelihood, None, seed)
    posterior.members = [partial(log_likelihood, member=k) for k in likelihood.members]
    return posterior
