"""Runs from a dict with arrays in memory, their priors and outputs, and runs that grow."""

import re
import shutil

import getdist
import numpy as np
import pytest
import torch
from shortcuts import including
from toys import box_fields, vector_fields

import skysieve
from skysieve import figures
from skysieve.parameters.priors import Marginal, Prior
from skysieve.summaries import measuring

FLAT, QUICK = {"uniform": [-1, 1]}, {"training": {"steps": 5}, "compression": {"network": False}}
OTHER = {"parameters": ["sum"], "mean": [0.1], "covariance": [[0.02**2]]}
SKY = np.array([0.3, -0.1, 0.5, 0.1, -0.3, 0.5])  # a + m = 0.2, b = -0.2 and w = 0.5


def settings(**changes):
    """The nuisance m, of width 0.1, adds to a. Each parameter is measured to 0.1 besides."""
    rng = np.random.default_rng(0)
    (a, b, w), m = rng.uniform(-1, 1, (3, 3000)), rng.normal(0, 0.1, 3000)
    x = np.tile([a + m, b, w], (2, 1)).T + rng.normal(0, 0.1 * 2**0.5, (3000, 6))
    return {
        "simulations": {
            "kind": "arrays",
            "fields": x,
            "parameters": {"a": a, "b": b, "w": w, "m": m, "h": 0 * a + 0.7},
        },
        "geometry": {"kind": "vector"},
        "priors": {"a": FLAT, "h": {"fixed": 0.7}, "b": FLAT, "w": FLAT},
        "derived": {"sum": "a + b + h - 0.7"},
        "compression": {"network": False},
        "training": {"steps": 300},
        "observations": {"sky": {"fields": SKY, "parameters": {"a": 0.2, "b": -0.2, "w": 0.5}}},
    } | changes


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return skysieve.run(settings(), tmp_path_factory.mktemp("dict") / "wcdm")


def stages(folder):
    return {path.name for path in (folder / "stages").iterdir()}


@pytest.mark.parametrize(
    ("changes", "mean", "sigma"),
    [
        ({}, 0.2, 0.02**0.5),
        ({"priors": {"m": {"fixed": 0.1}}}, 0.1, 0.1),
        ({"priors": {"m": {"normal": [-0.1, 0.03]}}}, 0.3, np.hypot(0.1, 0.03)),
        (
            {"external": {"x": {"parameters": ["m"], "mean": [0.1], "covariance": [[1e-4]]}}},
            0.1,
            0.1,
        ),
        ({"priors": {"sum": {"normal": [0.15, 0.01]}}}, 0.3, (0.02 / 3) ** 0.5),
    ],
)
def test_priors_on_marginalised_and_derived_parameters(run, changes, mean, sigma):
    a, h, *_ = run.posterior(SKY, **changes).sample(4000, seed=0)[0].T
    assert (a.mean(), a.std()) == (pytest.approx(mean, abs=0.02), pytest.approx(sigma, rel=0.1))
    assert run.names == ["a", "h", "b", "w"] and (h == 0.7).all()


def test_results_are_readable(run):
    posterior = run.posterior(SKY)
    assert "3000 simulations" in repr(run) and repr(run.check(SKY)).startswith("Verdict: passes")
    assert repr(posterior) == "Posterior of a, h, b, w (no cut; trusted)"
    assert "h     0.7 (fixed)" in repr(posterior.summary())
    for found in (
        run.explain(SKY),
        run.coverage(),
        run.predictive(SKY),
        run.examine(SKY),
        run.validation,
    ):
        assert "array(" not in repr(found) and len(repr(found)) < 400
    samples = posterior.getdist()
    assert samples.getParamNames().list() == ["a", "b", "w", "sum"]
    assert samples.mean("w") == pytest.approx(0.5, abs=0.02)
    assert len(figures.corner_plot({"$": posterior}, ["a", "sum"], {"a": 0.2}).axes) == 4


