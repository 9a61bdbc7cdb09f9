"""Which fields share a box: what the table shows, and what the fields themselves show."""

import numpy as np
import pytest
from toys import BOX, PRIORS, VECTOR, edit, filtered, wavenumbers, write_analysis

from skysieve import InputError
from skysieve.config.reading import read_config
from skysieve.io.fields import Fields
from skysieve.io.tables import read_table
from skysieve.recipes.job import open_job
from skysieve.simulations.copies import find_originals
from skysieve.simulations.groups import find_groups
from skysieve.simulations.independence import refuse_shared_phases

N = 300


def maps(theta, white, slope=-1.0):
    a, b = theta.T[:2, :, None, None]
    k = np.maximum(wavenumbers(white.shape[-1]), 1)
    return filtered(white, np.exp(0.4 * a) * (k / 3) ** (0.4 * b + slope))


def independent(name, rng, n=N, side=16):
    """Fields that must be accepted, and their parameters."""
    theta = rng.uniform(-1, 1, (n, 3))
    a, b, c = theta.T[:, :, None, None]
    white, noise = rng.normal(size=(2, n, side, side))
    pattern, t = maps(np.zeros((1, 2)), rng.normal(size=(1, side, side))), np.linspace(0, 1, 60)
    y, x = np.mgrid[:side, :side] * 16 / side
    radius, hidden = np.hypot(x - 7.5, y - 7.5), rng.uniform(-1, 1, (3, n, 1))
    g = maps(theta, white)

    def blobs():
        centres = rng.uniform(0, 16, (2, 3, n, 1, 1))
        return np.exp(-((x - centres[0]) ** 2 + (y - centres[1]) ** 2) / np.exp(a)).sum(0)

    return {
        "mask": lambda: (g + 3 + a) * (pattern > -0.5),
        "depth": lambda: rng.poisson(20 * np.exp(a + 0.5 * pattern + 0 * g)),
        "noise pattern": lambda: g + noise * np.exp(pattern),
        "profile": lambda: (2 + a) * 5 / (1 + (radius / (3 + b)) ** 2) + 0.3 * noise,
        "foreground": lambda: g + 30 * pattern,
        "fitted foreground": lambda: g + (3 + c) * pattern,
        "bright foreground": lambda: g + 30 * (2 + c) * pattern,
        "masked mean": lambda: (a + noise) * (pattern > -0.5),
        "halo": lambda: np.exp(a + 0.3 * g) / (0.1 + radius) ** (2 + b),
        "red patch": lambda: maps(theta, rng.normal(size=(n, 4 * side, 4 * side)), -3)[
            :, :side, :side
        ],
        "lognormal": lambda: np.exp(3 * g),
        "large modes": lambda: maps(theta * [1, 5, 1], white, -4),
        "sparse": lambda: rng.poisson(0.01 * np.exp(g)),
        "blobs": blobs,
        "waves": lambda: np.sin(20 * a[:, 0] * t + 5 * b[:, 0]) + 0.01 * rng.normal(size=(n, 60)),
        "line": lambda: (
            np.exp(-(((t - 0.5 - 0.2 * (a + b)[:, 0]) / 0.03) ** 2))
            + 0.01 * rng.normal(size=(n, 60))
        ),
        "noiseless": lambda: np.exp(a[:, 0] * t) * (1 + t) ** b[:, 0],
        "hidden nuisances": lambda: np.sin(9 * hidden[0] * t + 3 * hidden[1]) + hidden[2] * t,
        "heavy tails": lambda: a[:, 0] + rng.standard_cauchy((n, 60)).cumsum(1),
        "sparse vector": lambda: rng.poisson(0.03 * np.exp(a[:, 0]), (n, 60)),
    }[name](), theta


INDEPENDENT = [
    "mask",
    "depth",
    "noise pattern",
    "profile",
    "foreground",
    "fitted foreground",
    "bright foreground",
    "masked mean",
    "halo",
    "red patch",
    "lognormal",
    "large modes",
    "sparse",
    "blobs",
    "waves",
    "line",
    "noiseless",
    "hidden nuisances",
    "heavy tails",
    "sparse vector",
]


