"""A non-Gaussian field with a known likelihood: x = sinh(asinh(y) + skew), y Gaussian.

y is unit white noise on 64 x 64 periodic pixels, 100 Mpc/h on a side, with each mode multiplied
by 0.6 amp k^(tilt / 2). The zero mode is treated as the fundamental.

The filtered field is x times 1 / (1 + (k / 0.8)^2) in each mode. No pointwise transform makes it
Gaussian, but the filter can be undone, so its exact posterior is that of x.
"""

import numpy as np

PIXELS, SIDE = 64, 100.0
PRIORS = {"amp": (0.6, 1.4), "tilt": (-2.0, -0.8), "skew": (0.0, 0.6)}
LADDER = [0.4, 0.8, 1.2, 1.6, np.inf]
LOW, HIGH = np.array(list(PRIORS.values())).T

_axis = 2 * np.pi * np.fft.fftfreq(PIXELS, SIDE / PIXELS)
Q = np.hypot(_axis[:, None], _axis)
K = np.maximum(Q, 2 * np.pi / SIDE)


def simulate(n, rng):
    """Parameters (n, 3) from the prior, and their fields (n, 64, 64)."""
    theta = rng.uniform(LOW, HIGH, (n, 3))
    return theta, fields(theta, rng)


def fields(theta, rng):
    amp, tilt, skew = theta.T[:, :, None, None]
    white = np.fft.fft2(rng.standard_normal((len(theta), PIXELS, PIXELS)))
    y = np.fft.ifft2(white * 0.6 * amp * K ** (tilt / 2)).real
    return np.sinh(np.arcsinh(y) + skew)


def filtered(x):
    return np.fft.ifft2(np.fft.fft2(x) / (1 + (Q / 0.8) ** 2)).real


def _log_likelihood(x, amp, tilt, skew):
    """On the grid amp x tilt x skew, up to a constant."""
    shifted = np.arcsinh(x) - skew[:, None, None]
    power = np.abs(np.fft.fft2(np.sinh(shifted), norm="ortho")).reshape(len(skew), -1) ** 2
    chi2 = K.ravel() ** -tilt[:, None] @ power.T / (0.6 * amp[:, None, None]) ** 2
    log_det = K.size * np.log(amp)[:, None, None] + tilt[:, None] / 2 * np.log(K).sum()
    return -chi2 / 2 - log_det + np.log(np.cosh(shifted)).sum((1, 2))


def posterior_mean(x, points=48):
    """The exact posterior mean (3,) of one field, from a coarse grid and then a fine one."""
    low, high = LOW, HIGH
    for _ in range(2):
        step = (high - low) / points
        axes = (low + step * (np.arange(points)[:, None] + 0.5)).T
        log_p = _log_likelihood(x, *axes)
        p = np.exp(log_p - log_p.max())
        grid = np.stack(np.meshgrid(*axes, indexing="ij"), -1)
        kept = grid[p > 1e-8]
        low, high = np.maximum(LOW, kept.min(0) - step), np.minimum(HIGH, kept.max(0) + step)
    return np.average(grid.reshape(-1, 3), weights=p.ravel(), axis=0)


def error(estimates, truth):
    """det(E)^(1 / 2d), where E is the mean outer product of the errors (n, d)."""
    residual = estimates - truth
    return float(np.linalg.det(residual.T @ residual / len(truth)) ** (0.5 / truth.shape[1]))
