"""The samplers, on likelihoods whose posteriors are known."""

import emcee
import numpy as np
import pytest
from scipy import stats

from skysieve import InputError, SamplingError
from skysieve.inference import mcmc
from skysieve.inference.convergence import Convergence, effective_sample_size, split_r_hat
from skysieve.inference.importance import importance
from skysieve.inference.mcmc import Emcee, Metropolis
from skysieve.inference.sampled import LikelihoodPosterior
from skysieve.parameters.priors import Marginal, Prior

NORMAL = Prior({name: Marginal("normal", 0, 1) for name in "abc"}, derived={"sum": "a + b"})
WIDE = Prior({name: Marginal("uniform", -(3**0.5), 3**0.5) for name in "ab"})  # so that u = theta
X, NOISE = np.array([[0.5, -1.0, 0.0], [1.5, 0.2, -0.7]]), 0.1
MEAN, SIGMA = X / (1 + NOISE**2), NOISE / np.hypot(1, NOISE)


def gaussian(rows, u):
    return stats.norm.logpdf(X[rows], u, NOISE).sum(1)


def proposal(centres, width):
    def propose(rows, size, rng):
        q = stats.norm(centres[rows, None], width)
        u = q.rvs((len(rows), size, 3), rng)
        return u, q.logpdf(u).sum(-1)

    return propose


def posterior(prior, log_likelihood, propose=None, n=1, **options):
    return LikelihoodPosterior(prior, np.ones((n, 1)), log_likelihood, propose, 0, **options)


def test_a_poor_proposal_falls_back_to_mcmc_for_that_observation_alone():
    centres = X + np.array([[0.05], [1.0]])
    q = posterior(NORMAL, gaussian, proposal(centres, 0.15), 2)
    samples, found = q.sample(4000, seed=0), q.diagnostics
    assert found.sampler == ["importance", "mcmc"]
    assert np.isnan(found.r_hat[0]) and found.r_hat[1] < 1.1
    assert (found.effective_size > 2000).all() and not found.stuck.any()
    np.testing.assert_allclose(samples.mean(1), MEAN, atol=0.08 * SIGMA)
    np.testing.assert_allclose(samples.std(1), SIGMA, rtol=0.05)
    exact = stats.norm.logpdf(samples[:, :5], MEAN[:, None], SIGMA).sum(-1)
    np.testing.assert_allclose(q.log_prob(samples[:, :5]), exact, atol=0.15)
    np.testing.assert_array_equal(q.sample(4000, seed=0), samples)


def test_a_few_draws_come_from_a_proposal_that_adapts_even_against_an_edge(rng):
    box = Prior({name: Marginal("uniform", -(3**0.5), 3**0.5) for name in "abc"})
    x = np.tile([[0.5, -1.0, 0.0], [2.5, 0.2, -1.75]], (20, 1))

    def log_likelihood(rows, u):
        return stats.norm.logpdf(x[rows], u, NOISE).sum(1)

    q = posterior(box, log_likelihood, proposal(x * 0, 0.1), len(x))
    u = q.draw(300, rng).reshape(20, 2, 300, 3)
    exact = stats.truncnorm(*((edge - x[:2]) / NOISE for edge in (-(3**0.5), 3**0.5)), x[:2], NOISE)
    assert set(q.diagnostics.sampler) == {"importance"}
    np.testing.assert_allclose((u.mean((0, 2)) - exact.mean()) / exact.std(), 0, atol=0.06)
    np.testing.assert_allclose(u.std((0, 2)), exact.std(), rtol=0.06)
    inside = stats.norm.cdf(3**0.5, x[:2], NOISE) - stats.norm.cdf(-(3**0.5), x[:2], NOISE)
    np.testing.assert_allclose(q.log_evidence[:2], np.log(inside / 12**0.5).sum(1), atol=0.15)


