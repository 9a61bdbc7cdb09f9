"""The neural likelihood: as a density, and in runs whose posteriors are known."""

from dataclasses import replace

import getdist
import numpy as np
import pytest
import torch
from scipy import stats
from toys import BOX, NO_NETWORK, box_fields, write_analysis

import skysieve
from skysieve import InputError
from skysieve.inference import mcmc
from skysieve.inference.density import Batch
from skysieve.inference.ensemble import Ensemble
from skysieve.inference.sigmoid_flow import SigmoidFlow
from skysieve.streams import seeded_torch
from skysieve.summaries.heads import MixtureHead

pytestmark = pytest.mark.filterwarnings("ignore::skysieve.UntrustedScaleWarning")

NOISE, OFFSET = 0.2, 0.08


def test_the_mixture_head_is_a_density_with_the_mean_that_it_gives():
    with seeded_torch(0, "test"):
        head = MixtureHead(2, 3, 1).requires_grad_(False)
        q = head(torch.randn(1, 4))
    u = torch.cartesian_prod(*[torch.arange(-8, 8, 0.05)] * 2)
    p = q.log_prob(u[:, None]).exp() * 0.05**2
    assert p.sum() == pytest.approx(1, abs=1e-3)
    np.testing.assert_allclose((p * u).sum(0), q.mean[0], atol=1e-3)


def batch(x, given, kept=1.0):
    x, given = (torch.tensor(v, dtype=torch.float32)[None] for v in (x, given))
    return Batch(x, torch.tensor(kept).expand_as(x), given, torch.zeros(1, x.shape[1], 1))


@pytest.mark.parametrize(
    ("kind", "kept"), [("Gaussian", 1.0), ("mixture", 1.0), ("mixture", [0.0, 1.0]), ("flow", 1.0)]
)
def test_a_density_is_normalised_and_matches_its_samples(kind, kept, rng):
    with seeded_torch(0, "test"), torch.no_grad():
        density = SigmoidFlow(2, 1, 1) if kind == "flow" else Ensemble(2, 1, 1, 2, 3, 8)
        density.start(batch(rng.standard_normal((500, 2)), rng.standard_normal((500, 1))))
        density.enter(kind)
        for weight in density.parameters():
            weight += (0.005 if kind == "flow" else 0.1) * torch.randn_like(weight)
        axis = np.linspace(-9, 9, 181)
        grid = np.stack(np.meshgrid(axis * np.min(kept), axis), -1).reshape(-1, 2)
        p = density.of(batch(grid, np.full((len(grid), 1), 0.3), kept)).exp().numpy()
        p *= 0.1 * (0.1 if np.all(kept) else 1 / 181)
        one = batch(np.zeros((1, 2)), [[0.3]], kept)
        x, log_q = density(one.c, one.kept).sample(4000, rng)
        again = density.of(batch(x[0, 0].numpy(), np.full((4000, 1), 0.3), kept))[0]
    np.testing.assert_allclose(p.sum(1), 1, atol=0.01)
    np.testing.assert_allclose(x[:, 0].mean(1), p @ grid, atol=0.08)
    np.testing.assert_allclose((x[:, 0] ** 2).mean(1), p @ grid**2, rtol=0.12)
    np.testing.assert_allclose(log_q[0, 0], again, atol=2e-3)


def test_before_training_each_cut_has_its_own_correlation(rng):
    rho, code = np.array([-0.3, 0.97]).repeat(2000), np.array([[-0.5], [0.5]]).repeat(2000, 0)
    a, b = rng.standard_normal((2, 4000))
    x = np.column_stack([a, rho * a + np.sqrt(1 - rho**2) * b])
    examples = replace(
        batch(x, rng.standard_normal((4000, 1))), code=torch.tensor(code)[None].float()
    )
    with seeded_torch(0, "test"), torch.no_grad():
        density = Ensemble(2, 1, 1, 1, 3, 8)
        density.start(examples)
        log_p = density.of(examples)[0].numpy()
    exact = stats.norm.logpdf(a) + stats.norm.logpdf(b) - np.log(1 - rho**2) / 2
    np.testing.assert_allclose((log_p - exact).reshape(2, -1).mean(1), 0, atol=0.02)


def test_a_parameter_whose_estimate_is_absent_has_no_effect(rng):
    with seeded_torch(0, "test"), torch.no_grad():
        density = Ensemble(2, 2, 1, 2, 3, 8, paired=True)
        density.start(batch(x := rng.standard_normal((500, 2)), x + rng.standard_normal(x.shape)))
        density.enter("mixture")
        for weight in density.parameters():
            weight += 0.1 * torch.randn_like(weight)
        log_p = density.of(batch(np.ones((3, 2)), [[0, 0], [0, 1], [1, 0]], [1.0, 0.0]))[0]
    assert log_p[0] == log_p[1] != log_p[2]


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """Half of the simulations fill a sixteenth of the prior. Fields share an offset of a."""
    folder, rng = tmp_path_factory.mktemp("crowded"), np.random.default_rng(5)
    theta = np.vstack([rng.uniform(-1, 1, (3000, 2)), rng.uniform(0, 0.5, (3000, 2))])
    offset = rng.normal(0, OFFSET, 6000)
    x = rng.normal(theta + np.outer(offset, [1, 0]), NOISE)
    table = np.column_stack([theta, offset, theta.sum(1)])
    extra = NO_NETWORK + "[training]\nsteps = 400\n[derived]\nsum = 'a + b'\n[labels]\nb = '\\beta'"
    config = write_analysis(folder, x, table, extra=extra, names="a b offset sum")
    return skysieve.run(config, folder / "run")


