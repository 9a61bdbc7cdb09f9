"""Your own compressor: here, MOPED (Heavens, Jimenez & Lahav 2000) on the fixed statistics.

python examples/own_compressor.py [OUT]
"""

import sys
from pathlib import Path

import numpy as np
from own_simulator import counts, show, write_config

import skysieve


class Moped(skysieve.Compressor):
    """One summary for each parameter, from the model z = mean + u @ slopes + Gaussian noise."""

    @property
    def size(self):
        return len(self.design.priors)

    def fit(self, job, files):
        data = self.statistics.training_set(job.simulations)
        z = self.statistics(data)
        u = self.design.frame.standardise(job.simulations.theta[data.rows])
        x = np.column_stack([np.ones(len(u)), u])
        fit = np.linalg.lstsq(x, z)[0]
        covariance = np.cov((z - x @ fit).T)
        # Shrinkage: with many statistics for each simulation, the plain inverse would overfit.
        covariance += np.diag(z.shape[1] / len(z) * covariance.diagonal() + 1e-3)
        files.write("model", [fit[0], fit[1:], covariance])

    def load(self, files):
        self.mean, self.slopes, self.covariance = files.read("model", list[np.ndarray])

    def compress(self, data, cuts):
        """Summaries (n, n_cuts, size), each field's at its own `cuts` (n, n_cuts, n_probes)."""
        z, allowed = self.statistics(data) - self.mean, self.statistics.allowed(cuts)
        t = np.zeros((*cuts.shape[:2], self.size))
        for used in np.unique(np.concatenate(allowed), axis=0):  # nothing finer than the cut
            slopes, covariance = self.slopes[:, used], self.covariance[np.ix_(used, used)]
            weights = np.linalg.solve(covariance, slopes.T)
            # Over the Fisher matrix, with the prior's, the summaries estimate the parameters u.
            weights = weights @ np.linalg.inv(slopes @ weights + np.eye(self.size))
            field, cut = np.nonzero((allowed == used).all(2))
            t[field, cut] = z[field][:, used] @ weights
        return t


class MyRecipe(skysieve.Recipe):
    compressor = Moped


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/own_compressor")
    skysieve.run(write_config(folder), out=folder / "run", simulator=counts, recipe=MyRecipe)
    # Code is never stored in a run, so it is given again.
    show(skysieve.load(folder / "run", recipe=MyRecipe))
