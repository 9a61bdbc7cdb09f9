"""Contaminations, the search for a cut, recovery, and the predictive check."""

from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats
from shortcuts import including
from toys import (
    NOISE,
    VECTOR,
    box_fields,
    filtered,
    small_analysis,
    vector_fields,
    wavenumbers,
    write_analysis,
)

import skysieve
from skysieve import InputError, UntrustedScaleWarning, figures
from skysieve.checks.calibrator import HeldOut
from skysieve.checks.learning_curve import LearningCurve
from skysieve.checks.robustness import Recovery, Shift
from skysieve.checks.search import Search, Trial
from skysieve.checks.validation import try_coverage
from skysieve.inference import mcmc
from skysieve.inference.sampled import LikelihoodPosterior
from skysieve.parameters.priors import Marginal, Prior


def posteriors(means, rng, size=200):
    return means[:, None] + rng.standard_normal((len(means), size, 2)) * [0.1, 3.0]


def test_a_shift_and_its_error_are_in_units_of_the_posterior(rng):
    found = []
    for _ in range(100):
        clean = rng.standard_normal((20, 2)).repeat(3, 0) * [0.1, 3.0]  # 20 boxes
        moved = clean + (0.5 * rng.standard_normal((20, 2)).repeat(3, 0) + [0.6, 0.8]) * [0.1, 3.0]
        shift = Shift.of(posteriors(moved, rng), posteriors(clean, rng), np.arange(60) // 3)
        found.append((shift.sigmas, shift.error))
    sigmas, errors = np.transpose(found)
    assert sigmas.mean() == pytest.approx(1, abs=0.05)
    assert errors.mean() == pytest.approx(sigmas.std(), rel=0.25)


def test_shifts_of_opposite_sign_do_not_cancel(rng):
    clean, boxes = rng.uniform(-1, 1, (90, 2)), np.arange(90)
    assert Shift.of(posteriors(clean, rng), posteriors(clean, rng), boxes).passes
    stretched = posteriors(clean * [1.2, 1], rng)
    assert Shift.of(stretched, posteriors(clean, rng), boxes).sigmas > 1


def test_the_search_finds_what_trying_every_cut_finds(rng):
    """Shifts are arbitrary, and merit is noisy."""
    trials = []
    for _ in range(60):
        gains, chance = rng.random((3, 5)).cumsum(1), rng.choice([0, 0.05, 0.5])
        table = {
            cut: Trial(
                (1 + gains[range(3), cut].sum()) * rng.uniform(0.95, 1.05), rng.random() - chance
            )
            for cut in product(range(5), repeat=3)
            if any(cut)
        }
        passing = [cut for cut, trial in table.items() if trial.excess <= 0]
        search = Search(table.__getitem__)
        assert search.best((4, 4, 4)) == max(passing, key=lambda c: table[c].merit, default=None)
        trials.append(len(search.tried))
    assert min(trials) < len(table) / 4


def test_a_search_of_many_probes_gives_up_with_an_answer():
    search = Search(lambda cut: Trial(1 + 100 * cut[0] + 0.01 * sum(cut), cut[0] - 1))
    assert search.best((6,) * 8) == (1, *(6,) * 7)
    assert not search.complete


def test_a_cut_that_cannot_be_measured_does_not_end_the_search():
    table = {(1, 1): Trial(0, np.inf), (1, 0): Trial(1, -0.2), (0, 1): Trial(5, -0.1)}
    table |= {(2, 1): Trial(0, np.inf), (2, 0): Trial(2, -0.2)}
    assert Search(table.__getitem__).best((2, 1)) == (0, 1)


@pytest.mark.parametrize(
    ("miss", "width", "passes"), [(0.3, 0.1, True), (1, 0.1, False), (1, 0.7, None)]
)
def test_recovery_passes_fails_or_needs_more_fields(miss, width, passes, rng):
    together = (width * rng.standard_normal((5000, 2)) + [0, miss]) * [0.1, 3.0]
    found = Recovery.of(together, posteriors(np.zeros((10, 2)), rng, 1000), np.zeros(2))
    assert (found.sigmas, found.error) == pytest.approx((miss, width), rel=0.06)
    assert found.passes is passes


@pytest.fixture(scope="module")
@including("page", "learning curve", "every fold")
def run(tmp_path_factory):
    """Two probes of eight entries. One systematic imitates a higher a, and one is plain to see."""
    folder, rng = tmp_path_factory.mktemp("contaminated"), np.random.default_rng(6)

    def fields(theta):
        return np.stack([vector_fields(theta, rng), vector_fields(theta, rng)], axis=1)

    clean = fields(np.zeros((60, 2)))
    subtle, plain = clean.copy(), clean.copy()
    subtle[:, 1, 2::2] += 0.15
    plain[:, 0, 7] += 2.0
    sets = {"clean": clean, "subtle": subtle, "plain": plain, "sky": fields(np.zeros((1, 2)))}
    for name, x in sets.items():
        np.save(folder / f"{name}.npy", x)
    np.savetxt(folder / "k.txt", np.arange(1.0, 9.0))
    extra = """
        [probes]
        shear = [0]
        counts = [1]
        [scales]
        ladder = [2.0, 6.0, inf]
        [training]
        steps = 200
        [compression]
        network = false
        [observations]
        sky = { fields = "sky.npy" }
        [contaminations]
        subtle = { fields = "subtle.npy", reference = "clean.npy" }
        plain = { fields = "plain.npy", reference = "clean.npy" }
    """
    theta, geometry = rng.uniform(-1, 1, (3000, 2)), VECTOR + '\nentry_scales = "k.txt"'
    config = write_analysis(folder, fields(theta), theta, geometry, extra=extra)
    return skysieve.run(config, folder / "run")


def test_a_cut_that_is_robust_for_one_field_is_not_trusted_for_many(run, rng, monkeypatch):
    monkeypatch.setattr(mcmc, "WALKERS", 128)
    monkeypatch.setattr("skysieve.recipes.model.doubts", lambda *arguments: [""])
    x = np.stack([vector_fields(np.zeros((50, 2)), rng) for _ in range(2)], axis=1)
    assert run.posterior(x, together=True).trusted.all()

    # The default cut keeps 4 entries of a, so this moves it by 0.15 sigma of one field.
    clean = np.load(run.path.parent / "clean.npy")
    weak = run.search({"weak": (clean + 0.075 * NOISE * (np.arange(8) % 2 == 0), clean)})
    selection, cut = run._model.selection, {"shear": 6.0, "counts": 2.0}
    monkeypatch.setattr(selection, "result", replace(selection.result, robustness=weak))
    assert run.posterior(x[0], cut).trusted.all()
    with pytest.warns(UntrustedScaleWarning, match="joint posterior") as caught:
        assert not run.posterior(x, cut, together=True).trusted.any()
    sigmas = float(str(caught[0].message).split("about ")[1].split()[0])
    assert sigmas == pytest.approx(0.15 * np.sqrt(50), rel=0.35)


def test_shifts_are_the_analytic_ones_and_the_unseen_bias_is_flagged(run):
    subtle, plain = run.results["robustness"]["contaminations"].values()
    expected = [0.15 * moved / (NOISE * np.sqrt(used)) for moved, used in ((0, 2), (2, 6), (3, 8))]
    np.testing.assert_allclose(subtle["shift"], expected, rtol=0.2, atol=0.03)
    assert subtle["dangerous"] == [False, True, True] and max(subtle["detected"]) < 0.25
    assert plain["passes"] == [True, True, False] and plain["detected"][-1] > 0.95
    assert not any(plain["dangerous"]) and max(plain["false_alarms"]) < 0.15
    assert "biased, yet undetected" in (run.path / "report.html").read_text()


def test_each_probe_gets_its_own_cut_and_posteriors_keep_to_it(run):
    cut, folder = {"shear": 6.0, "counts": 2.0}, run.path.parent
    assert run.results["robustness"]["cut"] == run.results["observations"]["sky"]["cut"] == cut
    twins = {name: (folder / f"{name}.npy", folder / "clean.npy") for name in ("subtle", "plain")}
    every = run.search(twins, exhaustive=True)
    assert len(every.tried) == 15 and every.cut.tolist() == [6, 2]
    x = np.load(folder / "sky.npy").repeat(3, 0)
    x[1, 0, 3] += 2
    posterior = run.posterior(x[:2])
    assert posterior.cut.tolist() == [[6, 2], [2, 2]] and posterior.trusted.all()
    with pytest.warns(UntrustedScaleWarning):
        assert not run.posterior(x[0], scale=6).trusted.any()
    assert skysieve.load(run.path).robustness.cut.tolist() == [6, 2]


def test_a_probe_alone_is_not_trusted_because_its_shift_cancels_the_others(run):
    x = np.load(run.path.parent / "clean.npy")[:12]
    opposed = run.search({"opposed": (x + np.array([[0.15], [-0.15]]), x)})
    cuts = np.array([[np.inf, np.inf], [np.inf, 0], [0, 6], [4, 0]])
    assert opposed.allows(cuts, run.scales).tolist() == [True, False, False, False]
    between = np.array([[4, 0], [1, 0], [7, 0], [0, 3]])
    assert run.robustness.allows(between, run.scales).tolist() == [True, True, False, False]


def test_the_whole_procedure_is_calibrated(run, rng):
    procedure = run.results["procedure"]
    assert procedure["coverage"]["passes"] and 0 < procedure["refused"] < 0.05
    theta = rng.uniform(-1, 1, (4000, 2))
    verdict = run.check(np.stack([vector_fields(theta, rng) for _ in range(2)], axis=1))
    assert procedure["refused"] == pytest.approx(1 - verdict.trusted_scales.any(1).mean(), abs=0.02)
    bits = run.results["coverage"]["information_bits"]
    assert bits[0] < procedure["coverage"]["information_bits"][0] < bits[1]


def test_the_whole_procedure_can_refuse_a_field_of_a_small_calibration_set(tmp_path):
    results = skysieve.run(small_analysis(tmp_path), tmp_path / "run").results
    # Only the strangest of the 30 has p = 1 / 30 among the other 29, and there is no coarser rung.
    assert results["procedure"]["refused"] == pytest.approx(1 / 30)


def test_harmless_hopeless_and_unpaired_contaminations(run):
    x = np.load(run.path.parent / "clean.npy")[:12]
    assert run.search({"none": (x + 0.001, x)}).cut.tolist() == [np.inf, np.inf]
    hopeless = run.search({"offset": (x + 0.3, x)})
    assert not hopeless.limits.any()
    assert len(figures.contamination_shifts(hopeless, run.scales).axes) == 3
    assert len(figures.cut_search(hopeless, ["shear", "counts"]).axes) == 1
    with pytest.raises(InputError, match="fail the verdict at every scale"):
        run.search({"outside the prior": (x + 2.3, x + 2)})
    with pytest.raises(InputError, match="needs its clean twin"):
        run.search({"short": (x[:5], x)})


@pytest.mark.parametrize(("offset", "passes"), [(0.0, True), (0.1, False)])
def test_a_known_cosmology_is_recovered_unless_the_suite_is_off(
    vector_run, offset, passes, rng, monkeypatch
):
    monkeypatch.setattr(mcmc, "WALKERS", 128)
    x = vector_fields(np.full((100, 2), 0.2 + offset), rng)
    found = vector_run.examine(x, [0.2, 0.2], together=True).recovery
    assert found.result.passes is passes
    assert found.result.sigmas == pytest.approx(np.sqrt(2) * offset / (NOISE / 2), abs=0.4)
    vertical, horizontal, *_, mean = figures.recovery_of_truth(found).axes[0].lines
    assert [vertical.get_xdata()[0], horizontal.get_ydata()[0]] == pytest.approx([0.2, 0.2])
    np.testing.assert_allclose(mean.get_xydata(), [x.reshape(-1, 2).mean(0)], atol=0.02)


@pytest.mark.filterwarnings("ignore::skysieve.UntrustedScaleWarning")
def test_the_predictive_check_passes_faithful_maps_and_fails_on_extra_power(box_run, rng):
    x = box_fields(rng.uniform(-0.8, 0.8, (30, 2)), rng)
    checks = [box_run.predictive(field, np.inf) for field in x]
    p = np.array([check.p_value for check in checks])
    assert 0.3 < p.mean() < 0.7 and np.mean(p < 0.05) <= 0.1
    inside = [(c.predicted[0] < c.observed) & (c.observed < c.predicted[2]) for c in checks]
    assert 0.92 < np.mean(inside) < 0.99
    quiet = box_run.predictive(x[0], 8.0)
    x[0, 1] = filtered(x[0, 1], np.where(wavenumbers(24) > 10, 2, 1))
    loud = box_run.predictive(x[0], 8.0)
    assert loud.p_value == pytest.approx(quiet.p_value) and loud.p_value > 0.02
    assert loud.p_value_all < 0.02 and box_run.predictive(x[0], np.inf).p_value < 0.02


def test_fields_together_are_predicted_as_their_mean(vector_run, rng):
    x = vector_fields(np.full((40, 2), 0.2), rng)
    assert vector_run.predictive(x, np.inf, together=True).p_value > 0.02
    x[:, 3] += 0.2
    assert vector_run.predictive(x[0], np.inf).p_value > 0.02
    assert vector_run.predictive(x, np.inf, together=True).p_value < 0.01


@pytest.mark.filterwarnings("ignore::skysieve.UntrustedScaleWarning")
def test_the_baseline_sees_the_spectra_alone(box_run, rng):
    x = box_fields(rng.uniform(-1, 1, (5, 2)), rng)
    phases = np.fft.fft2(rng.standard_normal((24, 24)))
    phases[0, 0] = 1
    scrambled = filtered(x, phases / np.abs(phases))
    for two_point in (True, False):
        a, b = (
            box_run.posterior(f, np.inf, two_point=two_point).sample(9, 0) for f in (x, scrambled)
        )
        assert np.allclose(a, b, atol=1e-3) == two_point
    gains = box_run.results["two_point"]
    # The gas is lognormal, so its spectrum loses information. The shear is Gaussian.
    tighter = {p: gains["baseline"]["std"][p][-1] / gains["maps"]["std"][p][-1] for p in "ab"}
    assert tighter["a"] > 1.05 and 0.8 < tighter["b"] < 1.25


def test_half_of_ample_simulations_teach_the_likelihood_nearly_as_much(vector_run):
    assert abs(vector_run.validation.sufficiency.bits_lost[-1]) < 0.2


@including("learning curve")
def test_more_simulations_help_only_where_they_are_few(vector_run, tmp_path, rng):
    assert not vector_run.results["more_simulations"]["would_help"]
    theta = rng.uniform(-1, 1, (200, 2))
    x = np.tile(theta, 100) + 2 * rng.standard_normal((200, 200))
    few = skysieve.run(write_analysis(tmp_path, x, theta), tmp_path / "run").validation.sufficiency
    assert few.more_would_help and few.errors[0] > few.errors[1] > 1
    assert LearningCurve(few.fractions, None, None, scatter=0.5).more_would_help


def test_mocks_follow_the_prior_and_failed_samplers_fail_coverage(rng, monkeypatch):
    theta = rng.random((5000, 1))
    mocks = HeldOut(np.arange(5000), theta, theta, theta[:, 0], np.arange(5000) // 5).at_most(1000)
    assert len(mocks.ids) == 1000
    assert stats.kstest(mocks.theta[:, 0], stats.beta(2, 1).cdf).pvalue > 0.001

    prior = Prior({"a": Marginal("uniform", 0, 1)})
    q = LikelihoodPosterior(prior, np.ones((100, 1)), lambda rows, u: 0 * rows, None, 0)
    u = prior.draw(100 * 50, rng).reshape(100, 50, 1)
    monkeypatch.setattr(q, "draw", lambda size, rng: u.copy())
    monkeypatch.setattr(q, "log_density", lambda u: rng.random(u.shape[:2]))
    faithful = HeldOut(np.arange(100), theta[:100], theta[:100], np.ones(100), np.arange(100))
    design = SimpleNamespace(prior=prior, plane=["a"], seed=0, subset=lambda names: [0])
    estimator = SimpleNamespace(design=design, draws=50)
    for failed in (0, 10):
        u[:failed] = np.nan
        found = try_coverage(estimator, [q], faithful, np.ones(1), None).coverage
        assert (found.n_failed, found.passes) == (failed, not failed)
