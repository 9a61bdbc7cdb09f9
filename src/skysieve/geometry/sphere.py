"""HEALPix maps, of the whole sky or under a mask."""

import math
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

import ducc0
import numpy as np
import torch
from torch import Tensor

from skysieve.devices import like
from skysieve.errors import InputError
from skysieve.geometry.base import Geometry, Transfer
from skysieve.geometry.flat import GAUSSIAN_EQUIVALENT
from skysieve.geometry.harmonics import degrees, symmetric
from skysieve.geometry.patch import MIN_OBSERVED, TAPER
from skysieve.geometry.pixels import Pixels, rotation_matrix
from skysieve.geometry.transforms import Transforms

MIN_NSIDE, MAX_NSIDE = 4, 2048
PICTURE_WIDTH = 360
FWHM = math.sqrt(8 * math.log(2))
"""A Gaussian's full width at half maximum, in standard deviations."""


@cache
def window(k: int) -> np.ndarray:
    """The cut's W_l for l < k. It is 0 from there on.

    The kernel is the square of sum (2l + 1) phi_l P_l, with phi_l = cos(pi l / k) for l < k / 2.
    """
    ell, weights = np.arange(k), ducc0.misc.GL_weights(k + 1, 1)
    p = np.polynomial.legendre.legvander(np.cos(ducc0.misc.GL_thetas(k + 1)), k - 1)
    w = (p @ ((2 * ell + 1) * np.cos(np.pi * ell / k) * (ell < k / 2))) ** 2 * weights @ p
    return np.asarray(w / w[0], np.float32)


def beam(sigma: float, lmax: int) -> np.ndarray:
    """A Gaussian's B_l, for a standard deviation in radians: the DES paper's eq. 22."""
    ell = np.arange(lmax + 1)
    return np.exp(-ell * (ell + 1) * sigma**2 / 2).astype(np.float32)


