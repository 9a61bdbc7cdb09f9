"""What a mask lets through a cut: it mixes scales, so power above k shows a little below it."""

import math

import numpy as np
import torch
from torch import Tensor

from skysieve.geometry import Flat

EXTRA_POWER = 0.2


def with_extra_power(geometry: Flat, x: Tensor, k: float, rng: np.random.Generator) -> Tensor:
    """Fields (2 n, ...): x plus, and then minus, noise with 20% of its power above k.

    The noise is added before the mask. A pair's mean leaves the systematic part of its effect.
    """
    grid, uncut = geometry.grid, torch.tensor(math.inf)
    observed = geometry.observed(grid, math.inf)
    assert observed is not None
    amplitude = grid.modes(geometry.embed(x, uncut)).abs() * ~grid.below(k)
    # The channels share their phases, as strongly correlated ones would.
    phases = grid.modes(torch.from_numpy(rng.standard_normal((len(x), 1, *grid.shape)))).sgn()
    noise = (
        grid.field(amplitude * phases)
        * observed
        * math.sqrt(EXTRA_POWER / observed.double().mean())
    )
    return torch.cat([x + geometry.extract(noise), x - geometry.extract(noise)])
