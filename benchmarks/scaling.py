"""A whole run on 0.5 GB of fields and on 5 GB: each pass's time, and the memory. About 20 minutes.

The fields are 256^2 in double precision, and neither file starts in the system's cache. Training
has the same few steps in both, with the network alone, so that later passes read the fields too.
A pass is a stage of the run, or the check of the fields before them. `ratio` is the most that one
grows, of those that take a second or more on 5 GB. Memory is the peak, less mapped files.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
from common import BOX, finish

import skysieve
from skysieve import running, stage

PIXELS, GIGABYTES = 256, (0.5, 5.0)


def simulate(folder, gigabytes):
    n, rng = round(gigabytes * 1e9 / (8 * PIXELS**2)), np.random.default_rng(0)
    theta = rng.uniform(0.5, 1.0, n)
    fields = np.lib.format.open_memmap(folder / "fields.npy", "w+", "f8", (n, PIXELS, PIXELS))
    for field, amp in zip(fields, theta, strict=True):
        field[:] = np.exp(amp * rng.standard_normal(field.shape, "f4"))
    fields.flush()
    del fields, field
    with (folder / "fields.npy").open() as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    np.savetxt(folder / "theta.txt", theta, header="amp")
    (folder / "analysis.toml").write_text(
        '[simulations]\nkind = "arrays"\nfields = "fields.npy"\nparameters = "theta.txt"\n'
        f"[geometry]\n{BOX}\n[priors]\namp = {{ uniform = [0.5, 1.0] }}\n"
        "[scales]\nladder = [1.0, inf]\n[training]\nsteps = 30\nbatch = 8\n"
        "[compression]\nstatistics = false\n"
    )


def anonymous_megabytes():
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(folder):
    """In a process of its own."""
    seconds, peak = {}, [0.0]

    def watch():
        while not time.sleep(0.02):
            peak[0] = max(peak[0], anonymous_megabytes())

    def timed(function, name_of):
        def call(*arguments, **options):
            start, result = time.perf_counter(), function(*arguments, **options)
            seconds[name_of(*arguments)] = time.perf_counter() - start
            return result

        return call

    threading.Thread(target=watch, daemon=True).start()
    with (
        patch.object(stage, "_update", timed(stage._update, lambda fitted, *_: fitted.name)),
        patch.object(running, "open_job", timed(running.open_job, lambda *_: "checking")),
    ):
        skysieve.run(folder / "analysis.toml", folder / "run")
    finish(seconds=seconds, megabytes=peak[0])


def main():
    found = []
    for gigabytes in GIGABYTES:
        with tempfile.TemporaryDirectory() as folder:
            simulate(Path(folder), gigabytes)
            found.append(json.loads(subprocess.check_output([sys.executable, __file__, folder])))
        print(gigabytes, found[-1], flush=True)
    small, large = (run["seconds"] for run in found)
    growth = {name: large[name] / small[name] for name in large if large[name] > 1}
    memory = [run["megabytes"] for run in found]
    finish(
        ratio=max(growth.values()),
        memory_ratio=memory[1] / memory[0],
        growth=growth,
        megabytes=memory,
        seconds=[sum(small.values()), sum(large.values())],
    )


if __name__ == "__main__":
    measure(Path(sys.argv[1])) if sys.argv[1:] else main()
