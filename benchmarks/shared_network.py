"""One training for every cut, against one for each of three cuts. About 40 minutes.

    python benchmarks/shared_network.py [RUN]

RUN is that of examples/des_y3_small.toml, which is made if it is not there. For each cut, the
compressor and the likelihood are trained again on that cut alone. The graph network, which adds
nothing to the shared run, is tried again for the uncut maps only. `ratio` is the least, over the
cuts, of the shared network's median figure of merit over theirs, on 250 held-out mocks.
"""

import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from common import finish

import skysieve
from skysieve.checks.validation import try_coverage
from skysieve.config.reading import read_config
from skysieve.inference.nle import NLE
from skysieve.inference.npe_or_nle import NPEorNLE
from skysieve.recipes.job import open_job
from skysieve.simulations.design import UserParts
from skysieve.stage import fit_stages, in_order
from skysieve.store.run_folder import RunFolder

EXAMPLE = Path(__file__).parents[1] / "examples" / "des_y3_small.toml"
CUTS = {"both, uncut": [np.inf] * 2, "clustering at 64": [np.inf, 64], "lensing at 128": [128, 0]}


class OneFieldLikelihood(NLE):
    """Without the learning curve and the likelihood of fields together, which are not used here."""

    has_learning_curve = has_shared = False


class LikelihoodRoute(NPEorNLE):
    likelihood_kind = OneFieldLikelihood

    def wanted(self, job):
        return "likelihood"


def recipe_for_one(cut):
    class OneCut(skysieve.Recipe):
        estimator = LikelihoodRoute

        def design(self, design):
            design = replace(design, network=bool(np.isinf(cut).all()), baseline=False)
            design.cuts.draw = lambda n, rng: np.tile(cut, (n, 1))
            return design

    return OneCut


def trained_alone(run, cut, folder):
    """With the shared run's fixed statistics and their regressions, which hold for every cut."""
    own = UserParts(recipe=recipe_for_one(cut))
    job, model = open_job(read_config(EXAMPLE), EXAMPLE.parent, own)
    job.simulations.fetch(RunFolder(run))
    for stage in in_order([model.estimator.compressor.linear]):
        for stored in run.glob(f"stages/{stage.name}-*"):
            shutil.copytree(stored, folder.path / "stages" / stored.name)
    fit_stages(in_order([model.estimator]), job, folder)
    return model.estimator, job.simulations


def main(run):
    analysis = skysieve.load(run) if (run / "report.html").exists() else skysieve.run(EXAMPLE, run)
    shared, figures = analysis._model, {}
    mocks = shared.validation.mocks.at_most(250)
    for name, cut in CUTS.items():
        cuts, tested = np.tile(cut, (len(mocks.rows), 1)), []
        with tempfile.TemporaryDirectory() as folder:
            alone, simulations = trained_alone(run, np.array(cut), RunFolder(Path(folder)))
            for estimator in (shared.estimator, alone):
                t = estimator.compressor.at(simulations.take(mocks.rows), cuts)
                posterior = estimator.posterior(t, cuts, estimator.design.prior)
                tested.append(try_coverage(estimator, [posterior], mocks, np.zeros(1), None))
        merits = [np.nanmedian(one.merit) for one in tested]
        figures[name] = {
            "ratio": merits[0] / merits[1],
            "merits": merits,
            "bits": [one.coverage.information_bits[0] for one in tested],
            "coverage_p": [one.coverage.p_value for one in tested],
        }
        print(name, figures[name], flush=True)
    finish(ratio=min(row["ratio"] for row in figures.values()), **figures)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path([*sys.argv[1:], f"{scratch}/run"][0]))
