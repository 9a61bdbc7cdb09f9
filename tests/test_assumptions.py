"""Fixed values, other experiments, tension and Bayes factors, where the answers are exact."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from cobaya.run import run as cobaya
from getdist import MCSamples
from scipy import stats
from toys import NOISE

import skysieve
from skysieve.config.priors import Changes
from skysieve.config.reading import parse
from skysieve.inference.assumptions import Assumptions, Simulated
from skysieve.inference.constraints import constraints_of
from skysieve.inference.external import open_external
from skysieve.io.chains import read_chain
from skysieve.parameters.priors import Boundary, Marginal, Prior

SIGMA, INF = NOISE / 2, np.inf
SKY = np.array([0.3, -0.1, 0.1, -0.4, 0.4, -0.2, 0.0, -0.5])  # a = 0.2 and b = -0.3


def gaussian(mean, sigma, names="ab"):
    return {"parameters": [*names], "mean": mean, "covariance": sigma**2 * np.eye(len(names))}


def assert_gaussian(samples, mean, sigma):
    np.testing.assert_allclose(samples.mean(0), mean, atol=0.15 * sigma)
    np.testing.assert_allclose(samples.std(0), sigma, rtol=0.08)


@pytest.mark.parametrize("sigma", [SIGMA, SIGMA / 30])
def test_an_experiment_multiplies_the_likelihood(vector_run, rng, sigma):
    theirs, width = np.array([0.3, -0.25]), (SIGMA**-2 + sigma**-2) ** -0.5
    mean = width**2 * (np.array([0.2, -0.3]) / SIGMA**2 + theirs / sigma**2)
    x = rng.normal(theirs, 2 * sigma, (30000, 2))  # a chain whose weights matter
    weights = np.exp(-((x - theirs) ** 2).sum(1) / 2 * (sigma**-2 - (2 * sigma) ** -2))
    chain = MCSamples(samples=x, weights=weights, names=["a", "b"])
    for entry in (gaussian(theirs, sigma), {"chain": chain}):
        posterior = vector_run.posterior(SKY, INF, external={"other": entry})
        assert_gaussian(posterior.sample(4000, seed=0)[0], mean, width)
        assert posterior.diagnostics.effective_size[0] > 1000


def test_a_chains_hard_limit_is_kept(vector_run, rng):
    chain = MCSamples(samples=0.2 + np.abs(rng.normal(0, SIGMA, (8000, 1))), names=["x"])
    entry = {"chain": chain, "parameters": {"a": "x"}}
    a = vector_run.posterior(SKY, INF, external={"other": entry}).sample(4000, 0)[0, :, 0]
    assert a.min() > 0.19
    assert a.mean() == pytest.approx(0.2 + SIGMA / np.sqrt(np.pi), abs=0.008)


def test_a_fixed_value_stays_as_a_constant_column(vector_run, tmp_path):
    edge = {"constraints": {"edge": "-1 < a"}, "priors": {"a": {"fixed": -1}}}
    sky = SKY - np.tile([1.1, 0], 4)
    posterior = vector_run.posterior(sky, INF, **edge)
    samples = posterior.sample(4000, seed=0)[0]
    assert posterior.names == ["a", "b"] and (samples[:, 0] == -1).all()
    assert_gaussian(samples[:, 1:], -0.3, SIGMA)
    log_p = posterior.log_prob([[-1, -0.3], [-0.9, -0.3]])[0]
    assert log_p == pytest.approx([stats.norm.logpdf(0, 0, SIGMA), -INF], abs=0.1)
    assert [c.kind for c in posterior.summary().constraints()[0].values()] == ["fixed", "interval"]
    posterior.write_chains(tmp_path / "chain")
    assert [*read_chain(tmp_path / "chain", 0)[0]] == ["b"]


def test_a_truncated_normal_prior(vector_run):
    prior = {"a": {"normal": [0.2, SIGMA], "limits": [0.2, INF]}}
    a = vector_run.posterior(SKY, INF, priors=prior).sample(4000, seed=0)[0, :, 0]
    assert a.min() >= 0.2 and a.mean() == pytest.approx(0.2 + SIGMA / np.sqrt(np.pi), abs=0.008)


@pytest.mark.parametrize(("distance", "sigma"), [(1.5, SIGMA), (4, SIGMA), (3, SIGMA / 30)])
def test_tension_is_the_parameter_shift(vector_run, distance, sigma):
    mean = np.array([0.2, -0.3]) + distance * np.hypot(SIGMA, sigma) * np.array([0.6, 0.8])
    found = vector_run.tension(SKY, gaussian(mean, sigma), INF)
    assert found.sigmas == pytest.approx(stats.norm.isf(np.exp(-(distance**2) / 2) / 2), abs=0.2)
    assert 0 < found.error < 0.2 and "uniform from -1 to 1" in repr(found)


@pytest.mark.parametrize(
    ("fixed", "shift"), [({"a": 0.35}, 0), ({"a": -1}, -1.1), ({"a": 0.1, "b": -0.3}, 0)]
)
def test_the_bayes_factor_is_the_savage_dickey_ratio(vector_run, fixed, shift):
    means = {"a": 0.2 + shift, "b": -0.3}
    each = ((stats.norm(means[name], SIGMA), value) for name, value in fixed.items())
    exact = sum(np.log(2 * q.pdf(value) / q.sf(-1)) for q, value in each)
    found = vector_run.bayes_factor(SKY + np.tile([shift, 0], 4), fixed, INF)
    assert found.log_ratio == pytest.approx(exact, abs=0.15) and 0 < found.error < 0.15


def test_cobaya_agrees_with_our_own_samples(vector_run):
    ours = {"run": str(vector_run.path), "fields": SKY, "scale": INF, "parameters": {"b": "beta"}}
    flat = {"prior": {"min": -1, "max": 1}, "ref": 0, "proposal": 0.1}
    info = {
        "likelihood": {
            "skysieve.cobaya.SkySieve": ours,
            "other": lambda a: stats.norm.logpdf(a, 0.3, SIGMA),
        },
        "params": {"a": flat, "beta": flat},
        "sampler": {"mcmc": {"seed": 0, "max_samples": 1500, "burn_in": 50, "Rminus1_stop": 0}},
    }
    chain = cobaya(info)[1].products()["sample"]
    own = vector_run.posterior(SKY, INF, external={"other": gaussian([0.3], SIGMA, "a")})
    samples = own.sample(4000, seed=0)[0]
    np.testing.assert_allclose(chain.mean(), samples.mean(0), atol=0.2 * SIGMA)
    np.testing.assert_allclose(chain.cov().diagonal() ** 0.5, samples.std(0), rtol=0.12)


def test_the_likelihood_is_zero_beyond_the_simulations(vector_run):
    with pytest.warns(skysieve.UntrustedScaleWarning, match="beyond the simulations"):
        log_l = vector_run.likelihood(SKY, INF)([[0.2, -0.3], [0.3, -0.3], [1.5, 0]])
    assert log_l - log_l[0] == pytest.approx([0, -0.5, -INF], abs=0.15)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"priors": {"a": {"fixed": 1.5}}}, "beyond the simulations"),
        ({"priors": {"a": {"fixed": 0}, "b": {"fixed": 0}}}, "Every parameter is fixed"),
        ({"priors": {"a": {"uniform": [0, 1], "limits": [0, 1]}}}, "go with `normal`"),
        ({"priors": {"a": {"normal": [0, 1], "limits": [1, 0]}}}, "limits is"),
        ({"priors": {"c": {"fixed": 0}}}, "'c' is not an inferred"),
        ({"external": {"x": gaussian([0, 0], 1, "ac")}}, "no parameter 'c'"),
        ({"external": {"x": gaussian([0, 0], 0)}}, "positive definite"),
        ({"external": {"x": gaussian([67.4], 0.5, "a")}}, "Check its units"),
        ({"external": {"x": gaussian([0], 1)}}, "give 2 means"),
        ({"external": {"x": {"chain": "no/such"}}}, "There is no chain"),
        (
            {"external": {"x": {"chain": MCSamples(samples=np.eye(9)[:, :2], names=["A", "b"])}}},
            'a = "A"',
        ),
    ],
)
def test_bad_assumptions_are_named(vector_run, changes, message):
    with pytest.raises(skysieve.InputError, match=message):
        vector_run.posterior(SKY, INF, **changes)


def test_both_kinds_of_chain_are_read_without_their_burn_in_or_any_code(tmp_path, rng):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "sprung").touch, ()

    x = np.column_stack([np.full(100, 2), np.zeros(100), np.arange(100), rng.random(100)])
    for i in (1, 2):
        np.savetxt(tmp_path / f"getdist_{i}.txt", x)
        np.savetxt(tmp_path / f"cobaya.{i}.txt", x, header="  weight  minuslogpost  step  S8")
    (tmp_path / "getdist.paramnames").write_text("step\tn\n\nS8*  S_8\n")
    (tmp_path / "getdist.py_mcsamples").write_bytes(pickle.dumps(Trap()))
    (tmp_path / "cobaya.updated.yaml").write_text(
        f"!!python/object/apply:os.mkdir ['{tmp_path}/sprung']"
    )
    for root in ("getdist", "cobaya"):
        columns, weights = read_chain(tmp_path / root, None)
        assert [*columns] == ["step", "S8"] and weights.tolist() == [2] * 140
        assert columns["step"].tolist() == [*range(30, 100)] * 2
    assert not (tmp_path / "sprung").exists()


def test_nested_samples_lose_no_burn_in(tmp_path, rng):
    x = rng.standard_normal((2000, 2))
    chi2 = (x**2).sum(1)
    rows = np.column_stack([np.ones(2000), chi2, x])[np.argsort(-chi2)]
    np.savetxt(tmp_path / "nested.txt", rows, header="weight minuslogpost a b")
    assert len(read_chain(tmp_path / "nested", None)[1]) == 2000


def test_a_chain_may_wrap_round_a_periodic_parameter(rng):
    prior = Prior({"phi": Marginal("periodic", 0, 2 * np.pi)})
    chain = MCSamples(samples=rng.normal(0.1, 0.2, (8000, 1)) % (2 * np.pi), names=["phi"])
    entry = parse(Changes, {"external": {"x": {"chain": chain}}}, "").external["x"]
    other = open_external("x", entry, Path(), prior, [])
    log_p = other.log_density(other.points({"phi": np.array([0.1, 2 * np.pi - 0.1])}, prior))
    assert log_p == pytest.approx(stats.norm.logpdf([0, 0.2], 0, 0.2), abs=0.05)


def test_a_value_is_fixed_only_among_the_simulations(rng):
    theta = np.vstack(
        [rng.uniform([-1, 0], [1, 1], (3000, 2)), rng.uniform([-0.1, -1], [0.1, 0], (300, 2))]
    )
    stated = Prior({"a": Marginal("uniform", -1, 1), "w": Marginal("uniform", 0, 1)})

    def fixed_at(w, prior):
        changes = parse(Changes, {"priors": {"w": {"fixed": w}}}, "")
        return Assumptions(prior).changed(changes, None, Simulated(theta, {}), Path()).quoted

    with pytest.raises(skysieve.InputError, match="beyond the simulations"):
        fixed_at(-0.9, stated)
    cut = stated.changed(boundaries=[Boundary(["w"], [-1.0], 0.0, 1.0)])
    assert not fixed_at(0.0, cut).boundaries  # it would else be past the simulations


def test_a_bounded_derived_parameter_is_a_limit(rng):
    prior = Prior({"a": Marginal("normal", 0, 1)}, derived={"s": "2 * a"})
    table = prior.with_derived(np.abs(rng.standard_normal((5000, 1))))
    assert constraints_of(table, prior)["s"][1].kind == "upper limit"