def dependent(name, rng, n=N, side=16):
    """Fields that must be refused, and their parameters."""
    theta, rows = rng.uniform(-1, 1, (n, 2)), rng.permutation(n)
    white, noise = rng.normal(size=(2, n, side, side))
    variance, scatter = rng.normal(size=(2, n, 60))
    mean = theta @ rng.normal(size=(2, 60))
    return {
        "one seed": lambda: maps(theta, white[0 * rows]),
        "one seed, noise": lambda: maps(theta, white[0 * rows]) + noise,
        "one seed, lognormal": lambda: np.exp(maps(theta, white[0 * rows])),
        "one seed, counts": lambda: rng.poisson(5 * np.exp(0.5 * maps(theta, white[0 * rows]))),
        "one seed, amplitude": lambda: maps(theta * [1, 0], white[0 * rows]) + 0.5 * noise,
        "one seed, scaled": lambda: np.exp(theta[:, :1, None] + white[0 * rows]),
        "two seeds": lambda: maps(theta, white[rows % 2]) + 0.5 * noise,
        "five seeds": lambda: maps(theta, white[rows % 5]) + 0.5 * noise,
        "thirty seeds": lambda: np.exp(maps(theta, white[rows % 30])) + 0.3 * noise,
        "opposite phases": lambda: np.exp(
            maps(theta, white[rows // 2] * (-1) ** rows[:, None, None])
        ),
        "one pair": lambda: maps(theta, white[np.maximum(rows, 1)]),
        "vector boxes": lambda: mean + variance[rows // 4] + 0.3 * scatter,
        "vector seeds": lambda: mean + variance[rows % 5] + 0.3 * scatter,
    }[name](), theta


DEPENDENT = [
    "one seed",
    "one seed, noise",
    "one seed, lognormal",
    "one seed, counts",
    "one seed, amplitude",
    "one seed, scaled",
    "two seeds",
    "five seeds",
    "thirty seeds",
    "opposite phases",
    "one pair",
    "vector boxes",
    "vector seeds",
]


def as_fields(x):
    return Fields.simulated(x, ["axis"] * (x.ndim - 1), "x")


def check(x, theta, ids=None):
    ids = np.arange(len(x)) if ids is None else ids
    refuse_shared_phases(as_fields(x), ids, theta, "vector" if x.ndim == 2 else "box", "")


@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_fields_are_accepted(name, rng):
    assert check(*independent(name, rng)) is None


@pytest.mark.parametrize("name", DEPENDENT)
def test_shared_phases_are_refused(name, rng):
    with pytest.raises(InputError, match="one seed" if "one seed" in name else "share a box"):
        check(*dependent(name, rng))


def test_real_boxes_are_accepted_in_their_groups_and_refused_when_hidden(shared, rng):
    x = np.load(shared / "nbody/maps_LH.npy")[:900]
    theta, ids = np.loadtxt(shared / "nbody/params_LH.txt"), np.arange(900) // 6
    check(x, theta[ids], ids)
    with pytest.raises(InputError, match="share a box"):
        check(
            x[rng.permutation(np.arange(0, 900, 6).repeat(2))] ** rng.uniform(0.5, 1, (300, 1, 1)),
            theta[:300],
        )


def design(name, rng):
    """A table's columns, and the true group of each row. a, b and m are inferred."""
    box, count = np.arange(150).repeat(8), np.tile(np.arange(8), 150)
    a, b = rng.uniform(-1, 1, (2, 1200))
    m, rows, t = rng.uniform(-1, 1, 1200), np.arange(1200), rng.uniform(-1, 1, (2, 30))
    return {
        "numbers": ({"sim": box, "a": a[box], "b": b[box], "m": m}, box),
        "no label": ({"m": m, "a": a[box], "b": b[box], "counter": count}, box),
        "one parameter": ({"a": a[box], "m": m}, box),
        "evenly spaced": ({"a": box / 150, "m": m}, box),
        "unlisted": ({"a": a[box], "b": b[box], "nuisance": m}, box),
        "uneven": ({"a": a[(g := rng.integers(400, size=1200))], "b": b[g], "m": m}, g),
        "rounded boxes": (
            {"a": a[rows // 2].round(3), "b": b[rows // 2].round(3), "m": m},
            rows // 2,
        ),
        "words": ({"name": np.char.add("LH_", box.astype(str)), "m": m.round(3)}, box),
        "seeds": ({"seed": 7 * box + 3, "a": a, "b": b}, box),
        "few boxes": ({"a": a[rows // 20], "b": b[rows // 20], "m": m}, rows // 20),
        "common draws": ({"a": a[box], "b": b[box], "m": m[count], "realisation": count}, box),
        "two levels": ({"m": m[rows // 2], "a": a[box], "b": b[box]}, box),
        "redshifts": ({"a": a, "b": b, "z": count / 4, "realisation": rows % 5}, rows),
        "discrete": ({"a": rng.integers(4, size=1200), "b": b}, rows),
        "grid": ({"a": rows // 40 / 30, "b": np.exp(rows % 40 / 9), "i": rows // 40}, rows),
        "long grid": ({"a": box / 150, "b": count / 8}, rows),
        "rounded": ({"a": a.round(2), "b": b.round(2), "m": m}, rows),
        "spikes": ({"a": np.where(count, a, -1), "b": np.where(count, b, 0), "m": m}, rows),
        "models": ({"a": a, "b": t[0, rows % 30], "m": t[1, rows % 30]}, rows),
        "counts": ({"a": a, "n_halos": rng.poisson(3000, 1200), "box_size": 0 * box}, rows),
    }[name]


DESIGNS = [
    "numbers",
    "no label",
    "one parameter",
    "evenly spaced",
    "unlisted",
    "uneven",
    "rounded boxes",
    "words",
    "seeds",
    "few boxes",
    "common draws",
    "two levels",
    "redshifts",
    "discrete",
    "grid",
    "long grid",
    "rounded",
    "spikes",
    "models",
    "counts",
]


@pytest.mark.parametrize("name", DESIGNS)
def test_groups_are_found_in_any_row_order(tmp_path, rng, name):
    columns, truth = design(name, rng)
    cells = np.column_stack([x.astype(str) for x in columns.values()])
    for order in (np.arange(1200), rng.permutation(1200)):
        np.savetxt(tmp_path / "t.txt", cells[order], "%s", header=" ".join(columns))
        found = find_groups(read_table(tmp_path / "t.txt", [n for n in columns if n in [*"abm"]]))
        assert len({*zip(found, truth[order], strict=True)}) == len({*found}) == len({*truth})


def opened(config, key=""):
    edit(config, 'kind = "arrays"', f'kind = "arrays"\n{key}')
    try:
        return open_job(read_config(config), config.parent)[0].simulations
    finally:
        edit(config, f'kind = "arrays"\n{key}', 'kind = "arrays"')


@pytest.mark.parametrize("section", ["", "[marginalised]\n"])
def test_a_redrawn_parameter_is_weighted_to_its_prior(tmp_path, rng, section):
    box = rng.permutation(np.arange(200).repeat(8))
    m = 2 * rng.random(1600) ** 1.5 - 1
    theta = np.column_stack([rng.uniform(-1, 1, (200, 2))[box], m])
    priors = f"{PRIORS}\n{section}m = {{ uniform = [-1, 1] }}"
    inputs = opened(
        write_analysis(tmp_path, rng.normal(size=(1600, 8)), theta, VECTOR, priors, names="a b m")
    )
    assert inputs.counts()["n_simulations"] == 200 and inputs.counts()["reweighted"]
    assert sum(len({*box[rows]}) for rows in vars(inputs.split).values()) == 200
    np.testing.assert_array_equal(inputs.source.parameters, theta)
    assert inputs.design.box_size == 1 and inputs.weights.sum() == pytest.approx(200)
    for weights in (inputs.weights, inputs.nuisance_weights) if section else (inputs.weights,):
        assert abs(np.average(m, weights=weights)) < 0.03 < -m.mean()


def test_a_constraint_may_join_a_shared_and_a_redrawn_parameter(tmp_path, rng):
    theta = np.column_stack([rng.uniform(-1, 1, 300).repeat(4), rng.uniform(-1, 1, 1200)])
    extra = '[constraints]\ncorner = "a + b < 1"'
    inputs = opened(write_analysis(tmp_path, rng.normal(size=(1200, 8)), theta, extra=extra))
    np.testing.assert_array_equal(inputs.weights > 0, theta.sum(1) < 1)


def test_hidden_boxes_are_refused_until_groups_names_them(tmp_path, rng):
    box, theta = rng.permutation(np.arange(150).repeat(3)), rng.uniform(-1, 1, (450, 2))
    x = maps(theta, rng.normal(size=(150, 16, 16))[box])
    config = write_analysis(tmp_path, x, np.c_[theta, box], BOX, names="a b tile")
    with pytest.raises(InputError, match=r"share a box.*`groups`"):
        opened(config)
    np.save(tmp_path / "g.npy", box)
    np.savetxt(tmp_path / "g.txt", box)
    (tmp_path / "g.csv").write_text("name\n" + "\n".join(f"run_{i}" for i in box))
    for groups in ("tile", "g.npy", "g.txt", "g.csv"):
        assert opened(config, f'groups = "{groups}"').counts()["n_simulations"] == 150
    assert opened(config, "check_independence = false").counts()["n_simulations"] == 450
    np.savetxt(tmp_path / "short.txt", box[:-5])
    for groups, message in (("tyle", "no column"), ("short.txt", "445 labels"), ("a", "a box")):
        with pytest.raises(InputError, match=message):
            opened(config, f'groups = "{groups}"')


PATCH, SPHERE = 'kind = "patch"\npixel_arcmin = 2.0', 'kind = "sphere"\nordering = "ring"'


@pytest.mark.parametrize(
    ("geometry", "shape"), [(VECTOR, (8,)), (BOX, (16, 16)), (PATCH, (12, 16)), (SPHERE, (768,))]
)
def test_realisations_are_never_taken_for_channels(tmp_path, rng, geometry, shape):
    theta = rng.uniform(-1, 1, (120, 2))
    x = (rng.normal(size=(120, 3, *shape)).T * np.exp(theta[:, 0])).T
    pairs = opened(write_analysis(tmp_path, x, theta.repeat(3, 0), geometry))
    config = write_analysis(tmp_path, x, theta, geometry)
    with pytest.raises(InputError, match=r"realisations = true.*reshape it to \(360,"):
        opened(config)
    for inputs in (pairs, opened(config, "realisations = true")):
        assert (inputs.design.channels, inputs.design.box_size, len(inputs.theta)) == (1, 3, 360)
    assert opened(config, "realisations = false").design.channels == 3
    x[:, 1] *= 2
    assert opened(write_analysis(tmp_path, x, theta, geometry)).design.channels == 3
    with pytest.raises(InputError, match="realisations = true"):
        opened(write_analysis(tmp_path, np.stack([x, x + 1], 1), theta, geometry))


@pytest.mark.parametrize(
    ("mean", "shape", "copies"),
    [(1, (16, 16), 1), (0.05, (16, 16), 150), (5, (8,), 150), (1000, (8,), 1), (None, (3,), 1)],
)
def test_copied_counts_and_short_vectors_are_found(rng, mean, shape, copies):
    x = rng.poisson(mean, (N, *shape)) if mean else rng.normal(size=(N, *shape))
    x[-copies:] = x[:copies]
    assert (find_originals(as_fields(x), np.arange(N)) != np.arange(N)).sum() > 0.8 * copies


@pytest.mark.parametrize("n", [5, 30, 3000])
def test_fields_that_are_equal_by_chance_are_no_copies(rng, n):
    counts = rng.poisson(30, (n, 1))
    for x in (
        rng.poisson(0.004, (n, 16, 16)),
        rng.poisson(3, (n, 3)),
        rng.poisson(0.3, (n, 12)).cumsum(1),
        rng.multinomial(3, np.ones(20) / 20, n),
        rng.poisson(np.exp(rng.uniform(-4, 4, (n, 1))), (n, 10)),
        rng.normal(size=(n, 8)) * (rng.random((n, 1)) > 0.4),
        np.hstack([counts, counts**2, counts + 1]),
    ):
        np.testing.assert_array_equal(find_originals(as_fields(x), np.arange(n)), np.arange(n))


def test_a_realisation_counter_is_told_from_a_reused_seed(tmp_path, rng):
    theta, count = rng.uniform(-1, 1, (150, 2)).repeat(5, 0), np.tile(np.arange(5), 150)
    x, table = np.tile(theta, 2) + rng.normal(size=(750, 4)), np.c_[theta, count]
    assert opened(write_analysis(tmp_path, x, table, names="a b seed")).design.box_size == 5
    with pytest.raises(InputError, match="same 'seed' are correlated"):
        opened(
            write_analysis(tmp_path, x + rng.normal(size=(5, 4))[count], table, names="a b seed")
        )


def test_seeds_that_every_cosmology_reuses_are_told_from_redshifts(rng):
    ids, count = np.arange(N).repeat(4), np.tile(np.arange(4), N)
    theta = rng.uniform(-1, 1, (N, 2))[ids]
    x = theta @ rng.normal(size=(2, 60)) + 0.3 * rng.normal(size=(4 * N, 60))
    check(x + count[:, None] * np.linspace(1, 3, 60), theta, ids)
    with pytest.raises(InputError, match="share a box"):
        check(x + rng.normal(size=(4, 60))[count], theta, ids)
