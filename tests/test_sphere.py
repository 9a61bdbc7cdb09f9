"""The sphere's cut, files, statistics and graph, against healpy and identities."""

import math

import gaussian_skies as skies
import healpy as hp
import numpy as np
import pytest
import torch
from astropy.table import Table
from scipy import sparse

from skysieve import InputError
from skysieve.geometry import Cuts, SmoothedSphere, Sphere
from skysieve.geometry.beams import last_multipole, white_noise
from skysieve.geometry.graph import laplacian
from skysieve.geometry.pixels import Pixels
from skysieve.geometry.sphere import FWHM, window
from skysieve.io.skies import Layout, open_skies
from skysieve.simulations.spheres import mean_spectra
from skysieve.summaries.chebyshev_resnet import ChebyshevResNet
from skysieve.summaries.deepsphere import Chebyshev, Graph, PseudoConvolution
from skysieve.summaries.leakage import with_extra_power
from skysieve.summaries.statistics_stage import builtin_statistics
from skysieve.survey import des_y3

NSIDE = 16
WHOLE = Pixels(NSIDE, np.arange(12 * NSIDE**2))
MASK = skies.mask(NSIDE)
PART = Pixels(NSIDE, np.flatnonzero(hp.reorder(MASK, r2n=True)))


def nested(maps):
    return torch.from_numpy(np.asarray(maps)[..., hp.nest2ring(NSIDE, WHOLE.pixels)])


def band(rng, low, high, n=1):
    """RING maps of unit variance with multipoles from `low` up to, but without, `high`."""
    ell = hp.Alm.getlm(high - 1)[0]
    alms = rng.standard_normal((n, len(ell), 2)).view(complex)[..., 0] * (ell >= low)
    maps = np.array([hp.alm2map(alm, NSIDE) for alm in alms])
    return maps / maps.std()


def cut(sphere, x, k):
    return sphere.cut(x[None], torch.tensor([k], dtype=torch.float64).expand(1, len(x)))[0].numpy()


@pytest.mark.parametrize("k", [12, 48, 500])
def test_the_kernel_is_positive_and_nearly_gaussian(k):
    ell = np.arange(k)
    kernel = np.polynomial.legendre.legval(
        np.cos(np.linspace(0, np.pi, 2000)), (2 * ell + 1) * window(k)
    )
    assert kernel.min() > -1e-6 * kernel.max()
    assert np.abs(window(k) - np.exp(-ell * (ell + 1) / (0.305 * (k + 1)) ** 2 / 2)).max() < 0.03


def test_the_cut_is_healpys_filter_and_removes_what_is_finer(rng):
    coarse, fine = band(rng, 1, 16), band(rng, 16, 33)
    theirs = hp.alm2map(hp.almxfl(hp.map2alm(coarse[0], 15, iter=0), window(16)), NSIDE)
    np.testing.assert_allclose(cut(Sphere(WHOLE), nested(coarse), 16), nested([theirs]), atol=1e-5)
    assert cut(Sphere(WHOLE), nested(fine), 16).std() < 2e-3


def test_no_cut_keeps_a_multipole_below_l_min(rng):
    large, small = nested(band(rng, 0, 8)), nested(band(rng, 8, 20))
    for k in (24, math.inf):
        both, one = (cut(Sphere(WHOLE, 8), x, k) for x in (large + small + 5, small))
        assert (both - one).std() < 0.01 < one.std()


