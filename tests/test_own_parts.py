import re
import runpy
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import own_network
import own_simulator
import own_statistics
import pytest
from scipy import stats
from torch import nn
from toys import NO_NETWORK, small_analysis

import skysieve
from skysieve import InputError
from skysieve.store.code import code_digest

pytestmark = pytest.mark.filterwarnings("ignore::skysieve.UntrustedScaleWarning")


def configure(folder, n=1500, steps=150, extra=""):
    np.savetxt(folder / "k.txt", np.repeat([1.0, 2.0], 30))
    (folder / "analysis.toml").write_text(
        f'[simulations]\nkind = "function"\nn = {n}\n[geometry]\nkind = "vector"\n'
        f'entry_scales = "k.txt"\n[priors]\na.uniform = [-1, 1]\n'
        f"[training]\nsteps = {steps}\n{extra}"
    )
    return folder / "analysis.toml"


def noise(parameters, rng):
    """a sets the scatter alone, which no linear function of the entries shows."""
    return 1e-20 * np.exp(parameters["a"]) * rng.standard_normal(60)


def variance(field):
    return (field**2).sum()


class Squares(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.BatchNorm1d(1), nn.Dropout(0.01), nn.Linear(1, 8))

    def forward(self, g):
        return self.layers(g.square().mean(2).log())


def test_own_statistics_inform_and_keep_the_cuts_promise(tmp_path, rng):
    config = configure(tmp_path, extra="[compression]\nnetwork = false")
    skysieve.run(config, tmp_path / "run", simulator=noise, statistics=variance)
    analysis = skysieve.load(tmp_path / "run", statistics=variance)
    x = np.stack([noise({"a": 0.2}, rng) for _ in range(100)])
    for scale, entries in [(1.0, 30), (np.inf, 60)]:
        samples = analysis.posterior(x, scale=scale).sample(200, seed=0)
        assert samples.mean() == pytest.approx(0.2, abs=0.05)
        assert samples.std(1).mean() == pytest.approx((2 * entries) ** -0.5, rel=0.2)
    loud = x * np.repeat([1, 5], 30)
    a, b = (analysis.posterior(f, scale=1.0).sample(5, seed=0) for f in (x, loud))
    np.testing.assert_array_equal(a, b)
    assert "own statistics" in analysis.check(x).tests
    assert np.mean(analysis.check(loud).trusted_scale == 1) > 0.85
    with pytest.raises(InputError, match=r"load\(run, statistics=my_statistics\)"):
        skysieve.load(tmp_path / "run")
    with pytest.raises(InputError, match="not the one that the run was trained with"):
        skysieve.load(tmp_path / "run", statistics=lambda field: np.abs(field).sum())


def test_own_statistics_can_stand_alone(tmp_path, rng):
    """All 60 entries measure a, and the user's statistic is the mean of four."""

    def shifted(parameters, rng):
        return parameters["a"] + rng.standard_normal(60)

    def mean_of_four(field):
        return field[0, :4].mean()

    config = configure(tmp_path, 600, 100, '[compression]\nnetwork = false\nstatistics = "own"')
    with pytest.raises(InputError, match="statistics=my_statistics"):
        skysieve.run(config, tmp_path / "run", simulator=shifted)
    analysis = skysieve.run(config, tmp_path / "run", simulator=shifted, statistics=mean_of_four)
    x = np.stack([shifted({"a": 0.0}, rng) for _ in range(50)])
    moved = x + 0.5 * (np.arange(60) >= 4)
    a, b = (analysis.posterior(f, np.inf).sample(200, seed=0) for f in (x, moved))
    np.testing.assert_array_equal(a, b)
    mean = x[:, :4].mean(1)
    exact = stats.truncnorm((-1 - mean) / 0.5, (1 - mean) / 0.5, mean, 0.5)
    assert np.abs(a.mean((1, 2)) - exact.mean()).mean() < 0.08
    assert a.std(1).mean() == pytest.approx(exact.std().mean(), rel=0.15)


def test_an_own_network_is_trained_and_reloaded(tmp_path, rng):
    config = configure(tmp_path, extra="[compression]\nstatistics = false")
    first = skysieve.run(config, tmp_path / "run", simulator=noise, network=Squares)
    again = skysieve.load(tmp_path / "run", network=Squares())
    x = np.stack([noise({"a": -0.4}, rng) for _ in range(50)])
    samples = first.posterior(x, scale=np.inf).sample(200, seed=0)
    np.testing.assert_array_equal(again.posterior(x, scale=np.inf).sample(200, seed=0), samples)
    assert samples.mean() == pytest.approx(-0.4, abs=0.12)
    assert samples.std(1).mean() < 0.2


def test_a_changed_part_is_not_served_from_the_cache(tmp_path):
    config, seen = configure(tmp_path, 120, 3), []
    for simulator, statistics in [
        (noise, variance),
        (noise, variance),
        (noise, lambda field: (field > 1e-20).sum()),
        (noise, lambda field: (field > 2e-20).sum()),
        (lambda point, rng: (1 + (point["a"] > 0.9)) * noise(point, rng), variance),
    ]:
        skysieve.run(config, tmp_path / "run", simulator=simulator, statistics=statistics)
        seen.append({path.name for path in (tmp_path / "run/stages").iterdir()})
    assert [len(a & b) for a, b in pairwise(seen)] == [len(seen[0]), 1, 1, 0]


