"""DeepSphere's layers, on fields (n, nodes, features) in NEST order, and the default network."""

import math
from typing import Any, Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn import functional as F

from skysieve.geometry.graph import as_tensor, laplacian
from skysieve.geometry.pixels import Pixels
from skysieve.summaries.networks import Network, Renormalisation, standardise

NODES, WIDTH = 2000, 32
"""The default network pools until it has at most that many nodes, and then convolves."""


class Graph:
    """A symmetric operator on the nodes. It is no weight, so copies of a network share it."""

    def __init__(self, matrix: sparse.csr_array) -> None:
        self.matrix = as_tensor(matrix)

    def beside(self, x: Tensor) -> Tensor:
        self.matrix = self.matrix.to(x.device)
        return self.matrix

    def __deepcopy__(self, memo: Any) -> Self:
        return self


class _Convolution(torch.autograd.Function):
    """Written out, a field at a time: autograd would copy every term several times."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, graph: Graph) -> Tensor:
        L, y = graph.beside(x), x.new_empty(*x.shape[:2], weight.shape[2])
        ctx.matrix, ctx.terms = L, []
        for field, out in zip(x.contiguous(), y, strict=True):
            t = [field, L @ field]
            while len(t) < len(weight):
                t.append(torch.addmm(t[-2], L, t[-1], beta=-1, alpha=2))
            for k, (term, w) in enumerate(zip(t, weight, strict=True)):
                out.addmm_(term, w, beta=min(k, 1))
            ctx.terms += [t] * ctx.needs_input_grad[1]
        ctx.save_for_backward(weight)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        """By Clenshaw's recurrence."""
        (weight,), fields = ctx.saved_tensors, []
        of_weight = torch.zeros_like(weight)
        for t, g in zip(ctx.terms, gradient.contiguous(), strict=True):
            b: list[Tensor] = []
            for k in reversed(range(len(weight))):
                of_weight[k].addmm_(t[k].T, g)
                b.append(b[-2].addmm_(g, weight[k].T, beta=-1) if len(b) > 1 else g @ weight[k].T)
                if len(b) > 1:
                    b[-1].addmm_(ctx.matrix, b[-2], alpha=2 if k else 1)
            fields.append(b[-1])
        del ctx.terms
        return torch.stack(fields), of_weight, None


class _Product(torch.autograd.Function):
    """L x. Autograd would transpose L, which is symmetric."""

    @staticmethod
    def forward(ctx: Any, L: Tensor, x: Tensor) -> Tensor:
        ctx.matrix = L
        return L @ x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, ctx.matrix @ gradient.contiguous()


def _convolve_batch(x: Tensor, weight: Tensor, graph: Graph) -> Tensor:
    """As `_Convolution`, in a few large products, which a GPU needs."""
    L, t = graph.beside(x), [x.swapaxes(0, 1).reshape(x.shape[1], -1)]
    while len(t) < len(weight):
        product = _Product.apply(L, t[-1])
        t.append(2 * product - t[-2] if len(t) > 1 else product)
    terms = torch.cat([term.view(x.shape[1], len(x), -1) for term in t], 2)
    return (terms @ weight.flatten(0, 1)).swapaxes(0, 1)


class Chebyshev(nn.Module):
    """sum_k T_k(L) x W_k over `terms` polynomials of the graph's Laplacian."""

    def __init__(self, graph: Graph, inputs: int, outputs: int, terms: int, bias: bool) -> None:
        super().__init__()
        self.graph, std = graph, 1 / math.sqrt(inputs * (terms + 0.5) / 2)
        self.weight = nn.Parameter(torch.empty(terms, inputs, outputs))
        nn.init.trunc_normal_(self.weight, 0, std, -2 * std, 2 * std)
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        convolve = _Convolution.apply if x.is_cpu else _convolve_batch
        y: Tensor = convolve(x, self.weight, self.graph)
        return y if self.bias is None else y + self.bias


class PseudoConvolution(nn.Linear):
    """From a pixel's four children to that pixel."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(4 * inputs, outputs)
        nn.init.xavier_uniform_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.reshape(len(x), -1, self.in_features))


class Padding(nn.Module):
    """Fields (n, channels, n_pixels) as (n, nodes, channels), filled out to pixels of `nside`."""

    places: Tensor

    def __init__(self, pixels: Pixels, nside: int) -> None:
        super().__init__()
        self.coarse = pixels.parents(nside)[0].pixels
        padded = Pixels(nside, self.coarse).children(pixels.nside)
        self.nodes = len(padded)
        self.register_buffer("places", torch.from_numpy(padded.places(pixels.pixels)), False)

    def forward(self, x: Tensor) -> Tensor:
        return x.new_zeros(len(x), self.nodes, x.shape[1]).index_copy_(1, self.places, x.mT)


class SphereNetwork(Network):
    """Pseudo-convolutions down to a small graph, then two Chebyshev layers and a last pooling.

    As on a flat map, the features are the means of every layer. Its cuts cost two transforms for
    each channel, so it is given up sooner than others, and must gain more to be kept.
    """

    interval, least_gain = 150, 0.025

    def __init__(self, pixels: Pixels, channels: int, context: int) -> None:
        super().__init__()
        self.batch = int(np.clip(2**21 // (channels * len(pixels)), 4, 32))
        pools = min(
            max(1, math.ceil(math.log(len(pixels) / NODES, 4))), pixels.nside.bit_length() - 2
        )
        self.padding = Padding(pixels, pixels.nside >> (pools + 1))
        nodes = Pixels(pixels.nside >> (pools + 1), self.padding.coarse).children(
            pixels.nside >> pools
        )
        graph = Graph(laplacian(nodes, 8))
        self.layers = nn.ModuleList(
            [PseudoConvolution(WIDTH if i else channels, WIDTH) for i in range(pools)]
            + [Chebyshev(graph, WIDTH, WIDTH, 3, False) for _ in range(2)]
            + [PseudoConvolution(WIDTH, WIDTH)]
        )
        self.shifts = nn.Linear(context, WIDTH * len(self.layers))
        self.features = WIDTH * len(self.layers) + 2 * channels
        self.normalise = Renormalisation(self.features)

    def forward(self, g: Tensor, code: Tensor) -> Tensor:
        g, moments = standardise(g, g.new_ones(1, 1, g.shape[-1]))
        h, features = self.padding(g), [moments]
        inside = self.padding(g.new_ones(1, 1, g.shape[-1]))
        for layer, shift in zip(self.layers, self.shifts(code).split(WIDTH, 1), strict=True):
            h = F.silu(layer(h) + shift[:, None])
            inside = inside.view(1, h.shape[1], -1).mean(2, keepdim=True)
            features.append(((inside / inside.sum()).mT @ h)[:, 0])
        normalised: Tensor = self.normalise(torch.cat(features, 1))
        return normalised
