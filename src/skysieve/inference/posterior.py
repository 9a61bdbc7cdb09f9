"""Posteriors in physical units."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from skysieve.errors import InputError
from skysieve.inference.flows import PosteriorFlow
from skysieve.inference.priors import Prior

CHUNK = 2**15
MAX_VALUES = 10**9


class Posterior(ABC):
    """The posteriors of n observations, each at its own cut."""

    def __init__(self, prior: Prior, cut: np.ndarray) -> None:
        self.prior, self.names = prior, list(prior.names)
        self.cut = cut
        """(n, n_probes) each probe's scale, with 0 for "off"."""
        self.trusted = np.ones(len(cut), dtype=bool)
        """(n,) whether the verdict trusts the simulations down to that cut."""

    def __len__(self) -> int:
        return len(self.cut)

    def sample(self, size: int, seed: int | np.random.Generator | None = None) -> np.ndarray:
        """Draws (n, size, n_parameters), in physical units and inside the prior."""
        most = MAX_VALUES // (len(self) * len(self.names))
        if not isinstance(size, int | np.integer) or not 1 <= size <= most:
            raise InputError(
                f"The number of samples must be a whole number, 1 to {most}: {size!r}."
            )
        if isinstance(seed, int) and seed < 0:
            raise InputError(f"The seed must not be negative: {seed}.")
        return self.prior.physical(self.draw(size, np.random.default_rng(seed)))

    def log_prob(self, theta: np.ndarray) -> np.ndarray:
        """The log density (n, m) at `theta` (n, m, n_parameters), or at m points shared by all."""
        theta = np.asarray(theta, dtype=float)
        d = len(self.names)
        if theta.ndim < 2 or theta.shape[-1] != d or theta.shape[:-2] not in ((), (len(self),)):
            raise InputError(f"theta must be ({len(self)}, m, {d}) or (m, {d}), not {theta.shape}.")
        if np.isnan(theta).any():
            raise InputError("theta has NaN.")
        theta = np.broadcast_to(theta, (len(self), *theta.shape[-2:]))
        log_q = self.log_density(self.prior.standardise(theta)) + self.prior.log_jacobian(theta)
        return np.where(self.prior.contains(theta), log_q, -np.inf)

    @abstractmethod
    def draw(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """Draws (n, size, d) in the prior's standard coordinates."""

    @abstractmethod
    def log_density(self, u: np.ndarray) -> np.ndarray:
        """The log density (n, m) at u (n, m, d), in those coordinates."""


class FlowPosterior(Posterior):
    """Posteriors read off the amortised flow, given summaries `t` and the cuts' `code`."""

    def __init__(
        self, prior: Prior, cut: np.ndarray, flow: PosteriorFlow, t: Tensor, code: Tensor
    ) -> None:
        super().__init__(prior, cut)
        self.flow, self.t, self.code = flow, t, code

    def _chunks(self, size: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Slices of the n * size pairs of observation and point, each with its conditions."""
        for start in range(0, len(self) * size, CHUNK):
            row = torch.arange(start, min(start + CHUNK, len(self) * size)) // size
            yield slice(start, start + CHUNK), self.t[row], self.code[row]

    @torch.no_grad()
    def draw(self, size: int, rng: np.random.Generator) -> np.ndarray:
        u = rng.standard_normal((len(self) * size, len(self.names)))
        for part, t, code in self._chunks(size):
            u[part] = self.flow.transform(torch.from_numpy(u[part]), t, code).numpy()
        return u.reshape(len(self), size, -1)

    @torch.no_grad()
    def log_density(self, u: np.ndarray) -> np.ndarray:
        flat = torch.tensor(u).flatten(0, 1)
        parts = [
            self.flow.log_prob(flat[part], t, code) for part, t, code in self._chunks(u.shape[1])
        ]
        return torch.cat(parts).reshape(u.shape[:2]).numpy()

    @torch.no_grad()
    def centre(self) -> np.ndarray:
        """A point estimate (n, d) with no randomness: where the flow sends zero noise."""
        return self.flow.transform(
            torch.zeros(len(self), len(self.names)), self.t, self.code
        ).numpy()