def exact(x, low=-1.0):
    mean, sigma = x.mean(0), np.hypot(NOISE / np.sqrt(len(x)), [OFFSET, 0])
    return stats.truncnorm((low - mean) / sigma, (1 - mean) / sigma, mean, sigma)


def assert_close(samples, expected, shift=0.15, width=0.1):
    assert (np.abs(samples.mean(0) - expected.mean()) < shift * expected.std()).all()
    np.testing.assert_allclose(samples.std(0), expected.std(), rtol=width)


@pytest.mark.parametrize("at", [0.25, 0.0, 0.55, -0.5, 0.9])
def test_a_crowd_of_simulations_does_not_pull_the_posterior(crowded, at, rng):
    assert crowded.results["route"] == "likelihood"
    assert crowded.results["coverage"]["passes"]
    x = rng.normal(at, NOISE, (15, 2))
    one = np.full((1, 2), at)
    assert_close(crowded.posterior(one, np.inf).sample(5000, seed=0)[0], exact(one))
    together = crowded.posterior(x, np.inf, together=True).sample(10000, seed=0)[0]
    assert_close(together, exact(x), 0.5, 0.15)
    mean = crowded.posterior(x, np.inf, mean=True).sample(5000, seed=0)
    assert_close(mean[0], exact(x.mean(0, keepdims=True)), 0.2)


def test_the_order_of_fields_together_does_not_matter(box_run, rng):
    x = box_fields(np.zeros((4, 2)), rng)
    a, b = (box_run.posterior(f, 8, True, range(4)).sample(3000, 0)[0] for f in (x, x[::-1]))
    np.testing.assert_allclose(a.mean(0), b.mean(0), atol=0.1 * a.std(0).min())


def test_another_prior_needs_no_training(crowded):
    x, sigma = np.full((1, 2), 0.1), np.hypot(NOISE, OFFSET)
    narrow = crowded.posterior(x, np.inf, priors={"a": {"normal": (-0.2, sigma)}})
    expected = stats.norm([-0.05, 0.1], [sigma / 2**0.5, NOISE])
    assert_close(narrow.sample(5000, seed=0)[0], expected)
    cut = crowded.posterior(x, np.inf, constraints={"both": "a > 0 and b > 0"})
    assert_close(cut.sample(5000, seed=0)[0], exact(x, low=0.0))
    for change, message in [
        ({"a": {"uniform": [2, 3]}}, "lies beyond the simulations"),
        ({"c": {"uniform": [-1, 1]}}, "not an inferred or derived parameter"),
        ({"a": (0, 1)}, "must be a table"),
    ]:
        with pytest.raises(InputError, match=message):
            crowded.posterior(x, np.inf, priors=change)


@pytest.mark.parametrize("together", [False, True])
def test_far_data_stay_inside_the_prior(crowded, together):
    x = np.array([[50.0, 50.0], [1e30, -60.0]])
    assert not crowded.check(x, together).trusted_scale.any()
    assert np.abs(crowded.posterior(x, np.inf, together).sample(100, seed=0)).max() <= 1


def test_getdist_gives_our_constraints_labels_and_ranges(crowded, tmp_path):
    found = crowded.apply([[0.3, 1.05]], tmp_path)["observations"]["observation"]
    chain = getdist.loadMCSamples(str(tmp_path / found["chains"][0]), no_cache=True)
    names = chain.getParamNames().names
    assert [(p.name, p.isDerived) for p in names] == [("a", False), ("b", False), ("sum", True)]
    assert (names[1].label, chain.ranges.getUpper("b")) == (r"\beta", 1)
    for name, ours in found["constraints"].items():
        assert (chain.mean(name), chain.std(name)) == pytest.approx((ours["mean"], ours["std"]))
    with pytest.raises(InputError, match="that the others determine"):
        crowded.posterior([0.0, 0.0], np.inf).summary().figure_of_merit(["a", "b", "sum"])
    merit = np.linalg.det(chain.cov(["a", "b"])) ** -0.5
    assert found["figure_of_merit"] == pytest.approx(merit, rel=1e-3)
    density = chain.get1DDensity("b")  # a half-normal keeps its peak at the edge
    assert density.x[density.P.argmax()] > 0.97 and found["constraints"]["b"]["map"] > 0.98
    assert found["sampling"][0]["effective_size"] > 2500


