"""Fields of one universe: x = a (+ b) + a shared nuisance + the box's offset + noise."""

from functools import partial

import numpy as np
import pytest
from scipy import stats
from toys import NO_NETWORK, small_analysis, vector_fields, write_analysis

import skysieve
from skysieve import InputError
from skysieve.checks.together import JointScores
from skysieve.inference import convergence, mcmc
from skysieve.inference.nuisances import relevant_nuisances
from skysieve.simulations.observations import observe

pytestmark = pytest.mark.filterwarnings("ignore::skysieve.UntrustedScaleWarning")

SHARED, BOX, NOISE, PER_BOX = 0.06, 0.15, 0.2, 4
RESPONSE = np.array([[1, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1]])
NUISANCE = np.array([1, 1, 1, 0, 0, 0])


def universe(theta, nuisance, boxes, rng, per_box=PER_BOX):
    offsets = BOX * rng.standard_normal((boxes, 6)).repeat(per_box, 0)
    noise = NOISE * rng.standard_normal(offsets.shape)
    return np.asarray(theta) @ RESPONSE + SHARED * nuisance * NUISANCE + offsets + noise


def drawn(boxes, rng):
    theta = rng.uniform(-1, 1, 2)
    return theta, universe(theta, rng.standard_normal(), boxes, rng)


