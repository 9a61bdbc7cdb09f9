"""Lognormal shells and their projection, against GLASS, pyccl and healpy."""

import healpy as hp
import numpy as np
import pytest
from glass import grf
from survey_theory import deviations, measured, predicted
from surveys import DES, QUICK, model_of

from skysieve import InputError
from skysieve.geometry.harmonics import pixel_window
from skysieve.survey import des_y3, lognormal
from skysieve.survey.cosmology import Cosmology, baryon_suppression
from skysieve.survey.redshifts import Z, mean_evolution, mean_redshift, normalised, shifted
from skysieve.survey.shells import boundaries, kernels, shell_weights

POINT = {"Omega_m": 0.42, "sigma_8": 0.6, "w": -1.7, "n_s": 1.0, "Omega_b": 0.04, "H0": 70.0}


def test_the_pixel_window_is_what_averaging_does(rng):
    alm = rng.standard_normal((561, 2)) @ [1, 1j]
    fine = hp.alm2map(alm, 256)
    means, points = (hp.anafast(x, lmax=32) for x in (hp.ud_grade(fine, 16), hp.alm2map(alm, 16)))
    np.testing.assert_allclose(np.sqrt(means / points)[2:], pixel_window(16)[2:33], atol=0.012)


def test_gaussian_spectra_are_those_of_glass():
    cl = 0.5 / (5 + np.arange(96)) ** 1.3
    theirs = grf.solve(cl, grf.Lognormal(), pad=192)[0]
    ours = lognormal.gaussian_spectra(cl[:, None])[:, 0]
    assert (ours < 0.9 * cl).any()
    np.testing.assert_allclose(ours, theirs, rtol=2e-3)


def banded(correlation):
    cl = np.zeros((12, 3, 3))
    cl[..., 0], cl[:, 1:, 1] = 1, 0.3
    cl[7, 1, 1], cl[7, 2, 1] = correlation, 0
    return cl


def test_impossible_correlations_are_named_and_only_slight_ones_are_mended():
    root = lognormal.cholesky(banded(1 + 1e-9))
    np.testing.assert_allclose((root**2).sum(2), 1)
    with pytest.warns(UserWarning, match="l = 7, shell 1.*lowered"):
        lognormal.cholesky(banded(1.001))
    with pytest.raises(InputError, match="l = 7, shell 1"):
        lognormal.cholesky(banded(1.2))


def test_the_corner_of_the_prior_with_the_most_correlated_shells(tmp_path):
    corner = {"Omega_m": 0.1, "sigma_8": 1.4, "w": -0.333, "n_s": 0.87, "Omega_b": 0.06, "H0": 64.0}
    model = model_of(tmp_path)
    sky = model.sky(changes=corner)
    assert 1e-4 < sky.lensing[-1].std() < 1e-2
    mild = np.tile([[1.0, 0, 0], [1, 0.4, 0], [1, 0.4, 0.2]], (2, 1, 1))
    mild = np.pad(mild, ((0, 0), (0, 0), (0, lognormal.NEIGHBOURS - 2)))
    np.testing.assert_array_equal(lognormal.tapered(mild), mild)


def test_gaussian_skies_have_their_spectra_and_cosmic_variance():
    cl = np.tile([[1.0, 0, 0], [2, 0.9, 0], [1, 0.5, -0.3]], (12, 1, 1))
    root, streams = lognormal.cholesky(cl), map(np.random.default_rng, range(200))
    skies = np.array([list(lognormal.gaussian_maps(root, 8, rng)) for rng in streams])
    assert len(np.unique(skies[:, 0, 0])) == 200
    found = np.array([hp.anafast(sky.astype(float), lmax=11, pol=False) for sky in skies])
    np.testing.assert_allclose(found[..., 2:].mean((0, 2)), [1, 2, 1, 0.9, 0.5, -0.3], atol=0.05)
    variance = found[:, 0].var(0) * (2 * np.arange(12) + 1) / 2
    assert variance[2:].mean() == pytest.approx(1, abs=0.12)


def test_the_spectra_of_every_map_are_pyccls(tmp_path):
    model, edges = model_of(tmp_path, DES + "baryons = false\n" + QUICK, 64), np.array([20, 40, 64])
    point = model.fiducial | POINT
    theory = predicted(point, *model.survey.redshifts(point), 64, edges, camb=False)
    found = np.mean([measured(model.sky(i, POINT), edges) for i in range(24)], axis=0)
    assert np.abs(deviations(found, theory)).max() < 0.05
    assert (theory[:4, 4:8].diagonal() < 0).all()


def test_photo_z_errors_move_the_mean_and_scale_the_width():
    n = des_y3.redshifts("lens")[2:]
    moved = shifted(n, np.array([0.03, -0.02]), np.array([1.0, 0.8]))
    np.testing.assert_allclose(mean_redshift(moved) - mean_redshift(n), [0.03, -0.02], atol=1e-4)
    widths = [np.trapezoid(x * (Z - mean_redshift(x)[:, None]) ** 2, Z) ** 0.5 for x in (moved, n)]
    np.testing.assert_allclose(np.divide(*widths), [1, 0.8], atol=2e-3)


def test_eq_8_is_the_mean_of_the_power_law():
    flat = normalised(1.0 * (np.abs(Z - 1) < 0.5)[None])
    assert mean_evolution(flat, 2) == pytest.approx((2**2 + 1 / 12) / 1.62**2, rel=1e-3)
    assert mean_evolution(flat, 2, 0.25) == pytest.approx((2**2 + 1 / 48) / 1.62**2, rel=1e-3)


def test_shells_follow_narrow_bins_and_must_span_the_kernels():
    cosmology, none = Cosmology(POINT, "eisenstein_hu"), np.empty((0, len(Z)))
    w = kernels(cosmology, none, normalised(np.exp(-(((Z - 0.5) / 0.02) ** 2) / 2)[None]))
    z = boundaries(w)
    assert (shell_weights(w, z) ** 2 / np.diff(z).T).sum() > 0.985 * np.trapezoid(w[0] ** 2, Z)
    with pytest.raises(InputError, match="leaves out about 50%"):
        shell_weights(w, np.array([[0, 0.5]]))


def test_baryons_act_on_small_scales_and_more_for_heavier_haloes():
    k, z = np.array([0.01, 3.0]), np.array([0.0, 1.0])
    weak, strong, evolving = (baryon_suppression(k, z, *b) for b in ((13, 0), (14.5, 0), (13, 2)))
    assert (strong[:, 0] > 0.999).all() and (strong[:, 1] < weak[:, 1]).all()
    assert evolving[0, 1] == weak[0, 1] and evolving[1, 1] < weak[1, 1] < 1
    assert (baryon_suppression(k, z, 12, 0) == 1).all()
