"""Faults to plant in maps (n, 64, 64) that are 100 Mpc/h on a side."""

import numpy as np
from exact_field import PIXELS, SIDE, Q

from skysieve.simulations.lognormal import suppression

_axis = np.fft.fftfreq(PIXELS)
ANGLE = np.arctan2(_axis[:, None], _axis)


def scale_power(x, factor):
    """Multiply the power of every mode but the mean by `factor` (64, 64)."""
    return np.fft.ifft2(np.fft.fft2(x) * np.sqrt(np.where(Q > 0, factor, 1))).real


def band_excess(y, rng):
    """30% more power in a Gaussian band at 1.2 h/Mpc, 0.15 wide."""
    return scale_power(y, 1 + 0.3 * np.exp(-(((Q - 1.2) / 0.15) ** 2) / 2))


def anisotropy(y, rng):
    """A quadrupole of 10% in the power, along a random direction for each map."""
    direction = rng.uniform(0, np.pi, (len(y), 1, 1))
    return scale_power(y, 1 + 0.1 * np.cos(2 * (ANGLE - direction)))


def baryons(x, rng):
    """A suppression like Illustris's: 12% at 1 h/Mpc."""
    return scale_power(x, suppression(Q, 2.5))


def beam(x, rng):
    """A Gaussian beam whose sigma is a fifth of a pixel."""
    return scale_power(x, np.exp(-((0.2 * Q * SIDE / PIXELS) ** 2)))


def white_noise(x, rng, level):
    """`level` is in units of each map's standard deviation."""
    return x + level * x.std((1, 2), keepdims=True) * rng.standard_normal(x.shape)


def point_sources(x, rng):
    """Five pixels on average, each raised by four of the map's standard deviations."""
    return x + 4 * x.std((1, 2), keepdims=True) * rng.poisson(5 / PIXELS**2, x.shape)


def random_phases(x, rng):
    """Above 1 h/Mpc. The power of every mode stays as it was."""
    modes, noise = np.fft.fft2(x), np.fft.fft2(rng.standard_normal(x.shape))
    return np.fft.ifft2(np.where(Q > 1, np.abs(modes) * noise / np.abs(noise), modes)).real


def planted(x, to_gaussian, from_gaussian, noise_level, rng):
    """Each fault's version of `x`. Two act on the Gaussian field y behind x."""
    return {
        "band excess": from_gaussian(band_excess(to_gaussian(x), rng)),
        "baryonic suppression": baryons(x, rng),
        "wrong beam": beam(x, rng),
        "white noise": white_noise(x, rng, noise_level),
        "point sources": point_sources(x, rng),
        "random phases": random_phases(x, rng),
        "anisotropy": from_gaussian(anisotropy(to_gaussian(x), rng)),
    }