@pytest.fixture(scope="module")
def analysis(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("together"), np.random.default_rng(4)
    table = np.column_stack([rng.uniform(-1, 1, (2000, 2)), rng.standard_normal(2000), range(2000)])
    x = np.concatenate([universe(row[:2], row[2], 1, rng) for row in table])
    config = write_analysis(
        folder, x, table, names="a b nuisance seed", extra=NO_NETWORK + "[training]\nsteps = 120"
    )
    return skysieve.run(config, folder / "run")


def mean_scores_of(analysis):
    """The verdict that a recipe with any tests can use: on the fields' mean scores."""
    model = analysis._model
    joint = JointScores(model.calibrator, model.pool)
    return lambda x: joint(observe(model.design, x, None, True, None))


@pytest.mark.parametrize("mean_scores", [False, True])
@pytest.mark.parametrize(("boxes", "approximate"), [(1, False), (15, True)])
def test_faithful_universes_get_valid_p_values(analysis, rng, boxes, approximate, mean_scores):
    check = mean_scores_of(analysis) if mean_scores else partial(analysis.check, together=True)
    verdicts = [check(drawn(boxes, rng)[1]) for _ in range(300)]
    p = np.concatenate([verdict.p_value for verdict in verdicts])
    assert p.shape == (300,)
    assert verdicts[0].approximate == approximate
    # An exact null is of 200 simulations, whose own scatter counts too.
    error = np.sqrt(0.05 * 0.95 * (1 / 300 + (not approximate) / 200))
    assert np.mean(p <= 0.05) < 0.05 + 3 * error
    # A synthetic null may err towards passing, but never towards failing.
    sides = "greater" if approximate else "two-sided"
    assert stats.kstest(p, "uniform", alternative=sides).statistic < 0.14


def test_a_fault_that_no_field_shows_is_found_together(analysis, rng):
    x = drawn(30, rng)[1]
    x[:, 4] += 0.22
    assert analysis.check(x).passes.mean() > 0.8
    assert analysis.check(x, together=True).p_value[0] <= 0.01
    assert analysis.explain(x, together=True).causes[0].text.startswith("entry 4 is high")


def test_mean_scores_find_a_fault_that_few_fields_show(analysis, rng):
    check, fault = mean_scores_of(analysis), np.array([0, 0, 0, 0, 0.7, 0])
    universes = [drawn(30, rng)[1] + fault for _ in range(10)]
    assert np.mean([analysis.check(x).passes.mean() for x in universes]) > 0.7
    assert np.mean([check(x).passes[0] for x in universes]) <= 0.2


def test_fields_of_different_universes_fail(analysis, rng):
    x = np.concatenate([drawn(1, rng)[1] for _ in range(15)])
    assert analysis.check(x).passes.mean() > 0.8
    assert analysis.explain(x, together=True).test == "agreement of fields"
    assert not analysis.check(x, together=True).passes[0]


@pytest.mark.parametrize(("boxes", "per_box"), [(1, 4), (15, 4), (15, 1)])
def test_what_fields_share_is_counted_once(analysis, rng, boxes, per_box):
    x = universe([0.2, -0.3], 0.0, boxes, rng, per_box)
    groups = np.arange(boxes).repeat(per_box)
    order = rng.permutation(len(x))
    posterior = analysis.posterior(x[order], scale=np.inf, together=True, groups=groups[order])
    samples = posterior.sample(4000, seed=0)[0]
    own = (BOX**2 + NOISE**2 / per_box) / (3 * boxes)
    sigma, mean = np.sqrt([own + SHARED**2, own]), x.mean(0) @ RESPONSE.T / 3
    np.testing.assert_allclose(samples.std(0), sigma, rtol=0.2)
    assert (np.abs(samples.mean(0) - mean) < 0.5 * sigma).all()
    peak = -np.log(2 * np.pi * samples.std(0).prod())
    assert posterior.log_prob(samples.mean(0)[None])[0, 0] == pytest.approx(peak, abs=0.1)


def test_a_universe_far_away_fails_and_stays_inside_the_prior(analysis, rng):
    x = drawn(5, rng)[1] + 30
    assert analysis.check(x, together=True).trusted_scale.tolist() == [0]
    assert np.abs(analysis.posterior(x, np.inf, together=True).sample(100, seed=0)).max() <= 1


def test_seeds_and_row_numbers_are_not_nuisances(rng):
    u, others = rng.uniform(-1, 1, (1000, 1)), rng.random((1000, 4))
    y = u + others[:, [2]] * [1, 0, 0] + 0.3 * rng.standard_normal((1000, 3))
    table = np.column_stack([others[:, 0], (others[:, 1:] * [0, 1e9, 1e9]).round()])
    assert relevant_nuisances(y, u, table, np.arange(1000)) == [0, 2]


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    folder = tmp_path_factory.mktemp("few")
    return skysieve.run(small_analysis(folder, 400), folder / "run")


@pytest.mark.parametrize(("fields", "one_box"), [(30, False), (500, False), (6, True)])
def test_false_alarms_hold_for_many_fields_and_few_simulations(few, rng, fields, one_box):
    """Here the emulator's error, not the fields' noise, is what the null must get right."""
    groups, p = np.arange(fields) * (not one_box), []
    for theta in rng.uniform(-1, 1, (100, 2)):
        x = vector_fields(np.tile(theta, (fields, 1)), rng)
        p.append(few.check(x, together=True, groups=groups).p_value[0])
    assert np.mean(np.array(p) <= 0.05) <= 0.1


def test_a_rung_that_leaves_a_parameter_unmeasured_gives_no_false_alarms(tmp_path, rng):
    np.savetxt(tmp_path / "k.txt", np.arange(1.0, 9.0))
    geometry = 'kind = "vector"\nentry_scales = "k.txt"'
    extra = '[scales]\nladder = [1.0, inf]\n[training]\nsteps = 10\n[inference]\nroute = "flow"'
    analysis = skysieve.run(
        small_analysis(tmp_path, 1500, geometry=geometry, extra=extra), tmp_path / "run"
    )
    universes = vector_fields(rng.uniform(-1, 1, (30, 2)).repeat(50, 0), rng).reshape(30, 50, 8)
    assert np.mean([analysis.check(x, together=True).passes[0] for x in universes]) >= 0.85


def test_a_posterior_that_cannot_be_sampled_leaves_the_verdict(
    analysis, rng, tmp_path, monkeypatch
):
    monkeypatch.setattr(convergence, "MAX_STUCK", -1)
    monkeypatch.setattr(mcmc, "MAX_THINNING", 1)
    x = universe([0, 0], 0, 1, rng)
    found = analysis.apply(x, tmp_path, together=True)["observations"]["observation"]
    assert found["p_value"] == analysis.check(x, together=True).p_value[0]
    assert (found["chains"], found["constraints"]["a"]["mean"]) == ([], None)
    with pytest.raises(skysieve.SamplingError, match="The sampler failed"):
        analysis.posterior(x, np.inf, together=True).sample(10)


def test_bad_groups_copies_and_mixed_truths_are_refused(box_run, rng):
    x = rng.random((3, 2, 24, 24))
    with pytest.raises(InputError, match="one label for each of the 3"):
        box_run.check(x, together=True, groups=[0, [1, 2], 3])
    with pytest.raises(InputError, match="Add together=True"):
        box_run.check(x, groups=[0, 1, 2])
    with pytest.raises(InputError, match="field 2 is a copy of field 0"):
        box_run.check(x[[0, 1, 0]], together=True)
    with pytest.raises(InputError, match="not one universe"):
        box_run.examine(x, rng.random((3, 2)), together=True)
