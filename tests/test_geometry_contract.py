"""What every geometry promises. A new one needs only an entry in `CASES`."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import healpy as hp
import numpy as np
import pytest
import torch

from skysieve.geometry import Box, Cuts, Geometry, Patch, Sphere, Vector
from skysieve.geometry.pixels import Pixels

NSIDE = 16


@dataclass(frozen=True)
class Case:
    """A geometry, with numpy's or healpy's account of its scales."""

    geometry: Geometry
    k: float
    """A scale in the middle of its range."""
    finer: Callable
    """From (rng, k) to a random field that holds only what a cut at k removes."""
    spectrum: Callable
    """From a field to its power by scale."""
    leak: float = 1e-12
    """The rms that a cut may leave of such a field, over what it leaves of white noise."""
    symmetric: bool = True


def flat(geometry, pixel, k, **more):
    axes = (2 * np.pi * np.fft.fftfreq(n, pixel) for n in geometry.shape)
    q = np.linalg.norm(np.meshgrid(*axes, indexing="ij"), axis=0)
    rings = np.unique(q.round(6).ravel(), return_inverse=True)[1]

    def finer(rng, k):
        return np.fft.ifftn(np.fft.fftn(rng.standard_normal(q.shape)) * (q >= k)).real

    def spectrum(x):
        return np.bincount(rings, np.abs(np.fft.fftn(x).ravel()) ** 2)

    return Case(geometry, k, finer, spectrum, **more)


def patch():
    mask = np.ones((48, 40), bool)
    mask[:8, :6] = mask[20:26, 14:20] = False
    return flat(Patch(mask, 10.0), np.radians(10 / 60), 600.0, leak=0.1)


def sphere(nested, **more):
    ring = hp.nest2ring(NSIDE, nested)

    def finer(rng, k):
        ell = hp.Alm.getlm(2 * NSIDE)[0]
        x = hp.alm2map(rng.standard_normal((len(ell), 2)) @ [1, 1j] * (ell >= k), NSIDE)[ring]
        return x / x.std()

    def spectrum(x):
        return hp.anafast(np.bincount(ring, x, 12 * NSIDE**2), iter=0)

    return Case(Sphere(Pixels(NSIDE, nested)), 16.0, finer, spectrum, **more)


def vector():
    scales = np.array([3.0, 1, 2, 8, 5, 4, 7, 6, 4])

    def finer(rng, k):
        return rng.standard_normal(len(scales)) * (scales > k)

    return Case(Vector(len(scales), scales), 4.0, finer, np.square, symmetric=False)


CAP = np.sort(hp.query_disc(NSIDE, [0.36, 0.48, 0.8], 1.2, nest=True))
CASES = {
    "square": lambda: flat(Box(17, 50.0), 50 / 17, 0.6),
    "cube": lambda: flat(Box(12, 2 * np.pi, 3), np.pi / 6, 4.5),
    "patch": patch,
    "sphere": lambda: sphere(np.arange(12 * NSIDE**2), leak=0.01),
    "masked sphere": lambda: sphere(CAP, leak=0.2, symmetric=False),
    "vector": vector,
}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return CASES[request.param]()


def cut(geometry, x, k):
    """One field, with 0 wherever it holds no data."""
    k = torch.tensor([[k]], dtype=torch.float64)
    return (geometry.cut(torch.tensor(x)[None, None], k) * geometry.kept(k))[0, 0].numpy()


def observed(geometry):
    return np.ones(geometry.shape, bool) if geometry.mask is None else geometry.mask


def test_a_cut_removes_what_is_finer(case, rng):
    geometry = case.geometry
    finer = [cut(geometry, case.finer(rng, case.k), case.k) for _ in range(8)]
    white = [cut(geometry, rng.standard_normal(geometry.shape), case.k) for _ in range(8)]
    assert np.std(finer) < case.leak * np.std(white)
    assert geometry.leaks == (case.leak > 1e-12)


def test_a_cut_is_linear(case, rng):
    x, y = rng.standard_normal((2, *case.geometry.shape))
    a, b, both = (cut(case.geometry, field, case.k) for field in (x, y, 2 * x - 3 * y))
    np.testing.assert_allclose(both, 2 * a - 3 * b, atol=1e-5)


def test_a_cut_keeps_a_constant_and_keeps_a_density_positive(case, rng):
    geometry = case.geometry
    for k in (*geometry.scale_range, case.k):
        kept = np.broadcast_to(geometry.kept(torch.tensor([[k]]))[0, 0], geometry.shape)
        np.testing.assert_allclose(cut(geometry, np.full(kept.shape, 7.0), k)[kept], 7, rtol=1e-6)
        assert cut(geometry, rng.lognormal(0, 2, kept.shape), k)[kept].min() > 0


def test_inf_keeps_the_field_and_0_keeps_nothing(case, rng):
    geometry = case.geometry
    x = rng.standard_normal(geometry.shape)
    np.testing.assert_array_equal(cut(geometry, x, math.inf), x * observed(geometry))
    off = torch.zeros(1, 1, dtype=torch.float64)
    assert not geometry.cut(torch.tensor(x)[None, None], off).any()
    assert not geometry.kept(off).any()


def test_each_field_and_channel_has_its_own_cut(case, rng):
    geometry = case.geometry
    x = torch.tensor(rng.standard_normal((2, 2, *geometry.shape)))
    k = torch.tensor([[case.k, 0], [math.inf, geometry.scale_range[1]]], dtype=torch.float64)
    before = x.clone()
    together = geometry.cut(x, k) * geometry.kept(k)
    assert torch.equal(x, before)
    for i in np.ndindex(2, 2):
        np.testing.assert_allclose(together[i], cut(geometry, x[i].numpy(), k[i].item()), atol=1e-6)


def test_augmentation_keeps_the_histogram_and_spectrum_and_moves_channels_together(case, rng):
    x = rng.standard_normal(case.geometry.shape)
    batch = torch.tensor(np.array([[x, 2 * x]] * 12))
    moved = case.geometry.augment(batch, np.random.default_rng(1))
    assert torch.equal(moved, case.geometry.augment(batch, np.random.default_rng(1)))
    assert torch.equal(moved[:, 1], 2 * moved[:, 0])
    variants = torch.unique(moved[:, 0], dim=0).numpy()
    assert len(variants) > 3 if case.symmetric else torch.equal(moved, batch)
    for y in variants:
        np.testing.assert_array_equal(np.sort(y, None), np.sort(x, None))
        np.testing.assert_allclose(case.spectrum(y), case.spectrum(x), rtol=1e-6)


def test_the_default_ladder_rises_within_the_range_to_inf(case):
    *finite, last = case.geometry.default_ladder()
    low, high = case.geometry.scale_range
    assert low <= finite[0] and finite[-1] <= high and last == math.inf
    assert (np.diff(finite) > 0).all()
    assert Cuts(case.geometry, 1).ladder.tolist() == [*finite, last]


def test_a_picture_shows_observed_values_alone(case, rng):
    x = rng.standard_normal(case.geometry.shape)
    picture = case.geometry.picture(x, math.inf)
    shown = picture[~np.isnan(picture)]
    assert picture.ndim in (1, 2) and np.isin(shown, x[observed(case.geometry)]).all()
    # A cube is shown by one slice.
    assert len(np.unique(shown)) >= observed(case.geometry).sum() / (len(x) if x.ndim == 3 else 1)


def test_a_description_gives_the_scale_with_its_symbol_and_unit(case):
    geometry = case.geometry
    text = geometry.describe(case.k)
    assert text.startswith(geometry.symbol) and f" {case.k:g} {geometry.unit}" in text
    assert geometry.span(1, 2) == f"1 to 2 {geometry.unit}".strip()
