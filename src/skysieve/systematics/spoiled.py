"""Copies of the simulations, each with systematics whose amplitudes are drawn from their priors."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy.special import ndtr, ndtri
from scipy.stats import qmc

from skysieve.geometry import Geometry
from skysieve.io.fields import Fields
from skysieve.io.views import View
from skysieve.simulations.design import Design
from skysieve.simulations.grouped import place_in_group
from skysieve.simulations.simulations import Parameter, Role, Simulations
from skysieve.simulations.split import Split
from skysieve.streams import stream
from skysieve.systematics.amplitudes import Amplitude, amplitudes_of
from skysieve.systematics.operators import Draw, Systematic, built_in

ENOUGH_FIELDS, MAX_VALUES, MAX_COPIES = 6000, 3 * 10**7, 6
"""Copies are made until there are about that many fields, or that many values in all of them."""

SHARE_SCATTER = 0.7
"""Where a probe has several channels, each one's share of an amplitude is 1 +- this."""


@dataclass(frozen=True)
class _Step:
    """One built-in systematic, for each box."""

    name: str
    amplitudes: np.ndarray
    """(n_boxes, channels)."""
    levels: np.ndarray
    """(n_boxes, n_levels)."""


@dataclass(frozen=True)
class _Spoiler:
    """It makes the fields as they are read, so they take no space."""

    clean: Fields
    geometry: Geometry
    boxes: np.ndarray
    steps: list[_Step]
    own: list[tuple[Systematic, np.ndarray]]
    scatter: np.ndarray
    seed: int

    def _one(self, field: np.ndarray, row: int) -> np.ndarray:
        box, rng, geometry = self.boxes[row], stream(self.seed, "systematics", row), self.geometry
        x, scatter = geometry.tensor(field), geometry.tensor(self.scatter)
        for step in self.steps:
            if step.amplitudes[box].any():
                amplitudes = geometry.tensor(step.amplitudes[box, :, None])
                draw = Draw(geometry, amplitudes, step.levels[box], scatter, rng)
                x = built_in(geometry)[step.name].apply(x, draw)
        field = x.numpy(force=True)
        for systematic, values in self.own:
            field = systematic(field, float(values[box]), rng) if values[box] else field
        return field

    @torch.no_grad()
    def __call__(self, rows: np.ndarray) -> np.ndarray:
        pairs = zip(self.clean.read(rows % len(self.clean)), rows.tolist(), strict=True)
        return np.stack([self._one(field, row) for field, row in pairs])