@including("page", "images")
def test_a_run_states_fixed_values_and_experiments_and_is_compared(run, tmp_path, command):
    shutil.copytree(run.path, out := tmp_path / "lcdm")
    priors = settings()["priors"] | {"w": {"fixed": 0.4}}
    fixed = skysieve.run(settings(priors=priors, external={"bao": OTHER}), out)
    assert {
        name for name in stages(run.path) if "compressor" in name or "likelihood" in name
    } <= stages(out)
    samples = skysieve.load(out).posterior(SKY).sample(2000, 0, derived=True)[0]
    assert (samples[:, 3] == 0.4).all() and samples[:, 4].std() == pytest.approx(0.02, rel=0.1)
    assert fixed.posterior(SKY, external={}).sample(2000, 0, derived=True)[0, :, 4].std() > 0.15
    found = fixed.results["observations"]["sky"]
    assert found["tensions"]["bao"]["sigmas"] == pytest.approx(0.1 / 0.0304**0.5, abs=0.2)
    assert found["constraints"]["w"]["text"] == "0.4 (fixed)" and found["truth"]["a"] == 0.2
    assert getdist.loadMCSamples(str(out / "chains/sky"), no_cache=True).std("sum") < 0.025
    assert (out / "figures/sky/corner.pdf").read_bytes().startswith(b"%PDF")
    assert r"0.4\ {\rm (fixed)}" in (out / "tables/sky.tex").read_text()

    status, printed, _ = command("compare", run.path, f"{out}:sky", "--out", "both")
    assert status == 0 and "wcdm: sky" in printed and "0.4 (fixed)" in printed
    assert {"corner.pdf", "table.tex", "report.html"} <= {
        p.name for p in (tmp_path / "both").iterdir()
    }
    assert command("compare", run.path, "--out", "both")[0] == 2  # it would lose the first


