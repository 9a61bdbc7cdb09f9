"""Formulas, constraints and derived parameters."""

import getdist
import numpy as np
import pytest
from scipy import stats

from skysieve import InputError
from skysieve.inference.chains import Chain, chain_files, latex
from skysieve.inference.nuisances import independent
from skysieve.io.tables import read_table
from skysieve.parameters.expressions import Expression
from skysieve.parameters.priors import Marginal, Prior
from skysieve.parameters.support import cut_to_simulations
from skysieve.parameters.weights import (
    follows_closely,
    levelling_weights,
    own_marginal,
    prior_weights,
)

BOX = {
    "Om": Marginal("uniform", 0.1, 0.5),
    "s8": Marginal("uniform", 0.4, 1.4),
    "w0": Marginal("uniform", -2.0, -1 / 3),
}
COSMOGRID = Prior(
    BOX,
    {"polygon": "1.15 <= s8 + 2.5 * Om <= 1.9", "w": "w0 >= -1 / (1 - Om) + 0.01"},
    {"S8": "s8 * (Om / 0.3)^0.5"},
)
SQUARE = {name: Marginal("uniform", 0, 1) for name in "ab"}
TRIANGLE = Prior(SQUARE, {"order": "a < b"})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a + b^2 * 3", lambda a, b: a + b**2 * 3),
        ("-a ** 2 / (1 +\n b)", lambda a, b: -(a**2) / (1 + b)),
        ("2 ** -1 \N{MINUS SIGN} max(a, b)", lambda a, b: 0.5 - np.maximum(a, b)),
        ("log10(sqrt(a)) * pi", lambda a, b: np.log10(a) / 2 * np.pi),
        ("9 ** 9 ** 9 ** 9 * a", lambda a, b: np.inf * a),
    ],
)
def test_formulas_agree_with_numpy(text, expected, rng):
    a, b = rng.random((2, 5))
    np.testing.assert_allclose(Expression(text, "ab", "f", False)({"a": a, "b": b}), expected(a, b))


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os').getcwd()",
        "a.real",
        "[a][0]",
        "(lambda: 1)()",
        "'a' * 9",
        "exp(a, out=a)",
        "exp(a, b)",
        "a if b else 1",
        "a < b",
        "True",
        "a; b",
        "a # + b",
        "a\0",
        "",
        "-" * 900 + "a",
        "(" * 400 + "a" + ")" * 400,
        "a+" * 600 + "a",
    ],
)
def test_anything_else_is_refused(text):
    with pytest.raises(InputError, match=r"^f\b"):
        Expression(text, "ab", "f", False)


def test_inequalities_may_be_copied_from_a_paper():
    allowed = Expression("0.2 ≤ a and 0.5 ≥ a", "a", "f", True)({"a": np.array([0.1, 0.2, 0.6])})
    assert allowed.tolist() == [False, True, False]


def test_cosmogrids_constraints_keep_the_published_share(rng):
    assert COSMOGRID.volume == pytest.approx(0.384, abs=0.003)
    theta = COSMOGRID.physical(COSMOGRID.draw(2000, rng))
    assert (np.abs(theta[:, 1] + 2.5 * theta[:, 0] - 1.525) <= 0.375).all()
    np.testing.assert_allclose(
        COSMOGRID.with_derived(theta)[:, 3], theta[:, 1] * np.sqrt(theta[:, 0] / 0.3)
    )


def test_a_constrained_prior_is_normalised_and_has_the_right_marginals(rng):
    u = TRIANGLE.draw(2000, rng)
    a, jacobian = TRIANGLE.physical(u)[:, 0], np.sqrt(12)
    assert stats.kstest(a, stats.beta(1, 2).cdf).pvalue > 0.001
    np.testing.assert_allclose(np.exp(TRIANGLE.log_density(u)) * jacobian**2, 2, rtol=0.01)
    marginal = np.exp(TRIANGLE.log_marginal(u, [0])) * jacobian
    np.testing.assert_allclose(marginal, 2 * (1 - a), atol=0.01)
    assert (TRIANGLE.log_density(u[:, ::-1]) == -np.inf).all()