def test_the_prior_is_counted_once_and_is_in_the_chains(tmp_path, rng):
    theta = rng.standard_normal((6000, 1))
    priors, extra = "a = { normal = [0, 1] }", NO_NETWORK + "[training]\nsteps = 50"
    config = write_analysis(
        tmp_path, rng.normal(theta), theta, priors=priors, extra=extra, names="a"
    )
    posterior = skysieve.run(config, tmp_path / "run").posterior(np.ones((4, 1)), np.inf, True)
    samples = posterior.sample(8000, seed=0)
    assert (samples.mean(), samples.var()) == pytest.approx((0.8, 0.2), abs=0.04)
    posterior.write_chains(tmp_path / "four")
    chain = getdist.loadMCSamples(str(tmp_path / "four"), no_cache=True)
    residual = chain.loglikes + stats.norm.logpdf(chain.samples[:, 0], 0.8, 0.2**0.5)
    assert np.abs(residual).mean() < 0.1
    with pytest.raises(InputError, match="exists already"):
        posterior.write_chains(tmp_path / "four")


def test_failed_simulations_are_refused_not_dropped(tmp_path, rng):
    theta, x = rng.random((300, 1)), rng.standard_normal((300, 1))
    x[rng.random(300) < theta[:, 0]] = np.nan
    config = write_analysis(tmp_path, x, theta, priors="a = { uniform = [0, 1] }", names="a")
    with pytest.raises(InputError, match=r"NaN in field.*biases the posterior"):
        skysieve.run(config, tmp_path / "run")


def test_another_prior_where_there_are_no_simulations_is_refused(tmp_path, rng):
    theta = rng.uniform(-1, 1, (500, 2))
    theta *= -np.sign(theta.sum(1, keepdims=True))
    extra = "[training]\nsteps = 10\n[constraints]\nhalf = 'a + b < 0'"
    analysis = skysieve.run(
        write_analysis(tmp_path, theta + rng.normal(0, NOISE, (500, 2)), theta, extra=extra),
        tmp_path / "run",
    )
    with pytest.raises(InputError, match="beyond the simulations"):
        analysis.posterior(theta[0], np.inf, constraints={"half": "a + b > 0.2"})
    tiny = {name: {"uniform": [-0.5, -0.45]} for name in "ab"}
    assert analysis.posterior(theta[0], np.inf, priors=tiny).sample(10).max() <= -0.45
    analysis.posterior(theta[0], np.inf, constraints={"b": "b < -0.2"}).write_chains(tmp_path / "c")
    chain = getdist.loadMCSamples(str(tmp_path / "c"), no_cache=True)
    assert [chain.ranges.getUpper(n) for n in "ab"] == pytest.approx([1, -0.2], abs=1e-3)


def test_a_simulator_draws_from_the_constrained_prior(tmp_path):
    config = tmp_path / "analysis.toml"
    config.write_text(
        '[simulations]\nkind = "function"\nn = 1000\n[geometry]\nkind = "vector"\n'
        "[priors]\na = { uniform = [0, 1] }\nb = { uniform = [0, 1] }\n"
        '[constraints]\norder = "a < b"\n' + NO_NETWORK + "[training]\nsteps = 100"
    )

    def simulator(point, rng):
        assert point["a"] < point["b"]
        return rng.normal([point["a"], point["b"]], 0.05)

    analysis = skysieve.run(config, tmp_path / "run", simulator=simulator)
    a, b = analysis.posterior([0.5, 0.5], np.inf).sample(4000, seed=0)[0].T
    assert (a < b).all()
    assert (b - a).mean() == pytest.approx(0.1 / np.sqrt(np.pi), rel=0.2)
    assert analysis.results["coverage"]["passes"] and not analysis.results["reweighted"]


def test_the_des_preset_trains_apart_and_samples_with_emcee(tmp_path, rng, monkeypatch):
    monkeypatch.setattr(mcmc, "EMCEE_WALKERS", 64)
    monkeypatch.setattr(mcmc, "EMCEE_STEPS", 200)
    theta = rng.uniform(-1, 1, (200, 1))
    x = box_fields(np.tile(theta, 2), rng, pixels=8)[:, :1]
    np.save(tmp_path / "sky.npy", x[0] * 1.01)
    extra = (
        '[training]\nsteps = 5\n[scales]\nladder = [inf]\n[observations.sky]\nfields = "sky.npy"'
    )
    extra += "\n[validation]\ntwo_point = false"
    config = write_analysis(tmp_path, x, theta, BOX, "a = { uniform = [-1, 1] }", extra, "a")
    config.write_text('preset = "des-paper"\n' + config.read_text())
    results = skysieve.run(config, tmp_path / "run").results
    assert (results["route"], results["split"]["validation"]) == ("likelihood", 40)
    assert results["observations"]["sky"]["sampling"][0]["sampler"] == "emcee"