class Sphere(Geometry):
    """HEALPix maps, stored as their observed `pixels`. No cut keeps a multipole below `lmin`.

    Scales are multipoles. With each channel's comoving `distances` [Mpc/h] they are wavenumbers k,
    and a channel is cut at l = k x distance. `angles` turn equatorial axes into the maps'.
    """

    def __init__(
        self,
        pixels: Pixels,
        lmin: int = 0,
        distances: Sequence[float] | None = None,
        angles: Sequence[float] = (0.0, 0.0),
    ) -> None:
        super().__init__((len(pixels),))
        self.pixels, self.nside = pixels, pixels.nside
        if not MIN_NSIDE <= self.nside <= MAX_NSIDE:
            raise InputError(f"nside must be {MIN_NSIDE} to {MAX_NSIDE}, not {self.nside}.")
        if len(pixels) < MIN_OBSERVED:
            raise InputError(
                f"The mask leaves {len(pixels)} pixels, and {MIN_OBSERVED} are needed."
            )
        if lmin > self.nside:
            raise InputError(f"l_min = {lmin} leaves too little at nside {self.nside}. Lower it.")
        self.lmin, self.lmax = lmin, 3 * self.nside - 1
        self.rotation = rotation_matrix(angles)
        self.is_comoving, self.distances = bool(distances), np.array(distances or [1.0])
        self.symbol, self.unit = ("k", "h/Mpc") if distances else ("l", "")
        self.fundamental = math.sqrt(math.pi / pixels.share)
        self.transforms = Transforms(pixels.rings, self.lmax)
        self._tapers: dict[float, np.ndarray] = {}

    def facts(self) -> dict[str, Any]:
        sizes = {"nside": self.nside, "sky_fraction": self.pixels.share, "l_min": self.lmin}
        return {"sphere": sizes | {"distances_mpc_h": self.distances if self.is_comoving else None}}

    @property
    def leaks(self) -> bool:
        return True  # HEALPix has no exact transform, so even the whole sky leaks a little

    @property
    def scale_range(self) -> tuple[float, float] | None:
        low = min(math.ceil(max(2 * self.fundamental, 1.5 * self.lmin)), 2 * self.nside)
        return low / self.distances.min(), 3 * self.nside / self.distances.min()

    def octaves(self, steps: int = 1) -> list[float]:
        """Rising scales up to l = 2 nside, past which pixels mix multipoles. `steps` an octave."""
        nearest, low = self.distances.min(), max(4 * self.fundamental, 1.9 * self.lmin)
        ell = [round(2 * self.nside / 2 ** (j / steps)) for j in range(4 * steps + 1)]
        return [k / nearest for k in reversed(ell) if k >= low or k == ell[0]]

    def default_ladder(self) -> list[float]:
        return [*self.octaves(), math.inf]

    def of_length(self, length: float) -> float:
        """The scale at which the kernel's FWHM is `length` (DES paper, eq. 10)."""
        if not self.is_comoving:
            return super().of_length(length)
        return float(f"{FWHM / (GAUSSIAN_EQUIVALENT * length):.4g}")

    def span(self, low: float, high: float) -> str:
        span = super().span(low, high)
        if self.is_comoving:
            span += f" ({self.of_length(low):.4g} to {self.of_length(high):.4g} Mpc/h)"
        return span

    def multipoles(self, k: np.ndarray | float) -> np.ndarray:
        """The lowest multipole that a cut at `k` (..., channels) removes from each channel."""
        return np.minimum(k * self.distances + 1e-9, self.lmax + 1).astype(int)

    def modes_in(self, band: tuple[float, float], channels: tuple[int, ...]) -> tuple[float, float]:
        ends = (
            np.broadcast_to(self.multipoles(k), max(max(channels) + 1, self.distances.size))[
                list(channels)
            ].min()
            for k in band
        )
        low, high = ends
        ell = np.arange(max(low, self.lmin, 1), high)
        return float(np.average(ell, weights=2 * ell + 1)), float(
            (2 * ell + 1).sum() / (4 * math.pi)
        )

    def _fit_taper(self, sigma: float) -> np.ndarray:
        rings, lmax = self.pixels.rings, min(self.lmax, math.ceil(4 / sigma))
        near = rings.filtered(np.ones((1, *self.shape)), beam(sigma, lmax))[0]
        depth = (2 * near / near.max() - 1).clip(0)
        return np.asarray(depth**2 * (3 - 2 * depth))

    def taper(self, ell: int) -> np.ndarray:
        """Weights (n_pixels,) that fall to 0 at edges, and at holes wider than about 1 / ell."""
        if self.pixels.share == 1:
            return np.ones(self.shape, np.float32)
        if (sigma := TAPER / 2 ** (round(2 * math.log2(ell)) / 2)) not in self._tapers:
            self._tapers[sigma] = self._fit_taper(sigma)
        return self._tapers[sigma]

    def analyse(self, x: Tensor, ell: int) -> tuple[Tensor, Tensor]:
        """The means (n, 1) of maps x (n, n_pixels), and the a_lm below `ell` of the rest.

        Edges are apodised towards the mean, so a constant stays constant and a density positive.
        """
        w = like(x, self.taper(ell))
        mean = (x @ w.to(x.dtype) / w.sum(dtype=torch.float64))[:, None]
        alm = self.transforms.analyse((x - mean).float() * w, ell - 1)
        if self.lmin:
            return 0 * mean, alm * like(x, degrees(ell - 1) >= self.lmin)
        return mean, alm

    def uncut(self, x: Tensor) -> Tensor:
        """Maps (..., n_pixels) without their mean and the masked sky's modes below `lmin`."""
        if not self.lmin:
            return x
        x = x - x.mean(-1, keepdim=True)
        # Against overflow in single precision.
        size = x.abs().amax(-1, keepdim=True) + torch.finfo(x.dtype).tiny
        coarse = self.transforms.filtered((x / size).flatten(0, -2), np.ones(self.lmin))
        return x - size * coarse.view(x.shape)

    def cut(self, x: Tensor, k: Tensor) -> Tensor:
        out, scales = torch.zeros_like(x), k.numpy(force=True)
        ell = self.multipoles(scales) * np.isfinite(scales)
        if np.isinf(scales).any():
            out[k.isinf()] = self.uncut(x[k.isinf()])
        for top in np.unique(ell[ell > 0]).tolist():
            mean, alm = self.analyse(x[chosen := like(x, ell == top)], top)
            alm *= like(x, window(top)[degrees(top - 1)])
            out[chosen] = mean + self.transforms.synthesise(alm, top - 1)
        return out

    def filtered(self, x: Tensor, transfer: Transfer) -> Tensor:
        x = x - x.mean(-1, keepdim=True)
        size = x.abs().amax(-1, keepdim=True) + torch.finfo(x.dtype).tiny  # as in `uncut`
        factors = transfer(like(x, np.arange(self.lmax + 1) / self.distances[:, None])).float()
        alm = self.transforms.analyse((x / size).flatten(0, -2).float(), self.lmax)
        alm = alm.view(*x.shape[:-1], -1) * factors[:, like(x, degrees(self.lmax))]
        return size * self.transforms.synthesise(alm.flatten(0, -2), self.lmax).view(x.shape)

    def rearranged(self, x: np.ndarray) -> dict[str, np.ndarray]:
        """Under a mask, the pixels that would be needed were dropped when the map was read."""
        if self.pixels.share < 1:
            return {}
        ring = self.pixels.base.nest2ring(self.pixels.pixels)
        return {
            "in RING order, but read as NESTED": x[:, ring],
            "in NESTED order, but read as RING": x[:, np.argsort(ring)],
        }

    @cached_property
    def _symmetries(self) -> Tensor:
        """Pixel permutations (m, n_pixels): those of HEALPix's 16 symmetries that keep the mask."""
        base, found = self.pixels.base, []
        ring = base.nest2ring(self.pixels.pixels)
        for turns, left, up in np.ndindex(4, 2, 2):
            image = base.ring2nest(symmetric(self.nside, ring, turns, bool(left), bool(up)))
            if (places := self.pixels.places(image)).min() >= 0:
                found.append(places)
        return self.tensor(np.array(found))

    def augment(self, x: Tensor, rng: np.random.Generator) -> Tensor:
        if len(self._symmetries) == 1:
            return x
        chosen = self._symmetries[rng.integers(len(self._symmetries), size=len(x))]
        return x.gather(2, chosen[:, None].expand_as(x))

    @cached_property
    def _picture(self) -> np.ndarray:
        return self.pixels.plane(self.rotation, PICTURE_WIDTH)[0]

    def picture(self, x: np.ndarray, k: float) -> np.ndarray:
        return np.where(self._picture >= 0, x[self._picture], np.nan)

    def describe(self, k: float) -> str:
        if self.is_comoving:
            return f"R = {FWHM / (GAUSSIAN_EQUIVALENT * k):.3g} Mpc/h (k = {k:g} h/Mpc)"
        return f"l = {k:g} (l_s = {GAUSSIAN_EQUIVALENT * k:.3g})"
