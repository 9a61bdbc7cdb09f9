"""Periodic squares and cubes."""

import math

import numpy as np
import torch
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
        n, d, size = len(x), len(self.shape), self.shape[0]
        strides = rng.permuted(np.tile(size ** np.arange(d), (n, 1)), axis=1)[..., None]
        signs = rng.choice([-1, 1], (n, d, 1))
        steps = signs * np.arange(size) + rng.integers(size, size=(n, d, 1))
        places, *others = self.tensor(strides * (steps % size)).unbind(1)
        for along in others:
            places = (places[..., None] + along[:, None]).flatten(1)
        return x.flatten(2).gather(2, places[:, None].expand(-1, x.shape[1], -1)).view(x.shape)

    def views(self, x: Tensor) -> list[Tensor]:
        return [x, x.mT.flip(self.grid.axes)]

    def rearranged(self, x: np.ndarray) -> dict[str, np.ndarray]:
        """The statistics ignore flips, but see a transposition of anisotropic maps."""
        return {"transposed": x.transpose(0, *range(x.ndim - 1, 0, -1))}

    @property
    def spectrum_names(self) -> tuple[str, str]:
        return "$k$ [h/Mpc]", f"$P(k)$ [map unit$^2$ (Mpc/h)$^{len(self.shape)}$]"

    def describe(self, k: float) -> str:
        return f"k = {k:g} h/Mpc (k_s = {GAUSSIAN_EQUIVALENT * k:.3g})"


class SmoothedBox(Box):
    """The CAMELS paper's cut: a sampled Gaussian of width 1 / k_s, which finer modes survive.

    k_s runs from 2 to 45 h/Mpc in a box of 25 Mpc/h, and in proportion in another.
    """

    symbol = "k_s"
    removes_finer_scales = False

    def __init__(self, pixels: int, side: float, dimensions: int = 2) -> None:
        if dimensions != 2:
            raise InputError("The CAMELS paper's smoothing is for 2-D boxes. Remove `preset`.")
        super().__init__(pixels, side)

    @property
    def scale_range(self) -> tuple[float, float]:
        return 2 * 25 / self.side, 45 * 25 / self.side

    def default_ladder(self) -> list[float]:
        low, high = self.scale_range
        return [low, *(float(f"{k:.3g}") for k in np.geomspace(low, high, 10)[1:-1]), high]

    def cut(self, x: Tensor, k: Tensor) -> Tensor:
        """As SciPy's gaussian_filter with mode="wrap" and truncate=5, through transforms."""
        if k.isinf().all():
            return x
        sigma = (self.pixels / self.side / k.double())[..., None].clamp(min=1e-3)
        steps = self.tensor(np.arange(-(reach := math.ceil(5 * sigma.max().item())), reach + 1.0))
        w = (-((steps / sigma) ** 2) / 2).exp() * (steps.abs() <= 5 * sigma + 0.5)
        rows, columns = (
            w / w.sum(-1, keepdim=True) @ (2 * math.pi / self.pixels * steps[:, None] * n).cos()
            for n in self.grid.integers
        )
        smooth = self.grid.field(self.grid.modes(x) * (rows[..., None] * columns[..., None, :]))
        return torch.where(self.grid.spread(k.isinf()), x, smooth)

    def describe(self, k: float) -> str:
        return f"k_s = {k:g} h/Mpc"
