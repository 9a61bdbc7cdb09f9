"""Crowded simulations and fields together, against analytic posteriors. About 8 minutes.

Half of 6000 simulations lie in a sixteenth of the prior. The data are (a, b) plus noise, with or
without a marginalised offset of a that fields share. They come as two entries, which the likelihood
takes as they are, and as 40, which are compressed first. The figures are the worst r.m.s. shift of
the mean, in sigmas, and the range of the mean ratio of widths, over groups of observations.
"""

import tempfile
from pathlib import Path

import numpy as np
from common import VECTOR, finish
from scipy import stats

import skysieve

SIMULATIONS, NOISE, OFFSET, TOGETHER = 6000, 0.2, 0.08, 15
CROWD = (0.0, 0.5)
PLACES = {"inside the crowd": 0.25, "at its edge": 0.0, "outside": -0.5, "the prior's edge": 0.95}


def simulate(theta, offset, entries, rng):
    noise = rng.normal(0, NOISE * np.sqrt(entries / 2), (len(theta), entries))
    return np.tile(theta + np.outer(offset, [1, 0]), entries // 2) + noise


def run(folder, entries, shared, rng):
    theta = np.vstack([rng.uniform(*ends, (SIMULATIONS // 2, 2)) for ends in ((-1, 1), CROWD)])
    offset = rng.normal(0, OFFSET * shared, SIMULATIONS)
    np.save(folder / "x.npy", simulate(theta, offset, entries, rng))
    np.savetxt(folder / "theta.txt", np.column_stack([theta, offset]), header="a b offset")
    (folder / "analysis.toml").write_text(
        '[simulations]\nkind = "arrays"\nfields = "x.npy"\nparameters = "theta.txt"\n'
        f"[geometry]\n{VECTOR}\n[priors]\n"
        "a = { uniform = [-1, 1] }\nb = { uniform = [-1, 1] }\n"
    )
    return skysieve.run(folder / "analysis.toml", folder / "run")


def compare(analysis, place, fields, entries, shared, rng):
    """The r.m.s. shift of the mean in sigmas, and the mean ratio of widths."""
    shifts, widths = [], []
    for _ in range(40 if fields == 1 else 8):
        offset = np.full(fields, rng.normal(0, OFFSET * shared))
        x = simulate(np.full((fields, 2), place), offset, entries, rng)
        mean = x.reshape(-1, 2).mean(0)
        sigma = np.hypot(NOISE / np.sqrt(fields), [OFFSET * shared, 0])
        exact = stats.truncnorm((-1 - mean) / sigma, (1 - mean) / sigma, mean, sigma)
        ours = analysis.posterior(x, scale=np.inf, together=True).sample(4000, seed=0)[0]
        shifts.append((ours.mean(0) - exact.mean()) / exact.std())
        widths.append(ours.std(0) / exact.std())
    return np.sqrt(np.mean(np.square(shifts))), np.mean(widths)


def main():
    rng, figures = np.random.default_rng(0), {}
    for entries, shared in ((2, False), (2, True), (40, False), (40, True)):
        with tempfile.TemporaryDirectory() as folder:
            analysis = run(Path(folder), entries, shared, rng)
            name, found = f"{entries} entries, {'a' if shared else 'no'} shared offset", {}
            for fields in (1, TOGETHER):
                rows = [
                    compare(analysis, at, fields, entries, shared, rng) for at in PLACES.values()
                ]
                print(name, fields, dict(zip(PLACES, np.round(rows, 2).tolist(), strict=True)))
                shifts, widths = np.transpose(rows)
                found[f"{fields} fields"] = {
                    "shift": shifts.max(),
                    "widths": np.sort(widths)[[0, -1]],
                }
            figures[name] = found | {"coverage_passes": analysis.results["coverage"]["passes"]}
    finish(**figures)


if __name__ == "__main__":
    main()
