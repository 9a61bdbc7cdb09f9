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
from skysieve.checks.validation import Mocks
from skysieve.config.analysis import parse_config, read_config
from skysieve.recipes.job import open_source
from skysieve.store.run_folder import RunFolder


def main(folder):
    if not (folder / "run").exists():
        skysieve.run(configure(folder, 128), folder / "run")
    trained, config = skysieve.load(folder / "run")._trained, read_config(folder / "des.toml")
    settings = {"seed": 2, "simulations": config.simulations.model_dump(exclude_unset=True)}
    settings["simulations"]["shells"]["n"] = 125
    source = open_source(parse_config(settings, folder), folder)
    with RunFolder(folder / "new").locked() as new:
        measured = trained.measure(source.fields(new))
    rows, theta = np.arange(len(source.ids)), source.parameters[:, : len(source.inferred)]
    mocks, figures = Mocks(rows, theta, np.ones(len(rows)), source.ids), {}
    for name, scale in PROBES.items():
        cuts = trained.cuts.rungs if name == "combined" else trained.cuts.parse(scale)[None]
        t = trained.summaries(measured.fields, rows, measured.projected, cuts).unbind(1)
        each = [trained.posterior(x, np.tile(c, (len(x), 1))) for x, c in zip(t, cuts, strict=True)]
        found = trained.try_out(each, mocks, cuts.max(1), None).coverage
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