def test_a_length_gives_each_channel_the_papers_angle():
    fwhm = np.radians(np.array(des_y3.FWHM[32.0]) / 60)
    sphere = Sphere(Pixels(256, np.arange(50000)), distances=(32 / fwhm).tolist())
    cuts = Cuts(sphere, 4, ladder=["32 Mpc/h", math.inf])
    sigma = 1 / (0.305 * sphere.multipoles(cuts.parse("32 mpc/h")))
    np.testing.assert_allclose(60 * np.degrees(sigma), [55.3, 37.8, 28.9, 24.2], rtol=0.006)
    assert cuts.describe(cuts.ladder[0]).startswith("R = 32 Mpc/h")
    with pytest.raises(InputError, match=r"out of range.* Mpc/h\)"):
        cuts.parse("1 Mpc/h")
    with pytest.raises(InputError, match="needs a sphere whose channels have distances"):
        Cuts(Sphere(WHOLE), 1).parse("32 Mpc/h")


def statistics_of(sphere, channels=2, probes=None):
    statistics = builtin_statistics(Cuts(sphere, channels, probes))
    return statistics, statistics.labels


def test_spectra_are_healpys(rng):
    x = band(rng, 1, 33, 2)
    x[1] += x[0]
    statistics, labels = statistics_of(Sphere(WHOLE))
    values = statistics(nested(x)[None])[0].numpy()
    auto, other, cross = hp.anafast(x[0]), hp.anafast(x[1]), hp.anafast(*x)
    ell, checked = np.arange(48), 0
    for label, value in zip(labels, values, strict=True):
        if label.is_two_point and label.band[1] <= 32 and label.channels != (1,):
            w = (
                (2 * ell + 1)
                / (4 * np.pi)
                * (max(1, int(label.band[0])) <= ell)
                * (ell < int(label.band[1]))
            )
            r = w @ cross / np.sqrt(w @ auto * (w @ other))
            expected = np.log(w @ auto) if label.channels == (0,) else np.arctanh(r)
            assert value == pytest.approx(expected, abs=0.02)
            checked += 1
    assert checked > 10


def test_a_statistic_ignores_finer_scales_and_other_channels(rng):
    sphere = Sphere(WHOLE, distances=[100.0, 200.0])
    (statistics, labels), x = statistics_of(sphere), band(rng, 1, 33, 2)
    scales, first = np.array([[s.scale, s.channels == (0,)] for s in labels]).T

    def change(y):
        return (statistics(nested(x + y)[None]) - statistics(nested(x)[None]))[0].abs()

    louder = change(np.vstack([band(rng, 16, 33), band(rng, 32, 34) / 4]))
    assert louder[scales <= 0.16].max() < 0.05 < 0.5 < louder[scales > 0.16].max()
    assert not change(x * [[0], [1]])[first == 1].any()


def test_peaks_and_third_moments_have_their_signs(rng):
    x = np.exp(0.7 * band(rng, 1, 12)[0])
    statistics, labels = statistics_of(Sphere(WHOLE))
    values = statistics(nested([x, -x])[None])[0].numpy()
    found = {(s.name, s.channels): v for s, v in zip(labels, values, strict=True) if s.scale == 32}
    skew = math.asinh(((x - x.mean()) ** 3).mean() / x.std() ** 3)
    assert found["third moment", (0, 1, 1)] == pytest.approx(skew, rel=0.05)
    assert found["third moment", (0, 0, 1)] == pytest.approx(-skew, rel=0.05)
    assert found["skewness of the field", (0,)] == pytest.approx(skew, rel=0.05)
    peaks, voids = (found[f"count of {name} beyond 2 sigma", (0,)] for name in ("peaks", "voids"))
    assert peaks > 1.1 * voids


def test_extra_power_is_a_fifth_and_only_above_the_cut(rng):
    x = nested(band(rng, 1, 33, 40))[:, None]
    before, after = (
        mean_spectra(WHOLE, y.numpy())[0] for y in (x, with_extra_power(Sphere(WHOLE), x, 16, rng))
    )
    np.testing.assert_allclose(after[1:33] / before[1:33], [1] * 15 + [1.2] * 17, atol=0.02)


def read(fields, pixels=PART, ordering=None, columns=()):
    layout = Layout(2, ordering, ordering, columns, "C", [0.0, 0.0])
    opened = layout.fields(*open_skies(fields), pixels)
    opened.verify()
    return opened.read(np.arange(len(opened)))


