"""The Python calls, on trained runs."""

import numpy as np
import pytest
from scipy import stats
from toys import (
    BOX,
    NO_NETWORK,
    NOISE,
    PosteriorOnly,
    box_fields,
    filtered,
    small_analysis,
    vector_fields,
    wavenumbers,
    write_analysis,
)

import skysieve
from skysieve import InputError, UntrustedScaleWarning

pytestmark = pytest.mark.filterwarnings("ignore::skysieve.UntrustedScaleWarning")


def exact_posterior(x, entries):
    """For each parameter, the mean of its entries under the flat prior."""
    counts = np.array([(entries + 1) // 2, entries // 2])
    mean = np.stack([x[:, :entries][:, i::2].mean(1) for i in (0, 1)], 1)
    sigma = NOISE / np.sqrt(counts)
    return stats.truncnorm((-1 - mean) / sigma, (1 - mean) / sigma, mean, sigma)


@pytest.mark.parametrize(("scale", "entries"), [(2, 2), (3.5, 3), (6, 6), (np.inf, 8)])
def test_posterior_is_the_analytic_one_on_and_between_rungs(vector_run, rng, scale, entries):
    x = vector_fields(rng.uniform(-1, 1, (200, 2)), rng)
    posterior, exact = vector_run.posterior(x, scale=scale), exact_posterior(x, entries)
    samples = posterior.sample(500, seed=0)
    assert posterior.names == ["a", "b"]
    assert samples.shape == (200, 500, 2)
    assert np.sqrt(np.mean(((samples.mean(1) - exact.mean()) / exact.std()) ** 2)) < 0.2
    np.testing.assert_allclose((samples.std(1) / exact.std()).mean(0), 1, atol=0.1)


def test_coverage_passes_for_all_parameters_and_for_a_subset(vector_run):
    assert vector_run.results["coverage"]["passes"]
    whole, subset = vector_run.coverage(), vector_run.coverage(["b"])
    assert subset.passes
    assert subset.names == ["b"]
    np.testing.assert_allclose(subset.information_bits, whole.information_bits / 2, atol=0.2)


def test_faithful_fields_fail_at_the_stated_rate(vector_run, rng):
    verdict = vector_run.check(vector_fields(rng.uniform(-1, 1, (2000, 2)), rng))
    assert verdict.p_values.shape == (2000, 4)
    assert 0.025 < 1 - verdict.passes.mean() < 0.085


def test_a_fault_is_located_and_left_out_of_the_default_posterior(vector_run, rng):
    x = vector_fields(rng.uniform(-0.5, 0.5, (100, 2)), rng)
    x[:, 4] += 1.5
    verdict = vector_run.check(x)
    assert np.mean(verdict.trusted_scale == 4) > 0.85
    x = x[verdict.trusted_scale == 4]
    chosen, asked = vector_run.posterior(x), vector_run.posterior(x, scale=4)
    assert chosen.trusted.all()
    np.testing.assert_array_equal(chosen.sample(5, seed=1), asked.sample(5, seed=1))


@pytest.mark.parametrize("far", [50.0, -1e30, 1e300])
def test_far_data_fail_and_stay_inside_the_prior(vector_run, far):
    x = np.full(8, far)
    assert vector_run.check(x).trusted_scale.tolist() == [0]
    with pytest.raises(InputError, match=r"No scale is trusted.*scale=2"):
        vector_run.posterior(x)
    with pytest.warns(UntrustedScaleWarning):
        posterior = vector_run.posterior(x, scale=np.inf)
    assert not posterior.trusted.any()
    assert np.abs(posterior.sample(200, seed=0)).max() <= 1


@pytest.mark.parametrize("factor", [0, -1, 1e200])
def test_far_maps_fail_and_stay_inside_the_prior(box_run, rng, factor):
    x = factor * box_fields(np.zeros((2, 2)), rng)
    assert box_run.check(x).trusted_scale.tolist() == [0, 0]
    assert np.abs(box_run.posterior(x, scale=np.inf).sample(50, seed=0)).max() <= 1


@pytest.mark.parametrize("call", ["check", "posterior"])
def test_nan_is_located_and_never_gets_a_result(vector_run, call):
    x = np.zeros((3, 8))
    x[2, 1] = np.nan
    with pytest.raises(InputError, match=r"NaN in field 2, channel 0, at index \[1\]"):
        getattr(vector_run, call)(x)


@pytest.mark.parametrize("k", [4.0, 6.3, 8.0])
def test_nothing_finer_than_the_cut_moves_the_results(box_run, rng, k):
    x = box_fields(rng.uniform(-1, 1, (20, 2)), rng)
    loud = filtered(x, np.where(wavenumbers(24) > k, -100, 1))
    a, b = (box_run.posterior(f, scale=k).sample(20, seed=0) for f in (x, loud))
    np.testing.assert_allclose(b, a, atol=1e-4)
    before, after, kept = box_run.check(x), box_run.check(loud), box_run.scales <= k
    np.testing.assert_array_equal(after.p_values[:, kept], before.p_values[:, kept])
    assert not after.passes.any()


def test_a_probe_that_is_off_has_no_effect(box_run, rng):
    theta = rng.uniform(-1, 1, (60, 2))
    x, cut = box_fields(theta, rng), {"gas": np.inf, "shear": "off"}
    samples = box_run.posterior(x, scale=cut).sample(200, seed=0)
    x[:, 1] = rng.standard_normal(x[:, 1].shape)
    np.testing.assert_array_equal(box_run.posterior(x, scale=cut).sample(200, seed=0), samples)
    error = (samples.mean(1) - theta).std(0)
    assert error[0] < 0.25
    assert error[1] > 0.45


def test_dtype_byte_order_and_batching_do_not_matter(box_run, rng):
    x = box_fields(rng.uniform(-1, 1, (3, 2)), rng)
    expected = box_run.check(x).p_values
    np.testing.assert_allclose(box_run.check(x.astype(">f4")).p_values, expected)
    np.testing.assert_allclose(box_run.check(x[1]).p_values, expected[1:2])


def test_p_values_hold_with_an_untrained_flow(tmp_path, rng):
    analysis = skysieve.run(
        small_analysis(tmp_path, 3000, extra="[training]\nsteps = 1"), tmp_path / "r"
    )
    p = analysis.check(vector_fields(rng.uniform(-1, 1, (1000, 2)), rng)).p_value
    assert p.min() > 1 / 302
    assert stats.ks_2samp(p, np.arange(1, 301) / 301).pvalue > 0.001


def test_posterior_is_for_the_stated_prior_not_the_simulated_one(tmp_path, rng):
    """Flat simulations, a normal prior on a, and a normal one on the nuisance b that adds to it."""
    theta = rng.uniform([-2.5, -2], [2.5, 2], (8000, 2))
    x = theta.sum(1, keepdims=True) + 0.5 * rng.standard_normal((8000, 1))
    extra = NO_NETWORK + "[marginalised]\nb = { normal = [0.4, 0.5] }\n[training]\nsteps = 100"
    config = write_analysis(tmp_path, x, theta, priors="a = { normal = [0, 0.7] }", extra=extra)
    analysis = skysieve.run(config, tmp_path / "run")
    samples = analysis.posterior([[1.4]], scale=np.inf).sample(4000, seed=0)
    assert samples.mean() == pytest.approx(0.49 / 0.99, abs=0.07)
    assert samples.std() == pytest.approx(np.sqrt(0.49 * 0.5 / 0.99), rel=0.1)
    assert analysis.results["reweighted"]
    assert analysis.results["coverage"]["passes"]
    assert 0.02 < 1 - analysis.check(0.4 + rng.standard_normal((4000, 1))).passes.mean() < 0.09


def test_the_network_adds_what_the_statistics_miss(tmp_path, rng):
    """The parameter moves power between directions, in a pattern that no statistic follows."""
    axis, q = np.fft.fftfreq(24), wavenumbers(24)
    pattern = np.cos(8 * np.arctan2(axis[:, None], axis)) * (q < 12)
    for ring in np.unique(q.round()):
        pattern[q.round() == ring] -= pattern[q.round() == ring].mean()
    theta = rng.uniform(-1, 1, (1500, 1))
    transfer = np.sqrt(np.exp(theta[..., None] * pattern))
    x = filtered(rng.standard_normal((1500, 24, 24)), transfer)
    bits = []
    for network, steps in (("false", 200), ("true", 800)):
        extra = f"[compression]\nnetwork = {network}\n[training]\nsteps = {steps}"
        extra += '\n[inference]\nroute = "flow"'
        extra += "\n[scales]\nladder = [inf]\n[validation]\ntwo_point = false"
        config = write_analysis(tmp_path, x, theta, BOX, "a = { uniform = [-1, 1] }", extra, "a")
        analysis = skysieve.run(config, tmp_path / "run", recipe=PosteriorOnly)
        bits.append(analysis.results["coverage"]["information_bits"][0])
    assert bits[1] > bits[0] + 0.3
