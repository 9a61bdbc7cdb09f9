"""The neural likelihood p(s | parameters, cut), and its training (Thomsen et al. 2025, IV.2)."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from skysieve.inference.density import Batch, Density
from skysieve.parameters.resampling import rows_for_members
from skysieve.streams import stream
from skysieve.training.loop import fit

CHUNK = 2**11
VALIDATION_DRAWS, START_DRAWS = 2000, 20000
TAIL = 50.0
"""The density is flattened beyond this many nats below a typical example, where it is a guess."""

AGAIN = ", again"

Draw = Callable[[int, np.random.Generator], Batch]
"""From a size and a generator, to a batch with that many examples for each member."""


@dataclass(frozen=True)
class Pairs:
    """Fields' summaries s and `kept` (n, n_cuts, D), at cuts with `code` (n, n_cuts, K).

    Each simulation's fields are adjacent, and share their cuts. `phi` (n, P) are the parameters.
    With a `box` above 1, an example is the mean of up to that many fields of a simulation.
    """

    s: np.ndarray
    kept: np.ndarray
    code: np.ndarray
    phi: np.ndarray
    weights: np.ndarray
    ids: np.ndarray
    box: int = 1

    @cached_property
    def _tables(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        first, last = (np.searchsorted(self.ids, self.ids, side) for side in ("left", "right"))
        s, phi = (np.insert(x.cumsum(0, float), 0, 0, axis=0) for x in (self.s, self.phi))
        return first, last - first, s, phi

    def drawing(self, used: np.ndarray) -> Draw:
        """Batches in which each member has the fields that it `used` (members, n)."""
        pick = rows_for_members(used * self.weights)
        return lambda n, rng: self._batch(pick(n, rng), rng)

    def _batch(self, each: np.ndarray, rng: np.random.Generator) -> Batch:
        (first, count, s, phi), rows = self._tables, each.ravel()
        cut = rng.integers(self.s.shape[1], size=len(rows))
        # One field and the whole box are the usual cases, and the clip gives each a fair share.
        size = (self.box ** rng.uniform(-0.3, 1.5, len(rows)).clip(0, 1)).round().astype(int)
        size = np.minimum(size, count[rows])
        start = (
            first[rows] + np.minimum((rows - first[rows]) // size, count[rows] // size - 1) * size
        )
        parts = (
            (s[start + size, cut] - s[start, cut]) / size[:, None],
            self.kept[rows, cut],
            (phi[start + size] - phi[start]) / size[:, None],
            with_size(self.code[rows, cut], size, self.box),
        )
        return Batch(*(torch.tensor(x, dtype=torch.float32).view(*each.shape, -1) for x in parts))


def with_size(code: np.ndarray, size: np.ndarray, box: int) -> np.ndarray:
    """Cuts' codes (n, K), joined by how many fields (n,) were averaged, of at most `box`."""
    return np.column_stack([code, np.log(np.minimum(size, box)) / math.log(max(box, 2))])


class Likelihood(nn.Module):
    """An ensemble of densities."""

    typical: Tensor
    """The median log likelihood of an example."""
    error: Tensor
    """The squared error of the learned mean, in units of one example's variance."""

    def __init__(self, density: Density) -> None:
        super().__init__()
        self.density = density
        for name in ("typical", "error"):
            self.register_buffer(name, torch.zeros(()))

    @torch.no_grad()
    def each(self, batch: Batch) -> Tensor:
        """Each member's log density, shape (members, n)."""
        return self.density.of(batch).nan_to_num(-1e30, -1e30, -1e30)

    def pooled(self, log_p: Tensor) -> Tensor:
        """The members' geometric mean. A mixture would be wider than any of them."""
        return log_p.mean(0)

    def forward(self, batch: Batch, apart: bool = False) -> np.ndarray:
        """log p (n,), or (N, n). With `apart`, it is each member's own (members, n)."""
        log_p = (self.each(batch) if apart else self.pooled(self.each(batch))).double()
        floor = self.typical - TAIL
        far = floor - TAIL * torch.log1p((floor - log_p).clamp(min=0) / TAIL)
        return torch.where(log_p < floor, far, log_p).numpy(force=True)


