"""Cross-fitting and the recalibration: what each member sees, and what the checks then say."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import stats
from shortcuts import including
from torch import nn
from toys import NO_NETWORK, QUICK, VECTOR, job_of, vector_fields, write_analysis

import skysieve
from skysieve.checks.coverage import joint_p_value
from skysieve.checks.learning_curve import LearningCurve
from skysieve.checks.ranks import rank_p_values
from skysieve.inference.npe import MixturePosterior
from skysieve.inference.recalibration import COMMON, Recalibration, terms_of
from skysieve.parameters.priors import Marginal, Prior
from skysieve.report.words import more_sentence
from skysieve.summaries.heads import TruncatedMixture
from skysieve.summaries.regression import Regression, best_shares
from skysieve.summaries.targets import modal_columns, targets
from skysieve.training.loop import Schedule, fit

pytestmark = pytest.mark.filterwarnings("ignore::skysieve.UntrustedScaleWarning")

FLAT = Prior(dict.fromkeys("ab", Marginal("uniform", -1, 1)))


def mixtures(centre, sigma, slope=0.0):
    """For `FLAT`, from centres and widths (n, components, 2)."""
    centre, sigma = map(torch.tensor, np.broadcast_arrays(centre, sigma))
    slopes = torch.tensor([[0, 0], [slope, 0]]).double().expand(*centre.shape, 2)
    log_weights = torch.zeros_like(centre[..., 0]).log_softmax(1)
    q = TruncatedMixture(log_weights, centre, sigma, slopes, torch.tensor(FLAT.edges))
    return MixturePosterior(FLAT, np.ones((len(centre), 1)), q)


def test_a_truncated_mixture_is_the_density_of_its_samples_up_to_the_edges():
    posterior = mixtures([[[1.5, -1.0], [-2.5, 0.5]]], [[[0.5, 0.8], [1.0, 0.3]]], 0.6)
    axis = (np.arange(300) + 0.5) / 150 - 1
    log_q = posterior.log_prob(np.stack(np.meshgrid(axis, axis, indexing="ij"), -1).reshape(-1, 2))
    mass = np.exp(log_q).reshape(10, 30, 10, 30).sum((1, 3)) / 150**2
    counts = np.histogram2d(*posterior.sample(40000, seed=0)[0].T, 10, [(-1, 1)] * 2)[0]
    assert mass.sum() == pytest.approx(1, abs=0.002) and counts.sum() == 40000
    assert (np.abs(counts - 40000 * mass) < 4.5 * np.sqrt(40000 * mass + 1)).all()


def recalibrated(widths, cuts, n, rng):
    """Errors are 0.05, and the posteriors at each of the `cuts` claim `widths` times that."""
    kind, truth = rng.integers(len(cuts), size=n), rng.uniform(-1, 1, (n, 2))
    centre, terms = rng.normal(truth, 0.05)[:, None], terms_of(cuts, np.tile(cuts - 0.5, 4))

    def posterior_at(power):
        return mixtures(centre, (0.05 * widths[kind] / np.sqrt(power))[:, None, None])

    found = Recalibration.fit(posterior_at, truth, terms[kind], np.arange(n), rng)
    return found, found.power(terms), posterior_at(found.power(terms[kind])), truth


def test_the_recalibration_undoes_each_cuts_error_in_the_width(rng):
    widths, cuts = np.array([1.0, 1.15, 0.87]), np.array([[1.0, 1.0], [1.0, 0.0], [0.0, 1.0]])
    np.testing.assert_allclose(recalibrated(widths, cuts, 9000, rng)[1] ** 0.5, widths, rtol=0.04)


def test_a_gross_error_is_mended_and_reported_as_it_was(rng):
    found, power, *_ = recalibrated(np.array([0.5]), np.ones((1, 1)), 2000, rng)
    assert power[0] ** 0.5 == pytest.approx(0.5, rel=0.06)
    half = 2 * stats.norm.cdf(0.5 * stats.norm.ppf(0.75)) - 1
    assert found.raw_coverage[10] == pytest.approx(half, abs=0.03)


@pytest.mark.parametrize(("thin", "low", "high"), [(0.1, 0.9, 1.1), (0.25, 1.2, 3)])
def test_a_degeneracy_drawn_too_thick_counts_where_an_amplitude_is_marginalised(
    thin, low, high, rng
):
    """Errors are 1 along a = b and 0.1 across it, so each one's own interval is all but right."""
    axes, n = np.array([[1, 1, 0], [1, -1, 0], [0, 0, 1]]), 1500

    def posterior_at(power):
        root = axes * np.array([[1], [thin], [1]]) / power[0] ** 0.5
        return SimpleNamespace(
            prior=SimpleNamespace(draw=lambda m, rng: np.zeros((m, 3))),
            draw=lambda m, rng: rng.standard_normal((n, m, 3)) @ root,
            relative_likelihood=lambda u: -((u @ np.linalg.inv(root)) ** 2).sum(-1) / 2,
        )

    truth, terms = (rng.normal(0, [1, 0.1, 1], (n, 3)) @ axes)[:, :2], np.full((n, 1), COMMON)
    assert (
        low
        < Recalibration.fit(posterior_at, truth, terms, np.arange(n), rng).power(terms)[0]
        < high
    )


