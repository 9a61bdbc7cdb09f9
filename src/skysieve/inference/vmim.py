"""Variational mutual information maximisation: train the compressor and the posterior as one."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from skysieve.inference import des_paper
from skysieve.inference.des_paper import MixtureHead
from skysieve.inference.flows import PosteriorFlow
from skysieve.io.fields import Fields, ReadAhead
from skysieve.simulations.split import Split
from skysieve.streams import stream
from skysieve.summaries.compressor import Compressor, Features
from skysieve.summaries.des_paper import PaperCompressor, PaperFeatures
from skysieve.summaries.networks import Network
from skysieve.training.loop import Schedule, fit
from skysieve.training.team import ALONE, Team

VALIDATION_DRAWS, CUT_AT_ONCE = 1500, 16
WIDENINGS = (0.0, 0.1, 0.25)


class Model(nn.Module):
    """The trained weights: t = F(x, cut) and q(u | t, cut), which may be the DES paper's."""

    def __init__(
        self,
        features: Features,
        edges: np.ndarray,
        statistics: bool,
        network: Network | None,
        mixture: bool = False,
    ) -> None:
        super().__init__()
        summaries = 2 * len(edges) + (0 if mixture else 2)
        self.compressor = (
            PaperCompressor(features, network, summaries)
            if isinstance(features, PaperFeatures)
            else Compressor(features, statistics, network, summaries)
        )
        self.flow: MixtureHead | PosteriorFlow = (
            MixtureHead(len(edges), summaries, features.context)
            if mixture
            else PosteriorFlow(edges, summaries, features.context)
        )


@dataclass(frozen=True)
class Examples:
    """What training reads. Arrays have a row for each field."""

    features: Features
    fields: Fields
    projected: np.ndarray
    u: np.ndarray
    weights: np.ndarray
    ids: np.ndarray
    split: Split
    team: Team = ALONE


class Sampler:
    """Draws rows in proportion to their weights, in a time that does not grow with their number."""

    def __init__(self, rows: np.ndarray, weights: np.ndarray) -> None:
        self.rows, self.cumulative = rows, np.cumsum(weights[rows]) / weights[rows].sum()

    def at(self, quantiles: np.ndarray) -> np.ndarray:
        return self.rows[np.searchsorted(self.cumulative[:-1], quantiles)]

    def draw(self, n: int, rng: np.random.Generator) -> np.ndarray:
        return self.at(rng.random(n))

    def evenly(self, n: int) -> np.ndarray:
        return self.at((np.arange(n) + 0.5) / n)


@torch.no_grad()
def summarise(
    model: Model,
    features: Features,
    fields: Fields,
    rows: np.ndarray,
    projected: np.ndarray,
    cuts: np.ndarray,
    network: bool = True,
    label: str | None = None,
) -> Tensor:
    """Summaries (n, n_cuts, summaries) of the fields in `rows`.

    `projected` (n, ...) are their projected statistics, and `cuts` is (n, n_cuts, n_probes).
    """
    network = network and model.compressor.needs_fields
    out = torch.empty(len(rows), cuts.shape[1], model.compressor.summaries)
    every, device = np.arange(len(rows)), features.cuts.geometry.device
    for part in fields.batches(label, every, device) if network else [every]:
        x = features.read(fields, rows[part]) if network else None
        for j, cut in enumerate(cuts[part].swapaxes(0, 1)):
            fixed = torch.from_numpy(features.projection.select(projected[part], cut))
            g = None if x is None else features.network_input(x, cut)
            out[part, j] = model.compressor(fixed, g, features.code(cut)).cpu()
    return out


def train(
    model: Model, examples: Examples, steps: int | None, seed: int, checkpoints: Path
) -> dict[str, np.ndarray]:
    """Minimise -log q(u | F(x, cut), cut), with a fresh cut for each field (CAMELS paper, eq. 1).

    The cheap steps on the fixed statistics come first. The network then starts from their result,
    which it replaces only where it validates better. Returns each phase's history.
    """
    phases = {"statistics": model.compressor.uses_statistics, "network": model.compressor.network}
    histories = {
        name: _phase(model, examples, name, steps, seed, checkpoints / f"{name}.safetensors")
        for name, used in phases.items()
        if used
    }
    _fit_widening(model, examples, seed)
    return histories


