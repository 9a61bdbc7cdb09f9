"""Each test of the verdict on its own planted fault, and what is said about it."""

import numpy as np
import pytest
from scipy import stats
from toys import box_fields, filtered, vector_fields, wavenumbers

from skysieve import FieldSet, InputError

Q = wavenumbers(24)
AXIS = np.fft.fftfreq(24)


@pytest.fixture
def maps(rng):
    return box_fields(rng.uniform(-0.8, 0.8, (60, 2)), rng)


def in_shear(fault):
    return lambda x, rng: np.stack([x[:, 0], fault(x[:, 1], rng)], axis=1)


def correlated(x, rng):
    gas = np.log(x[:, 0] / 1e12)
    shared = gas * (x[:, 1].std((1, 2)) / gas.std((1, 2)))[:, None, None]
    return np.stack([x[:, 0], 0.95 * x[:, 1] + 0.3 * shared], axis=1)


def saturated(x, rng):
    limit = 1.5 * x.std((1, 2), keepdims=True)
    return x.clip(-limit, limit)


def scrambled(x, rng):
    """The gas keeps its power, and its phases below k = 6."""
    modes, noise = np.fft.fft2(x[:, 0]), np.fft.fft2(rng.standard_normal(x[:, 0].shape))
    gas = np.fft.ifft2(np.where(Q > 6, np.abs(modes) * noise / np.abs(noise), modes)).real
    return np.stack([gas, x[:, 1]], axis=1)


FAULTS = {
    "band powers": in_shear(lambda x, rng: filtered(x, np.where((Q > 5) & (Q < 8), 1.6, 1))),
    "isotropy": in_shear(
        lambda x, rng: filtered(x, 1 + 0.3 * np.sin(2 * np.arctan2(AXIS[:, None], AXIS)))
    ),
    "channel correlations": correlated,
    "one-point": in_shear(saturated),
    "non-Gaussian": scrambled,
}


@pytest.mark.parametrize("test", FAULTS)
def test_each_family_passes_faithful_maps_and_sees_its_fault(box_run, maps, rng, test):
    clean, faulty = box_run.check(maps), box_run.check(FAULTS[test](maps, rng))
    i = clean.tests.index(test)
    assert np.mean(clean.test_p_values[:, -1, i] <= 0.05) < 0.17
    assert np.mean(faulty.test_p_values[:, -1, i] <= 0.05) > 0.7
    assert faulty.passes.mean() < clean.passes.mean() - 0.3


def test_data_with_no_noise_are_too_typical(vector_run, rng):
    x = np.tile(rng.uniform(-0.7, 0.7, (20, 2)), 4)
    verdict = vector_run.check(x)
    assert np.median(verdict.test_p_values[:, -1, verdict.tests.index("too typical")]) < 0.01
    assert vector_run.explain(x[verdict.passes.argmin()]).test == "too typical"


def test_false_alarms_hold_for_maps_that_share_a_simulation(box_run, rng):
    p = box_run.check(box_fields(rng.uniform(-1, 1, (500, 2)), rng)).p_value
    assert p.min() > 0
    assert stats.ks_2samp(p, np.arange(1, 81) / 81).pvalue > 0.001
    assert np.mean(p <= 0.05) < 0.1


def test_doubled_amplitudes_are_located(box_run, maps):
    """The joint verdict and each probe's own may each stop short of the rung by chance."""
    assert np.mean(box_run.check(filtered(maps, np.where(Q > 8, 2, 1))).trusted_scale == 8) > 0.8


@pytest.mark.parametrize(("factor", "word"), [(0.25, "low"), (2.8, "high")])
def test_the_band_channel_and_direction_are_named(box_run, maps, rng, factor, word):
    """The fault fills one of the statistics' bands. One that spills over is diluted."""
    band = np.where((Q >= 8) & (Q < 10.9), factor**0.5, 1)
    faulty = in_shear(lambda x, rng: filtered(x, band))(maps[:12], rng)
    found = [box_run.explain(x).causes[0] for x in faulty[~box_run.check(faulty).passes]]
    assert {cause.channels for cause in found} == {(1,)}
    right = [c for c in found if c.fraction and word in c.text and c.band[0] < 10 < c.band[1]]
    assert len(right) >= len(found) - 2 >= 7
    assert np.median([1 + cause.fraction for cause in right]) == pytest.approx(factor, rel=0.3)


def test_a_vectors_entry_is_named(vector_run, rng):
    x = vector_fields(np.zeros((1, 2)), rng)[0]
    x[5] -= 2
    diagnosis = vector_run.explain(x)
    assert (diagnosis.scale, diagnosis.passes, diagnosis.anomaly) == (6, False, None)
    assert diagnosis.causes[0].text.startswith("entry 5 is low")
    with pytest.raises(InputError, match="one field"):
        vector_run.explain([x, x + 1])


def test_the_anomaly_map_is_quiet_until_a_region_is_noisy(box_run, maps, rng):
    model = box_run._model
    quiet = [model.anomaly(FieldSet.of(model.design.open(x))) for x in maps[:30]]
    assert np.mean([anomaly.max() > 1 for anomaly in quiet]) < 0.25
    for x in maps[:5]:
        x[1, 3:8, 14:19] += 5 * x[1].std() * rng.standard_normal((5, 5))
        anomaly = box_run.explain(x).anomaly
        row, column = np.unravel_index(anomaly.argmax(), anomaly.shape)
        assert anomaly.max() > 1
        assert np.hypot(row - 5, column - 16) < 4
