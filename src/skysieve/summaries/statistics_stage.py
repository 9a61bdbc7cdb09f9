"""The stage that measures every field's fixed statistics once, and standardises them."""

import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor, nn

from skysieve.errors import InputError
from skysieve.geometry import Cuts, Flat, SmoothedSphere, Sphere, Vector
from skysieve.geometry.vector import MAX_ENTRIES
from skysieve.simulations.design import Design
from skysieve.simulations.field_set import FieldSet
from skysieve.simulations.simulations import Simulations
from skysieve.stage import Job, Notes, Stage
from skysieve.store.files import key_of
from skysieve.store.stage_files import StageFiles
from skysieve.streams import stream
from skysieve.summaries.flat_statistics import FlatStatistics
from skysieve.summaries.measuring import (
    cache_statistics,
    extend_statistics,
    field_marks,
    places_among,
)
from skysieve.summaries.own import WithOwnStatistics, check_same_part, statistics_fingerprint
from skysieve.summaries.preprocessing import Standardiser
from skysieve.summaries.sphere_statistics import SphereStatistics
from skysieve.summaries.statistics import FixedStatistics, VectorStatistics

MAX_MAP_CHANNELS = 32
SIMULATED_ROWS = "simulated rows"
FIT_VALUES = 2**25
"""Closed-form fits see at most this many statistics: rows times columns."""

MARKS, COARSE_MARKS, ROUNDING = 64, 6, 1e-9
"""A field is a simulated one if that many of its statistics, coarsest first, agree so well."""


def builtin_statistics(cuts: Cuts) -> FixedStatistics:
    """Those of the geometry. Fields with more than can be fitted are refused."""
    geometry, channels, ladder = cuts.geometry, cuts.channels, cuts.ladder.tolist()
    if isinstance(geometry, Vector):
        if channels * geometry.shape[0] > MAX_ENTRIES:
            raise InputError(
                f"The vectors have {channels} channels of {geometry.shape[0]} entries; "
                f"the limit is {MAX_ENTRIES} values in all."
            )
        return VectorStatistics(geometry, channels, ladder)
    if channels > MAX_MAP_CHANNELS:
        raise InputError(f"The fields have {channels} channels; the limit is {MAX_MAP_CHANNELS}.")
    if isinstance(geometry, Flat):
        return FlatStatistics(geometry, channels, ladder)
    assert isinstance(geometry, Sphere)
    bands = 32 if isinstance(geometry, SmoothedSphere) else 14
    return SphereStatistics(geometry, channels, ladder, bands)