def sometimes_nan(parameters, rng):
    return noise(parameters, rng) * (np.nan if parameters["a"] > 0.9 else 1)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"simulator": None}, "go together"),
        ({"simulator": sometimes_nan}, r"Simulation \d+, at {'a': 0\.9.*NaN"),
        ({"simulator": lambda p, rng: np.random.default_rng().random(60)}, "generator that it is"),
        ({"simulator": lambda p, rng: np.arange(60.0)}, "share one seed"),
        ({"simulator": lambda p, rng: noise(p, np.random.default_rng(1))}, "share one seed"),
        ({"statistics": lambda field: "peaks"}, "real numbers"),
        ({"statistics": lambda field: field[field > 0]}, "finite numbers for every field"),
        ({"network": nn.Linear(7, 3)}, r"fails on fields of shape \(2, 1, 60\)"),
        ({"network": nn.Linear(60, 3)}, "n_features"),
        ({"network": "resnet"}, "must be callable"),
    ],
)
def test_faulty_parts_are_named(tmp_path, parts, message):
    with pytest.raises(InputError, match=message):
        skysieve.run(configure(tmp_path, 120, 3), tmp_path / "run", **{"simulator": noise, **parts})


def test_the_worked_examples_parts_fit_together(tmp_path, capsys):
    config = own_simulator.write_config(tmp_path)
    brief = "[training]\nsteps = 60\n[validation]\ntwo_point = false"
    config.write_text(config.read_text().replace("n = 1000", "n = 300") + brief)
    parts = {"statistics": own_statistics.peaks, "network": own_network.network}
    analysis = skysieve.run(config, tmp_path / "run", simulator=own_simulator.counts, **parts)
    samples = analysis.posterior(own_simulator.observation(), scale=np.inf).sample(500, seed=0)[0]
    assert (np.abs(samples.mean(0) - [0.7, -1.8]) < 3 * samples.std(0)).all()
    assert samples[:, 0].std() < 0.15


EDITABLE = """
import numpy as np
import skysieve

POWER = {power}
fits = []


class Largest(skysieve.Test):
    name, columns = "largest", ("largest entry",)

    def fit(self, job, files):
        fits.append(1)

    def load(self, files):
        pass

    def scores(self, data):
        allowed = self.statistics.allowed(self.design.cuts.rungs)
        return (np.abs(self.statistics(data))[:, None] * allowed).max(2, keepdims=True) ** POWER


class Mine(skysieve.Recipe):
    tests = (*skysieve.Recipe.tests, Largest)
"""


def test_an_edit_to_an_own_stage_is_noticed(tmp_path):
    def written(power, heading=""):
        (path := tmp_path / "mine.py").write_text(heading + EDITABLE.format(power=power))
        return SimpleNamespace(**runpy.run_path(path, run_name="mine"))

    config, out = small_analysis(tmp_path), tmp_path / "run"
    skysieve.run(config, out, recipe=written(1).Mine)
    moved, edited = written(1, "# The same code, a line lower.\n"), written(2)
    analysis = skysieve.run(config, out, recipe=moved.Mine)
    assert not moved.fits
    universe = np.load(tmp_path / "fields.npy")[:4]
    assert "largest entry" in analysis.check(universe, together=True).tests
    with pytest.raises(InputError, match="has been edited"):
        skysieve.load(out, recipe=edited.Mine)
    skysieve.run(config, out, recipe=edited.Mine)
    assert edited.fits == [1]
    skysieve.load(out, recipe=edited.Mine)
    edited.Mine.tests = edited.Mine.tests[::-1]
    with pytest.raises(InputError, match="calibrated for the tests"):
        skysieve.load(out, recipe=edited.Mine)


@pytest.mark.parametrize(
    "source",
    [
        "OPTIONS = {'ridge': N}\nclass A:\n def f(self): return OPTIONS",
        "X = np.arange(N)\nclass A:\n def f(self): return [x for x in X]",
        "class A:\n sizes = [np.int64(N)]",
        "class A:\n def f(self, *, k=N): pass",
        "class A:\n @cached_property\n def f(self): return N",
        "class A:\n @staticmethod\n def f(): return N",
        "@cache\ndef g(): return N\nclass A:\n def f(self): return g()",
        "class A:\n f = partial(max, N)",
        "@dataclass\nclass S:\n k: int\nclass A:\n settings = S(N)",
        "class B:\n k = N\nclass C(B): pass\nclass A:\n def f(self): return C()",
    ],
)
def test_each_kind_of_edit_changes_the_digest(tmp_path, source):
    def digest(n, more=""):
        heading = "import numpy as np\nfrom functools import *\nfrom dataclasses import *\n"
        (path := tmp_path / "mine.py").write_text(heading + re.sub(r"\bN\b", str(n), source) + more)
        return code_digest(runpy.run_path(path, run_name="mine")["A"])

    assert digest(1) == digest(1, "\nf = k = 5") != digest(2)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"largest", (', '"goodness", (', "needs a `name`"),
        ('("largest entry",)', '("largest entry")', "needs `columns`"),
        ('"largest entry"', '"evidence"', "needs `columns`"),
        ("keepdims=True", "keepdims=False", "must have the shape"),
        ("** POWER", "* np.nan", "NaN or infinite"),
    ],
)
def test_a_faulty_own_test_is_refused(tmp_path, old, new, message):
    (path := tmp_path / "mine.py").write_text(EDITABLE.format(power=1).replace(old, new))
    config = small_analysis(tmp_path, extra=NO_NETWORK + "[training]\nsteps = 3")
    with pytest.raises(InputError, match=message):
        skysieve.run(config, tmp_path / "run", recipe=runpy.run_path(path, run_name="mine")["Mine"])
