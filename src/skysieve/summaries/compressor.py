"""The compressor: fixed statistics and a network, joined and conditioned on the cut."""

import copy
import math

import numpy as np
import torch
from torch import Tensor, nn

from skysieve.devices import beside
from skysieve.errors import InputError
from skysieve.geometry import Cuts, Flat, SmoothedSphere, Sphere, Vector
from skysieve.geometry.vector import MAX_ENTRIES
from skysieve.io.fields import Fields
from skysieve.summaries.deepsphere import SphereNetwork
from skysieve.summaries.flat_statistics import FlatStatistics
from skysieve.summaries.networks import FlatNetwork, Network, VectorNetwork
from skysieve.summaries.own import OwnStatistics, WithOwnStatistics
from skysieve.summaries.preprocessing import Standardiser
from skysieve.summaries.projection import Projection
from skysieve.summaries.sphere_statistics import SphereStatistics
from skysieve.summaries.statistics import FixedStatistics, VectorStatistics

HIDDEN = 96
MAX_MAP_CHANNELS = 32


class Features:
    """Everything between a raw field and the trained weights.

    Simulations and observations pass through this one object, which is saved with the run.
    """

    def __init__(self, cuts: Cuts, parameters: int, own: OwnStatistics | None = None) -> None:
        self.cuts = cuts
        self.statistics = _statistics(cuts)
        if own is not None:
            self.statistics = WithOwnStatistics(self.statistics, cuts, own)
        self.preprocessing = self.statistics.preprocessing
        self.standardiser = Standardiser(len(self.statistics.labels))
        self.scaling = nn.ModuleList([self.standardiser, *self.statistics.transforms])
        self.projection = Projection(self.statistics, cuts, parameters)
        self.context = self.code(cuts.rungs).shape[1]

    def two_point(self) -> "Features":
        """The same, but for a projection that sees the spectra alone."""
        twin = copy.copy(self)
        twin.projection = Projection(self.statistics, self.cuts, self.projection.parameters, True)
        return twin

    def code(self, cut: np.ndarray) -> Tensor:
        """Cuts (n, n_probes) as networks see them: on, uncut, log scale, and levels reached."""
        low, high = self.cuts.geometry.scale_range or (1.0, 1.0)
        position = np.log(np.clip(cut, low, high) / low) / (math.log(high / low) or 1.0)
        reached = cut[..., None] >= self.projection.levels
        parts = [np.stack([cut > 0, np.isinf(cut), 2 * position - 0.5], -1), reached]
        return torch.from_numpy(np.concatenate(parts, -1).reshape(len(cut), -1) - 0.5).float()

    def project(self, z: np.ndarray) -> np.ndarray:
        """The projected summaries at every level, from standardised statistics z."""
        return self.projection(z * self.standardiser.varies)

    def read(self, fields: Fields, rows: np.ndarray) -> Tensor:
        return fields.tensor(rows, self.cuts.geometry.device)

    def network_input(self, x: Tensor, cut: np.ndarray) -> Tensor:
        """Raw fields, cut first and transformed after. What the cut removes whole is zero."""
        geometry = self.cuts.geometry
        k = geometry.tensor(cut[:, self.cuts.probe_of_channel])
        g = self.preprocessing(geometry.cut(self.preprocessing.rescale(x), k))
        return torch.where(geometry.kept(k), g.clamp(-1e3, 1e3), 0).float()

    def training_input(self, x: Tensor, cut: np.ndarray, rng: np.random.Generator) -> Tensor:
        return self.cuts.geometry.augment(self.network_input(x, cut), rng)

    def network(self) -> Network:
        """The default one."""
        geometry, channels = self.cuts.geometry, self.cuts.channels
        if isinstance(geometry, Flat):
            return FlatNetwork(geometry, channels, self.context)
        if isinstance(geometry, Sphere):
            return SphereNetwork(geometry.pixels, channels, self.context)
        return VectorNetwork(channels * geometry.shape[0], self.context)


def check_size(cuts: Cuts) -> None:
    """Refuse fields with more statistics than can be fitted."""
    if isinstance(cuts.geometry, Flat | Sphere) and cuts.channels > MAX_MAP_CHANNELS:
        raise InputError(
            f"The fields have {cuts.channels} channels; the limit is {MAX_MAP_CHANNELS}."
        )
    if isinstance(cuts.geometry, Vector) and cuts.channels * cuts.geometry.shape[0] > MAX_ENTRIES:
        raise InputError(
            f"The vectors have {cuts.channels} channels of {cuts.geometry.shape[0]} entries; "
            f"the limit is {MAX_ENTRIES} values in all."
        )


def _statistics(cuts: Cuts) -> FixedStatistics:
    if isinstance(cuts.geometry, Flat):
        return FlatStatistics(cuts.geometry, cuts.channels, cuts.ladder.tolist())
    if isinstance(cuts.geometry, Sphere):
        bands = 32 if isinstance(cuts.geometry, SmoothedSphere) else 14
        return SphereStatistics(cuts.geometry, cuts.channels, cuts.ladder.tolist(), bands)
    assert isinstance(cuts.geometry, Vector)
    return VectorStatistics(cuts.geometry, cuts.channels, cuts.ladder.tolist())


class Compressor(nn.Module):
    """Summaries t = (estimate of u, 0, ...) + MLP(projected statistics, network features, cut).

    The network's share starts at zero, so it adds only what the statistics miss.
    """

    def __init__(
        self, features: Features, statistics: bool, network: Network | None, summaries: int
    ) -> None:
        super().__init__()
        projection = features.projection
        self.d, self.uses_statistics = projection.parameters, statistics
        self.summaries = summaries
        inputs = len(projection.groups) * projection.width + self.d
        self.fixed = nn.Linear(inputs + features.context, HIDDEN)
        last = nn.Linear(HIDDEN, self.summaries)
        with torch.no_grad():
            last.weight[: self.d] *= 0.1
            last.bias.zero_()
        self.head = nn.Sequential(nn.SiLU(), nn.Linear(HIDDEN, HIDDEN), nn.SiLU(), last)
        self.network = network
        if self.network is not None:
            self.join = nn.Linear(self.network.features, HIDDEN, bias=False)
            if statistics:
                nn.init.zeros_(self.join.weight)

    @property
    def needs_fields(self) -> bool:
        """False too where the network never validated better than the statistics alone."""
        return self.network is not None and bool(self.join.weight.any())

    def forward(self, fixed: Tensor, g: Tensor | None, code: Tensor) -> Tensor:
        """Summaries (n, summaries). Without the cut fields `g`, from the statistics alone."""
        fixed, code = beside(self, fixed, code)
        if not self.uses_statistics:
            fixed = torch.zeros_like(fixed)
        hidden = self.fixed(torch.cat([fixed, code], dim=1))
        if self.network is not None and g is not None:
            hidden = hidden + self.join(self.network(g, code))
        estimate = nn.functional.pad(fixed[:, -self.d :], (0, self.summaries - self.d))
        t: Tensor = estimate + self.head(hidden)
        return t
