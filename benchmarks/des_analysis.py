"""The DES analysis at nside 128: coverage, Table 6, and non-linear galaxy bias. About three hours.

    python benchmarks/des_analysis.py [FOLDER [NSIDE]]

FOLDER keeps the run, of 8 GB, so that a second call resumes. With the DES data in place, the n(z)
and the footprint are the real ones. The graph network is left out: with so few cosmologies it adds
nothing (see shared_network.py). `ratio` is the least gain in the figure of merit of maps over
spectra, in the Omega_m-S_8 plane.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from common import finish
from round_trip import MASK
from survey_spectra import DES, RELEASED

import skysieve
from skysieve.checks.robustness import Shift
from skysieve.inference.summary import covariance, figure_of_merit
from skysieve.summaries.statistics_stage import Statistics
from skysieve.survey.systematics import Systematics

INF, SKIES = np.inf, 25
PROBES = {
    "lensing": {"lensing": INF, "clustering": "off"},
    "clustering": {"lensing": "off", "clustering": INF},
    "combined": INF,
}
SHOWN = ("Omega_m", "S_8", "w", "A_IA", "b_g1")


def configure(folder, nside, more=""):
    real = f'mask = "{MASK}"\n{RELEASED}' * DES.is_dir()
    (config := folder / "des.toml").write_text(
        f'[simulations]\nkind = "survey"\nsurvey = "des-y3"\nnside = {nside}\n{real}\n'
        '[simulations.shells]\nn = 1000\nspectrum = "eisenstein_hu"\nnarrow = false\n'
        "[coverage]\nsimulations = 125\n[compression]\nnetwork = false\n" + more
    )
    return config


class Mocks:
    """Of the same fiducial skies and noise, at any b_2."""

    def __init__(self, model, seed, skies=SKIES):
        self.model, self.seed = model, seed
        self.skies = [model.sky(i, seed=seed) for i in range(skies)]
        self.made = {}

    def __call__(self, b2):
        faults, observe = Systematics(quadratic_bias=b2), self.model.observe
        each = (observe(sky, None, 1, self.seed, i, faults) for i, sky in enumerate(self.skies))
        if b2 not in self.made:
            self.made[b2] = np.array([mock.maps for mocks in each for mock in mocks])
        return self.made[b2]


def draws(analysis, x, scale, names, two_point=False):
    posterior = analysis.posterior(x, scale, two_point=two_point)
    samples = posterior.sample(400, seed=0, derived=True)
    return samples[..., [[*analysis.names, "S_8"].index(name) for name in names]]


def table_6(analysis, x):
    """Medians over fiducial mocks, as the paper's is of one point."""
    rows = {}
    for probe, scale in PROBES.items():
        for name, two_point in (("spectra", True), ("maps", False)):
            theta = draws(analysis, x, scale, SHOWN, two_point)
            merits = [figure_of_merit(covariance(theta[..., [0, i]])) for i in (1, 2)]
            rows[f"{probe}, {name}"] = np.median([*100 * theta.std(1).T, *merits], 1).round(1)
    return rows


def shift(analysis, x, clean, scale):
    after, before = (draws(analysis, y, scale, SHOWN[:2]) for y in (x, clean))
    return Shift.of(after, before, np.arange(len(x)))


def detection(analysis, x):
    verdict = analysis.check(x)
    flagged = {name: 1 - own.passes.mean() for name, own in verdict.probes.items()}
    short = (verdict.trusted_scales < INF).mean(0)
    return {"overall": 1 - verdict.passes.mean(), **flagged, "cut_short": short}


