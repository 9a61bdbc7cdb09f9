"""What boxes and patches share: their fields are filtered on a periodic grid."""

import math

import numpy as np
import torch
from torch import Tensor

from skysieve.geometry.base import Geometry, Transfer
from skysieve.geometry.grid import Grid

GAUSSIAN_EQUIVALENT = 0.305
"""The cut at k is within 2% of Gaussian smoothing, exp(-q^2 / 2 k_s^2), with k_s = 0.305 k."""

MIN_PIXELS = 8


class Flat(Geometry):
    """Fields of square pixels, each `pixel` long, that `embed` puts on `grid`."""

    def __init__(self, shape: tuple[int, ...], padded: tuple[int, ...], pixel: float) -> None:
        super().__init__(shape)
        self.grid = Grid(padded, [n * pixel for n in padded])
        self.pixels = math.prod(shape) ** (1 / len(shape)) if len(set(shape)) > 1 else shape[0]
        self.fundamental, self.nyquist = 2 * math.pi / (self.pixels * pixel), math.pi / pixel

    @property
    def scale_range(self) -> tuple[float, float]:
        # Below, the kernel leaves only the mean. Above, it aliases.
        return 2 * self.fundamental, self.nyquist

    def default_ladder(self) -> list[float]:
        """Octaves down from Nyquist to four fundamentals, six at most, rounded down."""
        octaves = [self.nyquist / 2**j for j in range(6) if self.pixels >= 8 * 2**j]
        digits = [1 - math.floor(math.log10(k)) for k in octaves]
        rungs = [round(k // 10.0**-d * 10.0**-d, d) for k, d in zip(octaves, digits, strict=True)]
        return [*reversed(rungs), math.inf]

    def modes_in(self, band: tuple[float, float], channels: tuple[int, ...]) -> tuple[float, float]:
        counts = self.grid.band(*band) * self.grid.multiplicity
        total = counts.sum().item()
        return (counts * self.grid.q).sum().item() / total, total / math.prod(self.grid.sides)

    def embed(self, x: Tensor, k: Tensor) -> Tensor:
        """Fields (..., *shape) as periodic ones on `grid`, fit for use down to scales `k`.

        `k` is one scale, or a finite one for each field.
        """
        return x

    def extract(self, y: Tensor) -> Tensor:
        """The part of `grid` that fields occupy."""
        for axis, n in zip(self.grid.axes, self.shape, strict=True):
            y = y.narrow(axis, 0, n)
        return y

    def observed(self, grid: Grid, k: float) -> Tensor | None:
        """The pixels of a coarsened `grid` that hold data at scale `k`. None means all."""
        return None

    def cut(self, x: Tensor, k: Tensor) -> Tensor:
        grid, finite = self.grid, (k > 0) & k.isfinite()
        out = x.masked_fill(grid.spread(k == 0), 0)
        if finite.any():
            scales, which = k[finite].unique(return_inverse=True)
            modes = grid.modes(self.embed(x[finite], k[finite]))
            out[finite] = self.extract(grid.field(modes * grid.window(scales)[which]))
        return out

    def filtered(self, x: Tensor, transfer: Transfer) -> Tensor:
        grid = self.grid
        factors = transfer(grid.q.reshape(1, -1)).reshape(-1, *grid.q.shape) * (grid.q > 0)
        return self.extract(grid.field(grid.modes(self.embed(x, torch.tensor(math.inf))) * factors))

    def views(self, x: Tensor) -> list[Tensor]:
        return [x, x.flip(self.grid.axes)]

    def picture(self, x: np.ndarray, k: float) -> np.ndarray:
        return x if x.ndim == 2 else x[len(x) // 2]
