"""The verdict's false alarms, power, location, and fields together. About 10 minutes.

    python benchmarks/detection.py [N-BODY FOLDER]

Beside the overall p-value stand two baselines, each given the uncut field alone, so that they pay
nothing for looking at many scales: the CAMELS paper's test, which is the evidence of this run's
summaries, and a chi-squared on band powers. Errors resample whole simulations. `ratio` is the
least, over the faults, of our AUROC over the better baseline's.
"""

import tempfile
from pathlib import Path

import exact_field
import faults
import numpy as np
from common import NBODY_PRIORS, finish, nbody_folder, train, train_on_exact_field
from scipy import stats
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

METHODS = ("ours", "paper's test", "chi-squared")


def band_powers(x):
    band = np.digitize(exact_field.Q, np.linspace(0.03**0.5, 2.4**0.5, 15)[1:-1] ** 2).ravel()
    power = np.abs(np.fft.fft2(x)).reshape(len(x), -1) ** 2 * (exact_field.Q.ravel() > 0)
    return np.log(power @ (band[:, None] == np.unique(band[1:])))


class Contestants:
    """P-values (n, 3) of the three methods. The chi-squared's are ranks among `faithful` maps."""

    def __init__(self, analysis, training, faithful):
        self.analysis = analysis
        cubic = StandardScaler(), PolynomialFeatures(3), LinearRegression()
        inferred, powers = self.infer(training), band_powers(training)
        self.model = make_pipeline(*cubic).fit(inferred, powers)
        self.precision = np.linalg.inv(np.cov((powers - self.model.predict(inferred)).T))
        self.null = np.sort(self.chi2(faithful))

    def infer(self, x):
        return self.analysis.posterior(x, scale=np.inf).sample(200, seed=0).mean(1)

    def chi2(self, x):
        r = band_powers(x) - self.model.predict(self.infer(x))
        return (r @ self.precision * r).sum(1)

    def __call__(self, x):
        verdict = self.analysis.check(x)
        above = len(self.null) - np.searchsorted(self.null, self.chi2(x))
        evidence = verdict.test_p_values[:, -1, verdict.tests.index("evidence")]
        return np.column_stack([verdict.p_value, evidence, (1 + above) / (1 + len(self.null))])


def compare(clean, faulty, per_simulation, rng):
    """AUROC and detection rate of each method, from twins' p-values (n, 3), with errors."""

    def measure(rows):
        auroc = stats.mannwhitneyu(clean[rows], faulty[rows]).statistic / len(rows) ** 2
        return np.array([auroc, (faulty[rows] <= 0.05).mean(0)])

    groups = np.arange(len(clean)).reshape(-1, per_simulation)
    value = measure(groups.ravel())
    replicas = np.array([measure(rng.choice(groups, len(groups)).ravel()) for _ in range(200)])
    rival = 1 + value[0, 1:].argmax()
    slack = max(0.03, 2 * (replicas[:, 0, 0] - replicas[:, 0, rival]).std())
    return {
        "auroc": value[0].round(3),
        "auroc_error": replicas[:, 0].std(0).round(3),
        "rate": value[1].round(3),
        "rate_error": replicas[:, 1].std(0).round(3),
        "keeps_up": value[0, 0] >= value[0, rival] - slack,
    }


def show(title, table):
    print(f"\n| {title} | {' | '.join(METHODS)} |\n|---|---|---|---|")
    for name, row in table.items():
        cells = [
            f"{auroc:.2f} ± {error:.2f} ({100 * rate:.0f} ± {100 * more:.0f}%)"
            for auroc, error, rate, more in zip(*list(row.values())[:4], strict=True)
        ]
        print(
            f"| {name}{'' if row['keeps_up'] else ' (behind)'} | {' | '.join(cells)} |", flush=True
        )


def uniformity(p, calibration):
    """A two-sample test, since p-values that share a calibration set share its scatter."""
    return stats.ks_2samp(
        p, np.arange(1, calibration + 1) / (calibration + 1), method="asymp"
    ).pvalue


