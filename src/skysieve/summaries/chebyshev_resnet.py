"""A residual network of Chebyshev convolutions on HEALPix (Thomsen et al. 2025, Table 3)."""

from torch import Tensor, nn

from skysieve.errors import InputError
from skysieve.geometry.graph import laplacian
from skysieve.geometry.pixels import Pixels
from skysieve.summaries.deepsphere import Chebyshev, Graph, Padding, PseudoConvolution
from skysieve.summaries.networks import Network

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


class ChebyshevResNet(Network):
    """Table 3, on the channels that are `on`. It pools from nside 512 to 16, or in proportion."""

    batch = 256

    def __init__(self, pixels: Pixels, on: list[int], summaries: int) -> None:
        super().__init__()
        if not (nside := pixels.nside >> POOLINGS):
            raise InputError(f"This network needs nside {2**POOLINGS} or more, not {pixels.nside}.")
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
