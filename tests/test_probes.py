"""A verdict for each probe, and whether the probes agree."""

import shutil

import numpy as np
import pytest
from toys import VECTOR, edit, vector_fields, write_analysis

import skysieve
from skysieve.checks.robustness import Robustness
from skysieve.report.words import verdict_sentence


def pairs(theta, rng, other=None):
    """Two channels that each measure a and b, with noise of their own."""
    return np.stack([vector_fields(t, rng) for t in (theta, theta if other is None else other)], 1)


def spoilt(x):
    """The second probe's last two entries are far off."""
    return x + np.outer([0, 1], [0, 0, 0, 0, 0, 0, 1.5, -1.5])


@pytest.fixture(scope="module")
def analysis(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("probes"), np.random.default_rng(4)
    theta = rng.uniform(-1, 1, (3000, 2))
    np.savetxt(folder / "k.txt", np.arange(1.0, 9.0))
    np.save(folder / "sky.npy", spoilt(pairs(np.zeros((1, 2)), rng)))
    extra = """
        [probes]
        shear = [0]
        counts = [1]
        [scales]
        ladder = [6.0, inf]
        [training]
        steps = 120
        [compression]
        network = false
        [observations]
        sky = { fields = "sky.npy" }
    """
    geometry = VECTOR + '\nentry_scales = "k.txt"'
    config = write_analysis(folder, pairs(theta, rng), theta, geometry, extra=extra)
    return skysieve.run(config, folder / "run")


def test_faithful_data_are_cut_short_in_any_probe_as_rarely_as_in_one(analysis, rng):
    verdict = analysis.check(pairs(rng.uniform(-1, 1, (2000, 2)), rng))
    short = (verdict.trusted_scales < np.inf).any(1)
    np.testing.assert_array_equal(short, ~verdict.passes)
    rates = [short, verdict.agreement[:, -1] <= 0.05, *(~v.passes for v in verdict.probes.values())]
    np.testing.assert_allclose(np.mean(rates, 1), 0.05, atol=0.035)


def test_a_fault_in_one_probe_costs_the_other_nothing(analysis, rng):
    clean = pairs(rng.uniform(-0.7, 0.7, (300, 2)), rng)
    before, verdict = analysis.check(clean), analysis.check(spoilt(clean))
    assert (verdict.trusted_scales == [np.inf, 6]).all(1).mean() > 0.8
    np.testing.assert_array_equal(verdict.probes["shear"].p_values, before.probes["shear"].p_values)
    usual = (verdict.trusted_scales == [np.inf, 6]).all(1)
    posterior = analysis.posterior(spoilt(clean)[usual][:5])
    assert posterior.trusted.all() and (posterior.cut == [np.inf, 6]).all()
    found = analysis.results["observations"]["sky"]
    assert found["cut"] == {"shear": "inf", "counts": 6} and not found["probes"]["counts"]["passes"]
    assert "shear at every scale tested, and counts down to scale 6" in verdict_sentence(
        "sky", analysis.results
    )
    assert {tuple(cause["channels"]) for cause in found["diagnosis"]["causes"]} == {(1,)}
    together = analysis.check(spoilt(pairs(np.zeros((12, 2)), rng)), together=True)
    assert (
        together.trusted_scales.tolist() == [[np.inf, 6]] and together.probes["shear"].approximate
    )


def test_probes_of_two_universes_pass_alone_and_disagree(analysis, rng):
    theta = rng.uniform(-0.9, 0.2, (300, 2))
    verdict = analysis.check(pairs(theta, rng, theta + 0.7))
    assert all(own.passes.mean() > 0.85 for own in verdict.probes.values())
    assert (verdict.agreement[:, -1] <= 0.05).mean() > 0.95
    assert (verdict.trusted_scales == 0).all(1).mean() > 0.75


def test_each_probe_alone_has_its_coverage_tested(analysis):
    alone, both = analysis.validation.probes, analysis.validation.coverage
    assert [one.coverage.passes for one in alone] == [True, True]
    lost = both.information_bits[-1] - alone[0].coverage.information_bits[0]
    assert lost == pytest.approx(1, abs=0.3)  # half the data, in two parameters


def test_the_default_cut_is_the_best_robust_one_that_each_probe_is_trusted_to():
    tried = np.array([[1, 1], [2, 2], [2, 1], [1, 2], [2, 0], [1, 0], [0, 1]], float)
    passed = np.array([1, 0, 1, 0, 1, 1, 0], bool)
    found = Robustness([], [], tried[[0, 2]], tried, tried.sum(1), passed, True)
    trusted = np.array([[2, 2], [1, 2], [2, 0], [0, 2], [0, 0], [1, 1]], float)
    expected = [[2, 1], [1, 1], [2, 0], [0, 0], [0, 0], [1, 1]]
    assert found.best_below(trusted, np.array([1.0, 2])).tolist() == expected


def test_a_listed_fault_is_looked_for_in_the_probe_that_it_moves(analysis, tmp_path, rng):
    """It is spread thinly over entries, in a pattern that no smooth filter follows."""
    fault, folder = np.outer([0, 0.22], [1, -1, -1, 1, 1, -1, -1, 1]), tmp_path / "copy"
    shutil.copytree(analysis.path.parent, folder)
    np.save(folder / "clean.npy", clean := pairs(np.zeros((20, 2)), rng))
    np.save(folder / "fault.npy", clean + fault)
    entry = 'a = { fields = "fault.npy", reference = "clean.npy", detect = true }'
    edit(folder / "analysis.toml", 'sky = { fields = "sky.npy" }', f"[contaminations]\n{entry}")
    warned, x = (
        skysieve.run(folder / "analysis.toml", folder / "run"),
        pairs(rng.uniform(-1, 1, (800, 2)), rng),
    )
    before, after = (run.check(x + fault).probes for run in (analysis, warned))
    assert after["counts"].passes.mean() < before["counts"].passes.mean() - 0.15
    assert after["shear"].passes.mean() > 0.9 and warned.check(x).passes.mean() > 0.9
