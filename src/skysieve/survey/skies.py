"""The interface to every kind of simulated sky, and what the N-body readers share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import healpy as hp
import numpy as np

from skysieve.errors import InputError
from skysieve.io.healpix import nside_of
from skysieve.store.files import digest
from skysieve.survey.cosmology import Point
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


def fingerprint(paths: Iterable[Path]) -> str:
    """A hash that changes when the files do.

    Reading terabytes again would take as long as using them, so a file is known by its name, its
    size and its time, in the whole seconds that every copying tool can keep.
    """
    found = [(p.parent.name, p.name, (s := p.stat()).st_size, int(s.st_mtime)) for p in paths]
    return digest(repr(found).encode())


class Skies(ABC):
    """A suite of simulations. Opening one is quick, and checks all that it can."""

    grid: dict[int, Point]
    """The cosmologies, by number."""
    fiducial: Point
    """The parameters of the fiducial skies that cannot be changed."""
    built_in: tuple[str, ...] = ()
    """The prefixes of the parameters that the skies fix, or lack."""

    @abstractmethod
    def project(self, request: Request, survey: Survey, rng: np.random.Generator) -> Projected: ...

    def fingerprints(self, number: int | None, skies: int, systematics: Systematics) -> list[str]:
        """One for the files of each of a cosmology's first `skies`; empty if no file is read.

        This also refuses a request that `project` could not meet, before any work is done.
        """
        if systematics.benchmark:
            raise InputError("That contamination needs CosmoGrid's benchmark runs.")
        return []


class ShellSkies(Skies):
    """A suite of matter shells, which skysieve projects."""

    @abstractmethod
    def shells(self, request: Request, nside: int, rng: np.random.Generator) -> Shells: ...

    def project(self, request: Request, survey: Survey, rng: np.random.Generator) -> Projected:
        nside, point = survey.footprint.nside, request.point
        eta = point["eta_IA"] if request.systematics.per_shell_alignment else 0.0
        return project(self.shells(request, nside, rng), nside, *survey.redshifts(point), eta)


def degraded(values: np.ndarray, nside: int, source: object) -> np.ndarray:
    """A full-sky RING map, checked and averaged down to `nside`."""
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
