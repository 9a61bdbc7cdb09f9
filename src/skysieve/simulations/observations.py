"""Observations, opened and checked against an analysis's design."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from skysieve.config.analysis import Contaminated, Observation
from skysieve.errors import InputError
from skysieve.io.fields import Fields
from skysieve.io.memory import InMemory, in_memory
from skysieve.io.tables import read_numbers
from skysieve.simulations.copies import DistinctFields, find_originals
from skysieve.simulations.design import Design
from skysieve.simulations.field_set import FieldSet
from skysieve.simulations.sources import Source, open_table, resolve, resolve_files
from skysieve.simulations.split import consecutive_boxes, named_boxes, rows_of

TWINS = 32


@dataclass(frozen=True)
class Observed:
    """Fields, each one's box (n,), and their true parameters (n, d), NaN where unknown."""

    fields: Fields
    boxes: np.ndarray
    truth: np.ndarray | None
    together: bool
    """True for several fields of one universe."""
    mean: bool = False
    """True where the fields' mean summaries stand for one field, as in a forecast."""
    posteriors: dict[Any, Any] = field(default_factory=dict, compare=False)
    """Those of the fields together that have been asked for."""

    @cached_property
    def data(self) -> FieldSet:
        return FieldSet.of(self.fields)

    def __len__(self) -> int:
        """The number of results: one for each field, or one for all together."""
        return 1 if self.together else len(self.fields)


def varies(truth: np.ndarray | None) -> bool:
    """Whether any known parameter differs between the fields."""
    return truth is not None and bool(np.ptp(np.nan_to_num(truth), axis=0).any())


def _truth(design: Design, fields: Fields, parameters: Any, columns: Any) -> np.ndarray:
    names = design.prior.names
    given = parameters.values if isinstance(parameters, InMemory) else parameters
    if columns or isinstance(given, str | Path) or hasattr(given, "keys"):
        source = given if isinstance(given, str | Path) else InMemory("parameters", given)
        table = open_table(
            resolve(Path(), source) if isinstance(source, InMemory) else Path(source),
            names,
            columns,
        )
        truth: np.ndarray = table.values[rows_of(fields, table)]
        return truth
    values = np.atleast_2d(in_memory(parameters))
    if values.shape[1:] == (len(design.prior.columns),):  # with any constant columns
        values = values[:, [*map(design.prior.columns.index, names)]]
    fits = values.shape[1:] == (len(names),) and len(values) and len(fields) % len(values) == 0
    if not fits or values.dtype.kind not in "fiu" or np.isinf(values).any():
        raise InputError(
            f"The true parameters must be numbers in the columns {names}, with a row for each of "
            f"the {len(fields)} fields or for each simulation, not {values.shape}."
        )
    return values.astype(float).repeat(len(fields) // len(values), axis=0)


def observe(
    design: Design,
    fields: Any,
    parameters: Any = None,
    together: bool = False,
    groups: Any = None,
    columns: list[str] | None = None,
) -> Observed:
    """`parameters` and `groups` are arrays or paths."""
    opened = design.open(fields)
    together = together and len(opened) > 1
    truth = None if parameters is None else _truth(design, opened, parameters, columns)
    groups = groups.values if isinstance(groups, InMemory) else groups
    if groups is None:
        boxes = consecutive_boxes(len(opened), design.box_size, _known(truth))
    else:
        labels = read_numbers(Path(groups)) if isinstance(groups, str | Path) else groups
        if isinstance(groups, str | Path) and (labels % 1).any():
            raise InputError(f"{groups} must hold one whole number for each field.")
        boxes = named_boxes(labels, len(opened))
    rows = np.arange(len(opened))
    originals = rows if isinstance(opened, DistinctFields) else find_originals(opened, rows)
    copies = np.flatnonzero(originals != rows)
    if together and len(copies):
        raise InputError(
            f"{opened.source}: field {copies[0]} is a copy of field {originals[copies[0]]}, and "
            "together they would count twice. Remove the copies."
        )
    if together and varies(truth):
        raise InputError(
            f"The fields of {opened.source} have different true parameters, so they are not one "
            "universe. Leave `together` out."
        )
    return Observed(opened, boxes[originals], truth, together)


@dataclass(frozen=True)
class Twins:
    """Mocks with a known systematic, and the same mocks without it."""

    contaminated: Observed
    clean: Observed

    @classmethod
    def open(cls, design: Design, fields: Any, reference: Any, groups: Any = None) -> "Twins":
        contaminated, clean = (observe(design, x, groups=groups) for x in (fields, reference))
        a, b = contaminated.fields, clean.fields
        if len(a) != len(b):
            raise InputError(
                f"{a.source} has {len(a)} fields, and its reference {b.source} has {len(b)}. Each "
                "contaminated mock needs its clean twin, in the same order."
            )
        return cls(contaminated, clean)

    @classmethod
    def listed(cls, design: Design, entry: Contaminated, source: Source, base: Path) -> "Twins":
        if entry.mock:
            return cls.open(design, *source.twins(entry.mock, entry.n or TWINS))
        places = (entry.fields, entry.reference, entry.groups)
        twins = cls.open(
            design, *(resolve_files(base, place) if place else None for place in places)
        )
        if entry.looked_for and twins.fitted.all():
            raise InputError(f"`detect` needs mocks of two or more boxes in {entry.fields}.")
        return twins

    @property
    def fitted(self) -> np.ndarray:
        """Which mocks a filter may be fitted on. The others measure what it detects."""
        return np.asarray(np.unique(self.clean.boxes, return_inverse=True)[1] % 2 == 0)

    def digest(self) -> list[Any]:
        return [self.contaminated.fields.verify(), self.clean.fields.verify(), self.clean.boxes]


def _known(truth: np.ndarray | None) -> np.ndarray | None:
    return None if truth is None else np.nan_to_num(truth)


def open_observation(design: Design, entry: Observation, source: Source, base: Path) -> Observed:
    if entry.fields is None:
        fields, truth, boxes = source.observation(entry)
        return observe(design, fields, truth, entry.together, boxes)
    path, parameters, groups = (
        resolve_files(base, place) if place else None
        for place in (entry.fields, entry.parameters, entry.groups)
    )
    return observe(design, path, parameters, entry.together, groups, entry.columns)
