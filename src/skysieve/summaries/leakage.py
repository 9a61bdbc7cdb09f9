"""What a mask lets through a cut: it mixes scales, so power above k shows a little below it."""

import math

import numpy as np
import torch
from torch import Tensor

from skysieve.geometry import Flat, Geometry, Sphere
from skysieve.geometry.harmonics import degrees

EXTRA_POWER = 0.2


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
