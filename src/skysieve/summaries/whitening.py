"""Spectra of non-linear functions of a whitened map.

A beam or a bias may act after whatever made the field non-Gaussian. No pointwise transform then
undoes that, but one of the field with the simulations' mean spectrum divided out comes close.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skysieve.summaries.levels import Bands, Level, fisher
from skysieve.summaries.statistics import GAUSSIANISED, RAW, Band

EXPONENTS = {f"{RAW}, half whitened": 0.25, f"{GAUSSIANISED}, whitened": 0.5}
"""Each field is divided by its mean spectrum to this power."""

PARTS = {
    "troughs": lambda h: F.softplus(-2 * h - 1),
    "core": torch.tanh,
    "peaks": lambda h: F.softplus(2 * h - 1),
}
FLOOR = 1e-6
"""Of the power in a band, relative to the largest. Below it, whitening would raise rounding."""


class Whitening:
    """Filters for the raw and the Gaussianised field, whose logs are linear between `bands`."""

    def __init__(self, bands: Bands, channels: int) -> None:
        grid, count = bands.grid, len(bands.edges)
        self.log_gains = nn.ParameterList([*torch.zeros(2, channels, count)]).requires_grad_(False)
        ones = torch.ones_like(grid.q) + 0j
        self.modes_in_band = bands(ones, ones).numpy()
        centres = bands(ones, grid.q + 0j).numpy() / self.modes_in_band
        place = torch.from_numpy(np.interp(grid.q, centres, np.arange(count)))
        self.below = place.long()
        self.along = (place - self.below).float()
        edges = [low for low, _ in bands.edges[::2]]
        self.wide = Bands(grid, [*edges, np.inf])

    def fit(self, power: Tensor) -> None:
        """From training fields' band powers (n, 2, channels, n_bands). Each gets unit variance."""
        typical = power.log().mean(0).exp().cpu() / torch.from_numpy(self.modes_in_band)
        typical = typical.maximum(FLOOR * typical.amax(-1, keepdim=True))
        gains = typical ** -torch.tensor([*EXPONENTS.values()])[:, None, None]
        variance = (gains**2 * typical) @ torch.from_numpy(self.modes_in_band)
        for stored, values in zip(
            self.log_gains, gains.log() - variance.log()[..., None] / 2, strict=True
        ):
            stored.copy_(values)

    def terms(
        self, level: Level, modes: tuple[Tensor, Tensor]
    ) -> Iterator[tuple[str, Band, Tensor]]:
        """Names, bands and values (n, channels), from the raw and the Gaussianised modes."""
        grid, above = level.grid, (self.below + 1).clamp(max=len(self.modes_in_band) - 1)
        for of, own, gains in zip(EXPONENTS, modes, self.log_gains, strict=True):
            gain = gains[:, self.below].lerp(gains[:, above], self.along).double().exp() * (
                grid.q > 0
            )
            h = grid.field((own * gain).to(torch.complex64)).clamp(-1e4, 1e4)
            spectra = []
            for part, function in PARTS.items():
                y = function(h)
                yield f"mean of the {part} of {of}", (0.0, np.inf), level.mean(y).double()
                y_modes = grid.modes(y)
                spectra.append((part, y_modes, self.wide(y_modes, y_modes) + 1e-8))
                for band, power in zip(self.wide.edges, spectra[-1][2].unbind(-1), strict=True):
                    yield f"power of the {part} of {of}", band, power.log()
            for (one, a, power_a), (other, b, power_b) in pairwise(spectra):
                r = fisher(self.wide(a, b), power_a, power_b, 0.0)
                for band, values in zip(self.wide.edges, r.unbind(-1), strict=True):
                    yield f"correlation of the {one} and the {other} of {of}", band, values
