"""The pointwise transform that makes any field's values roughly Gaussian."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor, nn

LEVELS = (np.arange(200) + 0.5) / 200
FLOAT32_EPS = float(np.finfo(np.float32).eps)


def resolution(dtype: np.dtype) -> float:
    """The relative rounding error of values stored as `dtype` and computed on in float64."""
    stored = float(np.finfo(dtype).eps) if dtype.kind == "f" else 0.0
    return max(stored, 16 * float(np.finfo(np.float64).eps))


def fit_asinh(values: np.ndarray) -> tuple[float, float]:
    """The (origin, softening) for which asinh((x - origin) / softening) is most nearly Gaussian.

    This is Johnson's S_U family. It is linear for a large softening, and a logarithm for a small
    one, yet finite at zero and below. Non-negative values keep their origin at zero.
    """
    if values.min() >= 0:
        values = values[values > 0]
    if len(values) == 0 or values.min() == values.max():
        return 0.0, float(np.abs(values).max(initial=0.0)) or 1.0
    # No one value counts for much, so that a spike of zeros or of low counts does not decide.
    distinct, counts = np.unique(values, return_counts=True)
    weights = np.minimum(counts, max(1, len(values) / 200))
    q = np.interp(LEVELS, (weights.cumsum() - weights / 2) / weights.sum(), distinct)
    if values.min() > 0:
        origins = np.zeros(1)
        softenings = np.geomspace(q[0] / 4, 4 * q[-1], 32)
    else:
        width = q[168] - q[31]
        origins = np.concatenate([q[::10], q[0] - width * np.geomspace(0.01, 1, 6), q[-1:]])
        softenings = width * np.geomspace(0.02, 8, 24)
    y = np.arcsinh((q - origins[:, None, None]) / softenings[:, None])
    y -= y.mean(-1, keepdims=True)
    straightness = y @ ndtri(LEVELS) / np.maximum(np.linalg.norm(y, axis=-1), 1e-300)
    i, j = np.unravel_index(straightness.argmax(), straightness.shape)
    return float(origins[i]), float(softenings[j])


class Preprocessing(nn.Module):
    """g = (asinh((x / unit - origin) / softening) - mean) / std, in float64.

    Each constant has `shape`, which broadcasts against one field: (channels, 1, 1) for maps, whose
    pixels are alike, and (channels, entries) for vectors. `unit` is the training values' r.m.s.,
    and differences below `eps` units are taken to be rounding.
    """

    unit: Tensor
    origin: Tensor
    softening: Tensor
    mean: Tensor
    std: Tensor
    eps: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        for name in ("unit", "origin", "softening", "mean", "std"):
            self.register_buffer(name, torch.ones(shape, dtype=torch.float64))
        self.register_buffer("eps", torch.tensor(FLOAT32_EPS, dtype=torch.float64))

    def fit(self, values: np.ndarray, eps: float) -> Self:
        """Fit to training `values` (n, *shape), which were stored to relative precision `eps`."""
        rows, spread = [], 0.0
        for column in values.reshape(len(values), -1).T:
            # Divide first: the square of a physical magnitude may overflow or underflow.
            peak = np.abs(column).max() or 1.0
            unit = peak * (np.sqrt(np.mean((column / peak) ** 2)) or 1.0)
            x = column / unit
            constant, spread = x.std() <= eps, max(spread, x.std())
            origin, softening = (0.0, 1.0) if constant else fit_asinh(x)
            y = np.arcsinh((x - origin) / softening)
            rows.append((unit, origin, softening, y.mean(), 1.0 if constant else y.std()))
        constants = (self.unit, self.origin, self.softening, self.mean, self.std)
        for buffer, fitted in zip(
            constants, torch.tensor(rows, dtype=torch.float64).T, strict=True
        ):
            buffer.copy_(fitted.reshape(buffer.shape))
        # Values stored in float64 have often been through float32.
        self.eps.fill_(max(eps, FLOAT32_EPS * spread))
        return self

    def rescale(self, x: Tensor) -> Tensor:
        """Raw fields in units of their r.m.s. This is linear, so it may come before a cut."""
        return (x / self.unit).clamp(-1e30, 1e30)

    def forward(self, x: Tensor) -> Tensor:
        """Transform fields that are already rescaled, and cut."""
        y = (x - self.origin).div_(self.softening)
        # asinh written out: torch's own is not vectorised, and takes several times as long.
        y = (y * y).add_(1).sqrt_().add_(y.abs()).log_().copysign_(y)
        return y.sub_(self.mean).div_(self.std)

    def with_log_slope(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """`forward` with gradients, and the log of its derivative up to a constant."""
        y = (x - self.origin) / self.softening
        root = (y * y + 1).sqrt()
        return ((root + y.abs()).log().copysign(y) - self.mean) / self.std, -root.log()

    def inverse(self, g: Tensor) -> Tensor:
        """Undo `forward`."""
        return self.origin + self.softening * (self.mean + self.std * g).sinh()

    def raw(self, g: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Undo `forward` and `rescale`, for values (n, m) in `columns` (m,) of the flat `shape`."""
        unit, origin, softening, mean, std = (
            constant.numpy(force=True).ravel()[columns]
            for constant in (self.unit, self.origin, self.softening, self.mean, self.std)
        )
        return np.asarray(unit * (origin + softening * np.sinh((mean + std * g).clip(-300, 300))))


def _tails_drawn_in(z: np.ndarray) -> np.ndarray:
    return np.asarray(4 * np.arcsinh(np.nan_to_num(z, nan=1e30, posinf=1e30, neginf=-1e30) / 4))


@dataclass(frozen=True)
class Scaling:
    """Learned features at zero mean and unit variance, with their far tails drawn in."""

    mean: np.ndarray
    spread: np.ndarray

    @classmethod
    def fit(cls, features: np.ndarray) -> Self:
        # The floor keeps a constant feature's rounding from becoming a statistic.
        return cls(features.mean(0, float), features.std(0, float) + 1e-3)

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return _tails_drawn_in((features - self.mean) / self.spread)


class Standardiser(nn.Module):
    """Statistics at zero mean and unit variance, with their far tails drawn in.

    One that is constant in training, to within rounding, is 0 until it moves by `tolerance`.
    """

    mean: Tensor
    std: Tensor
    tolerance: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        for name in ("mean", "std", "tolerance"):
            self.register_buffer(name, torch.ones(size, dtype=torch.float64))

    @property
    def varies(self) -> np.ndarray:
        return (self.tolerance == 0).numpy()

    def fit(self, statistics: np.ndarray, eps: float) -> Self:
        std, mean = torch.std_mean(torch.from_numpy(statistics), dim=0)
        size = mean.abs().clamp(min=1)
        constant = std <= eps * size
        # Wide enough for an observation that was stored more coarsely than the simulations.
        self.tolerance.copy_(constant * max(4 * eps, 1e-3) * size)
        self.mean.copy_(mean)
        self.std.copy_(torch.where(constant, self.tolerance, std))
        return self

    def restore(self, z: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The statistics in `columns`, from their standardised values (n, len(columns))."""
        std, mean = self.std.numpy()[columns], self.mean.numpy()[columns]
        statistics: np.ndarray = mean + std * 4 * np.sinh(z.clip(-300, 300) / 4)
        return statistics

    def forward(self, statistics: np.ndarray) -> np.ndarray:
        offset = statistics - self.mean.numpy()
        tolerance = self.tolerance.numpy()
        z = (offset - np.clip(offset, -tolerance, tolerance)) / self.std.numpy()
        return _tails_drawn_in(z)
