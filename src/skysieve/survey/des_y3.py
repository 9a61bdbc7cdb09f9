"""DES Y3, from Tables 1, 4 and 5 of Thomsen et al. 2025 and from Gatti et al. 2021."""

import numpy as np
from scipy import stats

from skysieve.errors import InputError
from skysieve.survey.redshifts import Z, mean_redshift, normalised

AREA = 4143.0  # square degrees
ANGLES = (-0.125, -1.22)
SOURCES_PER_ARCMIN2 = np.array([24940465, 25280405, 24891859, 25091297]) / (3600 * AREA)
LENSES_PER_ARCMIN2 = np.array([0.150, 0.107, 0.109, 0.146])
N_EFF = (1.476, 1.479, 1.484, 1.461)
SIGMA_E = (0.244, 0.262, 0.259, 0.310)
SOURCE_BIAS = ((1.125, 1.066, 1.169, 1.252), (1.0, 0.96, 1.0, 1.0), (1.2, 1.2, 1.3, 1.5))
LENS_BIAS = (1.34, 1.42, 1.50, 1.57)
LENS_EDGES = (0.2, 0.4, 0.55, 0.7, 0.85, 0.95, 1.05)

FWHM = {8.0: (29.51, 20.13, 14.99, 12.57), 32.0: (130.20, 88.90, 68.12, 57.04)}
"""The paper's beams in arcminutes, by R in Mpc/h: 8 for the source bins, 32 for the lens bins."""

NUISANCES = {
    "m_": ((-0.006, 0.009), (-0.020, 0.008), (-0.024, 0.008), (-0.037, 0.008)),
    "dz_s": ((0.0, 0.018), (0.0, 0.015), (0.0, 0.011), (0.0, 0.017)),
    "dz_l": ((-0.009, 0.007), (-0.035, 0.011), (-0.005, 0.006), (-0.007, 0.006)),
    "sz_l": ((0.98, 0.06), (1.31, 0.09), (0.87, 0.05), (0.92, 0.05)),
}
"""Each bin's normal prior: shear bias, the shifts of n(z), and the lenses' stretch."""

FITS = {
    "source": (
        ((0.204, 0.143, 0.066), (0.246, 0.23, 0.06), (0.529, 0.393, 0.121), (0.024, 2.286, 0.7)),
        ((0.045, 0.222, 0.048), (0.41, 0.414, 0.092), (0.326, 0.581, 0.106), (0.22, 0.701, 0.513)),
        ((0.061, 0.538, 0.154), (0.113, 0.663, 0.423), (0.728, 0.746, 0.13), (0.098, 0.92, 0.063)),
        ((0.136, 0.823, 0.564), (0.511, 0.906, 0.288), (0.238, 0.95, 0.073), (0.115, 1.186, 0.072)),
    ),
    "lens": (
        ((0.089, 0.231, 0.026), (0.213, 0.29, 0.1), (0.603, 0.308, 0.08), (0.095, 0.34, 0.039)),
        ((0.204, 0.39, 0.121), (0.289, 0.451, 0.071), (0.289, 0.462, 0.033), (0.218, 0.521, 0.027)),
        (
            (0.109, 0.532, 0.185),
            (0.223, 0.579, 0.029),
            (0.082, 0.622, 0.081),
            (0.586, 0.653, 0.044),
        ),
        ((0.046, 0.664, 0.288), (0.208, 0.72, 0.038), (0.172, 0.774, 0.097), (0.574, 0.794, 0.052)),
    ),
}
"""Our fits to the released n(z): sums of gamma distributions (share, mean, standard deviation)."""

BLOCKS = (
    (-42, 0, -1.5, 1.5),
    (0, 43, -6, 4),
    (25, 43, -14, -6),
    (19, 54, -21, -14),
    (11, 87, -30, -21),
    (5, 89, -41, -30),
    (-52, 91, -57, -41),
    (-52, 58, -63.4, -57),
)
"""The built-in footprint: boxes (RA, RA, Dec, Dec) in degrees, inside DES Y3 and of its area."""


def redshifts(kind: str) -> np.ndarray:
    """n(z) (4, len(Z)) of the "source" or "lens" bins."""
    share, mean, std = np.moveaxis(np.array(FITS[kind]), -1, 0)[..., None]
    n = (share * stats.gamma.pdf(Z, (mean / std) ** 2, scale=std**2 / mean)).sum(1)
    return normalised(n * (Z <= 3))


def check_bins(kind: str, nz: np.ndarray, numbers: np.ndarray, file: object) -> None:
    """Refuse n(z) whose means are not those of DES Y3's bins `numbers`, which `file` holds."""
    edges = np.array(LENS_EDGES)
    means = mean_redshift(redshifts(kind)) if kind == "source" else (edges[1:] + edges[:-1]) / 2
    for number, mean in zip(numbers, mean_redshift(nz), strict=True):
        if number > len(means) or abs(mean - means[number - 1]) > 0.1:
            raise InputError(
                f"{file} holds DES Y3's bins, and its {kind} bin {number} does not have this "
                f"survey's mean redshift of {mean:.2f}. List every bin's n(z), and choose with "
                "`bins`."
            )


def inside(ra: np.ndarray, dec: np.ndarray) -> np.ndarray:
    ra = (ra + 180) % 360 - 180
    return np.any([(a <= ra) & (ra < b) & (c <= dec) & (dec < d) for a, b, c, d in BLOCKS], axis=0)
