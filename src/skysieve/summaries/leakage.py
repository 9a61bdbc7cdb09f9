"""What a mask lets through a cut: it mixes scales, so power above k shows a little below it."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skysieve.geometry import Flat, Geometry, Sphere
from skysieve.geometry.harmonics import degrees
from skysieve.io.fields import Fields
from skysieve.progress import track
from skysieve.simulations.design import Design
from skysieve.simulations.field_set import FieldSet
from skysieve.stage import Job, Stage
from skysieve.store.stage_files import StageFiles
from skysieve.streams import stream
from skysieve.summaries.statistics_stage import Statistics

EXTRA_POWER, LEAK_FIELDS = 0.2, 16


def with_extra_power(geometry: Geometry, x: Tensor, k: float, rng: np.random.Generator) -> Tensor:
    """Fields (2 n, ...): x plus, and then minus, noise with 20% of its power above k.

    The noise is added before the mask. A pair's mean leaves the systematic part of its effect.
    """
    if isinstance(geometry, Sphere):
        noise = geometry.tensor(_on_the_sphere(geometry, x.numpy(force=True), k, rng))
    else:
        assert isinstance(geometry, Flat)
        noise = _on_a_patch(geometry, x, k, rng)
    return torch.cat([x + noise, x - noise])


def _on_the_sphere(sphere: Sphere, x: np.ndarray, k: float, rng: np.random.Generator) -> np.ndarray:
    """Each field's own modes, under new phases that its channels share: cross-spectra rise too."""
    rings, ell, noise = sphere.pixels.rings, degrees(sphere.lmax), np.zeros(x.shape)
    above = (ell >= sphere.multipoles(k)[:, None]) * math.sqrt(EXTRA_POWER / sphere.pixels.share)
    for out, field in zip(noise, x - x.mean(-1, keepdims=True), strict=True):
        size = np.abs(field).max(1, keepdims=True) + 1e-300
        phases = np.exp(2j * np.pi * rng.random(len(ell)))
        phases[: sphere.lmax + 1] = np.sign(phases[: sphere.lmax + 1].real)  # m = 0
        alm = rings.analyse_each(field / size) * phases * above
        out[:] = size * rings.synthesise_each(alm, sphere.lmax)
    return noise


def _on_a_patch(geometry: Flat, x: Tensor, k: float, rng: np.random.Generator) -> Tensor:
    grid, uncut = geometry.grid, torch.tensor(math.inf)
    observed = geometry.observed(grid, math.inf)
    assert observed is not None
    amplitude = grid.modes(geometry.embed(x, uncut)).abs() * ~grid.below(k)
    # The channels share their phases, as strongly correlated ones would.
    phases = grid.modes(geometry.tensor(rng.standard_normal((len(x), 1, *grid.shape)))).sgn()
    noise = (
        grid.field(amplitude * phases)
        * observed
        * math.sqrt(EXTRA_POWER / observed.double().mean())
    )
    return geometry.extract(noise)


def with_more_power(design: Design, data: FieldSet, k: float) -> FieldSet:
    """Antithetic pairs (2 n) of the fields in `data`, with 20% more power above the scale k."""
    geometry, rng = design.cuts.geometry, stream(design.seed, "extra power")
    x = with_extra_power(geometry, data.fields.tensor(data.rows, geometry.device), k, rng)
    return FieldSet.of(Fields.observed(x.numpy(force=True), data.fields.shape, geometry.mask))


class MaskCoupling(Stage):
    """The statistics' mean response (n_levels, p) to more power above each level.

    A mask couples scales. The linear compression is hardened against this response.
    """

    name = "leaks"
    response: np.ndarray | None = None

    def __init__(self, statistics: Statistics) -> None:
        super().__init__(statistics.design, statistics)
        self.statistics = statistics

    def is_needed(self, job: Job) -> bool:
        return self.design.cuts.geometry.leaks

    def settings(self, job: Job) -> list[Any]:
        return []

    def fit(self, job: Job, files: StageFiles) -> None:
        statistics, simulations = self.statistics, job.simulations
        rows = stream(self.design.seed, "leaks").permutation(simulations.split.training)
        data = simulations.take(rows[:LEAK_FIELDS])
        before = statistics(data).mean(0)
        after = [
            statistics(with_more_power(self.design, data, k)).mean(0) if k < np.inf else before
            for k in track(statistics.fixed.levels, "measuring the mask's leak")
        ]
        files.write("leaks", (np.array(after) - before) * statistics.standardiser.varies)

    def load(self, files: StageFiles) -> None:
        self.response = files.read("leaks", np.ndarray)
