"""Correlated lognormal shells, 1 + delta = exp(g - var(g) / 2), after Tessore et al. 2023."""

import atexit
import warnings
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache

import ducc0
import numpy as np
from glass import grf
from scipy.interpolate import CubicSpline

from skysieve.errors import InputError
from skysieve.geometry.harmonics import Rings, degrees, pixel_window
from skysieve.survey.cosmology import (
    BARYONS,
    COSMOLOGY,
    Cosmology,
    Point,
    Spectrum,
    baryon_suppression,
)
from skysieve.survey.shells import Shells
from skysieve.survey.skies import Request, ShellSkies

K = np.geomspace(1e-4, 1e3, 600)
NEIGHBOURS = 6
"""A shell is correlated with this many before it."""

MAX_REPAIR = 0.01
"""A covariance that is not positive is mended if it needs under this share more variance."""

LOGNORMAL = grf.Lognormal()


def _interpolate(k: np.ndarray, log_p: np.ndarray) -> np.ndarray:
    """P (n_shells, ...) from log P (n_shells, len(K))."""
    return np.exp([np.interp(np.log(x), np.log(K), row) for x, row in zip(k, log_p, strict=True)])


def limber_spectra(chi: np.ndarray, log_p: np.ndarray, lmax: int) -> np.ndarray:
    """C_l (n_shells, lmax + 1) of the means between `chi` (n_shells, 2).

    They are weighted by distance, as the kernels are near the observer, where that matters.
    """
    x, weights = np.polynomial.legendre.leggauss(4)
    half, middle = np.diff(chi) / 2, chi.mean(1, keepdims=True)
    r = middle + half * x
    p = _interpolate((np.arange(lmax + 1) + 0.5) / r[..., None], log_p)
    return np.asarray(np.einsum("sr,srl->sl", weights / (4 * half * middle**2), p))


def beyond_limber(chi: np.ndarray, log_p: np.ndarray, ell: np.ndarray) -> np.ndarray:
    """C_l (len(ell), n_shells, n_shells) with radial modes q, over Limber's sqrt(C_ii C_jj).

    C_ij = int_0^inf dq / pi  Re a_i a_j*, with a = sqrt(P(k)) sinc(q d / 2) exp(i q chi) / chi and
    k^2 = q^2 + (l + 1/2)^2 / chi^2. Past the last q, P is taken as flat: that part is diagonal.
    """
    middle, thickness = chi.mean(1)[:, None], np.diff(chi)
    step = 2 * np.pi / (1.5 * chi.max())
    q = np.arange(step / 2, 0.8, step)
    windows = np.sqrt(thickness * step / np.pi) * np.sinc(q * thickness / (2 * np.pi))
    windows, ratios = windows * np.exp(1j * q * middle), []
    for one in ell:
        p = _interpolate(np.hypot(np.append(0, q), (one + 0.5) / middle), log_p)
        p = p[:, 1:] / p[:, :1]
        flat = p.min(1, keepdims=True)
        a = (np.sqrt(p - flat) * windows).view(float)
        ratios.append(a @ a.T + np.diagflat(flat))
    return np.array(ratios)


def shell_spectra(chi: np.ndarray, log_p: np.ndarray, lmax: int) -> np.ndarray:
    """C_l (lmax + 1, n_shells, NEIGHBOURS + 1) of each shell with itself and those before it."""
    knots = np.geomspace(0.5, 3072, 40)
    knots = knots[: np.searchsorted(knots, lmax + 0.5) + 1]
    own, before = _band(len(chi))
    ratios = beyond_limber(chi, log_p, knots - 0.5)[:, own, before] * (before >= 0)
    root = np.sqrt(limber_spectra(chi, log_p, lmax).T)
    ratios = CubicSpline(np.log(knots), ratios)(np.log(np.arange(lmax + 1) + 0.5))
    return np.asarray(ratios * root[:, own] * root[:, before])


