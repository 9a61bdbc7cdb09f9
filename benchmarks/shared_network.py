"""One training for every cut, against one for each of three cuts. About 40 minutes.

    python benchmarks/shared_network.py [RUN]

RUN is that of examples/des_y3_small.toml, which is made if it is not there. For each cut, the
compressor and the likelihood are trained again on that cut alone. The graph network, which adds
nothing to the shared run, is tried again for the uncut maps only. `ratio` is the least, over the
cuts, of the shared network's median figure of merit over theirs, on 250 held-out mocks.
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
from common import finish

import skysieve
from skysieve.config.analysis import read_config
from skysieve.pipeline.hybrid import Hybrid
from skysieve.pipeline.hybrid_stages import HybridStages
from skysieve.pipeline.inputs import Inputs
from skysieve.pipeline.likelihood_stages import LikelihoodStages
from skysieve.simulations.design import UserParts
from skysieve.store.run_folder import RunFolder

EXAMPLE = Path(__file__).parents[1] / "examples" / "des_y3_small.toml"
CUTS = {"both, uncut": [np.inf] * 2, "clustering at 64": [np.inf, 64], "lensing at 128": [128, 0]}


def trained_alone(inputs, fields, shared, cut, folder):
    """With the shared run's fixed statistics and their regressions, which hold for every cut."""
    trained = Hybrid(
        replace(inputs.design, network=bool(np.isinf(cut).all())),
        inputs.config.seed,
        UserParts(),
        np.empty(0),
    )
    for stage in ("statistics", "projection"):
        trained.load(stage, shared.folders[stage])
    with (
        patch.object(trained.cuts, "draw", lambda n, rng: np.tile(cut, (n, 1))),
        patch.object(type(trained.likelihoods), "shares", False),  # neither is used here
        patch.object(LikelihoodStages, "_bits_lost", lambda *arguments: None),
    ):
        stages = HybridStages(inputs, RunFolder(folder), trained, fields)
        compressor = stages.stage(stages.compressor)
        LikelihoodStages(inputs, stages.folder, trained, fields).update(compressor, "likelihood")
    return trained


def main(run):
    config = read_config(EXAMPLE).model_copy(update={"observations": {}, "contaminations": {}})
    analysis = skysieve.load(run) if (run / "report.html").exists() else skysieve.run(EXAMPLE, run)
    inputs, shared = Inputs.open(config, EXAMPLE.parent, UserParts()), analysis._trained
    inputs = replace(inputs, design=replace(inputs.design, baseline=False))
    fields, mocks, figures = inputs.source.fields(RunFolder(run)), shared.mocks.from_prior(250), {}
    rows = shared.held_out.rows[mocks.index]
    for name, cut in CUTS.items():
        with tempfile.TemporaryDirectory() as folder:
            alone, tested = trained_alone(inputs, fields, shared, np.array(cut), Path(folder)), []
            for model in (shared, alone):
                t = model.simulated(fields, rows, np.array([cut]))[:, 0]
                posterior = model.posterior(t, np.tile(cut, (len(rows), 1)))
                tested.append(model.try_out([posterior], mocks, np.zeros(1), None))
        merits = [np.nanmedian(one.widths.merit) for one in tested]
        figures[name] = {
            "ratio": merits[0] / merits[1],
            "merits": merits,
            "bits": [one.coverage.information_bits[0] for one in tested],
            "coverage_p": [one.coverage.p_value for one in tested],
        }
        print(name, figures[name], flush=True)
    finish(ratio=min(row["ratio"] for row in figures.values()), **figures)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path([*sys.argv[1:], f"{scratch}/run"][0]))
