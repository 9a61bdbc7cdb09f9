"""What must hold for any cut, prior, table and formula. The examples are the same in every run."""

import contextlib
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from skysieve import InputError
from skysieve.geometry import Box, Cuts, Patch, Vector
from skysieve.io.camels import read_parameters
from skysieve.io.cells import read_matrix
from skysieve.io.redshifts import read_redshifts
from skysieve.io.tables import read_numbers, read_table
from skysieve.parameters.expressions import Expression
from skysieve.parameters.priors import Marginal, Prior

SEEDS = st.integers(0, 2**32).map(np.random.default_rng)


def examples(n):
    return settings(max_examples=n, derandomize=True, database=None, deadline=None)


def log_uniform(low, high):
    return st.floats(math.log(low), math.log(high)).map(math.exp)


def some_scale(geometry, rng):
    low, high = geometry.scale_range
    return rng.choice([low, high, rng.uniform(low, high)])


def cut(geometry, x, k):
    return geometry.cut(torch.tensor(x)[None, None], torch.tensor([[k]]))[0, 0].numpy()


@examples(40)
@given(st.integers(8, 21), log_uniform(1e-2, 1e4), st.sampled_from([2, 3]), SEEDS)
def test_a_cut_box_keeps_its_mean_and_sign_and_nothing_finer(pixels, side, dimensions, rng):
    box = Box(pixels, side, dimensions)
    x, k = np.exp(3 * rng.standard_normal(box.shape)), some_scale(box, rng)
    axis = 2 * np.pi * np.fft.fftfreq(pixels, side / pixels)
    q = np.linalg.norm(np.meshgrid(*[axis] * dimensions), axis=0)
    finer = np.fft.ifftn(np.fft.fftn(rng.standard_normal(box.shape)) * (q >= k)).real
    y = cut(box, x, k)
    assert y.min() > -1e-12 * x.max() and y.mean() == pytest.approx(x.mean())
    np.testing.assert_allclose(cut(box, x + x.std() * finer, k), y, atol=1e-10 * x.max())
    np.testing.assert_allclose(
        cut(box, np.roll(x.T, 3, 0), k), np.roll(y.T, 3, 0), atol=1e-10 * x.max()
    )


@examples(20)
@given(st.integers(12, 30), st.integers(12, 30), log_uniform(0.1, 30), SEEDS)
def test_a_cut_patch_is_an_average_of_its_observed_pixels(rows, columns, arcmin, rng):
    mask = rng.random((rows, columns)) < 0.8
    patch, x = Patch(mask, arcmin), rng.uniform(2, 3, mask.shape)
    k = some_scale(patch, rng)
    y = cut(patch, np.where(mask, x, np.nan), k)
    assert 2 <= y.min() <= y.max() <= 3
    np.testing.assert_allclose(cut(patch, np.where(mask, 5 * x - 1, 1e30), k), 5 * y - 1)


GEOMETRIES = st.one_of(
    st.builds(Box, st.integers(8, 70), log_uniform(1e-2, 1e4)),
    st.lists(log_uniform(1e-6, 1e6), min_size=1, max_size=12).map(lambda k: Vector(len(k), k)),
)


@examples(80)
@given(GEOMETRIES, st.integers(1, 3), SEEDS)
def test_every_rung_and_training_cut_can_be_asked_for(geometry, probes, rng):
    cuts = Cuts(geometry, probes, {f"p{i}": [i] for i in range(probes)})
    assert cuts.ladder[-1] == math.inf
    for one in (*cuts.rungs, *cuts.draw(10, rng)):
        assert cuts.parse(cuts.named(one)).tolist() == one.tolist()


@st.composite
def marginals(draw):
    kind = draw(st.sampled_from(["uniform", "log_uniform", "normal"]))
    a, width = draw(log_uniform(1e-12, 1e15)), draw(log_uniform(1e-3, 1e4))
    if kind == "log_uniform":
        return Marginal(kind, a, a * (1 + width)), stats.loguniform(a, a * (1 + width))
    a, width = a * draw(st.sampled_from([-1, 0, 1])), a * width
    if kind == "uniform":
        return Marginal(kind, a, a + width), stats.uniform(a, width)
    return Marginal(kind, a, width), stats.norm(a, width)


@examples(40)
@given(st.lists(marginals(), min_size=1, max_size=3), SEEDS)
def test_priors_of_any_size_are_scipys(pairs, rng):
    prior = Prior({f"p{i}": ours for i, (ours, _) in enumerate(pairs)})
    u = prior.draw(20, rng)
    theta, theirs = prior.physical(u), [their for _, their in pairs]
    log_p = sum(their.logpdf(x) for their, x in zip(theirs, theta.T, strict=True))
    p = np.column_stack([their.cdf(x) for their, x in zip(theirs, theta.T, strict=True)])
    np.testing.assert_allclose(prior.log_density(u) + prior.log_jacobian(theta), log_p, atol=1e-7)
    np.testing.assert_allclose(prior.cdf(theta), p, atol=1e-8)
    np.testing.assert_allclose(prior.standardise(prior.quantile(p)), u, atol=1e-7)
    assert prior.contains(prior.physical(np.array([-prior.edges, prior.edges]))).all()
    assert prior.log_density(1.001 * prior.edges) == -np.inf


