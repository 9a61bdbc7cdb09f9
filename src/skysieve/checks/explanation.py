"""The diagnosis of one field: which test fails, which statistics drive it, and where on the map."""

import numpy as np

from skysieve.checks.anomaly import AnomalyStage
from skysieve.checks.calibrator import Calibrator
from skysieve.checks.diagnosis import Cause, Diagnosis, Vocabulary, causes, first_causes
from skysieve.checks.goodness_test import GoodnessOfFitTest, ProbeTest
from skysieve.checks.ranks import Verdict
from skysieve.simulations.field_set import FieldSet


def diagnose(
    calibrator: Calibrator,
    anomaly: AnomalyStage | None,
    fields: FieldSet,
    verdict: Verdict,
    row: int,
    draws: np.ndarray,
) -> Diagnosis:
    """For the field in `row`. `draws` (m, d) are parameters that its trusted scales allow."""
    data = fields.take([row]).for_member(calibrator.member)
    compressor, ladder = calibrator.compressor, verdict.scales
    goodness, probes = calibrator.find(GoodnessOfFitTest), calibrator.find(ProbeTest)
    failing = [p for p, own in enumerate(verdict.probes.values()) if not own.passes[row]]

    def causes_at(j: int) -> list[Cause]:
        if goodness is None:
            return []
        tests, u = goodness.at_rungs[j], compressor.for_residuals(data)[:, j]
        if probes and len(failing) == 1 and not verdict.passes[row]:
            # Its fault drags the joint estimate, and would make the other probes look wrong.
            tests = probes.tests.goodness[failing[0]][j]
            u = probes.estimates(data)[:, failing[0], j]
        statistics = compressor.statistics
        return causes(tests, statistics(data), u, draws, Vocabulary.of(statistics))

    j, found = first_causes(causes_at, range(verdict.decisive_rung[row], len(ladder)))
    test = verdict.tests[calibrator.calibration.standard(calibrator.scores(data))[0, j].argmax()]
    where = anomaly(data) if anomaly else None
    return Diagnosis(float(ladder[j]), bool(verdict.passes[row]), test, found, where)
