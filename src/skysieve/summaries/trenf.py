"""A translation and rotation equivariant normalising flow (TRENF; Dai & Seljak 2022).

Isotropic filters alternate with monotonic functions of each pixel, until the field is white noise.
Every pixel trains it, so it is learned far better than a network that sees one target for a field.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skysieve.geometry import Grid
from skysieve.summaries.preprocessing import Preprocessing

LAYERS, FILTER_KNOTS, SLOPE_KNOTS = 2, 12, 11
REACH = 3.5
"""The monotonic functions are linear beyond this many standard deviations."""

WHITENED = 0.35
"""At the start, each layer whitens the spectrum by this share more than the one before."""

LINEAR, QUADRATIC = 0.4, 0.1
"""The sizes of the terms in the parameters, which set how fast each is learned."""


def spline(h: Tensor, log_slopes: Tensor) -> tuple[Tensor, Tensor]:
    """A monotonic function of h (..., m), and its log derivative. It is 0 at 0.

    Its slope is linear between knots, at which it has `log_slopes` (..., SLOPE_KNOTS).
    """
    width = 2 * REACH / (SLOPE_KNOTS - 1)
    slopes = torch.cat([log_slopes[..., :1], log_slopes, log_slopes[..., -1:]], -1).exp()
    values = F.pad(((slopes[..., 1:] + slopes[..., :-1]) * width / 2).cumsum(-1), (1, 0))
    values = values - values[..., (SLOPE_KNOTS + 1) // 2, None]
    place = (h + REACH) / width + 1
    knot = place.detach().nan_to_num().clamp(0, SLOPE_KNOTS).long()
    along = place - knot
    slope, rise = slopes.gather(-1, knot), slopes.diff().gather(-1, knot) * along
    return values.gather(-1, knot) + width * along * (slope + rise / 2), (slope + rise).log()


class TRENF(nn.Module):
    """log p(x | u) of fields on a periodic `grid`. Each channel has its own flow.

    Its filters and functions are polynomials in the d parameters u. The first filter acts on the
    raw field, so it can undo a beam that came after whatever made the field non-Gaussian.
    """

    knots: Tensor
    whitening: Tensor

    def __init__(self, grid: Grid, channels: int, d: int) -> None:
        super().__init__()
        self.grid, q = grid, grid.q.flatten()
        place = q.sqrt().numpy()
        place = np.interp(place, (place[1:].min(), place.max()), (0, FILTER_KNOTS - 1))
        hats = (1 - np.abs(place - np.arange(FILTER_KNOTS)[:, None])).clip(0) * (q > 0).numpy()
        # The share (knots, modes) that each mode takes of each knot's value. The last is the mean.
        self.register_buffer("knots", torch.tensor(np.vstack([hats, q == 0])).float(), False)
        self.register_buffer("whitening", torch.zeros(channels, FILTER_KNOTS + 1))
        self.sizes = [(LAYERS + 1) * (FILTER_KNOTS + 1), LAYERS * SLOPE_KNOTS]
        self.weights = nn.Parameter(torch.zeros(channels, 1 + d + d * d, sum(self.sizes)))

    def _power(self, modes: Tensor) -> Tensor:
        """Of each mode (..., n_modes), so that a sum is over the pixels."""
        power = (modes.real**2 + modes.imag**2) * self.grid.multiplicity.float()
        return self.grid.flatten(power) * math.prod(self.grid.shape)

    @property
    def _multiplicity(self) -> Tensor:
        return self.grid.multiplicity.expand_as(self.grid.q).flatten().float()

    def start(self, g: Tensor) -> None:
        """From the mean spectrum of some preprocessed fields g (n, channels, ...)."""
        total = self._power(self.grid.modes(g.float())).mean(0) @ self.knots.T
        self.whitening.copy_(-(total / (self.knots @ self._multiplicity + 1e-9) + 1e-8).log() / 2)

    def log_prob(self, x: Tensor, u: Tensor, preprocessing: Preprocessing) -> Tensor:
        """Shape (n,), up to a constant, for rescaled fields x (n, channels, ...) and u (n, d)."""
        grid, products = self.grid, (u[:, :, None] * u[:, None]).flatten(1)
        terms = torch.cat([torch.ones_like(u[:, :1]), LINEAR * u, QUADRATIC / 2 * products], 1)
        gains, slopes = (terms @ self.weights).transpose(0, 1).split(self.sizes, -1)
        gains, slopes = gains.unflatten(-1, (LAYERS + 1, -1)), slopes.unflatten(-1, (LAYERS, -1))
        # These are the products of all filters so far. Each alone would be all but degenerate.
        shares = gains.new_tensor([*WHITENED * np.arange(LAYERS), 1])[:, None]
        gains = gains + shares * self.whitening[:, None]
        filters = (F.pad(gains, (0, 0, 1, 0)).diff(dim=2) @ self.knots).exp()
        log_p = gains[:, :, -1] @ (self.knots @ self._multiplicity)
        typical = preprocessing.inverse(torch.zeros_like(preprocessing.mean))
        modes = grid.modes((x - typical).float())
        for layer in range(LAYERS):
            h = grid.field(modes * filters[:, :, layer].view(modes.shape))
            if layer == 0:
                h, log_slope = preprocessing.with_log_slope(h + typical)
                log_p = log_p + grid.flatten(log_slope).sum(-1)
            y, log_slope = spline(grid.flatten(h).float(), slopes[:, :, layer])
            modes, log_p = grid.modes(y.view(h.shape)), log_p + log_slope.sum(-1)
        return (log_p - (self._power(modes) * filters[:, :, -1] ** 2).sum(-1) / 2).sum(1)