@pytest.mark.parametrize("hidden", [hp.UNSEEN, np.nan, 1e6])
def test_one_dipole_saved_in_any_way_reads_the_same(tmp_path, hidden):
    x, _, z = hp.pix2vec(NSIDE, np.arange(12 * NSIDE**2))
    ring = np.where(MASK, [x, z], hidden).astype("f4")
    nest, expected = nested(ring).numpy(), nested(ring)[None, :, PART.pixels]
    hp.write_map(tmp_path / "ring.fits", ring, column_names=["a", "b"], dtype=float)
    hp.write_map(
        tmp_path / "nest.fits.gz", nest[::-1], nest=True, column_names=["B", "A"], dtype=np.float32
    )
    hp.write_map(tmp_path / "part.fits", np.where(MASK, ring, hp.UNSEEN), partial=True)
    for name in ("ring.fits", "nest.fits.gz", "part.fits"):
        np.testing.assert_array_equal(
            read(tmp_path / name, ordering="ring", columns="ab"), expected
        )
    for ordering, whole, mask in (("ring", ring, MASK), ("nested", nest, PART.pixels)):
        for array in (whole, whole.astype(">f8")[None], whole[:, mask]):
            np.testing.assert_array_equal(read(array, ordering=ordering), expected)
    with pytest.raises(InputError, match="does not say how its pixels are ordered"):
        read(ring)


def test_maps_that_do_not_fit_are_refused(tmp_path):
    x = np.ones((2, 12 * NSIDE**2), "f4")
    hp.write_map(tmp_path / "galactic.fits", x, coord="G")
    hp.write_map(tmp_path / "turned.fits", x, extra_header=[("ROT_Z", 1.0)])
    hp.write_map(tmp_path / "small.fits", x[:, :768])
    hp.write_map(tmp_path / "one.fits", x[0])
    hp.write_map(tmp_path / "mixed.fits", x, column_names=["b", "c"])
    hp.write_map(tmp_path / "unseen.fits", np.where(np.arange(x.shape[1]) > 99, x, hp.UNSEEN))
    few = Table(
        {"PIXEL": [1, 2], "a": [0.0, 0], "b": [0.0, 0]}, meta={"NSIDE": 16, "ORDERING": "RING"}
    )
    few.write(tmp_path / "few.fits")
    messages = {
        "galactic": "another frame",
        "turned": "another frame",
        "small": "has nside 8",
        "one": "has the maps",
        "mixed": "has the maps",
        "unseen": "has NaN",
        "few": "lacks one that the mask keeps",
    }
    for name, message in messages.items():
        with pytest.raises(InputError, match=message):
            read(tmp_path / f"{name}.fits", WHOLE, columns="ab")
    with pytest.raises(InputError, match="could be in RING order"):
        Layout(2, "ring", "nested", [], "C", [0, 0]).fields(x, "x", WHOLE)
    hp.write_map(tmp_path / "near.fits", x * [[1], [2]], column_names=["counts1", "KAPPA1"])
    assert read(tmp_path / "near.fits", columns=["kappa_1", "counts_1"])[0, :, 0].tolist() == [2, 1]
    with pytest.raises(InputError, match="2 channel"):
        read(x[:, :100], ordering="ring")


