"""The predictive check's values are in the field's own units."""

import healpy as hp
import numpy as np
import pytest
import torch
from toys import statistics_of, vector_fields

from skysieve import figures
from skysieve.checks.predictive import Predictive
from skysieve.geometry import Box, Cuts, Patch, Sphere, Vector
from skysieve.geometry.pixels import Pixels

UNITS = np.array([3e13, 2e-9])


def measured(geometry, x, rng):
    """The labels and values (n, m) of the powers, or entries, of fields x (n, 2, ...)."""
    statistics = statistics_of(Cuts(geometry, 2, {}, None, True)).fixed
    statistics.preprocessing.fit(statistics.alike(x, rng), 1e-15)
    columns = np.flatnonzero([s.name in ("power", "entry") for s in statistics.labels])
    values = statistics(torch.from_numpy(x)).numpy()[:, columns]
    return [statistics.labels[i] for i in columns], statistics.in_field_units(values, columns)


def fft_variances(x, pixel, labels):
    """Shape (n, m): each band's variance in unmasked square maps."""
    axis = 2 * np.pi * np.fft.fftfreq(x.shape[-1], pixel)
    q, power = (
        np.hypot(axis[:, None], axis) * (1 + 1e-9),
        np.abs(np.fft.fft2(x, norm="forward")) ** 2,
    )
    bands = [(q > s.band[0]) & (q < s.band[1]) for s in labels]
    return np.transpose(
        [power[:, *s.channels, b].sum(1) for s, b in zip(labels, bands, strict=True)]
    )


def test_a_boxs_power_is_the_variance_in_its_band(rng):
    x = UNITS[:, None, None] * np.exp(rng.standard_normal((3, 2, 32, 32)))
    labels, values = measured(Box(32, 100.0), x, rng)
    np.testing.assert_allclose(np.exp(values), fft_variances(x, 100 / 32, labels), rtol=1e-6)


def test_a_patchs_power_is_not_diluted_by_its_mask(rng):
    x, mask = UNITS[:, None, None] * rng.standard_normal((40, 2, 48, 48)), np.ones((48, 48), bool)
    mask[:20, :24] = False
    labels, values = measured(Patch(mask, 2.0), x * mask, rng)
    # The padded grid has other modes, so sum the bands from the top down.
    ours, exact = np.exp(values).mean(0), fft_variances(x, np.radians(2 / 60), labels).mean(0)
    for channel in (0, 1):
        own = np.array([s.channels == (channel,) for s in labels])
        ratio = ours[own][::-1].cumsum() / exact[own][::-1].cumsum()
        np.testing.assert_allclose(ratio, 1, atol=0.1)


@pytest.mark.parametrize(("observed", "tolerance"), [(3072, 0.02), (1000, 0.15)])
def test_a_spheres_power_is_healpys(observed, tolerance, rng):
    x = UNITS[:, None] * rng.standard_normal((24, 2, 3072))
    labels, values = measured(Sphere(Pixels(16, np.arange(observed))), x[..., :observed], rng)
    cl = np.mean([[hp.anafast(hp.reorder(m, n2r=True), iter=0) for m in sky] for sky in x], 0)
    ell = np.arange(48)
    variances = (2 * ell + 1) / (4 * np.pi) * cl * (ell > 0)
    for s, ours in zip(labels, np.exp(values).mean(0), strict=True):
        low, high = np.floor(s.band)
        if low >= 8 or observed == 3072:  # a mask mixes the lowest multipoles
            exact = variances[*s.channels, (ell >= low) & (ell < high)].sum()
            assert ours == pytest.approx(exact, rel=tolerance, abs=0)


def test_a_vectors_entries_are_its_own_until_they_are_blinded(rng):
    x = UNITS[:, None] * np.exp(2 * rng.standard_normal((500, 2, 3)))
    labels, values = measured(Vector(3), x, rng)
    np.testing.assert_allclose(values, x.reshape(500, 6), rtol=1e-9)
    band = np.quantile(values, [0.025, 0.5, 0.975], axis=0)
    blind = Predictive(labels, np.ones(6, bool), band[2], band, 0.5, 0.5).blinded()
    np.testing.assert_allclose(blind.predicted.T, [[-1.96, 0, 1.96]] * 6, atol=1e-3)
    np.testing.assert_allclose(blind.observed, 1.96, atol=1e-3)


@pytest.mark.filterwarnings("ignore::skysieve.UntrustedScaleWarning")
def test_a_runs_check_and_figure_are_in_the_fields_units(box_run, vector_run, rng):
    x = np.load(box_run.path.parent / "sky.npy")
    found = box_run.predictive(x, np.inf)
    gas = [s for s in found.labels if s.channels == (0,)]
    exact = fft_variances(x[None], 2 * np.pi / 24, gas)[0]
    _, dots, _ = figures.predicted_spectra(found).axes[0].lines
    k = np.hypot(*np.meshgrid(*[np.fft.fftfreq(24, 1 / 24)] * 2)) + 1e-6
    modes = [k[(k >= max(s.band[0], 0.5)) & (k < s.band[1])] for s in gas]
    area = (2 * np.pi) ** 2
    np.testing.assert_allclose(dots.get_ydata(), exact * area / [*map(len, modes)], rtol=1e-4)
    np.testing.assert_allclose(dots.get_xdata(), [*map(np.mean, modes)], rtol=1e-4)
    for ax in figures.predicted_spectra(found.blinded()).axes:
        assert np.abs(ax.get_ylim()).max() < 10

    entries = vector_fields(np.zeros((1, 2)), rng)[0]
    np.testing.assert_allclose(vector_run.predictive(entries, np.inf).observed, entries, atol=1e-5)
