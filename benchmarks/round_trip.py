"""DES Y3's galaxies, drawn from a mock at nside 256 and mapped again. About 3 minutes.

It also gives the survey's own figures, as that catalogue shows them. With the DES data in place,
the footprint is the real one. `ratio` is the scatter of the catalogue's convergence about the
mock's, over that between two draws of the mock's noise, and 1 is right.
"""

import resource
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

import numpy as np
from common import SHARED, finish
from survey_theory import write_survey

import skysieve
from skysieve.survey.catalogues import to_maps
from skysieve.survey.mocks import ExpectedMaps, cut_out, observed_maps

MASK = SHARED / "des/footprint/desy3_coverage_nside128_digitised.fits.gz"


def main():
    with tempfile.TemporaryDirectory() as folder:
        settings = f'mask = "{MASK}"' * MASK.exists()
        model = skysieve.ForwardModel(write_survey(Path(folder), 256, settings))
    survey, start = model.survey, time.perf_counter()
    found = to_maps(model.galaxies(), survey)
    seconds, (mock, other) = time.perf_counter() - start, (m.maps for m in model.mocks(2, draws=2))
    expected = ExpectedMaps.of(cut_out(model.sky(), survey, 0.84)[0], survey, model.fiducial)
    signal = observed_maps(survey, expected.shear, expected.lenses)[:4]
    ratios = (found.maps - mock)[:4].std(1) / (other - mock)[:4].std(1)
    finish(
        ratio=ratios[np.abs(ratios - 1).argmax()],
        signal_recovered=(found.maps[:4] * signal).sum(1) / (signal**2).sum(1),
        its_error=(found.maps[:4] - signal).std(1) / np.linalg.norm(signal, axis=1),
        same_counts=np.array_equal(found.maps[4:], mock[4:]),
        area=survey.footprint.area,
        sources=[asdict(row) for row in found.sources],
        lenses_per_arcmin2=[row.per_arcmin2 for row in found.lenses],
        seconds=seconds,
        peak_gb=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6,
    )


if __name__ == "__main__":
    main()
