"""Local statistics of a map, on a coarse lattice of cells."""

import math
from itertools import pairwise

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from skysieve.geometry import Flat, Geometry, Sphere

CELLS = {2: 48, 3: 16}
"""Along each axis, at most."""


class LocalStatistics:
    """Near each cell, for each channel: the field's mean, and its finest octaves' log power."""

    def __init__(self, geometry: Flat) -> None:
        self.geometry, grid = geometry, geometry.grid
        self.stride = math.ceil(geometry.pixels / CELLS[len(grid.shape)])
        pixel, width = math.pi / geometry.nyquist, max(1.0, 1.25 * self.stride)
        self.smoothing = grid.gaussian(width * pixel)
        octaves = 2.0 ** np.arange(math.ceil(math.log2(width)) + 2)
        self.sigmas = [0.0, *(0.64 * pixel * octaves).tolist()]
        observed = np.ones(geometry.shape, bool) if geometry.mask is None else geometry.mask
        self.lattice = (slice(None, None, self.stride),) * len(grid.shape)
        self.cells = observed[self.lattice].copy()
        self.cells.flat[0] |= not self.cells.any()
        self.observed = observed

    def __call__(self, g: Tensor) -> np.ndarray:
        """Features (n, n_features, n_cells) of preprocessed fields g (n, channels, ...)."""
        geometry, grid = self.geometry, self.geometry.grid

        def near(modes: Tensor) -> np.ndarray:
            smooth = geometry.extract(grid.field(modes * self.smoothing)).numpy(force=True)
            cells: np.ndarray = smooth[:, :, *self.lattice][..., self.cells]
            return cells

        modes = grid.modes(geometry.embed(g, torch.tensor(math.inf)))
        features = [near(modes)]
        for fine, coarse in pairwise(self.sigmas):
            band = grid.field(modes * (grid.gaussian(fine) - grid.gaussian(coarse)))
            features.append(np.log(near(grid.modes(band**2)).clip(0) + 1e-6))
        return np.concatenate(features, axis=1)

    def paint(self, values: np.ndarray) -> np.ndarray:
        """A value for each cell (n_cells,) as a field, which is NaN where nothing is known."""
        image: np.ndarray = np.full(self.cells.shape, np.nan)
        image[self.cells] = values
        nearest = [
            np.minimum((np.arange(n) + self.stride // 2) // self.stride, m - 1)
            for n, m in zip(self.geometry.shape, image.shape, strict=True)
        ]
        return np.where(self.observed, image[np.ix_(*nearest)], np.nan)


class SkyCells:
    """The same in coarse HEALPix pixels, of the field's mean, its variance and its finest power."""

    def __init__(self, sphere: Sphere) -> None:
        self.pixels = sphere.pixels
        steps = math.ceil(math.log(len(sphere.pixels) / CELLS[2] ** 2, 4))
        parents = self.pixels.parents(max(1, sphere.nside >> max(2, steps)))[1]
        counts = np.bincount(parents)
        # A cell that is mostly masked would be noisier than the rest.
        kept = counts >= 0.6 * np.quantile(counts, 0.9, method="lower")
        self.cell = np.where(kept, kept.cumsum() - 1, -1)[parents]
        shares = 1 / counts[parents], (np.arange(len(parents)), parents)
        self.means = sparse.csc_array(shares)[:, kept]

    def __call__(self, g: Tensor) -> np.ndarray:
        x = g.flatten(0, 1).numpy(force=True)
        fine = x - sum(x.take(near, 1) for near in self.pixels.neighbours) / 8
        mean, square, power = (values @ self.means for values in (x, x * x, fine * fine))
        features = [mean, np.log((square - mean**2).clip(0) + 1e-6), np.log(power + 1e-6)]
        return np.stack(features, 1).reshape(len(g), -1, self.means.shape[1])

    def paint(self, values: np.ndarray) -> np.ndarray:
        return np.where(self.cell >= 0, values[self.cell], np.nan)


def local_statistics(geometry: Geometry) -> LocalStatistics | SkyCells | None:
    if isinstance(geometry, Sphere):
        return SkyCells(geometry)
    return LocalStatistics(geometry) if isinstance(geometry, Flat) else None
