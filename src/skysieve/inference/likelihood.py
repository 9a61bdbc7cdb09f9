"""The neural likelihood p(s | parameters, cut), and its training (Thomsen et al. 2025, IV.2)."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from scipy import stats
from torch import Tensor, nn

from skysieve.inference.density import Batch, Density
from skysieve.parameters.resampling import Resampler
from skysieve.streams import stream
from skysieve.training.loop import fit

CHUNK = 2**12
VALIDATION_DRAWS, START_DRAWS = 4000, 40000
TAIL = 50.0
"""The density is flattened beyond this many nats below a typical example, where it is a guess."""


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

    def take(self, chosen: np.ndarray) -> "Pairs":
        arrays = (self.s, self.kept, self.code, self.phi, self.weights, self.ids)
        s, kept, code, phi, weights, ids = (values[chosen] for values in arrays)
        return Pairs(s, kept, code, phi, weights, ids, self.box)

    @property
    def simulations(self) -> int:
        return len(np.unique(self.ids[self.weights > 0]))

    @cached_property
    def _tables(self) -> tuple[Resampler, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        first, last = (np.searchsorted(self.ids, self.ids, side) for side in ("left", "right"))
        s, phi = (np.insert(x.cumsum(0, float), 0, 0, axis=0) for x in (self.s, self.phi))
        return Resampler(np.arange(len(self.ids)), self.weights), first, last - first, s, phi

    def draw(self, members: int, n: int, rng: np.random.Generator) -> Batch:
        sampler, first, count, s, phi = self._tables
        holds_all = members == 1 and n >= len(self.ids)
        rows = sampler.systematic(n) if holds_all else sampler.draw(n * members, rng)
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
        return Batch(*(torch.tensor(x, dtype=torch.float32).view(members, n, -1) for x in parts))


def with_size(code: np.ndarray, size: np.ndarray, box: int) -> np.ndarray:
    """Cuts' codes (n, K), joined by how many fields (n,) were averaged, of at most `box`."""
    return np.column_stack([code, np.log(np.minimum(size, box)) / math.log(max(box, 2))])


class Likelihood(nn.Module):
    """The mean of an ensemble's densities."""

    inflation: Tensor
    """(2, D) shrinkage of the mean and inflation of the log width, which correct for the
    compressor's overfitting."""
    typical: Tensor
    """The median log likelihood of an example."""
    error: Tensor
    """The squared error of the learned mean, in units of one example's variance."""

    def __init__(self, density: Density, features: int) -> None:
        super().__init__()
        self.density = density
        for name, shape in (("inflation", (2, features)), ("typical", ()), ("error", ())):
            self.register_buffer(name, torch.zeros(shape))

    @torch.no_grad()
    def each(self, batch: Batch) -> Tensor:
        """Each member's log density, shape (members, n)."""
        return self.density.of(batch, self.inflation).nan_to_num(-1e30, -1e30, -1e30)

    def forward(self, batch: Batch) -> np.ndarray:
        """log p (n,), or (N, n)."""
        log_p = _mean(self.each(batch)).double()
        floor = self.typical - TAIL
        far = floor - TAIL * torch.log1p((floor - log_p).clamp(min=0) / TAIL)
        return torch.where(log_p < floor, far, log_p).numpy(force=True)


def _mean(log_p: Tensor) -> Tensor:
    return log_p.logsumexp(0) - math.log(len(log_p))


def train_density(
    density: Density,
    draw: Callable[[int, int, np.random.Generator], Batch],
    held: Batch,
    examples: int,
    steps: int | None,
    seed: int,
    stage: str,
    checkpoints: Path | None,
) -> np.ndarray:
    """Minimise -log q(x | c), their eq. 17. `draw(members, n, rng)` gives training batches.

    Every member is validated on `held`. Returns the history of the phases that were kept.
    """
    density.start(draw(1, min(START_DRAWS, 20 * examples), stream(seed, stage)))
    with torch.no_grad():  # so that one stray example does not choose the checkpoint
        floor = _mean(density.of(held)).median() - TAIL

    def loss(model: Density, rng: np.random.Generator, step: int) -> Tensor:
        return -model.of(draw(model.members, model.batch, rng)).mean()

    def validate(model: Density) -> float:
        return -_mean(model.of(held)).nan_to_num(-math.inf).clamp(min=floor).mean().item()

    history = np.empty((0, 3))
    for phase, schedule in density.phases(examples, steps).items():
        before = {name: value.clone() for name, value in density.state_dict().items()}
        density.enter(phase)
        name = f"{stage} ({phase})"
        checkpoint = checkpoints and checkpoints / f"{name}.safetensors"
        rows = fit(density, loss, validate, schedule, seed=seed, stage=name, checkpoint=checkpoint)
        if len(history) and rows[1:, 2].min() > history[:, 2].min() - schedule.gain:
            density.load_state_dict(before)
            break
        history = np.vstack([history, rows + np.array([history[:, 0].max(initial=0), 0, 0])])
    return history


