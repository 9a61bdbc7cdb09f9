"""The simulations as stages see them: fields, groups, parameters, weights and the split."""

import copy
import math
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, Self

import numpy as np

from skysieve.errors import InputError
from skysieve.io.fields import Fields
from skysieve.parameters.priors import Marginal, Prior
from skysieve.parameters.resampling import Resampler
from skysieve.parameters.weights import (
    effective_size,
    follows_closely,
    levelling_weights,
    prior_weights,
)
from skysieve.simulations.design import Design
from skysieve.simulations.field_set import FieldSet
from skysieve.simulations.grouped import place_in_group
from skysieve.simulations.groups import first_rows, numbered, varies_within
from skysieve.simulations.sources import Source
from skysieve.simulations.split import ENOUGH_RANKED, FOLDS, Split, assign_folds, without_fold
from skysieve.store.run_folder import RunFolder

MAX_RESAMPLED = 20000


class Role(StrEnum):
    INFERRED = "inferred"
    SHARED = "shared"
    """A nuisance parameter with one value for all the fields of a simulation."""
    PER_FIELD = "per field"
    """A nuisance parameter that is drawn again for each field."""


@dataclass(frozen=True)
class Parameter:
    """One column of the simulations' table."""

    role: Role
    values: np.ndarray
    """(n_fields,)."""
    prior: Marginal | None
    """None for a nuisance parameter that is marginalised as it was simulated."""
    name: str = ""


