"""How much the DES mocks' maps gain over their spectra, and how much they could. About 15 minutes.

    python benchmarks/des_information.py [RUN]

RUN is the folder of examples/des_y3_small.toml, which is made or completed. The figures are ratios
of the figure of merit in Omega_m and S_8, from the uncut regressions' errors on unseen cosmologies.
The squared errors fall as a + b / simulations, and a gives the ratio with unlimited simulations.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from common import finish

from skysieve.config.reading import read_config
from skysieve.recipes.job import open_job
from skysieve.simulations.field_set import FieldSet
from skysieve.stage import fit_stages, in_order
from skysieve.store.run_folder import RunFolder
from skysieve.summaries.regression import Blend

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "des_y3_small.toml"
FRACTIONS = np.array([0.35, 0.6, 1.0])


def area(design, u, theta):
    """det(E)^(1/2) in the plane: one over a figure of merit."""
    prior = design.prior
    errors = prior.table(design.frame.physical(u), design.plane) - prior.table(theta, design.plane)
    return np.sqrt(np.linalg.det(errors.T @ errors / len(errors)))


def learning(linear, simulations, node):
    """The area with all the simulations, and extrapolated to unlimited ones."""
    rows, groups = simulations.split.training, simulations.groups
    x, folds = (
        linear.inputs_of(FieldSet(simulations.fields, rows, True), [])(node, 0)[0],
        simulations.fold[rows],
    )
    u = np.empty((len(FRACTIONS), len(rows), linear.d))
    for k, blend in enumerate(linear.members.blends[node]):
        order = np.random.default_rng(k).permutation(np.unique(groups[rows[folds != k]]))
        for out, fraction in zip(u, FRACTIONS, strict=True):
            used = np.isin(groups[rows], order[: round(fraction * len(order))])
            fits = linear.regress(simulations, rows[used], x[used], node)
            out[folds == k] = Blend(fits, blend.shares)(x[folds == k])[:, : linear.d]
    areas = [area(linear.design, estimates, simulations.theta[rows]) for estimates in u]
    return np.array([areas[-1], np.polyfit(1 / FRACTIONS, areas, 1)[1]])


def with_network(model, simulations):
    """The ratio of merits with the trial network's features and without, on its own fold."""
    before, after, rows = model.networks.trial_estimates(simulations)
    d, theta = model.networks.linear.d, simulations.theta[rows]
    areas = [area(model.design, u[:, :d], theta) for u in (before, after, (before + after) / 2)]
    return areas[0] / min(areas[1:])


def main(path):
    job, model = open_job(read_config(EXAMPLE), EXAMPLE.parent)
    maps, spectra = model.estimator.compressor.linear, model.baseline.compressor.linear
    with RunFolder(path).locked() as folder:
        job.simulations.source.keep_mocks(folder)
        job.simulations.fetch(folder)
        fit_stages(in_order([maps, spectra, model.networks]), job, folder)
        figures, levels = {}, len(maps.levels)
        for group, name in enumerate([*model.design.cuts.probes, "both"]):
            node = (group + 1) * levels - 1
            ratios = learning(spectra, job.simulations, node) / learning(
                maps, job.simulations, node
            )
            figures[name] = dict(zip(("now", "unlimited"), ratios, strict=True))
            print(name, figures[name], flush=True)
        finish(**figures, network=with_network(model, job.simulations))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path([*sys.argv[1:], scratch][0]))