@pytest.mark.parametrize("propose", [proposal(X, 0.25), None])
def test_the_effective_size_is_what_repeated_runs_show(propose):
    q = posterior(NORMAL, gaussian, propose, 2)
    means = np.array([q.sample(2000, seed).mean(1) for seed in range(20)])
    measured = SIGMA**2 / np.mean((means - MEAN) ** 2)
    assert 0.65 < measured / q.diagnostics.effective_size.mean() < 1.6


def test_the_summary_is_the_analytic_one():
    summary = posterior(NORMAL, gaussian, proposal(X, 0.12), 2).summary(20000)
    assert summary.names == ["a", "b", "c", "sum"]
    np.testing.assert_allclose(summary.map[:, :3], MEAN, atol=0.03 * SIGMA)
    np.testing.assert_allclose(summary.map[:, 3], summary.map[:, :2].sum(1))
    limits = MEAN + 1.96 * SIGMA * np.array([-1, 1])[:, None, None]
    np.testing.assert_allclose(summary.interval(0.95)[..., :3], limits, atol=0.08 * SIGMA)
    np.testing.assert_allclose(summary.figure_of_merit(["a", "sum"]), SIGMA**-2, rtol=0.04)
    with pytest.raises(InputError, match="between 0 and 1"):
        summary.interval(95)


def two_modes(share):
    def log_likelihood(rows, u):
        main, far = (stats.norm.logpdf(u, *m).sum(1) for m in ((-1, 0.03), (1, 0.1)))
        return np.logaddexp(np.log1p(-share) + main, np.log(share) + far)

    return log_likelihood


@pytest.mark.parametrize("chains", [Metropolis, Emcee])
def test_a_distant_mode_with_no_mass_gives_no_island(chains, monkeypatch):
    monkeypatch.setattr(mcmc, "EMCEE_STEPS", 400)
    q = posterior(WIDE, two_modes(1e-10), chains=chains)
    samples = q.sample(50000, seed=0)[0]
    assert samples.max() < -0.8
    np.testing.assert_allclose(samples.std(0), 0.03, rtol=0.04)
    assert q.diagnostics.sampler == [chains.name]


def test_modes_get_their_own_shares():
    samples = posterior(WIDE, two_modes(0.2)).sample(10000, seed=0)[0]
    assert np.mean(samples[:, 0] > 0) == pytest.approx(0.2, abs=0.025)


def test_a_quoted_posterior_keeps_both_modes_however_few_the_draws():
    def poor(rows, size, rng):
        u = rng.normal(0, 0.05, (len(rows), size, 2))
        return u, stats.norm.logpdf(u, 0, 0.05).sum(-1)

    q = posterior(WIDE, two_modes(0.2), poor)
    q.approximate = False
    assert np.mean(q.sample(400, seed=0)[0, :, 0] > 0) == pytest.approx(0.2, abs=0.07)
    assert q.log_evidence[0] == pytest.approx(-np.log(12), abs=0.1)


def test_convergence_sees_stuck_walkers_and_slow_mixing(rng):
    chain = rng.standard_normal((32, 500, 2))
    good = Convergence.of(chain)
    assert good.within(1.02) and good.effective_size > 0.8 * 32 * 500
    slow = Convergence.of(np.sqrt(0.5) * (chain + rng.standard_normal((500, 2))))
    assert slow.r_hat > 1.3 and slow.effective_size < 1200
    chain[:, :10] = chain[0, :10]
    assert Convergence.of(chain).stuck == 10 and not Convergence.of(chain).within(2)


def ar1(rho, shape, rng):
    """A stationary chain of unit variance, whose autocorrelation at lag t is rho^t."""
    chain = rng.standard_normal(shape)
    for t in range(1, len(chain)):
        chain[t] = rho * chain[t - 1] + np.sqrt(1 - rho**2) * chain[t]
    return chain


@pytest.mark.parametrize("rho", [0.0, 0.5, 0.9])
@pytest.mark.parametrize("steps", [1, 2, 5, 100])
def test_the_effective_size_of_short_chains_is_the_exact_one(rho, steps, rng):
    lags = np.abs(np.arange(steps)[:, None] - np.arange(steps))
    exact = 2000 / np.mean(rho**lags)  # one over the variance of the mean
    chain = np.dstack([ar1(r, (steps, 2000, 1), rng) for r in (0.0, rho)])
    assert effective_sample_size(chain) == pytest.approx(exact, rel=0.08)


