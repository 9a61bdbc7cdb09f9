"""Sharp bands of modes, and means over the observed pixels, on the grid of each level."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from skysieve.geometry import Flat, Grid


def band_edges(grid: Grid, wanted: np.ndarray, rungs: Sequence[float]) -> list[float]:
    """Edges from 0 to inf: the rungs, and those `wanted` that are not close to one.

    An edge that would leave a band with no modes is dropped.
    """
    finite = [k for k in rungs if k < math.inf]
    gap = math.log(wanted[-1] / wanted[-2]) / 2 if len(wanted) > 1 else 0.1
    apart = [float(k) for k in wanted if all(abs(math.log(k / r)) > gap for r in finite)]
    edges = [0.0]
    for k in sorted(apart + finite):
        if grid.band(edges[-1], k).any():
            edges.append(k)
    return [*map(float, edges), math.inf]


class Bands:
    """Sums of a product of two fields' modes over sharp bands, which add up to the covariance."""

    def __init__(self, grid: Grid, edges: Sequence[float]) -> None:
        self.grid = grid
        self.edges = [(low, high) for low, high in pairwise(edges) if grid.band(low, high).any()]
        # Modes in no band go to a last bin, which is dropped.
        self.index = torch.full(grid.q.shape, len(self.edges))
        for j, (low, high) in enumerate(self.edges):
            self.index[grid.band(low, high)] = j

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        """Shape (..., n_bands) from modes (..., *modes)."""
        product = self.grid.flatten((a.real * b.real + a.imag * b.imag) * self.grid.multiplicity)
        total = product.new_zeros(*product.shape[:-1], len(self.edges) + 1)
        return total.index_add_(-1, self.index.flatten(), product)[..., :-1]


def direction_weights(grid: Grid) -> dict[str, Tensor]:
    """Harmonics of each mode's direction n, by name. Axes count as the field's do."""
    n = [(component / grid.q.clamp(min=1e-300)).float() for component in grid.wavevector]
    d = len(n)
    weights = {f"elongation across axis {i}": n[i] ** 2 - 1 / d for i in range(d - 1)}
    for i, j in zip(*np.triu_indices(d, 1), strict=True):
        weights[f"shear of axes {i} and {j}"] = n[i] * n[j]
    weights["alignment with the pixels"] = torch.stack(n).pow(4).sum(0) - 3 / (d + 2)
    return weights


class Level:
    """A field cut at `k`, on as few pixels as that allows. The level below is at `low`."""

    def __init__(self, geometry: Flat, low: float, k: float) -> None:
        self.low, self.k = low, k
        self.grid = geometry.grid.coarsened(k)
        self.scale = torch.tensor(k, dtype=torch.float64)
        self.window = self.grid.window(self.scale) if k < math.inf else torch.ones(())
        observed = geometry.observed(self.grid, k)
        self.index = None if observed is None else observed.flatten().nonzero()[:, 0]

    def pixels(self, x: Tensor) -> Tensor:
        """The observed pixels (..., n_pixels) of fields on this grid."""
        x = self.grid.flatten(x)
        return x if self.index is None else x.index_select(-1, self.index)

    def mean(self, x: Tensor) -> Tensor:
        return self.pixels(x).mean(-1)

    def centred(self, x: Tensor) -> Tensor:
        return x - self.grid.spread(self.mean(x))
