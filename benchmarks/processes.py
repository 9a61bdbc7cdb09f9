"""Two training processes against one, on the exact field with the network alone. About 6 minutes.

It gives the error of the posterior means of 400 new fields: for one process with four seeds, and
for two under torchrun and under srun's variables. `ratio` is how far the worse of those two lies
from one process with its seed, in units of the scatter between the seeds.
"""

import tempfile
from pathlib import Path

import exact_field
import launchers
import numpy as np
from common import finish, train

import skysieve

SETTINGS = """[scales]\nladder = [inf]\n[compression]\nstatistics = false
[training]\nsteps = 600\n[validation]\ntwo_point = false"""


def main(folder):
    theta, x = exact_field.simulate(1000, np.random.default_rng(0))
    truth, new = exact_field.simulate(400, np.random.default_rng(1))

    def error(analysis):
        return exact_field.error(analysis.posterior(new, np.inf).sample(200, seed=0).mean(1), truth)

    one = [
        error(
            train(folder / str(seed), x, theta, exact_field.PRIORS, settings=SETTINGS, seed=seed)[0]
        )
        for seed in range(4)
    ]
    run = ("-m", "skysieve", "run")
    first = launchers.torchrun(*run, folder / "0/analysis.toml", "--out", folder / "torchrun")
    first.check_returncode()
    assert launchers.srun(*run, folder / "1/analysis.toml", "--out", folder / "srun") == [0, 0]
    two = [error(skysieve.load(folder / name)) for name in ("torchrun", "srun")]
    finish(ratio=np.abs(np.subtract(two, one[:2])).max() / np.std(one, ddof=1), one=one, two=two)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