def marginalised(analysis, x, clean):
    """The default posterior's shift and figure of merit, beside the merit at the robust cut."""
    kept = analysis.default_cut(x).any(1) & analysis.default_cut(clean).any(1)
    after, before = (draws(analysis, y[kept], None, SHOWN[:2]) for y in (x, clean))
    found = Shift.of(after, before, np.arange(kept.sum()))
    figures = {"answered": kept.mean(), "shift": [found.sigmas, found.error]}
    figures["merit"] = np.median(figure_of_merit(covariance(before)))
    if analysis.robustness:
        cut = {name: k or "off" for name, k in zip(PROBES, analysis.robustness.cut, strict=False)}
        at_cut = draws(analysis, clean, cut, SHOWN[:2])
        figures["merit_of_the_cut"] = np.median(figure_of_merit(covariance(at_cut)))
    return figures


def nonlinear_bias(analysis, mocks, others):
    """At the strengths that give each shift. The cut that `mocks` choose is tried on `others`."""
    clean, b2, found = mocks(0.0), 0.25, {}
    measured = shift(analysis, mocks(b2), clean, INF)
    for sigmas in (1, 3):
        for _ in range(4):
            if abs(measured.sigmas / sigmas - 1) > 0.07:
                b2 = round(min(20, b2 * np.clip(sigmas / (measured.sigmas + 1e-9), 0.25, 4)), 3)
                measured = shift(analysis, mocks(b2), clean, INF)
        found[sigmas] = {"b2": b2, "shift": [measured.sigmas, measured.error]}
        print(sigmas, found[sigmas], flush=True)
    search = analysis.search({"b2": (mocks(b2)[:16], clean[:16])})
    cut = {name: k or "off" for name, k in zip(PROBES, search.cut, strict=False)}
    left = shift(analysis, others(b2), others(0.0), cut)
    found[3] |= {"cut": cut, "shift_there": [left.sigmas, left.error]}
    return found | {0: {"b2": 0.0}}


def main(folder, nside):
    # The same mocks are looked at many times, and measuring them is the slow part.
    measured, measure = {}, Statistics.__call__

    def remembered(self, data):
        if data.simulated or self in data.computed:
            return measure(self, data)
        if (key := (data.fields.verify(), data.rows.tobytes())) not in measured:
            measured[key] = measure(self, data)
        return data.once(self, lambda: measured[key])

    Statistics.__call__ = remembered
    folder.mkdir(exist_ok=True)
    analysis = skysieve.run(config := configure(folder, nside), folder / "run")
    model, results = skysieve.ForwardModel(config), analysis.results
    parts = {"combined": results} | results["probes"]
    tested = {
        name: {
            "coverage_p": part["coverage"]["p_value"],
            "passes": part["coverage"]["passes"],
            "n_mocks": part["coverage"]["n_mocks"],
            "gain": part["two_point"]["gain"],
            "baseline_coverage_p": part["two_point"]["baseline_coverage"]["p_value"],
        }
        for name, part in parts.items()
    }
    print(tested, flush=True)
    mocks = Mocks(model, 1)
    print(table := table_6(analysis, mocks(0.0)), flush=True)
    print(bias := nonlinear_bias(analysis, mocks, Mocks(model, 2, 4)), flush=True)
    for row in bias.values():
        row["detected"] = detection(analysis, mocks(row["b2"]))
    bias[3]["default"] = marginalised(analysis, mocks(bias[3]["b2"]), mocks(0.0))
    print(bias, flush=True)
    known = f'[contaminations]\nb2 = {{ mock = "nonlinear_bias={bias[3]["b2"]}" }}'
    analysis = skysieve.run(configure(folder, nside, known), folder / "run")
    for row in bias.values():
        row["detected_if_listed"] = detection(analysis, mocks(row["b2"]))
    bias[3]["default_if_listed"] = marginalised(analysis, mocks(bias[3]["b2"]), mocks(0.0))
    finish(
        ratio=min(min(row["gain"]) for row in tested.values()),
        real_files=DES.is_dir(),
        held_out=tested,
        leak_sigmas=results["mask_leak_sigmas"],
        table_6=table,
        nonlinear_bias=bias,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path([*sys.argv[1:], scratch][0]), int([*sys.argv[2:], 128][0]))
