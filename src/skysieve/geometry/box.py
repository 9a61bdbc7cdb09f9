"""Periodic squares and cubes."""

import math

import numpy as np
import torch
from scipy.ndimage import gaussian_filter
from torch import Tensor

from skysieve.errors import InputError
from skysieve.geometry.flat import GAUSSIAN_EQUIVALENT, MIN_PIXELS, Flat

MAX_PIXELS = {2: 4096, 3: 512}


class Box(Flat):
    """A periodic box with `pixels` and `side` Mpc/h along each axis. Scales are k in h/Mpc."""

    symbol, unit = "k", "h/Mpc"

    def __init__(self, pixels: int, side: float, dimensions: int = 2) -> None:
        if not MIN_PIXELS <= pixels <= MAX_PIXELS[dimensions]:
            raise InputError(
                f"A {dimensions}-D box needs {MIN_PIXELS} to {MAX_PIXELS[dimensions]} pixels on a "
                f"side, not {pixels}."
            )
        super().__init__((pixels,) * dimensions, (pixels,) * dimensions, side / pixels)
        self.side = side

    def augment(self, x: Tensor, rng: np.random.Generator) -> Tensor:
        """A periodic shift and one of the box's symmetries, shared by the channels."""
        axes, moved = self.grid.axes, []
        for field in x:
            field = field.movedim(axes, tuple(rng.permutation(axes).tolist()))
            field = field.flip([axis for axis in axes if rng.random() < 0.5])
            moved.append(field.roll(rng.integers(self.shape).tolist(), axes))
        return torch.stack(moved)

    def describe(self, k: float) -> str:
        return f"k = {k:g} h/Mpc (k_s = {GAUSSIAN_EQUIVALENT * k:.3g})"


class SmoothedBox(Box):
    """The CAMELS paper's cut: a sampled Gaussian of width 1 / k_s, which finer modes survive.

    k_s runs from 2 to 45 h/Mpc in a box of 25 Mpc/h, and in proportion in another.
    """

    symbol = "k_s"

    @property
    def scale_range(self) -> tuple[float, float]:
        return 2 * 25 / self.side, 45 * 25 / self.side

    def default_ladder(self) -> list[float]:
        low, high = self.scale_range
        return [low, *(float(f"{k:.3g}") for k in np.geomspace(low, high, 10)[1:-1]), high]

    def cut(self, x: Tensor, k: Tensor) -> Tensor:
        out = x.numpy().copy()
        for at in np.ndindex(k.shape):
            if k[at] < math.inf:
                sigma = self.pixels / self.side / k[at].item()
                out[at] = gaussian_filter(out[at], sigma, mode="wrap", truncate=5)
        return torch.from_numpy(out)

    def describe(self, k: float) -> str:
        return f"k_s = {k:g} h/Mpc"
