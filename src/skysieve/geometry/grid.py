"""Fourier modes of a periodic rectangular grid, in two or three dimensions."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def _integers(n: int) -> Tensor:
    return torch.fft.fftfreq(n, 1 / n, dtype=torch.float64).round()


class Grid:
    """`shape` pixels over lengths `sides`. Wavenumbers q are in radians for each unit of length.

    Modes are laid out as `torch.fft.rfftn` gives them, normalised so that mode 0 is the mean.
    """

    def __init__(self, shape: Sequence[int], sides: Sequence[float]) -> None:
        self.shape, self.sides = tuple(shape), tuple(sides)
        self.axes = tuple(range(-len(shape), 0))
        last = torch.arange(shape[-1] // 2 + 1, dtype=torch.float64)
        self.integers = [*map(_integers, shape[:-1]), last]
        steps = [2 * math.pi / side * n for n, side in zip(self.integers, sides, strict=True)]
        self.wavevector = torch.meshgrid(*steps, indexing="ij")
        self.q = torch.stack(self.wavevector).norm(dim=0)
        # A real field's transform stores one of each conjugate pair, except in these columns.
        self.multiplicity = torch.where((last == 0) | (2 * last == shape[-1]), 1.0, 2.0).double()

    def modes(self, x: Tensor) -> Tensor:
        return torch.fft.rfftn(x, dim=self.axes, norm="forward")

    def field(self, modes: Tensor) -> Tensor:
        return torch.fft.irfftn(modes, s=self.shape, dim=self.axes, norm="forward")

    def spread(self, values: Tensor) -> Tensor:
        """One value for each field (...), shaped to broadcast over its pixels or modes."""
        return values.reshape(*values.shape, *[1] * len(self.shape))

    def flatten(self, x: Tensor) -> Tensor:
        return x.flatten(self.axes[0])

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
        k = self.spread(k)
        phi = torch.cos(math.pi * self.q / k) * (self.q < k / 2)
        window = self.modes(self.field(phi) ** 2).real
        return window / self.spread(self.flatten(window)[..., 0]) * self.below(k)

    def gaussian(self, sigma: Tensor | float) -> Tensor:
        """The transfer function of a Gaussian whose standard deviation is the length `sigma`."""
        return torch.exp(-((self.q * sigma) ** 2) / 2)

    def coarsened(self, k: float) -> "Grid":
        """The same lengths on fewer pixels, with three or more for each wavelength at `k`."""
        shape = [
            min(n, max(16, 8 * math.ceil(min(n, 3 * k * side / (2 * math.pi)) / 8 - 1e-9)))
            for n, side in zip(self.shape, self.sides, strict=True)
        ]
        return self if tuple(shape) == self.shape else Grid(shape, self.sides)

    def crop(self, modes: Tensor) -> Tensor:
        """Keep the modes that this grid holds, out of those of a finer grid of the same size."""
        modes = modes[..., : len(self.integers[-1])]
        for axis, kept in zip(self.axes[:-1], self.integers, strict=False):
            modes = modes.index_select(axis, kept.long() % modes.shape[axis])
        return modes
