"""Priors against the simulations' range: what is taken as it is, cut, or refused."""

import numpy as np
import pytest
from scipy import stats
from shortcuts import including
from toys import NOISE, vector_fields, write_analysis

import skysieve
from skysieve import InputError
from skysieve.parameters.priors import Boundary, Marginal, Prior
from skysieve.parameters.support import (
    cut_to_simulations,
    inequality,
    refuse_uncovered,
    share_cut_off,
)
from skysieve.parameters.weights import prior_weights

FLAT = {name: Marginal("uniform", -1, 1) for name in "abc"}


def is_taken_whole(prior, theta):
    refuse_uncovered(prior, theta)
    return cut_to_simulations(prior, theta) is prior


@pytest.mark.parametrize("n", [100, 400, 3000])
def test_priors_inside_the_simulations_are_taken_whole_however_tight(n, rng):
    for _ in range(10):
        theta, (a, b) = rng.uniform(-1, 1, (n, 3)), rng.uniform(-0.4, 0.4, 2)
        tight = {
            "a": Marginal("normal", a, 10 ** rng.uniform(-4, -1)),
            "b": Marginal("normal", b, 0.15),
        }
        for changes in ({}, tight, {"c": Marginal("uniform", 0.8, 1)}):
            assert is_taken_whole(Prior(FLAT | changes), theta)


@pytest.mark.parametrize("kind", ["uniform", "log_uniform", "normal"])
def test_simulations_drawn_from_the_prior_never_cut_it(kind, rng):
    prior = Prior({name: Marginal(kind, 1, 30) for name in "abc"}, {"order": "a < b"})
    for n in (100, 150, 300, 1000, 5000) * 2:
        assert is_taken_whole(prior, prior.physical(prior.draw(n, rng)))


@pytest.mark.parametrize("repeats", [4, 30])
def test_a_random_design_with_repeats_leaves_no_plane_empty(repeats, rng):
    for _ in range(5):
        theta = rng.uniform(-1, 1, (110, 3)).repeat(repeats, 0)
        theta[:, 2] = rng.uniform(-1, 1, len(theta))
        assert is_taken_whole(Prior(FLAT), theta)
        assert np.abs(np.average(theta, 0, prior_weights(Prior(FLAT), theta))).max() < 0.1


def test_a_discrete_parameter_is_called_so_and_a_fine_grid_is_taken(rng):
    theta = rng.uniform(-1, 1, (900, 3))
    assert is_taken_whole(Prior(FLAT), (7 * theta).round() / 7)
    theta[:, 1] = theta[:, 1].round()
    with pytest.raises(InputError, match="b is discrete: it is -1, 0, 1 in the simulations"):
        cut_to_simulations(Prior(FLAT), theta)


def test_a_wide_prior_is_cut_to_the_range_and_a_normal_one_keeps_its_shape(rng):
    theta = rng.uniform(-1, 1, (2000, 3))
    wide = {"a": Marginal("uniform", -1, 1e3), "b": Marginal("normal", 0.5, 1.0)}
    prior = cut_to_simulations(Prior(FLAT | wide), theta)
    refuse_uncovered(prior, theta)
    np.testing.assert_allclose(
        [m.support for m in prior.marginals.values()], [(-1, 1)] * 3, atol=0.01
    )
    exact, u = stats.truncnorm(-1.5, 0.5, 0.5), prior.draw(3000, rng)
    b = prior.physical(u)[:, 1]
    assert stats.kstest(b, exact.cdf).pvalue > 0.01
    density = prior.log_density(u) + prior.log_jacobian(prior.physical(u))
    np.testing.assert_allclose(density, exact.logpdf(b) + 2 * np.log(0.5), atol=0.01)
    assert np.average(theta[:, 1], weights=prior_weights(prior, theta)) == pytest.approx(
        exact.mean(), abs=0.01
    )


@pytest.mark.parametrize("values", [12, 15, 40])
def test_a_prior_beyond_a_grid_is_cut_too(values, rng):
    theta = rng.uniform(-1, 1, (1200, 3))
    theta[:, 0] = rng.choice(np.linspace(-0.7, 0.7, values), 1200)
    assert cut_to_simulations(Prior(FLAT), theta).marginals["a"].support == (-0.7, 0.7)


