"""The exact field, cropped and with holes: accuracy, and what leaks through a cut. About 3 minutes.

`ratio` is the whole field's exact error, scaled to the area that is left, over ours. The leak is
the r.m.s. shift of the posterior at k, in sigmas, when the power above k rises by 20%.
"""

import tempfile
from pathlib import Path

import exact_field
import numpy as np
from common import finish, train
from faults import scale_power

ROWS, COLUMNS, PIXEL_ARCMIN = 56, 48, 2.0
MULTIPOLE = exact_field.SIDE / exact_field.PIXELS / np.radians(PIXEL_ARCMIN / 60)
"""For each h/Mpc."""


def make_mask(rng):
    """Fourteen round holes of one to five pixels in radius, and 3% of single pixels."""
    y, x = np.indices((ROWS, COLUMNS))
    mask = rng.random((ROWS, COLUMNS)) > 0.03
    for row, column, radius in rng.uniform([0, 0, 1], [ROWS, COLUMNS, 5], (14, 3)):
        mask &= np.hypot(y - row, x - column) > radius
    return mask


def main():
    rng = np.random.default_rng([0, 3])
    mask, rungs = make_mask(rng), [round(k * MULTIPOLE) for k in exact_field.LADDER[:-1]]

    def observe(x):
        return np.where(mask, x[:, :ROWS, :COLUMNS], np.nan).astype("f4")

    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "mask.npy"), mask)
        theta, x = exact_field.simulate(4000, rng)
        geometry = f'kind = "patch"\npixel_arcmin = {PIXEL_ARCMIN}\nmask = "mask.npy"'
        ladder = f"[scales]\nladder = {[*rungs, np.inf]}"
        analysis, seconds = train(folder, observe(x), theta, exact_field.PRIORS, geometry, ladder)
        truth, x = exact_field.simulate(600, rng)
        samples = analysis.posterior(observe(x), scale=np.inf).sample(1000, seed=0)
        exact = exact_field.error(np.array([exact_field.posterior_mean(f) for f in x]), truth)
        leaks = []
        for rung in rungs:
            louder = scale_power(x[:200], np.where(rung / MULTIPOLE < exact_field.Q, 1.2, 1))
            a, b = (analysis.posterior(observe(f), rung).sample(400, 0) for f in (x[:200], louder))
            leaks.append(np.sqrt((((b - a).mean(1) / a.std(1)) ** 2).mean(0)).max())
        area = mask.sum() / exact_field.PIXELS**2
        finish(
            ratio=exact / np.sqrt(area) / exact_field.error(samples.mean(1), truth),
            masked=1 - mask.mean(),
            mean_z2=(((samples.mean(1) - truth) / samples.std(1)) ** 2).mean(0),
            coverage_passes=analysis.results["coverage"]["passes"],
            false_alarms=1 - analysis.check(observe(x)).passes.mean(),
            leak_sigmas=leaks,
            leak_sigmas_in_report=analysis.results["mask_leak_sigmas"],
            seconds=seconds,
        )


if __name__ == "__main__":
    main()
