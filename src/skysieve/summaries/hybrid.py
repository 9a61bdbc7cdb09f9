"""One compressor of the statistics and the fields, trained by VMIM on a plain split."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from skysieve.devices import beside
from skysieve.stage import Job, Notes
from skysieve.store.stage_files import StageFiles
from skysieve.streams import seeded_torch
from skysieve.summaries.embedding import new_network
from skysieve.summaries.linear import LinearCompression
from skysieve.summaries.networks import Network
from skysieve.summaries.own import check_same_part, network_fingerprint
from skysieve.summaries.vmim import Phase, VMIMCompressor, VMIMModel
from skysieve.training.loop import Schedule

HIDDEN, VALIDATION_DRAWS = 96, 1500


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
    def __init__(self, compressor: nn.Module, flow: nn.Module) -> None:
        super().__init__()
        self.compressor, self.flow = compressor, flow

    def forward(self, linear: Tensor, g: Tensor | None, context: Tensor) -> Tensor:
        t: Tensor = self.compressor(linear, g, context)
        return t

    def log_prob(self, u: Tensor, t: Tensor, context: Tensor) -> Tensor:
        u, t, context = beside(self, u.float(), t, context)
        log_q: Tensor = self.flow(torch.cat([t, context], -1)).log_prob(u)
        return log_q


class HybridCompressor(VMIMCompressor):
    """It trains on the statistics first, which is cheap. The network then starts from that result.

    With `two_point`, `linear` sees the spectra alone and there is no network: the baseline.
    """

    model: SummariserWithHead

    def __init__(self, linear: LinearCompression, two_point: bool = False) -> None:
        super().__init__(linear)
        design = self.design
        self.uses_statistics = two_point or bool(design.statistics)
        self.distributed = not two_point
        with seeded_torch(design.seed, "initial weights"):
            self.network = self.new_network() if design.network and not two_point else None
            self.model = self.new_model().eval()

    def new_network(self) -> Network:
        return new_network(self.design, self.statistics.context_size)

    @abstractmethod
    def new_model(self) -> SummariserWithHead:
        """It also sets `size`."""

    @property
    def is_slow(self) -> bool:  # type: ignore[override]
        return bool(self.model.compressor.needs_fields)

    def _fingerprint(self) -> np.ndarray:
        return network_fingerprint(self.network, self.design.cuts)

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
        if (network := self.network) is not None:
            batch = job.team.batch(network.batch)
            steps = job.steps or int(np.clip(100 * len(split.training) / batch, 4000, 40000))
            interval = int(np.clip(steps // 50, 150, network.interval))
            schedule = Schedule(steps, 3e-3, 0.05, interval, patience=4, gain=0.02)
            phase = Phase("network", schedule, batch, network.chunk, True, validation)
            if self.uses_statistics:
                phase = replace(phase, rate_of=_slow_for_old_weights, least_gain=0.0)
            phases.append(phase)
        return phases

    def train(self, job: Job, files: StageFiles) -> dict[str, Any]:
        if self.network is not None and job.config.training.batch:
            self.network.batch = job.config.training.batch
        return super().train(job, files)

    def fit(self, job: Job, files: StageFiles) -> Notes:
        notes = super().fit(job, files)
        if job.team.leads:
            files.write("part", self._fingerprint())
        return notes

    def load(self, files: StageFiles) -> None:
        super().load(files)
        check_same_part("network", files.read("part", np.ndarray), self._fingerprint(), 1e-3)

    def conditions(self, t: np.ndarray, cut: np.ndarray) -> Tensor:
        """What the head is given, for summaries t (n, size) at `cut` (n, n_probes)."""
        return torch.cat([torch.tensor(t[:, : self.size]), self.context(cut)], -1)

    @torch.no_grad()
    def estimate(self, t: np.ndarray, cut: np.ndarray) -> np.ndarray:
        """The centre of the head's posterior."""
        return np.asarray(self.model.flow(self.conditions(t, cut)).mean.double().numpy(force=True))


def _slow_for_old_weights(weight: str) -> float:
    return 1.0 if weight.startswith(("compressor.network", "compressor.join")) else 0.1
