"""What is fixed of a survey: its footprint, and its source and lens galaxies."""

from dataclasses import dataclass

import numpy as np

from skysieve.survey.cosmology import Point, per_bin
from skysieve.survey.footprint import Footprint
from skysieve.survey.redshifts import shifted
from skysieve.survey.shapes import Shapes


@dataclass(frozen=True)
class Sources:
    nz: np.ndarray
    """(bins, len(Z))."""
    per_arcmin2: np.ndarray
    shapes: list[Shapes]
    bias: np.ndarray
    """(3, bins): the bias at the fiducial sigma_8, and its low and high contaminations."""
    counts: np.ndarray | None
    """Observed counts (bins, n_pixels). If given, each sky's bias is fitted to them."""
    trim: float
    """The share cut from each end of n(z) in eq. 8."""
    numbers: np.ndarray
    """Each bin's number, from 1, in the files that hold all of the survey's bins."""

    def __len__(self) -> int:
        return len(self.nz)


@dataclass(frozen=True)
class Lenses:
    nz: np.ndarray
    per_arcmin2: np.ndarray
    weights: np.ndarray | None
    """Maps (bins, n_pixels) that multiply the counts, to undo the survey's selection."""
    numbers: np.ndarray

    def __len__(self) -> int:
        return len(self.nz)


@dataclass(frozen=True)
class Survey:
    footprint: Footprint
    sources: Sources
    lenses: Lenses

    @property
    def columns(self) -> list[str]:
        """The names of a mock's maps."""
        kinds = {"kappa": len(self.sources), "counts": len(self.lenses)}
        return [f"{kind}_{i + 1}" for kind, bins in kinds.items() for i in range(bins)]

    def redshifts(self, point: Point) -> tuple[np.ndarray, np.ndarray]:
        """The n(z) of sources and lenses, with the photo-z errors of `point`."""
        errors = (per_bin(point, name, len(self.lenses)) for name in ("dz_l", "sz_l"))
        sources = shifted(self.sources.nz, per_bin(point, "dz_s", len(self.sources)))
        return sources, shifted(self.lenses.nz, *errors)
