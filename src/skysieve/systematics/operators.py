"""Operators that add a systematic to a field. The built-in ones all vanish on large scales."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from skysieve.errors import InputError
from skysieve.geometry import Geometry, Vector

KNEE = 4.0
"""In sigmas: where the change of the densest regions turns from quadratic to linear."""


@dataclass(frozen=True)
class Systematic:
    """Your own systematic, for `skysieve.run` to marginalise.

    Args:
        name: What the report calls it.
        apply: `apply(field, amplitude, rng)` gives the raw field (channels, ...) with the
            systematic. It must take its random numbers from `rng`.
        width: The scale of the amplitude's prior, which has a spike at zero and heavy tails.
        positive: Whether the amplitude cannot be negative.

    Example:
        ```python
        def stripes(field, amplitude, rng):
            return field + amplitude * rng.standard_normal(field.shape[-1])

        skysieve.run(config, out, systematics=[Systematic("stripes", stripes, 0.1, positive=True)])
        ```
    """

    name: str
    apply: Callable[[np.ndarray, float, np.random.Generator], np.ndarray]
    width: float
    positive: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name and callable(self.apply)):
            raise InputError("A Systematic takes a name, a function and a width, in that order.")
        if not (isinstance(self.width, int | float | np.floating) and 0 < self.width < math.inf):
            raise InputError(f"The width of {self.name!r} must be positive, not {self.width!r}.")

    def __call__(self, x: np.ndarray, amplitude: float, rng: np.random.Generator) -> np.ndarray:
        y = np.asarray(self.apply(x.copy(), amplitude, rng))
        if y.shape != x.shape or y.dtype.kind not in "fiu":
            raise InputError(
                f"The systematic {self.name!r} must return real numbers in the field's shape "
                f"{x.shape}, not {y.dtype} {y.shape}."
            )
        if not np.isfinite(y).all():
            raise InputError(
                f"The systematic {self.name!r} gives NaN or infinity at the amplitude "
                f"{amplitude:.3g}, which its prior allows."
            )
        return y.astype(float)


def pixel_mean(geometry: Geometry, x: Tensor) -> Tensor:
    """The mean of each map in x (..., *shape) over the observed pixels. It broadcasts against x."""
    axes = tuple(range(-len(geometry.shape), 0))
    if geometry.mask is None:
        return x.mean(axes, keepdim=True)
    mask = geometry.tensor(geometry.mask)
    return (x * mask).sum(axes, keepdim=True) / mask.sum()


def normalised(geometry: Geometry, x: Tensor) -> tuple[Tensor, Tensor]:
    """Each map in x (..., *shape) at zero mean and unit variance, and its standard deviation."""
    x = x - pixel_mean(geometry, x)
    tiny = torch.finfo(x.dtype).tiny
    peak = x.abs().amax(tuple(range(-len(geometry.shape), 0)), keepdim=True) + tiny
    std = peak * pixel_mean(geometry, (x / peak) ** 2).sqrt()  # the square itself may overflow
    return x / (std + tiny), std


def onset(geometry: Geometry, k: Tensor, level: float) -> Tensor:
    """k^2 / (k^2 + k_0^2), scaled to 1 at the finest scale.

    As `level` goes from 0 to 1, k_0 goes log-uniformly up to four times the finest scale. It starts
    at 0.35 times the finest, or at 5.5 times the coarsest if that is less.
    """
    assert geometry.scale_range is not None
    coarsest, finest = geometry.scale_range
    least = min(0.35 * finest, 5.5 * coarsest)
    k_0 = least * (4 * finest / least) ** level
    return (1 + (k_0 / finest) ** 2) * k**2 / (k**2 + k_0**2)


@dataclass(frozen=True)
class Draw:
    """All that a built-in operator needs beside the field."""

    geometry: Geometry
    amplitudes: Tensor
    """(channels, 1)."""
    levels: np.ndarray
    """Uniform numbers from 0 to 1 that set its shape. The first is for the scale of its onset."""
    scatter: Tensor
    """For a vector, each entry's standard deviation over the simulations."""
    rng: np.random.Generator

    @property
    def per_map(self) -> Tensor:
        return self.amplitudes.reshape(-1, *[1] * len(self.geometry.shape))

    def onset(self, k: Tensor) -> Tensor:
        return onset(self.geometry, k, self.levels[0])


