"""The DES paper's scale cut: Gaussian beams, and then white noise (III.6 and Appendix A)."""

import hashlib
import math
from collections.abc import Sequence
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skysieve.devices import normal
from skysieve.geometry.graph import as_tensor, gaussian_kernels
from skysieve.geometry.harmonics import pixel_area
from skysieve.geometry.pixels import Pixels
from skysieve.geometry.sphere import Sphere, beam

REACH = 3.7
"""A beam is below 1e-3 beyond l = REACH / sigma."""

NARROW = (0.7, 2.5)
"""Beams of these widths, in pixels, are applied in real space. Narrower ones would be badly
sampled there, and wider ones are quicker in harmonic space."""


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
    removes_finer_scales = False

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

    def facts(self) -> dict[str, Any]:
        beams = {"beams_arcmin": 60 * np.degrees(self.beams), "white_noise": self.noise}
        return {"sphere": super().facts()["sphere"] | beams}

    @property
    def leaks(self) -> bool:
        return False  # finer modes survive by design, so there is no leak to measure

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
        matrices = gaussian_kernels(self.pixels, sigmas) if sigmas else ()
        kernels = (self.tensor(as_tensor(matrix)) for matrix in matrices)
        return dict(zip(chosen.tolist(), zip(kernels, repeats.tolist(), strict=True), strict=True))

    def smoothed(self, x: Tensor) -> Tensor:
        """Fields (n, channels, n_pixels) under the beams, with their mean outside the mask."""
        out = x.new_zeros(x.shape, dtype=torch.float32)
        for c in self.on:
            mean = x[:, c].mean(1, keepdim=True)
            maps = (x[:, c] - mean).float()
            if c in self._narrow:
                (kernel, repeats), columns = self._narrow[c], self.uncut(maps).T.contiguous()
                for _ in range(repeats):
                    columns = kernel @ columns
                out[:, c] = columns.T
            else:
                transfer = beam(self.beams[c], min(self.lmax, math.ceil(REACH / self.beams[c])))
                transfer[: self.lmin] = 0
                out[:, c] = self.transforms.filtered(maps, transfer)
            if not self.lmin:
                out[:, c] += mean
        return out

    def noisy(self, x: Tensor, rng: np.random.Generator) -> Tensor:
        """The cut with fresh noise, which is drawn on the device."""
        out, seed = self.smoothed(x), int(rng.integers(2**63))
        for c in self.on:
            out[:, c].add_(normal(out[:, c], seed + c), alpha=float(self.noise[c]))
        return out

    def cut(self, x: Tensor, k: Tensor) -> Tensor:
        """Smooth and add noise, whatever `k`. A map's values seed its noise, so results repeat."""
        values, noise = x.float().numpy(force=True), np.zeros(x.shape, np.float32)
        for i, c in product(range(len(x)), self.on):
            seed = int(hashlib.sha256(values[i, c].astype("<f4").data).hexdigest(), 16)
            rng = np.random.default_rng(seed)
            noise[i, c] = self.noise[c] * rng.standard_normal(self.shape, "f4")
        return (self.smoothed(x) + self.tensor(noise)).double()
