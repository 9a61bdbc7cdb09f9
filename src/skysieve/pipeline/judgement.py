"""One observation before a trained model: each field alone, or all of them together."""

from functools import cached_property, lru_cache

import numpy as np
from torch import Tensor

from skysieve.checks.diagnosis import Diagnosis
from skysieve.checks.predictive import Predictive
from skysieve.checks.ranks import Verdict
from skysieve.checks.together import Together
from skysieve.inference.posterior import Posterior
from skysieve.parameters.priors import Prior
from skysieve.pipeline.hybrid import Hybrid
from skysieve.pipeline.trained import Trained
from skysieve.simulations.observations import Observed
from skysieve.streams import stream

_together = lru_cache(2)(Together)


class Judgement:
    """A result has a row for each field, or one row for fields taken together."""

    def __init__(self, trained: Trained, observed: Observed) -> None:
        self.trained, self.observed = trained, observed
        self.measured = trained.measure(observed.fields)
        self.fields = np.arange(len(observed.fields))
        self._joint: dict[tuple[bytes, Prior, bool], Posterior] = {}

    @property
    def _many(self) -> Together:
        assert isinstance(self.trained, Hybrid)
        return _together(self.trained)

    @cached_property
    def scores(self) -> np.ndarray:
        """Every test's score (n, n_scales, n_tests) for each field alone."""
        return self.trained.scores(self.measured.z, self.measured.summaries)

    @cached_property
    def verdict(self) -> Verdict:
        if self.observed.together:
            return self._many.verdict(self.measured, self.observed.boxes)
        trained = self.trained
        return trained.calibration.verdict(self.scores, trained.cuts.ladder, trained.tests)

    @cached_property
    def cut(self) -> np.ndarray:
        """Each result's default cut (n, n_probes), which is all 0 where there is none."""
        return self.trained.default_cut(self.verdict.trusted_scales)

    def summaries(self, rows: np.ndarray, cut: np.ndarray) -> Tensor:
        """Of the fields in `rows` (n,), each at its own `cut` (n, n_probes)."""
        at_rung = (cut[:, None] == self.trained.cuts.rungs).all(2)
        if at_rung.any(1).all():
            return self.measured.summaries[rows, at_rung.argmax(1)]
        measured = self.measured
        projected = measured.projected[rows]
        return self.trained.summaries(measured.fields, rows, projected, cut[:, None])[:, 0]

    def joint(self, cut: np.ndarray, prior: Prior | None = None, quoted: bool = False) -> Posterior:
        """Of all the fields together, at `cut` (1, n_probes)."""
        assert isinstance(self.trained, Hybrid)
        prior, likelihoods = prior or self.trained.prior, self.trained.likelihoods
        if (
            key := (cut.tobytes(), prior, quoted and bool(self.trained.design.preset))
        ) not in self._joint:
            t = self.summaries(self.fields, cut.repeat(len(self.fields), 0))
            self._joint[key] = likelihoods.together(t, self.observed.boxes, cut, prior, quoted)
        return self._joint[key]

    def posterior(
        self, cut: np.ndarray, rows: np.ndarray, prior: Prior | None = None, quoted: bool = False
    ) -> Posterior:
        """Of the results in `rows` (n,), at `cut` (n, n_probes)."""
        if self.observed.together:
            return self.joint(cut, prior, quoted)
        return self.trained.posterior(self.summaries(rows, cut), cut, prior, quoted)

    def draws(self, row: int, cut: np.ndarray, size: int, purpose: str) -> np.ndarray:
        """One result's u (size, d) at `cut` (n_probes,). NaN if the sampler fails."""
        posterior = self.posterior(cut[None], np.array([row]))
        return np.asarray(posterior.draw(size, stream(self.trained.seed, purpose))[0])

    def diagnose(self, row: int) -> Diagnosis:
        prior, limit = self.trained.prior, self.verdict.trusted_scales[row]
        draws = prior.draw(500, stream(self.trained.seed, "diagnosis"))
        if limit.any():
            allowed = self.draws(row, limit, len(draws), "diagnosis")
            draws = allowed if np.isfinite(allowed).all() else draws
        if self.observed.together:
            return self._many.diagnose(self.measured, self.observed.boxes, self.verdict, draws)
        return self.trained.diagnose(self.measured, self.verdict, row, draws)

    def predictive(self, row: int, cut: np.ndarray) -> Predictive | None:
        """None for a model with no fixed statistics, or if the sampler fails."""
        if not isinstance(self.trained, Hybrid):
            return None
        if np.isnan(draws := self.draws(row, cut, 1000, "predictive")).any():
            return None
        if self.observed.together:
            return self._many.predictive(self.measured.z, self.observed.boxes, draws, cut)
        return self._many.predictive(self.measured.z[[row]], np.zeros(1), draws, cut)
