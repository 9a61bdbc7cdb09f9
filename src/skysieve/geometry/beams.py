"""The DES paper's scale cut: Gaussian beams, and then white noise (III.6 and Appendix A)."""

import hashlib
import math
from collections.abc import Sequence
from functools import cached_property
from itertools import product

import numpy as np
import torch
from torch import Tensor

from skysieve.geometry.graph import as_tensor, gaussian_kernels
from skysieve.geometry.harmonics import pixel_area
from skysieve.geometry.pixels import Pixels
from skysieve.geometry.sphere import Sphere, beam

REACH = 3.7
"""A beam is below 1e-3 beyond l = REACH / sigma."""

NARROW = (0.7, 2.5)
"""In pixels. Below, a sampled Gaussian is too narrow. Above, transforms are quicker."""


def last_multipole(sigma: float, threshold: float = 0.01) -> int:
    """The first l at which the beam has lowered the power to `threshold`."""
    return math.ceil(math.sqrt(0.25 - math.log(threshold) / sigma**2) - 0.5)


def white_noise(cl: np.ndarray, sigma: float, threshold: float, nside: int) -> float:
    """The r.m.s. in a pixel whose power equals the smoothed signal's at `last_multipole`.

    `cl` is the noise-free spectrum of the full sky, of which the nearest tenth is averaged.
    """
    ell = min(last_multipole(sigma, threshold), len(cl) - 1)
    near = cl[math.floor(0.95 * ell) : math.ceil(1.05 * ell) + 1]
    return math.sqrt(threshold * near.mean() / pixel_area(nside))


class SmoothedSphere(Sphere):
    """One fixed cut, which stands in the place of `inf`. Finer modes partly survive it.

    Each channel has its `beams` [radians] and its white `noise`. A beam of 0 turns it off.
    """

    no_range = "with des-paper's one cut, which is scales.cut"

    def __init__(
        self,
        pixels: Pixels,
        beams: Sequence[float],
        noise: Sequence[float],
        lmin: int = 0,
        angles: Sequence[float] = (0.0, 0.0),
    ) -> None:
        super().__init__(pixels, lmin, None, angles)
        self.beams, self.noise = np.array(beams), np.array(noise, np.float32)
        self.on = np.flatnonzero(self.beams).tolist()

    @property
    def leaks(self) -> bool:
        return False  # it makes no promise to measure against

    @property
    def scale_range(self) -> None:
        return None

    def octaves(self, steps: int = 1) -> list[float]:
        return []

    @cached_property
    def _narrow(self) -> dict[int, tuple[Tensor, int]]:
        """For the channels that are quicker to smooth in real space: a kernel, and its repeats."""
        widths = self.beams / math.sqrt(pixel_area(self.nside))
        chosen = np.flatnonzero((NARROW[0] < widths) & (widths < NARROW[1]))
        repeats = np.ceil(widths[chosen] ** 2).astype(int)
        sigmas = (self.beams[chosen] / np.sqrt(repeats)).tolist()
        kernels = map(as_tensor, gaussian_kernels(self.pixels, sigmas) if sigmas else ())
        return dict(zip(chosen.tolist(), zip(kernels, repeats.tolist(), strict=True), strict=True))

    def smoothed(self, x: np.ndarray) -> np.ndarray:
        """Fields (n, channels, n_pixels), in single precision. Outside the mask is the mean."""
        out, rings = np.zeros(x.shape, np.float32), self.pixels.rings
        for c in self.on:
            mean = x[:, c].mean(1, keepdims=True, dtype=float)
            maps = (x[:, c] - mean.astype(x.dtype)).astype(np.float32, copy=False)
            if c in self._narrow:
                maps -= rings.filtered(maps, np.ones(self.lmin, "f4")) if self.lmin else 0
                (kernel, repeats), columns = self._narrow[c], torch.from_numpy(maps).T.contiguous()
                for _ in range(repeats):
                    columns = kernel @ columns
                torch.from_numpy(out)[:, c] = columns.T
            else:
                transfer = beam(self.beams[c], min(self.lmax, math.ceil(REACH / self.beams[c])))
                transfer[: self.lmin] = 0
                out[:, c] = rings.filtered(maps, transfer)
            if not self.lmin:
                out[:, c] += mean
        return out

    def noisy(self, x: np.ndarray, rng: np.random.Generator | None) -> Tensor:
        """The cut. Without `rng`, each map's own values seed its noise, so that results repeat."""
        out = self.smoothed(x)
        for i, c in product(range(len(x)), self.on):
            seed = rng or int(hashlib.sha256(x[i, c].astype("<f4").data).hexdigest(), 16)
            out[i, c] += self.noise[c] * np.random.default_rng(seed).standard_normal(
                self.shape, "f4"
            )
        return torch.from_numpy(out)

    def cut(self, x: Tensor, k: Tensor) -> Tensor:
        return self.noisy(x.numpy(), None).double()

    def augment(self, x: Tensor, rng: np.random.Generator) -> Tensor:
        return x