class Statistics(Stage):
    """Band powers, quantiles, moments and the like, or a vector's entries, and the user's own.

    Calling it on a `FieldSet` gives z (n, p): each statistic at zero mean and unit variance over
    the training set. Simulations and observations pass through this one object.
    """

    name, version = "statistics", 2
    stored: np.ndarray

    def __init__(self, design: Design) -> None:
        super().__init__(design)
        self.fixed = builtin_statistics(design.cuts)
        if design.own.statistics is not None:
            self.fixed = WithOwnStatistics(self.fixed, design.cuts, design.own)
        self.labels = self.fixed.labels
        """What each column of z is."""
        self.needs = self.fixed.needs(design.cuts)
        """(p, n_probes) the least cut under which each column may be used."""
        self.standardiser = Standardiser(len(self.labels))
        self.scaling = nn.ModuleList([self.standardiser, *self.fixed.transforms])

    @cached_property
    def _columns(self) -> list[str]:
        return [
            f"{s.name} of channels {list(s.channels)} from {s.band[0]:.5g} to {s.band[1]:.5g}"
            for s in self.labels
        ]

    @property
    def _definition(self) -> list[Any]:
        design, own = self.design, statistics_fingerprint(self.design.own).astype("f4")
        return [design.geometry, design.cuts.ladder, own, self._columns]

    def settings(self, job: Job) -> list[Any]:
        """Not the parameters or their prior."""
        training = job.simulations.split.training
        return [job.simulations.digest, training, self._definition, self.design.seed]

    def thinned(self, rows: np.ndarray) -> np.ndarray:
        """`rows`, or as many of them as a closed-form fit can take."""
        most = max(4000, FIT_VALUES // len(self.labels))
        return np.sort(stream(self.design.seed, "fitting rows").permutation(rows)[:most])

    def training_set(self, simulations: Simulations) -> FieldSet:
        """Training fields that follow the prior, for the fits of the tests."""
        return simulations.as_prior(
            self.thinned(simulations.inside_prior(simulations.split.training))
        )

    def fit(self, job: Job, files: StageFiles) -> Notes:
        fields, training = job.simulations.fields, job.simulations.split.training
        rng, table = stream(self.design.seed, "preprocessing"), files.table("statistics")
        marks = field_marks(fields, key_of([self._definition, self.design.seed]))
        earlier = files.earlier()
        if (
            earlier
            and (places := places_among(marks, earlier.read("marks", np.ndarray))) is not None
        ):
            # The preprocessing stays too, since the statistics that are kept depend on it.
            earlier.read_weights("scaling", self.scaling)
            kept = earlier.read_table("statistics")
            extend_statistics(table, kept, places, self.fixed, fields, job.config.cluster)
        else:
            self.fixed.fit(fields, rng.permutation(training)[: self.fixed.fitting_fields], rng)
            cache_statistics(table, self.fixed, fields, job.config.cluster)
        files.write("marks", marks)
        values = files.read_table("statistics")[self.thinned(training)]
        self.standardiser.fit(values, float(self.fixed.preprocessing.eps))
        files.write_weights("scaling", self.scaling)
        files.write("part", statistics_fingerprint(self.design.own))
        files.write("examples", self.design.own.examples)
        return {"labels": self._columns}

    def load(self, files: StageFiles) -> None:
        own = statistics_fingerprint(self.design.own)
        check_same_part("statistics", files.read("part", np.ndarray), own)
        if self.notes.get("labels", self._columns) != self._columns:
            raise InputError(
                f"{files.path} holds other statistics than this version of skysieve computes. "
                "Upgrade skysieve, or let `skysieve run` make them again."
            )
        files.read_weights("scaling", self.scaling)
        self.stored = files.read_table("statistics")

    def of_simulations(self, rows: np.ndarray) -> np.ndarray:
        """z (n, p) of the simulated fields in `rows`."""
        return np.asarray(self.standardiser(self.stored[rows]))

    def measure(self, x: Tensor) -> np.ndarray:
        """z (n, p) of raw fields (n, channels, ...)."""
        return np.asarray(self.standardiser(self.fixed(x).numpy(force=True)))

    def __call__(self, data: FieldSet) -> np.ndarray:
        if data.simulated:
            return self.of_simulations(data.rows)
        device = self.design.cuts.geometry.device

        def measure() -> np.ndarray:
            batches = data.fields.batches("measuring fields", data.rows, device)
            return np.concatenate([self.measure(data.fields.tensor(r, device)) for r in batches])

        return data.once(self, measure)

    @cached_property
    def _marks(self) -> tuple[np.ndarray, KDTree]:
        """The columns by which simulations are recognised, and the simulations' values in them."""
        columns = np.lexsort([self.needs.max(1), ~self.standardiser.varies])[:MARKS]
        coarsest = columns[self.allowed(self.design.cuts.rungs[0])[columns]][:COARSE_MARKS]
        # Counts repeat by chance. Where the coarsest do not, no finer scale has a say.
        if len(np.unique(self.stored[:, coarsest], axis=0)) == len(self.stored):
            columns = coarsest
        return columns, KDTree(self.stored[:, columns])

    def recognise(self, data: FieldSet) -> np.ndarray:
        """Which simulated field each one is (n,), or -1.

        Users try a run on its own simulations, and members that trained on them would flatter it.
        """
        if data.simulated:
            return data.rows

        def look_up() -> np.ndarray:
            columns, simulated = self._marks
            values = self.standardiser.restore(self(data)[:, columns], columns)
            distances, rows = simulated.query(values, 2, distance_upper_bound=ROUNDING)
            return np.where(np.isfinite(distances).sum(1) == 1, rows[:, 0], -1)

        return data.once(SIMULATED_ROWS, look_up)

    def allowed(self, cut: np.ndarray) -> np.ndarray:
        """Which statistics (..., p) depend on nothing finer than `cut` (..., n_probes)."""
        return np.asarray((self.needs <= cut[..., None, :]).all(-1))

    def context(self, cut: np.ndarray) -> Tensor:
        """Cuts (n, n_probes) as networks see them: on, uncut, log scale, and levels reached."""
        low, high = self.design.cuts.geometry.scale_range or (1.0, 1.0)
        position = np.log(np.clip(cut, low, high) / low) / (math.log(high / low) or 1.0)
        reached = cut[..., None] >= np.array(self.fixed.levels)
        parts = [np.stack([cut > 0, np.isinf(cut), 2 * position - 0.5], -1), reached]
        return torch.from_numpy(np.concatenate(parts, -1).reshape(len(cut), -1) - 0.5).float()

    @property
    def context_size(self) -> int:
        return self.context(self.design.cuts.rungs).shape[1]

    def preprocessed(self, x: Tensor, cut: np.ndarray) -> Tensor:
        """Raw fields, cut first and Gaussianised after. What the cut removes whole is zero."""
        cuts, transform = self.design.cuts, self.fixed.preprocessing
        k = cuts.geometry.tensor(cut[:, cuts.probe_of_channel])
        g = transform(cuts.geometry.cut(transform.rescale(x), k))
        return torch.where(cuts.geometry.kept(k), g.clamp(-1e3, 1e3), 0).float()
