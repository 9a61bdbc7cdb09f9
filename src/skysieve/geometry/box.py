"""Periodic square maps."""

import math

import numpy as np
import torch
from torch import Tensor

from skysieve.errors import InputError
from skysieve.geometry.base import Geometry

GAUSSIAN_EQUIVALENT = 0.305
"""The cut at k is within 2% of Gaussian smoothing, exp(-q^2 / 2 k_s^2), with k_s = 0.305 k."""

MIN_PIXELS, MAX_PIXELS = 8, 4096


class Box(Geometry):
    """A periodic box of `pixels` x `pixels`, `side` Mpc/h across. Scales are k in h/Mpc.

    Modes are laid out as `torch.fft.rfft2` gives them, normalised so that mode 0 is the mean.
    """

    unit = "h/Mpc"

    def __init__(self, pixels: int, side: float) -> None:
        if not MIN_PIXELS <= pixels <= MAX_PIXELS:
            raise InputError(
                f"A box needs {MIN_PIXELS} to {MAX_PIXELS} pixels on a side, not {pixels}."
            )
        self.pixels, self.side = pixels, side
        self.shape = (pixels, pixels)
        self.fundamental = 2 * math.pi / side
        self.nyquist = math.pi * pixels / side
        row = torch.fft.fftfreq(pixels, 1 / pixels, dtype=torch.float64).round()
        column = torch.arange(pixels // 2 + 1, dtype=torch.float64)
        self.q = self.fundamental * torch.hypot(row[:, None], column)
        # A real field's transform stores one of each conjugate pair, except in these columns.
        self.multiplicity = torch.where((column == 0) | (2 * column == pixels), 1.0, 2.0).double()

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

    def modes(self, x: Tensor) -> Tensor:
        return torch.fft.rfft2(x, norm="forward")

    def field(self, modes: Tensor) -> Tensor:
        return torch.fft.irfft2(modes, s=self.shape, norm="forward")

    def below(self, k: Tensor | float) -> Tensor:
        """Which modes have q < k. One within rounding of k counts as above it."""
        return self.q < k * (1 - 1e-9)

    def band(self, low: float, high: float) -> Tensor:
        """The sharp filter low <= q < high, without the mean."""
        return self.below(high) & ~self.below(low) & (self.q > 0)

    def window(self, k: Tensor) -> Tensor:
        """The cut's transfer function W(q) for finite scales `k` (...), shape (..., *modes).

        The kernel is the square of the real-space form of phi(q) = cos(pi q / k), q < k / 2.
        So it is non-negative, has W(0) = 1, and has W = 0 from k upwards.
        """
        k = k[..., None, None]
        phi = torch.cos(math.pi * self.q / k) * (self.q < k / 2)
        window = self.modes(self.field(phi) ** 2).real
        return window / window[..., :1, :1] * self.below(k)

    def cut(self, x: Tensor, k: Tensor) -> Tensor:
        out = x.masked_fill((k == 0)[..., None, None], 0)
        finite = (k > 0) & k.isfinite()
        if finite.any():
            scales, which = k[finite].unique(return_inverse=True)
            out[finite] = self.field(self.modes(x[finite]) * self.window(scales)[which])
        return out

    def coarsened(self, k: float) -> "Box":
        """The same box on fewer pixels, with three or more for each wavelength at `k`."""
        wanted = 8 * math.ceil(3 * min(k, self.nyquist) / self.fundamental / 8)
        return Box(min(self.pixels, max(16, wanted)), self.side)

    def crop(self, modes: Tensor) -> Tensor:
        """Of the modes of a finer grid on the same box, those that this grid holds."""
        rows = torch.fft.fftfreq(self.pixels, 1 / self.pixels).round().long()
        return modes[..., rows, : self.pixels // 2 + 1]

    def augment(self, x: Tensor, rng: np.random.Generator) -> Tensor:
        """A periodic shift and one of the square's eight symmetries, shared by the channels."""
        shifts = rng.integers(self.pixels, size=(len(x), 2)).tolist()
        turns = rng.integers(8, size=len(x)).tolist()
        moved = [
            (field.mT if turn >= 4 else field).rot90(turn, (-2, -1)).roll(shift, (-2, -1))
            for field, shift, turn in zip(x, shifts, turns, strict=True)
        ]
        return torch.stack(moved)

    def picture(self, x: np.ndarray, k: float) -> np.ndarray:
        return x

    def describe(self, k: float) -> str:
        return f"k = {k:g} h/Mpc (k_s = {GAUSSIAN_EQUIVALENT * k:.3g})"
