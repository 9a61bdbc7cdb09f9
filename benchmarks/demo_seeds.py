"""The demo under several seeds, each with its own simulations and skies. About 5 minutes a seed."""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import finish

import skysieve
from skysieve.examples import prepare_demo


def demo(folder, seed):
    start = time.perf_counter()
    analysis = skysieve.run(prepare_demo(folder, seed), out=folder)
    seconds, results = round(time.perf_counter() - start), analysis.results
    twins = [folder / "inputs" / f"{name}_mocks.npy" for name in ("baryons", "faithful")]
    every_cut, found = analysis.search({"baryons": twins}, exhaustive=True), analysis.robustness
    (baryons,) = found.contaminations
    return {
        "seconds": seconds,
        "coverage": results["coverage"]["passes"],
        "procedure": results["procedure"]["coverage"]["passes"],
        **{name: o["trusted_scale"] for name, o in results["observations"].items()},
        "robust_cut": found.cut.item(),
        "with_systematics": results["systematics"]["procedure"]["coverage"]["passes"],
        "default_cut": results["observations"]["baryons"]["cut_name"],
        "explanation": (results["observations"]["baryons"]["diagnosis"] or {}).get("explanation"),
        "as_trying_every_cut": np.array_equal(found.cut, every_cut.cut),
        "shifts": [round(shift.sigmas, 2) for shift in baryons.shifts],
        "detected": baryons.detected.round(2),
    }


def main(seeds):
    rows = []
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as folder:
            rows.append(demo(Path(folder), seed))
        print(seed, rows[-1], flush=True)
    as_planned = [
        row["coverage"] and row["faithful"] == "inf" and row["baryons"] not in (0, "inf")
        for row in rows
    ]
    finish(seeds=seeds, as_planned=sum(as_planned), runs=rows)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 4)
