"""Planck's CMB temperature at nside 128, against Gaussian skies from CAMB and healpy.

    python examples/planck_cmb.py FOLDER [OUT]

FOLDER holds the maps and the mask: see "Planck's CMB" in the manual. The first run gives the
verdict on the masked SMICA map, and A_s and n_s. The second tests the unmasked Commander map.
"""

import sys
from pathlib import Path

import camb
import healpy as hp
import numpy as np
from scipy.interpolate import CubicSpline

import skysieve

NSIDE, BEAM_ARCMIN = 128, 60.0
LMAX, CUT = 3 * NSIDE - 1, 2 * NSIDE
"""The maps' last multipole, and the finest cut. Beyond it, pixels mix the multipoles."""

PLANCK = {"A_s": 2.10, "n_s": 0.965}
"""Planck 2018's fit to all scales. A_s is in units of 1e-9."""

COSMOLOGY = {"H0": 67.36, "ombh2": 0.02237, "omch2": 0.12, "mnu": 0.06, "tau": 0.0544}
NOISE = 1.0
"""In microkelvin, in each pixel."""


def pixel_window() -> np.ndarray:
    """That of a square pixel, which is HEALPix's to 0.1% here. healpy would download its own."""
    along = np.arange(LMAX + 1)[:, None] * hp.nside2resol(NSIDE) / (2 * np.pi)
    angle = np.linspace(0, np.pi / 2, 64)
    return np.sqrt(
        np.mean((np.sinc(along * np.cos(angle)) * np.sinc(along * np.sin(angle))) ** 2, 1)
    )


class Skies:
    """CAMB takes seconds, so its spectra are interpolated in n_s. They are proportional to A_s."""

    def __init__(self, mask: np.ndarray) -> None:
        self.mask = mask
        results = camb.get_transfer_functions(camb.set_params(**COSMOLOGY, lmax=LMAX + 600))
        tilts, spectra = np.linspace(0.8, 1.12, 9), []
        for n_s in tilts:
            results.Params.InitPower.set_params(As=1e-9 * PLANCK["A_s"], ns=n_s)
            results.power_spectra_from_transfer()
            spectra.append(results.get_lensed_scalar_cls(LMAX, "muK", raw_cl=True)[:, 0])
        window = hp.gauss_beam(np.radians(BEAM_ARCMIN / 60), LMAX) * pixel_window()
        self.at_tilt = CubicSpline(tilts, np.array(spectra) * window**2)

    def spectrum(self, A_s: float, n_s: float) -> np.ndarray:
        return A_s / PLANCK["A_s"] * self.at_tilt(n_s)

    def cleaned(self, sky: np.ndarray) -> np.ndarray:
        """Without the monopole and the dipole of the observed pixels."""
        return hp.remove_dipole(np.where(self.mask, sky, hp.UNSEEN)).astype("f4")

    def __call__(self, parameters: dict, rng: np.random.Generator) -> np.ndarray:
        m = hp.Alm.getlm(LMAX)[1]
        real, imaginary = rng.standard_normal((2, len(m)))
        white = np.where(m, (real + 1j * imaginary) / np.sqrt(2), real)
        sky = hp.alm2map(hp.almxfl(white, np.sqrt(self.spectrum(**parameters))), NSIDE)
        return self.cleaned(sky + rng.normal(0, NOISE, len(sky)))

    def fisher_errors(self) -> np.ndarray:
        """Of A_s and n_s, for the multipoles below the cut and the observed share of the sky."""
        ell, noise = np.arange(2, CUT), NOISE**2 * hp.nside2pixarea(NSIDE)
        signal = self.spectrum(**PLANCK)[ell]
        slopes = np.array([signal / PLANCK["A_s"], self.at_tilt(PLANCK["n_s"], 1)[ell]])
        fisher = slopes * self.mask.mean() * (ell + 0.5) / (signal + noise) ** 2 @ slopes.T
        return np.sqrt(np.linalg.inv(fisher).diagonal())


def analyse(
    skies: Skies, name: str, sky: np.ndarray, n: int, out: Path, **more: dict
) -> skysieve.Analysis:
    config = {
        "simulations": {"kind": "function", "n": n},
        "geometry": {"kind": "sphere", "ordering": "ring", "mask": skies.mask},
        "priors": {"A_s": {"uniform": [1.7, 2.5]}, "n_s": {"uniform": [0.87, 1.06]}},
        "labels": {"A_s": r"10^9 A_\mathrm{s}"},
        "scales": {"ladder": [32, 64, 128, CUT]},
        "compression": {"network": False},  # a Gaussian sky has nothing beyond its spectrum
        "validation": {"two_point": False},
        "observations": {name: {"fields": sky}},
    }
    return skysieve.run(config | more, out, simulator=skies)


def main(folder: Path, out: Path) -> None:
    skies = Skies(hp.read_map(folder / "com_mask_cutoff_0.9_nside_128.fits") > 0.5)
    smica = skies.cleaned(hp.read_map(folder / "map_smica_nside_128.fits"))
    analysis = analyse(skies, "SMICA", smica, 800, out / "masked")
    print(analysis, analysis.check(smica), sep="\n")
    for title, systematics in ("as the simulations are", False), ("with systematics", True):
        print(title, analysis.posterior(smica, systematics=systematics).summary(), sep="\n")
    print(f"Planck: {PLANCK}. The Fisher forecast's errors: {skies.fisher_errors().round(4)}")

    skies.mask = np.ones_like(skies.mask)
    commander = skies.cleaned(hp.read_map(folder / "map_commander_nside_128.fits"))
    whole = analyse(
        skies, "Commander", commander, 300, out / "whole", systematics={"builtin": False}
    )
    print(whole.check(commander), whole.explain(commander), sep="\n")
    print(f"Reports: {out / 'masked/report.html'} and {out / 'whole/report.html'}")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path([*sys.argv[2:], "runs/planck"][0]))
