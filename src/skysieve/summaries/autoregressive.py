"""An autoregressive model of a map: each pixel's distribution, given its earlier neighbours.

It never sees the parameters. How a field departs from it, its Fisher vector (Jaakkola & Haussler
1998), sums up the local patterns that spectra and moments miss.
"""

from itertools import permutations, product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skysieve.devices import like
from skysieve.training.members import soft_clip

HIDDEN, DEGREES = 32, 8
"""The network's width, and the degrees of freedom of a pixel's Student t distribution."""

SYMMETRIES = 8
"""All those of a square, or a cube's reflections."""

CHUNK = 2**10
"""The pixels that are taken at once. Their activations stay in the processor's cache."""


def _symmetric_neighbours(dimensions: int) -> tuple[np.ndarray, np.ndarray]:
    """The offsets (k, dimensions) around a pixel, and the inputs (SYMMETRIES, 13 or 14, k) of them.

    The first input is the mean of the nearest earlier pixels, and the others are the 12 or 13
    earlier ones less that mean. What is earlier differs for each symmetry of the grid.
    """
    reach = 2 if dimensions == 2 else 1
    offsets = np.array([*product(range(-reach, reach + 1), repeat=dimensions)])
    earlier = offsets[: len(offsets) // 2]
    is_nearest = np.abs(earlier).sum(1) == 1
    symmetries = [*product(permutations(range(dimensions)), product((1, -1), repeat=dimensions))]
    picks = np.array(
        [
            (earlier[:, None, order] * signs == offsets).all(2)
            for order, signs in symmetries[:SYMMETRIES]
        ]
    )
    mean = picks[:, is_nearest].mean(1, keepdims=True)
    return offsets, np.hstack([mean, 1.5 * (picks - mean)])


class PixelModel(nn.Module):
    """For one channel, of preprocessed fields g (n, *shape) on a periodic grid."""

    size = 3 * (HIDDEN + 1)
    inputs: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = shape
        self.offsets, inputs = _symmetric_neighbours(len(shape))
        self.register_buffer("inputs", torch.tensor(inputs).float(), persistent=False)
        self.first, self.second = nn.Linear(inputs.shape[1], HIDDEN), nn.Linear(HIDDEN, HIDDEN)
        self.last = nn.Linear(HIDDEN, 2)
        self.last.weight.data *= 0.1

    def _around(self, g: Tensor, pixels: np.ndarray) -> Tensor:
        """The neighbourhoods (n, k, m) of the flat `pixels` (m,)."""
        places = np.array(np.unravel_index(pixels, self.shape))[:, None] + self.offsets.T[..., None]
        index = like(g, np.ravel_multi_index(tuple(places), self.shape, "wrap").ravel())
        return g.flatten(1).index_select(1, index).unflatten(1, (-1, len(pixels)))

    def _errors(self, around: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For neighbourhoods (k, m), under each of the symmetries' `inputs`.

        Returns:
            The activations (symmetries, HIDDEN, m), the errors in sigmas, and log sigma.
        """

        def apply(layer: nn.Linear, x: Tensor) -> Tensor:
            return torch.baddbmm(layer.bias[:, None], layer.weight.expand(len(x), -1, -1), x)

        x = inputs @ around
        h = F.silu(apply(self.second, F.silu(apply(self.first, x))))
        shift, log_sigma = apply(self.last, h).unbind(1)
        log_sigma = soft_clip(log_sigma, 5) - 0.7
        return h, (around[len(around) // 2] - x[:, 0] - shift) * (-log_sigma).exp(), log_sigma

    def loss(self, g: Tensor, pixels: np.ndarray, symmetry: int) -> Tensor:
        """The mean of -log p over the `pixels` of each field, up to a constant."""
        around = self._around(g, pixels).transpose(0, 1).flatten(1)
        _, errors, log_sigma = self._errors(around, self.inputs[symmetry, None])
        return (log_sigma + (DEGREES + 1) / 2 * torch.log1p(errors**2 / DEGREES)).mean()

    @torch.no_grad()
    def fisher_vectors(self, g: Tensor, pixels: np.ndarray) -> Tensor:
        """Shape (n, size): the gradient of log p at the `pixels`, over the root of their number.

        It is that in the last layer's weights, for a pixel's mean, its width and a skewness, and
        is averaged over the symmetries.
        """
        total = g.new_zeros(len(g), 3, HIDDEN + 1)
        for part in np.array_split(pixels, -(-len(pixels) // CHUNK)):
            for out, around in zip(total, self._around(g, part), strict=True):
                h, errors, log_sigma = self._errors(around, self.inputs)
                pull = errors * (DEGREES + 1) / (DEGREES + errors**2)
                of_width = pull * errors - 1
                scores = torch.stack(
                    [pull * (-log_sigma).exp(), of_width, (of_width - 1) * pull], 1
                )
                out += torch.cat([scores @ h.mT, scores.sum(2, keepdim=True)], 2).mean(0)
        return total.flatten(1) / len(pixels) ** 0.5


class PixelModels(nn.ModuleList):
    """One for each channel of g (n, channels, *shape)."""

    def _pairs(self, g: Tensor) -> list[tuple[Any, Tensor]]:
        return [*zip(self, g.unbind(1), strict=True)]

    def loss(self, g: Tensor, pixels: np.ndarray, rng: np.random.Generator) -> Tensor:
        symmetry = rng.integers(SYMMETRIES)
        return torch.stack([model.loss(x, pixels, symmetry) for model, x in self._pairs(g)]).mean()

    def fisher_vectors(self, g: Tensor, pixels: np.ndarray) -> Tensor:
        return torch.cat([model.fisher_vectors(x, pixels) for model, x in self._pairs(g)], 1)
