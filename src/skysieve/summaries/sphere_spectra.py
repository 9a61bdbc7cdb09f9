"""All the auto- and cross-spectra of a sphere's channels, in bands (DES paper, IV.1.3)."""

import math
from collections.abc import Sequence
from itertools import combinations_with_replacement, pairwise

import numpy as np
import torch
from torch import Tensor

from skysieve.devices import take
from skysieve.geometry import Sphere
from skysieve.geometry.harmonics import degrees, orders
from skysieve.summaries.levels import fisher
from skysieve.summaries.statistics import Family, Statistic


class Spectra:
    """The pseudo-C_l between `edges`, which are scales, as the variance in each band.

    Where scales are comoving, a pair's multipoles are those of its nearer channel.
    """

    def __init__(
        self, sphere: Sphere, channels: int, edges: Sequence[float], lmax: int, crosses: bool = True
    ) -> None:
        self.lmax, self.bands, rows = lmax, [], []
        tops = [np.broadcast_to(sphere.multipoles(k), channels) for k in edges]
        tops = np.clip(tops, max(sphere.lmin, 1), lmax + 1)
        for i, j in combinations_with_replacement(range(channels), 2):
            limits = pairwise(np.minimum(tops[:, i], tops[:, j]))
            for band, (low, high) in zip(pairwise(edges), limits, strict=True):
                if high > low and (crosses or i == j):
                    self.bands.append(band)
                    rows.append((i, j, low, high))
        self.i, self.j, *ends = torch.tensor(rows, dtype=torch.int64).reshape(-1, 4).T
        steps, (self.low, self.high) = torch.stack(ends).unique(return_inverse=True)
        order = np.argsort(degrees(lmax), kind="stable")
        self.starts = (steps * (steps + 1)).tolist()  # in real numbers, two to an a_lm
        weights = np.where(orders(lmax), 2, 1)[order] / (4 * math.pi * sphere.pixels.share)
        self.order, self.roots = torch.from_numpy(order), torch.from_numpy(weights).sqrt().float()

    def labels(self, name: str, scale: float | None = None) -> list[Statistic]:
        """Each needs its band's upper edge, unless they all need `scale`."""
        return [
            Statistic(name, Family.POWER, (i,), scale or band[1], band)
            if i == j
            else Statistic("correlation", Family.CHANNELS, (i, j), band[1], band)
            for i, j, band in zip(self.i.tolist(), self.j.tolist(), self.bands, strict=True)
        ]

    def __call__(self, alm: Tensor, floor: float) -> Tensor:
        """From a_lm (n, channels, ...): the log of each power, and atanh of each correlation."""
        if not self.bands:
            return alm.real.new_empty(len(alm), 0)
        a = (torch.view_as_real(take(alm, self.order)) * self.roots[:, None]).flatten(-2)
        parts = [a[..., start:end] @ a[..., start:end].mT for start, end in pairwise(self.starts)]
        # Summed from the top, where a steep spectrum is weakest, so that rounding loses no band.
        above = torch.stack([*parts, 0 * parts[0]], -1).double().flip(-1).cumsum(-1).flip(-1)

        def between(i: Tensor, j: Tensor) -> Tensor:
            return above[:, i, j, self.low] - above[:, i, j, self.high]

        first, second = (between(c, c).clamp(min=floor) for c in (self.i, self.j))
        r = fisher(between(self.i, self.j), first, second, floor)
        return torch.where(self.i == self.j, first.log(), r)
