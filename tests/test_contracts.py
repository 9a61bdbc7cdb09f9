"""What every compressor and every posterior estimator must do, and the examples of users' own."""

import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import own_compressor
import own_estimator
import own_test
import pytest
from shortcuts import including
from stored.archive import unpack
from stored.cases import PARTS, write_inputs
from toys import NO_NETWORK, NOISE, VECTOR, filtered, small_analysis, vector_fields, wavenumbers

import skysieve
from skysieve import FieldSet, InputError
from skysieve.geometry import Box, SmoothedBox, Vector
from skysieve.inference import mcmc
from skysieve.parameters.priors import Marginal

pytestmark = pytest.mark.filterwarnings("ignore::skysieve.UntrustedScaleWarning")

CASES = Path(__file__).parent / "stored/format2/cases"
EXAMPLES = {module.__name__: module for module in (own_compressor, own_estimator, own_test)}


@dataclass
class Run:
    path: Path
    parts: dict
    fields: np.ndarray
    """Those that it was trained on."""

    def load(self):
        return skysieve.load(self.path, **self.parts)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The run of an example or of a stored case, by name."""

    @cache
    @including("page", "learning curve")
    def run(name):
        folder = tmp_path_factory.mktemp(name)
        if name in EXAMPLES:
            parts = {"recipe": EXAMPLES[name].MyRecipe}
            np.savetxt(folder / "k.txt", np.arange(1.0, 9.0))
            extra = f"{NO_NETWORK}[scales]\nladder = [4.0, inf]\n[training]\nsteps = 30"
            geometry = VECTOR + '\nentry_scales = "k.txt"'
            config = small_analysis(
                folder, 3000 if name == "own_estimator" else 1000, geometry=geometry, extra=extra
            )
            skysieve.run(config, folder / "run", **parts)
        else:
            parts = PARTS.get(name, {})
            write_inputs(name, folder)
            unpack(CASES / f"{name}.zip", folder / "run")
        return Run(folder / "run", parts, np.load(folder / "fields.npy"))

    return run


def summaries(compressor, x, cuts):
    return compressor(FieldSet.of(compressor.design.open(x)), cuts)


def with_other_small_scales(geometry, x, k):
    """None where the cut is not sharp: under a mask, or for a Gaussian kernel."""
    if isinstance(geometry, Vector):
        return np.where(np.arange(1, x.shape[-1] + 1) > k, -100 * x, x)
    if isinstance(geometry, Box) and not isinstance(geometry, SmoothedBox):
        return filtered(x, np.where(wavenumbers(x.shape[-1]) > k, -100, 1))
    return None


def assert_is_a_compressor(run, role, tmp_path):
    model = run.load()._model
    compressor, cuts, held = getattr(model, role).compressor, model.design.cuts, model.calibrator
    x, rungs, d = run.fields[held.held_out.rows[:5]], cuts.rungs, len(model.design.priors)
    t = summaries(compressor, x, rungs)
    entries = x[0].size * compressor.passes_entries
    assert t.shape == (5, len(rungs), compressor.size + entries) and t.dtype == np.float32
    assert np.isfinite(t).all() and np.ptp(t[..., :d], axis=0).all()
    cut = np.tile(rungs[-1], (5, 1))
    assert compressor.estimate(t[:, -1], cut).shape == (5, d)
    assert compressor.for_likelihood(t[:, -1], cut).shape == (5, compressor.likelihood_size)

    # Neither the other fields of a batch, nor their cuts, matter.
    np.testing.assert_allclose(summaries(compressor, x[3:4], rungs), t[3:4], atol=1e-4)
    own = np.arange(5) % len(rungs)
    mixed = summaries(compressor, x, rungs[own, None])[:, 0]
    np.testing.assert_allclose(mixed, t[np.arange(5), own], atol=1e-4)

    for k in (cuts.ladder[0], 1.3 * cuts.ladder[0]):
        if (loud := with_other_small_scales(cuts.geometry, x, k)) is not None:
            cut = np.array([np.full(len(cuts.probes), k), rungs[-1]])
            change = np.abs(summaries(compressor, loud, cut) - summaries(compressor, x, cut))
            assert change[:, 0].max() < 1e-4 and change[:, 1].max() > 0.1

    # The held-out summaries were computed by the process that trained the compressor.
    if role == "estimator":
        np.testing.assert_allclose(t, held.held_out.summaries[:5], atol=1e-3)
    moved = skysieve.load(shutil.copytree(run.path, tmp_path / "moved"), **run.parts)._model
    np.testing.assert_array_equal(summaries(getattr(moved, role).compressor, x, rungs), t)


@pytest.mark.parametrize("role", ["estimator", "baseline"])
def test_the_default_and_two_point_compressors_keep_the_contract(box_run, role, tmp_path):
    run = Run(box_run.path, {}, np.load(box_run.path.parent / "fields.npy"))
    assert_is_a_compressor(run, role, tmp_path)


@pytest.mark.parametrize(
    ("name", "role"),
    [
        ("contaminations", "estimator"),  # it has statistics alone
        ("camels_paper", "estimator"),
        ("des_paper", "estimator"),
        ("des_paper", "baseline"),
        ("own_compressor", "estimator"),
    ],
)
def test_the_other_compressors_keep_the_contract(runs, name, role, tmp_path):
    assert_is_a_compressor(runs(name), role, tmp_path)


def on_a_grid(posterior, d):
    """Cells (m, d) that fill [-1, 1], each posterior's mass (n, m) in them, and its moments."""
    cells = 400 if d == 1 else 60
    axis = (2 * np.arange(cells) + 1) / cells - 1
    grid = np.stack(np.meshgrid(*[axis] * d), -1).reshape(-1, d)
    p = np.exp(posterior.log_prob(grid)) * (2 / cells) ** d
    mean, square = (p @ grid**k / p.sum(1, keepdims=True) for k in (1, 2))
    return grid, p, mean, np.sqrt(square - mean**2)