def _band(n: int) -> tuple[np.ndarray, np.ndarray]:
    """Indices of a banded matrix: rows (n, 1), and columns (n, NEIGHBOURS + 1), or -1 for none."""
    own = np.arange(n)[:, None]
    return own, np.maximum(own - np.arange(NEIGHBOURS + 1), -1)


@cache
def _legendre(lmax: int) -> tuple[np.ndarray, np.ndarray]:
    """Matrices from C_l to xi at Gauss-Legendre angles, and back."""
    n, ell = 2 * (lmax + 1), np.arange(lmax + 1)
    p = np.polynomial.legendre.legvander(np.cos(ducc0.misc.GL_thetas(n)), lmax)
    return p * (2 * ell + 1) / (4 * np.pi), p.T * ducc0.misc.GL_weights(n, 1)


def gaussian_spectra(cl: np.ndarray) -> np.ndarray:
    """The non-negative auto-spectra of g that give the lognormal ones `cl`, by Newton's method.

    GLASS's solver does the same for one spectrum at a time, which takes longer than the sky does.
    """
    to_xi, to_cl = _legendre(len(cl) - 1)
    gl = np.maximum(to_cl @ grf.icorr(LOGNORMAL, LOGNORMAL, np.maximum(to_xi @ cl, -0.5)), 0)
    for _ in range(8):
        xi = to_xi @ gl
        error = to_cl @ grf.corr(LOGNORMAL, LOGNORMAL, xi) - cl
        gl = np.maximum(gl - to_cl @ (to_xi @ error / grf.dcorr(LOGNORMAL, LOGNORMAL, xi)), 0)
    return np.asarray(gl)


def tapered(cl: np.ndarray) -> np.ndarray:
    """Spectra (n_l, n_shells, NEIGHBOURS + 1) with the farther correlations lowered where needed.

    Truncating a covariance to a band can give it negative eigenvalues. Bartlett's triangular
    taper never does, so just enough of it is mixed in.
    """
    own, before = _band(cl.shape[1])
    r = cl / np.sqrt(cl[:, own, 0] * cl[:, before, 0] + 1e-300) * (before >= 0)
    strong = np.abs(r[..., 1:]).sum(2).max(1) > 0.5
    triangle = np.linspace(1, 0, NEIGHBOURS + 2)[:-1]

    def least_eigenvalue(band: np.ndarray) -> np.ndarray:
        matrix = np.zeros((len(band), len(own), len(own) + 1))
        matrix[:, own, before] = band
        return np.asarray(np.linalg.eigvalsh(matrix[..., :-1])[:, 0])

    whole = least_eigenvalue(r[strong])
    rows, whole = np.flatnonzero(strong)[whole < 0], whole[whole < 0]
    share = (1.1 * whole / (whole - least_eigenvalue(r[rows] * triangle).clip(0))).clip(max=1)[
        :, None, None
    ]
    out = cl.copy()
    out[rows] *= 1 + share * (triangle - 1)
    return out


def cholesky(cl: np.ndarray) -> np.ndarray:
    """The Cholesky factor of banded spectra (n_l, n_shells, NEIGHBOURS + 1), in that layout."""
    root, width = np.zeros_like(cl), cl.shape[2]
    for i in range(cl.shape[1]):
        row, variance = root[:, i], cl[:, i, 0]
        for back in range(min(i, width - 1), 0, -1):
            other = root[:, i - back]
            rest = cl[:, i, back] - (row[:, back + 1 :] * other[:, 1 : width - back]).sum(1)
            np.divide(rest, other[:, 0], row[:, back], where=other[:, 0] > 0)
        explained = (row**2).sum(1)
        excess = (explained - variance) / (np.abs(variance) + 1e-300)
        fault = f"At l = {excess.argmax()}, shell {i}'s correlations with those before it"
        if not excess.max() <= MAX_REPAIR:
            raise InputError(f"{fault} are impossible: they need {excess.max():.0%} more variance.")
        if excess.max() > 1e-6:
            warnings.warn(f"{fault} were lowered by {excess.max() / 2:.1g}.", stacklevel=2)
        row /= np.sqrt(1 + excess.clip(0))[:, None]
        row[:, 0] = np.sqrt((variance - explained).clip(0))
    return root