def test_a_null_that_repeats_the_fit_keeps_its_rate_and_gains_power(rng):
    """Each trial recalibrates on the fields that it then tests."""
    p_values = []
    for _ in range(60):
        found, _, posterior, truth = recalibrated(np.ones(1), np.ones((1, 1)), 150, rng)
        u, ids = posterior.draw(100, rng), np.arange(150)
        narrow = u.mean(1, keepdims=True) + 0.85 * (u - u.mean(1, keepdims=True))
        ranks = [((x < truth[:, None]).sum(1) + 0.5) / 101 for x in (u, narrow)]
        p_values.append(
            [[joint_p_value(r, np.ones(150), ids, rng, f)[0] for f in (found, None)] for r in ranks]
        )
    faithful, narrow = np.swapaxes(p_values, 0, 1)
    assert 0.08 < (faithful[:, 0] < 0.25).mean() < 0.4
    assert np.median(narrow[:, 0]) < 0.7 * np.median(narrow[:, 1])


def test_pooled_ranks_count_each_score_in_its_own_fold():
    null, folds = np.array([1.0, 2, 3, 10, 20, 30]), np.repeat([0, 1], 3)
    scores = np.array([[2.5, 99], [5.0, 99]])
    p = rank_p_values(scores, null, np.ones(6), np.arange(6), folds=folds)
    np.testing.assert_allclose(p, [(1 + 1 + 3) / 7, 1 / 7])


def test_a_member_stops_where_the_others_did_best():
    """All weights rise at each step. The first member's own fold would have it never start."""
    model = nn.ParameterList([torch.zeros(2)])
    fit(
        model,
        lambda m, rng, step: -m[0].sum(),
        lambda m: [m[0][0].item(), -m[0][1].item()],
        Schedule(30, 0.1, interval=10),
        seed=0,
        stage="test",
    )
    assert model[0][0] > 0.5 and model[0][1] == 0


def test_moped_finds_a_signal_that_is_spread_thinly_and_the_blend_prefers_it(rng):
    slopes, u = rng.standard_normal((2, 1500)), rng.standard_normal((600, 2))
    z = u @ slopes + 2 * rng.standard_normal((600, 1500))
    fits = [method(z[:200], u[:200], np.ones(200)) for method in (Regression.fit, Regression.moped)]
    errors = np.array([regression(z[200:])[:, :2] - u[200:] for regression in fits])
    assert errors[1].std() < 1.15 * 2 / np.sqrt(1500)
    assert best_shares(errors)[1] > 0.8


@pytest.mark.parametrize("knows_sign", [True, False])
def test_a_square_is_kept_only_where_it_tells_modes_apart(knows_sign, rng):
    u = rng.uniform(-1.7, 1.7, (1500, 2))
    t = targets(u) + 0.1 * rng.standard_normal((1500, 7))
    t[:, [0, 2, 5]] = t[:, [0, 2, 5]] if knows_sign else 0.05 * rng.standard_normal((1500, 3))
    assert modal_columns(t, u).tolist() == ([] if knows_sign else [4])


