"""Markov chains for one observation, started by sequential Monte Carlo from the prior."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import emcee
import numpy as np
from scipy.optimize import brentq
from scipy.special import softmax

from skysieve.inference.convergence import Convergence, effective_sample_size
from skysieve.inference.importance import Weighted, floored
from skysieve.inference.mixture import Mixture
from skysieve.parameters.priors import Prior
from skysieve.parameters.weights import effective_size

WALKERS = 512
STATES = 32
"""How many states of each walker the test of convergence sees."""
MAX_THINNING = 256
MAX_TEMPERATURES = 200
ROUGH_ERROR = 0.3
"""About that of the log evidence from tempering alone: 0.05 for each of some 30 steps."""

EMCEE_WALKERS = 1024
EMCEE_STEPS = 2000
EMCEE_EXTENSIONS = 3


@dataclass(frozen=True)
class Target:
    """The posterior to sample. `log_likelihood` takes points u (m, d) inside the prior."""

    prior: Prior
    log_likelihood: Callable[[np.ndarray], np.ndarray]

    def __call__(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log prior and log likelihood (m,). The latter is 0 outside the prior."""
        log_prior, log_l = self.prior.log_density(u), np.zeros(len(u))
        if (inside := log_prior > -np.inf).any():
            log_l[inside] = floored(self.log_likelihood(u[inside]))
        return log_prior, log_l


class Walkers:
    """Independent Metropolis-Hastings chains, with two kinds of proposal.

    One is a draw from a Gaussian mixture fitted to past states, which hops between modes. The other
    is differential evolution. emcee's moves need 2 to 30 times as many likelihood calls.
    """

    def __init__(self, target: Target, u: np.ndarray) -> None:
        self.target, self.u = target, u
        self.log_prior, self.log_l = target(u)
        self.mixture_share = 0.7
        self.hops_tried = self.hops_accepted = 0

    def keep(self, rows: np.ndarray) -> None:
        self.u, self.log_prior, self.log_l = self.u[rows], self.log_prior[rows], self.log_l[rows]

    def tune(self, archive: np.ndarray, rng: np.random.Generator) -> None:
        """Fit the proposals to past states (m, d)."""
        self.archive = archive
        self.mixture = Mixture.fit(archive, rng).widened()
        if self.hops_tried:  # never 0, since even a poor mixture hops between modes
            self.mixture_share = float(np.clip(4 * self.hops_accepted / self.hops_tried, 0.2, 0.8))
        self.hops_tried = self.hops_accepted = 0

    def _differential_step(self, rng: np.random.Generator) -> np.ndarray:
        """The difference of two past states, in a random subspace (Vrugt et al. 2009)."""
        n, d = self.u.shape
        a, b = self.archive[rng.integers(len(self.archive), size=(2, n))]
        dimensions = (d ** rng.uniform(0, 1.3, (n, 1))).round().clip(max=d)
        subspace = rng.random((n, d)).argsort(1) < dimensions
        gamma = (2.38 / np.sqrt(2 * dimensions)).clip(max=1)
        gamma *= 10 ** rng.uniform(-1.5, 1.5, (n, 1)).clip(max=0)  # half the steps are shorter
        jitter = 1e-4 * self.archive.std(0) * rng.standard_normal((n, d))
        return np.asarray(subspace * gamma * (a - b + jitter))

    def step(self, beta: float, rng: np.random.Generator) -> np.ndarray:
        """One step under prior x likelihood^beta. Returns which walkers moved."""
        new = self.u + self._differential_step(rng)
        hops = rng.random(len(new)) < self.mixture_share
        new[hops] = self.mixture.draw(int(hops.sum()), rng)
        log_prior, log_l = self.target(new)
        log_ratio = log_prior - self.log_prior + beta * (log_l - self.log_l)
        log_q = self.mixture.log_density(np.vstack([self.u[hops], new[hops]])).reshape(2, -1)
        log_ratio[hops] += log_q[0] - log_q[1]
        moved: np.ndarray = -rng.exponential(size=len(new)) < log_ratio
        self.hops_tried += hops.sum()
        self.hops_accepted += moved[hops].sum()
        self.u = np.where(moved[:, None], new, self.u)
        self.log_prior = np.where(moved, log_prior, self.log_prior)
        self.log_l = np.where(moved, log_l, self.log_l)
        return moved

    def run(self, states: int, thinning: int, rng: np.random.Generator) -> np.ndarray:
        """A chain (states, walkers, d) in the posterior."""
        chain = np.empty((states, *self.u.shape))
        for state in chain:
            for _ in range(thinning):
                self.step(1.0, rng)
            state[:] = self.u
        return chain


def _temperature_step(log_l: np.ndarray, most: float, effective: float) -> float:
    """The rise of beta, up to `most`, whose weights keep that `effective` sample size."""

    def surplus(log_step: float) -> float:
        return effective_size(softmax(np.exp(log_step) * log_l)) - effective

    if surplus(np.log(most)) >= 0:
        return most
    return float(np.exp(brentq(surplus, -100, np.log(most), xtol=1e-2)))


