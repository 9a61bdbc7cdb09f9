"""The fixed statistics of the simulations with systematics."""

from typing import Any

import numpy as np

from skysieve.simulations.design import Design
from skysieve.simulations.field_set import FieldSet
from skysieve.simulations.observations import Twins
from skysieve.stage import Job, Notes, Stage
from skysieve.store.files import BLOCK, RowWriter
from skysieve.store.stage_files import StageFiles
from skysieve.streams import stream
from skysieve.summaries.measuring import cache_statistics
from skysieve.summaries.statistics_stage import Statistics
from skysieve.systematics.amplitudes import marginalised_twins
from skysieve.systematics.spoiled import SpoiledSimulations


class SpoiledStatistics(Statistics):
    """It measures and standardises as `clean` does, so an observation is measured once for both.

    A listed contamination has no operator. A simulation gets it as its amplitude times the
    difference between the statistics of two twins, picked at random from the fitted half.
    """

    def __init__(self, design: Design, clean: Statistics) -> None:
        Stage.__init__(self, design, clean)
        self.clean, self.fixed, self.standardiser = clean, clean.fixed, clean.standardiser
        self.labels, self.needs = clean.labels, clean.needs

    def _twins(self, job: Job) -> list[Twins]:
        return [job.contaminations[name] for name in marginalised_twins(self.design)]

    def settings(self, job: Job) -> list[Any]:
        twins = [pair.digest() for pair in self._twins(job)]
        return [job.simulations.digest, job.simulations.boxes, twins]

    def _differences(self, twins: Twins) -> np.ndarray:
        columns = np.arange(len(self.labels))
        after, before = (
            self.standardiser.restore(self.clean(observed.data)[twins.fitted], columns)
            for observed in (twins.contaminated, twins.clean)
        )
        return np.asarray(after - before)

    def fit(self, job: Job, files: StageFiles) -> Notes:
        simulations = job.simulations
        assert isinstance(simulations, SpoiledSimulations)
        if not (listed := simulations.drawn("listed")):
            cache_statistics(
                files.table("statistics"), self.fixed, simulations.fields, job.config.cluster
            )
            return {}
        measured, rows = self.clean.stored, simulations.originals
        if len(listed) < len(simulations.amplitudes):
            files.checkpoints.mkdir(parents=True, exist_ok=True)
            path = files.checkpoints / "statistics.npy"
            cache_statistics(path, self.fixed, simulations.fields, job.config.cluster)
            measured, rows = np.load(path, mmap_mode="r"), np.arange(len(rows))
        differences = [self._differences(twins) for twins in self._twins(job)]
        rng = stream(self.design.seed, "twins of the simulations")
        picks = [rng.integers(len(each), size=len(rows)) for each in differences]
        with RowWriter(files.table("statistics"), (len(rows), len(self.labels)), "<f8") as writer:
            for start in range(writer.done, len(rows), BLOCK):
                part = slice(start, start + BLOCK)
                values = measured[rows[part]]
                for (_, a), each, pick in zip(listed, differences, picks, strict=True):
                    values = values + a[simulations.boxes[part], None] * each[pick[part]]
                writer.append(values)
        return {}

    def load(self, files: StageFiles) -> None:
        self.stored = files.read_table("statistics")

    def __call__(self, data: FieldSet) -> np.ndarray:
        return self.of_simulations(data.rows) if data.simulated else self.clean(data)
