"""A built-in simulator: lognormal slabs of the matter density, 1 + delta, at z = 0."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from numpy.polynomial import chebyshev
from scipy.interpolate import CubicSpline

from skysieve.errors import InputError
from skysieve.geometry import Box

FIDUCIAL = {"Omega_m": 0.3, "sigma_8": 0.8}
LIMITS = {"Omega_m": (0.08, 0.7), "sigma_8": (0.4, 1.3), "baryons": (0.0, 4.0)}
OMEGA_B, H, N_S = 0.049, 0.6711, 0.9624
"""The parameters that stay fixed, at CAMELS's values."""

K = np.geomspace(1e-4, 3e3, 400)
NODES = (8, 6)


def matter_power(k: np.ndarray, Omega_m: float, sigma_8: float) -> np.ndarray:
    """P(k) in (Mpc/h)^3 at `k` in h/Mpc, from pyccl: Eisenstein & Hu with halofit."""
    import pyccl  # slow to import, and only this simulator needs it

    cosmology = pyccl.Cosmology(
        Omega_c=Omega_m - OMEGA_B,
        Omega_b=OMEGA_B,
        h=H,
        n_s=N_S,
        sigma8=sigma_8,
        transfer_function="eisenstein_hu",
        matter_power_spectrum="halofit",
    )
    power: np.ndarray = pyccl.nonlin_matter_power(cosmology, k * H, 1.0) * H**3
    return power


def suppression(k: np.ndarray, baryons: float) -> np.ndarray:
    """P_hydro / P_dark at `k` in h/Mpc: exp(-0.18 baryons k^2 / (k^2 + 1.6^2)).

    Up to k = 10, a strength of 1 follows BAHAMAS. Stars' upturn beyond that is left out.
    """
    return np.exp(-0.18 * baryons * k**2 / (k**2 + 1.6**2))


def check_limits(name: str, low: float, high: float) -> None:
    least, most = LIMITS[name]
    if not least <= low <= high <= most:
        span = f"{low:g}" if low == high else f"{low:.3g} to {high:.3g}"
        raise InputError(
            f"The lognormal simulator takes {name} from {least} to {most}, not {span}."
        )


def _to_interval(name: str, value: float) -> float:
    low, high = np.log(LIMITS[name])
    return float(2 * (np.log(value) - low) / (high - low) - 1)


@cache
def _coefficients() -> np.ndarray:
    """Chebyshev series of log P in log Omega_m and log sigma_8: pyccl is slow for each map."""
    x, y = (chebyshev.chebpts1(n) for n in NODES)
    omegas, sigmas = (
        np.exp(np.interp(nodes, [-1, 1], np.log(LIMITS[name])))
        for nodes, name in ((x, "Omega_m"), (y, "sigma_8"))
    )
    log_p = np.log([matter_power(K, omega, sigma) for omega in omegas for sigma in sigmas])
    grid = np.meshgrid(x, y, indexing="ij")
    basis = chebyshev.chebvander2d(grid[0].ravel(), grid[1].ravel(), [n - 1 for n in NODES])
    return np.linalg.solve(basis, log_p).reshape(*NODES, -1)


@dataclass(frozen=True)
class Lognormal:
    """Slabs `depth` Mpc/h thick, whose mean power is that of the projected matter field."""

    box: Box
    depth: float

    def power(self, Omega_m: float, sigma_8: float, baryons: float) -> np.ndarray:
        """The 3-D power at the wavenumbers `K`."""
        point = _to_interval("Omega_m", Omega_m), _to_interval("sigma_8", sigma_8)
        log_p = chebyshev.chebval2d(*point, _coefficients())
        power: np.ndarray = np.exp(log_p) * suppression(K, baryons)
        return power

    @cached_property
    def _projection(self) -> tuple[np.ndarray, np.ndarray]:
        """A matrix from P at `K` to P_2D at q = 0 and at some knots, and those knots.

        P_2D(q) = int_0^inf dk_z / pi  P(sqrt(q^2 + k_z^2)) sinc^2(k_z depth / 2).
        """
        knots = np.geomspace(self.box.fundamental, float(self.box.grid.q.max()), 48)
        step = 0.1 / self.depth
        k_z = step * (np.arange(4000) + 0.5)
        weight = np.sinc(k_z * self.depth / (2 * np.pi)) ** 2 * step / np.pi
        rows = np.zeros((len(knots) + 1, len(K)))
        for row, knot in zip(rows, [0.0, *knots], strict=True):
            at = np.interp(np.log(np.hypot(knot, k_z)), np.log(K), np.arange(len(K)) * (1 - 1e-12))
            np.add.at(row, at.astype(int), weight * (1 - at % 1))
            np.add.at(row, at.astype(int) + 1, weight * (at % 1))
        return rows, knots

    def slab_power(self, Omega_m: float, sigma_8: float, baryons: float) -> np.ndarray:
        """P_2D in (Mpc/h)^2 at each of the box's modes."""
        rows, knots = self._projection
        log_p = np.log(rows @ self.power(Omega_m, sigma_8, baryons))
        q = np.maximum(self.box.grid.q.numpy(), knots[0])
        power: np.ndarray = np.exp(CubicSpline(np.log(knots), log_p[1:])(np.log(q)))
        power[0, 0] = np.exp(log_p[0])
        return power

    def __call__(self, point: Mapping[str, float], rng: np.random.Generator) -> np.ndarray:
        """One map (pixels, pixels): exp(y - var(y) / 2), where xi_y = log(1 + xi)."""
        shape = self.box.shape
        area = (self.box.side / self.box.pixels) ** 2
        xi = np.fft.irfft2(self.slab_power(**point) / area, shape, axes=(0, 1))
        gaussian = np.maximum(np.fft.rfft2(np.log1p(np.maximum(xi, -0.99))).real, 0)
        white = np.fft.rfft2(rng.standard_normal(shape))
        y = np.fft.irfft2(white * np.sqrt(gaussian), shape, axes=(0, 1))
        variance = np.fft.irfft2(gaussian, shape, axes=(0, 1))[0, 0]
        field: np.ndarray = np.exp(y - variance / 2).astype(np.float32)
        return field