def universes(analysis, rng, count=100, size=30):
    """Faithful universes of `size` fields: their p-values, and their posteriors' z."""
    p, z = [], []
    for truth in rng.uniform(exact_field.LOW, exact_field.HIGH, (count, 3)):
        x = exact_field.fields(np.tile(truth, (size, 1)), rng)
        p.append(analysis.check(x, together=True).p_value[0])
        samples = analysis.posterior(x, scale=np.inf, together=True).sample(500, seed=0)[0]
        z.append((samples.mean(0) - truth) / samples.std(0))
    return {"false_alarms": np.mean(np.array(p) <= 0.05), "mean_z2": np.square(z).mean(0)}


def on_the_exact_field(folder, rng):
    analysis, _ = train_on_exact_field(folder)
    theta, x = exact_field.simulate(1000, rng)
    skew = theta[:, 2, None, None]
    contestants = Contestants(analysis, *(exact_field.simulate(n, rng)[1] for n in (2000, 400)))
    shifts = (lambda x: np.sinh(np.arcsinh(x) - skew)), (lambda y: np.sinh(np.arcsinh(y) + skew))
    clean, planted = contestants(x), faults.planted(x, *shifts, 0.25, rng)
    table = {name: compare(clean, contestants(f), 1, rng) for name, f in planted.items()}
    show("exact field", table)
    located = {}
    for k in analysis.scales[:-1]:
        doubled = faults.scale_power(x[:300], np.where(k < exact_field.Q, 4, 1))
        located[f"{k:g}"] = np.mean(analysis.check(doubled).trusted_scale == k)
    return {
        "power": table,
        "false_alarms": np.mean(clean[:, 0] <= 0.05),
        "uniformity": uniformity(clean[:, 0], len(analysis.calibration_rows)),
        "least_p_value": clean[:, 0].min(),
        "located": located,
        "universes_of_30": universes(analysis, rng),
    }


def on_nbody_maps(folder, data, rng):
    maps, theta = np.load(data / "maps_LH.npy"), np.loadtxt(data / "params_LH.txt")
    analysis, _ = train(folder, maps, theta, NBODY_PRIORS, settings="[coverage]\nsimulations = 84")
    x = maps[analysis.calibration_rows].astype(float)
    contestants = Contestants(analysis, np.delete(maps, analysis.calibration_rows, 0), x)
    clean, planted = contestants(x), faults.planted(x, np.log, np.exp, 0.05, rng)
    table = {name: compare(clean, contestants(f), 6, rng) for name, f in planted.items()}
    suites = {"standard": "CV", "f(R)": "CV_fR", "2LPT": "CV_2LPT"}
    suites = {name: np.load(data / f"maps_{ending}.npy") for name, ending in suites.items()}
    standard = contestants(suites["standard"])
    table |= {n: compare(standard, contestants(suites[n]), 6, rng) for n in ("f(R)", "2LPT")}
    show("N-body", table)
    # f(R) imitates these, so a test that tells them from the standard maps sees only sigma_8.
    Omega_m, sigma_8 = theta[analysis.calibration_rows // 6].T
    alike = clean[(sigma_8 > 0.85) & (np.abs(Omega_m - 0.33) < 0.1)]
    control = stats.mannwhitneyu(standard, alike).statistic / (len(standard) * len(alike))
    boxes = np.concatenate([x, suites["standard"]]).reshape(-1, 6, 64, 64)
    p = np.array([analysis.check(box, together=True).p_value[0] for box in boxes])
    return {
        "power": table,
        "auroc_of_faithful_maps_with_high_sigma_8": control,
        "together": {n: analysis.check(f, together=True).p_value[0] for n, f in suites.items()},
        "uniformity_of_held_out_boxes": uniformity(p[:-20], len(x) // 6),
        "uniformity_of_20_new_boxes": uniformity(p[-20:], len(x) // 6),
    }


def main():
    rng, data = np.random.default_rng([0, 2]), nbody_folder(required=False)
    with tempfile.TemporaryDirectory() as folder:
        figures = {"exact": on_the_exact_field(Path(folder, "exact"), rng)}
        if data:
            figures["nbody"] = on_nbody_maps(Path(folder, "nbody"), data, rng)
    aurocs = [row["auroc"] for part in figures.values() for row in part["power"].values()]
    finish(ratio=min(auroc[0] / auroc[1:].max() for auroc in aurocs), **figures)


if __name__ == "__main__":
    main()
