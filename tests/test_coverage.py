import numpy as np
import pytest
import tarp
from scipy import stats

from skysieve.checks.coverage import LEVELS, assess, coverage_curve, rank_truths, tarp_fractions


def gaussian_case(rng, n, width=1.0, bias=0.0, copies=1, exact=True, noise=0.3, scales=1, m=100):
    """Coverage of a unit normal prior's posterior, with errors `width` times the right ones."""
    sigma, ranks = noise / np.hypot(1, noise), []
    truth = rng.standard_normal((n, 3)).repeat(copies, 0)
    for _ in range(scales):
        mean = (truth + noise * rng.standard_normal((n, 3)).repeat(copies, 0)) / (1 + noise**2)
        q = stats.norm((mean + bias * sigma)[:, None], np.multiply(width, sigma))
        samples = q.rvs((len(truth), m, 3), rng)
        log_q = q.logpdf(np.concatenate([truth[:, None], samples], 1)).sum(-1) if exact else None
        log_prior = stats.norm.logpdf(truth).sum(1)
        ranks.append(
            rank_truths(samples, truth, rng.standard_normal(truth.shape), log_prior, log_q)
        )
    ids = np.arange(n).repeat(copies)
    return assess(ranks, "abc", np.arange(scales), np.ones(len(ids)), ids, rng)


@pytest.mark.parametrize("exact", [True, False])
def test_calibrated_posteriors_pass_and_their_information_is_right(rng, exact):
    coverage = gaussian_case(rng, 1000, exact=exact, scales=2)
    assert coverage.passes
    bits = 1.5 * np.log2(1 + 1 / 0.3**2)
    np.testing.assert_allclose(coverage.information_bits, bits, atol=0.15 if exact else 0.3)
    np.testing.assert_allclose(coverage.mean_z2, 1, atol=0.15)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize(
    "fault", [{"width": 0.8}, {"width": [1, 1, 0.8]}, {"width": 1.25}, {"bias": 0.2}]
)
def test_planted_faults_are_caught_with_1000_simulations(rng, fault, exact):
    assert not gaussian_case(rng, 1000, exact=exact, **fault).passes


@pytest.mark.parametrize("copies", [1, 5])
def test_joint_p_value_is_uniform_even_with_copied_fields(rng, copies):
    p = [gaussian_case(rng, 50, copies=copies, scales=2, m=30).p_value for _ in range(200)]
    assert stats.kstest(p, "uniform").pvalue > 0.001
    assert np.mean(np.array(p) <= 0.01) <= 0.03


def test_returning_the_prior_passes_with_no_information(rng):
    coverage = gaussian_case(rng, 500, noise=1e4)
    assert coverage.passes
    assert abs(coverage.information_bits[0]) < 0.01


def test_tarp_agrees_with_the_tarp_package(rng):
    truth, references = rng.random((2, 300, 2))
    truth = (truth - truth.min(0)) / np.ptp(truth, axis=0)
    samples = (
        truth[:, None]
        + 0.1 * rng.standard_normal((300, 1, 2))
        + 0.07 * rng.standard_normal((300, 97, 2))
    )
    theirs, levels = tarp.get_tarp_coverage(samples.swapaxes(0, 1), truth, references)
    fractions = tarp_fractions(samples, truth, references)
    np.testing.assert_allclose(
        (fractions[:, None] < levels[1:-1]).mean(0), theirs[1:-1], atol=1e-12
    )


def test_tarp_sees_a_bias_whatever_the_units(rng):
    low, span = np.array([0.1, 60]), np.array([0.4, 20])
    truth, references = low + span * rng.random((2, 1000, 2))
    centre = truth + 0.02 * span * (rng.standard_normal((1000, 2)) + np.array([2, 0]))
    samples = centre[:, None] + 0.02 * span * rng.standard_normal((1000, 200, 2))
    fractions = tarp_fractions(samples, truth, references)
    assert stats.kstest(fractions, "uniform").statistic > 0.1
    rescaled = tarp_fractions(*((a - low) / span for a in (samples, truth, references)))
    np.testing.assert_allclose(rescaled, fractions)


def test_bootstrap_keeps_each_reference_with_its_simulation(rng):
    truth = rng.standard_normal((500, 2))
    data = truth + rng.standard_normal((500, 2))
    fractions = tarp_fractions(rng.standard_normal((500, 200, 2)), truth, references=data)
    replicas = coverage_curve(fractions, np.ones(500), np.arange(500), np.random.default_rng(0))
    plain = (fractions[:, None] < LEVELS).mean(0)
    assert plain[10] > 0.6  # references that depend on the data expose a returned prior
    np.testing.assert_allclose(replicas.mean(0)[:-1], plain[:-1], atol=0.005)
    assert replicas.std(0)[10] == pytest.approx(np.sqrt(plain[10] * (1 - plain[10]) / 500), rel=0.2)
