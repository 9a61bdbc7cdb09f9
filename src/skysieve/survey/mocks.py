"""From a projected sky to noisy maps on the footprint (DES paper, Fig. 2)."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from skysieve.geometry.harmonics import Rings
from skysieve.survey.cosmology import Point, per_bin
from skysieve.survey.counts import expected_counts, fit_bias, poisson
from skysieve.survey.mass_mapping import mass_map, shear_of
from skysieve.survey.priors import TABLE_1
from skysieve.survey.redshifts import mean_evolution
from skysieve.survey.shells import Projected
from skysieve.survey.survey import Survey
from skysieve.survey.systematics import CLEAN, Systematics, pattern

Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]
"""The built-in `map`, or a pool's."""


@dataclass(frozen=True)
class Mock:
    """One noisy observation of the survey.

    Attributes:
        maps: Shape (n_sources + n_lenses, n_pixels), on the footprint's ascending NEST pixels:
            each source bin's convergence, and then each lens bin's galaxies per pixel.
        parameters: The values that it was made with, by name.
        origin: The index of its sky, and of its cut-out of that sky.
    """

    maps: np.ndarray
    parameters: dict[str, float]
    origin: tuple[int, int]


@dataclass(frozen=True)
class Signal:
    """One cut-out, before alignment, bias, shear bias and noise are drawn."""

    lensing: np.ndarray
    """The shear (n_sources, 2, n_pixels)."""
    alignment: np.ndarray
    """The shear of intrinsic alignment, for A_IA = 1."""
    weighted_alignment: np.ndarray
    """The shear of alignment weighted by the sources' density contrast, for b_TA = 1."""
    source_delta: np.ndarray
    lens_delta: np.ndarray
    source_bias: np.ndarray


def cut_out(sky: Projected, survey: Survey, sigma_8: float, each: Map = map) -> list[Signal]:
    """The signal in each cut-out of `sky`.

    Unless it is fitted, the source bias goes as 1 / sigma_8, which is close to the paper's fits.
    """
    footprint, sources = survey.footprint, survey.sources
    pixels, bins = footprint.cutouts, len(sources)
    whole = Rings(footprint.nside, threaded=False)
    onto = Rings(footprint.nside, pixels.ravel(), threaded=False)
    shears = np.empty((len(pixels), 3, bins, 2, len(footprint)), np.float32)

    def transform(job: tuple[int, int]) -> None:
        kind, i = job
        kappa = sky.alignment[i] if kind else sky.lensing[i]
        gamma = shear_of(kappa * sky.source_delta[i] if kind == 2 else kappa, whole, onto)
        shears[:, kind, i] = gamma.reshape(2, *pixels.shape).swapaxes(0, 1)

    list(each(transform, np.ndindex(3, bins)))
    for c in np.flatnonzero(footprint.mirrored):
        shears[c, :, :, 1] *= -1
    source, lens = (delta.take(pixels, 1) for delta in (sky.source_delta, sky.lens_delta))
    bias = sources.bias[0] / (sigma_8 / TABLE_1["sigma_8"][0])
    if sources.counts is not None:
        pairs = zip(source, sources.counts, strict=True)
        bias = np.array([fit_bias(deltas, footprint.coverage, n) for deltas, n in pairs])
    return [
        Signal(wl, ia, ta, source[:, c], lens[:, c], bias) for c, (wl, ia, ta) in enumerate(shears)
    ]


@dataclass(frozen=True)
class ExpectedMaps:
    """A cut-out at given parameters, before its noise is drawn."""

    survey: Survey
    shear: np.ndarray
    """The noise-free shear (n_sources, 2, n_pixels)."""
    sources: np.ndarray
    """The mean counts (n_sources, n_pixels)."""
    lenses: np.ndarray

    @classmethod
    def of(
        cls, signal: Signal, survey: Survey, point: Point, systematics: Systematics = CLEAN
    ) -> "ExpectedMaps":
        """Eqs. 7 to 9. The shear bias multiplies alignment too, as it does all measured shear."""
        footprint, sources, lenses = survey.footprint, survey.sources, survey.lenses
        eta = 0.0 if systematics.per_shell_alignment else point["eta_IA"]
        A = (point["A_IA"] * mean_evolution(sources.nz, eta, sources.trim)).astype(np.float32)
        shear = signal.weighted_alignment * np.float32(point["b_TA"])
        shear += signal.alignment
        shear *= A[:, None, None]
        shear += signal.lensing
        shear *= 1 + per_bin(point, "m_", len(sources)).astype(np.float32)[:, None, None]
        area = footprint.arcmin2
        if additive := systematics.additive_shear + point.get("additive_shear", 0.0):
            shear += additive * np.stack([pattern(footprint, i) for i in (1, 2)])
        if variation := systematics.depth + point.get("depth", 0.0):
            depth = np.exp(variation * pattern(footprint, 0))
            area = area * depth / depth.mean()

        def counts(delta: np.ndarray, n: np.ndarray, b: np.ndarray, b2: float = 0.0) -> np.ndarray:
            each = zip(delta, n.tolist(), b, strict=True)
            found = [expected_counts(d, density * area, bias, b2) for d, density, bias in each]
            return np.array(found, np.float32).reshape(delta.shape)

        b_s = signal.source_bias * sources.bias[systematics.source_bias] / sources.bias[0]
        b_g = per_bin(point, "b_g", len(lenses))
        b_2 = systematics.quadratic_bias + point.get("b_2", 0.0)
        n_l = counts(signal.lens_delta, lenses.per_arcmin2, b_g, b_2)
        n_l /= 1 if lenses.weights is None else lenses.weights
        return cls(survey, shear, counts(signal.source_delta, sources.per_arcmin2, b_s), n_l)

    def counts(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of sources and of lenses that `draw` finds with the same generator."""
        n = np.array([poisson(mean, rng) for mean in (*self.sources, *self.lenses)])
        return n[: len(self.sources)], n[len(self.sources) :]

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        """A mock (n_sources + n_lenses, n_pixels): the convergence, and then the lens counts."""
        sources, lenses = self.counts(rng)
        shears = []
        # Each bin has its own stream: a contaminated twin may use more random numbers for one.
        streams = [np.random.default_rng(seed) for seed in rng.integers(2**63, size=len(sources))]
        for i, (n, shapes) in enumerate(zip(sources, self.survey.sources.shapes, strict=True)):
            shears.append(shapes.noise(n, streams[i]) + self.shear[i] * (n > 0))
        return observed_maps(self.survey, shears, lenses)


def observed_maps(survey: Survey, shears: Iterable[np.ndarray], lenses: np.ndarray) -> np.ndarray:
    """Mass-map the shears and weight the lens counts: the last step of mocks and catalogues."""
    weights = 1 if survey.lenses.weights is None else survey.lenses.weights
    kappa = [mass_map(gamma, survey.footprint.rings) for gamma in shears]
    return np.array([*kappa, *lenses * weights], np.float32)