def train_likelihood(
    likelihood: Likelihood,
    training: Pairs,
    validation: Pairs,
    seen: bool,
    steps: int | None,
    seed: int,
    stage: str,
    checkpoints: Path | None,
) -> np.ndarray:
    """`seen` says that the compressor was fitted on the training fields. Returns the history."""
    density, rng = likelihood.density, stream(seed, "likelihood validation")
    held = validation.draw(1, min(VALIDATION_DRAWS, 2 * validation.s[..., 0].size), rng)
    examples = len(training.s) * min(training.s.shape[1], 2)
    history = train_density(density, training.draw, held, examples, steps, seed, stage, checkpoints)
    has_shrinkage = seen and _fit_inflation(likelihood, held, validation.simulations)
    log_p = likelihood.each(held)
    likelihood.typical.copy_(_mean(log_p).median())
    # The members' scatter misses the error that they share by seeing the same simulations.
    scatter = log_p.var(0, correction=0).clamp(max=10).mean() / max(
        held.kept.sum(-1).mean().item(), 1
    )
    shared = 2 * (training.phi.shape[1] + 1) / training.simulations
    likelihood.error.copy_(scatter + shared + has_shrinkage * 2 / validation.simulations)
    return history


def _fit_inflation(likelihood: Likelihood, held: Batch, simulations: int) -> bool:
    """Fit the inflation: summaries follow their parameters more closely in training than later.

    One common widening is always fitted. The rest would add the validation set's noise, and is
    kept only where it is clearly needed, which this returns.
    """
    floor, d = _mean(likelihood.each(held)).median() - TAIL, held.x.shape[-1]

    def best(size: tuple[int, ...], expand: Callable[[Tensor], Tensor]) -> tuple[float, Tensor]:
        free = floor.new_zeros(size, requires_grad=True)
        optimiser = torch.optim.LBFGS([free], max_iter=12, line_search_fn="strong_wolfe")

        def objective() -> Tensor:
            log_p = _mean(likelihood.density.of(held, expand(free))).clamp(min=floor)
            value = -simulations * log_p.mean() + (free**2).sum() / (2 * 0.3**2)
            (free.grad,) = torch.autograd.grad(value, [free])
            return value.detach()

        optimiser.step(objective)
        return objective().item(), expand(free).detach()

    plain, common = best((1,), lambda c: torch.stack([c.new_zeros(d), c.expand(d)]))
    fitted, each = best((2, d), lambda free: common + free)
    needed = bool(2 * (plain - fitted) > stats.chi2.isf(0.01, 2 * d - 1))
    likelihood.inflation.copy_(each if needed else common.clamp(min=0))
    return needed


def single(
    likelihood: Likelihood, observed: Batch, rows: np.ndarray, phi: np.ndarray
) -> np.ndarray:
    """log p (m,) of the observations in `rows` (m,), each at its own phi (m, P)."""
    out = np.empty(len(rows))
    for start in range(0, len(rows), CHUNK):
        part = slice(start, start + CHUNK)
        out[part] = likelihood(at(observed, rows[part], phi[part]))
    return out


def at(observed: Batch, rows: np.ndarray, phi: np.ndarray) -> Batch:
    """The observations in `rows` (m,), each paired with its own phi (m, P)."""
    x, kept, code = (part[:, rows] for part in (observed.x, observed.kept, observed.code))
    return Batch(x, kept, torch.from_numpy(phi).float()[None], code)


def product(likelihood: Likelihood, boxes: Batch, phi: np.ndarray) -> np.ndarray:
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
            batch = replace(at(boxes, np.full(len(part), row), part), x=x)
            total[start : start + step] += likelihood(batch).sum(0)
    return total / (1 + (count - 1) * likelihood.error.item())
