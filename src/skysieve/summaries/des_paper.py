"""The DES paper's compressors on the sphere: Table 3's for maps, and IV.1.3's for spectra."""

import copy

import numpy as np
import torch
from torch import Tensor, nn

from skysieve.devices import beside
from skysieve.errors import InputError
from skysieve.geometry import SmoothedSphere
from skysieve.geometry.graph import laplacian
from skysieve.geometry.pixels import Pixels
from skysieve.summaries.compressor import Compressor, Features
from skysieve.summaries.deepsphere import Chebyshev, Graph, Padding, PseudoConvolution
from skysieve.summaries.networks import Network
from skysieve.summaries.projection import Projection

TERMS, WIDTH, POOLINGS, EPSILON = 5, 256, 5, 1e-3


class Residual(nn.Sequential):
    """x + f(f(x)), where each f is a Chebyshev convolution, a ReLU and a layer norm."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        for _ in range(2):
            self.append(Chebyshev(graph, WIDTH, WIDTH, TERMS, True))
            self.extend(nn.Sequential(nn.ReLU(), nn.LayerNorm(WIDTH, EPSILON)))

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = x + super().forward(x)
        return y


class PaperNetwork(Network):
    """Table 3, on the channels that are `on`. It pools from nside 512 to 16, or in proportion."""

    batch = 256

    def __init__(self, pixels: Pixels, on: list[int], summaries: int) -> None:
        super().__init__()
        if not (nside := pixels.nside >> POOLINGS):
            raise InputError(f"des-paper needs nside {2**POOLINGS} or more, not {pixels.nside}.")
        self.on, self.features, self.padding = on, summaries, Padding(pixels, nside)
        coarse = Pixels(nside, self.padding.coarse)
        graphs = [Graph(laplacian(coarse.children(nside * step))) for step in (4, 2, 1)]
        layers: list[nn.Module] = []
        for inputs, outputs in ((len(on), 32), (32, 64), (64, 128)):
            layers += [PseudoConvolution(inputs, outputs), nn.ReLU(inplace=True)]
        for graph, inputs in zip(graphs, (128, WIDTH), strict=False):
            layers += [Chebyshev(graph, inputs, WIDTH, TERMS, False), nn.ReLU()]
            layers += [nn.LayerNorm(WIDTH, EPSILON), PseudoConvolution(WIDTH, WIDTH), nn.ReLU()]
        layers += [Residual(graphs[-1]) for _ in range(5)]
        size = WIDTH * len(coarse)
        layers += [nn.Flatten(), nn.LayerNorm(size, EPSILON), nn.Dropout(0.01)]
        self.layers = nn.Sequential(*layers, nn.Linear(size, summaries))

    @property
    def chunk(self) -> int:
        """On the host, fresh memory costs more than small products."""
        return max(1, (2**19 if self.padding.places.is_cpu else 2**23) // self.padding.nodes)

    def forward(self, g: Tensor, code: Tensor) -> Tensor:
        t: Tensor = self.layers(self.padding(g if len(self.on) == g.shape[1] else g[:, self.on]))
        return t


class PaperCompressor(Compressor):
    """The network alone gives the summaries. Without one, the network for spectra does."""

    def __init__(self, features: Features, network: Network | None, summaries: int) -> None:
        nn.Module.__init__(self)
        self.network, self.uses_statistics, self.summaries = network, network is None, summaries
        if network is None:
            width = features.projection.width
            blocks = [(nn.Linear(n, 1024), nn.ReLU(), nn.Dropout(0.1)) for n in (width, 1024)]
            self.head = nn.Sequential(
                nn.LayerNorm(width, EPSILON), *blocks[0], *blocks[1], nn.Linear(1024, summaries)
            )

    @property
    def needs_fields(self) -> bool:
        return self.network is not None

    def forward(self, fixed: Tensor, g: Tensor | None, code: Tensor) -> Tensor:
        (fixed,) = beside(self, fixed)
        t: Tensor = self.head(fixed) if self.network is None else self.network(g, code)
        return t


class Unprojected(Projection):
    """Passes the spectra on as they are."""

    def fit(self, z: np.ndarray, *others: np.ndarray | None) -> np.ndarray:
        return self(z)

    def __call__(self, z: np.ndarray) -> np.ndarray:
        return z[:, None, self.allowed[-1]].astype(np.float32)

    def select(self, projected: np.ndarray, cut: np.ndarray) -> np.ndarray:
        return np.array(projected[:, 0])


class PaperFeatures(Features):
    """The network sees the smoothed, noisy maps over their r.m.s., and no other transform."""

    def two_point(self) -> Features:
        twin = copy.copy(self)
        twin.projection = Unprojected(self.statistics, self.cuts, self.projection.parameters, True)
        twin.projection.width = int(twin.projection.allowed[-1].sum())
        return twin

    def _scaled(self, x: Tensor) -> Tensor:
        return x.float() / self.preprocessing.unit.float()

    def network_input(self, x: Tensor, cut: np.ndarray) -> Tensor:
        return self._scaled(self.cuts.geometry.cut(x, torch.from_numpy(cut)))

    def training_input(self, x: Tensor, cut: np.ndarray, rng: np.random.Generator) -> Tensor:
        """With fresh white noise."""
        assert isinstance(self.cuts.geometry, SmoothedSphere)
        return self._scaled(self.cuts.geometry.noisy(x, rng))

    def network(self) -> Network:
        sphere = self.cuts.geometry
        assert isinstance(sphere, SmoothedSphere)
        return PaperNetwork(sphere.pixels, sphere.on, 2 * self.projection.parameters)
