"""How far power above a cut moves the posterior, through a mask or the pixels."""

import numpy as np

from skysieve.inference.estimator import PosteriorEstimator
from skysieve.simulations.field_set import FieldSet
from skysieve.stage import Job, Notes, Stage
from skysieve.store.stage_files import StageFiles
from skysieve.streams import stream
from skysieve.summaries.leakage import LEAK_FIELDS, with_more_power


class MaskLeak(Stage):
    name, fold, version = "mask_leak", 0, 2
    sigmas: list[float] | None = None
    """At each rung, the largest r.m.s. shift of a parameter from 20% more power above it."""

    def __init__(self, estimator: PosteriorEstimator) -> None:
        super().__init__(estimator.design, estimator)
        self.estimator = estimator

    def is_needed(self, job: Job) -> bool:
        return self.design.cuts.geometry.leaks

    def fit(self, job: Job, files: StageFiles) -> Notes:
        compressor, rng = self.estimator.compressor, stream(self.design.seed, "mask shifts")
        held = job.simulations.held_out
        data, sigmas = held.take(rng.permutation(len(held))[:LEAK_FIELDS]), []
        twice = data.take(np.tile(np.arange(len(data)), 2))
        # Measured afresh, since stored statistics may hold contaminations that the fields lack.
        before = compressor.estimates(
            FieldSet(data.fields, data.rows, member=job.simulations.member)
        )
        for j, posterior in enumerate(
            self.estimator.at_rungs(compressor.at_rungs(data), data.rows)
        ):
            changed = with_more_power(self.design, twice, self.design.cuts.ladder[j])
            changed = changed.for_member(job.simulations.member)
            after = compressor.estimates(changed)[:, j].reshape(2, 2, len(data), -1).mean(0)
            shift = (after - before[:, j]) / posterior.draw(200, rng).std(1)
            # The product of two draws of the noise keeps only what they have in common.
            sigmas.append(float(np.sqrt(np.nanmean(shift.prod(0), 0).clip(0)).max()))
        return {"mask_leak_sigmas": sigmas}

    def load(self, files: StageFiles) -> None:
        self.sigmas = self.notes["mask_leak_sigmas"]