def _validation(examples: Examples, n: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    rows = Sampler(examples.split.validation, examples.weights).evenly(n)
    return rows, examples.features.cuts.draw(n, stream(seed, "validation cuts"))


def _held_out(
    model: Model, e: Examples, rows: np.ndarray, cut: np.ndarray, network: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The arguments of the flow's log_prob for the fields in `rows`."""
    t = summarise(model, e.features, e.fields, rows, e.projected[rows], cut[:, None], network)
    return torch.from_numpy(e.u[rows]), t[:, 0], e.features.code(cut)


def _phase(
    model: Model, e: Examples, name: str, steps: int | None, seed: int, checkpoint: Path
) -> np.ndarray:
    network = model.compressor.network if name == "network" else None
    paper = isinstance(model.compressor, PaperCompressor)
    batch = e.team.batch(network.batch if network else des_paper.BATCH if paper else 256)
    sampler, cuts, team = Sampler(e.split.training, e.weights), e.features.cuts, e.team
    draws = max(0 if paper else VALIDATION_DRAWS, min(len(e.split.validation), 5000))
    validation = [team.share(x) for x in _validation(e, draws, seed)]
    stage = f"training on the {name}" if name == "statistics" else "training the network"
    read, chunk = ReadAhead(e.fields, cuts.geometry.device), network.chunk if network else batch
    size = max(chunk, CUT_AT_ONCE)

    def draw(rng: np.random.Generator) -> list[tuple[np.ndarray, np.ndarray]]:
        """This process's rows and cuts, in pieces that are read and cut at once."""
        rows, cut = team.share(sampler.draw(batch, rng)), team.share(cuts.draw(batch, rng))
        return [(rows[i : i + size], cut[i : i + size]) for i in range(0, len(rows), size)]

    def loss(model: Model, rng: np.random.Generator, step: int) -> Iterator[Tensor]:
        pieces, rng = draw(rng), team.own(rng)
        count = sum(len(rows) for rows, _ in pieces)
        following = [*pieces[1:], draw(stream(seed, stage, step + 1))[0]] if network else pieces
        for (rows, cut), (coming, _) in zip(pieces, following, strict=True):
            fixed = torch.from_numpy(e.features.projection.select(e.projected[rows], cut))
            g, code, u = None, e.features.code(cut), torch.from_numpy(e.u[rows])
            if network:
                g = e.features.training_input(read(rows, coming), cut, rng)
            for part in (slice(i, i + chunk) for i in range(0, len(rows), chunk)):
                t = model.compressor(fixed[part], None if g is None else g[part], code[part])
                yield -model.flow.log_prob(u[part], t, code[part]).sum() / count

    def validate(model: Model) -> float:
        # Widths overfit before centres do, and are put right afterwards: do not stop for them.
        arguments = _held_out(model, e, validation[0], validation[1], network is not None)
        return min(
            team.mean([-model.flow.log_prob(*arguments, w).mean().item() for w in WIDENINGS])
        )

    passes = len(e.split.training) / batch
    schedule: Schedule
    if paper:
        steps = steps or (des_paper.MAP_STEPS if network else des_paper.SPECTRUM_STEPS)
        schedule = des_paper.Compression(steps, 1e-3, interval=max(50, steps // 250))
    elif network:
        steps = steps or int(np.clip(100 * passes, 4000, 40000))
        interval = int(np.clip(steps // 50, 150, network.interval))
        schedule = Schedule(steps, 3e-3, 0.05, interval, patience=4, gain=0.02)
    else:
        steps = steps or int(np.clip(100 * passes, 1500, 15000))
        schedule = Schedule(steps, 3e-3, 0.05, max(50, steps // 30))
    trained = bool(network) and model.compressor.uses_statistics

    def rate_of(weight: str) -> float:
        new = weight.startswith(("compressor.network", "compressor.join"))
        return 0.1 if trained and not new else 1.0

    before = {key: value.clone() for key, value in model.state_dict().items()}
    history = fit(
        model,
        loss,
        validate,
        schedule,
        seed=seed,
        stage=stage,
        checkpoint=checkpoint,
        rate_of=rate_of,
        team=team,
    )
    if network and trained and history[0, 2] - np.nanmin(history[:, 2]) < network.least_gain:
        model.load_state_dict(before)
    return history


def _fit_widening(model: Model, e: Examples, seed: int) -> None:
    """Rescale the posterior's widths to the errors made on the validation set.

    One common factor is free. A Gaussian prior holds back its variation with the parameter and
    the cut, which a small validation set would otherwise fill with noise.
    """
    if not isinstance(model.flow, PosteriorFlow):
        return  # a mixture head is used for no posterior
    arguments = _held_out(model, e, *_validation(e, 4 * VALIDATION_DRAWS, seed), network=True)
    evidence = min(len(e.split.validation), 2 * len(np.unique(e.ids[e.split.validation])))
    layer = model.flow.widening.requires_grad_(True)
    optimiser = torch.optim.LBFGS(layer.parameters(), max_iter=25, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        spread = (layer.weight**2).sum() / 0.02**2 + layer.bias.var(correction=0) / 0.03**2
        value = -model.flow.log_prob(*arguments).mean() + spread / (2 * evidence)
        layer.weight.grad, layer.bias.grad = torch.autograd.grad(value, [layer.weight, layer.bias])
        return value.detach()

    optimiser.step(objective)
    layer.requires_grad_(False)
