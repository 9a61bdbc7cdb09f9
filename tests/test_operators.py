"""The operators that add systematics, and their amplitudes' priors."""

import healpy as hp
import numpy as np
import pytest
import torch
from scipy import stats
from toys import filtered, wavenumbers

from skysieve import InputError, Systematic
from skysieve.geometry import Box, Patch, Sphere, Vector
from skysieve.geometry.pixels import Pixels
from skysieve.systematics.amplitudes import Amplitude
from skysieve.systematics.operators import Draw, built_in
from skysieve.systematics.synthetic import BANDS, SIZE, changes

HOLES = np.random.default_rng(0).random((20, 28)) > 0.1
GEOMETRIES = {
    "box": Box(32, 2 * np.pi),
    "cube": Box(12, 2 * np.pi, 3),
    "patch": Patch(HOLES, 2.0),
    "sphere": Sphere(Pixels(8, np.arange(768))),
    "masked sphere": Sphere(Pixels(8, np.arange(400)), distances=[1000.0, 2000.0]),
    "vector": Vector(12, np.arange(1.0, 13)),
}


def apply(geometry, name, x, amplitudes, level=0.6, mix=0.5):
    amplitudes, x = torch.tensor(amplitudes, dtype=torch.float64)[:, None], torch.tensor(x)
    draw = Draw(
        geometry, amplitudes, np.array([level, mix]), torch.ones_like(x), np.random.default_rng(1)
    )
    return built_in(geometry)[name].apply(x, draw).numpy()


@pytest.mark.parametrize(("form", "spike"), [("either sign", 0.3), ("positive", 0.5)])
def test_a_prior_is_a_spike_and_a_student_t(form, spike, rng):
    a = Amplitude("a", "own", [0], "", 0.2, form).at(rng.standard_normal(40000))
    assert np.mean(a == 0) == pytest.approx(spike, abs=0.01)
    signs = rng.choice([-1, 1], (a != 0).sum()) if form == "positive" else 1
    assert stats.kstest(signs * a[a != 0], stats.t(4, scale=0.2).cdf).pvalue > 0.01
    assert (a.min() == 0) == (form == "positive")


@pytest.mark.parametrize("kind", GEOMETRIES)
@pytest.mark.parametrize("unit", [1e-170, 1e170])
def test_an_operator_ignores_the_unit_and_leaves_other_channels(kind, unit, rng):
    geometry = GEOMETRIES[kind]
    x = np.exp(rng.standard_normal((2, *geometry.shape)))
    seen = np.ones(geometry.shape, bool) if geometry.mask is None else geometry.mask
    for name in built_in(geometry):
        y = apply(geometry, name, x, [0.0, 0.3])
        assert np.allclose(y[0], x[0]) and not np.allclose(y[1], x[1], 1e-3)
        if name != "trend":  # whose unit is the scatter's
            scaled = apply(geometry, name, unit * x, [0.0, 0.3]) / unit
            assert np.allclose(scaled[:, seen], y[:, seen], atol=1e-5)


def test_power_changes_by_its_amplitude_at_nyquist_and_not_on_large_scales(rng):
    x, q = rng.standard_normal((1, 32, 32)), wavenumbers(32)
    ratio = np.abs(
        np.fft.fft2(apply(GEOMETRIES["box"], "power", x, [-0.2], mix=0)) / np.fft.fft2(x)
    )[0]
    assert np.allclose(ratio[q == 16] ** 2, np.exp(-0.2))
    assert np.allclose(ratio[q <= 1], 1, atol=2e-3) and ratio[0, 0] == pytest.approx(1)


def test_power_on_the_sphere_is_as_healpy_measures_it(rng):
    sphere, ell = Sphere(Pixels(16, np.arange(3072))), np.arange(48)
    alm = hp.almxfl(hp.map2alm(rng.standard_normal(3072)), 1.0 * (ell < 30))
    x = hp.alm2map(alm, 16)
    y = hp.reorder(
        apply(sphere, "power", hp.reorder(x, r2n=True)[None], [-0.5], 1.0, 0)[0], n2r=True
    )
    expected = np.exp(-0.5 * ell**2 / (ell**2 + 192**2) * (1 + 4**2))
    assert np.allclose((hp.anafast(y) / hp.anafast(x))[2:30], expected[2:30], atol=0.005)


@pytest.mark.parametrize("offset", [0.0, -1.0])
def test_power_in_the_logarithm_has_the_same_amplitude_and_leaves_the_voids(offset, rng):
    q, box = wavenumbers(64), Box(64, 2 * np.pi)
    x = np.exp(filtered(rng.standard_normal((1, 64, 64)), 6 / np.maximum(q, 1) ** 0.7)) + offset
    raw, log = (apply(box, "power", x, [0.3], mix=mix) for mix in (0, 1))
    fine = [np.log((np.abs(np.fft.fft2(y))[0, q > 16] ** 2).sum()) for y in (x, raw, log)]
    assert fine[2] - fine[0] == pytest.approx(fine[1] - fine[0], rel=0.3)
    assert log.mean() == pytest.approx(x.mean()) and raw.min() < offset < log.min()


@pytest.mark.parametrize("level", [0.1, 0.9])
def test_noise_has_its_amplitude_and_keeps_the_mean(level, rng):
    x = 3 + 2 * rng.standard_normal((1, 32, 32))
    added = apply(GEOMETRIES["box"], "noise", x, [0.25], level) - x
    assert added.std() == pytest.approx(0.25 * x.std()) and abs(added.mean()) < 1e-12


def test_peaks_change_the_skewness_and_hardly_the_variance(rng):
    x = rng.standard_normal((1, 32, 32))
    y = apply(GEOMETRIES["box"], "peaks", x, [0.2], 0.0)
    assert stats.skew(y, None) > stats.skew(x, None) + 0.1
    assert y.std() == pytest.approx(x.std(), rel=0.04) and y.mean() == pytest.approx(x.mean())


def test_a_vector_without_a_range_of_scales_has_none():
    assert not built_in(Vector(5)) and not built_in(Vector(5, np.ones(5)))


@pytest.mark.parametrize("kind", ["box", "cube", "vector"])
def test_the_banks_bands_add_up_to_a_gain(kind, rng):
    x = torch.tensor(rng.standard_normal((3, 2, *GEOMETRIES[kind].shape)))
    each = list(changes(GEOMETRIES[kind], x, rng))
    centred = x if kind == "vector" else x - x.mean(tuple(range(2, x.ndim)), keepdim=True)
    assert torch.allclose(sum(each[:BANDS]), SIZE * centred) and torch.allclose(each[-2], SIZE * x)


@pytest.mark.parametrize(
    ("function", "width", "message"),
    [
        (lambda x, a, rng: x[0], 1, "field's shape"),
        (lambda x, a, rng: x * np.nan, 1, "NaN"),
        (lambda x, a, rng: x, 0, "must be positive"),
        ("x + a", 1, "a function"),
    ],
)
def test_a_faulty_operator_is_refused(function, width, message, rng):
    with pytest.raises(InputError, match=message):
        Systematic("mine", function, width)(np.ones((1, 4)), 0.1, rng)
