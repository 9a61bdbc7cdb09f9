"""Redshift distributions (bins, len(Z)), each a normalised density on the grid `Z`."""

import numpy as np
from scipy.integrate import cumulative_trapezoid

Z = np.linspace(0, 6, 2401)
Z_PIVOT = 0.62


def normalised(n: np.ndarray) -> np.ndarray:
    return np.asarray(n / np.trapezoid(n, Z)[:, None])


def on_grid(z: np.ndarray, n: np.ndarray) -> np.ndarray:
    """From values n at z. The first and last stand for half a step beyond them too."""
    inside = (1.5 * z[0] - 0.5 * z[1] <= Z) & (1.5 * z[-1] - 0.5 * z[-2] >= Z)
    return normalised(np.interp(Z, z, n)[None] * inside)[0]


def mean_redshift(n: np.ndarray) -> np.ndarray:
    return np.asarray(np.trapezoid(n * Z, Z))


def shifted(n: np.ndarray, shift: np.ndarray, stretch: np.ndarray | float = 1.0) -> np.ndarray:
    """Eqs. 5 and 6: each mean moves by `shift`, and each width is multiplied by `stretch`."""
    mean = mean_redshift(n)[:, None]
    origin = (Z - mean - shift[:, None]) / np.reshape(stretch, (-1, 1)) + mean
    moved = [np.interp(z, Z, row, 0, 0) for z, row in zip(origin, n, strict=True)]
    return normalised(np.reshape(moved, n.shape))


def evolution(eta_IA: float) -> np.ndarray:
    return np.asarray(((1 + Z) / (1 + Z_PIVOT)) ** eta_IA)


def mean_evolution(n: np.ndarray, eta_IA: float, trim: float = 0.0) -> np.ndarray:
    """Eq. 8's integral (bins,), with the share `trim` cut from each end of n(z)."""
    shares = np.diff(cumulative_trapezoid(n, Z, initial=0).clip(trim, 1 - trim))
    factor = evolution(eta_IA)
    return np.asarray(shares @ (factor[1:] + factor[:-1]) / 2 / shares.sum(1))
