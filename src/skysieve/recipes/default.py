"""The default recipe. Every other one changes some of its choices."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from skysieve.checks.anomaly import AnomalyStage
from skysieve.checks.calibrator import Calibrator
from skysieve.checks.evidence import EvidenceTest
from skysieve.checks.fault_filters import SyntheticFaultTest
from skysieve.checks.goodness_test import GoodnessOfFitTest, ProbeTest
from skysieve.checks.mask_leak import MaskLeak
from skysieve.checks.replicas import ReplicaPool
from skysieve.checks.selection import CutSelection
from skysieve.checks.test import Test
from skysieve.checks.together import JointGoodnessOfFit, JointScores
from skysieve.checks.validation import ValidationStage
from skysieve.config.analysis import Config
from skysieve.inference.estimator import PosteriorEstimator
from skysieve.inference.nle import NLE
from skysieve.inference.npe_or_nle import NPEorNLE
from skysieve.recipes.model import Model
from skysieve.simulations.design import Design
from skysieve.simulations.sources import Source
from skysieve.simulations.split import Split, split_for_prior
from skysieve.summaries.compressor import Compressor
from skysieve.summaries.hybrid import HybridCompressor
from skysieve.summaries.leakage import MaskCoupling
from skysieve.summaries.linear import LinearCompression
from skysieve.summaries.responses import FaultResponses
from skysieve.summaries.sky_notes import SkyNotesStage
from skysieve.summaries.spoiled_statistics import ContaminatedStatistics, SpoiledStatistics
from skysieve.summaries.statistics import Family, Statistic
from skysieve.summaries.statistics_stage import Statistics
from skysieve.systematics.amplitudes import marginalised_twins, with_amplitudes

BASELINE, MARGINALISED = "baseline_", "systematics_"
"""The prefixes of the stages of the two-point baseline, and of the model with systematics."""


class Recipe:
    """Picks the stages of an analysis.

    Subclass it, and replace its `compressor`, `estimator` or `tests`.

    Example:
        ```python
        class MyRecipe(skysieve.Recipe):
            tests = (*skysieve.Recipe.tests, MyTest)

        skysieve.run("analysis.toml", out="RUN", recipe=MyRecipe)
        ```
    """

    compressor: type[Compressor] = HybridCompressor
    estimator: type[PosteriorEstimator] = NPEorNLE
    tests: Sequence[type[Test]] = (EvidenceTest, GoodnessOfFitTest, ProbeTest, SyntheticFaultTest)
    together: type[JointScores] = JointGoodnessOfFit
    """The verdict on fields of one universe."""
    geometries: Sequence[str] = ("box", "patch", "sphere", "vector")
    has_anomaly_map = True
    marginalises_systematics = True
    """If so, the stages are fitted a second time, on simulations with systematics. Their `design`
    then has the amplitudes after the parameters."""

    def prepare(self, source: Source, config: Config) -> None:
        """Change the simulations' geometry, before anything is built on it."""

    def design(self, design: Design) -> Design:
        """Change or refuse the design that the configuration gives."""
        return design

    def split(self, config: Config, groups: np.ndarray, weights: np.ndarray) -> Split:
        """From each field's simulation, and each simulation's weight under the prior."""
        return split_for_prior(groups, weights, config.seed, 0.1, config.coverage.simulations)

    def baseline(self, coupling: MaskCoupling, main: PosteriorEstimator) -> PosteriorEstimator:
        """The two-point baseline. It takes the same route as `main`, so only the data differ."""
        linear = LinearCompression(coupling.statistics, coupling, is_two_point, BASELINE)
        return NPEorNLE(HybridCompressor(linear, two_point=True), main)

    def build(self, design: Design) -> Model:
        """The stages, not yet fitted. Each is given those that it uses."""
        statistics = Statistics(design)
        shared = MaskCoupling(statistics), FaultResponses(statistics), SkyNotesStage(design)
        model = self._model(statistics, self.tests, *shared)
        if not design.amplitudes:
            return model
        # The evidence sees what moves the inference, which this model allows for.
        tests = [test for test in self.tests if test is not EvidenceTest] or self.tests
        statistics = SpoiledStatistics(with_amplitudes(design), statistics)
        if marginalised_twins(design):
            statistics = ContaminatedStatistics(statistics)
        spoiled = self._model(statistics, tests, *shared)
        return replace(model, marginalised=_beside(replace(spoiled, anomaly=None), model))

    def _model(
        self,
        statistics: Statistics,
        kinds: Sequence[type[Test]],
        coupling: MaskCoupling,
        responses: FaultResponses,
        sky: SkyNotesStage,
    ) -> Model:
        design = statistics.design
        compressor = self.compressor(LinearCompression(statistics, coupling, _chosen(design)))
        estimator, tests = self.estimator(compressor), [kind(compressor) for kind in kinds]
        for test in tests:
            if isinstance(test, SyntheticFaultTest):
                test.use(responses)
        calibrator = Calibrator(tests)
        has_baseline = design.baseline and any(map(is_two_point, statistics.labels))
        baseline = self.baseline(coupling, estimator) if has_baseline else None
        pool = ReplicaPool(calibrator)
        # Only mean scores can take in a test that `JointGoodnessOfFit` does not know.
        together = JointScores if any(test.author for test in tests) else self.together
        return Model(
            design=design,
            estimator=estimator,
            calibrator=calibrator,
            baseline=baseline,
            validation=ValidationStage(estimator, calibrator, baseline),
            selection=CutSelection(estimator, calibrator),
            anomaly=AnomalyStage(compressor) if self.has_anomaly_map else None,
            mask_leak=MaskLeak(estimator),
            sky=sky,
            pool=pool,
            together=together(calibrator, pool),
        )


def _beside(spoiled: Model, plain: Model) -> Model:
    """Name the stages of the model with systematics, and spare it what the plain one has shown."""
    listed = marginalised_twins(plain.design)
    for stage in (stage for stage in spoiled.stages if stage.design is spoiled.design):
        stage.name = MARGINALISED + getattr(stage, "name", "")
        if isinstance(stage, NLE | ValidationStage):
            stage.has_learning_curve = False
        if isinstance(stage, CutSelection):
            stage.fitted_twins = listed
        if isinstance(stage, HybridCompressor):
            # Listed contaminations are in the statistics alone, so the fields would mislead.
            compressor, stage.passes_entries = plain.estimator.compressor, False
            stage.trains_network = lambda: compressor.is_slow and not listed  # noqa: B023
            stage.inputs.append(compressor)
    return spoiled


def is_two_point(label: Statistic) -> bool:
    return label.is_two_point


def _chosen(design: Design) -> Callable[[Statistic], bool]:
    return lambda label: design.statistics != "own" or label.family == Family.OWN
