"""examples/des_y3_cosmogrid.toml for three steps at nside 512, on stand-in files. About 5 minutes.

    python benchmarks/des_preset.py [NSIDE]

Two cosmologies in CosmoGrid's layout become shards and mocks, and the paper's network trains on
them. A whole run needs 100, so the later stages are left to the tests. Nothing is learned.
"""

import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
from common import finish

from skysieve import FieldSet, Job, StageFiles
from skysieve.config.reading import read_config
from skysieve.recipes.des_paper import DesPaperOnTheSphere
from skysieve.recipes.job import _design, open_source
from skysieve.simulations.design import UserParts
from skysieve.simulations.split import Split
from skysieve.store.run_folder import RunFolder

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))


def unweighted(source, fields):
    """In place of `Simulations`, which cannot weigh or split so few."""
    rows = np.arange(len(fields))
    return SimpleNamespace(
        fields=fields,
        theta=source.parameters[:, : len(source.inferred)],
        flat_weights=np.ones(len(rows)),
        split=Split(rows[:4], rows[4:6], rows[6:]),
        take=lambda rows: FieldSet(fields, rows, simulated=True),
    )


def main(folder, nside):
    import surveys

    with patch.object(surveys, "BENCHMARKS", {}):
        surveys.write_cosmogrid(folder / "CosmoGrid", "v11", nside, runs=1)
    text = (ROOT / "examples/des_y3_cosmogrid.toml").read_text().replace("= 512", f"= {nside}")
    text = text.replace("skies = 20", "skies = 1").replace("ws = 5", "ws = 1")
    (folder / "a.toml").write_text(text + "\n[training]\nsteps = 3\nbatch = 4\n")
    start, config = time.perf_counter(), read_config(folder / "a.toml")
    source, recipe = open_source(config, folder), DesPaperOnTheSphere()
    recipe.prepare(source, config)
    design = recipe.design(_design(config, source, UserParts()))
    fields = source.fields(RunFolder(folder / "run"))
    compressor = recipe.build(design).estimator.compressor
    linear, network = compressor.linear, compressor.network
    compressor.statistics.fixed.fit(fields, np.arange(2), np.random.default_rng(0))
    linear.stored = np.zeros((len(fields), 1, linear.width), "f4")  # the network ignores these
    job = Job(config, unweighted(source, fields), {}, {})
    history = compressor.train(job, StageFiles(folder))["network"]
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
