"""The default compressor: fixed statistics, joined with a network that adds what they miss."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from skysieve.devices import beside
from skysieve.errors import InputError
from skysieve.geometry import Flat, Sphere, Vector
from skysieve.simulations.field_set import FieldSet
from skysieve.stage import Job, Notes
from skysieve.store.stage_files import StageFiles
from skysieve.streams import seeded_torch
from skysieve.summaries.deepsphere import SphereNetwork
from skysieve.summaries.heads import MixtureHead, PosteriorFlow
from skysieve.summaries.linear import LinearCompression
from skysieve.summaries.networks import FlatNetwork, Network, VectorNetwork
from skysieve.summaries.own import OwnNetwork, check_same_part, sample_output
from skysieve.summaries.vmim import Phase, VMIMCompressor, VMIMModel
from skysieve.training.loop import Schedule

HIDDEN, VALIDATION_DRAWS = 96, 1500
MAX_ENTRIES = 32
"""A vector up to this long may go to the likelihood without compression."""

JITTER = 0.15
"""Noise that the likelihood's training adds to the estimates, in units of the posterior's width.
Where the data leave a direction free they lie on a surface, which has no density."""

WIDENINGS = (0.0, 0.1, 0.25)
"""Early stopping takes the best of these log widths. Widths overfit before centres do."""


class Summariser(nn.Module):
    """t = (linear estimate of u, 0, ...) + MLP(linear summaries, network features, cut).

    The network's share starts at zero, so it adds only what the statistics miss.
    """

    def __init__(
        self, linear: LinearCompression, uses_statistics: bool, network: Network | None, size: int
    ) -> None:
        super().__init__()
        self.d, self.uses_statistics, self.size = linear.d, uses_statistics, size
        inputs = len(linear.groups) * linear.width + self.d
        self.fixed = nn.Linear(inputs + linear.statistics.context_size, HIDDEN)
        last = nn.Linear(HIDDEN, size)
        with torch.no_grad():
            last.weight[: self.d] *= 0.1
            last.bias.zero_()
        self.head = nn.Sequential(nn.SiLU(), nn.Linear(HIDDEN, HIDDEN), nn.SiLU(), last)
        self.network = network
        if network is not None:
            self.join = nn.Linear(network.features, HIDDEN, bias=False)
            if uses_statistics:
                nn.init.zeros_(self.join.weight)

    @property
    def needs_fields(self) -> bool:
        """False too where the network never validated better than the statistics alone."""
        return self.network is not None and bool(self.join.weight.any())

    def forward(self, linear: Tensor, g: Tensor | None, context: Tensor) -> Tensor:
        linear, context = beside(self, linear, context)
        if not self.uses_statistics:
            linear = torch.zeros_like(linear)
        hidden = self.fixed(torch.cat([linear, context], dim=1))
        if self.network is not None and g is not None:
            hidden = hidden + self.join(self.network(g, context))
        estimate = nn.functional.pad(linear[:, -self.d :], (0, self.size - self.d))
        t: Tensor = estimate + self.head(hidden)
        return t


class SummariserWithHead(VMIMModel):
    def __init__(self, compressor: nn.Module, flow: PosteriorFlow | MixtureHead) -> None:
        super().__init__()
        self.compressor, self.flow = compressor, flow

    def forward(self, linear: Tensor, g: Tensor | None, context: Tensor) -> Tensor:
        t: Tensor = self.compressor(linear, g, context)
        return t

    def log_prob(self, u: Tensor, t: Tensor, context: Tensor, widen: float = 0.0) -> Tensor:
        u, t, context = beside(
            self, u if isinstance(self.flow, PosteriorFlow) else u.float(), t, context
        )
        log_q: Tensor = self.flow(torch.cat([t, context], -1), widen).log_prob(u)
        return log_q


class HybridCompressor(VMIMCompressor):
    """It trains on the statistics first, which is cheap. The network then starts from that result.

    With `two_point`, `linear` sees the spectra alone and there is no network: the baseline.
    """

    may_pass_entries = True
    trains_network: Callable[[], bool] = staticmethod(lambda: True)
    """Asked when training starts, if the statistics could do without the network."""
    model: SummariserWithHead

    def __init__(self, linear: LinearCompression, two_point: bool = False) -> None:
        super().__init__(linear)
        design = self.design
        self.uses_statistics = two_point or bool(design.statistics)
        self.distributed = not two_point
        with seeded_torch(design.seed, "initial weights"):
            self.network = self.new_network() if design.network and not two_point else None
            self.model = self.new_model().eval()
        is_vector = isinstance(design.cuts.geometry, Vector)
        is_short = is_vector and math.prod(design.field_shape) <= MAX_ENTRIES
        self.passes_entries = is_short and self.may_pass_entries and not design.own.summaries

    def new_network(self) -> Network:
        own, cuts, context = self.design.own.network, self.design.cuts, self.statistics.context_size
        if own is not None:
            module = copy.deepcopy(own) if isinstance(own, nn.Module) else own()
            if not isinstance(module, nn.Module):
                raise InputError(
                    "`network` must be a torch module, or a function that returns one."
                )
            return OwnNetwork(module, cuts)
        if isinstance(cuts.geometry, Flat):
            return FlatNetwork(cuts.geometry, cuts.channels, context)
        if isinstance(cuts.geometry, Sphere):
            return SphereNetwork(cuts.geometry.pixels, cuts.channels, context)
        return VectorNetwork(math.prod(self.design.field_shape), context)

    def new_model(self) -> SummariserWithHead:
        """It also sets `size`."""
        self.size = 2 * self.linear.d + 2
        summariser = Summariser(self.linear, self.uses_statistics, self.network, self.size)
        head = PosteriorFlow(self.design.frame.edges, self.size, self.statistics.context_size)
        return SummariserWithHead(summariser, head)

    @property
    def is_slow(self) -> bool:  # type: ignore[override]
        return bool(self.model.compressor.needs_fields)

    def _fingerprint(self) -> np.ndarray:
        """What the user's own network makes of fixed fields. Empty if there is none."""
        if not isinstance(self.network, OwnNetwork):
            return np.empty(0)
        module = copy.deepcopy(self.network.module).cpu()
        return sample_output(module, self.design.cuts).double().numpy().ravel()

    def settings(self, job: Job) -> list[Any]:
        """Not the stated prior."""
        kind = [type(self).__name__, self.uses_statistics, self.network is not None]
        training = job.config.training.model_dump(exclude={"device"})
        return [kind, self._fingerprint().astype("f4"), training, job.simulations.split.validation]

    def phases(self, job: Job) -> list[Phase]:
        split, phases = job.simulations.split, []
        validation = max(VALIDATION_DRAWS, min(len(split.validation), 5000))
        if self.uses_statistics:
            batch = job.team.batch(256)
            steps = job.steps or int(np.clip(100 * len(split.training) / batch, 1500, 15000))
            schedule = Schedule(steps, 3e-3, 0.05, max(50, steps // 30))
            phases.append(Phase("statistics", schedule, batch, batch, False, validation))
        if (network := self.network) is not None and (not phases or self.trains_network()):
            batch = job.team.batch(network.batch)
            steps = job.steps or int(np.clip(100 * len(split.training) / batch, 4000, 40000))
            interval = int(np.clip(steps // 50, 150, network.interval))
            schedule = Schedule(steps, 3e-3, 0.05, interval, patience=4, gain=0.02)
            phase = Phase("network", schedule, batch, network.chunk, True, validation)
            if self.uses_statistics:
                phase = replace(phase, rate_of=_slow_for_old_weights, least_gain=network.least_gain)
            phases.append(phase)
        return phases

    def validation_loss(self, model: VMIMModel, *batch: Tensor) -> list[float]:
        assert isinstance(model, SummariserWithHead)
        u, t, context = batch
        return [-model.log_prob(u, t, context, widen).mean().item() for widen in WIDENINGS]

    def train(self, job: Job, files: StageFiles) -> dict[str, Any]:
        if self.network is not None and job.config.training.batch:
            self.network.batch = job.config.training.batch
        histories = super().train(job, files)
        if isinstance(flow := self.model.flow, PosteriorFlow):
            simulations, alone = job.simulations, replace(job, team=job.team.alone())
            u, *c = self.validation_batch(alone, 4 * VALIDATION_DRAWS, self.is_slow)(self.model)
            validation = simulations.split.validation
            independent = min(len(validation), 2 * len(np.unique(simulations.groups[validation])))
            flow.fit_widening(u, torch.cat(c, -1), independent)
        return histories

    def fit(self, job: Job, files: StageFiles) -> Notes:
        notes = super().fit(job, files)
        if job.team.leads:
            files.write("part", self._fingerprint())
        return notes

    def load(self, files: StageFiles) -> None:
        super().load(files)
        check_same_part("network", files.read("part", np.ndarray), self._fingerprint(), 1e-3)

    def compress(self, data: FieldSet, cuts: np.ndarray) -> np.ndarray:
        t = super().compress(data, cuts)
        if not self.passes_entries:
            return t
        x = data.fields.tensor(data.rows, self.design.cuts.geometry.device)
        entries = [self.network_input(x, cut).flatten(1).cpu() for cut in cuts.swapaxes(0, 1)]
        return np.concatenate([t, np.stack(entries, 1)], -1)

    def conditions(self, t: np.ndarray, cut: np.ndarray) -> Tensor:
        """What the head is given, for summaries t (n, size) at `cut` (n, n_probes)."""
        return torch.cat([torch.tensor(t[:, : self.size]), self.context(cut)], -1)

    @torch.no_grad()
    def estimate(self, t: np.ndarray, cut: np.ndarray) -> np.ndarray:
        """The centre of the head's posterior."""
        return np.asarray(self.model.flow(self.conditions(t, cut)).mean.double().numpy(force=True))

    @property
    def likelihood_size(self) -> int:
        return self.linear.d

    @torch.no_grad()
    def for_likelihood(
        self, t: np.ndarray, cut: np.ndarray, noise: np.ndarray | None = None
    ) -> np.ndarray:
        s, flow = t[:, : self.likelihood_size], self.model.flow
        if noise is None or not isinstance(flow, PosteriorFlow):
            return s
        offsets = flow(self.conditions(t, cut)).offsets(torch.tensor(noise))
        return np.asarray(s + (JITTER * offsets).numpy(force=True))


def _slow_for_old_weights(weight: str) -> float:
    return 1.0 if weight.startswith(("compressor.network", "compressor.join")) else 0.1
