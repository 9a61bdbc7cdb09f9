"""Fixed statistics alone, the network alone, and both, on N-body maps. About 30 minutes.

    python benchmarks/nbody.py [FOLDER]

The error is the fourth root of the determinant of the mean outer product of (posterior mean -
truth), on the last 60 runs, which are left out. `ratio` is the better half's error over both's.
The default's run also meets f(R) gravity, as a contamination and as a cosmology to recover.
"""

import tempfile

import numpy as np
from common import NBODY_PRIORS, NO_SYSTEMATICS, finish, nbody_folder, train
from exact_field import error

VARIANTS = {"both": "", "statistics": "network = false", "network": "statistics = false"}


def against_other_physics(analysis, data):
    standard, modified = data / "maps_CV.npy", data / "maps_CV_fR.npy"
    found, figures = analysis.search({"f(R)": (modified, standard)}), {}
    (f_R,) = found.contaminations
    figures["f(R)"] = {
        "shift": [(shift.sigmas, shift.error) for shift in f_R.shifts],
        "detected": f_R.detected,
        "robust_cut": found.cut,
    }
    for name, maps in {"standard": standard, "f(R)": modified}.items():
        recovery = analysis.examine(maps, np.tile([0.3, 0.8], (120, 1))).recovery.result
        figures[f"recovery_{name}"] = recovery.sigmas, recovery.error, recovery.passes
    for suite in ("CV", "CV_2LPT"):
        trusted = analysis.check(data / f"maps_{suite}.npy").trusted_scale
        counts = {f"{k:g}": (trusted == k).sum() for k in (0, *analysis.scales)}
        figures[f"trusted_scale_{suite}"] = counts
    return figures


TRAINED, MAPS = 360, 6


def boxes_together(analysis, maps, theta):
    """The mean z^2 of each held-out run's maps taken together, which are far from independent."""
    z = []
    for run, box in enumerate(maps.reshape(len(theta), MAPS, *maps.shape[1:])):
        samples = analysis.posterior(box, np.inf, together=True).sample(500, seed=0)[0]
        z.append((samples.mean(0) - theta[run]) / samples.std(0))
    return np.square(z).mean(0)


def main():
    data = nbody_folder()
    maps, theta = np.load(data / "maps_LH.npy"), np.loadtxt(data / "params_LH.txt")
    (maps, new), (theta, truth) = np.split(maps, [TRAINED * MAPS]), np.split(theta, [TRAINED])
    figures = {}
    for name, setting in VARIANTS.items():
        with tempfile.TemporaryDirectory() as folder:
            settings = f"{NO_SYSTEMATICS}[compression]\n{setting}"
            analysis, seconds = train(folder, maps, theta, NBODY_PRIORS, settings=settings)
            mean = analysis.posterior(new, scale=np.inf).sample(1000, seed=0).mean(1)
            figures[name] = {
                "error": error(mean, truth.repeat(MAPS, 0)),
                "coverage_passes": analysis.results["coverage"]["passes"],
                "route": analysis.results["route"],
                "seconds": seconds,
            }
            if name == "both":
                figures |= against_other_physics(analysis, data)
                figures["together_mean_z2"] = boxes_together(analysis, new, truth)
        print(name, figures[name], flush=True)
    better = min(figures[name]["error"] for name in ("statistics", "network"))
    finish(ratio=better / figures["both"]["error"], **figures)


if __name__ == "__main__":
    main()