class SpoiledSimulations(Simulations):
    """Row i is the clean row i modulo their number, and stays in its simulation and its set.

    `design` has the amplitudes among its inferred parameters. The systematics' shapes and the
    channels' shares are nuisance parameters. In the first copy a box's fields share all these, as
    fields together do. In the others each field has its own, which teaches more. Listed
    contaminations are not in the fields: `ContaminatedStatistics` adds them.
    """

    def __init__(self, clean: Simulations, design: Design, own: Sequence[Systematic]) -> None:
        self.clean, self.source, self.design, self.own = clean, clean.source, design, own
        n, self.amplitudes = len(clean.groups), amplitudes_of(design)
        wanted = min(ENOUGH_FIELDS, MAX_VALUES / math.prod(design.field_shape))
        self.copies = int(np.clip(wanted / n + 0.25, 1, MAX_COPIES))
        self.originals, copy = np.tile(np.arange(n), self.copies), np.arange(self.copies).repeat(n)
        self.copy, self.reported = copy, clean.reported
        weights = "equal_weights", "weights", "flat_weights", "nuisance_weights"
        for name in ("groups", "fold", *weights):
            setattr(self, name, getattr(clean, name)[self.originals])
        sets = (np.isin(self.originals, rows) for rows in vars(clean.split).values())
        self.split = Split(*map(np.flatnonzero, sets))
        within = place_in_group(clean.groups)[self.originals] // np.where(copy, 1, design.box_size)
        self.boxes = np.unique(
            np.column_stack([self.groups, copy, within]), axis=0, return_inverse=True
        )[1]
        self._shapes = list[np.ndarray]()
        self.v = np.column_stack([self._normals(f"{a.origin} {a.name}") for a in self.amplitudes])
        """(n_boxes, n_amplitudes) the amplitudes, as unit normals."""
        self.theta = np.hstack([clean.theta[self.originals], self.v[self.boxes]])
        names = dict.fromkeys(a.systematic for a in self.amplitudes if a.origin == "built-in")
        self._steps = [self._step(name) for name in names]
        self._sets = {}

    def _normals(self, name: str) -> np.ndarray:
        """A unit normal for each box, with one in each equal stratum."""
        levels = qmc.LatinHypercube(1, rng=stream(self.design.seed, name)).random(
            self.boxes.max() + 1
        )
        return np.asarray(ndtri(levels[:, 0].clip(1e-9, 1 - 1e-9)))

    def _shape(self) -> np.ndarray:
        self._shapes.append(self._normals(f"shape {len(self._shapes)}"))
        return self._shapes[-1]

    def drawn(self, origin: str) -> list[tuple[Amplitude, np.ndarray]]:
        """The amplitudes of that origin, each with its values (n_boxes,)."""
        pairs = zip(self.amplitudes, self.v.T, strict=True)
        return [
            (amplitude, amplitude.at(v)) for amplitude, v in pairs if amplitude.origin == origin
        ]

    def _step(self, name: str) -> _Step:
        values = np.zeros((len(self.v), self.design.channels))
        for amplitude, a in self.drawn("built-in"):
            for channel in amplitude.channels if amplitude.systematic == name else ():
                share = 1 + SHARE_SCATTER * self._shape() if len(amplitude.channels) > 1 else 1
                values[:, channel] = a * share
        count = built_in(self.design.cuts.geometry)[name].levels
        return _Step(name, values, ndtr(np.column_stack([self._shape() for _ in range(count)])))

    @cached_property
    def fields(self) -> Fields:  # type: ignore[override]
        # Its own geometry, which stays on the host, since fields are read in threads and workers.
        clean, geometry = self.clean.fields, replace(self.design).cuts.geometry
        scatter = np.empty(0)
        if any(step.name == "trend" for step in self._steps):
            scatter = clean.read(self.clean.split.training[:2000]).std(0)
        own = [(s, a) for s, (_, a) in zip(self.own, self.drawn("own"), strict=True)]
        read = _Spoiler(clean, geometry, self.boxes, self._steps, own, scatter, self.design.seed)
        view = View((len(self.groups), *clean.shape), np.dtype(float), read)
        return Fields(view, len(self.groups), clean.shape, clean.source, clean.mask)

    @cached_property
    def digest(self) -> Any:
        """Of the fields. The user's operators count by what they make of one."""
        rng, marks = stream(self.design.seed, "own systematics"), []
        for systematic in self.own:
            x = self.source.field(0).reshape(self.design.field_shape)
            y = systematic(x, systematic.width, rng)
            unit = np.abs(y).max() or 1.0
            marks.append([(y / unit).round(6) + 0.0, f"{unit:.5g}"])
        unlisted = [astuple(a) for a in self.amplitudes if a.origin != "listed"]
        return [self.clean.digest, self.boxes, unlisted, marks]

    @cached_property
    def parameters(self) -> list[Parameter]:
        d, priors = self.clean.theta.shape[1], [*self.design.prior.marginals.values()]
        clean = [replace(p, values=p.values[self.originals]) for p in self.clean.parameters]
        pairs = zip(self.theta.T[d:], priors[d:], strict=True)
        amplitudes = [Parameter(Role.INFERRED, v, prior) for v, prior in pairs]
        shapes = [Parameter(Role.PER_FIELD, shape[self.boxes], None) for shape in self._shapes]
        return [*clean[:d], *amplitudes, *clean[d:], *shapes]

    @property
    def follow_the_prior(self) -> bool:
        return self.clean.follow_the_prior
