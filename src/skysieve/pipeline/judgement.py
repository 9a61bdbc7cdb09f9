"""One observation before a trained model: each field alone, or all of them together."""

from contextlib import suppress
from functools import cached_property, lru_cache

import numpy as np

from skysieve.checks.diagnosis import Diagnosis
from skysieve.checks.ranks import Verdict
from skysieve.errors import SamplingError
from skysieve.inference.posterior import Posterior
from skysieve.pipeline.hybrid import Hybrid
from skysieve.pipeline.observations import Observed
from skysieve.pipeline.together import Together
from skysieve.pipeline.trained import Trained
from skysieve.streams import stream

_together = lru_cache(2)(Together)


class Judgement:
    """A result has a row for each field, or one row for fields taken together."""

    def __init__(self, trained: Trained, observed: Observed) -> None:
        self.trained, self.observed = trained, observed
        self.measured = trained.measure(observed.fields)
        self.together = None
        if observed.together:
            assert isinstance(trained, Hybrid)
            self.together = _together(trained)

    @cached_property
    def scores(self) -> np.ndarray:
        """Every test's score (n, n_scales, n_tests) for each field alone."""
        return self.trained.scores(self.measured.z, self.measured.summaries)

    @cached_property
    def verdict(self) -> Verdict:
        if self.together:
            return self.together.verdict(self.measured, self.observed.boxes)
        trained = self.trained
        return trained.calibration.verdict(self.scores, trained.cuts.ladder, trained.tests)

    def posterior(self, cut: np.ndarray) -> Posterior:
        """At any `cut` (n, n_probes)."""
        if self.together:
            return self.together.posterior(self.measured, self.observed.boxes, cut)
        return self.trained.posterior(self.trained.summarise(self.measured, cut), cut)

    def at_rungs(self, rows: np.ndarray, rungs: np.ndarray) -> Posterior:
        """The results in `rows`, each at its own rung."""
        cut = self.trained.cuts.rungs[rungs]
        if self.together:
            return self.posterior(cut)
        return self.trained.posterior(self.measured.summaries[rows, rungs], cut)

    def diagnose(self, row: int) -> Diagnosis:
        prior, rng = self.trained.prior, stream(self.trained.seed, "diagnosis")
        draws = prior.standardise(prior.quantile(rng.random((500, len(prior.names)))))
        if trusted := (self.verdict.scales <= self.verdict.trusted_scale[row]).sum():
            with suppress(SamplingError):
                draws = self.at_rungs(np.array([row]), np.array([trusted - 1])).draw(500, rng)[0]
        if self.together:
            return self.together.diagnose(self.measured, self.observed.boxes, self.verdict, draws)
        return self.trained.diagnose(self.measured, self.verdict, row, draws)
