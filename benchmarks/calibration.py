"""Are posteriors calibrated? 42 small runs of every geometry, on two cores. About 30 minutes.

Each run has the default settings, and then meets 3000 new fields. `coverage_error` is the r.m.s.
distance from 68% of how often each parameter's 68% interval holds the truth, from 300 simulations
up. `failed` counts the runs' own coverage tests that fail at 1%. `caught` is the share of the runs
on 1000 simulations that fail once their errors are made 20% too small.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import gaussian_skies
import numpy as np
from common import BOX, VECTOR, finish, train
from joblib import Parallel, delayed

from skysieve.inference.recalibration import COMMON

NEW, DRAWS = 3000, 200
UNIT = dict.fromkeys("abc", (-1.0, 1.0))
MASK = np.hypot(*np.indices((16, 20)) - np.array([5, 7])[:, None, None]) > 2.5
FIXED = np.random.default_rng(0).standard_normal((6, 300))


def linear(theta, rng):
    return theta @ FIXED[:3, :8] + 0.5 * rng.standard_normal((len(theta), 8))


def curved(theta, rng):
    """Its noise has heavy tails, and a level that follows a parameter."""
    a, b, c = theta.T
    signal = np.column_stack([a + b**2 / 2, np.exp(b), c + a * b / 2]) @ FIXED[3:, :20]
    return signal + 0.6 * np.exp(0.4 * c[:, None]) * rng.standard_t(6, (len(theta), 20))


def long(theta, rng):
    """Its entries share some of their noise."""
    common = rng.standard_normal((len(theta), 3)) @ FIXED[3:]
    return theta @ FIXED[:3] + common + 3 * rng.standard_normal((len(theta), 300))


def box(theta, rng, pixels=16):
    """A skewed field, with an amplitude and a tilt."""
    amplitude, tilt, skew = theta.T[:, :, None, None]
    axis = np.fft.fftfreq(pixels, 1 / pixels)
    q = np.maximum(np.hypot(axis[:, None], axis), 1) / 4
    modes = np.fft.fft2(rng.standard_normal((len(theta), pixels, pixels)))
    y = np.fft.ifft2(modes * np.exp(0.4 * amplitude) * q ** (0.4 * tilt - 0.7)).real
    return np.sinh(np.arcsinh(y) + 0.3 * (1 + skew))


def patch(theta, rng):
    return np.where(MASK, box(theta, rng, 24)[:, :16, :20], np.nan)


def sphere(theta, rng):
    low, high = np.transpose(list(gaussian_skies.PRIORS.values()))
    return gaussian_skies.simulate(low + (high - low) * (theta + 1) / 2, 8, rng)


GEOMETRIES = {
    box: BOX,
    patch: 'kind = "patch"\npixel_arcmin = 2.0\nmask = "mask.npy"',
    sphere: 'kind = "sphere"\nordering = "ring"',
}
RUNS = [
    *((problem, n) for problem in GEOMETRIES for n in (120, 300, 300, 1000)),
    *[(curved, 10000), (long, 3000), (linear, 3000)],
    *((problem, n) for problem in (linear, curved, long) for n in (120, 300, 1000) * 3),
]


def too_narrow(analysis):
    """The coverage test's p-value, with errors 20% smaller than the recalibration left them."""
    estimator = analysis._model.estimator
    fit = estimator.recalibration
    coefficients = fit.coefficients + np.eye(len(fit.coefficients))[0] * np.log(0.8**-2) / COMMON
    changed = {estimator.route: replace(fit, coefficients=coefficients)}
    estimator.recalibrations = replace(estimator.recalibrations, **changed)
    return analysis.coverage().p_value


def measure(problem, n, seed):
    rng = np.random.default_rng([14, seed])
    theta, truth = rng.uniform(-1, 1, (n, 3)), rng.uniform(-1, 1, (NEW, 3))
    x, new = problem(theta, rng), problem(truth, rng)
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "mask.npy"), MASK)
        analysis, seconds = train(
            folder, x, theta, UNIT, GEOMETRIES.get(problem, VECTOR), seed=seed
        )
        samples, results = analysis.posterior(new, np.inf).sample(DRAWS, seed=0), analysis.results
        ranks = ((samples < truth[:, None]).sum(1) + rng.random(truth.shape)) / (DRAWS + 1)
        tested = [part["coverage"] for part in (results, results["systematics"]) if part]
        figures = {
            "problem": problem.__name__,
            "simulations": n,
            "route": results["route"],
            "p_values": [round(coverage["p_value"], 4) for coverage in tested],
            "coverage": (np.abs(ranks - 0.5) < 0.34).mean(0).round(3).tolist(),
            "false_alarms": round(float(1 - analysis.check(new).passes.mean()), 4),
            "too_narrow": too_narrow(analysis) if n == 1000 else None,
            "seconds": round(seconds),
        }
    print(figures, flush=True)
    return figures


def main():
    runs = Parallel(2)(delayed(measure)(*run, seed) for seed, run in enumerate(RUNS))
    p_values = np.concatenate([run["p_values"] for run in runs])

    def of(key, keep):
        return np.array([run[key] for run in runs if keep(run["simulations"])])

    finish(
        runs=len(runs),
        tests=len(p_values),
        failed=(p_values <= 0.01).sum(),
        below_5_percent=(p_values <= 0.05).sum(),
        coverage_error=np.sqrt(np.mean((of("coverage", lambda n: n >= 300) - 0.68) ** 2)),
        coverage_error_by_size={
            size: np.sqrt(np.mean((of("coverage", size.__eq__) - 0.68) ** 2))
            for size in (120, 300, 1000, 3000, 10000)
        },
        caught=(of("too_narrow", lambda n: n == 1000) <= 0.01).mean(),
        false_alarms=of("false_alarms", bool).mean(),
        most_false_alarms=of("false_alarms", bool).max(),
    )


if __name__ == "__main__":
    main()