def _filter_logarithm(x: Tensor, a: Tensor, draw: Draw) -> Tensor:
    """Filter the logarithm of x, at the amplitudes a (channels, 1, ...).

    The mean is kept, and the filter is scaled so that the raw field's finest scales change by about
    exp(a / 2). A field that is not positive is first raised to be so.
    """
    geometry = draw.geometry
    nu, std = normalised(geometry, x)
    if geometry.mask is not None:
        nu = nu * geometry.tensor(geometry.mask)
    least = nu.amin(tuple(range(1, x.ndim)), keepdim=True)
    zero = -pixel_mean(geometry, x) / (std + torch.finfo(x.dtype).tiny)
    origin = torch.where(zero < least, zero.clamp(min=100 * least), 1.1 * least) - 1e-12
    fine, step = (geometry.filtered(y, draw.onset) for y in (nu, (nu - origin).log()))
    wanted, got = (pixel_mean(geometry, fine * y) for y in (fine, (nu - origin) * step))
    y = (nu - origin) * (a / 2 * step * (wanted / got.clamp(min=1e-300)).clamp(max=1)).exp()
    return x + std * (origin - origin * y / pixel_mean(geometry, y) - nu)


def change_power(x: Tensor, draw: Draw) -> Tensor:
    """Multiply the power by exp(a onset(k)), as baryons, a beam or a lack of resolution do.

    A beam filters the raw field, and so fills the voids around a peak. Physics need not, and is
    more like a filter of the field's logarithm. The second of the `levels` mixes the two.
    """
    share = min(max(2 * draw.levels[1] - 0.5, 0.0), 1.0)
    if share > 0:
        x = _filter_logarithm(x, share * draw.per_map, draw)
    if share < 1:
        rest = (1 - share) * draw.amplitudes
        x = x + draw.geometry.filtered(x, lambda k: (rest / 2 * draw.onset(k)).expm1())
    return x


def add_noise(x: Tensor, draw: Draw) -> Tensor:
    """Add Gaussian noise of a times the map's standard deviation.

    It is white for a level above 1/2. Below, it is smoothed, over up to about three pixels.
    """
    geometry, smoothing = draw.geometry, max(0.0, 8 * (0.5 - draw.levels[0]))
    assert geometry.scale_range is not None
    noise, finest = geometry.tensor(draw.rng.standard_normal(x.shape)), geometry.scale_range[1]
    if smoothing:
        noise = geometry.filtered(noise, lambda k: (1 + (smoothing * k / finest) ** 2) ** -1)
    return x + draw.per_map.abs() * normalised(geometry, x)[1] * normalised(geometry, noise)[0]


def change_peaks(x: Tensor, draw: Draw) -> Tensor:
    """Raise the densest regions, by a change whose r.m.s. is a times the map's.

    It is quadratic in the field, as non-linear bias is, and linear beyond a few sigma. Feedback
    moves matter only so far, so for a level above 1/2 the change is high-passed.
    """
    geometry = draw.geometry
    assert geometry.scale_range is not None
    (nu, std), finest = normalised(geometry, x), geometry.scale_range[1]
    rise = (KNEE**2 + nu**2).sqrt()
    if (k_0 := finest * (2 * draw.levels[0] - 1)) > 0:
        rise = geometry.filtered(rise, lambda k: k**2 / (k**2 + k_0**2))
    return x + draw.per_map * std * normalised(geometry, rise)[0]


def scale_entries(x: Tensor, draw: Draw) -> Tensor:
    """Multiply a vector's entries by exp(a onset(k))."""
    return draw.geometry.filtered(x, lambda k: (draw.amplitudes * draw.onset(k)).exp())


def shift_entries(x: Tensor, draw: Draw) -> Tensor:
    """Add a onset(k) to a vector's entries, in units of their scatter over the simulations."""
    return x + draw.amplitudes * draw.geometry.filtered(draw.scatter, draw.onset)


@dataclass(frozen=True)
class BuiltIn:
    """An operator on one raw field (channels, ...), with its default prior."""

    apply: Callable[[Tensor, Draw], Tensor]
    width: float
    form: str = "either sign"
    levels: int = 1


FOR_MAPS = {
    "power": BuiltIn(change_power, 0.14, levels=2),
    "peaks": BuiltIn(change_peaks, 0.07),
    "noise": BuiltIn(add_noise, 0.06, "positive"),
}
FOR_VECTORS = {"power": BuiltIn(scale_entries, 0.2), "trend": BuiltIn(shift_entries, 0.2)}
"""Each in the order in which they act."""


def built_in(geometry: Geometry) -> dict[str, BuiltIn]:
    """Those of a geometry. Without a range of scales, nothing tells them from the parameters."""
    if geometry.scale_range is None or geometry.scale_range[0] == geometry.scale_range[1]:
        return {}
    return FOR_VECTORS if isinstance(geometry, Vector) else FOR_MAPS