def temper(target: Target, count: int, rng: np.random.Generator) -> tuple[Walkers, float]:
    """Sequential Monte Carlo: `count` walkers in the posterior, and the log evidence.

    Resampling leaves no walker in a mode that has no mass.
    """
    walkers = Walkers(target, target.prior.draw(8 * count, rng))
    beta = log_evidence = 0.0
    for level in range(MAX_TEMPERATURES):
        step = 1 - beta
        if level < MAX_TEMPERATURES - 1:
            step = _temperature_step(walkers.log_l, step, count / 2)
        beta += step
        weighted = Weighted(walkers.u, step * walkers.log_l)
        log_evidence += weighted.log_evidence
        walkers.keep(weighted.resample(count, rng))
        walkers.tune(walkers.u, rng)
        moves = np.zeros(count)
        for _ in range(40):
            moves += walkers.step(beta, rng)
            if np.mean(moves > 1) > 0.7:
                break
        if beta > 1 - 1e-12:
            break
    return walkers, log_evidence


def _refined_evidence(
    walkers: Walkers, rough: float, rng: np.random.Generator
) -> tuple[float, float]:
    """The log evidence and its error, by importance sampling if the walkers' mixture fits."""
    u = walkers.mixture.draw(8 * WALKERS, rng)
    weighted = Weighted(u, floored(np.add(*walkers.target(u))) - walkers.mixture.log_density(u))
    if (size := weighted.effective_size) <= WALKERS / 4:
        return rough, ROUGH_ERROR
    return weighted.log_evidence, float(np.sqrt(max(1 / size - 1 / len(u), 0)))


def _subsample(
    chain: np.ndarray, effective: float, size: int, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """`size` random states of a chain whose effective sample size is `effective`, and theirs.

    The variance of their mean is that of the chain's mean, plus that of the random choice.
    """
    states = chain.reshape(-1, chain.shape[-1])
    repeats = size > len(states)
    choice_variance = 1 / size if repeats else 1 / size - 1 / len(states)
    return rng.choice(states, size, replace=repeats), 1 / (1 / effective + choice_variance)


class Metropolis:
    """The default sampler. It doubles its length until it converges, or gives up."""

    name = "mcmc"

    def __init__(self, target: Target, rng: np.random.Generator) -> None:
        count = WALKERS * (1 + len(target.prior.names) // 16)
        self.walkers, log_evidence = temper(target, count, rng)
        for self.thinning in (2**i for i in range(MAX_THINNING.bit_length())):
            chain = self.walkers.run(STATES, self.thinning, rng)
            self.convergence = Convergence.of(chain)
            self.converged = self.convergence.within(1.1)
            if self.converged:
                break
            self.walkers.tune(chain[3::4].reshape(-1, chain.shape[-1]), rng)
        self.evidence = _refined_evidence(self.walkers, log_evidence, rng)

    def draw(self, size: int, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        """Draws (size, d) one autocorrelation time apart, and their effective sample size."""
        count = self.convergence.walkers
        apart = int(np.ceil(self.thinning * STATES * count / self.convergence.effective_size))
        chain = copy.copy(self.walkers).run(-(-size // count), apart, rng)
        return _subsample(chain, effective_sample_size(chain), size, rng)


class Emcee:
    """The DES paper's sampler. The first half is burn-in, and too short a run is extended."""

    name = "emcee"

    def __init__(self, target: Target, rng: np.random.Generator) -> None:
        walkers, log_evidence = temper(target, EMCEE_WALKERS, rng)
        self.evidence = _refined_evidence(walkers, log_evidence, rng)
        sampler = emcee.EnsembleSampler(
            *walkers.u.shape, lambda u: np.add(*target(u)), vectorize=True
        )
        seed = np.random.RandomState(rng.integers(2**32)).get_state()
        state = emcee.State(walkers.u, random_state=seed)
        steps = EMCEE_STEPS // 2
        state = sampler.run_mcmc(state, steps, store=False, skip_initial_state_check=True)
        for extension in range(EMCEE_EXTENSIONS + 1):
            sampler.reset()
            thinning = max(1, steps // 100) * 2**extension
            state = sampler.run_mcmc(
                state, min(100, steps), thin_by=thinning, skip_initial_state_check=True
            )
            self.chain: np.ndarray = sampler.get_chain()
            self.convergence = Convergence.of(self.chain)
            # Its walkers move slowly. They start in equilibrium, so the classic limit is enough.
            self.converged = self.convergence.within(1.2)
            if self.converged:
                break

    def draw(self, size: int, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        """Draws (size, d), and their effective sample size."""
        return _subsample(self.chain, self.convergence.effective_size, size, rng)


Chains = Metropolis | Emcee
