"""The CAMELS paper's model and training (Akhmetzhanova et al. 2025, sections 2 and 3.1.2)."""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import torch
import zuko
from scipy.special import logsumexp
from torch import Tensor, nn

from skysieve.devices import has_bfloat16, like
from skysieve.errors import InputError
from skysieve.geometry import Cuts
from skysieve.inference.posterior import Posterior
from skysieve.inference.vmim import Sampler
from skysieve.io.fields import Fields, ReadAhead
from skysieve.parameters.priors import Prior
from skysieve.simulations.split import Split
from skysieve.streams import stream
from skysieve.summaries.resnet import resnet10t
from skysieve.training.loop import Epochs, fit
from skysieve.training.team import Team

SUMMARIES, BATCH, WEIGHT_DECAY = 40, 100, 1e-5
EPOCHS = {"compressor": 300, "evidence": 100}
CHUNK = 2**12


def peak_rates(gas: bool, smoothed: bool) -> dict[str, float]:
    """The paper's learning rates for Mgas, or else those for Mtot."""
    return {"compressor": 7e-5 if gas or not smoothed else 1e-4, "evidence": 5e-3 if gas else 7e-3}


def _maf(features: int, context: int) -> nn.Module:
    flow: nn.Module = zuko.flows.MAF(features, context, transforms=8, hidden_features=[256] * 3)
    return flow


class Summariser(nn.Module):
    """t = F(standardised log10 of the smoothed map, k_s), and q(theta | t), which lacks k_s."""

    offset: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, cuts: Cuts, parameters: int, smoothed: bool) -> None:
        super().__init__()
        self.cuts, self.smoothed = cuts, smoothed
        self.network = resnet10t(cuts.channels + smoothed, SUMMARIES)
        self.flow = _maf(parameters, SUMMARIES)
        for name in ("offset", "mean", "std"):
            self.register_buffer(name, torch.ones(cuts.channels, 1, 1, dtype=torch.float64))

    def fit_scaling(self, fields: Fields, rows: np.ndarray) -> None:
        """From unsmoothed maps. One with zeros is raised by 1, or by its least value if smaller."""
        least, zeros, axes = np.ones(self.offset.shape), np.zeros(self.offset.shape), (0, 2, 3)
        for part in fields.batches("finding the maps' range", rows):
            x = fields.read(part)
            if x.min() < 0:
                raise InputError(
                    f"The preset takes logarithms, but {fields.source} has negative values in "
                    f"field {part[x.min((1, 2, 3)).argmin()]}. Remove `preset`."
                )
            least = np.minimum(least, x.min(axes, initial=1, where=x > 0, keepdims=True)[0])
            zeros += (x == 0).any(axes, keepdims=True)[0]
        offset, sums = least * (zeros > 0), np.zeros((2, *least.shape))
        for part in fields.batches("standardising the maps", rows):
            y = np.log10(fields.read(part) + offset)
            sums += len(part) / len(rows) * np.mean([y, y * y], axis=(1, 3, 4))[..., None, None]
        spread = np.sqrt(np.maximum(sums[1] - sums[0] ** 2, 1e-12))
        self.offset, self.mean, self.std = map(self.cuts.geometry.tensor, (offset, sums[0], spread))

    def code(self, k: np.ndarray) -> Tensor:
        """log10 k_s / log10 45, shape (n, 1). No smoothing counts as the finest scale."""
        _, finest = self.cuts.geometry.scale_range or (1.0, 1.0)
        position = np.log(45 * np.minimum(k / finest, 1)) / math.log(45)
        return self.cuts.geometry.tensor(position).float()[:, None]

    def prepare(self, x: Tensor, k: np.ndarray) -> Tensor:
        """Raw maps (n, channels, N, N), smoothed at k_s (n,) first and transformed after."""
        geometry = self.cuts.geometry
        x = geometry.cut(x, geometry.tensor(k.copy())[:, None].expand(x.shape[:2]))
        g = ((x + self.offset).clamp(min=1e-300).log10() - self.mean) / self.std
        return g.clamp(-100, 100).float()

    def forward(self, x: Tensor, k: np.ndarray, bfloat16: bool = False) -> Tensor:
        """With `bfloat16` the convolutions use that type. Their means and what follows never do."""
        g = self.prepare(x, k)
        if self.smoothed:
            g = torch.cat([g, self.code(k)[..., None, None].expand(-1, 1, *g.shape[2:])], dim=1)
        with torch.autocast(g.device.type, torch.bfloat16) if bfloat16 else nullcontext():
            h = self.network[:-3](g)
        t: Tensor = self.network[-3:](h.float())
        return t


