"""The choice of an observation's cut, and the coverage of posteriors after that choice."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from skysieve.checks.calibrator import CrossConformal
from skysieve.checks.contaminations import search
from skysieve.checks.coverage import Coverage
from skysieve.checks.robustness import Robustness
from skysieve.checks.trust import shifted_together
from skysieve.checks.validation import MOCKS, try_coverage
from skysieve.inference.estimator import PosteriorEstimator
from skysieve.simulations.observations import Observed
from skysieve.simulations.split import FOLDS
from skysieve.stage import Job, Stage
from skysieve.store.stage_files import StageFiles

MAX_JOINT_TRIALS = 8


@dataclass(frozen=True)
class Selection:
    robustness: Robustness | None
    """What the listed contaminations do, and the cut that is robust to them."""
    coverage: Coverage | None
    """Post-selection coverage: each field gets its verdict, then its cut, then its posterior."""
    refused: float
    """The share of faithful fields that get no posterior."""


class CutSelection(Stage):
    name = "safeguards"
    version = 3
    fitted_twins: Sequence[str] = ()
    """The contaminations that the posterior marginalises, and so has seen half the twins of."""
    result: Selection

    def __init__(self, estimator: PosteriorEstimator, calibrator: CrossConformal) -> None:
        super().__init__(estimator.design, estimator, *calibrator.stages)
        self.estimator, self.calibrator = estimator, calibrator

    def settings(self, job: Job) -> list[Any]:
        twins = [[name, *pair.digest()] for name, pair in job.contaminations.items()]
        return [twins, job.config.coverage.parameters, self.design.plane, self.design.derived]

    def default_cut(self, trusted: np.ndarray) -> np.ndarray:
        """The `trusted` scales (n, n_probes), or a cut below them that is robust. All 0 if none."""
        found = self.result.robustness
        return trusted if found is None else found.best_below(trusted, self.design.cuts.ladder)

    def is_robust(self, cut: np.ndarray) -> np.ndarray:
        """Whether each of the cuts (n, n_probes) passes the contaminations."""
        found = self.result.robustness
        return (
            np.ones(len(cut), bool) if found is None else found.allows(cut, self.design.cuts.ladder)
        )

    def for_universe(self, observed: Observed, trusted: np.ndarray) -> np.ndarray:
        """`default_cut` (1, n_probes), for fields together.

        They share a contamination's shift, and their posterior is tighter than one field's. So the
        cuts that pass for one are tried in order of merit. If none holds, it is the first.
        """
        found, first = self.result.robustness, self.default_cut(trusted)
        if found is None or not first.any():
            return first
        others = np.flatnonzero(found.passed & (found.tried <= first).all(1))
        others = found.tried[others[np.argsort(-found.merits[others])]]
        cuts = [first, *(cut[None] for cut in others[:MAX_JOINT_TRIALS] if (cut != first).any())]
        return next(
            (c for c in cuts if not shifted_together(self.estimator, observed, c, found)), first
        )

    def fit(self, job: Job, files: StageFiles) -> None:
        estimator, design, robustness, coverage = self.estimator, self.design, None, None
        if job.contaminations:
            plane = design.prior.index(design.plane)
            robustness = search(
                estimator, self.calibrator, job.contaminations, plane, False, self.fitted_twins
            )
        self.result = Selection(robustness, None, 0.0)
        mocks = self.calibrator.held_out.at_most(MOCKS)
        cut = self.default_cut(self.calibrator.of_held_out(mocks).trusted_scales)
        has_cut = cut.max(1) > 0
        if len(np.unique(mocks.ids[has_cut])) > 1:
            kept, cut = mocks.take(has_cut), cut[has_cut]
            t = estimator.compressor.at(job.simulations.take(kept.rows), cut)
            folds = estimator.compressor.linear.folds_of_rows(kept.rows)
            posteriors = [estimator.out_of_fold(t, cut, design.prior, folds)]
            tested = job.config.coverage.parameters
            fit = estimator.recalibration if job.simulations.ranked_folds == FOLDS else None
            coverage = try_coverage(
                estimator, posteriors, kept, np.array([np.nan]), tested, fit
            ).coverage
        refused = float(np.average(~has_cut, weights=mocks.weights))
        files.write("safeguards", Selection(robustness, coverage, refused))

    def load(self, files: StageFiles) -> None:
        self.result = files.read("safeguards", Selection)
