"""One observation through each probe alone and through all, as maps and as spectra."""

from dataclasses import dataclass

import numpy as np

from skysieve.pipeline.hybrid import Hybrid
from skysieve.pipeline.judgement import Judgement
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


def break_down(judgement: Judgement, row: int) -> Breakdown | None:
    trained, cut, measured = judgement.trained, judgement.cut[row], judgement.measured
    if not isinstance(trained, Hybrid) or not cut.any():
        return None
    models = {"maps": trained} | ({"spectra": trained.baseline} if trained.baseline else {})
    each = zip(trained.cuts.probes, np.diag(cut), strict=True)
    cuts = {name: alone for name, alone in each if alone.any()}
    if len(cuts) > 1:
        cuts[" + ".join(cuts)] = cut
    if len(models) * len(cuts) == 1:
        return None
    rows, samples = judgement.fields if judgement.observed.together else np.array([row]), []
    for model in models.values():
        projected, at = model.features.project(measured.z[rows]), np.array(list(cuts.values()))
        t = model.summaries(measured.fields, rows, projected, at).mean(0)
        u = model.posterior(t, at).draw(DRAWS, stream(trained.seed, "probes"))
        samples.append(trained.prior.with_derived(trained.prior.physical(u)))
    return Breakdown(list(models), list(cuts), np.array(samples))
