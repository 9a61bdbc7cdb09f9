"""Sharp bands of modes, and means over the observed pixels, on the grid of each level."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from skysieve.geometry import Flat, Grid


def edges_apart(wanted: np.ndarray, rungs: Sequence[float]) -> list[float]:
    """Rising scales up to inf: the rungs, and those `wanted` that are not close to one."""
    finite = {float(k) for k in rungs if k < math.inf}
    gap = math.log(wanted[-1] / wanted[-2]) / 2 if len(wanted) > 1 else 0.1
    apart = [float(k) for k in wanted if all(abs(math.log(k / r)) > gap for r in finite)]
    return [*sorted([*apart, *finite]), math.inf]


def fisher(covariance: Tensor, a: Tensor, b: Tensor, floor: float) -> Tensor:
    """Fisher's transform of a correlation, from variances `a` and `b`. Finite at 1."""
    r = torch.where(torch.minimum(a, b) > floor, covariance / (a * b).sqrt(), 0)
    return torch.atanh(r.clamp(-1 + 1e-6, 1 - 1e-6))


def quantile_levels(ordered: Tensor, quantiles: Sequence[float]) -> Iterator[tuple[str, Tensor]]:
    """Means between quantiles: less noisy than the quantiles, and smooth for counts."""
    ends = np.array([0, *quantiles, 1])
    cuts, first = np.unique(np.round(ends * ordered.shape[-1]).astype(int), return_index=True)
    for (a, b), (p, q) in zip(pairwise(cuts), pairwise(ends[first]), strict=True):
        yield f"{p:g} and {q:g}", ordered[..., a:b].mean(-1)


def band_edges(grid: Grid, wanted: np.ndarray, rungs: Sequence[float]) -> list[float]:
    """0 and `edges_apart`, less any that would leave a band with no modes."""
    edges = [0.0]
    for k in edges_apart(wanted, rungs)[:-1]:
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
