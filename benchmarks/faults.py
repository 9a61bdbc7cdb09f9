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


def _std(x):
    return x.std((1, 2), keepdims=True)


def _mean(x):
    return x.mean((1, 2), keepdims=True)


def _neighbours(x):
    return sum(np.roll(x, step, axis) for step in (1, -1) for axis in (1, 2)) / 4


def _trails(x, a, rng):
    """Each pixel loses some of its excess over the mean to the next three in its column."""
    lost = 0.03 * a * (x - _mean(x)).clip(0)
    return x - lost + sum(np.roll(lost, step, 1) for step in (1, 2, 3)) / 3


def _shot_noise(x, a, rng):
    """Poisson sampling of the values above each map's least."""
    least, step = x.min((1, 2), keepdims=True), 0.01 * a**2 * _std(x)
    return least + step * rng.poisson((x - least) / step)


def _ripple(x, a, rng):
    """One plane wave, of a random wave vector."""
    ky, kx, phase = rng.uniform(0, np.pi, (3, len(x), 1, 1))
    rows, columns = np.indices(x.shape[1:])
    return x + 0.05 * a * _std(x) * np.cos(ky * rows + kx * columns + 2 * phase)


def _self_lensing(x, a, rng):
    """Displacements along the gradient of the map's own smoothed potential, to first order."""
    modes, axis = np.fft.fft2((x - _mean(x)) / _std(x)), 2 * np.pi * _axis
    potential = modes * np.exp(-((Q / 0.8) ** 2)) / np.maximum(Q * SIDE / PIXELS, 0.3) ** 2
    slopes = [
        np.fft.ifft2(1j * k * m).real for m in (modes, potential) for k in (axis[:, None], axis)
    ]
    return x + 0.02 * a * _std(x) * (slopes[0] * slopes[2] + slopes[1] * slopes[3])


def _shear(x, a, rng):
    """Alternate rows are displaced by a fraction of a pixel, one way and the other."""
    sign = (-1) ** np.arange(x.shape[1])[:, None]
    return x + 0.03 * a * sign * (np.roll(x, 1, 2) - np.roll(x, -1, 2))


def _coarse_pixels(x, a, rng):
    """The map is mixed with its version on pixels twice as wide."""
    coarse = x.reshape(len(x), -1, 2, x.shape[2] // 2, 2).mean((2, 4)).repeat(2, 1).repeat(2, 2)
    return x + 0.05 * a * (coarse - x)


HELD_OUT = {
    "trails": _trails,
    "shot noise": _shot_noise,
    "ripple": _ripple,
    "self-lensing": _self_lensing,
    "interlacing": _shear,
    "coarse pixels": _coarse_pixels,
    "ghost": lambda x, a, rng: x + 0.03 * a * np.roll(x - _mean(x), (2, 3), (1, 2)),
    "inpainted holes": lambda x, a, rng: np.where(
        rng.random(x.shape) < 0.03 * a, _neighbours(x), x
    ),
    "rounding": lambda x, a, rng: (x / (step := 0.15 * a * _std(x))).round() * step,
    "gradient": lambda x, a, rng: x + 0.2 * a * _std(x) * np.linspace(-1, 1, x.shape[2]),
}
"""Functions of (x, amplitude, rng). No filter of the verdict and no weight was set on these."""
