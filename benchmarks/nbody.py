"""Fixed statistics alone, the network alone, and both, on N-body maps. About 5 minutes.

    python benchmarks/nbody.py [FOLDER]

The error is the fourth root of the determinant of the mean outer product of (posterior mean -
truth), on the calibration simulations. `ratio` is the better single half's error over that of both.
"""

import tempfile

import numpy as np
from common import NBODY_PRIORS, finish, nbody_folder, train
from exact_field import error

VARIANTS = {"both": "", "statistics": "network = false", "network": "statistics = false"}


def main():
    data = nbody_folder()
    maps, theta = np.load(data / "maps_LH.npy"), np.loadtxt(data / "params_LH.txt")
    figures = {}
    for name, setting in VARIANTS.items():
        with tempfile.TemporaryDirectory() as folder:
            settings = f"[compression]\n{setting}"
            analysis, seconds = train(folder, maps, theta, NBODY_PRIORS, settings=settings)
            rows = analysis.calibration_rows
            mean = analysis.posterior(maps[rows], scale=np.inf).sample(1000, seed=0).mean(1)
            figures[name] = {
                "error": error(mean, theta[rows // (len(maps) // len(theta))]),
                "coverage_passes": analysis.results["coverage"]["passes"],
                "seconds": seconds,
            }
            for suite in ("CV", "CV_2LPT") if name == "both" else ():
                trusted = analysis.check(data / f"maps_{suite}.npy").trusted_scale
                counts = {f"{k:g}": (trusted == k).sum() for k in (0, *analysis.scales)}
                figures[f"trusted_scale_{suite}"] = counts
        print(name, figures[name], flush=True)
    better = min(figures[name]["error"] for name in ("statistics", "network"))
    finish(ratio=better / figures["both"]["error"], **figures)


if __name__ == "__main__":
    main()