def assert_samples_follow_the_density(posterior):
    samples = posterior.sample(2000, seed=0)
    assert samples.shape == (len(posterior), 2000, len(posterior.names))
    assert np.abs(samples).max() <= 1
    grid, p, mean, std = on_a_grid(posterior, samples.shape[-1])
    np.testing.assert_allclose(p.sum(1), 1, atol=0.15)  # an evidence is good to about 0.05
    assert (np.abs(samples.mean(1) - mean) < 0.15 * std).all()
    np.testing.assert_allclose(samples.std(1), std, rtol=0.1)
    assert (posterior.log_prob(grid[:1] - 0.1) == -np.inf).all()


@pytest.mark.parametrize(
    ("name", "route", "refusals"),
    [
        ("flow", "flow", {}),
        ("vector", "likelihood", {}),
        ("camels_paper", "flow", dict.fromkeys(["prior", "together"], "`skysieve run` adds it")),
        ("des_paper", "likelihood", {}),
        ("own_estimator", "own", {"together": "GaussianLikelihood gives no posterior of fields"}),
    ],
)
def test_every_estimator_keeps_the_contract(runs, name, route, refusals, monkeypatch):
    model = runs(name).load()._model
    monkeypatch.setattr(mcmc, "WALKERS", 128)
    estimator, prior, held = model.estimator, model.design.prior, model.calibrator.held_out
    central = np.argsort(np.abs(held.theta).max(1))[:2]
    t, cut = held.summaries[central, -1], np.tile(model.design.cuts.rungs[-1], (2, 1))
    posterior = estimator.posterior(t, cut, prior)
    assert (estimator.route, len(posterior)) == (route, 2)
    assert_samples_follow_the_density(posterior)
    first, again, other = (posterior.sample(50, seed=seed) for seed in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)

    narrow = prior.changed(marginals=prior.marginals | {"a": Marginal("uniform", 0, 0.5)})
    if "prior" in refusals:
        with pytest.raises(InputError, match=refusals["prior"]):
            estimator.posterior(t[:1], cut[:1], narrow)
    else:
        samples = estimator.posterior(t[:1], cut[:1], narrow).sample(2000, seed=0)[0, :, 0]
        assert 0 <= samples.min() < samples.max() <= 0.5
        grid, p, _, _ = on_a_grid(posterior, len(prior.names))
        weights = p[0] * (np.abs(grid[:, 0] - 0.25) < 0.25)
        assert samples.mean() == pytest.approx(np.average(grid[:, 0], weights=weights), abs=0.04)

    assert estimator.takes_fields_together == ("together" not in refusals)
    if "together" in refusals:
        with pytest.raises(InputError, match=refusals["together"]):
            estimator.require_together()
            estimator.together(t, np.arange(2), cut[:1], prior)
    else:
        joint = estimator.together(t, np.arange(2), cut[:1], prior)
        assert len(joint) == 1
        assert_samples_follow_the_density(joint)


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_examples_run_opens_with_its_own_recipe_alone(runs, name):
    run = runs(name)
    assert run.load().results["coverage"]["passes"]
    with pytest.raises(InputError, match=r"load\(run, recipe=my_recipe\)"):
        skysieve.load(run.path)
    with pytest.raises(InputError, match="Open it with the recipe that it was trained with"):
        skysieve.load(run.path, recipe=skysieve.Recipe)


@pytest.mark.parametrize("name", ["own_compressor", "own_estimator"])
@pytest.mark.parametrize(("scale", "entries"), [(4.0, 4), (np.inf, 8)])
def test_the_examples_posteriors_are_the_analytic_ones(runs, name, scale, entries, rng):
    x = vector_fields(rng.uniform(-0.5, 0.5, (40, 2)), rng)
    samples = runs(name).load().posterior(x, scale).sample(300, seed=0)
    mean, sigma = x[:, :entries].reshape(40, -1, 2).mean(1), NOISE / np.sqrt(entries / 2)
    assert np.sqrt(np.mean((samples.mean(1) - mean) ** 2)) < 0.4 * sigma
    np.testing.assert_allclose(samples.std(1).mean(0), sigma, rtol=0.2)


def test_the_examples_likelihood_refuses_a_scale_that_it_was_not_fitted_at(runs):
    with pytest.raises(InputError, match="ladder's scales alone"):
        runs("own_estimator").load().posterior(np.zeros(8), 6.0)


def test_the_examples_test_passes_faithful_data_and_sees_a_fault_at_its_scale(runs, rng):
    analysis, x = runs("own_test").load(), vector_fields(rng.uniform(-1, 1, (1000, 2)), rng)
    clean, faulty = analysis.check(x), analysis.check(x + 2 * (np.arange(8) == 6))
    i = clean.tests.index("nearest neighbours")
    before, after = clean.test_p_values[..., i], faulty.test_p_values[..., i]
    assert 0.01 < np.mean(before <= 0.05) < 0.1 and clean.passes.mean() > 0.88
    np.testing.assert_array_equal(after[:, 0], before[:, 0])
    assert np.mean(after[:, 1] <= 0.05) > 0.9
