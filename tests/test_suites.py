import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score
from toys import box_fields, vector_fields

from skysieve import figures
from skysieve.checks.comparison import compare
from skysieve.checks.coverage import tarp_fractions
from skysieve.checks.suites import Sample, Tarp, mean_percentile
from skysieve.report import findings as assessment


@pytest.fixture(autouse=True)
def _suites_alone(monkeypatch):
    """The chains and the recovery of `examine` have their own tests, and take most of its time."""
    monkeypatch.setattr(assessment, "MAX_CHAINS", 1)
    monkeypatch.setattr(assessment, "_recover", lambda *arguments: None)


def toy_case(rng, variance, shift, n=2000):
    """The CAMELS paper's Appendix B."""
    centre = rng.uniform(-5, 5, (n, 1))
    samples = centre[:, None] - shift + variance**0.5 * rng.standard_normal((n, 500, 1))
    f = tarp_fractions(samples, centre + rng.standard_normal((n, 1)), rng.uniform(-6, 6, (n, 1)))
    return Tarp.of(["theta"], Sample(f[:, None], np.ones(n), np.arange(n)), rng)


def test_the_papers_four_toy_cases(rng):
    cases = [toy_case(rng, *case) for case in [(1, 0), (2.5, 0), (0.25, 0), (1, 1.5)]]
    correct, wide, narrow, biased = cases
    assert correct.area[0] < 0.02
    assert stats.kstest(correct.fractions[:, 0], "uniform").statistic < 0.04
    assert [case.underconfident[0] for case in cases[1:]] == [True, False, False]
    assert wide.area[0] < 0.04 < 0.07 < narrow.area[0] < biased.area[0]
    ends = [np.mean(np.abs(case.fractions - 0.5) > 0.4) for case in cases]
    assert ends[1] < 0.12 < ends[0] < 0.35 < min(ends[2:])
    assert 0.002 < biased.area_error[0] < 0.015


def test_mean_percentile_is_an_auroc_and_its_error_counts_simulations(rng):
    def sample(shift):
        values = shift + rng.standard_normal((27, 1)).repeat(15, 0) + rng.standard_normal((405, 1))
        return Sample(values, np.ones(405), np.arange(405) // 15)

    a, b = sample(-1), sample(0)
    auroc = roc_auc_score(np.arange(810) >= 405, np.vstack([a.values, b.values]))
    assert mean_percentile(a, b)[0][0] == pytest.approx(100 * (1 - auroc))
    means, errors = np.array([mean_percentile(sample(0), sample(0)) for _ in range(200)])[..., 0].T
    assert errors.mean() == pytest.approx(means.std(), rel=0.15)


SUITES = {
    "undetected and unbiased": np.zeros(8),
    "undetected but biased": np.tile([0.09, 0], 4),
    "detected but unbiased": np.array([0, 0, 0, 0, 0.4, 0, -0.4, 0]),
    "detected and biased": np.array([0, 0, 0, 0, 0.8, 0, 0, 0]),
}


@pytest.mark.parametrize("case", SUITES)
@pytest.mark.parametrize("fixed", [False, True])
def test_the_four_cases_of_detection_and_bias(vector_run, rng, case, fixed):
    theta = np.full((200, 2), 0.2) if fixed else rng.uniform(-1, 1, (200, 2))
    reference = vector_fields(theta, rng) if fixed else None
    suite = vector_run.examine(vector_fields(theta, rng) + SUITES[case], theta, reference).suite
    assert suite.cases[-1] == case
    assert suite.reference == ("reference" if fixed else "held-out simulations")
    if "biased" in case and case.startswith("detected"):
        assert suite.cases[0] == "undetected and unbiased"


def test_a_faulty_reference_is_not_judged_against_itself(vector_run, rng):
    theta = np.full((60, 2), 0.2)
    x = vector_fields(theta, rng) + SUITES["detected and biased"]
    model, fields = vector_run._model, vector_run._observe(x, False, None)
    suite = compare(model.estimator, model.calibrator, fields, ("itself", fields), [0, 1])
    assert suite.cases[-1] == "detected" and suite.percentile[-1] == pytest.approx(50)


@pytest.mark.parametrize("point", [-0.9, 0.0, 0.8])
def test_a_faithful_suite_at_one_point_is_not_detected(box_run, rng, point):
    theta = np.full((150, 2), point)
    assert not box_run.examine(box_fields(theta, rng), theta).suite.detected.any()


def test_two_simulations_are_too_few_for_a_case(vector_run, rng):
    x = vector_fields(np.zeros((30, 2)), rng) + SUITES["detected and biased"]
    assert set(vector_run.examine(x, groups=np.arange(30) % 2).suite.cases) == {
        "too few simulations to say"
    }


def test_bias_is_not_judged_without_a_fair_baseline(vector_run, rng):
    for theta in (np.full((50, 2), 0.9), rng.uniform(0.5, 1, (50, 2))):
        assert vector_run.examine(vector_fields(theta, rng), theta).suite.biased is None


def axes_of(figure):
    figure.draw_without_rendering()
    return figure.axes


def test_the_figures_as_functions(box_run, rng):
    theta = rng.uniform(-1, 1, (6, 2))
    found = {
        name: box_run.examine(box_fields(theta, rng, boost), theta)
        for name, boost in [("$\\bad$", 1), ("loud", 2)]
    }
    loud = found["loud"]
    maps = axes_of(figures.maps_side_by_side(found))
    assert [ax.get_title() for ax in maps[:2]] == [r"\$\bad\$, channel 0", "loud, channel 0"]
    np.testing.assert_array_equal(maps[3].images[0].get_array(), loud.first_map[1])
    assert maps[2].images[0].get_clim() == maps[3].images[0].get_clim()

    (plane,) = axes_of(figures.posteriors_against_scale(loud))
    inner = plane.collections[-1].get_paths()[0]  # the result's 68% region
    assert inner.contains_points(loud.quoted).mean() == pytest.approx(0.68, abs=0.08)

    finest = axes_of(figures.evidence_distributions(found))[-1]
    x, height = finest.patches[-1].get_xy().T
    expected = loud.suite.log_evidence[:, -1].clip(x.min(), x.max()).mean()
    assert np.trapezoid(x * height, x) == pytest.approx(expected, abs=np.ptp(x) / 60)

    curves = loud.suite.percentile, loud.suite.joint_percentile, loud.suite.tarp.area
    for ax, curve in zip(axes_of(figures.percentile_and_area(found)), curves, strict=True):
        np.testing.assert_array_equal(ax.lines[1].get_ydata(), curve)

    _, b = axes_of(figures.predicted_against_true(loud.predictions, loud.names))
    np.testing.assert_array_equal(np.sort(b.lines[0].get_xdata()), np.sort(theta[:, 1]))
    np.testing.assert_array_equal(b.lines[0].get_ydata(), loud.predictions.median[:, 1])

    credibility, coverage = axes_of(figures.tarp_by_scale(found))[2].lines[-1].get_data()
    below = loud.suite.tarp.fractions[:, -1, None] < credibility[:-1]
    np.testing.assert_allclose(
        coverage[:-1], loud.suite.tarp.weights @ below / loud.suite.tarp.weights.sum()
    )

    _, anomaly, first, *_ = axes_of(figures.where_it_is_wrong(loud))
    np.testing.assert_array_equal(anomaly.images[0].get_array(), loud.anomaly)
    cause = loud.diagnosis.causes[0]
    np.testing.assert_array_equal(
        np.sign(first.collections[0].get_offsets()[:, 1]), np.sign(cause.offsets)
    )
