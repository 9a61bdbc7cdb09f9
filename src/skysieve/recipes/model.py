"""A run's stages, joined: what takes an observation to its verdict, its cut and its posterior."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from skysieve.checks.anomaly import AnomalyStage
from skysieve.checks.calibrator import Calibrator, CrossConformal
from skysieve.checks.diagnosis import Diagnosis
from skysieve.checks.explanation import diagnose
from skysieve.checks.mask_leak import MaskLeak
from skysieve.checks.predictive import Predictive
from skysieve.checks.ranks import Verdict
from skysieve.checks.replicas import ReplicaPool
from skysieve.checks.selection import CutSelection
from skysieve.checks.together import JointScores
from skysieve.checks.trust import doubts, likelihood_doubt, shifted_together
from skysieve.checks.validation import ValidationStage
from skysieve.inference.assumptions import Assumptions, Simulated
from skysieve.inference.estimator import PosteriorEstimator
from skysieve.inference.nle import NLE
from skysieve.parameters.priors import Prior
from skysieve.simulations.design import Design
from skysieve.simulations.observations import Observed
from skysieve.stage import Stage, in_order
from skysieve.streams import stream
from skysieve.summaries.embedding import Networks
from skysieve.summaries.joint import JointCompression
from skysieve.summaries.sky_notes import SkyNotesStage
from skysieve.summaries.spoiled_statistics import SpoiledStatistics


@dataclass(frozen=True)
class Model:
    """An observation has one result for each field, or one in all for fields taken together.

    `row` below picks a result.
    """

    design: Design
    estimator: PosteriorEstimator
    ranks: CrossConformal
    baseline: PosteriorEstimator | None
    validation: ValidationStage
    selection: CutSelection
    anomaly: AnomalyStage | None
    mask_leak: MaskLeak
    sky: SkyNotesStage
    pool: ReplicaPool
    together: JointScores
    marginalised: "Model | None" = None
    """The same model, fitted to simulations with systematics whose amplitudes it infers too."""

    @property
    def calibrator(self) -> Calibrator:
        """The first fold's. One is enough for all but the verdict on single fields."""
        return self.ranks.first

    @property
    def default(self) -> "Model":
        """The model of the default posterior."""
        return self.marginalised or self

    @property
    def has_amplitudes(self) -> bool:
        """Whether it is the model with systematics."""
        return isinstance(self.pool.statistics, SpoiledStatistics)

    @property
    def stages(self) -> list[Stage]:
        """In the order in which they are fitted."""
        # A team's processes leave after the last distributed stage, so those come first.
        last = [self.estimator, *self.ranks.stages, self.anomaly, self.mask_leak, self.validation]
        every = in_order(filter(None, [*last, self.selection, self.sky]))
        every += self.marginalised.stages if self.marginalised else []
        return in_order([*(stage for stage in every if stage.distributed), *every])

    @property
    def networks(self) -> Networks | None:
        return next((s for s in in_order([self.estimator]) if isinstance(s, Networks)), None)

    @property
    def joint(self) -> JointCompression | None:
        found = (s for s in in_order([self.estimator]) if isinstance(s, JointCompression))
        return next((stage for stage in found if stage.is_fitted), None)

    @property
    def simulated(self) -> Simulated:
        """The region in which the estimator was trained."""
        nuisances = {one.name: one.values for one in self.estimator.named_nuisances}
        for stage in in_order([self.estimator]):
            if isinstance(stage, NLE):
                stage.require("a posterior under another prior")
                return Simulated(stage.layout.simulated, nuisances)
        table = self.calibrator.table
        return Simulated(np.unique(self.design.prior.physical(table.u[table.fitted]), axis=0), {})

    @cached_property
    def assumptions(self) -> Assumptions:
        """Those that the run's configuration states."""
        return Assumptions.of(self.design)

    def with_amplitudes(self, prior: Prior) -> Prior:
        """Another `prior` of the parameters, and then the priors of any amplitudes."""
        own = self.design.prior
        return prior.joined({name: own.marginals[name] for name in own.names[len(prior.names) :]})

    def verdict(self, observed: Observed) -> Verdict:
        return self.together(observed) if observed.together else self.ranks(observed.data)

    def default_cut(self, observed: Observed, limits: np.ndarray) -> np.ndarray:
        """Each result's robust cut (n, n_probes), no finer than its `limits`. All 0 if none is."""
        if observed.together:
            return self.selection.for_universe(observed, limits)
        return self.selection.default_cut(limits)

    def doubts(
        self,
        observed: Observed,
        cut: np.ndarray,
        default: bool,
        two_point: bool = False,
        other_prior: bool = False,
    ) -> list[str]:
        """For posteriors at `cut` (n, n_probes), why the run's own checks distrust each, or ""."""
        cuts, robustness = self.design.cuts, self.selection.result.robustness
        procedure = self.selection.result.coverage if default or self.has_amplitudes else None
        usual = self.selection.default_cut(cuts.rungs[-1:])[0] if self.has_amplitudes else None
        reasons = doubts(self.validation.result, procedure, cuts.probes, cut, two_point, usual)
        if reason := likelihood_doubt(self.validation.result, observed.together, other_prior):
            reasons = [first or reason for first in reasons]
        is_joint = observed.together and len(observed.fields) > 1
        if is_joint and robustness and cut.any() and not reasons[0]:
            return [shifted_together(self.estimator, observed, cut, robustness)]
        return reasons

    def draws(
        self, observed: Observed, row: int, cut: np.ndarray, size: int, purpose: str
    ) -> np.ndarray:
        """Standardised parameters (size, d) at `cut` (n_probes,). NaN if the sampler fails."""
        posterior = self.estimator(observed, cut[None], [row])
        return np.asarray(posterior.draw(size, stream(self.design.seed, purpose))[0])

    def diagnose(self, observed: Observed, verdict: Verdict, row: int) -> Diagnosis:
        """A fault drags the estimate, so it is measured at the trusted scales' posterior."""
        draws = self.design.prior.draw(500, stream(self.design.seed, "diagnosis"))
        if (limit := verdict.trusted_scales[row]).any():
            allowed = self.draws(observed, row, limit, len(draws), "diagnosis")
            draws = allowed if np.isfinite(allowed).all() else draws
        if observed.together:
            return self.together.diagnose(observed, verdict, draws)
        return diagnose(self.calibrator, self.anomaly, observed.data, verdict, row, draws)

    def predictive(self, observed: Observed, row: int, cut: np.ndarray) -> Predictive | None:
        """None if the run has no fixed statistics, or if the sampler fails."""
        draws = self.draws(observed, row, cut, 1000, "predictive")
        if np.isnan(draws).any() or not self.pool.statistics.is_fitted:
            return None
        if observed.together:
            return self.pool.predictive(observed.data, observed.boxes, draws, cut)
        return self.pool.predictive(observed.data.take([row]), np.zeros(1), draws, cut)
