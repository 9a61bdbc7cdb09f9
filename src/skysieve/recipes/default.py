"""The default recipe. Every other one changes some of its choices."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from string import ascii_lowercase

import numpy as np

from skysieve.checks.anomaly import AnomalyStage
from skysieve.checks.calibrator import Calibrator, CrossConformal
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
from skysieve.simulations.split import FOLDS, Split, no_split, split_for_prior
from skysieve.summaries.compressor import Compressor
from skysieve.summaries.cross_fitted import CrossFittedCompressor
from skysieve.summaries.joint import JointCompression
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

WORTH_SPOILED_FIELDS = 0.05
"""The model with systematics uses the networks, at the cost of making its fields again, if they
lowered the plain model's errors by this share."""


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

    compressor: type[Compressor] = CrossFittedCompressor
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

    @property
    def is_cross_fitted(self) -> bool:
        return self.compressor.is_cross_fitted and self.estimator.is_cross_fitted

    def split(self, config: Config, groups: np.ndarray, weights: np.ndarray) -> Split:
        """From each field's simulation, and each simulation's weight under the prior."""
        if self.is_cross_fitted and not config.coverage.simulations:
            return no_split(groups, weights)
        return split_for_prior(groups, weights, config.seed, 0.1, config.coverage.simulations)

    def baseline(self, coupling: MaskCoupling, main: PosteriorEstimator) -> PosteriorEstimator:
        """The two-point baseline. It takes the same route as `main`, so only the data differ."""
        linear = LinearCompression(coupling.statistics, coupling, is_two_point, BASELINE)
        return NPEorNLE(CrossFittedCompressor(linear, two_point=True), main)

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
        estimator, folds = self.estimator(compressor), range(FOLDS if self.is_cross_fitted else 1)
        ranks = CrossConformal([_calibrator(compressor, kinds, responses, k) for k in folds])
        has_baseline = design.baseline and any(map(is_two_point, statistics.labels))
        baseline = self.baseline(coupling, estimator) if has_baseline else None
        pool = ReplicaPool(ranks.first)
        # Only mean scores can take in a test that `JointGoodnessOfFit` does not know.
        together = (
            JointScores if any(test.author for test in ranks.first.inputs[1:]) else self.together
        )
        return Model(
            design=design,
            estimator=estimator,
            ranks=ranks,
            baseline=baseline,
            validation=ValidationStage(estimator, ranks, baseline),
            selection=CutSelection(estimator, ranks),
            anomaly=AnomalyStage(compressor) if self.has_anomaly_map else None,
            mask_leak=MaskLeak(estimator),
            sky=sky,
            pool=pool,
            together=together(ranks.first, pool),
        )


def _calibrator(
    compressor: Compressor, kinds: Sequence[type[Test]], responses: FaultResponses, fold: int
) -> Calibrator:
    """One fold's, with its own tests. Their names end in the fold's letter, bar the first's."""
    tests = [kind(compressor) for kind in kinds]
    calibrator = Calibrator(tests)
    for stage in (*tests, calibrator):
        stage.fold = fold
        if fold and hasattr(stage, "name"):
            stage.name += f"_fold_{ascii_lowercase[fold]}"
        if isinstance(stage, SyntheticFaultTest):
            stage.use(responses)
    return calibrator


def _beside(spoiled: Model, plain: Model) -> Model:
    """Name the stages of the model with systematics, and spare it what the plain one has shown."""
    listed, compressor = marginalised_twins(plain.design), spoiled.estimator.compressor
    if isinstance(compressor, CrossFittedCompressor):
        # Listed contaminations are in the statistics alone, so the fields would mislead.
        is_misled = bool(listed and plain.design.statistics)
        compressor.use(None)
        if plain.networks and not is_misled:
            compressor.use(
                JointCompression(compressor.linear, plain.networks, None, WORTH_SPOILED_FIELDS)
            )
    for stage in (stage for stage in spoiled.stages if stage.design is spoiled.design):
        stage.name = MARGINALISED + getattr(stage, "name", "")
        if isinstance(stage, NLE | ValidationStage):
            stage.has_learning_curve = False
        if isinstance(stage, CutSelection):
            stage.fitted_twins = listed
    return spoiled


def is_two_point(label: Statistic) -> bool:
    return label.is_two_point


def _chosen(design: Design) -> Callable[[Statistic], bool]:
    return lambda label: design.statistics != "own" or label.family == Family.OWN
