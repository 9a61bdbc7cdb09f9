"""Markov chains for one observation. They start from prior draws, tempered to the posterior."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import emcee
import numpy as np
from scipy.optimize import brentq
from scipy.special import softmax

from skysieve.inference.convergence import Convergence, effective_sample_size
from skysieve.inference.importance import Weighted
from skysieve.inference.mixture import Mixture
from skysieve.parameters.priors import Prior
from skysieve.parameters.weights import effective_size

WALKERS, STATES, MAX_THINNING, MAX_LEVELS = 512, 32, 256, 200
EMCEE_WALKERS, EMCEE_STEPS, EMCEE_EXTENSIONS = 1024, 2000, 3


@dataclass(frozen=True)
class Target:
    """`log_likelihood` takes u (m, d) inside the prior."""

    prior: Prior
    log_likelihood: Callable[[np.ndarray], np.ndarray]

    def __call__(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log prior and log likelihood (m,). The latter is 0 outside the prior."""
        log_prior, log_l = self.prior.log_density(u), np.zeros(len(u))
        if (inside := log_prior > -np.inf).any():
            log_l[inside] = np.nan_to_num(self.log_likelihood(u[inside]), nan=-1e30, neginf=-1e30)
        return log_prior, log_l


class Walkers:
    """Independent chains. A step is a draw from a fitted mixture, or a differential move."""

    def __init__(self, target: Target, u: np.ndarray) -> None:
        self.target, self.u = target, u
        self.fresh = 0.7
        """The share of steps that draw from the mixture."""
        self.taken = np.zeros(2)
        """How many of those there have been, and how many were accepted."""
        self.log_prior, self.log_l = target(u)

    def keep(self, rows: np.ndarray) -> None:
        self.u, self.log_prior, self.log_l = self.u[rows], self.log_prior[rows], self.log_l[rows]

    def learn(self, archive: np.ndarray, rng: np.random.Generator) -> None:
        """Shape the moves after past states (m, d)."""
        self.archive, self.mixture = archive, Mixture.fit(archive, rng).widened()
        if self.taken[0]:  # a poor mixture still earns its place, by hopping between modes
            self.fresh = float(np.clip(4 * self.taken[1] / self.taken[0], 0.2, 0.8))
        self.taken = np.zeros(2)

    def step(self, power: float, rng: np.random.Generator) -> np.ndarray:
        """Move under prior x likelihood^power. Returns which walkers moved."""
        n, d = self.u.shape
        a, b = self.archive[rng.integers(len(self.archive), size=(2, n))]
        # A few parameters at a time can go much further than all at once (Vrugt et al. 2009).
        count = (d ** rng.uniform(0, 1.3, (n, 1))).round().clip(max=d)
        chosen = rng.random((n, d)).argsort(1) < count
        reach = (2.38 / np.sqrt(2 * count)).clip(max=1) * 10 ** rng.uniform(-1.5, 1.5, (n, 1)).clip(
            max=0
        )
        step = a - b + 1e-4 * self.archive.std(0) * rng.standard_normal((n, d))
        new, fresh, log_ratio = (
            self.u + chosen * reach * step,
            rng.random(n) < self.fresh,
            np.zeros(n),
        )
        new[fresh] = self.mixture.draw(int(np.count_nonzero(fresh)), rng)
        log_q = self.mixture.log_density(np.vstack([self.u[fresh], new[fresh]])).reshape(2, -1)
        log_ratio[fresh] = log_q[0] - log_q[1]
        log_prior, log_l = self.target(new)
        log_ratio += log_prior - self.log_prior + power * (log_l - self.log_l)
        moved: np.ndarray = -rng.exponential(size=n) < log_ratio
        self.taken = self.taken + np.count_nonzero([fresh, fresh & moved], axis=1)
        self.u = np.where(moved[:, None], new, self.u)
        self.log_prior = np.where(moved, log_prior, self.log_prior)
        self.log_l = np.where(moved, log_l, self.log_l)
        return moved

    def run(self, states: int, thinning: int, rng: np.random.Generator) -> np.ndarray:
        chain = np.empty((states, *self.u.shape))
        for state in chain:
            for _ in range(thinning):
                self.step(1.0, rng)
            state[:] = self.u
        return chain


