"""Posteriors in physical units."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from getdist import MCSamples

from skysieve.errors import InputError, SamplingError
from skysieve.inference.chains import Chain, chain_files, to_getdist
from skysieve.inference.summary import Summary, peak
from skysieve.parameters.priors import Prior
from skysieve.store.files import write_new

MAX_VALUES = 10**9
DRAWS = 5000

Seed = int | np.random.Generator | None


@dataclass(frozen=True)
class Diagnostics:
    """How each of n observations was sampled."""

    sampler: list[str]
    """One of "importance", "mcmc", "emcee", and "flow" for any direct, independent draws."""
    effective_size: np.ndarray
    """How many independent draws the samples are worth."""
    r_hat: np.ndarray
    """NaN where no chain was run."""
    stuck: np.ndarray
    """The walkers that never moved."""
    failed: np.ndarray

    @classmethod
    def of(cls, n: int, sampler: str = "", size: int = 0) -> Self:
        nothing = np.full(n, np.nan), np.zeros(n, int), np.zeros(n, bool)
        return cls([sampler] * n, np.full(n, float(size)), *nothing)


class Posterior(ABC):
    """The posteriors of n observations, each at its own cut."""

    def __init__(self, prior: Prior, cut: np.ndarray) -> None:
        self.prior = prior
        self.names = list(prior.columns)
        """The parameters, in the order of every array's last axis."""
        self.cut = cut
        """(n, n_probes) each probe's scale, with 0 for "off"."""
        self.trusted = np.ones(len(cut), dtype=bool)
        """(n,) whether the cut is trusted and robust, and the run passes its own checks."""
        self.diagnostics = Diagnostics.of(len(cut))
        """Of the latest samples."""

    def __len__(self) -> int:
        return len(self.cut)

    def __repr__(self) -> str:
        cuts = {"/".join(f"{k:g}" if k else "off" for k in cut) for cut in self.cut}
        where = f"cut at {cuts.pop()}" if len(cuts) == 1 else "each at its own cut"
        trust = "trusted" if self.trusted.all() else f"{(~self.trusted).sum()} NOT trusted"
        count = "Posterior" if len(self) == 1 else f"{len(self)} posteriors"
        return (
            f"{count} of {', '.join(self.names)} ({where.replace('cut at inf', 'no cut')}; {trust})"
        )

    def sample(self, size: int, seed: Seed = None, derived: bool = False) -> np.ndarray:
        """Draws (n, size, n_parameters), in physical units and inside the prior.

        With `derived`, the derived parameters follow. A sampler that fails raises SamplingError.
        """
        return self.prior.table(
            self._sample(size, seed), self.prior.shown if derived else self.names
        )

    def _sample(self, size: int, seed: Seed) -> np.ndarray:
        """Of the free parameters."""
        most = MAX_VALUES // (len(self) * len(self.names))
        if not isinstance(size, int | np.integer) or not 1 <= size <= most:
            raise InputError(
                f"The number of samples must be a whole number, 1 to {most}: {size!r}."
            )
        if isinstance(seed, int) and seed < 0:
            raise InputError(f"The seed must not be negative: {seed}.")
        self.diagnostics = Diagnostics.of(len(self), "flow", size)
        theta = self.prior.physical(self.draw(size, np.random.default_rng(seed)))
        if (failed := self.diagnostics.failed).any():
            row = failed.argmax()
            raise SamplingError(
                f"The sampler failed for {failed.sum()} of {len(self)} posteriors, so there are no "
                f"samples. For number {row}, R-hat is {self.diagnostics.r_hat[row]:.3g} and "
                f"{self.diagnostics.stuck[row]} walkers are stuck. Infer fewer parameters, or "
                "use a coarser cut."
            )
        return theta

    def summary(self, size: int = DRAWS, seed: Seed = 0) -> Summary:
        """The peak, moments, intervals and figures of merit, from `size` samples."""
        theta, prior = self._sample(size, seed), self.prior
        best = peak(self._log_prob, theta, prior, np.random.default_rng(0))
        return Summary(prior, prior.table(theta, prior.shown), prior.table(best, prior.shown))

    def _as_chains(self, size: int, seed: Seed) -> list[Chain]:
        theta = self._sample(size, seed)
        return [*map(Chain, self.prior.table(theta, self.prior.shown), self._log_prob(theta))]

    def getdist(self, size: int = DRAWS, seed: Seed = 0) -> MCSamples | list[MCSamples]:
        """GetDist's samples, with labels, limits and derived parameters. A list for several."""
        each = [to_getdist(chain, self.prior) for chain in self._as_chains(size, seed)]
        return each[0] if len(each) == 1 else each

    def write_chains(self, root: str | Path, size: int = DRAWS, seed: Seed = 0) -> None:
        """Write GetDist's files ROOT.*, or ROOT/fieldN.* for several. None may exist already."""
        files = dict[str, bytes]()
        for i, chain in enumerate(self._as_chains(size, seed)):
            name = str(root if len(self) == 1 else Path(root) / f"field{i}")
            files |= chain_files(name, chain, self.prior)
        write_new({Path(name): content for name, content in files.items()})

    def log_prob(self, theta: np.ndarray) -> np.ndarray:
        """The log density (n, m) at `theta` (n, m, n_parameters), or at m points shared by all."""
        theta = np.asarray(theta, dtype=float)
        d = len(self.names)
        if theta.ndim < 2 or theta.shape[-1] != d or theta.shape[:-2] not in ((), (len(self),)):
            raise InputError(f"theta must be ({len(self)}, m, {d}) or (m, {d}), not {theta.shape}.")
        if np.isnan(theta).any():
            raise InputError("theta has NaN.")
        theta = np.broadcast_to(theta, (len(self), *theta.shape[-2:]))
        free = theta[..., [*map(self.names.index, self.prior.names)]]
        is_at_fixed = np.isclose(self.prior.table(free, self.names), theta, 1e-6, 0).all(-1)
        return np.where(is_at_fixed, self._log_prob(free), -np.inf)

    def _log_prob(self, theta: np.ndarray) -> np.ndarray:
        log_q = self.log_density(self.prior.standardise(theta)) + self.prior.log_jacobian(theta)
        log_q = np.where(self.prior.contains(theta), log_q, -np.inf)
        if np.isnan(log_q).any():
            raise SamplingError("The sampler failed, so the posterior's density is not known.")
        return log_q

    def for_checks(self) -> Self:
        """The same posterior, with a sampler that is quick enough for many fields."""
        return self

    def relative_likelihood(self, u: np.ndarray) -> np.ndarray:
        """The log likelihood (n, m) at u (n, m, d) inside the prior, up to a constant a row."""
        return np.asarray(self.log_density(u) - self.prior.log_density(u))

    @abstractmethod
    def draw(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """Draws (n, size, d) in the prior's standard coordinates. NaN where a sampler failed."""

    @abstractmethod
    def log_density(self, u: np.ndarray) -> np.ndarray:
        """The log density (n, m) at u (n, m, d), in those coordinates."""
