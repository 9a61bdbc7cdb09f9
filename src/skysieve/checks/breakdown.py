"""One observation through each probe alone and through all, as maps and as spectra."""

from dataclasses import dataclass

import numpy as np

from skysieve.inference.estimator import PosteriorEstimator
from skysieve.simulations.field_set import FieldSet
from skysieve.streams import stream

DRAWS = 3000


@dataclass(frozen=True)
class Breakdown:
    """The DES paper's Figures 11 to 14, at the observation's default cut.

    Fields together enter through their mean summary, as the paper's mocks do (eq. 19).
    """

    models: list[str]
    """"maps", and "spectra" if there is a two-point baseline."""
    probes: list[str]
    """The last is all of them."""
    samples: np.ndarray
    """(n_models, n_probes, draws, k); NaN where a sampler failed."""


def break_down(
    estimator: PosteriorEstimator,
    baseline: PosteriorEstimator | None,
    data: FieldSet,
    cut: np.ndarray,
) -> Breakdown | None:
    """For the mean summary of `data`, at `cut` (n_probes,). None if there is nothing to compare."""
    design = estimator.design
    models = {"maps": estimator} | ({"spectra": baseline} if baseline else {})
    each = zip(design.cuts.probes, np.diag(cut), strict=True)
    cuts = {name: alone for name, alone in each if alone.any()}
    if len(cuts) > 1:
        cuts[" + ".join(cuts)] = cut
    if len(models) * len(cuts) < 2:
        return None
    at, samples = np.array(list(cuts.values())), []
    for model in models.values():
        posterior = model.posterior(model.compressor(data, at).mean(0), at, design.prior)
        u = posterior.draw(DRAWS, stream(design.seed, "probes"))
        samples.append(design.prior.with_derived(design.prior.physical(u)))
    return Breakdown(list(models), list(cuts), np.array(samples))
