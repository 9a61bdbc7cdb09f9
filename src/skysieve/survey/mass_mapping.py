"""Kaiser-Squires on the sphere (DES paper, III.4.1).

A shear map (2, n_pixels) has gamma_1 > 0 along east-west, and gamma_2 > 0 towards the north-east.
As healpy's (Q, U), it has E_lm = -sqrt((l + 2)(l - 1) / (l (l + 1))) kappa_lm.
"""

from functools import cache

import numpy as np

from skysieve.geometry.harmonics import Rings, degrees

L_MIN = 30
"""Analyses of a survey remove the multipoles below it (III.6.2)."""


@cache
def _factors(lmax: int, power: int) -> np.ndarray:
    ell = np.arange(2, lmax + 1)
    factors = -(((ell + 2) * (ell - 1) / (ell * (ell + 1))) ** (power / 2))
    return np.append([0, 0], factors).astype(np.float32)[degrees(lmax)]


def shear_of(kappa: np.ndarray, sky: Rings, onto: Rings) -> np.ndarray:
    """The shear on `onto`, from the convergence on the whole `sky`."""
    return np.asarray(
        onto.synthesise_each(sky.analyse_each(kappa[None]) * _factors(sky.lmax, 1), spin=2)[0]
    )


def mass_map(gamma: np.ndarray, rings: Rings) -> np.ndarray:
    """The convergence of the E modes of a shear that is zero elsewhere, less its mean."""
    alm = rings.analyse_each(gamma[None], spin=2) * _factors(rings.lmax, -1)
    kappa: np.ndarray = rings.synthesise_each(alm)[0]
    return kappa - np.float32(kappa.mean(dtype=float))