@examples(10)
@given(st.floats(0.2, 1), SEEDS)
def test_a_triangle_has_its_area_and_holds_its_draws(side, rng):
    square = dict.fromkeys("ab", Marginal("uniform", 0, 1))
    prior = Prior(square, {"corner": f"total < {side!r}"}, {"total": "a + b"})
    theta = prior.physical(prior.draw(50, rng))
    assert prior.volume == pytest.approx(side**2 / 2, rel=0.01) and theta.sum(1).max() < side
    np.testing.assert_allclose(prior.ranks(theta), 1 - (1 - theta / side) ** 2, atol=0.01)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "table.txt"

    def save(text):
        path.write_bytes(text.encode())
        return path

    return save


def as_saved(header, x, rng):
    """A table with a random separator, decimal mark, title, quoting, margin and line end."""

    def pick(*options):
        return options[rng.integers(len(options))]

    separator, quote = pick(" ", "   ", ",", ", ", ";", "\t"), pick("", "", '"')
    mark = "." if "," in separator and not quote else pick(".", ",")
    margin, tail = (pick("", "", separator) for _ in range(2))
    rows = [[pick(str, str.upper)(name) for name in header]]
    rows += [[pick("{!r}", "{:.17E}").format(v).replace(".", mark) for v in r] for r in x.tolist()]
    lines = [margin + separator.join(quote + c + quote for c in row) + tail for row in rows]
    lines.insert(rng.integers(len(lines) + 1), pick("", separator * 2, "# to be checked"))
    title = pick([], ["My runs of 3 May"], ["# made by me", ""])
    end = pick("\n", "\r\n", "\r")
    return pick("", "\ufeff") + end.join(title + lines) + pick("", end)


@examples(200)
@given(st.integers(1, 6), st.integers(1, 4), SEEDS)
def test_a_table_is_read_however_it_is_saved(saved, rows, width, rng):
    x = rng.standard_normal((rows + 1, width)) * 10.0 ** rng.integers(-9, 15, width)
    x[0] = -np.abs(x[0])  # or a list 0,7 1,2 might be numbered rows, and is refused
    names = ["Omega_m", "sigma_8", "w", "H0"][:width]
    path, order = saved(as_saved(names, x, rng)), rng.permutation(width)
    np.testing.assert_array_equal(read_table(path, [names[i] for i in order]).values, x[:, order])
    if width > 1:
        header, values = read_matrix(path, names)
        assert [name.lower() for name in header] == [name.lower() for name in names]
    else:
        values = read_numbers(path)[:, None]
    np.testing.assert_array_equal(values, x)


SCRAPS = ["a", "z", "Omega_m", "1", "0", "0.5", "e", "-", "nan", *' ,;\t"#\n\n\n\0', "\n1 2\n"]


@examples(200)
@given(st.lists(st.sampled_from(SCRAPS), max_size=20).map("".join))
def test_any_text_gives_finite_numbers_or_a_message(saved, text):
    path = saved(text)
    for read in (
        lambda: np.hstack([(table := read_table(path, ["a"])).values, table.others]),
        lambda: read_numbers(path),
        lambda: read_redshifts(path, "lens"),
        lambda: list(read_parameters(path).values()),
    ):
        with contextlib.suppress(InputError):
            assert np.size(values := read()) and np.isfinite(values).all()


VALUES = {"a": np.array([-1.5, 0.0, 0.3, 2.0]), "b_2": np.array([0.7, -2.0, 0.0, 3.0])}
BINARY = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "^": np.power}
UNARY = {"-": np.negative, "sqrt": np.sqrt, "log": np.log, "abs": np.abs, "tanh": np.tanh}


def formula(rng, depth):
    """Its text, and its values."""
    kind = rng.integers(2, 5) if depth else rng.integers(2)
    if kind == 0:
        return (name := rng.choice(list(VALUES))), VALUES[name]
    if kind == 1:
        return repr(x := float(10 ** rng.uniform(-6, 2))), np.full(4, x)
    (s, x), (t, y) = formula(rng, depth - 1), formula(rng, rng.integers(depth))
    if kind == 2:
        return f"{(name := rng.choice(list(UNARY)))}({s})", UNARY[name](x)
    return f"({s}) {(sign := rng.choice(list(BINARY)))} ({t})", BINARY[sign](x, y)


@examples(100)
@given(SEEDS)
def test_formulas_and_inequalities_are_numpys(rng):
    with np.errstate(all="ignore"):
        (s, x), (t, y) = formula(rng, 4), formula(rng, 2)
    np.testing.assert_allclose(Expression(s, VALUES, "f", False)(VALUES), x, rtol=1e-9)
    allowed = Expression(f"-1 < {t} <= 1 or a > 1", VALUES, "f", True)(VALUES)
    assert allowed.tolist() == ((y > -1) & (y <= 1) | (VALUES["a"] > 1)).tolist()


TOKENS = ["a", "b_2", "pi", "max", "2", "1e999", "1j", " and ", " not ", *"+-*/^()<>=,. '[]"]


@examples(200)
@given(st.lists(st.sampled_from(TOKENS), max_size=7).map("".join), st.booleans())
def test_any_text_is_a_formula_or_gets_a_message(text, condition):
    with contextlib.suppress(InputError):
        values = Expression(text, VALUES, "f", condition)(VALUES)
        assert values.shape == (4,) and values.dtype == (bool if condition else float)