def test_folds_keep_simulations_whole_and_share_them_all_out(tmp_path, rng):
    theta = rng.uniform(-1, 1, (120, 2))
    x = theta.repeat(15, 0) + rng.standard_normal((1800, 2))
    simulations, held = job_of(write_analysis(tmp_path, x, theta)).simulations, []
    for fold in range(5):
        sets = [set(rows // 15) for rows in vars(simulations.without(fold).split).values()]
        assert sum(map(len, sets)) == len(set().union(*sets)) == 120 and len(sets[1]) == 20
        held += sets[2]
    assert sorted(held) == [*range(120)]


@including("every fold")
def test_a_simulation_is_predicted_and_ranked_by_models_that_never_saw_it(tmp_path, rng):
    """With 300 entries of pure noise, a member that had seen one would know its parameters."""
    theta, x = rng.uniform(-1, 1, (150, 2)), rng.standard_normal((150, 300))
    analysis = skysieve.run(
        write_analysis(tmp_path, x, theta, extra=NO_NETWORK + QUICK), tmp_path / "run"
    )
    assert len(analysis.calibration_rows) == 150 and not analysis.results["learned"]
    assert analysis.check(1e3 * x[0]).p_value == pytest.approx(1 / 151)
    errors = analysis.posterior(x, np.inf).sample(100, seed=0).mean(1) - theta
    assert errors.std() > 0.95 * theta.std()
    assert stats.kstest(analysis.check(x).p_value, "uniform").pvalue > 0.01


def test_probes_that_are_cut_differently_are_weighed_as_their_errors_say(tmp_path, rng):
    """Each probe has a poor entry on large scales, and a good one on small scales."""
    u = rng.standard_normal((6000, 1))
    x = u[..., None] + [1, 0.2] * rng.standard_normal((6000, 2, 2))
    np.savetxt(tmp_path / "k.txt", [1.0, 2.0])
    extra = f"[probes]\np = [0]\nq = [1]\n[scales]\nladder = [1.0, inf]\n{NO_NETWORK}{QUICK}"
    geometry, prior = VECTOR + '\nentry_scales = "k.txt"', "a = { normal = [0, 1] }"
    config = write_analysis(tmp_path, x[:4000], u[:4000], geometry, prior, extra, "a")
    analysis = skysieve.run(config, tmp_path / "run")
    for p, q, precision in ((np.inf, 1, 28), (np.inf, np.inf, 53), (1, 1, 3), ("off", 1, 2)):
        mean = analysis.posterior(x[4000:], {"p": p, "q": q}).sample(100, seed=0).mean(1)
        assert (mean - u[4000:]).std() == pytest.approx(precision**-0.5, rel=0.06)


def test_a_thin_tail_outside_the_prior_does_no_harm(tmp_path, rng):
    theta = np.vstack([rng.uniform(-1, 1, (600, 2)), rng.uniform(-40, 40, (15, 2))])
    x = vector_fields(np.where(np.abs(theta) > 1, np.sin(theta), theta), rng)
    config = write_analysis(tmp_path, x, theta, extra=NO_NETWORK + "[training]\nsteps = 100")
    samples = skysieve.run(config, tmp_path / "run").posterior(np.zeros(8), np.inf).sample(2000, 0)
    np.testing.assert_allclose(samples.std(1), 0.1, rtol=0.12)


def test_coverage_tests_other_priors_and_catches_errors_a_fifth_too_small(vector_run, monkeypatch):
    other = {"a": {"uniform": [-0.5, 0.5]}}
    assert vector_run.coverage(priors=other).passes
    with pytest.raises(skysieve.InputError, match="cannot be tested under this prior"):
        vector_run.coverage(priors={"a": {"uniform": [0, 0.01]}})
    estimator, changed = vector_run._model.estimator, {}
    for kind, found in vars(estimator.recalibrations).items():
        if found:
            tighter = np.eye(len(found.coefficients))[0] * np.log(0.8**-2) / COMMON
            changed[kind] = replace(found, coefficients=found.coefficients + tighter)
    monkeypatch.setattr(estimator, "recalibrations", replace(estimator.recalibrations, **changed))
    assert not vector_run.coverage().passes and not vector_run.coverage(priors=other).passes


def test_fields_together_and_derived_parameters_are_tested(tmp_path, rng):
    """A simulation's four fields share an error, which more of them do not average away."""
    theta = rng.uniform(-1, 1, (400, 2))
    x = vector_fields(rng.normal(theta, 0.1).repeat(4, 0), rng)
    extra = NO_NETWORK + "[training]\nsteps = 300\n[derived]\nsum = 'a + b'"
    analysis = skysieve.run(write_analysis(tmp_path, x, theta, extra=extra), tmp_path / "run")
    together = analysis.validation.together
    assert together.passes and together.tests[-1] == "rank of sum"
    np.testing.assert_allclose(together.mean_z2, 1, atol=0.25)
    posterior = analysis.posterior(vector_fields(np.zeros((4, 2)), rng), together=True)
    np.testing.assert_allclose(posterior.sample(2000, 0).std(1), np.hypot(0.1, 0.05), rtol=0.12)
    stage = analysis._model.validation
    stage.result = replace(stage.result, together=replace(together, p_value=0.001))
    with pytest.warns(skysieve.UntrustedScaleWarning, match="together fail their coverage"):
        analysis.posterior(x[:4], np.inf, together=True)


@pytest.mark.parametrize(
    ("error", "helps", "words"),
    [
        (1.2, True, "20.0% larger"),
        (1.04, False, "the same to within"),
        (0.9, False, "10.0% smaller"),
    ],
)
def test_the_advice_follows_errors_that_fall_or_rise(error, helps, words):
    curve = LearningCurve([0.5], [error], None, 0.05, [0.025])
    assert curve.more_would_help == helps
    assert words in more_sentence({"more_simulations": vars(curve) | {"would_help": helps}})


def test_later_stages_train_on_honest_errors(tmp_path, rng):
    """With nothing to learn, and three near copies of each simulation, nothing seems learned."""
    theta = rng.uniform(-1, 1, (100, 2))
    x = rng.standard_normal((100, 200)).repeat(3, 0) + 0.5 * rng.standard_normal((300, 200))
    config = write_analysis(tmp_path, x, theta, extra=NO_NETWORK + QUICK)
    stored = skysieve.run(config, tmp_path / "run")._model.estimator.compressor.linear.stored
    assert np.corrcoef(stored[:, 0, 0], theta[:, 0].repeat(3))[0, 1] < 0.3


def test_counts_that_repeat_by_chance_are_not_taken_for_simulations(tmp_path, rng):
    def counts(theta):
        return rng.poisson(30 * np.exp(np.tile(theta, 6)))

    np.savetxt(tmp_path / "k.txt", np.arange(1.0, 13.0))
    theta, extra = (
        rng.uniform(-1, 1, (600, 2)),
        f"[scales]\nladder = [2.0, inf]\n{NO_NETWORK}{QUICK}",
    )
    config = write_analysis(
        tmp_path, x := counts(theta), theta, VECTOR + '\nentry_scales = "k.txt"', extra=extra
    )
    model = skysieve.run(config, tmp_path / "run")._model
    found = model.pool.statistics.recognise(
        skysieve.FieldSet.of(model.design.open(np.vstack([x, counts(theta)])))
    )
    assert found.tolist() == [*range(600), *[-1] * 600]


def test_twins_of_the_runs_own_simulations_show_their_contamination_alone(vector_run):
    x = np.load(vector_run.path.parent / "fields.npy")[:40]
    (found,) = vector_run.search({"faint": (x + 1e-6, x)}).contaminations
    assert max(shift.sigmas + shift.error for shift in found.shifts) < 1e-3


def test_one_box_can_fail_where_a_fold_is_too_small_for_its_null(tmp_path, rng):
    theta, priors = (
        rng.uniform(-1, 1, (600, 2)),
        "a = { normal = [0, 0.2] }\nb = { normal = [0, 0.2] }",
    )
    x = vector_fields(theta.repeat(3, 0), rng)
    config = write_analysis(tmp_path, x, theta, priors=priors, extra=NO_NETWORK + QUICK)
    verdict = skysieve.run(config, tmp_path / "run").check(x[:3] + np.arange(8), together=True)
    assert verdict.approximate and not verdict.passes[0]
