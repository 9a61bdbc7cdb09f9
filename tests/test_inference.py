from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.integrate import trapezoid

from skysieve import InputError
from skysieve.inference.folded import FoldedPosterior
from skysieve.parameters.priors import Marginal, Prior
from skysieve.parameters.support import refuse_uncovered
from skysieve.parameters.weights import effective_size, prior_weights
from skysieve.recipes.released import FlowPosterior, PosteriorFlow
from skysieve.streams import seeded_torch
from skysieve.summaries.heads import start_at_identity
from skysieve.training.loop import Schedule, fit

MARGINALS = {
    Marginal("uniform", 0.1, 0.5): stats.uniform(0.1, 0.4),
    Marginal("log_uniform", 0.25, 4.0): stats.loguniform(0.25, 4.0),
    Marginal("normal", 1.0, 0.01): stats.norm(1.0, 0.01),
}
UNIT = Prior({name: Marginal("uniform", 0, 1) for name in "ab"})


@pytest.mark.parametrize("marginal", MARGINALS)
def test_priors_agree_with_scipy(marginal):
    p, exact = np.linspace(0.01, 0.99, 9), MARGINALS[marginal]
    theta = marginal.quantile(p)
    np.testing.assert_allclose(theta, exact.ppf(p))
    np.testing.assert_allclose(marginal.cdf(theta), p)
    log_p = marginal.log_density(marginal.standardise(theta)) + marginal.log_jacobian(theta)
    np.testing.assert_allclose(log_p, exact.logpdf(theta))


def random_posterior(prior, t, frame=None):
    frame = frame or prior
    with seeded_torch(0, "test"):
        flow = PosteriorFlow(frame.edges, 2, 1)
        for layer in (flow.shape[-1], flow.widening):
            torch.nn.init.zeros_(layer.weight), torch.nn.init.zeros_(layer.bias)
        start_at_identity(flow.splines)
        for weight in flow.parameters():
            weight.data += 0.06 * torch.randn_like(weight)
    return FlowPosterior(prior, np.ones((1, 1)), flow, torch.tensor([[*t, 0.0]]), frame)


@pytest.mark.parametrize("t", [[0.3, -1.0], [3.0, -2.5]])
def test_flow_density_is_normalised_and_matches_its_samples(t):
    posterior = random_posterior(Prior(dict(zip("ab", list(MARGINALS)[:2], strict=True))), t)
    a, b = np.linspace(0.1, 0.5, 1000), np.geomspace(0.25, 4, 1000)
    grid = np.stack(np.meshgrid(a, b, indexing="ij"), -1)
    density = np.exp(posterior.log_prob(grid.reshape(-1, 2))).reshape(1000, 1000)
    assert trapezoid(trapezoid(density, b), a) == pytest.approx(1, abs=0.005)
    mean = trapezoid(trapezoid(density[..., None] * grid, b, axis=1), a, axis=0)
    samples = posterior.sample(20000, seed=0)[0]
    assert (np.abs(samples.mean(0) - mean) < 0.04 * samples.std(0)).all()
    assert posterior.log_prob([[0.6, 1.0], [0.3, -1.0]]).tolist() == [[-np.inf, -np.inf]]


def assert_density_is_that_of_the_samples(posterior, limits):
    """Cell by cell on a 10 x 10 grid, by the midpoint rule."""
    edges = [np.linspace(*ends, 301) for ends in limits]
    grid = np.stack(np.meshgrid(*((x[1:] + x[:-1]) / 2 for x in edges), indexing="ij"), -1)
    log_q = posterior.log_prob(grid.reshape(-1, 2))
    mass = np.exp(log_q).reshape(10, 30, 10, 30).sum((1, 3)) * np.diff(limits).prod() / 300**2
    assert mass.sum() == pytest.approx(1, abs=0.01) and np.isfinite(log_q).all()
    counts = np.histogram2d(*posterior.sample(30000, seed=0)[0].T, 10, limits)[0]
    assert (np.abs(counts - 30000 * mass) < 4.5 * np.sqrt(30000 * mass + 1)).all()


@pytest.mark.parametrize(
    "simulated",
    [
        (Marginal("uniform", -0.1, 1.1), Marginal("log_uniform", 0.9, 4.4)),
        (Marginal("uniform", 0.02, 0.95), Marginal("log_uniform", 1.06, 4.3)),
        (Marginal("normal", 0.5, 0.2), Marginal("uniform", 0.8, 3.85)),
    ],
)
def test_the_density_follows_the_samples_where_the_simulations_miss_the_priors_edges(simulated):
    prior = Prior({"a": Marginal("uniform", 0, 1), "b": Marginal("log_uniform", 1, 4)})
    frame = Prior(dict(zip("ab", simulated, strict=True)))
    assert_density_is_that_of_the_samples(
        random_posterior(prior, [1.5, -1.5], frame), [(0, 1), (1, 4)]
    )


