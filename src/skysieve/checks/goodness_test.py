"""The goodness-of-fit test of the fixed statistics, and its version for each probe alone.

Summaries that were trained for the parameters are blind to much misspecification. These tests see
the rest: they ask whether the statistics are as expected at the inferred parameters.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from skysieve.checks.goodness import GoodnessOfFit, TrainingSet, Twin, names_of_tests
from skysieve.checks.probes import ProbeTests
from skysieve.checks.ranks import probe_tests
from skysieve.checks.test import Test
from skysieve.progress import track
from skysieve.simulations.field_set import FieldSet
from skysieve.simulations.observations import Twins
from skysieve.stage import Job
from skysieve.store.stage_files import StageFiles


class _ResidualTest(Test):
    @staticmethod
    def _to_detect(job: Job) -> list[Twins]:
        listed = job.config.contaminations
        return [twins for name, twins in job.contaminations.items() if listed[name].looked_for]

    def settings(self, job: Job) -> list[Any]:
        return [*super().settings(job), [twins.digest() for twins in self._to_detect(job)]]

    def training_set(self, job: Job) -> tuple[FieldSet, TrainingSet]:
        simulations, statistics = job.simulations, self.statistics
        data = statistics.training_set(simulations)
        truth = self.design.prior.standardise(simulations.theta[data.rows])
        units, points = statistics.standardiser.std.numpy(), len(np.unique(truth, axis=0))
        groups = simulations.groups[data.rows]
        return data, TrainingSet(
            statistics.labels, units, statistics(data), truth, groups, 0, points
        )

    def twins(self, job: Job, estimate: Callable[[FieldSet], np.ndarray]) -> list[Twin]:
        """For each contamination to detect, the half of its twins that a filter is fitted on."""
        found = []
        for twins in self._to_detect(job):
            both: tuple[FieldSet, ...] = twins.contaminated.data, twins.clean.data
            both = tuple(data.for_member(job.simulations.member) for data in both)
            z, u = (np.array([*map(f, both)])[:, twins.fitted] for f in (self.statistics, estimate))
            found.append((z, u))
        return found


class GoodnessOfFitTest(_ResidualTest):
    """It has a column for each family of statistics, and chi-squared tests of them all."""

    name = "goodness"
    at_rungs: list[GoodnessOfFit]

    def fit(self, job: Job, files: StageFiles) -> None:
        data, training = self.training_set(job)
        u, twins = (
            self.compressor.for_residuals(data),
            self.twins(job, self.compressor.for_residuals),
        )
        allowed = self.statistics.allowed(self.design.cuts.rungs)
        fits = [
            GoodnessOfFit.fit(training, allowed[j], u[:, j], [(z, x[:, :, j]) for z, x in twins])
            for j in track(range(len(allowed)), "fitting the tests")
        ]
        files.write("goodness", fits)

    def load(self, files: StageFiles) -> None:
        self.at_rungs = files.read("goodness", list[GoodnessOfFit])
        self.columns = names_of_tests(self.statistics.labels, bool(self.at_rungs[0].known))

    def scores(self, data: FieldSet) -> np.ndarray:
        z, u = self.statistics(data), self.compressor.for_residuals(data)
        return np.stack([fit.scores(z, u[:, j]) for j, fit in enumerate(self.at_rungs)], axis=1)


class ProbeTest(_ResidualTest):
    """For several probes: each one alone, and whether they prefer the same parameters."""

    name = "probes"
    tests: ProbeTests

    def is_needed(self, job: Job) -> bool:
        return len(self.design.cuts.probes) > 1

    def estimates(self, data: FieldSet) -> np.ndarray:
        """Each probe's own (n, n_probes, n_scales, d)."""
        return self.compressor.linear.by_probe(self.compressor.linear(data))

    def fit(self, job: Job, files: StageFiles) -> None:
        (data, training), held = self.training_set(job), job.simulations.validation
        allowed = self.statistics.fixed.alone(self.design.cuts)
        validation = (self.statistics(held), self.estimates(held))
        twins = self.twins(job, self.estimates)
        files.write(
            "probes",
            ProbeTests.fit(training, allowed, self.estimates(data), validation, twins=twins),
        )

    def load(self, files: StageFiles) -> None:
        self.tests = files.read("probes", ProbeTests)
        self.columns = probe_tests(self.design.cuts.probes)

    def scores(self, data: FieldSet) -> np.ndarray:
        return self.tests.scores(self.statistics(data), self.estimates(data))