def temper(target: Target, count: int, rng: np.random.Generator) -> tuple[Walkers, float]:
    """Sequential Monte Carlo: `count` walkers in the posterior, and the log evidence.

    Resampling leaves no walker in a mode that has no mass.
    """
    walkers, power, log_evidence = Walkers(target, target.prior.draw(8 * count, rng)), 0.0, 0.0
    for level in range(MAX_LEVELS):
        log_l = walkers.log_l

        def surplus(log_rise: float, log_l: np.ndarray = log_l) -> float:
            return effective_size(softmax(np.exp(log_rise) * log_l)) - count / 2

        rise = 1 - power
        if surplus(np.log(rise)) < 0 and level < MAX_LEVELS - 1:
            rise = np.exp(brentq(surplus, -100, np.log(rise), xtol=1e-2))
        weighted, power = Weighted(walkers.u, rise * log_l), power + rise
        log_evidence += weighted.log_evidence
        walkers.keep(weighted.resample(count, rng))
        walkers.learn(walkers.u, rng)
        moves = np.zeros(count)
        for _ in range(40):
            moves += walkers.step(power, rng)
            if np.mean(moves > 1) > 0.7:
                break
        if power > 1 - 1e-12:
            break
    return walkers, log_evidence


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


class Chains(ABC):
    """Building one runs it until it converges, or gives up."""

    name: str
    converged: bool
    convergence: Convergence
    log_evidence: float

    @abstractmethod
    def __init__(self, target: Target, rng: np.random.Generator) -> None: ...

    @abstractmethod
    def draw(self, size: int, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        """Draws (size, d), and how many independent ones they are worth."""

    def _weigh(self, walkers: Walkers, rng: np.random.Generator) -> None:
        """Sharpen the evidence by importance sampling, where the mixture is good enough."""
        u = walkers.mixture.draw(8 * WALKERS, rng)
        log_p = np.add(*walkers.target(u)).clip(-1e30)
        weighted = Weighted(u, log_p - walkers.mixture.log_density(u))
        if weighted.effective_size > WALKERS / 4:
            self.log_evidence = weighted.log_evidence


class Metropolis(Chains):
    name = "mcmc"

    def __init__(self, target: Target, rng: np.random.Generator) -> None:
        count = WALKERS * (1 + len(target.prior.names) // 16)
        self.walkers, self.log_evidence = temper(target, count, rng)
        for self.thinning in (2**i for i in range(MAX_THINNING.bit_length())):
            chain = self.walkers.run(STATES, self.thinning, rng)
            self.convergence = Convergence.of(chain)
            self.converged = self.convergence.within(1.1)
            if self.converged:
                break
            self.walkers.learn(chain[3::4].reshape(-1, chain.shape[-1]), rng)
        self._weigh(self.walkers, rng)

    def draw(self, size: int, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        walkers, count = copy.copy(self.walkers), self.convergence.walkers
        apart = int(np.ceil(self.thinning * STATES * count / self.convergence.effective_size))
        chain = walkers.run(-(-size // count), apart, rng)
        return _subsample(chain, effective_sample_size(chain), size, rng)


class Emcee(Chains):
    """The DES paper's sampler. The first half is burn-in, and too short a run is extended."""

    name = "emcee"

    def __init__(self, target: Target, rng: np.random.Generator) -> None:
        walkers, self.log_evidence = temper(target, EMCEE_WALKERS, rng)
        self._weigh(walkers, rng)
        sampler = emcee.EnsembleSampler(
            *walkers.u.shape, lambda u: np.add(*target(u)), vectorize=True
        )
        seed = np.random.RandomState(rng.integers(2**32)).get_state()
        state, steps = emcee.State(walkers.u, random_state=seed), EMCEE_STEPS // 2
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
        return _subsample(self.chain, self.convergence.effective_size, size, rng)
