"""The default posterior, which marginalises systematics, against exact answers and faults."""

import json

import numpy as np
import pytest
from scipy.stats import chi2
from shortcuts import including
from toys import (
    BOX,
    NO_NETWORK,
    QUICK,
    VECTOR,
    edit,
    filtered,
    job_of,
    small_analysis,
    wavenumbers,
    write_analysis,
)

import skysieve
from skysieve import InputError, Systematic
from skysieve.checks.mistakes import other_mask
from skysieve.io.fields import Fields
from skysieve.report.words import terminal_summary
from skysieve.simulations.field_set import FieldSet
from skysieve.summaries.responses import commonest_value
from skysieve.systematics import spoiled

pytestmark = pytest.mark.filterwarnings("ignore::skysieve.UntrustedScaleWarning")

Q = wavenumbers(32)
SLOPES = np.array([[1.0, 0, 1, 0, 1, 0, 1, 0], [0, 1, 0, 1, 0, 1, 0, 1]])
LISTED = np.array([0, 0, 0, 0, 0.3, 0.1, 0.6, 0.2])
OWN, NOISE = np.array([1.0, 1, -1, -1, 0, 0, 0, 0]), 0.2


@pytest.fixture(scope="module", autouse=True)
def _fewer_copies():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spoiled, "ENOUGH_FIELDS", 2400)
        yield


def maps(theta, rng):
    """A lognormal field, whose amplitude follows a and whose slope follows b."""
    a, b = theta.T[:, :, None, None]
    transfer = 0.9 * np.exp(0.25 * a) * (np.maximum(Q, 1) / 8) ** (0.15 * b - 0.6)
    return np.exp(filtered(rng.standard_normal((len(theta), 32, 32)), transfer))


def suppressed(x, amplitude):
    return filtered(x, np.exp(amplitude / 2 * 1.25 * Q**2 / (Q**2 + 8**2)))


def noisy(x, level=0.2):
    noise = np.random.default_rng(8).standard_normal(x.shape)
    return x + level * x.std((-2, -1), keepdims=True) * noise


def vectors(theta, rng):
    return theta @ SLOPES + NOISE * rng.standard_normal((len(theta), 8))


def missed(posterior, truth):
    """The share of the 95% ellipses that leave the truth out."""
    samples = posterior.sample(300, seed=0)
    miss, precision = samples.mean(1) - truth, np.linalg.inv([np.cov(s.T) for s in samples])
    return np.mean(np.einsum("ni,nij,nj->n", miss, precision, miss) > chi2.ppf(0.95, 2))


