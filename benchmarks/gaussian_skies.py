"""Gaussian skies whose likelihood is known: C_l = amp (l / 10)^tilt with a bump, plus noise."""

from functools import cache

import healpy as hp
import numpy as np

PRIORS = {"amp": (0.6, 1.4), "tilt": (-2.0, -0.8), "bump": (0.0, 1.0)}
NOISE = 0.05
"""The white noise's C_l."""


def spectrum(theta, nside):
    """(..., 3 nside) from theta (..., 3)."""
    amp, tilt, bump = np.moveaxis(np.asarray(theta)[..., None], -2, 0)
    ell = np.arange(3 * nside)
    shape = 1 + bump * np.exp(-(((ell - nside) / (0.25 * nside)) ** 2) / 2)
    return amp * (ell.clip(1) / 10) ** tilt * shape * (ell >= 2) * (ell <= 2 * nside)


def simulate(theta, nside, rng):
    """RING maps (n, 12 nside^2), by healpy."""
    ell, m = hp.Alm.getlm(3 * nside - 1)
    maps = rng.normal(0, np.sqrt(NOISE / hp.nside2pixarea(nside)), (len(theta), 12 * nside**2))
    for x, cl in zip(maps, spectrum(theta, nside), strict=True):
        a = rng.standard_normal((2, len(ell)))
        x += hp.alm2map(
            np.where(m, (a[0] + 1j * a[1]) / np.sqrt(2), a[0]) * np.sqrt(cl[ell]), nside
        )
    return maps


def draw(n, rng):
    return rng.uniform(*np.transpose(list(PRIORS.values())), (n, len(PRIORS)))


@cache
def mask(nside):
    """In RING order: the sky without a band and ten holes, which leaves about half."""
    v = np.transpose(hp.pix2vec(nside, np.arange(12 * nside**2)))
    holes = np.random.default_rng(0).normal(size=(10, 3))
    holes /= np.linalg.norm(holes, axis=1, keepdims=True)
    return (np.abs(v @ [0.6, 0, 0.8]) > 0.4) & ((v @ holes.T).max(1) < np.cos(0.15))