def test_empty_corners_are_cut_off(rng):
    theta = rng.uniform(-1, 1, (3000, 3))
    theta = theta[np.abs(theta[:, 0] - theta[:, 1]) < 0.8]
    prior = cut_to_simulations(Prior(FLAT), theta)
    refuse_uncovered(prior, theta)
    a, sign, slope, _, b, _, limit = inequality(
        max(prior.boundaries, key=lambda x: x.depth)
    ).split()
    assert (a, sign, b) == ("a", "-", "b")
    assert [float(slope), abs(float(limit))] == pytest.approx([1, 0.8], abs=0.05)
    assert prior.contains(theta).all() and prior.volume == pytest.approx(1 - 0.6**2, abs=0.02)


def test_the_share_that_a_boundary_cuts_off_is_near_a_gaussians(rng):
    for sigmas in (1.0, 1.5, 2.0):
        prior = Prior({"a": FLAT["a"]}, boundaries=[Boundary(["a"], [1.0], sigmas, 10.0)])
        samples = stats.truncnorm(-9, sigmas).rvs((1, 40000, 1), rng)
        exact = stats.norm.sf(sigmas) / stats.norm.cdf(sigmas)
        assert share_cut_off(prior, samples)[0, 0] == pytest.approx(exact, rel=0.45)


def test_the_des_y3_priors_are_cut_to_the_gower_street_mocks(shared):
    theta = np.unique(np.load(shared / "skies/desy3_gowerstreet_summaries.npz")["params"], axis=0)
    limits = {"Omega_m": (0.16, 0.52), "S_8": (0.45, 1.0), "w": (-1, -1 / 3)}
    prior = cut_to_simulations(
        Prior({n: Marginal("uniform", *x) for n, x in limits.items()}), theta
    )
    refuse_uncovered(prior, theta)
    assert prior.marginals["S_8"].a == theta[:, 1].min() and prior.contains(
        np.array([0.28, 0.8, -0.9])
    )


@including("page", "every fold")
def test_a_run_says_that_it_cut_the_prior_and_refuses_a_sky_that_the_cut_would_move(tmp_path, rng):
    theta, skies = rng.uniform(-1, 1, (600, 2)), np.tile([[0.2, 0.0], [1.0, 0.0]], 4)
    skies += NOISE * np.repeat([1, -1], 4)
    extra = "[training]\nsteps = 100\n[observations]\n"
    for name, sky in zip(("inside", "edge"), skies, strict=True):
        np.save(tmp_path / f"{name}.npy", sky)
        extra += f'{name} = {{ fields = "{name}.npy" }}\n'
    priors = "a = { uniform = [-1, 3] }\nb = { normal = [0.5, 1.0] }"
    config = write_analysis(tmp_path, vector_fields(theta, rng), theta, priors=priors, extra=extra)
    skysieve.run(config, tmp_path / "run")
    analysis = skysieve.load(tmp_path / "run")
    inside, edge = analysis.results["observations"].values()
    assert (
        f"cut to them: a ≤ {theta[:, 0].max():.4g}; b ≥"
        in (tmp_path / "run/report.html").read_text()
    )
    assert inside["trusted"] and inside["constraints"]["a"]["mean"] == pytest.approx(0.2, abs=0.04)
    assert (
        edge["constraints"]["a"]["mean"] is None and not edge["chains"] and "a ≤" in edge["doubt"]
    )
    with pytest.raises(InputError, match="reach beyond the simulations, which have a ≤"):
        analysis.posterior(skies[1])
    with pytest.warns(skysieve.UntrustedScaleWarning, match="1 of 2 fields"):
        assert analysis.posterior(skies).trusted.tolist() == [True, False]
    assert analysis.posterior(skies[1], priors={"a": {"uniform": [-1, 1]}}).trusted[0]
    assert analysis.posterior(skies[1], constraints={"end": "a < 1"}).trusted[0]
    with pytest.raises(InputError, match="prior of b lies beyond the simulations"):
        analysis.posterior(skies[0], priors={"b": {"uniform": [2, 3]}})
    wider = analysis.posterior(skies[0], priors={"b": {"uniform": [-9, 9]}})
    assert wider.sample(2000, 0).std(1)[0] == pytest.approx(NOISE / 2, rel=0.2)
