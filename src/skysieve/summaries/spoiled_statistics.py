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
from skysieve.summaries.measuring import cache_statistics, workers_can_read
from skysieve.summaries.statistics_stage import Statistics
from skysieve.systematics.amplitudes import amplitudes_of, marginalised_twins
from skysieve.systematics.spoiled import SpoiledSimulations


class SpoiledStatistics(Statistics):
    """It measures and standardises as `clean` does, so an observation is measured once for both."""

    def __init__(self, design: Design, clean: Statistics) -> None:
        Stage.__init__(self, design, clean)
        self.clean, self.fixed, self.standardiser = clean, clean.fixed, clean.standardiser
        self.labels, self.needs = clean.labels, clean.needs

    def is_needed(self, job: Job) -> bool:
        return any(amplitude.origin != "listed" for amplitude in amplitudes_of(self.design))

    def settings(self, job: Job) -> list[Any]:
        return [job.simulations.digest]

    def fit(self, job: Job, files: StageFiles) -> Notes:
        simulations, path = job.simulations, files.table("statistics")
        assert isinstance(simulations, SpoiledSimulations)
        # A user's operator may not survive the way to a worker.
        read_here = bool(simulations.own) or not workers_can_read(simulations.clean.fields)
        cache_statistics(path, self.fixed, simulations.fields, job.config.cluster, read_here)
        return {}

    def load(self, files: StageFiles) -> None:
        self.stored = files.read_table("statistics")

    def __call__(self, data: FieldSet) -> np.ndarray:
        return self.of_simulations(data.rows) if data.simulated else self.clean(data)

    def recognise(self, data: FieldSet) -> np.ndarray:
        return self.clean.recognise(data)


class ContaminatedStatistics(SpoiledStatistics):
    """Those of `spoiled`, with the listed contaminations added.

    These have no operator. A simulation gets each as its amplitude times the difference between the
    statistics of two twins, which are picked at random from the fitted half.
    """

    name = "contaminated"

    def __init__(self, spoiled: SpoiledStatistics) -> None:
        super().__init__(spoiled.design, spoiled.clean)
        self.spoiled = spoiled
        self.inputs.append(spoiled)

    def is_needed(self, job: Job) -> bool:
        return True

    def settings(self, job: Job) -> list[Any]:
        twins = [job.contaminations[name].digest() for name in marginalised_twins(self.design)]
        return [job.simulations.theta, self.design.amplitudes, twins]

    def _differences(self, twins: Twins) -> np.ndarray:
        columns = np.arange(len(self.labels))
        after, before = (
            self.standardiser.restore(self.clean(observed.data)[twins.fitted], columns)
            for observed in (twins.contaminated, twins.clean)
        )
        return np.asarray(after - before)

    def fit(self, job: Job, files: StageFiles) -> Notes:
        simulations, terms = job.simulations, []
        assert isinstance(simulations, SpoiledSimulations)
        measured = (self.spoiled if self.spoiled.is_fitted else self.clean).stored
        n, rng = len(simulations.groups), stream(self.design.seed, "twins of the simulations")
        for amplitude, a in simulations.drawn("listed"):
            differences = self._differences(job.contaminations[amplitude.systematic])
            terms.append(
                (a[simulations.boxes], differences, rng.integers(len(differences), size=n))
            )
        with RowWriter(files.table("statistics"), (n, len(self.labels)), "<f8") as writer:
            for start in range(writer.done, n, BLOCK):
                rows = np.arange(start, min(start + BLOCK, n))
                added = sum(a[rows, None] * each[picks[rows]] for a, each, picks in terms)
                writer.append(measured[rows % len(measured)] + added)
        return {}