def test_the_density_is_zero_where_no_sample_can_lie():
    prior, frame = (
        Prior(dict.fromkeys("ab", m))
        for m in (Marginal("normal", 0, 1), Marginal("uniform", -3, 3))
    )
    posterior = random_posterior(prior, [3.0, 3.0], frame)
    assert posterior.sample(500, seed=0).max() <= 3
    assert posterior.log_prob([[3.5, 2.9]]).tolist() == [[-np.inf]]


@pytest.mark.parametrize(("centre", "sigma", "r"), [(0.9, 0.3, 0.9), (0.0, 0.9, 0.0)])
def test_the_mafs_density_follows_its_samples_into_corners_and_past_both_edges(centre, sigma, r):
    root = sigma * torch.linalg.cholesky(torch.tensor([[1, r], [r, 1.0]]))

    def gaussian(t):
        q = torch.distributions.MultivariateNormal(t, scale_tril=root)
        q.transform = SimpleNamespace(inv=lambda noise: t + noise @ root.T)
        return q

    posterior = FoldedPosterior(UNIT, np.ones((1, 1)), gaussian, torch.full((1, 2), centre))
    assert_density_is_that_of_the_samples(posterior, [(0, 1), (0, 1)])


@pytest.mark.parametrize("far", [50.0, -1e4, 1e12])
def test_flow_cannot_leave_the_prior(far):
    samples = random_posterior(UNIT, [far, -far]).sample(500, seed=0)
    assert ((samples >= 0) & (samples <= 1)).all()


def test_simulations_that_follow_the_prior_keep_equal_weights(rng):
    for n in (100, 420, 5000):
        assert (prior_weights(UNIT, rng.random((n, 2))) == 1).all()
    theta = rng.uniform(-0.5, 1.5, (2000, 2))
    np.testing.assert_array_equal(prior_weights(UNIT, theta), UNIT.contains(theta))


def test_weights_undo_a_crowded_corner(rng):
    theta = np.vstack([rng.random((2000, 2)), rng.uniform(0.2, 0.45, (2000, 2))])
    w = prior_weights(UNIT, theta)
    crowd = ((theta > 0.2) & (theta < 0.45)).all(1)
    assert np.average(crowd, weights=w) == pytest.approx(0.25**2, abs=0.012)
    assert effective_size(w) > 1600


def test_weights_turn_flat_simulations_into_other_priors(rng):
    prior = Prior({"a": Marginal("normal", 0.0, 0.3), "b": Marginal("log_uniform", 0.25, 4.0)})
    theta = rng.uniform([-1, 0.25], [1, 4], (4000, 2))
    w = prior_weights(prior, theta)
    assert np.average(theta[:, 0] ** 2, weights=w) ** 0.5 == pytest.approx(0.3, rel=0.03)
    assert np.average(np.log(theta[:, 1]), weights=w) == pytest.approx(0, abs=0.02)


def test_priors_where_no_simulation_is_are_refused(rng):
    theta = rng.random((1000, 2))
    band = np.column_stack([theta[:, 0], (theta[:, 0] + 0.3 * theta[:, 1]) % 1])
    for bad, message in [
        (theta * [1, 0.8], "prior of b reaches well beyond"),
        (theta + 5, "prior of a reaches well beyond"),
        (theta[np.abs(theta[:, 0] - 0.5) > 0.15], "a gap in a"),
        (band, "plane of a and b"),
        (theta * [1, 0] + [0, 0.049], "b is 0.049 in every simulation"),
    ]:
        with pytest.raises(InputError, match=message):
            refuse_uncovered(UNIT, bad)


def test_interrupted_training_ends_as_if_it_never_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr("skysieve.training.loop.CHECKPOINT_S", 0)

    def train(checkpoint, stop_after=np.inf):
        with seeded_torch(0, "test"):
            model, calls = torch.nn.Linear(3, 1), []

        def loss(model, rng, step):
            calls.append(1)
            if len(calls) > stop_after:
                raise KeyboardInterrupt
            x = torch.tensor(rng.standard_normal((8, 3)), dtype=torch.float32)
            return ((model(x)[:, 0] - x.sum(1)) ** 2).mean()

        def validate(model):
            return ((model.weight - 1) ** 2).sum().item()

        schedule = Schedule(100, 0.1, interval=10)
        fit(model, loss, validate, schedule, seed=0, stage="test", checkpoint=checkpoint)
        return model.weight.detach(), len(calls)

    whole, _ = train(None)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "state", stop_after=47)
    resumed, steps = train(tmp_path / "state")
    assert steps == 60
    assert torch.equal(resumed, whole)
    assert (whole - 1).abs().max() < 0.05
