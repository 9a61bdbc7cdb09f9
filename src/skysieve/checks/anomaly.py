"""Where on a field it is unlike the simulations."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from skysieve.checks.ranks import ALPHA
from skysieve.simulations.field_set import FieldSet
from skysieve.stage import Job, Stage
from skysieve.store.stage_files import StageFiles
from skysieve.summaries.compressor import Compressor
from skysieve.summaries.emulator import Emulator
from skysieve.summaries.local import LocalStatistics, SkyCells, local_statistics

FIELDS = 300


@dataclass(frozen=True)
class AnomalyMap:
    """The Mahalanobis distance of each cell's local features, given the inferred parameters.

    Features f have shape (n, n_features, n_cells). The unit is the distance that only 5% of
    faithful fields reach anywhere.
    """

    pattern: np.ndarray
    expectation: Emulator
    whitening: np.ndarray

    @classmethod
    def fit(cls, f: np.ndarray, u: np.ndarray, f_held: np.ndarray, u_held: np.ndarray) -> Self:
        """Fit on training fields with parameters u (n, d), and set the unit on held-out ones."""
        pattern = f.mean(0)  # what edges and uneven depth do to every field
        expectation = Emulator.fit((f - pattern).mean(2), u, len(f))
        r = cls(pattern, expectation, np.empty(0))._residuals(f, u)
        variances, axes = np.linalg.eigh(np.tensordot(r, r, ([0, 2], [0, 2])) / r[:, 0].size)
        whitening = (axes / np.sqrt(variances.clip(0) + 1e-4 * variances.max() + 1e-12)).T
        peaks = cls(pattern, expectation, whitening)(f_held, u_held).max(1)
        return cls(pattern, expectation, whitening / max(np.quantile(peaks, 1 - ALPHA), 1e-12))

    def _residuals(self, f: np.ndarray, u: np.ndarray) -> np.ndarray:
        residuals: np.ndarray = f - self.pattern - self.expectation.mean(u)[..., None]
        return residuals

    def __call__(self, f: np.ndarray, u: np.ndarray) -> np.ndarray:
        """Shape (n, n_cells)."""
        distance: np.ndarray = np.linalg.norm(self.whitening @ self._residuals(f, u), axis=1)
        return distance


class AnomalyStage(Stage):
    """Fits the anomaly map, for the geometries that have local statistics."""

    name, fold = "anomaly", 0
    map: AnomalyMap

    def __init__(self, compressor: Compressor) -> None:
        super().__init__(compressor.design, compressor, compressor.statistics)
        self.compressor = compressor

    @cached_property
    def local(self) -> LocalStatistics | SkyCells | None:
        return local_statistics(self.design.cuts.geometry)

    def is_needed(self, job: Job) -> bool:
        return self.local is not None

    def _arguments(self, data: FieldSet) -> tuple[np.ndarray, np.ndarray]:
        """The local features of the uncut fields, and their parameters at the finest rung."""
        assert self.local is not None
        geometry = self.design.cuts.geometry
        transform = self.compressor.statistics.fixed.preprocessing
        raw = (data.fields.tensor(r, geometry.device) for r in data.fields.batches(None, data.rows))
        uncut = (geometry.cut(x, x.new_full(x.shape[:2], np.inf)) for x in raw)
        features = np.concatenate([self.local(transform(transform.rescale(x))) for x in uncut])
        return features, self.compressor.for_residuals(data)[:, -1]

    def fit(self, job: Job, files: StageFiles) -> None:
        sets = self.compressor.statistics.training_set(job.simulations), job.simulations.validation
        fewer = (s.take(np.unique(np.linspace(0, len(s) - 1, FIELDS).astype(int))) for s in sets)
        files.write("anomaly", [AnomalyMap.fit(*(x for s in fewer for x in self._arguments(s)))])

    def load(self, files: StageFiles) -> None:
        (self.map,) = files.read("anomaly", list[AnomalyMap])

    def __call__(self, data: FieldSet) -> np.ndarray | None:
        """The first field's anomaly map, shaped as one channel, if the run has one."""
        if not self.is_fitted or self.local is None:
            return None
        return self.local.paint(self.map(*self._arguments(data))[0])