@pytest.mark.parametrize("nside", [1, 2, 4, 8, 16])
def test_each_level_of_the_graph(nside):
    pixels = Pixels(nside, np.arange(min(12 * nside**2, 700)))
    L = laplacian(pixels).toarray()
    spectrum = np.linalg.eigvalsh(L)
    np.testing.assert_allclose(L, L.T, atol=1e-12)
    assert (spectrum[0], spectrum[-1]) == pytest.approx((-1, 1.5 / 1.02 - 1), abs=1e-3)
    # The strongest link is to the nearest pixel, in healpy's own coordinates.
    v = np.transpose(hp.pix2vec(nside, pixels.pixels, nest=True))
    cosines, strongest = v @ v.T - 2 * np.eye(len(v)), (L + 9 * np.eye(len(L))).argmin(1)
    assert (cosines[np.arange(len(v)), strongest] > np.cos(1.6 * hp.nside2resol(nside))).all()
    pooling, x = PseudoConvolution(1, 1), torch.randn(1, 48 * nside**2, 1)
    torch.nn.init.constant_(pooling.weight, 0.25)
    theirs = hp.ud_grade(x[0, :, 0].numpy(), nside, order_in="NEST")
    np.testing.assert_allclose(pooling(x).detach()[0, :, 0], theirs, atol=1e-6)


def test_a_chebyshev_layer_and_its_gradient_are_the_polynomial_of_the_spectrum():
    L = laplacian(Pixels(4, np.arange(100)))
    layer, x = Chebyshev(Graph(sparse.csr_array(L)), 3, 2, 5, True), torch.randn(2, 100, 3)
    spectrum, axes = np.linalg.eigh(L.toarray())
    t = np.einsum("ij,jk,lj->kil", axes, np.polynomial.chebyshev.chebvander(spectrum, 4), axes)
    x.requires_grad_()
    theirs = torch.einsum("kil,nlf,kfo->nio", torch.tensor(t).float(), x, layer.weight) + layer.bias
    torch.testing.assert_close(layer(x), theirs, atol=1e-4, rtol=0)
    gradients = (torch.autograd.grad(y.sin().sum(), [x, layer.weight]) for y in (layer(x), theirs))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=0)


def test_the_presets_network_is_table_3(shared):
    coarse = np.loadtxt(shared / "des/footprint/desy3_rotated_padding_nside16_nest.txt", int)
    network = ChebyshevResNet(Pixels(16, np.sort(coarse)).children(512), list(range(8)), 20)
    assert sum(weight.numel() for weight in network.parameters()) == 6867188
    assert network.padding.nodes == 458752


@pytest.mark.parametrize("sigma", [0.02, 0.05, 0.12, 0.2])
def test_a_beam_is_healpys_in_real_or_harmonic_space(rng, sigma):
    x = band(rng, 1, 33)
    ours = SmoothedSphere(WHOLE, [sigma], [0.0]).smoothed(nested(x)[None])[0].numpy()
    theirs = nested([hp.smoothing(x[0], sigma=sigma, iter=0 if sigma < 0.04 else 3)]).numpy()
    assert (ours - theirs).std() < 0.025 * theirs.std()


def test_the_papers_beams_multipoles_and_noise(rng):
    sigmas = np.radians(np.concatenate(list(des_y3.FWHM.values())) / 60 / FWHM)
    last = [589, 863, 1159, 1382, 133, 195, 255, 305]
    np.testing.assert_allclose([last_multipole(sigma) for sigma in sigmas], last, atol=1)
    sigma, x = 0.1, band(rng, 1, 33, 60)
    raw = mean_spectra(WHOLE, nested(x)[:, None].numpy())[0]
    noise = white_noise(raw, sigma, 0.01, NSIDE)
    sphere = SmoothedSphere(WHOLE, [sigma, 0.0], [noise, 0.0])
    fields = nested(np.stack([x, x], 1))
    smooth = sphere.smoothed(fields).numpy()
    noisy = sphere.cut(fields, None)
    assert torch.equal(noisy[:2], sphere.cut(fields[:2] * torch.tensor([[1], [7]]), None))
    assert not noisy[:, 1].any()
    # The noise meets the smoothed signal where that is down to 1%.
    ell = last_multipole(sigma)
    power = mean_spectra(WHOLE, noisy.numpy() - smooth)[0, ell - 5 : ell + 5].mean()
    assert power == pytest.approx(0.01 * raw[ell], rel=0.1)
