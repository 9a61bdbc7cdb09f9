"""Coverage of des_analysis.py's run on 1000 mocks of 125 new cosmologies. About 7 minutes more.

    python benchmarks/des_new_skies.py [FOLDER]

FOLDER is that script's, and the run is made if it is not there. The new mocks share no random
number with the run's, so they tell a fault of the model from a chance of its held-out set.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from common import finish
from des_analysis import PROBES, configure

import skysieve
from skysieve.checks.calibrator import HeldOut
from skysieve.checks.validation import try_coverage
from skysieve.config.reading import parse_config, read_config
from skysieve.recipes.job import open_source
from skysieve.store.run_folder import RunFolder

COSMOLOGIES = 125


def main(folder):
    if not (folder / "run").exists():
        skysieve.run(configure(folder, 128), folder / "run")
    estimator = skysieve.load(folder / "run")._model.estimator
    design, config = estimator.design, read_config(folder / "des.toml")
    settings = {"seed": 2, "simulations": config.simulations.model_dump(exclude_unset=True)}
    settings["simulations"]["shells"]["n"] = COSMOLOGIES
    source = open_source(parse_config(settings, folder), folder)
    with RunFolder(folder / "new").locked() as new:
        data = skysieve.FieldSet.of(source.fields(new))
        summaries = estimator.compressor.at_rungs(data)
    theta, figures = source.parameters[:, : len(source.inferred)], {}
    mocks = HeldOut(data.rows, summaries, theta, np.ones(len(data)), source.ids)
    for name, scale in PROBES.items():
        cuts = design.cuts.rungs if name == "combined" else design.cuts.parse(scale)[None]
        each = [
            estimator.posterior(t, np.tile(cut, (len(t), 1)), design.prior)
            for t, cut in zip(estimator.compressor(data, cuts).swapaxes(0, 1), cuts, strict=True)
        ]
        found = try_coverage(estimator, each, mocks, cuts.max(1), None).coverage
        figures[name] = {
            "p": found.p_value,
            "passes": found.passes,
            "sigmas": found.sigmas.round(1),
        }
        print(name, figures[name], flush=True)
    finish(**figures)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path([*sys.argv[1:], scratch][0]))
