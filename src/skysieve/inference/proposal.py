"""An amortised posterior that is quick to draw from, as the proposal for importance sampling."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from skysieve.inference.density import Batch, Conditional
from skysieve.inference.ensemble import Ensemble
from skysieve.inference.likelihood import Likelihood, train_density
from skysieve.streams import stream
from skysieve.training.loop import Schedule

EXAMPLES, HELD = 2**18, 2**12
WIDENING = 0.03
"""In the log width. Tails that are too thin cost far more than ones that are too wide."""


class Proposal(Ensemble):
    """q(u | s, cut). It learns from the likelihood's own draws, of which there is no shortage."""

    batch, still_learning = 512, np.inf

    def __init__(self, parameters: int, features: int, codes: int) -> None:
        super().__init__(parameters, features, codes, members=1, components=4, hidden=32)

    def phases(self, examples: int, steps: int | None) -> dict[str, Schedule]:
        """A gain of 0.02 nats is worth only a few per cent of the sampler's speed."""
        return {
            "Gaussian": Schedule(steps or 1200, 1e-2, 0.01, 100, patience=3, gain=0.02),
            "mixture": Schedule(steps or 1500 * min(self.d, 5), 1e-2, 0.01, 150, 4, gain=0.02),
        }

    def _at(self, observed: Batch, rows: np.ndarray) -> Conditional:
        """Given the observations in `rows`. Far ones are drawn in to 8 sigma."""
        given = slice(self.d, self.d + self.given)
        centre, spread = self.centre[given, 0].cpu(), self.spread[given, 0].cpu()
        s = (observed.x * observed.kept)[:, rows].clamp(centre - 8 * spread, centre + 8 * spread)
        return self.forward(torch.cat([s, observed.code[:, rows]], -1), None, WIDENING)

    def propose(
        self, observed: Batch, rows: np.ndarray, size: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draws u (n, size, d) for the observations in `rows` (n,), and their log density."""
        u, log_q = self._at(observed, rows).sample(size, rng)
        return u[0].double().numpy(force=True), log_q[0].double().numpy(force=True)


def train_proposal(
    proposal: Proposal,
    likelihood: Likelihood,
    draw: Callable[[int, np.random.Generator], tuple[np.ndarray, Batch]],
    total: int,
    steps: int | None,
    seed: int,
    checkpoints: Path | None,
) -> np.ndarray:
    """`draw(n, rng)` gives u (n, d) from the prior, and the likelihood's conditions there.

    About `total` examples are made of those.
    """
    rng, members, parts = stream(seed, "proposal examples"), likelihood.density.members, []
    for _ in range(1 + total // HELD):
        u, batch = draw(HELD // members * members, rng)
        shared_out = Batch(*(x.view(members, -1, x.shape[-1]) for x in vars(batch).values()))
        conditional = likelihood.density(shared_out.c, shared_out.kept)
        s = conditional.sample(1, rng)[0].flatten(0, 2).cpu()
        parts.append((torch.from_numpy(u).float(), s.nan_to_num().clamp(-30, 30), batch.code[0]))
    x, given, code = (torch.cat(part)[None] for part in zip(*parts, strict=True))

    def take(rows: np.ndarray) -> Batch:
        return Batch(
            x[:, rows], torch.ones(1, len(rows), proposal.d), given[:, rows], code[:, rows]
        )

    def examples(n: int, rng: np.random.Generator) -> Batch:
        return take(rng.integers(HELD // 2, x.shape[1], size=n))

    held, stage = take(np.arange(HELD // 2)), "training the proposal"
    return train_density(proposal, examples, held, x.shape[1], steps, seed, stage, checkpoints)
