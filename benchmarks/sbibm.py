"""Three tasks of sbibm (Lueckmann et al. 2021), with 10,000 simulations each. About an hour.

    python benchmarks/sbibm.py [FOLDER [TASK ...]]

FOLDER holds TASK.npz, with the benchmark's 10 observations and its reference samples. The score is
its classifier two-sample test, where 0.5 is perfect. All three use the default settings.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from common import SHARED, VECTOR, finish, train
from sklearn.model_selection import KFold, cross_val_score
from sklearn.neural_network import MLPClassifier

SIMULATIONS = 10000


def two_moons(n, rng):
    theta = rng.uniform(-1, 1, (n, 2))
    angle, radius = rng.uniform(-np.pi / 2, np.pi / 2, n), rng.normal(0.1, 0.01, n)
    along, across = (theta @ [[1, -1], [1, 1]] / np.sqrt(2)).T
    x = [radius * np.cos(angle) + 0.25 - np.abs(along), radius * np.sin(angle) + across]
    return theta, np.column_stack(x)


def gaussian_linear(n, rng):
    theta = rng.normal(0, np.sqrt(0.1), (n, 10))
    return theta, rng.normal(theta, np.sqrt(0.1))


def slcp(n, rng):
    theta = rng.uniform(-3, 3, (n, 5))
    s = theta[:, 2:4] ** 2
    correlation = np.where(np.eye(2), 1, np.tanh(theta[:, 4, None, None]))
    covariance = correlation * s[:, :, None] * s[:, None] + 1e-6 * np.eye(2)
    noise = rng.standard_normal((n, 4, 2)) @ np.linalg.cholesky(covariance).swapaxes(1, 2)
    return theta, (theta[:, None, :2] + noise).reshape(n, 8)


TASKS = {
    "two_moons": (two_moons, "uniform", (-1, 1)),
    "gaussian_linear": (gaussian_linear, "normal", (0, 0.1**0.5)),
    "slcp": (slcp, "uniform", (-3, 3)),
}


def c2st(reference, samples):
    x = (np.vstack([reference, samples]) - reference.mean(0)) / reference.std(0, ddof=1)
    labels = np.arange(len(x)) >= len(reference)
    classifier = MLPClassifier((10 * x.shape[1],) * 2, max_iter=10000, random_state=1)
    folds = KFold(5, shuffle=True, random_state=1)
    return cross_val_score(classifier, x.astype("f4"), labels, cv=folds).mean()


def score(name, published):
    simulate, kind, ends = TASKS[name]
    theta, x = simulate(SIMULATIONS, np.random.default_rng(0))
    priors = {f"theta_{i + 1}": ends for i in range(theta.shape[1])}
    with tempfile.TemporaryDirectory() as folder:
        analysis, seconds = train(folder, x, theta, priors, VECTOR, kind=kind)
        posterior = analysis.posterior(published["observations"], scale=np.inf)
        samples, results = posterior.sample(10000, seed=0), analysis.results
    print(name, results["route"], f"{seconds:.0f} s", posterior.diagnostics.sampler, flush=True)
    scores = [c2st(*pair) for pair in zip(published["reference_samples"], samples, strict=True)]
    return {
        "c2st": np.mean(scores),
        "error": np.std(scores, ddof=1) / np.sqrt(len(scores)),
        "route": results["route"],
        "coverage_passes": results["coverage"]["passes"],
        "seconds": seconds,
    }


def main():
    folder, figures = Path(sys.argv[1]) if len(sys.argv) > 1 else SHARED / "sbibm", {}
    if not folder.is_dir():
        return finish(skipped=f"no reference posteriors in {folder}")
    for name in sys.argv[2:] or TASKS:
        figures[name] = score(name, np.load(folder / f"{name}.npz"))
        print(name, figures[name], flush=True)
    return finish(**figures)


if __name__ == "__main__":
    main()