def test_simulations_are_weighted_to_a_constrained_prior(rng):
    theta = np.sort(rng.random((3000, 2)), axis=1)
    assert (prior_weights(TRIANGLE, theta) == 1).all()
    assert cut_to_simulations(Prior(SQUARE), theta).volume == pytest.approx(0.5, abs=0.03)
    crowded = np.vstack([theta, rng.uniform([0.1, 0.5], [0.4, 0.8], (3000, 2))])
    crowd = (np.abs(crowded - [0.25, 0.65]) < 0.15).all(1)
    share = np.average(crowd, weights=prior_weights(TRIANGLE, crowded))
    assert share == pytest.approx(0.18, abs=0.02)


def test_the_real_cosmogrid_grid_is_weighted_to_its_wide_prior(shared):
    path = shared / "des/cosmogrid/cosmogridv1_grid_params_reconstructed.csv"
    theta = read_table(path, list(BOX)).values
    w = prior_weights(COSMOGRID, theta)
    narrow = [np.abs(x[:, 2] + 1) < 0.25 for x in (theta, COSMOGRID.reference)]
    assert narrow[0].mean() > narrow[1].mean() + 0.2
    assert np.average(narrow[0], weights=w) == pytest.approx(narrow[1].mean(), abs=0.02)
    assert cut_to_simulations(COSMOGRID, theta) is COSMOGRID
    assert cut_to_simulations(Prior(BOX), theta).volume == pytest.approx(COSMOGRID.volume, abs=0.04)


@pytest.mark.parametrize(
    "true", [Marginal("uniform", 1, 9), Marginal("log_uniform", 1, 9), Marginal("normal", 1, 9)]
)
def test_the_simulations_own_distribution_is_recognised(true, rng):
    values = true.quantile(rng.random(1000))
    found = own_marginal(values)
    assert found.kind == true.kind
    np.testing.assert_allclose(found.cdf(values), true.cdf(values), atol=0.04)
    assert (levelling_weights(Prior({"a": found}), values[:, None]) == 1).all()


def test_an_even_design_with_empty_corners_is_not_levelled_but_a_crowd_in_it_is(rng):
    theta = COSMOGRID.reference[rng.permutation(20000)[:3000]]
    assert (levelling_weights(Prior(BOX), theta[:1000]) == 1).all()
    crowd = np.abs(theta[:, 2] + 1) < 0.2
    chosen = crowd | (np.arange(3000) < 750)
    w = levelling_weights(Prior(BOX), theta[chosen])
    assert np.average(crowd[chosen], weights=w) == pytest.approx(crowd.mean(), abs=0.08)


def test_a_column_that_the_parameters_determine_is_no_nuisance(rng):
    theta = COSMOGRID.reference[rng.permutation(20000)[:1000]]
    free = rng.random(1000)
    columns = np.column_stack([COSMOGRID.with_derived(theta)[:, 3], free, free + theta[:, 1]])
    kept = independent(columns, COSMOGRID.standardise(theta), 1000)
    assert kept.shape == (1000, 1)
    assert np.corrcoef(kept[:, 0], free)[0, 1] > 0.99


def test_names_become_latex():
    names = {
        "Omega_m": r"\Omega_{\mathrm{m}}",
        "S_8": "S_{8}",
        "eta": r"\eta",
        "H0": r"\mathrm{H0}",
    }
    assert {name: latex(name) for name in names} == names


def test_getdist_finds_parameters_under_names_that_files_could_not_have(tmp_path, rng):
    names = ["Omega_b", "omega_b", "w", "w_0"]
    prior = Prior({name: Marginal("uniform", 1e-9, 3e-9) for name in names})
    theta = prior.physical(prior.draw(200, rng))
    for name, data in chain_files("sky", Chain(theta, np.zeros(200)), prior).items():
        (tmp_path / name).write_bytes(data)
    chain = getdist.loadMCSamples(str(tmp_path / "sky"), no_cache=True)
    assert chain.getParamNames().list() == names and chain.ranges.getUpper("w_0") == 3e-9
    np.testing.assert_allclose(chain.mean(names), theta.mean(0), rtol=1e-9)


def test_a_mismatch_too_small_to_reweight_for_still_rules_out_the_flow():
    """CAMELS's sigma_8, under a log-uniform prior."""
    theta = np.linspace(0.6, 1, 1000)[:, None]
    stated, own = (Prior({"a": Marginal(kind, 0.6, 1)}) for kind in ("log_uniform", "uniform"))
    assert np.allclose(prior_weights(stated, theta), 1)
    assert follows_closely(own, theta) and not follows_closely(stated, theta)
