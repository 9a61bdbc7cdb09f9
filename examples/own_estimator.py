"""Your own posterior estimator: here, a Gaussian likelihood with a quadratic mean.

python examples/own_estimator.py [OUT]
"""

import sys
from itertools import product
from pathlib import Path

import numpy as np
from own_simulator import counts, show, write_config

import skysieve


class GaussianLikelihood(skysieve.PosteriorEstimator):
    """The compressor's estimates s are normal, about a quadratic in the parameters."""

    takes_other_priors = True  # a likelihood does not depend on the prior

    def terms(self, theta):
        """1, the parameters (n, d), and their products."""
        x = np.column_stack([np.ones(len(theta)), self.design.frame.standardise(theta)])
        i, j = np.triu_indices(x.shape[1])
        return x[:, i] * x[:, j]

    def fit(self, job, files):
        # Each cut has its own likelihood. A probe is off (0), or cut at a rung of the ladder.
        ladder, probes = self.design.cuts.ladder, self.design.cuts.probes
        cuts = np.array([cut for cut in product([0, *ladder], repeat=len(probes)) if any(cut)])
        # The compressor was not trained on these. A good covariance needs a few hundred.
        data = job.simulations.validation
        x = self.terms(job.simulations.theta[data.rows])
        s = self.compressor(data, cuts)[..., : len(self.design.priors)].swapaxes(0, 1)
        slopes = np.linalg.pinv(x) @ s
        residuals = s - x @ slopes
        covariance = residuals.swapaxes(1, 2) @ residuals / (len(x) - x.shape[1])
        files.write("fit", [cuts, slopes, np.linalg.inv(covariance)])

    def load(self, files):
        self.cuts, self.slopes, self.precision = files.read("fit", list[np.ndarray])

    def posterior(self, t, cut, prior):
        matches = (cut[:, None] == self.cuts).all(2)
        if not matches.any(1).all():
            raise skysieve.InputError("This likelihood was fitted at the ladder's scales alone.")
        fits, s = matches.argmax(1), t[:, : len(prior.names)]

        def log_likelihood(rows, u):
            """For the fields in `rows` (m,), each at a point of u (m, d), which `prior` scales."""
            fit = fits[rows]
            r = s[rows] - np.einsum("mk,mkd->md", self.terms(prior.physical(u)), self.slopes[fit])
            return -np.einsum("mi,mij,mj->m", r, self.precision[fit], r) / 2

        def propose(rows, size, rng):
            """Importance sampling from the prior is quicker than a chain for each field."""
            u = prior.draw(len(rows) * size, rng).reshape(len(rows), size, -1)
            return u, prior.log_density(u)

        return skysieve.LikelihoodPosterior(prior, cut, log_likelihood, propose, self.design.seed)


class MyRecipe(skysieve.Recipe):
    estimator = GaussianLikelihood


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/own_estimator")
    skysieve.run(write_config(folder), out=folder / "run", simulator=counts, recipe=MyRecipe)
    # Code is never stored in a run, so it is given again.
    show(skysieve.load(folder / "run", recipe=MyRecipe))
