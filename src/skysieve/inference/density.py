"""Conditional densities q(x | c) for likelihoods and proposals.

They are called as zuko's flows are: `density(c).log_prob(x)`. Tensors start with an axis for the
members of an ensemble, which may have length 1 where all members take the same values.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from skysieve.devices import beside
from skysieve.training.loop import Schedule

LOG_ROOT_TAU = math.log(2 * math.pi) / 2


@dataclass(frozen=True)
class Batch:
    """Values x (members, n, D), of which those not `kept` are absent, and what they depend on."""

    x: Tensor
    kept: Tensor
    given: Tensor
    """(members, n, P) conditions that vary continuously, such as parameters."""
    code: Tensor
    """(members, n, K) conditions that mostly vary in steps, such as the cut."""

    @property
    def c(self) -> Tensor:
        return torch.cat([self.given, self.code], -1)

    def of_member(self, k: int) -> "Batch":
        return Batch(*(part[k, None] for part in vars(self).values()))


@dataclass(frozen=True)
class Conditional:
    """A density at the conditions c (members, n, P + K)."""

    density: "Density"
    c: Tensor
    kept: Tensor
    widen: float

    def log_prob(self, x: Tensor) -> Tensor:
        """Shape (members, n). With x (1, N, 1, D), each of N values everywhere: (members, N, n)."""
        return self.density.evaluate(x.to(self.c.device), self)

    @torch.no_grad()
    def sample(self, size: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Draws (members, n, size, D), and their log density."""
        return self.density.draw(size, rng, self)


class Density(nn.Module, ABC):
    d: int
    members: int
    batch: int
    """Examples for each member in a training step."""
    still_learning = math.inf
    """Training is too short if its second half gains more nats than this for each value."""

    def forward(self, c: Tensor, kept: Tensor | None = None, widen: float = 0.0) -> Conditional:
        """Values not `kept` (members, n, D) are marginalised. `widen` adds to log sigma."""
        kept = c.new_ones(*c.shape[:-1], self.d) if kept is None else kept
        c, kept = beside(self, c, kept)
        return Conditional(self, c, kept, widen)

    def of(self, batch: Batch) -> Tensor:
        """The log density (members, n) of a batch's values."""
        return self.forward(batch.c, batch.kept).log_prob(batch.x)

    @abstractmethod
    def start(self, batch: Batch) -> None:
        """Set the scalings from each member's training examples."""

    @abstractmethod
    def phases(self, examples: int, steps: int | None) -> dict[str, Schedule]:
        """The phases of training, in order."""

    def enter(self, phase: str) -> None:
        """Make ready to train, or to be left as, `phase`."""

    @abstractmethod
    def evaluate(self, x: Tensor, at: Conditional) -> Tensor: ...

    @abstractmethod
    def draw(
        self, size: int, rng: np.random.Generator, at: Conditional
    ) -> tuple[Tensor, Tensor]: ...
