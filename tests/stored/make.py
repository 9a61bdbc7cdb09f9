"""Store a small run and a shard in the current format, with what they give.

    python tests/stored/make.py

Run it once for each new format version. The folders of released versions never change.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np

import skysieve
from skysieve.store.folder import FORMAT_VERSION

ANALYSIS = """
[simulations]
kind = "arrays"
fields = "fields.npy"
parameters = "theta.txt"
[geometry]
kind = "box"
side_mpc_h = 10.0
[priors]
amp = { uniform = [0.5, 1.5] }
[scales]
ladder = [2.0, inf]
[training]
steps = 60
[inference]
route = "likelihood"
"""
SURVEY = """
[simulations]
kind = "survey"
survey = "des-y3"
nside = 16
[simulations.shells]
spectrum = "eisenstein_hu"
n = 1
"""


def results_of(folder, x):
    analysis, shards = skysieve.load(folder / "run", device="cpu"), skysieve.Shards(folder / "sims")
    theta, mock = np.linspace(0.7, 1.3, 5)[:, None], shards.draw(1, np.random.default_rng(0))
    spectra = analysis.posterior(x, np.inf, two_point=True)
    return {
        "p_values": analysis.check(x).test_p_values,
        "together": analysis.check(x, together=True).p_values,
        "log_prob": analysis.posterior(x, 2.0).log_prob(theta),
        "log_prob_of_spectra": spectra.log_prob(theta),
        "mean": analysis.posterior(x, np.inf).sample(2000, seed=0).mean(1),
        "coverage": analysis.validation.coverage.sigmas,
        "shear": shards.signal(1)[0].lensing,
        "convergence": mock.maps[:4],
        "parameters": np.array([value for _, value in sorted(mock.parameters.items())]),
    }


def make(folder, scratch):
    rng = np.random.default_rng(0)
    amp = np.append(rng.uniform(0.5, 1.5, 110), np.ones(3))
    x = np.exp(0.5 * amp[:, None, None] * rng.standard_normal((113, 8, 8))).astype("f4")
    np.save(scratch / "fields.npy", x[:110])
    np.savetxt(scratch / "theta.txt", amp[:110], header="amp")
    (scratch / "analysis.toml").write_text(ANALYSIS)
    (scratch / "survey.toml").write_text(SURVEY)
    skysieve.run(scratch / "analysis.toml", scratch / "run")
    skysieve.ForwardModel(scratch / "survey.toml").simulate(scratch / "sims")
    for name in ("run", "sims"):
        shutil.copytree(
            scratch / name, folder / name, ignore=shutil.ignore_patterns(".*", "*.html")
        )
    np.savez(folder / "expected.npz", fields=x[110:], **results_of(folder, x[110:]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        make(Path(__file__).parent / f"format{FORMAT_VERSION}", Path(temporary))
