"""The demo under several seeds, each with its own simulations and skies. About 2 minutes a seed."""

import sys
import tempfile
import time
from pathlib import Path

from common import finish

import skysieve
from skysieve.pipeline.examples import prepare_demo


def main(seeds):
    rows = []
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            results = skysieve.run(prepare_demo(Path(folder), seed), out=folder).results
            trusted = {name: o["trusted_scale"] for name, o in results["observations"].items()}
            seconds = round(time.perf_counter() - start)
            rows.append({"seconds": seconds, "coverage": results["coverage"]["passes"], **trusted})
            print(seed, rows[-1], flush=True)
    as_planned = [
        row["coverage"] and row["faithful"] == "inf" and row["baryons"] not in (0, "inf")
        for row in rows
    ]
    finish(seeds=seeds, as_planned=sum(as_planned), runs=rows)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 4)
