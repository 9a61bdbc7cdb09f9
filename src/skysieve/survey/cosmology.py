"""Flat wCDM from pyccl, and the baryons' effect on its matter power. Lengths are in Mpc/h."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from skysieve.config.survey import Spectrum
from skysieve.errors import InputError

Point = Mapping[str, float]
"""Parameters by name."""

HUBBLE_LENGTH = 2997.92458
M_NU = 0.06
COSMOLOGY = ("Omega_m", "sigma_8", "w", "n_s", "Omega_b", "H0")
BARYONS = ("log10_Mc", "nu")
MATTER = (*COSMOLOGY, "m_nu", *BARYONS)
"""The parameters of the shells. Only some simulations vary m_nu."""


def per_bin(point: Point, name: str, bins: int) -> np.ndarray:
    """The values of name1, name2, ..."""
    return np.array([point[f"{name}{i + 1}"] for i in range(bins)])


class Cosmology:
    """The model at `point`. Omega_m includes three equal neutrinos, of `m_nu` eV in all."""

    def __init__(self, point: Point, spectrum: Spectrum = "camb") -> None:
        self.point, self.spectrum = dict(point), spectrum
        self.Omega_m, self.h = point["Omega_m"], point["H0"] / 100

    @cached_property
    def ccl(self) -> Any:
        import pyccl  # slow to import

        point, camb = self.point, self.spectrum == "camb"
        m_nu = point.get("m_nu", M_NU) if camb else 0.0  # the fit has no neutrinos
        Omega_c = self.Omega_m - point["Omega_b"] - m_nu / 93.14 / self.h**2
        if Omega_c <= 0:
            raise InputError(f"Omega_m = {self.Omega_m:g} leaves no room for dark matter.")
        return pyccl.Cosmology(
            Omega_c=Omega_c,
            Omega_b=point["Omega_b"],
            h=self.h,
            n_s=point["n_s"],
            sigma8=point["sigma_8"],
            w0=point["w"],
            m_nu=m_nu,
            mass_split="equal",
            transfer_function="boltzmann_camb" if camb else "eisenstein_hu",
            matter_power_spectrum="halofit",
        )

    def distance(self, z: np.ndarray) -> np.ndarray:
        """The comoving distance."""
        return np.asarray(self.ccl.comoving_radial_distance(1 / (1 + z)) * self.h)

    def growth(self, z: np.ndarray) -> np.ndarray:
        """D(z) / D(0), from the growth equation."""
        return np.asarray(self.ccl.growth_factor(1 / (1 + z)))

    def power(self, k: np.ndarray, z: np.ndarray) -> np.ndarray:
        """Halofit's P (n_z, n_k), without baryons."""
        return np.asarray(self.ccl.nonlin_matter_power(k * self.h, 1 / (1 + z)) * self.h**3)


def baryon_suppression(k: np.ndarray, z: np.ndarray, log10_Mc: float, nu: float) -> np.ndarray:
    """P with baryons over P without (n_z, n_k): the fit of Schneider & Teyssier 2015.

    Haloes lighter than M_c = 10^log10_Mc (1 + z)^nu have lost their gas.
    """
    z, ejection = z[:, None], 0.5
    depth = np.clip(0.105 * (log10_Mc + nu * np.log10(1 + z)) - 1.27, 0, 0.5)
    depth = depth / (1 + (z / 2.3) ** 2.5)
    k_gas = 0.7 * (1 - depth) ** 4 * ejection**-1.6
    return np.asarray(depth / (1 + (k / k_gas) ** 3) + 1 - depth)