@including("page")
def test_blinding_holds_through_all_of_it(run, tmp_path):
    shutil.copytree(run.path, out := tmp_path / "blind")
    observations = {"sky": {"fields": SKY, "blind": True}, "mock": {"fields": -SKY}}
    blind = skysieve.run(settings(observations=observations, external={"bao": OTHER}), out)
    for ask in (
        blind.posterior,
        blind.likelihood,
        lambda x: blind.tension(x, "bao"),
        lambda x: blind.bayes_factor(x, {"w": 0}),
    ):
        with pytest.raises(skysieve.InputError, match="blinded"):
            ask(SKY)
    sky, mock = blind.results["observations"].values()
    assert (sky["tensions"], sky["constraints"]) == ({}, None) and mock["tensions"]
    assert not [*out.glob("tables/sky*"), *out.glob("figures/sky/corner*")]
    assert "±" not in skysieve.compare([f"{out}:sky"], tmp_path / "compared")
    assert skysieve.unblind(out)["observations"]["sky"]["tensions"]["bao"]["sigmas"] < 1
    assert (out / "tables/sky.tex").exists()


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"a": np.zeros(3000), "b": np.zeros(5)}, "a value for each row"),
        (np.zeros((3000, 4)), "must map each name to its column"),
        ({"h": np.full(3000, np.nan)}, "must be a finite number"),
        ({"h": np.full(3000, 0.6)}, "fixed at 0.7, but is 0.6"),
    ],
)
def test_a_bad_table_in_memory_is_named(tmp_path, table, message):
    config = settings()
    config["simulations"]["parameters"] = table
    with pytest.raises(skysieve.InputError, match=message):
        skysieve.run(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_periodic_parameter_is_quoted_across_its_ends(tmp_path, rng):
    phi, b = rng.uniform(0, 2 * np.pi, 1500), rng.uniform(-1, 1, 1500)
    slopes = np.linalg.qr(rng.standard_normal((40, 3)))[0].T / 0.2
    x = np.column_stack([np.cos(phi), np.sin(phi), b]) @ slopes + rng.standard_normal((1500, 40))
    config = settings(
        simulations={"kind": "arrays", "fields": x, "parameters": {"phi": phi, "b": b}},
        priors={"phi": {"uniform": [0, 6.2832], "periodic": True}, "b": FLAT},
        derived={},
        observations={},
        training={"steps": 600},
    )
    summary = (
        skysieve.run(config, tmp_path).posterior(np.array([1, 0, 0]) @ slopes, np.inf).summary()
    )
    assert np.cos(summary.mean[0, 0]) > np.cos(0.1) and summary.std[0, 0] == pytest.approx(
        0.2, rel=0.25
    )
    assert summary.constraints()[0]["phi"].kind == "interval"


def test_limits_and_modes_are_quoted_as_such(rng):
    prior, z = Prior(dict.fromkeys("abcde", Marginal("uniform", -1, 1))), rng.normal(0, 0.1, 5000)
    modes = rng.choice([-0.6, 0.6], 5000, p=[0.3, 0.7]) + z / 2
    samples = np.column_stack(
        [z, np.abs(z) - 1, rng.uniform(-1, 1, 5000), modes, np.exp(5 * z) / 20]
    )
    summary = skysieve.Summary(prior, samples[None], samples[:1])
    a, b, c, d, e = summary.constraints()[0].values()
    assert [x.kind for x in (a, b, c, d)] == ["interval", "upper limit", "unconstrained", "split"]
    assert float(str(b).removeprefix("<")) == pytest.approx(-0.9, abs=0.005)
    assert re.fullmatch(r"-0\.\d+ ± 0\.0\d+ \((29|30|31)%\) or 0\.\d+ ± 0\.0\d+ \(\d+%\)", str(d))
    assert re.fullmatch(r"0\.0\d+ \+0\.0\d+ -0\.0\d+", str(e))
    assert summary.latex().count(r"\\") == 6 and f"${b.latex}$" in summary.latex()


def test_raising_n_keeps_the_fields_and_their_statistics(tmp_path):
    simulated, measured = [], []

    def simulator(parameters, rng):
        simulated.append(parameters["a"])
        return vector_fields(np.array([[parameters["a"], parameters["b"]]]), rng)[0]

    def statistics(field):
        measured.append(field[0, 0])
        return field[0, :1] ** 2

    def grow(n, out, **priors):
        del simulated[:], measured[:]
        config = {"simulations": {"kind": "function", "n": n}, "geometry": {"kind": "vector"}}
        config |= QUICK | {"priors": {"a": FLAT, "b": {"fixed": 0.5}} | priors}
        skysieve.run(config, out, simulator=simulator, statistics=statistics)
        return np.load(next(out.glob("stages/simulations-*/fields.npy")))

    first, more = grow(300, tmp_path / "run"), grow(350, tmp_path / "run")
    assert len({*simulated}) < 70 and len({*measured} & {*first[:, 0, 0]}) < 10
    np.testing.assert_array_equal(more, grow(350, tmp_path / "fresh"))
    with pytest.raises(skysieve.InputError, match="vary a, which would be lost"):
        grow(350, tmp_path / "run", a={"fixed": 0}, b=FLAT)


def test_added_fields_alone_are_measured(tmp_path, rng, monkeypatch):
    theta = rng.uniform(-1, 1, (130, 2))
    x, counts, real = box_fields(theta, rng, pixels=16)[:, 1], [], measuring._of_values
    monkeypatch.setattr(measuring, "_of_values", lambda s, x: counts.append(len(x)) or real(s, x))
    for rows in (np.arange(110), rng.permutation(130)):
        del counts[:]
        config = QUICK | {
            "simulations": {
                "kind": "arrays",
                "fields": x[rows],
                "parameters": theta[rows],
                "columns": ["a", "b"],
            },
            "geometry": {"kind": "box", "side_mpc_h": 10},
            "priors": {"a": FLAT, "b": FLAT},
            "validation": {"two_point": False},
        }
        stage = skysieve.run(config, tmp_path)._model.pool.statistics
    assert sum(counts) == 20
    afresh = stage.fixed(torch.from_numpy(x[rows, None])).numpy()
    np.testing.assert_allclose(stage.stored, afresh, atol=1e-4)
