"""Known faults, which turn a clean mock into its contaminated twin (DES paper, VI.1.2)."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from skysieve.errors import InputError, suggest
from skysieve.geometry.harmonics import degrees
from skysieve.survey.footprint import Footprint

PATTERN_LMAX = 180
"""Depth and additive shear vary over about 2 degrees, which is one exposure of DECam."""


@dataclass(frozen=True)
class Systematics:
    """How a mock departs from the training simulations. The defaults change nothing."""

    baryons: bool = True
    per_shell_alignment: bool = False
    benchmark: str | None = None
    """One of CosmoGrid's benchmark runs, in place of its fiducial ones."""
    source_bias: int = 0
    """A row of `Sources.bias`."""
    quadratic_bias: float = 0.0
    depth: float = 0.0
    """The rms of the galaxies' relative density."""
    additive_shear: float = 0.0
    """The rms of a spurious shear, in each component."""


CLEAN = Systematics()

CONTAMINATIONS: dict[str, tuple[str, Any]] = {
    "no_baryons": ("baryons", False),
    "per_shell_alignment": ("per_shell_alignment", True),
    "low_source_bias": ("source_bias", 1),
    "high_source_bias": ("source_bias", 2),
    "box_size": ("benchmark", "box_size"),
    "particle_count": ("benchmark", "particle_count"),
    "redshift_resolution": ("benchmark", "redshift_resolution"),
    "nonlinear_bias": ("quadratic_bias", 0.5),
    "varying_depth": ("depth", 0.03),
    "additive_shear": ("additive_shear", 5e-4),
}
STRONGEST = {"quadratic_bias": 20.0, "depth": 0.5, "additive_shear": 0.1}


def parse_contamination(text: str) -> tuple[str, float | None]:
    """The name and the strength in NAME or NAME=STRENGTH."""
    name, equals, value = text.partition("=")
    try:
        return name.strip(), float(value) if equals else None
    except ValueError:
        raise InputError(f"A contamination is NAME or NAME=NUMBER, not {text!r}.") from None


def twins(name: str, strength: float | None = None) -> tuple[Systematics, Systematics]:
    """A contamination's systematics, and those of its clean twin."""
    if name not in CONTAMINATIONS:
        raise InputError(f"There is no contamination {name!r}. {suggest(name, CONTAMINATIONS)}")
    key, value = CONTAMINATIONS[name]
    if strength is not None and key not in STRONGEST:
        raise InputError(f"{name} takes no strength.")
    if strength is not None and not abs(strength) <= STRONGEST[key]:
        raise InputError(f"The strength of {name} is limited to {STRONGEST[key]:g}.")
    clean = Systematics(benchmark="fiducial_bench") if key == "benchmark" else CLEAN
    change: dict[str, Any] = {key: value if strength is None else strength}
    return Systematics(**change), clean


def pattern(footprint: Footprint, which: int) -> np.ndarray:
    """A smooth map (n_pixels,) with mean 0 and variance 1, which is the same in every mock."""
    ell, rng = degrees(PATTERN_LMAX), np.random.default_rng(which)
    alm = rng.standard_normal(2 * len(ell), np.float32).view(np.complex64)
    alm *= np.exp(-((2 * ell / PATTERN_LMAX) ** 2)).astype(np.float32)
    x: np.ndarray = footprint.rings.synthesise_each(alm[None], PATTERN_LMAX)[0]
    return np.asarray((x - x.mean()) / x.std())
