"""The one interface to where skies come from, and the built-in origin."""

import atexit
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import healpy as hp
import numpy as np

from skysieve.errors import InputError
from skysieve.io.healpix import nside_of
from skysieve.survey.cosmology import BARYONS, COSMOLOGY, Cosmology, Point, Spectrum
from skysieve.survey.lognormal import Lognormal
from skysieve.survey.shells import Projected, Shells, project
from skysieve.survey.survey import Survey
from skysieve.survey.systematics import CLEAN, Systematics


@dataclass(frozen=True)
class Request:
    """The sky `index` of the cosmology `number`, which is None for the fiducial one."""

    number: int | None
    index: int
    point: Point
    systematics: Systematics = CLEAN


def mark(paths: Iterable[Path]) -> str:
    """It changes when the files do.

    Reading terabytes again would take as long as using them, so a file is known by its name, its
    size and its time, in the whole seconds that every copying tool can keep.
    """
    found = [(p.parent.name, p.name, (s := p.stat()).st_size, int(s.st_mtime)) for p in paths]
    return hashlib.sha256(repr(found).encode()).hexdigest()[:16]


class Skies(ABC):
    """Building one is quick, and checks all that it can."""

    grid: dict[int, Point]
    """The cosmologies, by number."""
    fiducial: Point
    """The parameters of the fiducial skies that cannot be changed."""
    built_in: tuple[str, ...] = ()
    """The beginnings of the names of the parameters that the skies fix, or lack."""

    @abstractmethod
    def project(self, request: Request, survey: Survey, rng: np.random.Generator) -> Projected: ...

    def check(self, number: int | None, skies: int, systematics: Systematics) -> None:
        """Refuse at once what `project` could not give."""
        if systematics.benchmark:
            raise InputError("That contamination needs CosmoGrid's benchmark runs.")

    def marks(self, number: int | None, skies: int, systematics: Systematics) -> list[str]:
        """Of the files of each of a cosmology's first `skies`. Empty if they are read from none."""
        return []


class ShellSkies(Skies):
    @abstractmethod
    def shells(self, request: Request, nside: int, rng: np.random.Generator) -> Shells: ...

    def project(self, request: Request, survey: Survey, rng: np.random.Generator) -> Projected:
        nside, point = survey.footprint.nside, request.point
        eta = point["eta_IA"] if request.systematics.per_shell_alignment else 0.0
        return project(self.shells(request, nside, rng), nside, *survey.redshifts(point), eta)


@lru_cache(1)
def _cosmology(values: tuple[float, ...], spectrum: Spectrum) -> Cosmology:
    return Cosmology(dict(zip(COSMOLOGY, values, strict=True)), spectrum)


@lru_cache(2)
def _lognormal(
    cosmology: Cosmology, z: bytes, nside: int, baryons: tuple[float, float] | None
) -> Lognormal:
    return Lognormal(cosmology, np.frombuffer(z).reshape(-1, 2), nside, baryons)


# pyccl's objects complain if they outlive its module.
atexit.register(_cosmology.cache_clear)
atexit.register(_lognormal.cache_clear)


@dataclass
class LognormalSkies(ShellSkies):
    """All have shells between the same redshifts `z`, so that a seed gives the same structures."""

    grid: dict[int, Point]
    z: np.ndarray
    spectrum: Spectrum
    baryons: bool
    fiducial: Point = field(default_factory=dict)

    def shells(self, request: Request, nside: int, rng: np.random.Generator) -> Shells:
        point, baryons = request.point, None
        if self.baryons and request.systematics.baryons:
            baryons = point[BARYONS[0]], point[BARYONS[1]]
        cosmology = _cosmology(tuple(point[name] for name in COSMOLOGY), self.spectrum)
        return _lognormal(cosmology, self.z.tobytes(), nside, baryons).shells(rng)


def degraded(values: np.ndarray, nside: int, source: object) -> np.ndarray:
    """The means of a whole RING map in the pixels of `nside`."""
    if values.ndim != 1 or values.dtype.kind not in "fiu":
        raise InputError(f"{source} holds {values.dtype} {values.shape}, not a HEALPix map.")
    if (own := nside_of(len(values), source)) < nside:
        raise InputError(f"{source} has nside {own}, less than the {nside} asked for.")
    if not -1e29 < values.min() <= values.max() < 1e29:
        raise InputError(f"{source} has a pixel that is UNSEEN or not finite.")
    values = values.astype(np.float32)
    if own == nside:
        return values
    means = hp.reorder(values, r2n=True).reshape(12 * nside**2, -1).mean(1, dtype=float)
    return np.asarray(hp.reorder(means.astype(np.float32), n2r=True))


def contrasts(
    counts: Iterable[tuple[int, np.ndarray, object]], chi: np.ndarray, density: float, nside: int
) -> Iterator[tuple[int, np.ndarray]]:
    """delta, from (shell, particle counts, source), for `density` particles per (Mpc/h)^3.

    The counts must fit the volumes between `chi` (n_shells, 2): that tests the cosmology, the
    box and the shells' order.
    """
    expected, found = density * 4 * np.pi / 3 * np.diff(chi**3)[:, 0], np.zeros(len(chi))
    advice = "Check that its cosmology, box size and particle number are the ones listed."
    for i, shell, source in counts:
        means = degraded(shell, nside, source)
        found[i] = means.mean(dtype=float) * len(shell)
        # Nearer shells are so small that their mean density varies.
        if chi[i, 0] > 400 and abs(found[i] / expected[i] - 1) > 0.25:
            raise InputError(
                f"{source} has {found[i]:.3g} particles in the shell at {chi[i].mean():.0f} Mpc/h, "
                f"whose volume should hold {expected[i]:.3g}. {advice}"
            )
        yield i, means * np.float32(len(shell) / expected[i]) - 1
    if abs(ratio := found.sum() / expected.sum() - 1) > 0.03:
        raise InputError(f"The light cone of {source} is off by {ratio:+.0%} in mass. {advice}")
