"""examples/des_y3_cosmogrid.toml for three steps at nside 512, on stand-in files. About 5 minutes.

    python benchmarks/des_preset.py [NSIDE]

Two cosmologies in CosmoGrid's layout become shards and mocks, and the paper's network trains on
them. A whole run needs 100, so the later stages are left to the tests. Nothing is learned.
"""

import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
from common import finish

from skysieve.config.analysis import read_config
from skysieve.summaries import vmim
from skysieve.pipeline.hybrid import Hybrid
from skysieve.pipeline.inputs import design_of
from skysieve.simulations.design import UserParts
from skysieve.recipes.job import open_source
from skysieve.simulations.split import Split
from skysieve.store.run_folder import RunFolder

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))


def main(folder, nside):
    import surveys

    with patch.object(surveys, "BENCHMARKS", {}):
        surveys.write_cosmogrid(folder / "CosmoGrid", "v11", nside, runs=1)
    text = (ROOT / "examples/des_y3_cosmogrid.toml").read_text().replace("= 512", f"= {nside}")
    (folder / "a.toml").write_text(
        text.replace("skies = 20", "skies = 1").replace("ws = 5", "ws = 1")
    )
    start, config = time.perf_counter(), read_config(folder / "a.toml")
    source, rng = open_source(config, folder), np.random.default_rng(0)
    design, fields = design_of(config, source, UserParts()), source.fields(RunFolder(folder / "run"))
    trained, rows = Hybrid(design, 0, UserParts(), np.empty(0)), np.arange(len(fields))
    features, network = trained.features, trained.model.compressor.network
    features.statistics.fit(fields, rows[:2], rng)
    network.batch, u = 4, design.prior.standardise(source.parameters[:, : len(design.priors)])
    projected = np.zeros((len(rows), 1, features.projection.width), "f4")
    split = Split(rows[:4], rows[4:6], rows[6:])
    examples = vmim.Examples(features, fields, projected, u, np.ones(len(u)), source.ids, split)
    history = vmim.train(trained.model, examples, 3, 0, folder / "checkpoints")["network"]
    finish(
        parameters=design.prior.names,
        weights=sum(weight.numel() for weight in network.parameters()),
        nodes=network.padding.nodes,
        beams_arcmin=(60 * np.degrees(design.geometry["beams"])).round(1),
        losses=history[-1, 1:],
        seconds=time.perf_counter() - start,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), int([*sys.argv[1:], 512][0]))