@pytest.fixture(scope="module")
@including("systematics", "page")
def on_maps(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("maps"), np.random.default_rng(5)
    theta, sky = rng.uniform(-1, 1, (1200, 2)), maps(np.zeros((3, 2)), rng)
    np.save(folder / "loud.npy", noisy(sky[0]))
    np.save(folder / "hidden.npy", noisy(sky[1]))
    np.save(folder / "nonsense.npy", np.exp(3 * rng.standard_normal((32, 32))))
    extra = f"""{NO_NETWORK}[training]\nsteps = 800\n[inference]\nroute = "flow"
        [validation]\ntwo_point = false\n[scales]\nladder = [3.0, 6.0, 12.0, inf]
        [observations]
        loud = {{ fields = "loud.npy" }}
        hidden = {{ fields = "hidden.npy", blind = true }}
        nonsense = {{ fields = "nonsense.npy" }}"""
    return skysieve.run(
        write_analysis(folder, maps(theta, rng), theta, BOX, extra=extra), folder / "run"
    )


@pytest.fixture(scope="module")
def skies():
    rng = np.random.default_rng(6)
    return (truth := rng.uniform(-0.9, 0.9, (80, 2))), maps(truth, rng)


@pytest.fixture(scope="module")
@including("systematics")
def on_vectors(tmp_path_factory):
    """A listed contamination, whose amplitude has a normal prior, in a linear model."""
    folder, rng = tmp_path_factory.mktemp("vectors"), np.random.default_rng(7)
    theta, clean = rng.uniform(-1, 1, (2000, 2)), vectors(np.zeros((40, 2)), rng)
    np.save(folder / "clean.npy", clean)
    np.save(folder / "dust.npy", clean + LISTED)
    np.savetxt(folder / "k.txt", np.arange(1.0, 9.0))
    extra = f"""{NO_NETWORK}[training]\nsteps = 400\n[scales]\nladder = [2.0, 4.0, inf]
        [systematics]\nbuiltin = false
        [contaminations]\ndust = {{ fields = "dust.npy", reference = "clean.npy" }}"""
    geometry = VECTOR + '\nentry_scales = "k.txt"'
    config = write_analysis(folder, vectors(theta, rng), theta, geometry, extra=extra)
    return skysieve.run(config, folder / "run")


def exact(x, n=1):
    """The mean and covariance of (a, b, amplitude), for the mean x of n vectors."""
    design = np.vstack([SLOPES, LISTED]) / NOISE
    covariance = np.linalg.inv(n * design @ design.T + np.diag([0, 0, 2.0**-2]))
    return covariance @ design @ x * n / NOISE, covariance


def test_a_listed_contamination_is_marginalised_as_the_exact_answer_says(on_vectors, rng):
    x = vectors(np.zeros((10, 2)), rng) + LISTED
    x = x[on_vectors.default_cut(x)[:, 0] == np.inf]
    posterior, (mean, covariance) = on_vectors.posterior(x), exact(x.T)
    samples, sigma = posterior.sample(2000, seed=0), np.sqrt(covariance.diagonal())
    assert len(x) >= 7 and posterior.trusted.all() and samples.shape[2] == 2
    assert np.sqrt(np.mean(((samples.mean(1) - mean.T[:, :2]) / sigma[:2]) ** 2)) < 0.25
    assert np.allclose(samples.std(1).mean(0), sigma[:2], rtol=0.2)
    peak = -np.log(2 * np.pi * np.sqrt(np.linalg.det(covariance[:2, :2])))
    assert posterior.log_prob(mean.T[:, None, :2]).mean() == pytest.approx(peak, abs=0.3)


def test_the_budget_gives_the_amplitude_and_the_shift_that_it_would_cause(on_vectors, rng):
    x = vectors(np.zeros((1, 2)), rng)[0] + 2 * LISTED
    budget, (mean, covariance) = on_vectors.budget(x, np.inf), exact(x)
    (dust,) = budget.systematics
    assert (dust.name, dust.origin) == ("dust", "listed") and dust.absent < 0.01
    assert dust.amplitude == pytest.approx(mean[2], abs=0.15)
    assert dust.error == pytest.approx(np.sqrt(covariance[2, 2]), rel=0.2)
    assert np.allclose(dust.shifts, mean[2] * SLOPES @ LISTED / 4, atol=0.07)
    assert np.allclose(budget.std_without, NOISE / 2, rtol=0.15)
    assert on_vectors.explain(x).systematics[0].name == "dust"


def test_the_cut_is_searched_again_on_the_twins_that_were_not_fitted(on_vectors):
    plain, marginalised = on_vectors.robustness, on_vectors.robustness_with_systematics
    assert (plain.cut.item(), marginalised.cut.item()) == (4, np.inf)
    assert (
        marginalised.contaminations[0].shifts[-1].sigmas
        < 0.2
        < 2
        < plain.contaminations[0].shifts[-1].sigmas
    )


def test_fields_together_share_the_amplitude_and_are_not_shifted_by_it(on_vectors, rng):
    x = vectors(np.full((12, 2), 0.2), rng)
    clean, dusty = (on_vectors.posterior(y, together=True) for y in (x, x + LISTED))
    a, b = (posterior.sample(3000, seed=0)[0] for posterior in (clean, dusty))
    assert dusty.trusted.all() and np.abs((a - b).mean(0) / a.std(0)).max() < 0.4
    assert (a.std(0) < 0.55 * np.sqrt(exact(x[0])[1].diagonal()[:2])).all()


def test_another_prior_and_the_mean_summary_work_with_systematics(on_vectors, rng):
    x = vectors(np.zeros((4, 2)), rng)
    tight = on_vectors.posterior(
        x[0], np.inf, priors={"a": {"normal": [0.1, 0.01]}}, systematics=True
    )
    assert tight.sample(500, seed=0)[0, :, 0].std() == pytest.approx(0.01, rel=0.2)
    assert on_vectors.posterior(x, mean=True).sample(10, seed=0).shape == (1, 10, 2)


@pytest.mark.parametrize("fault", [noisy, lambda x: suppressed(x, -0.15)])
def test_a_fault_that_nobody_listed_misleads_only_the_plain_posterior(on_maps, skies, fault):
    truth, x = skies[0], fault(skies[1])
    answered = on_maps.default_cut(x)[:, 0] > 0
    posterior = on_maps.posterior(x[answered])
    assert answered.mean() > 0.8 and posterior.trusted.mean() > 0.95
    assert (
        missed(posterior, truth[answered])
        < 0.15
        < 0.6
        < missed(on_maps.posterior(x, np.inf), truth)
    )


def test_a_sky_that_passes_always_gets_a_posterior_and_each_verdict_is_calibrated(on_maps, skies):
    passes = on_maps.check(skies[1]).passes
    assert on_maps.default_cut(skies[1])[passes].all() and passes.mean() > 0.85
    assert on_maps.check(skies[1], systematics=True).passes.mean() > 0.85
    assert on_maps.coverage(systematics=True).passes


def test_a_scale_or_systematics_false_gives_the_simulations_as_they_are(on_maps, skies):
    x = skies[1][on_maps.check(skies[1]).passes][:5]
    given, off = on_maps.posterior(x, np.inf), on_maps.posterior(x, systematics=False)
    assert np.array_equal(given.sample(50, seed=0), off.sample(50, seed=0))
    wider = on_maps.posterior(x, np.inf, systematics=True).sample(1000, seed=0).std(1)
    assert 1.05 < wider.mean() / given.sample(1000, seed=0).std(1).mean() < 3


def test_a_cut_leaks_nothing_with_systematics(on_maps, skies):
    x = skies[1][:4]
    a, b = (
        on_maps.posterior(y, 6.0, systematics=True).sample(200, seed=0)
        for y in (x, filtered(x, np.where(Q >= 6, -20, 1)))
    )
    assert np.abs(a - b).max() < 1e-3


def test_a_systematic_is_named_and_measured(on_maps, skies):
    found = [on_maps.explain(x).systematics for x in noisy(skies[1][:3])]
    best = [each[0] for each in found if each]
    assert len(best) >= 2 and all(one.name == "noise" and one.p_value > 0.05 for one in best)
    assert all(abs(one.amplitude - 0.2) < 3 * one.error < 0.2 for one in best)


@pytest.mark.parametrize(("name", "amount"), [("gain", 3.0), ("offset", -0.9)])
def test_a_mistake_is_named_and_gets_no_posterior(on_maps, skies, name, amount):
    x = skies[1][1] * amount if name == "gain" else skies[1][1] + amount
    best = on_maps.explain(x).systematics[0]
    assert best.name == name and abs(best.amplitude - amount) < 2 * best.error < 0.6 * abs(amount)
    with pytest.raises(InputError, match="do not explain the misfit"):
        on_maps.posterior(x)


def test_another_mask_is_named_and_a_sky_that_passes_needs_no_explanation(on_maps, skies):
    x = skies[1][on_maps.check(skies[1]).passes][0]
    assert on_maps.explain(x).systematics == [] and on_maps.explain(x).explanation == ""
    masked = on_maps.explain(np.where(np.arange(32) < 8, 0, x)).systematics[0]
    assert (masked.name, masked.amplitude) == ("mask", 0.25)


def test_the_zeros_of_sparse_counts_are_not_taken_for_a_mask(rng):
    counts = FieldSet.of(Fields.observed(rng.poisson(0.5, (2, 32, 32)), (1, 32, 32)))
    usual = commonest_value(counts.fields, np.array([1]))[1]
    assert other_mask(counts, usual) is None and other_mask(counts, 0.001).amplitude > 0.5


def test_chance_gives_few_causes(on_maps, skies):
    assert sum(bool(on_maps.explain(x).causes) for x in skies[1][:40]) <= 5


def test_a_misfit_that_nothing_explains_is_cut_back_past_the_last_rung_that_passes(on_maps, skies):
    x = np.exp(filtered(np.log(skies[1][:20]), np.where((Q > 14) & (Q < 17), 1.6, 1)))
    stopped = on_maps.check(x, systematics=True).trusted_scale == 12
    cut = on_maps.default_cut(x)[stopped & ~on_maps.check(x).passes, 0]
    assert len(cut) >= 3 and (cut <= 6).all() and cut.any()


def test_the_filters_see_a_fault_that_the_other_tests_miss(on_maps, skies):
    x = suppressed(skies[1], -0.25)
    column = on_maps.check(x[:1]).tests.index("synthetic faults")
    faulty, clean = ((on_maps.check(y).test_p_values[:, -1] <= 0.05).mean(0) for y in (x, skies[1]))
    assert faulty[column] == faulty.max() > 0.4 and clean[column] < 0.15


def test_the_outputs_tell_the_story_and_keep_the_blinding(on_maps):
    results, page = on_maps.results, (on_maps.path / "report.html").read_text()
    loud, hidden, nonsense = results["observations"].values()
    assert not loud["passes"] and loud["systematics"]["passes"] and loud["trusted"]
    assert loud["constraints"]["a"]["std"] == pytest.approx(
        loud["systematics"]["budget"]["constraints"]["a"]["std"], rel=0.1
    )
    assert nonsense["cut"] is None and nonsense["systematics"]["safe_cut"] is None
    for words in ("Extra noise of", "Nothing that we know explains it", "passes coverage"):
        assert words in terminal_summary(results) and words in page
    budget = hidden["systematics"]["budget"]
    assert budget["constraints"] is None and not any(s["shifts"] for s in budget["systematics"])
    blind = on_maps.budget(on_maps.path.parent / "hidden.npy", np.inf)
    assert np.isnan([blind.mean, blind.std_without, blind.systematics[0].shifts]).all()


@including("systematics")
def test_your_own_operator_is_marginalised_and_an_edit_refits_only_what_it_must(tmp_path, rng):
    theta = rng.uniform(-1, 1, (800, 2))
    extra = f"{NO_NETWORK}[training]\nsteps = 200"
    config, out = (
        write_analysis(tmp_path, vectors(theta, rng), theta, extra=extra),
        tmp_path / "run",
    )

    def stages(function):
        skysieve.run(config, out, systematics=[Systematic("mine", function, 0.5)])
        return json.loads((out / "skysieve.json").read_text())["stages"]

    before, x = stages(lambda x, a, rng: x + a * OWN), vectors(np.zeros((1, 2)), rng) + 0.8 * OWN
    analysis = skysieve.load(out)  # which needs no operator
    assert not analysis.check(x).passes[0]
    amplitudes = {found.name: found.amplitude for found in analysis.explain(x).systematics}
    assert amplitudes["mine"] == pytest.approx(0.8, abs=0.3)
    after = stages(lambda x, a, rng: x - a * OWN)
    assert {name for name in before if before[name] != after[name]} == {
        name for name in before if name.startswith("systematics_")
    }


def test_swapped_channels_and_a_flipped_patch_are_named(tmp_path, rng):
    def fields(theta):
        x = maps(theta.repeat(2, 0), rng).reshape(-1, 2, 32, 32)[..., :16, :20]
        return np.where(mask, x * [[[1]], [[5]]], 0)

    mask, theta = np.arange(20) < 12 + np.arange(16)[:, None], rng.uniform(-1, 1, (300, 2))
    np.save(tmp_path / "mask.npy", mask)
    geometry = 'kind = "patch"\npixel_arcmin = 2.0\nmask = "mask.npy"'
    extra = f"{NO_NETWORK}[training]\nsteps = 30\n[validation]\ntwo_point = false"
    config = write_analysis(tmp_path, fields(theta), theta, geometry, extra=extra)
    analysis, x = skysieve.run(config, tmp_path / "run"), fields(np.zeros((3, 2)))
    x = x[analysis.check(x).p_value.argmax()]
    assert "swap of channel 0 and channel 1" in analysis.explain(x[::-1]).explanation
    assert "flipped top to bottom" in analysis.explain(x[:, ::-1]).explanation


@including("systematics")
def test_the_settings_choose_the_systematics_and_their_widths(tmp_path):
    np.savetxt(tmp_path / "k.txt", np.arange(1.0, 9.0))

    def widths(text, geometry=VECTOR + '\nentry_scales = "k.txt"'):
        job = job_of(small_analysis(tmp_path, geometry=geometry, extra=f"[systematics]\n{text}"))
        return {a["systematic"]: a["width"] for a in job.simulations.design.amplitudes}

    assert widths("") == {"power": 0.2, "trend": 0.2} and widths("", VECTOR) == {}
    assert widths("builtin = false") == {} and widths("power = false\ntrend = 1") == {"trend": 1}
    assert widths("builtin = false\npower = true\nnoise = false") == {"power": 0.2}
    for text, message in (("noise = 0.1", "does not apply"), ("power = -1", "width above 0")):
        with pytest.raises(InputError, match=message):
            widths(text)


@including("systematics")
def test_copies_stay_in_their_simulations_set_and_a_box_shares_its_amplitudes(tmp_path, rng):
    theta = rng.uniform(-1, 1, (200, 2))
    job = job_of(write_analysis(tmp_path, maps(theta.repeat(3, 0), rng), theta, BOX))
    clean, copied = job.simulations, job.spoiled.simulations
    for rows, copies in zip(vars(clean.split).values(), vars(copied.split).values(), strict=True):
        assert len(copies) == 4 * len(rows) and {*copied.groups[copies]} == {*clean.groups[rows]}
    by_box = copied.theta[:600].reshape(-1, 3, 5)
    assert (by_box == by_box[:, :1]).all() and len(np.unique(copied.theta[:, 2])) == 200 + 1800


@including("systematics")
def test_a_run_without_systematics_says_so(tmp_path):
    config = small_analysis(tmp_path, extra=QUICK)
    with pytest.raises(InputError, match="marginalises no systematics"):
        skysieve.run(config, tmp_path / "run").posterior(np.zeros(8), systematics=True)
    edit(config, "[simulations]", 'preset = "des-paper"\n[simulations]')
    with pytest.raises(InputError, match="does not marginalise"):
        skysieve.run(config, tmp_path / "other", systematics=[Systematic("a", print, 1.0)])