def test_a_long_chain_agrees_with_emcee_whatever_its_tails(rng):
    chain = ar1(0.8, (5000, 16, 1), rng)
    found = effective_sample_size(chain)
    assert found == pytest.approx(chain.size * 0.2 / 1.8, rel=0.1)
    assert found == pytest.approx(chain.size / emcee.autocorr.integrated_time(chain)[0], rel=0.1)
    cauchy = stats.cauchy.ppf(stats.norm.cdf(chain))
    assert effective_sample_size(cauchy) == pytest.approx(found) and split_r_hat(cauchy) < 1.01
    cauchy[:, :8] += 4  # which the variances of so heavy a tail would hide
    assert split_r_hat(cauchy) > 1.1


@pytest.mark.parametrize("rho", [0.0, 0.9])
def test_the_effective_size_is_measured_on_the_draws_handed_out(rho, rng, monkeypatch):
    q = posterior(NORMAL, gaussian)
    q.sample(1, seed=0)
    monkeypatch.setattr(mcmc.Walkers, "run", lambda _, n, *__: ar1(rho, (n, 512, 3), rng))
    means = [q.sample(3000, seed).mean(1) for seed in range(150)]
    assert q.diagnostics.effective_size[0] == pytest.approx(1 / np.var(means), rel=0.18)


def test_more_draws_are_worth_no_more_than_their_source(rng, monkeypatch):
    monkeypatch.setattr(mcmc, "EMCEE_WALKERS", 64)
    monkeypatch.setattr(mcmc, "EMCEE_STEPS", 600)
    q = posterior(NORMAL, gaussian, chains=Emcee)
    q.sample(100000, seed=0)
    assert 0.9 < q.diagnostics.effective_size[0] / q.chains(0).convergence.effective_size < 1

    q = posterior(NORMAL, gaussian, proposal(X, 0.25))
    q.sample(2000, seed=0)
    (pool,) = importance(q._log_joint, q.propose, np.arange(1), 2000, np.random.default_rng(0))
    assert 0.5 * pool.effective_size < q.diagnostics.effective_size[0] < pool.effective_size


def test_a_sampler_that_fails_gives_no_samples(monkeypatch, tmp_path):
    monkeypatch.setattr(mcmc, "MAX_THINNING", 2)
    q = posterior(WIDE, lambda rows, u: 40 * np.sin(1e6 * u).sum(1))  # needles, everywhere
    for call in (lambda: q.sample(10), q.summary, lambda: q.write_chains(tmp_path / "chain")):
        with pytest.raises(SamplingError, match=r"R-hat is .* walkers are stuck"):
            call()
    with pytest.raises(SamplingError):
        q.log_prob(np.zeros((1, 2)))
    assert q.diagnostics.failed.all() and not list(tmp_path.iterdir())


def test_nuisances_are_marginalised_and_constraints_hold():
    prior = Prior({name: Marginal("normal", 0, 1) for name in "ab"}, {"positive": "b > 0"})
    q = posterior(prior, lambda rows, u: -((u[:, 0] + u[:, 2] - 1) ** 2) / 0.02, nuisances=1)
    a, b = q.sample(8000, seed=0)[0].T
    assert (a.mean(), a.var()) == pytest.approx((1 / 2.01, 1.01 / 2.01), abs=0.04)
    assert b.min() > 0 and b.mean() == pytest.approx(np.sqrt(2 / np.pi), abs=0.03)
    exact = stats.norm.logpdf(0.5, 1 / 2.01, np.sqrt(1.01 / 2.01)) + stats.halfnorm.logpdf(0.7)
    assert q.log_prob([[0.5, 0.7], [0.5, -0.1]])[0] == pytest.approx([exact, -np.inf], abs=0.2)
