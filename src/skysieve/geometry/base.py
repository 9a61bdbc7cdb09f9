"""The interface that every geometry offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from skysieve.devices import HOST
from skysieve.errors import InputError

Transfer = Callable[[Tensor], Tensor]
"""From scales (1 or channels, m) to the factor on each: an array that broadcasts against them."""


class Geometry(ABC):
    """The space that fields live on. A batch of fields has shape (n, channels, *shape).

    Scales grow towards finer detail. A scale of `inf` keeps everything, and 0 keeps nothing.
    """

    symbol: str
    unit: str
    """The name and the unit of scales, as the report prints them."""
    no_range = "without entry_scales"
    """Why there may be no `scale_range`."""
    mask: np.ndarray | None = None
    """Which pixels are observed, where that is not all of a periodic whole."""
    removes_finer_scales = True
    """False for a Gaussian cut, which only damps them."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape, self.device = shape, HOST

    def tensor(self, values: np.ndarray | Tensor) -> Tensor:
        """Fields or scales on the device, which is where the methods below take them."""
        return torch.as_tensor(values).to(self.device)

    @property
    def leaks(self) -> bool:
        """Whether power above a cut shows a little below it, which a run then measures."""
        return self.mask is not None

    def facts(self) -> dict[str, object]:
        """Its entries in results.json."""
        return {"sphere": None}

    @property
    def spectrum_names(self) -> tuple[str, str]:
        """The labels of a power spectrum's two axes, in matplotlib's LaTeX."""
        return r"$\ell$", r"$C_\ell$ [map unit$^2$ sr]"

    def modes_in(self, band: tuple[float, float], channels: tuple[int, ...]) -> tuple[float, float]:
        """A band's mean scale, and its variance for a power spectrum of 1."""
        return band[1], 1.0

    def span(self, low: float, high: float) -> str:
        return f"{low:.4g} to {high:.4g} {self.unit}".rstrip()

    def of_length(self, length: float) -> float:
        """The scale that a comoving `length` [Mpc/h] stands for."""
        raise InputError(
            f"A cut at {length:g} Mpc/h needs a sphere whose channels have distances, and lengths "
            "in scales.ladder."
        )

    @property
    @abstractmethod
    def scale_range(self) -> tuple[float, float] | None:
        """The coarsest and finest finite scale, or None where only `inf` has a meaning."""

    @abstractmethod
    def default_ladder(self) -> list[float]:
        """Rising scales at which to give a verdict. The last is `inf`."""

    @abstractmethod
    def cut(self, x: Tensor, k: Tensor) -> Tensor:
        """Raw fields `x` with everything finer than `k` (n, channels) removed."""

    @abstractmethod
    def filtered(self, x: Tensor, transfer: Transfer) -> Tensor:
        """Fields (..., channels, *shape) with each scale times its factor. Maps lose their mean."""

    def rearranged(self, x: np.ndarray) -> dict[str, np.ndarray]:
        """One field (channels, ...) with each common mistake of layout undone, by its name."""
        return {}

    def kept(self, k: Tensor) -> Tensor:
        """Where a field cut at `k` (n, channels) still holds data. Broadcasts against it."""
        return (k > 0).reshape(*k.shape, *[1] * len(self.shape))

    @abstractmethod
    def augment(self, x: Tensor, rng: np.random.Generator) -> Tensor:
        """Each field of `x` under its own random symmetry."""

    def views(self, x: Tensor) -> list[Tensor]:
        """Fields `x` under the symmetries that a trained network's features are averaged over."""
        return [x]

    @abstractmethod
    def picture(self, x: np.ndarray, k: float) -> np.ndarray:
        """One channel, already cut at `k`, as an image (2-D) or a curve (1-D, NaN where cut)."""

    @abstractmethod
    def describe(self, k: float) -> str:
        """A finite scale in words, with its unit and any equivalent that readers know."""
