"""What the filters for synthetic faults add to the verdict, on other kinds. About 8 minutes.

    python benchmarks/held_out_faults.py [N-BODY FOLDER]

The baseline is the same run's verdict without that test, which is release 0.1.0's. Each fault's
amplitude is set so that the baseline detects about a quarter of some other fields. Both verdicts
are held to 5% false alarms on the faithful fields. `ratio` is the mean detection rate over the
baseline's.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import exact_field
import faults
import numpy as np
from common import NBODY_PRIORS, finish, nbody_folder, train
from scipy import stats

from skysieve.checks.goodness import SYNTHETIC
from skysieve.simulations.observations import observe

PLAIN = "[systematics]\nbuiltin = false\n[validation]\ntwo_point = false\n"


def verdicts(analysis, x):
    """The overall scores and p-values, each (2, n): ours, and the baseline's, in one fold."""
    calibrator = analysis._model.calibrator
    ours, kept = calibrator.calibration, np.not_equal(calibrator.columns, SYNTHETIC)
    old = replace(
        ours, **{key: getattr(ours, key)[..., kept] for key in ("centre", "spread", "null")}
    )
    scores = calibrator.scores(observe(calibrator.design, x).data)
    pairs = (ours, scores), (old, scores[..., kept])
    p = [c.verdict(s, analysis.scales, [""] * s.shape[2]).p_value for c, s in pairs]
    return np.array([c.overall(s) for c, s in pairs]), np.array(p)


def measure(analysis, others, x, with_band_excess, rng):
    clean, p = verdicts(analysis, x)
    thresholds, table = np.quantile(clean, 0.95, axis=1)[:, None], {}
    for name, fault in faults.HELD_OUT.items():
        low, high = 0.05, 20.0
        for _ in range(6):
            a = np.sqrt(low * high)
            rate = np.mean(verdicts(analysis, fault(others, a, rng))[0][1] > thresholds[1])
            low, high = (a, high) if rate < 0.25 else (low, a)
        found = verdicts(analysis, fault(x, np.sqrt(low * high), rng))[0]
        table[name] = (found > thresholds).mean(1).round(3)
        print(name, table[name], flush=True)
    excess = verdicts(analysis, with_band_excess)[1]
    return {
        "rates": table,
        "mean_rates": np.mean(list(table.values()), 0),
        "false_alarms": (p <= 0.05).mean(1),
        "band_excess_auroc": stats.mannwhitneyu(p, excess, axis=1).statistic / len(x) ** 2,
    }


def main():
    rng, data, figures = np.random.default_rng([0, 6]), nbody_folder(required=False), {}
    with tempfile.TemporaryDirectory() as folder:
        theta, x = exact_field.simulate(4000, rng)
        settings = f"{PLAIN}[scales]\nladder = {exact_field.LADDER}"
        run = Path(folder, "exact"), x.astype("f4"), theta, exact_field.PRIORS
        analysis, (truth, x) = train(*run, settings=settings)[0], exact_field.simulate(1000, rng)
        y = faults.band_excess(np.sinh(np.arcsinh(x) - truth[:, 2, None, None]), rng)
        excess = np.sinh(np.arcsinh(y) + truth[:, 2, None, None])
        figures["exact"] = measure(analysis, exact_field.simulate(80, rng)[1], x, excess, rng)
        if data:
            maps, theta = np.load(data / "maps_LH.npy"), np.loadtxt(data / "params_LH.txt")
            run = Path(folder, "nbody"), maps[360:], theta[60:], NBODY_PRIORS
            analysis, x = train(*run, settings=PLAIN)[0], maps[:360].astype(float)
            others = maps[360:][analysis._model.calibrator.held_out.rows[::5]].astype(float)
            excess = np.exp(faults.band_excess(np.log(x), rng))
            figures["nbody"] = measure(analysis, others, x, excess, rng)
    ours, baseline = np.mean([part["mean_rates"] for part in figures.values()], 0)
    finish(ratio=ours / baseline, **figures)


if __name__ == "__main__":
    main()