class Simulations:
    """Simulated fields, with their parameters, importance weights and split.

    Arrays have a row for each field. Weights count each simulation once, however many fields it
    has. `split` is given the groups, and each simulation's weight under the stated prior.
    """

    fields: Fields
    """They are there once `fetch` has been called."""
    member: int | None = None
    """The fold that `without` held out, and so the one member of an ensemble that treats every
    field. A test that met other members' summaries would take their differences for a fault."""

    def __init__(
        self, source: Source, design: Design, split: Callable[[np.ndarray, np.ndarray], Split]
    ) -> None:
        self.source, self.design = source, design
        self.groups = source.ids
        """(n_fields,) each field's simulation. Fields of one simulation are not independent."""
        self.boxes = self.groups
        """(n_fields,) which fields may be averaged as one box. It rises with `groups`."""
        self.copy = np.zeros_like(self.groups)
        """(n_fields,) where fields are repeated with other systematics, which repeat each is."""
        sizes = np.bincount(self.groups)
        self.theta = source.parameters[:, : len(design.priors)]
        """(n_fields, d) the inferred parameters, in physical units."""
        self.reported = len(design.priors)
        """How many of those are not the amplitudes of systematics."""
        stated = _weigh(prior_weights, design.prior.joined(source.marginalised), source)
        sets = split(self.groups, np.bincount(self.groups, stated) / sizes)
        relevant = design.frame.contains(self.theta) | (stated > 0)
        self.split = replace(sets, training=sets.training[relevant[sets.training]])
        self.fold = assign_folds(self.groups, design.seed)
        """(n_fields,) member k of a cross-fitted ensemble never trains on fold k."""
        self.equal_weights = 1 / sizes[self.groups]
        self.weights = stated / sizes[self.groups]
        """Importance weights that make the simulations follow the stated prior."""
        self.flat_weights = _weigh(levelling_weights, design.frame, source) / sizes[self.groups]
        self.flat_weights *= relevant
        """Weights that only even out a crowded design. They do not depend on the stated prior."""
        self.nuisance_weights = self.equal_weights * relevant
        """Weights that give the nuisance parameters their stated priors, at any inferred ones."""
        if source.marginalised:
            inferred = _weigh(prior_weights, design.prior, source) + (stated == 0)
            self.nuisance_weights = stated / inferred / sizes[self.groups]
        self._sets: dict[bytes, FieldSet] = {}

    @property
    def is_cross_fitted(self) -> bool:
        """Whether every simulation trains, and each fold calibrates in turn."""
        return not len(self.split.calibration)

    @property
    def ranked_folds(self) -> int:
        """How many calibration sets a sky is ranked in."""
        each = effective_size(np.bincount(self.groups, self.weights)) / FOLDS
        return min(FOLDS, math.ceil(ENOUGH_RANKED / each)) if self.is_cross_fitted else 1

    def without(self, fold: int, any_prior: bool = False) -> Self:
        """The training set split again, with `fold` held out for calibration.

        Its validation set lies inside the stated prior, unless it is to suit `any_prior`.
        """
        weights = np.bincount(self.groups, self.flat_weights if any_prior else self.weights)
        rows, part = self.split.training, copy.copy(self)
        part.split = without_fold(
            rows, self.fold[rows] == fold, self.groups, weights, self.design.seed
        )
        part.member = fold
        return part

    def fetch(self, folder: RunFolder) -> None:
        """Open the fields. Those that the run makes itself are first simulated into `folder`."""
        self.fields = self.source.fields(folder)

    @cached_property
    def digest(self) -> Any:
        """It changes whenever the fields do. Reading it first checks all their values."""
        return self.source.verify()

    @property
    def key(self) -> list[Any]:
        """All that a stage can read here, for hashing."""
        table = [[p.values, p.prior and astuple(p.prior)] for p in self.parameters]
        return [self.digest, table, self.groups, self.weights, *vars(self.split).values()]

    @cached_property
    def parameters(self) -> list[Parameter]:
        """The table's columns: the inferred parameters, and then the nuisance parameters."""
        source, d = self.source, self.theta.shape[1]
        columns = [*source.parameters.T, *source.others.T]
        priors = [*self.design.prior.marginals.values(), *source.marginalised.values()]
        names = dict(enumerate([*source.inferred, *source.marginalised, *source.other_names]))

        def role(i: int) -> Role:
            if i < d:
                return Role.INFERRED
            return Role.PER_FIELD if varies_within(self.groups, columns[i]).any() else Role.SHARED

        return [
            Parameter(role(i), values, priors[i] if i < len(priors) else None, names.get(i, ""))
            for i, values in enumerate(columns)
        ]

    @property
    def follow_the_prior(self) -> bool:
        """Whether they were drawn from the stated prior, so that none needs a weight."""
        prior = self.design.prior
        relevant = self.flat_weights > 0
        unweighted = all(
            np.allclose(w[relevant], self.equal_weights[relevant])
            for w in (self.weights, self.flat_weights)
        )
        first = first_rows(self.groups)
        close = follows_closely(prior, self.theta[first[relevant[first]]])
        return unweighted and close and not prior.is_constrained

    @property
    def nuisances(self) -> list[Parameter]:
        return [parameter for parameter in self.parameters if parameter.role != Role.INFERRED]

    def take(self, rows: np.ndarray) -> FieldSet:
        """The fields in `rows`. Stages that ask for the same rows share what they compute."""
        shared = self._sets.setdefault(rows.tobytes(), FieldSet(self.fields, rows, simulated=True))
        return shared.for_member(self.member)

    def inside_prior(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(rows[self.weights[rows] > 0])

    def as_prior(self, rows: np.ndarray, size: int | None = None) -> FieldSet:
        """The fields in `rows`, repeated or dropped so that they follow the prior unweighted."""
        rows = self.inside_prior(rows)
        size = size or min(len(rows), MAX_RESAMPLED)
        return self.take(Resampler(rows, self.weights[rows]).systematic(size))

    def whole_boxes(self, rows: np.ndarray, most: int) -> np.ndarray:
        """The fields (m, box_size) of up to `most` boxes among `rows`, following the prior."""
        rows, size = self.inside_prior(rows[self.copy[rows] == 0]), self.design.box_size
        rows = rows[np.argsort(self.boxes[rows], kind="stable")]
        ends = np.flatnonzero(place_in_group(self.boxes[rows]) == size - 1)
        each = rows[ends[:, None] + np.arange(1 - size, 1)]
        weights = (self.weights / self.equal_weights)[each[:, 0]]
        return np.asarray(
            each[Resampler(np.arange(len(each)), weights).systematic(min(most, len(each)))]
        )

    @property
    def validation(self) -> FieldSet:
        """The validation set, resampled to the prior."""
        return self.as_prior(self.split.validation)

    @property
    def held_out(self) -> FieldSet:
        """The calibration set, inside the prior. Nothing is fitted on it."""
        return self.take(self.inside_prior(self.split.calibration))

    def counts(self) -> dict[str, Any]:
        """The entries of results.json that describe them."""
        totals, inside = np.bincount(self.groups, self.weights), self.weights > 0
        split = {name: len(np.unique(self.groups[rows])) for name, rows in vars(self.split).items()}
        if self.is_cross_fitted:
            rows = self.split.training
            ranked = np.unique(self.groups[rows[self.fold[rows] < self.ranked_folds]])
            split |= {"validation": split["training"], "calibration": len(ranked)}
        return {
            "n_simulations": len(totals),
            "n_fields": len(self.groups),
            "folds": FOLDS if self.is_cross_fitted else None,
            "n_outside_prior": int((totals == 0).sum()),
            "n_effective": round(effective_size(totals), 1),
            "reweighted": not np.allclose(self.weights[inside], self.equal_weights[inside]),
            "split": split,
        }


def _part(prior: Prior, without: Collection[str]) -> Prior:
    """The prior of the other parameters, under the constraints that name only them."""
    part = prior.changed(constraints={}).without(without)
    for name, text in prior.constraints.items():
        with suppress(InputError):
            part = part.changed(constraints={**part.constraints, name: text})
    return part


def _weigh(
    method: Callable[[Prior, np.ndarray], np.ndarray], prior: Prior, source: Source
) -> np.ndarray:
    """Weights (n_fields,): those of the simulations, times those of each field's own draws."""
    weights = np.ones(len(source.ids))
    redrawn = [name for name in prior.names if name in source.redrawn]
    if shared := [name for name in prior.names if name not in redrawn]:
        part = _part(prior, redrawn) if redrawn else prior
        weights = method(part, source.theta[:, prior.index(shared)])[source.ids]
    if redrawn and not source.redrawn_from_prior:
        values = source.parameters[:, prior.index(redrawn)]
        draws = numbered(source.ids, *values.T)
        weights = weights * method(_part(prior, shared), values[first_rows(draws)])[draws]
        if prior.is_constrained:
            weights = weights * prior.allows(source.parameters[:, : len(prior.names)])
    return weights
