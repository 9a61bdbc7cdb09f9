"""Add your own test to the verdict: here, the distance to the nearest simulations.

python examples/own_test.py [OUT]
"""

import sys
from pathlib import Path

import numpy as np
from own_simulator import counts, show, write_config
from scipy.spatial import KDTree

import skysieve


class NearestNeighbours(skysieve.Test):
    """How far a field's statistics are from those of the fifth nearest training field."""

    name = "neighbours"
    columns = ("nearest neighbours",)

    def fit(self, job, files):
        files.write("training", self.statistics(self.statistics.training_set(job.simulations)))

    def load(self, files):
        self.training = files.read("training", np.ndarray)

    def scores(self, data):
        """Shape (n, n_scales, 1). skysieve turns them into p-values."""
        z, distances = self.statistics(data), []
        for cut in self.design.cuts.rungs:
            used = self.statistics.allowed(cut)  # nothing finer than the cut
            distances.append(KDTree(self.training[:, used]).query(z[:, used], k=[5])[0])
        return np.stack(distances, axis=1)


class MyRecipe(skysieve.Recipe):
    tests = (*skysieve.Recipe.tests, NearestNeighbours)


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/own_test")
    skysieve.run(write_config(folder), out=folder / "run", simulator=counts, recipe=MyRecipe)
    # Code is never stored in a run, so it is given again.
    show(skysieve.load(folder / "run", recipe=MyRecipe))
