"""The spectra of a survey's full-sky maps: as measured by healpy, and as pyccl predicts them."""

from itertools import combinations_with_replacement, pairwise

import healpy as hp
import numpy as np
import pyccl
from scipy.interpolate import CubicSpline

from skysieve.geometry.harmonics import pixel_window
from skysieve.survey.redshifts import Z


def write_survey(folder, nside, settings=""):
    path = folder / "survey.toml"
    path.write_text(
        f'[simulations]\nkind = "survey"\nsurvey = "des-y3"\nnside = {nside}\n{settings}'
    )
    return path


def in_bands(cl, edges):
    """Means (..., n_bands) over the modes of each band."""
    modes = 2 * np.arange(edges[-1]) + 1
    total = np.add.reduceat(cl[..., : edges[-1]] * modes, edges[:-1], axis=-1)
    return total / np.add.reduceat(modes, edges[:-1])


def measured(sky, edges):
    """Band powers (n_maps, n_maps, n_bands) of a `Projected`."""
    alm = np.array([hp.map2alm(x, edges[-1] - 1, iter=0) for x in np.vstack([*vars(sky).values()])])
    ell, m = hp.Alm.getlm(edges[-1] - 1)
    alm *= np.sqrt(2 - (m == 0))
    parts = (alm[:, (a <= ell) & (ell < b)] for a, b in pairwise(edges))
    return np.stack([(x @ x.conj().T).real for x in parts], -1) / np.diff(np.square(edges))


def predicted(point, sources, lenses, nside, edges, camb=True):
    """The same from pyccl's own tracers. Limber's approximation is used for lensing alone."""
    h, m_nu = point["H0"] / 100, 0.06 * camb
    cosmology = pyccl.Cosmology(
        Omega_c=point["Omega_m"] - point["Omega_b"] - m_nu / 93.14 / h**2,
        Omega_b=point["Omega_b"],
        h=h,
        n_s=point["n_s"],
        sigma8=point["sigma_8"],
        w0=point["w"],
        m_nu=m_nu,
        mass_split="equal",
        transfer_function="boltzmann_camb" if camb else "eisenstein_hu",
    )
    z = Z[Z < 3.3]
    one, sources, lenses = (z, np.ones(len(z))), sources[:, : len(z)], lenses[:, : len(z)]
    lensing = pyccl.WeakLensingTracer
    tracers = [lensing(cosmology, dndz=(z, n)) for n in sources]
    tracers += [lensing(cosmology, dndz=(z, n), has_shear=False, ia_bias=one) for n in sources]
    tracers += [
        pyccl.NumberCountsTracer(cosmology, dndz=(z, n), bias=one, has_rsd=False)
        for n in (*sources, *lenses)
    ]
    ell = np.unique(np.geomspace(edges[0], edges[-1], 30).round())
    cl = np.zeros((len(tracers), len(tracers), edges[-1]))
    for i, j in combinations_with_replacement(range(len(tracers)), 2):
        exact = (
            {"l_limber": 10**4, "fkem_Nchi": 4096, "fkem_chi_min": 1.0} if i >= len(sources) else {}
        )
        values = pyccl.angular_cl(cosmology, tracers[i], tracers[j], ell, **exact)
        cl[i, j] = cl[j, i] = CubicSpline(ell, values)(np.arange(edges[-1]).clip(edges[0]))
    return in_bands(cl * pixel_window(nside)[: edges[-1]] ** 2, edges)


def deviations(found, theory):
    """Relative to the theory or, for a pair that is correlated by under a half, to its autos."""
    autos = np.sqrt(np.einsum("iib->ib", theory))
    scale = autos[:, None] * autos
    return (found - theory) / np.where(np.abs(theory) > 0.5 * scale, theory, scale)