def evidence_flow() -> nn.Module:
    """p(t | k_s)."""
    return _maf(SUMMARIES, 1)


def limits(prior: Prior) -> tuple[np.ndarray, np.ndarray]:
    """The centre and half-width (d,) that map each parameter linearly to [-1, 1]."""
    low, high = prior.physical(np.stack([-prior.edges, prior.edges]))
    return (low + high) / 2, (high - low) / 2


class MafPosterior(Posterior):
    """The MAF is unbounded, so what it puts outside the prior is folded back at the edges."""

    def __init__(self, prior: Prior, cut: np.ndarray, flow: nn.Module, t: Tensor) -> None:
        super().__init__(prior, cut)
        self.flow, self.t = flow, t

    @torch.no_grad()
    def _each(self, function: Callable[[Tensor, Tensor], Tensor], x: np.ndarray) -> np.ndarray:
        """function(points, summaries), in chunks, for the points x (n, m, d)."""
        points, rows = like(self.t, x.astype("f4")).flatten(0, 1), torch.arange(x[..., 0].size)
        parts = [function(points[r], self.t[r // x.shape[1]]).cpu() for r in rows.split(CHUNK)]
        return torch.cat(parts).unflatten(0, x.shape[:2]).double().numpy()

    def draw(self, size: int, rng: np.random.Generator) -> np.ndarray:
        noise = rng.standard_normal((len(self), size, len(self.names)))
        v = self._each(lambda z, t: self.flow(t).transform.inv(z), noise)
        folded = 1 - np.abs((np.nan_to_num(v) + 1) % 4 - 2)
        centre, half = limits(self.prior)
        return self.prior.standardise(centre + half * folded)

    def log_density(self, u: np.ndarray) -> np.ndarray:
        """The sum of the flow's density over the mirror images of each point.

        There are 3^d. Those in the two parameters nearest to their edges are summed exactly, and
        every other parameter's images add a factor, as if it were independent.
        """
        theta, (centre, half) = self.prior.physical(u), limits(self.prior)
        v = (theta - centre) / half
        nearness = np.argsort(np.argsort(-np.abs(v)))
        exact = min(len(half), 2)

        def log_q(edges: Mapping[int, int]) -> np.ndarray:
            """At the image in edges[j], -1 or 1, of the jth nearest parameter. 0 is no edge."""
            image = v
            for j, edge in edges.items():
                image = np.where(nearness == j, 2 * edge - v, image) if edge else image
            return self._each(lambda p, t: self.flow(t).log_prob(p), image)

        corner = [log_q(dict(enumerate(edges))) for edges in product((0, -1, 1), repeat=exact)]
        total, own = logsumexp(corner, 0), corner[0]
        for j in range(exact, len(half)):
            total += logsumexp([own, log_q({j: -1}), log_q({j: 1})], 0) - own
        return np.asarray(total - np.log(half).sum() - self.prior.log_jacobian(theta))


@dataclass(frozen=True)
class Training:
    """Both stages draw a fresh k_s, turn and flip for each map. Arrays have a row for each."""

    fields: Fields
    theta: np.ndarray
    weights: np.ndarray
    split: Split
    rates: dict[str, float]
    steps: int | None
    batch: int
    seed: int
    team: Team
    full_precision: bool

    def _summaries(
        self, model: Summariser, x: Tensor, rng: np.random.Generator
    ) -> tuple[Tensor, np.ndarray]:
        k = np.full(len(x), np.inf)
        if model.smoothed and (ends := model.cuts.geometry.scale_range):
            k = ends[0] * (ends[1] / ends[0]) ** rng.random(len(x))
        turns = rng.integers(8, size=len(x)).tolist()
        moved = [(f.mT if n > 3 else f).rot90(n, (1, 2)) for f, n in zip(x, turns, strict=True)]
        # Only while it learns, so every score and posterior is of the one float32 network.
        bfloat16 = model.training and not self.full_precision and has_bfloat16(x.device)
        return model(torch.stack(moved), k, bfloat16), k

    def _fit(
        self,
        name: str,
        module: nn.Module,
        loss_of: Callable[[nn.Module, np.ndarray, Tensor, np.random.Generator], Tensor],
        checkpoint: Path,
    ) -> np.ndarray:
        training, validation = (
            Sampler(rows, self.weights).evenly(len(rows))
            for rows in (self.split.training, self.split.validation)
        )
        per_epoch = max(1, len(training) // self.batch)
        team, read = self.team, ReadAhead(self.fields, self.team.device)

        def rows_at(step: int) -> np.ndarray:
            epoch, at = divmod(step, per_epoch)
            order = stream(self.seed, f"order of the {name}", epoch).permutation(training)
            return team.share(order[at * self.batch :][: self.batch])

        def loss(module: nn.Module, rng: np.random.Generator, step: int) -> Tensor:
            x = read(rows := rows_at(step), rows_at(step + 1))
            return loss_of(module, rows, x, team.own(rng)).mean()

        def validate(module: nn.Module) -> float:
            rng = team.own(stream(self.seed, "validation"))
            parts = [
                loss_of(module, rows, self.fields.tensor(rows, team.device), rng)
                for rows in self.fields.batches(None, team.share(validation), team.device)
            ]
            return team.mean([torch.cat(parts).mean().nan_to_num(math.inf).item()])[0]

        steps = self.steps or EPOCHS[name] * per_epoch
        schedule = Epochs(steps, self.rates[name], WEIGHT_DECAY, per_epoch)
        stage = f"training the {name}"
        return fit(
            module,
            loss,
            validate,
            schedule,
            seed=self.seed,
            stage=stage,
            checkpoint=checkpoint,
            team=team,
        )

    def compressor(self, model: Summariser, prior: Prior, checkpoint: Path) -> np.ndarray:
        """Minimise -log q(theta | F(x, k_s)), eq. 1. Returns the history."""
        model.fit_scaling(self.fields, self.split.training)
        centre, half = limits(prior)
        v = model.cuts.geometry.tensor((self.theta - centre) / half).float()

        def loss_of(
            model: nn.Module, rows: np.ndarray, x: Tensor, rng: np.random.Generator
        ) -> Tensor:
            assert isinstance(model, Summariser)
            log_q: Tensor = model.flow(self._summaries(model, x, rng)[0]).log_prob(v[rows])
            return -log_q

        return self._fit("compressor", model, loss_of, checkpoint)

    def evidence(self, model: Summariser, flow: nn.Module, checkpoint: Path) -> np.ndarray:
        """Minimise -log p(t | k_s), with the compressor frozen. Returns the history."""

        def loss_of(
            flow: nn.Module, rows: np.ndarray, x: Tensor, rng: np.random.Generator
        ) -> Tensor:
            with torch.no_grad():
                t, k = self._summaries(model, x, rng)
            log_p: Tensor = flow(model.code(k)).log_prob(t)
            return -log_p

        return self._fit("evidence", flow, loss_of, checkpoint)