def train_density(
    density: Density,
    draw: Draw,
    held: Batch,
    examples: int,
    steps: int | None,
    seed: int,
    stage: str,
    checkpoints: Path | None,
) -> np.ndarray:
    """Minimise -log q(x | c), their eq. 17.

    Each member is validated on its own part of `held`. A phase that ends while it is still learning
    is repeated, for longer and with less weight decay. Returns the history of the phases that were
    kept.
    """
    density.start(draw(min(START_DRAWS, 20 * examples), stream(seed, stage)))
    with torch.no_grad():  # so that one stray example does not choose the checkpoint
        floor = density.of(held).median() - TAIL

    def loss(model: Density, rng: np.random.Generator, step: int) -> Tensor:
        return -model.of(draw(model.batch, rng)).mean()

    def validate(model: Density) -> list[float]:
        return (-model.of(held).nan_to_num(-math.inf).clamp(min=floor).mean(1)).tolist()

    history = np.empty((0, 3))
    phases = [*density.phases(examples, steps).items()]
    while phases:
        phase, schedule = phases.pop(0)
        before = {name: value.clone() for name, value in density.state_dict().items()}
        density.enter(phase.removesuffix(AGAIN))
        name = f"{stage} ({phase})"
        checkpoint = checkpoints and checkpoints / f"{name}.safetensors"
        rows = fit(density, loss, validate, schedule, seed=seed, stage=name, checkpoint=checkpoint)
        if len(history) and rows[1:, 2].min() > history[:, 2].min() - schedule.gain:
            density.load_state_dict(before)
            continue
        history = np.vstack([history, rows + np.array([history[:, 0].max(initial=0), 0, 0])])
        half_way = history[history[:, 0] <= history[-1, 0] / 2, 2].min()
        is_learning = half_way - history[:, 2].min() > density.still_learning * density.d
        if is_learning and not (steps or phase.endswith(AGAIN)):
            phases.insert(0, (phase + AGAIN, schedule.prolonged()))
    return history


def train_likelihood(
    likelihood: Likelihood,
    pairs: Pairs,
    training: np.ndarray,
    validation: np.ndarray,
    steps: int | None,
    seed: int,
    stage: str,
    checkpoints: Path | None,
) -> np.ndarray:
    """Masks (members, n) give each member's `training` and `validation` fields.

    Returns the history.
    """
    density, size = likelihood.density, 2 * int(validation.sum(1).max()) * pairs.s.shape[1]
    held = pairs.drawing(validation)(min(VALIDATION_DRAWS, size), stream(seed, "held pairs"))
    examples = int(training.sum(1).max()) * min(pairs.s.shape[1], 2)
    draw = pairs.drawing(training)
    history = train_density(density, draw, held, examples, steps, seed, stage, checkpoints)
    likelihood.typical.copy_(likelihood.each(held).median())
    variance = likelihood.each(held.of_member(0)).var(0, correction=0).clamp(max=10).mean()
    # The members' scatter misses the error that they share by seeing the same simulations.
    shared = 2 * (pairs.phi.shape[1] + 1) / len(np.unique(pairs.ids[training.any(0)]))
    likelihood.error.copy_(variance / max(held.kept.sum(-1).mean().item(), 1) + shared)
    return history


def single(
    likelihood: Likelihood,
    observed: Batch,
    rows: np.ndarray,
    phi: np.ndarray,
    folds: np.ndarray | None = None,
) -> np.ndarray:
    """log p (m,) of the observations in `rows` (m,), each at its own phi (m, P).

    `folds` names the one member that treats each observation, or has -1 for the ensemble.
    """
    out, members = np.empty(len(rows)), likelihood.density.members
    own = np.full(len(rows), -1) if folds is None else folds[rows]
    shared = np.flatnonzero(own < 0)
    for start in range(0, len(shared), CHUNK):
        part = shared[None, start : start + CHUNK]
        out[part] = likelihood(at(observed, rows[part], phi[part]))
    # Each member gets its own points, repeated to one length, so that they are still one batch.
    each = [np.flatnonzero(own == k) for k in range(members)]
    longest = max(each, key=len)
    for start in range(0, len(longest), CHUNK):
        places = np.arange(start, min(start + CHUNK, len(longest)))
        part = np.array([x[places % len(x)] if len(x) else longest[places] for x in each])
        is_own = own[part] == np.arange(members)[:, None]
        out[part[is_own]] = likelihood(at(observed, rows[part], phi[part]), apart=True)[is_own]
    return out


def at(observed: Batch, rows: np.ndarray, phi: np.ndarray) -> Batch:
    """The observations in `rows` (members, m), each paired with its own phi (members, m, P)."""
    x, kept, code = (part[0, rows] for part in (observed.x, observed.kept, observed.code))
    return Batch(x, kept, torch.from_numpy(phi).float(), code)


def product(
    likelihood: Likelihood, boxes: Batch, phi: np.ndarray, member: int | None = None
) -> np.ndarray:
    """log p (m,) of independent `boxes`, all at each of phi (m, P) (their eq. 18, with no prior).

    The ensemble's own error does not average away, so the product is tempered to allow for it.
    """
    total, count = np.zeros(len(phi)), boxes.x.shape[1]
    _, first, kinds = np.unique(boxes.code[0], axis=0, return_index=True, return_inverse=True)
    for kind, row in enumerate(first):
        x = boxes.x[:, kinds == kind, None]
        step = max(1, 4 * CHUNK // x.shape[1])
        for start in range(0, len(phi), step):
            part = phi[start : start + step]
            batch = replace(at(boxes, np.full((1, len(part)), row), part[None]), x=x)
            log_p = likelihood(batch) if member is None else likelihood(batch, apart=True)[member]
            total[start : start + step] += log_p.sum(0)
    return total / (1 + (count - 1) * likelihood.error.item())
