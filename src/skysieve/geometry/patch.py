"""Flat, rectangular, masked pieces of sky."""

import math
from functools import cached_property

import numpy as np
import torch
from scipy.fft import next_fast_len
from torch import Tensor
from torch.nn import functional as F

from skysieve.errors import InputError
from skysieve.geometry.flat import GAUSSIAN_EQUIVALENT, MIN_PIXELS, Flat
from skysieve.geometry.grid import Grid

ARCMIN = math.pi / 10800
MAX_AREA = 4096**2
MIN_OBSERVED = 64
TAPER = 1.5
"""Edges are apodised by a Gaussian TAPER / k wide."""


class Patch(Flat):
    """Pixels of `pixel_arcmin`, observed where `mask` is true. Scales are multipoles.

    The patch lies in a corner of a larger periodic grid, whose margin counts as masked. What is
    under the mask is never read.
    """

    symbol, unit = "l", ""
    mask: np.ndarray

    def __init__(self, mask: np.ndarray, pixel_arcmin: float) -> None:
        if min(mask.shape) < MIN_PIXELS or mask.size > MAX_AREA:
            raise InputError(
                f"A patch needs {MIN_PIXELS} or more pixels on each side and at most {MAX_AREA} "
                f"in all, not {mask.shape}."
            )
        if mask.sum() < MIN_OBSERVED:
            raise InputError(
                f"The mask leaves {mask.sum()} pixels, and {MIN_OBSERVED} are needed. It must be 1 "
                "where the sky is observed."
            )
        padded = [2 * next_fast_len((n + max(4, n // 16) + 1) // 2, real=True) for n in mask.shape]
        super().__init__(mask.shape, tuple(padded), pixel_arcmin * ARCMIN)
        self.mask, self._inside = mask, self._padded(torch.tensor(mask))

    def _padded(self, x: Tensor) -> Tensor:
        rows, columns = (a - b for a, b in zip(self.grid.shape, self.shape, strict=True))
        return F.pad(x, (0, columns, 0, rows))

    @cached_property
    def _mask_modes(self) -> Tensor:
        return self.grid.modes(self._inside.double())

    def _taper(self, k: Tensor) -> Tensor:
        """Weights (..., *grid) that fall to 0 at edges and at holes wider than about 1 / k.

        Smaller holes are hardly widened: that would cost much area, and they leak little.
        """
        grid = self.grid
        near = grid.field(self._mask_modes * grid.gaussian(TAPER / grid.spread(k))) * self._inside
        depth = (2 * near / near.amax(grid.axes, keepdim=True) - 1).clamp(min=0)
        return depth**2 * (3 - 2 * depth)

    @cached_property
    def _filling(self) -> tuple[Tensor, Tensor]:
        """The modes of a kernel that falls as r^-4, and its sum over the observed pixels."""
        y, x = (self.tensor(np.fft.fftfreq(n, 1 / n)) for n in self.grid.shape)
        kernel = self.grid.modes((y[:, None] ** 2 + x**2).clamp(min=1) ** -2 + 1e-9)
        return kernel, self.grid.field(self._mask_modes * kernel)

    def embed(self, x: Tensor, k: Tensor) -> Tensor:
        """Apodise fields towards their mean for a cut; with no cut, inpaint the masked pixels.

        Both are averages with positive weights, so a constant stays constant and a density
        positive. Inpainting keeps every pixel, but spreads fine detail over coarse scales.
        """
        grid, x = self.grid, torch.where(self._inside, self._padded(x), 0)
        if k.isinf().all():
            kernel, total = self._filling
            return torch.where(self._inside, x, grid.field(grid.modes(x) * kernel) / total)
        scales, which = k.unique(return_inverse=True)
        w = self._taper(scales)[which]
        mean = (w * x).sum(grid.axes, keepdim=True) / w.sum(grid.axes, keepdim=True)
        return mean + w * (x - mean)

    def observed(self, grid: Grid, k: float) -> Tensor:
        if k == math.inf and grid.shape == self.grid.shape:
            return self._inside
        taper = self._taper(self.tensor(np.array(min(k, self.nyquist), float)))
        w = grid.field(grid.crop(self.grid.modes(taper)))
        return w >= min(0.5 * w.max().item(), w.flatten().topk(32).values[-1].item())

    def kept(self, k: Tensor) -> Tensor:
        return super().kept(k) & self.extract(self._inside)

    def augment(self, x: Tensor, rng: np.random.Generator) -> Tensor:
        """Random flips of each field, which move its masked pixels too."""
        return torch.stack([f.flip([a for a in (-2, -1) if rng.random() < 0.5]) for f in x])

    def rearranged(self, x: np.ndarray) -> dict[str, np.ndarray]:
        found = {"flipped top to bottom": x[:, ::-1], "flipped left to right": x[:, :, ::-1]}
        found["turned by 180 degrees"] = x[:, ::-1, ::-1]
        return found | ({"transposed": x.swapaxes(1, 2)} if len(set(self.shape)) == 1 else {})

    def picture(self, x: np.ndarray, k: float) -> np.ndarray:
        return np.where(self.mask, x, np.nan)

    def describe(self, k: float) -> str:
        return f"l = {k:g} (l_s = {GAUSSIAN_EQUIVALENT * k:.0f})"