def gaussian_maps(root: np.ndarray, nside: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """One RING map for each shell of the `cholesky` root."""
    lmax = len(root) - 1
    rings = Rings(nside, threaded=False)
    noise = deque[np.ndarray](maxlen=root.shape[2])
    ell = degrees(lmax)
    for weights in (root / np.sqrt(2)).astype(np.float32).transpose(1, 2, 0):
        noise.appendleft(rng.standard_normal(2 * len(ell), np.float32).view(np.complex64))
        alm = np.zeros_like(noise[0])
        for z, weight in zip(noise, weights, strict=False):
            alm += z * weight.take(ell)
        alm[: lmax + 1] = alm[: lmax + 1].real * np.sqrt(2)  # m = 0
        yield rings.synthesise_each(alm[None], lmax)[0]


class LognormalLightCone:
    """Light cones with shells between the redshifts `z` (n_shells, 2), averaged over pixels.

    `baryons` is (log10_Mc, nu), or None for none.
    """

    def __init__(
        self, cosmology: Cosmology, z: np.ndarray, nside: int, baryons: tuple[float, float] | None
    ) -> None:
        self.cosmology, self.z, self.nside = cosmology, z, nside
        power, lmax = cosmology.power(K, z.mean(1)), 3 * nside - 1
        power *= baryon_suppression(K, z.mean(1), *baryons) if baryons else 1
        chi = cosmology.distance(z.ravel()).reshape(-1, 2)
        self.cl = shell_spectra(chi, np.log(power), lmax) * pixel_window(nside)[:, None, None] ** 2
        to_xi, to_cl = _legendre(lmax)
        # Shells are weakly correlated, so the cross-spectra need no iteration.
        xi = to_xi @ self.cl.reshape(lmax + 1, -1)
        gl = (to_cl @ grf.icorr(LOGNORMAL, LOGNORMAL, xi.clip(-0.5))).reshape(self.cl.shape)
        gl[..., 0] = gaussian_spectra(self.cl[..., 0])
        self.root = cholesky(tapered(gl))
        self.variances = (2 * np.arange(lmax + 1) + 1) @ gl[..., 0] / (4 * np.pi)

    def shells(self, rng: np.random.Generator) -> Shells:
        pairs = zip(gaussian_maps(self.root, self.nside, rng), self.variances.tolist(), strict=True)
        return Shells(self.cosmology, self.z, enumerate(LOGNORMAL(g, var) for g, var in pairs))


@lru_cache(1)
def _cosmology(values: tuple[float, ...], spectrum: Spectrum) -> Cosmology:
    return Cosmology(dict(zip(COSMOLOGY, values, strict=True)), spectrum)


@lru_cache(2)
def _light_cone(
    cosmology: Cosmology, z: bytes, nside: int, baryons: tuple[float, float] | None
) -> LognormalLightCone:
    return LognormalLightCone(cosmology, np.frombuffer(z).reshape(-1, 2), nside, baryons)


# pyccl's objects complain if they outlive its module.
atexit.register(_cosmology.cache_clear)
atexit.register(_light_cone.cache_clear)


@dataclass
class LognormalSkies(ShellSkies):
    """The built-in skies. All cosmologies share the shells `z`, so a seed fixes the structures."""

    grid: dict[int, Point]
    z: np.ndarray
    spectrum: Spectrum
    baryons: bool
    fiducial: Point = field(default_factory=dict)

    def shells(self, request: Request, nside: int, rng: np.random.Generator) -> Shells:
        point = request.point
        baryons = None
        if self.baryons and request.systematics.baryons:
            baryons = point[BARYONS[0]], point[BARYONS[1]]
        cosmology = _cosmology(tuple(point[name] for name in COSMOLOGY), self.spectrum)
        return _light_cone(cosmology, self.z.tobytes(), nside, baryons).shells(rng)
