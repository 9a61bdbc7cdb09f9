"""Scalar harmonic transforms of tensors: by ducc0 on the host, and as dense products on a GPU."""

import math
from functools import cached_property

import numpy as np
import torch
from scipy.fft import next_fast_len
from torch import Tensor

from skysieve.devices import HOST, like, move
from skysieve.geometry.harmonics import Rings, degrees, orders, pixel_area

MAX_DEGREE, MAX_TABLE = 1536, 2**31
"""A GPU's table has lmax^2 values for each ring. Its recursion underflows near l = 1900."""


def legendre(theta: Tensor, lmax: int) -> Tensor:
    """Y_lm(theta, 0), shape (m, l, n_rings), by the recursion in l."""
    m = like(theta, np.arange(lmax + 1.0))[:, None]
    steps = -((2 * m[1:] + 1) / (2 * m[1:])).sqrt() * theta.sin()
    diagonal = torch.cat([torch.ones_like(theta)[None], steps]).cumprod(0) / math.sqrt(4 * math.pi)
    table = theta.new_zeros(lmax + 1, lmax + 1, len(theta), dtype=torch.float32)
    last, before, z = torch.zeros_like(diagonal), torch.zeros_like(diagonal), theta.cos()
    for ell in range(lmax + 1):
        a = ((4 * ell**2 - 1) / (ell**2 - m[:ell] ** 2)).sqrt()
        b = (((ell - 1) ** 2 - m[:ell] ** 2) / (4 * (ell - 1) ** 2 - 1)).sqrt()
        before[:ell], before[ell] = a * (z * last[:ell] - b * before[:ell]), diagonal[ell]
        last, before = before, last
        table[:, ell] = last
    return table


class DenseTransforms:
    """The transforms of `rings`, as one batch of FFTs and one of matrix products.

    Rings differ in length, so their Fourier sums use Bluestein's mj = (m^2 + j^2 - (m - j)^2) / 2,
    which makes each a convolution of one common size.
    """

    def __init__(self, rings: Rings, lmax: int, device: torch.device) -> None:
        geometry, self.area = rings.geometry, pixel_area(rings.nside)
        n, starts = (geometry[key].astype(np.int64) for key in ("nphi", "ringstart"))
        places = np.arange(rings.size) if rings.places is None else rings.places
        ring, self.width = np.searchsorted(starts, places, "right") - 1, int(n.max())
        self.places = torch.from_numpy(ring * self.width + places - starts[ring])

        def chirp(j: np.ndarray) -> np.ndarray:
            return np.asarray(np.exp(-1j * np.pi * (j**2 % (2 * n[:, None])) / n[:, None]))

        m, self.size = np.arange(lmax + 1), next_fast_len(self.width + lmax)
        lags = (np.arange(self.size) + self.width - 1) % self.size - self.width + 1
        outer = chirp(m) * np.exp(-1j * m * geometry["phi0"][:, None])
        parts = chirp(np.arange(self.width)), np.fft.fft(chirp(lags).conj()), outer
        self.inner, self.kernel, self.outer = (torch.from_numpy(x.astype("c8")) for x in parts)
        self.table = legendre(torch.from_numpy(geometry["theta"]).to(device), lmax)
        move(self, device)

    def _kept(self, lmax: int) -> tuple[Tensor, Tensor]:
        """The table up to `lmax`, and where the a_lm stand in its flattened (m, l)."""
        places = orders(lmax).astype(np.int64) * (lmax + 1) + degrees(lmax)
        return self.table[: lmax + 1, : lmax + 1], like(self.table, places)

    def analyse(self, maps: Tensor, lmax: int) -> Tensor:
        (table, places), n = self._kept(lmax), len(maps)
        x = maps.new_zeros(n, self.inner.numel()).index_copy_(1, self.places, maps)
        x = torch.fft.fft(x.view(n, -1, self.width) * self.inner, self.size) * self.kernel
        phases = torch.fft.ifft(x)[..., : lmax + 1] * self.outer[:, : lmax + 1]
        alm = table @ torch.view_as_real(phases).permute(2, 1, 0, 3).flatten(2)
        alm = alm.view(-1, n, 2).index_select(0, places).swapaxes(0, 1).contiguous()
        return torch.view_as_complex(alm * self.area)

    def synthesise(self, alm: Tensor, lmax: int) -> Tensor:
        """The adjoint, in which each m > 0 stands for -m too."""
        (table, places), n = self._kept(lmax), len(alm)
        a = table.new_zeros((lmax + 1) ** 2, 2 * n)
        a.index_copy_(0, places, torch.view_as_real(alm).swapaxes(0, 1).flatten(1))
        a[lmax + 1 :] *= 2
        phases = (table.mT @ a.view(lmax + 1, lmax + 1, -1)).unflatten(2, (n, 2))
        x = torch.view_as_complex(phases.permute(2, 1, 0, 3).contiguous())
        x = torch.fft.fft(x * self.outer[:, : lmax + 1].conj(), self.size) * self.kernel.conj()
        x = torch.fft.ifft(x)[..., : self.width] * self.inner.conj()
        maps: Tensor = x.real.flatten(1).index_select(1, self.places)
        return maps


class Transforms:
    """Between maps (n, n_pixels) and a_lm (n, n_alm) in healpy's order, in single precision."""

    def __init__(self, rings: Rings, lmax: int) -> None:
        self.rings, self.lmax, self.device = rings, lmax, HOST

    def __getstate__(self) -> dict[str, object]:
        """Leave the GPU's tables out of what is sent to workers."""
        return {key: value for key, value in vars(self).items() if key != "_tables"}

    @cached_property
    def _tables(self) -> DenseTransforms | None:
        size = (self.lmax + 1) ** 2 * len(self.rings.geometry["theta"])
        fits = self.lmax <= MAX_DEGREE and size <= MAX_TABLE
        return DenseTransforms(self.rings, self.lmax, self.device) if fits else None

    def analyse(self, maps: Tensor, lmax: int) -> Tensor:
        if not maps.is_cpu and self._tables:
            return self._tables.analyse(maps.float(), lmax)
        return like(maps, self.rings.analyse_each(maps.numpy(force=True), lmax))

    def synthesise(self, alm: Tensor, lmax: int) -> Tensor:
        if not alm.is_cpu and self._tables:
            return self._tables.synthesise(alm, lmax)
        return like(alm, self.rings.synthesise_each(alm.numpy(force=True), lmax))

    def filtered(self, maps: Tensor, transfer: np.ndarray) -> Tensor:
        """Maps with each multipole times its `transfer`, and those beyond its end removed."""
        lmax = len(transfer) - 1
        weights = like(maps, transfer.astype("f4")[degrees(lmax)])
        return self.synthesise(self.analyse(maps, lmax) * weights, lmax)
