"""Data vectors, such as spectra or profiles."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from skysieve.devices import like
from skysieve.errors import InputError
from skysieve.geometry.base import Geometry, Transfer

MAX_ENTRIES = 8192


class Vector(Geometry):
    """`entries` numbers for each channel. A cut at k keeps those whose scale is k or less.

    Without `entry_scales` every entry has scale `inf`, which is then the only cut.
    """

    symbol, unit = "scale", ""

    def __init__(self, entries: int, entry_scales: Sequence[float] | None = None) -> None:
        if not 1 <= entries <= MAX_ENTRIES:
            raise InputError(f"A vector needs 1 to {MAX_ENTRIES} entries, not {entries}.")
        super().__init__((entries,))
        self.scales = np.full(entries, np.inf)
        if entry_scales is not None:
            self.scales = np.array(entry_scales, dtype=float)
            if self.scales.shape != self.shape:
                raise InputError(
                    f"entry_scales has {self.scales.size} numbers, but a field has {entries} "
                    "entries. Give one scale for each entry."
                )
            if not (good := np.isfinite(self.scales) & (self.scales > 0)).all():
                raise InputError(
                    f"entry_scales must be positive and finite, but entry {good.argmin()} is "
                    f"{self.scales[good.argmin()]:g}."
                )

    @property
    def scale_range(self) -> tuple[float, float] | None:
        low, high = float(self.scales.min()), float(self.scales.max())
        return (low, high) if low < math.inf else None

    def default_ladder(self) -> list[float]:
        """Up to five rungs, which add equal numbers of the distinct scales."""
        distinct = np.unique(self.scales)
        ends = np.unique(np.ceil(np.arange(1, 5) * len(distinct) / 5).astype(int))
        ends = ends[ends < len(distinct)]
        return [*(_short(distinct[i - 1], distinct[i]) for i in ends), math.inf]

    def cut(self, x: Tensor, k: Tensor) -> Tensor:
        return torch.where(self.kept(k), x, 0)

    def filtered(self, x: Tensor, transfer: Transfer) -> Tensor:
        return x * transfer(like(x, self.scales)[None])

    def rearranged(self, x: np.ndarray) -> dict[str, np.ndarray]:
        return {"in reverse order": x[:, ::-1]}

    def kept(self, k: Tensor) -> Tensor:
        return like(k, self.scales) <= k[..., None]

    def augment(self, x: Tensor, rng: np.random.Generator) -> Tensor:
        return x

    def picture(self, x: np.ndarray, k: float) -> np.ndarray:
        return np.where(self.scales <= k, x, np.nan)

    def describe(self, k: float) -> str:
        return f"scale {k:g} ({(self.scales <= k).sum()} of {self.shape[0]} entries)"


def _short(low: float, high: float) -> float:
    """A number with few digits in [low, high), so that users can type the rung."""
    rounded = (float(f"{x:.{n}g}") for n in range(2, 17) for x in (low, (low + high) / 2))
    return next((k for k in rounded if low <= k < high), float(low))
