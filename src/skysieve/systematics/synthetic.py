"""A bank of small synthetic faults, for the verdict's matched filters.

They are simple on purpose. To first order a real fault is a sum of changes like these, so its
effect on the statistics lies near one of theirs.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from skysieve.geometry import Flat, Geometry, Vector
from skysieve.systematics.operators import normalised, pixel_mean

BANDS, SIZE = 10, 0.05
"""Each fault changes the field by about `SIZE` of itself."""

CURVES: dict[str, Callable[[Tensor], Tensor]] = {
    "both tails": lambda nu: (1 + nu**2).sqrt(),
    "the upper tail": lambda nu: softplus(nu - 1.5, 3),
    "the lower tail": lambda nu: softplus(-nu - 1, 3),
    "the core": lambda nu: (2 * nu).tanh(),
}
"""Pointwise changes, of a field at zero mean and unit variance."""


def band(geometry: Geometry, j: int, k: Tensor) -> Tensor:
    """The jth of `BANDS` triangular filters that add up to 1. They are even in sqrt(k)."""
    assert geometry.scale_range is not None
    low, high = np.sqrt(geometry.scale_range)
    place = ((k.sqrt() - low) / (1.05 * high - low) * (BANDS - 1)).clamp(0, BANDS - 1)
    return (1 - (place - j).abs()).clamp(min=0)


def changes(geometry: Geometry, x: Tensor, rng: np.random.Generator) -> Iterator[Tensor]:
    """What each fault adds to the fields x (n, channels, ...).

    The first `BANDS` each change a band, and the last two are a gain and an offset.
    """
    for j in range(BANDS):
        yield SIZE * geometry.filtered(x, partial(band, geometry, j))
    if not isinstance(geometry, Vector):
        yield from _of_maps(geometry, x, rng)
    yield SIZE * x
    yield SIZE * pixel_mean(geometry, x.abs()).expand_as(x)


def _of_maps(geometry: Geometry, x: Tensor, rng: np.random.Generator) -> Iterator[Tensor]:
    assert geometry.scale_range is not None
    (nu, std), finest = normalised(geometry, x), geometry.scale_range[1]

    def fine(y: Tensor) -> Tensor:
        return geometry.filtered(y, lambda k: k**2 / (k**2 + finest**2 / 2))

    noise = geometry.tensor(rng.standard_normal(x.shape))
    yield SIZE * std * normalised(geometry, noise)[0]
    for reach in (finest / 5, finest / 2):
        smooth = geometry.filtered(noise, lambda k, reach=reach: (-((k / reach) ** 2)).exp())  # type: ignore[misc]
        yield SIZE * std * normalised(geometry, smooth)[0]
    for curve in CURVES.values():
        y = SIZE * std * curve(nu)
        yield y - pixel_mean(geometry, y)
        yield fine(y)
    yield SIZE * fine(x) * nu.tanh()
    if isinstance(geometry, Flat):  # more power along an axis, or along a diagonal
        grid = geometry.grid
        modes = grid.modes(geometry.embed(fine(x), torch.tensor(torch.inf)))
        a, b = (q / grid.q.clamp(min=1e-300) for q in grid.wavevector[-2:])
        for pattern in (a * a - b * b, 2 * a * b, (a * a - b * b) ** 2 - 4 * (a * b) ** 2):
            yield SIZE * geometry.extract(grid.field(modes * pattern))
