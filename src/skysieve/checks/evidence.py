"""The evidence test: how probable a field's summaries are, over the whole prior.

It follows Akhmetzhanova et al. 2025, section 2.2, and sees what moves the inference. The density is
in closed form, so that fitting it for each fold is cheap.
"""

from dataclasses import dataclass

import numpy as np

from skysieve.checks.goodness import EVIDENCE
from skysieve.checks.probes import Prediction
from skysieve.checks.test import Test
from skysieve.inference.mixture import Mixture
from skysieve.simulations.field_set import FieldSet
from skysieve.stage import Job
from skysieve.store.stage_files import StageFiles
from skysieve.streams import stream

FIELDS, SLOW_FIELDS = 3000, 600
JITTER = 0.03
"""Noise added in the fit, in units of each summary's spread. The summaries outnumber the
parameters, so they lie near a surface, and the density across it would otherwise be unbounded."""

MEMBERS_NOISE = 0.1
"""Added likewise to cross-fitted estimates of products. Where the statistics cannot tell a product,
its estimate is noise of about this size, which differs between the members."""


@dataclass(frozen=True)
class Evidence:
    """p(t) = p(estimates) p(other summaries | estimates): a mixture, times an emulated Gaussian."""

    estimates: Mixture
    others: Prediction | None

    def minus_log_p(self, t: np.ndarray) -> np.ndarray:
        u, others = np.split(t, [self.estimates.means.shape[1]], axis=1)
        given = self.others.minus_log_p(others, u.clip(-8, 8)) if self.others else 0
        return np.asarray(given - self.estimates.log_density(u))


class EvidenceTest(Test):
    """Its score is -log p(t | cut), at each rung."""

    name, columns, version = "evidence", (EVIDENCE,), 2
    at_rungs: list[Evidence]

    def _summaries(self, data: FieldSet) -> np.ndarray:
        """Shape (n_scales, n, size)."""
        t = self.compressor.at_rungs(data)[..., : self.compressor.size]
        return np.asarray(np.nan_to_num(t.swapaxes(0, 1), nan=1e6).clip(-1e6, 1e6), float)

    def fit(self, job: Job, files: StageFiles) -> None:
        data, rng = (
            self.statistics.training_set(job.simulations),
            stream(self.design.seed, "evidence"),
        )
        data = data.take(
            rng.permutation(len(data))[: SLOW_FIELDS if self.compressor.is_slow else FIELDS]
        )
        ids, d, fits = job.simulations.groups[data.rows], len(self.design.priors), []
        floor = (
            MEMBERS_NOISE * self.compressor.is_cross_fitted * (np.arange(self.compressor.size) >= d)
        )
        for t in self._summaries(data):
            noise = (JITTER * t.std(0) + floor + 1e-3) * rng.standard_normal(t.shape)
            u, others = np.split(t + noise, [d], axis=1)
            mixture = Mixture.fit(u, rng)
            fits.append(Evidence(mixture, Prediction.fit(others, u, ids) if others.size else None))
        files.write("evidence", fits)

    def load(self, files: StageFiles) -> None:
        self.at_rungs = files.read("evidence", list[Evidence])

    def scores(self, data: FieldSet) -> np.ndarray:
        return np.transpose([[*map(Evidence.minus_log_p, self.at_rungs, self._summaries(data))]])
