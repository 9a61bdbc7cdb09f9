"""Other experiments, fixed values, tension and Bayes factors, against exact answers. 5 minutes.

Three parameters have correlated Gaussian errors, and w's prior ends at -1, as DES's does. They are
seen through 6 entries, which the likelihood takes as they are, and through 40, which it compresses.
Each figure is the worst over the skies: shifts in sigmas, and ratios of widths.
"""

import tempfile

import numpy as np
from common import finish
from getdist import MCSamples
from scipy import stats

import skysieve

SIMULATIONS, SKIES = 4000, 4
RANGES = {"a": [-1.0, 1.0], "b": [-1.0, 1.0], "w": [-1.0, 0.0]}
LOW, HIGH = np.transpose([*RANGES.values()])
ERRORS = np.array([0.12, 0.1, 0.15])
COVARIANCE = np.array([[1, -0.5, 0.3], [-0.5, 1, -0.2], [0.3, -0.2, 1]]) * ERRORS * ERRORS[:, None]


def exact(mean, covariance, rng):
    """Draws of a Gaussian inside the prior, and the share of it that is there."""
    x = rng.multivariate_normal(mean, covariance, 400_000)
    inside = ((x > LOW[: len(mean)]) & (x < HIGH[: len(mean)])).all(1)
    return x[inside], inside.mean()


def against(posterior, expected):
    ours = posterior.sample(8000, seed=0)[0, :, : expected.shape[1]]
    shift = np.abs(ours.mean(0) - expected.mean(0)) / expected.std(0)
    return shift.max(), np.abs(ours.std(0) / expected.std(0) - 1).max()


def of_sky(analysis, sky, estimate, rng):
    found, block = {}, COVARIANCE[:2, :2]
    for tighter in (1, 30):
        mean, covariance = (
            estimate[:2] + ERRORS[:2] * [0.8, 0.3],
            np.diag(ERRORS[:2] ** 2) / tighter**2,
        )
        other = {"parameters": ["a", "b"], "mean": mean, "covariance": covariance}
        gain = COVARIANCE[:, :2] @ np.linalg.inv(block + covariance)
        joint = exact(
            estimate + gain @ (mean - estimate[:2]), COVARIANCE - gain @ COVARIANCE[:2], rng
        )[0]
        chain = MCSamples(
            samples=rng.multivariate_normal(mean, covariance, 20000), names=["a", "b"]
        )
        for kind, entry in ("Gaussian", other), ("chain", {"chain": chain}):
            posterior = analysis.posterior(sky, external={"other": entry})
            found[f"{kind}, {tighter} times as tight"] = against(posterior, joint)
        # The prior's edge in w leaves ours all but Gaussian in a and b.
        ours, misses = exact(estimate, COVARIANCE, rng)[0][:, :2], []
        root = np.linalg.cholesky(np.cov(ours.T) + covariance)
        for distance in (1.5, 2.8, 4.0):
            moved = other | {"mean": ours.mean(0) + root @ [0.6 * distance, 0.8 * distance]}
            misses.append(
                analysis.tension(sky, moved).sigmas
                - stats.norm.isf(stats.chi2.sf(distance**2, 2) / 2)
            )
        found[f"tension, {tighter} times as tight"] = np.abs(misses).max()
    for w in (-1.0, -0.7):
        slope = COVARIANCE[:2, 2] / COVARIANCE[2, 2]
        given, share = exact(
            estimate[:2] + slope * (w - estimate[2]),
            block - np.outer(slope, COVARIANCE[2, :2]),
            rng,
        )
        found[f"w = {w}"] = against(analysis.posterior(sky, priors={"w": {"fixed": w}}), given)
        density = (
            stats.norm.pdf(w, estimate[2], ERRORS[2]) * share / exact(estimate, COVARIANCE, rng)[1]
        )
        factor = analysis.bayes_factor(sky, fixed={"w": w})
        found[f"Bayes factor at w = {w}"] = abs(factor.log_ratio - np.log(density)), factor.error
    return found


def measure(entries, rng):
    slopes = np.linalg.qr(rng.standard_normal((entries, 3)))[0] @ np.linalg.inv(
        np.linalg.cholesky(COVARIANCE)
    )
    theta = rng.uniform(LOW, HIGH, (SIMULATIONS, 3))
    fields = theta @ slopes.T + rng.standard_normal((SIMULATIONS, entries))
    config = {
        "simulations": {
            "kind": "arrays",
            "fields": fields,
            "parameters": dict(zip(RANGES, theta.T, strict=True)),
        },
        "geometry": {"kind": "vector"},
        "priors": {name: {"uniform": ends} for name, ends in RANGES.items()},
    }
    with tempfile.TemporaryDirectory() as folder:
        analysis, each = skysieve.run(config, folder), []
        while len(each) < SKIES:
            sky = slopes @ rng.uniform([-0.3, -0.3, -0.95], [0.3, 0.3, -0.8]) + rng.standard_normal(
                entries
            )
            if analysis.check(sky).passes[0]:
                each.append(of_sky(analysis, sky, np.linalg.lstsq(slopes, sky)[0], rng))
    figures = {key: np.max([one[key] for one in each], 0).round(3) for key in each[0]}
    print(entries, figures, flush=True)
    return figures


if __name__ == "__main__":
    finish(**{f"{n} entries": measure(n, np.random.default_rng([15, n])) for n in (6, 40)})
