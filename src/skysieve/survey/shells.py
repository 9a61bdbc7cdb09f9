"""Matter shells, and their Born projection on the full sky (DES paper, III.2)."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy.integrate import cumulative_trapezoid
from scipy.linalg.blas import saxpy
from scipy.ndimage import gaussian_filter1d

from skysieve.errors import InputError
from skysieve.survey.cosmology import HUBBLE_LENGTH, Cosmology
from skysieve.survey.redshifts import Z, evolution

C1_RHO_CRIT = 0.01388
MAX_LOST, MAX_BLURRED = 0.01, 0.012
"""The shares of a map's power that may lie beyond the shells, and be lost to their thickness."""

MAX_SHELLS = 200


@dataclass(frozen=True)
class Shells:
    """One light cone. `maps` streams (i, delta), in any order, for the shell between `z[i]`.

    delta is the density contrast, as a RING map in single precision.
    """

    cosmology: Cosmology
    z: np.ndarray
    """(n_shells, 2) near and far."""
    maps: Iterable[tuple[int, np.ndarray]]


@dataclass(frozen=True)
class Projected:
    """Noise-free RING maps (bins, 12 nside^2) of the full sky."""

    lensing: np.ndarray
    """The convergence."""
    alignment: np.ndarray
    """The convergence of intrinsic alignment, for A_IA = 1."""
    source_delta: np.ndarray
    lens_delta: np.ndarray


def kernels(
    cosmology: Cosmology, sources: np.ndarray, lenses: np.ndarray, eta_IA: float = 0.0
) -> np.ndarray:
    """W (3 n_sources + n_lenses, len(Z)), for maps = int dz W delta: eqs. 2 to 4.

    `sources` and `lenses` are normalised n(z) on `Z`. The order is that of `Projected`.
    """
    chi = cosmology.distance(Z)

    def behind(x: np.ndarray) -> np.ndarray:
        return np.asarray(-cumulative_trapezoid(x[:, ::-1], Z[::-1], initial=0)[:, ::-1])

    efficiency = behind(sources) - chi * behind(sources / np.maximum(chi, chi[1]))
    lensing = 1.5 * cosmology.Omega_m / HUBBLE_LENGTH**2 * chi * (1 + Z) * np.gradient(chi, Z)
    alignment = -C1_RHO_CRIT * cosmology.Omega_m / cosmology.growth(Z) * evolution(eta_IA)
    return np.vstack([lensing * efficiency, alignment * sources, sources, lenses])


def _integrals(w: np.ndarray, z: np.ndarray) -> np.ndarray:
    return np.diff([np.interp(z, Z, row) for row in cumulative_trapezoid(w, Z, initial=0)])[..., 0]


def boundaries(w: np.ndarray) -> np.ndarray:
    """Shells' redshifts (n_shells, 2) for the kernels `w`: thin where one of them changes fast.

    Steps d lose the share int d^2 W'^2 / 12 over int W^2 of a map's power, weighted here as for
    P ~ 1 / k. The fewest shells for a given loss have d ~ |W'|^(-2/3).
    """
    w = w / np.sqrt(Z + 0.02)
    w /= np.sqrt(np.trapezoid(w**2, Z))[:, None]
    # Photo-z errors move the features, so the steps must be short beside them too.
    blurred = gaussian_filter1d(np.gradient(gaussian_filter1d(w, 4), Z, axis=1) ** 2, 6)
    far = np.flatnonzero((w**2 > 1e-6).any(0))[-1] + 1
    count = cumulative_trapezoid(blurred.max(0) ** (1 / 3) + 0.4 / (Z + 0.1), Z, initial=0)[:far]
    for n in range(16, MAX_SHELLS + 1, 2):
        edges = np.interp(np.linspace(0, count[-1], n + 1), count, Z[:far])
        z = np.c_[edges[:-1], edges[1:]]
        kept = [(_integrals(w, z + dz) ** 2 / np.diff(edges)).sum(1) for dz in (-0.01, 0, 0.01)]
        if np.mean(kept, 0).min() > 1 - MAX_BLURRED:
            return z
    raise InputError(
        f"The n(z) are too sharp or too noisy for {MAX_SHELLS} shells. Smooth them by about 0.01 "
        "in z, as photo-z errors do."
    )


def shell_weights(w: np.ndarray, z: np.ndarray) -> np.ndarray:
    """The kernels' integrals (n_maps, n_shells) over the shells `z`, which must span them."""
    if (lost := 1 - (_integrals(w**2, z).sum(1) / np.trapezoid(w**2, Z)).min()) > MAX_LOST:
        raise InputError(
            f"The shells span z = {z.min():.2f} to {z.max():.2f}, which leaves out about "
            f"{lost:.0%} of a map's power; the limit is {MAX_LOST:.0%}. Check for missing shells, "
            "or use bins at lower redshift."
        )
    return _integrals(w, z)


def project(
    shells: Shells, nside: int, sources: np.ndarray, lenses: np.ndarray, eta_IA: float = 0.0
) -> Projected:
    """Eq. 1, with one shell in memory at a time."""
    weights = shell_weights(kernels(shells.cosmology, sources, lenses, eta_IA), shells.z)
    maps = np.zeros((len(weights), 12 * nside**2), np.float32)
    for i, delta in shells.maps:
        for total, weight in zip(maps, weights[:, i], strict=True):
            saxpy(delta, total, a=weight)
    maps -= maps.mean(1, keepdims=True, dtype=float).astype(np.float32)
    return Projected(*np.split(maps, len(sources) * np.arange(1, 4)))
