"""1000 ten-dimensional posteriors from a trained likelihood, against emcee. About 10 minutes.

The data measure five pairs (a, b) through a and, far better, through b - 1.5 a^2: five bananas.
`ratio` is our effective samples a second over those of vectorised emcee, on the same likelihood.
emcee runs as in the DES paper, with 1024 walkers and 2000 steps. It is given our samples to start
from, so it pays for no burn-in. Its effective size is its own estimate, averaged over parameters.
"""

import tempfile
import time

import emcee
import numpy as np
from common import VECTOR, finish, train

from skysieve.inference.mcmc import EMCEE_STEPS, EMCEE_WALKERS

POSTERIORS = 1000
SIZE = 1000
COMPARED = 4
PRIORS = {f"{letter}_{i}": (-1, 1) for letter in "ab" for i in range(5)}


def simulate(n, rng):
    theta = rng.uniform(-1, 1, (n, 10))
    a, b = theta[:, :5], theta[:, 5:]
    # Each entry also leans on its neighbour, so that the pairs are not independent.
    x = np.hstack([a + 0.3 * np.roll(b, 1, 1), b - 1.5 * a**2])
    return theta, rng.normal(x, np.repeat([0.35, 0.08], 5))


def with_emcee(posterior, start):
    """Samples, their effective size, and the seconds taken, for the first observation."""
    prior = posterior.prior

    def log_p(u):
        value = prior.log_density(u)
        inside = np.isfinite(value)
        value[inside] += posterior.log_likelihood(np.zeros(inside.sum(), int), u[inside])
        return value

    sampler = emcee.EnsembleSampler(*start.shape, log_p, vectorize=True)
    state = emcee.State(prior.standardise(start), random_state=np.random.RandomState(0).get_state())
    clock = time.perf_counter()
    sampler.run_mcmc(state, EMCEE_STEPS)
    seconds, chain = time.perf_counter() - clock, sampler.get_chain()
    # emcee's own estimate, which flatters it on so short a chain.
    effective = EMCEE_WALKERS * EMCEE_STEPS / sampler.get_autocorr_time(tol=0)
    return prior.physical(chain[EMCEE_STEPS // 2 :: 20].reshape(-1, 10)), effective.mean(), seconds


def main():
    rng = np.random.default_rng(0)
    (theta, x), observed = simulate(20000, rng), simulate(POSTERIORS, rng)[1]
    with tempfile.TemporaryDirectory() as folder:
        analysis, training = train(folder, x, theta, PRIORS, VECTOR)
        results = analysis.results
        clock = time.perf_counter()
        posterior = analysis.posterior(observed, scale=np.inf)
        posterior.sample(round(1.6 * SIZE), seed=0)  # resampling repeats some
        seconds, found = time.perf_counter() - clock, posterior.diagnostics
        rates, shifts, widths = [], [], []
        for one in observed[:COMPARED]:
            single = analysis.posterior(one, scale=np.inf)
            ours = single.sample(20000, seed=1)[0]
            theirs, effective, taken = with_emcee(single, ours[:EMCEE_WALKERS])
            rates.append(effective / taken)
            shifts.append(np.abs(ours.mean(0) - theirs.mean(0)) / theirs.std(0))
            # Of the 68% intervals: emcee loses far modes of tiny mass, which a variance would see.
            a, b = (np.ptp(np.quantile(x, [0.16, 0.84], axis=0), axis=0) for x in (ours, theirs))
            widths.append(np.abs(a / b - 1))
    finish(
        ratio=found.effective_size.sum() / seconds / np.mean(rates),
        seconds=seconds,
        least_effective_size=found.effective_size.min(),
        by_mcmc=found.sampler.count("mcmc"),
        emcee_per_second=np.mean(rates),
        largest_shift_sigmas=np.max(shifts),
        largest_width_difference=np.max(widths),
        route=results["route"],
        coverage_passes=results["coverage"]["passes"],
        training_seconds=training,
    )


if __name__ == "__main__":
    main()
