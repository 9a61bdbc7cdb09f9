import numpy as np
import pytest
import torch
from scipy import stats
from toys import filtered, statistics_of, wavenumbers

from skysieve.geometry import Box, Cuts, Vector
from skysieve.summaries.flat_statistics import FlatStatistics
from skysieve.summaries.networks import FlatNetwork
from skysieve.summaries.preprocessing import Preprocessing, Standardiser, resolution
from skysieve.summaries.regression import relevance_regression

KINDS = {
    "decades": lambda y: np.exp(3 * y),
    "signed": lambda y: y,
    "half precision": lambda y: y.astype("f2").astype(float),
    "contrast": lambda y: np.exp(y) - 1,
    "offset": lambda y: 1e9 + y,
    "zeros": lambda y: np.where(y > 1, np.exp(6 * y), 0),
    "counts": lambda y: np.floor(np.exp(y)),
}


def fitted(x, rng, ladder=(5.0, np.inf), eps=None):
    statistics = FlatStatistics(Box(x.shape[-1], 2 * np.pi), x.shape[1], ladder)
    statistics.preprocessing.fit(statistics.alike(x, rng), eps or resolution(x.dtype))
    return statistics


def measure(statistics, x):
    return statistics(torch.tensor(x, dtype=torch.float64)).numpy()


@pytest.mark.parametrize("kind", ["decades", "signed", "half precision", "contrast", "offset"])
def test_preprocessing_makes_values_near_gaussian(kind, rng):
    x = KINDS[kind](rng.standard_normal((20000, 1)))
    preprocessing = Preprocessing((1,)).fit(x, resolution(x.dtype))
    g = preprocessing(preprocessing.rescale(torch.tensor(x))).numpy()
    assert stats.kstest(g[:, 0], "norm").statistic < 0.02


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("magnitude", [2.0**-700, 2.0**700])
def test_statistics_are_finite_and_do_not_depend_on_units(kind, magnitude, rng):
    x = KINDS[kind](rng.standard_normal((6, 1, 16, 16)))
    plain, scaled = (measure(fitted(a, np.random.default_rng(0)), a) for a in (x, x * magnitude))
    assert np.isfinite(plain).all()
    np.testing.assert_allclose(scaled, plain, atol=1e-6)


def test_a_constant_entry_is_tolerated_and_a_tiny_one_survives(rng):
    x = np.column_stack([np.full(1000, 0.049), 1e-9 * rng.standard_normal(1000)]).astype("f4")
    x[::2, 0] = np.nextafter(x[::2, 0], np.float32(1))
    stage = statistics_of(Cuts(Vector(2), 1))
    stage.fixed.preprocessing.fit(x.astype(float), resolution(x.dtype))
    values = measure(stage.fixed, x[:, None])
    z = stage.standardiser.fit(values, float(stage.fixed.preprocessing.eps))(values)
    assert not z[:, 0].any()
    assert z[:, 1].std() > 0.9
    moved = stage.standardiser(measure(stage.fixed, np.array([[[0.06, 0.0]]])))
    assert moved[0, 0] > 10


def test_rounding_noise_is_not_a_statistic(rng):
    """Mean-free, band-limited maps give the same statistics in float32 as in float64."""
    q = wavenumbers(32)
    x = filtered(rng.standard_normal((40, 1, 32, 32)), (q > 0) & (q < 8))
    statistics = fitted(x, rng)
    standardiser = Standardiser(len(statistics.labels))
    standardiser.fit(measure(statistics, x), float(statistics.preprocessing.eps))
    exact, rounded = (standardiser(measure(statistics, a)) for a in (x, x.astype("f4")))
    np.testing.assert_allclose(rounded, exact, atol=0.01)


@pytest.mark.parametrize("pixels", [15, 32])
def test_no_statistic_sees_beyond_its_scale_or_channels(pixels, rng):
    x = np.exp(rng.standard_normal((2, 3, pixels, pixels)))
    statistics = fitted(x, rng)
    before = measure(statistics, x)
    scales = np.array([label.scale for label in statistics.labels])
    for k in np.unique(scales)[:-1]:
        after = measure(statistics, filtered(x, np.where(wavenumbers(pixels) > k, -100, 1)))
        np.testing.assert_allclose(after[:, scales <= k], before[:, scales <= k], atol=1e-5)
        assert np.abs(after - before)[:, scales > k].max() > 1
    x[:, 1] *= x[:, 1]
    changed = np.abs(measure(statistics, x) - before).max(0) > 1e-9
    assert changed.any()
    assert not changed[[1 not in label.channels for label in statistics.labels]].any()


@pytest.mark.parametrize("pixels", [15, 16])
def test_band_powers_add_up_to_the_variance(pixels, rng):
    x = rng.standard_normal((3, 1, pixels, pixels))
    statistics = fitted(x, rng)
    power = [label.name == "power" for label in statistics.labels]
    total = np.exp(measure(statistics, x)[:, power]).sum(1)
    np.testing.assert_allclose(total * statistics.preprocessing.unit.item() ** 2, x.var((1, 2, 3)))


def test_statistics_have_the_squares_symmetries(rng):
    x = rng.standard_normal((2, 2, 16, 16))
    statistics = fitted(x, rng)
    scalar = [label.family != "isotropy" for label in statistics.labels]
    for moved in (x.swapaxes(2, 3), np.roll(x[..., ::-1], 1, -1), np.roll(x, 5, -1)):
        change = measure(statistics, moved) - measure(statistics, x)
        np.testing.assert_allclose(change[:, scalar], 0, atol=1e-4)


def test_network_is_periodic():
    network, g, code = (
        FlatNetwork(Box(32, 1.0), 2, 3).eval(),
        torch.randn(2, 2, 32, 32),
        torch.zeros(2, 3),
    )
    torch.testing.assert_close(network(g.roll((4, 12), (2, 3)), code), network(g, code))


@pytest.mark.parametrize("p", [60, 1700])
def test_regression_ignores_useless_features(p, rng):
    x = rng.standard_normal((600, p))
    y = x[:, [3, p - 1]] * [2, -1] + 0.3 * rng.standard_normal((600, 2))
    weights, _ = relevance_regression(x[:400], y[:400])
    assert (x[400:] @ weights - y[400:]).std() < (0.33 if p < 100 else 0.42)
