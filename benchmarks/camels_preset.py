"""The camels-paper preset, for a few steps on stand-ins at the real 256 x 256. About 15 minutes.

    python benchmarks/camels_preset.py [OUT]

It shows that examples/camels_paper_Mtot.toml runs and writes its report. Nothing is learned in
so few.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import finish
from stand_ins import FIDUCIAL, latin_hypercube, write_set

import skysieve

EXAMPLE = Path(__file__).parents[1] / "examples" / "camels_paper_Mtot.toml"


def main():
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        data, config = Path(scratch, "CMD"), Path(scratch, EXAMPLE.name)
        for suite, slope in [("Astrid", -1.0), ("IllustrisTNG", -1.05), ("SIMBA", -1.3)]:
            design = latin_hypercube(suite, 100 if suite == "Astrid" else 2, rng)
            for name, theta in [("LH", design), ("CV", np.tile(FIDUCIAL, (2, 1)))]:
                write_set(data, suite, name, theta, rng, pixels=256, slope=slope)
        config.write_text(EXAMPLE.read_text(encoding="utf-8") + "\n[training]\nsteps = 3\n")
        start = time.perf_counter()
        analysis = skysieve.run(config, sys.argv[1] if len(sys.argv) > 1 else Path(scratch, "run"))
        finish(
            seconds=time.perf_counter() - start,
            scales=analysis.scales,
            observations=list(analysis.results["observations"]),
            figures=(analysis.path / "report.html").read_text(encoding="utf-8").count("<figure>"),
        )


if __name__ == "__main__":
    main()
