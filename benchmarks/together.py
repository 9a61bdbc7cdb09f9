"""False alarms of the approximate verdict on fields together. About 5 minutes.

Each run meets faithful universes of 30 and of 300 independent fields.
The verdict needs no trained density, so the runs are short.
"""

import tempfile
from pathlib import Path

import numpy as np
from calibration import GEOMETRIES, MASK, UNIT, box, curved, patch, sphere
from common import NO_SYSTEMATICS, VECTOR, finish, train

UNIVERSES = {30: 200, 300: 60}
SHORT = NO_SYSTEMATICS + "[compression]\nnetwork = false\n[training]\nsteps = 10"
RUNS = [(curved, 300), (curved, 3000), (box, 300), (box, 2000), (patch, 1000), (sphere, 1000)]


def rates(analysis, problem, rng):
    """The share of universes that fail, by their number of fields."""
    found = {}
    for size, count in UNIVERSES.items():
        truths = rng.uniform(-1, 1, (count, 3))
        universes = (problem(np.tile(theta, (size, 1)), rng) for theta in truths)
        found[size] = 1 - np.mean([analysis.check(x, together=True).passes for x in universes])
    return found


def main():
    figures = {}
    for seed, (problem, n) in enumerate(RUNS):
        rng, name = np.random.default_rng([15, seed]), f"{problem.__name__}, {n}"
        theta, geometry = rng.uniform(-1, 1, (n, 3)), GEOMETRIES.get(problem, VECTOR)
        with tempfile.TemporaryDirectory() as folder:
            np.save(Path(folder, "mask.npy"), MASK)
            analysis, _ = train(folder, problem(theta, rng), theta, UNIT, geometry, SHORT)
            figures[name] = rates(analysis, problem, rng)
        print(name, figures[name], flush=True)
    false_alarms = [rate for run in figures.values() for rate in run.values()]
    finish(false_alarms=np.mean(false_alarms), most_false_alarms=max(false_alarms), **figures)


if __name__ == "__main__":
    main()
