"""The DES paper's 20 mocks from one sky at nside 512, against plain healpy. About 6 minutes.

    python benchmarks/forward_model.py [PLAIN DRAWS]

Both start from the same projected maps, and make four cut-outs with five noises each: shear,
alignment, shear bias, source clustering, shape noise, mass mapping, lens counts, and the cut below
l = 30. The plain version runs as healpy does by default, and again with iter=0. Each may use every
core. `ratio` is the default's time over ours.

The plain version's five draws repeat the same work, so it makes one, and that part of its time is
counted five times. Give 5 to make them all, which takes 20 minutes.
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

import healpy as hp
import numpy as np
import torch
from common import finish
from survey_theory import in_bands, write_survey

import skysieve
from skysieve.geometry import Sphere
from skysieve.geometry.pixels import Pixels
from skysieve.survey.cosmology import per_bin
from skysieve.survey.mass_mapping import L_MIN
from skysieve.survey.redshifts import mean_evolution

NSIDE, DRAWS, EDGES = 512, 5, np.array([31, 100, 200, 400, 700, 1024])


def ours(model, sky):
    sphere = Sphere(Pixels(NSIDE, model.survey.footprint.pixels), L_MIN)
    return [sphere.uncut(torch.from_numpy(m.maps)).numpy() for m in model.observe(sky, draws=DRAWS)]


class Plain:
    def __init__(self, model, rng, **options):
        self.survey, self.point, self.rng, self.options = model.survey, model.fiducial, rng, options
        self.footprint, self.nside = self.survey.footprint, self.survey.footprint.nside
        self.pixels, ell = self.footprint.cutouts[0], np.arange(2, 3 * self.nside)
        self.to_shear = np.append([0, 0], -np.sqrt((ell + 2) * (ell - 1) / (ell * (ell + 1))))
        self.to_kappa = np.append([0, 0], 1 / self.to_shear[2:])

    def whole(self, maps):
        sky = np.zeros((*maps.shape[:-1], 12 * self.nside**2))
        sky[..., self.pixels] = maps
        return sky

    def shear(self, kappa):
        e = hp.almxfl(hp.map2alm(kappa, **self.options), self.to_shear)
        return np.array(hp.alm2map_spin([e, 0 * e], self.nside, 2, 3 * self.nside - 1))

    def mass_map(self, gamma):
        e = hp.map2alm(self.whole(np.vstack([0 * gamma[0], gamma])), **self.options)[1]
        return hp.alm2map(hp.almxfl(e, self.to_kappa), self.nside)[self.pixels]

    def high_pass(self, x):
        low = hp.map2alm(self.whole(x - x.mean()), L_MIN - 1, **self.options)
        return x - x.mean() - hp.alm2map(low, self.nside)[self.pixels]

    def mean_counts(self, delta, density, bias):
        n = self.footprint.arcmin2 * density
        clustered = n * np.maximum(1 + bias * ((1 + delta) / (1 + delta).mean() - 1), 0)
        return clustered * n.sum() / clustered.sum()

    def noise(self, counts, shapes):
        pixel = np.arange(len(counts)).repeat(counts)
        size, w = shapes.sample[:, self.rng.integers(shapes.sample.shape[1], size=len(pixel))]
        angle = self.rng.uniform(0, 2 * np.pi, len(pixel))
        sums = [np.bincount(pixel, w * size * f(angle), len(counts)) for f in (np.cos, np.sin)]
        return sums / np.maximum(np.bincount(pixel, w, len(counts)), 1e-30)

    def __call__(self, sky, draws):
        point, sources, lenses = self.point, self.survey.sources, self.survey.lenses
        A, m = point["A_IA"] * mean_evolution(sources.nz, point["eta_IA"]), per_bin(point, "m_", 4)
        mocks, self.drawing = np.empty((4, draws, 8, len(self.pixels))), 0.0
        for i in range(4):
            # Apart, since the paper gives each cut-out its own alignment.
            parts = sky.lensing[i], sky.alignment[i], sky.alignment[i] * sky.source_delta[i]
            shears = [self.shear(kappa) for kappa in parts]
            for c, pixels in enumerate(self.footprint.cutouts):
                wl, ia, ta = (gamma[:, pixels] for gamma in shears)
                signal = (1 + m[i]) * (wl + A[i] * (ia + point["b_TA"] * ta))
                signal[1] *= -1 if self.footprint.mirrored[c] else 1
                n_s = self.mean_counts(
                    sky.source_delta[i, pixels], sources.per_arcmin2[i], sources.bias[0, i]
                )
                n_l = self.mean_counts(
                    sky.lens_delta[i, pixels], lenses.per_arcmin2[i], point[f"b_g{i + 1}"]
                )
                start = time.perf_counter()
                for mock in mocks[c]:
                    gamma = signal + self.noise(self.rng.poisson(n_s), sources.shapes[i])
                    mock[i] = self.high_pass(self.mass_map(gamma))
                    mock[4 + i] = self.high_pass(self.rng.poisson(n_l))
                self.drawing += time.perf_counter() - start
        return mocks.reshape(-1, *mocks.shape[2:])


def band_powers(mocks, footprint):
    """(8, n_bands), averaged over the mocks."""
    cl = [[hp.anafast(x, lmax=EDGES[-1], iter=0) for x in footprint.full_sky(m, 0)] for m in mocks]
    return in_bands(np.mean(cl, axis=0), EDGES)


def timed(call, *arguments):
    start = time.perf_counter()
    return call(*arguments), time.perf_counter() - start


def main(plain_draws):
    with tempfile.TemporaryDirectory() as folder:
        model = skysieve.ForwardModel(write_survey(Path(folder), NSIDE))
    sky, shells = timed(model.sky)
    mocks, seconds = timed(ours, model, sky)
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"ours: {seconds:.1f} s, {memory:.1f} GB", flush=True)
    footprint, figures = model.survey.footprint, {}
    power, skew = band_powers(mocks, footprint), np.mean(np.power(mocks, 3), axis=(0, 2))
    for name, options in {"default": {}, "iter0": {"iter": 0}}.items():
        baseline = Plain(model, np.random.default_rng(0), **options)
        plain, taken = timed(baseline, sky, plain_draws)
        taken += baseline.drawing * (DRAWS / plain_draws - 1)
        difference = power / band_powers(plain, footprint) - 1
        figures[name] = {
            "seconds": taken,
            "largest_power_difference": np.abs(difference).max(),
            "rms_power_difference": np.sqrt(np.mean(difference**2)),
            "third_moment_of_counts": (skew / np.mean(plain**3, axis=(0, 2)))[4:],
        }
        print(name, figures[name], flush=True)
    finish(
        ratio=figures["default"]["seconds"] / seconds,
        ratio_iter0=figures["iter0"]["seconds"] / seconds,
        plain_draws=plain_draws,
        seconds=seconds,
        peak_gb=memory,
        projection_seconds=shells,
        **figures,
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1)
