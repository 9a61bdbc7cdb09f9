"""Stored simulations, and the files of `skysieve mock`."""

import shutil
from collections import namedtuple

import h5py
import healpy as hp
import numpy as np
import pytest
from astropy.io import fits
from matplotlib.figure import Figure
from surveys import DES, QUICK, SPARSE, configure, model_of
from test_faults import cut_short, full_disk
from toys import edit

import skysieve
from skysieve import InputError, RunError, figures
from skysieve.config.reading import read_config
from skysieve.recipes.job import open_source
from skysieve.report.sky_files import write_mocks
from skysieve.store.files import key_of
from skysieve.survey.shards import write_shard

SETTINGS = DES + "skies = 2\n" + QUICK


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.glob("shards/*/*")}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    model_of(folder, SETTINGS).simulate(folder / "out", workers=1)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def test_two_workers_give_the_same_bytes_and_the_size_that_was_announced(
    original, tmp_path, command
):
    planned = skysieve.ForwardModel(original / "survey.toml").plan(tmp_path / "out")
    assert not (tmp_path / "out").exists()
    _, printed, logged = command(
        "simulate", original / "survey.toml", "--out", tmp_path / "out", "--workers", "2"
    )
    assert "6 skies are missing" in logged and "24 signal maps" in printed
    assert contents(tmp_path / "out") == contents(original / "out")
    assert 0.9 < sum(map(len, contents(tmp_path / "out").values())) / planned <= 1


def test_an_interrupted_run_makes_only_what_is_missing(original, tmp_path, monkeypatch):
    model, out, written = skysieve.ForwardModel(original / "survey.toml"), tmp_path / "out", []

    def failing(path, *contents):
        if len(written) == 3:
            raise OSError("No space left on device")
        written.append(path)
        write_shard(path, *contents)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("skysieve.survey.shards.write_shard", failing)
        model.simulate(out, workers=1)
    with pytest.raises(InputError, match="not finished"):
        skysieve.Shards(out)
    cut, *whole = sorted(out.glob("shards/*/*"))
    cut.write_bytes(cut.read_bytes()[:50000])
    times = [path.stat().st_mtime_ns for path in whole]
    model.simulate(out, workers=1)
    assert contents(out) == contents(original / "out")
    assert len(times) == 2 and times == [path.stat().st_mtime_ns for path in whole]


@pytest.mark.parametrize(
    ("old", "new", "what"),
    [
        ("nside = 32", "nside = 16", "footprint"),
        ("[simulations]\n", "seed = 1\n[simulations]\n", "seed"),
        ("n = 3", "n = 3\n[priors]\nw.uniform = [-1.2, -0.8]", "prior"),
        ("n = 3", "n = 3\n[marginalised]\ndz_s1.normal = [0, 0.05]", "prior"),
        ("eisenstein_hu", "camb", "shells"),
        ("n = 3", "n = 3\n[simulations.sources]\nbias = [1, 1, 1, 1]", "source bias"),
    ],
)
def test_other_simulations_are_neither_reused_nor_replaced(folder, old, new, what):
    before = contents(folder / "out")
    edit(folder / "survey.toml", old, new)
    with pytest.raises(InputError, match=f"with another {what}"):
        skysieve.ForwardModel(folder / "survey.toml").simulate(folder / "out")
    assert contents(folder / "out") == before and len(skysieve.Shards(folder / "out")) == 24


def test_shards_and_simulated_fields_keep_their_released_names(tmp_path):
    """A run finds them by these hashes. With others, it would simulate everything again."""
    config = configure(tmp_path, DES + SPARSE + QUICK, 16)
    source = open_source(read_config(config), tmp_path)
    assert key_of([source.model.signature().signal]) == "2c1480f066c2b2b4"
    assert key_of([source.verify()]) == "1d8755d203cf31a5"


def test_more_cosmologies_and_other_noise_keep_the_shards(folder, rng):
    before = contents(folder / "out")
    more = (
        "n = 4\n[simulations.lenses]\nper_arcmin2 = [1, 1, 1, 1]\n[priors]\nA_IA.uniform = [5, 6]"
    )
    edit(folder / "survey.toml", "n = 3", more)
    shards = skysieve.ForwardModel(folder / "survey.toml").simulate(folder / "out")
    assert len(shards) == 32 and before.items() < contents(folder / "out").items()
    mock = shards.draw(0, rng)
    assert mock.parameters["A_IA"] > 5
    assert mock.maps[4].mean() == pytest.approx(shards.survey.footprint.arcmin2[0], rel=1e-3)


def test_each_cosmology_has_a_latin_hypercube_and_each_sky_its_photo_z(original):
    shards = skysieve.Shards(original / "out")
    signals, points = zip(*map(shards.signal, range(len(shards))), strict=True)
    for name, (low, high) in {"A_IA": (-3, 3), "b_g2": (0.8, 3)}.items():
        strata = np.reshape([(p[name] - low) / (high - low) * 8 // 1 for p in points], (3, 8))
        assert (np.sort(strata) == range(8)).all()
    assert [len({p[name] for p in points}) for name in ("w", "dz_s1", "b_TA")] == [3, 6, 24]
    assert len({signal.lensing.tobytes() for signal in signals}) == 24
    assert len(figures.source_bias(points, np.array([s.source_bias for s in signals])).axes) == 5


def test_nuisances_and_noise_are_drawn_afresh_from_the_stored_parts(original):
    shards = skysieve.Shards(original / "out")

    def draw(seed, **options):
        return shards.draw(5, np.random.default_rng(seed), **options)

    np.testing.assert_array_equal(draw(0).maps, draw(0).maps)
    a, b, fresh = (mock.parameters for mock in (draw(0), draw(1), draw(0, fresh=True)))
    assert {name[:2] for name in a if a[name] != b[name]} == {"m_"}
    assert a["w"] == fresh["w"] and a["A_IA"] != fresh["A_IA"] and a["b_g4"] != fresh["b_g4"]
    none, one, two = (draw(0, changes={"A_IA": A}).maps[:4] for A in (0, 1, 2))
    np.testing.assert_allclose(two - one, one - none, atol=1e-3 * (one - none).std())
    with pytest.raises(InputError, match="w is built into the stored signal"):
        draw(0, changes={"w": -1})


def test_a_damaged_or_newer_shard_is_refused(folder, rng):
    first, second = sorted((folder / "out").glob("shards/000000/*"))
    damaged = bytearray(first.read_bytes())
    damaged[20000:20004] = b"oops"
    first.write_bytes(damaged)
    with h5py.File(second, "a") as file:
        file.attrs["format_version"] = 2
    for i, message in ((0, "Cannot read .*0000.h5"), (4, "shard format 2")):
        with pytest.raises(InputError, match=message):
            skysieve.Shards(folder / "out").draw(i, rng)


def test_a_job_too_large_for_the_disk_is_refused_at_once(original, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("usage", "free")(10**6))
    with pytest.raises(InputError, match=r"needs 2\.\d+ MB, and has 1 MB free"):
        skysieve.ForwardModel(original / "survey.toml").simulate(tmp_path / "out")


def test_healpy_reads_a_mock(tmp_path, command):
    config, out = configure(tmp_path), tmp_path / "mock.fits"
    command("mock", config, "--out", out, "--set", "sigma_8=0.9", "--set", "b_g2=2")
    maps, header = hp.read_map(out, field=None, h=True)
    model = skysieve.ForwardModel(config)
    assert fits.getdata(out).names == [
        f"{kind}_{i}" for kind in ("kappa", "counts") for i in "1234"
    ]
    inside = maps[0] != hp.UNSEEN
    assert inside.sum() == len(model.survey.footprint) and (maps[:, ~inside] == hp.UNSEEN).all()
    expected = next(model.mocks(changes={"sigma_8": 0.9, "b_g2": 2}))
    np.testing.assert_array_equal(maps[:, model.survey.footprint.cutouts[0]], expected.maps)
    assert {name: dict(header)[name.upper()] for name in model.fiducial} == expected.parameters
    assert not (maps[4:, inside] % 1).any() and (tmp_path / "mock.png").stat().st_size > 20000


def test_an_ensemble_comes_with_its_clean_twins_and_overwrites_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("skysieve.report.sky_files.sky_maps", lambda *maps: Figure())
    model, out = model_of(tmp_path), tmp_path / "c.fits"
    paths = write_mocks(model, out, {}, 3, 10, 2, ("additive_shear", 1e-3))
    assert [path.name for path in paths] == ["c.fits", "c_clean.fits", "c.png"]
    *_, (contaminated, clean) = model.twins("additive_shear", 1e-3, 10, seed=3, draws=2)
    for path, mock in zip(paths, (contaminated, clean), strict=False):
        maps = hp.read_map(path, field=None, hdu=10)
        np.testing.assert_array_equal(maps, model.survey.footprint.full_sky(mock.maps, hp.UNSEEN))
    assert [fits.getval(out, key, 10) for key in ("SKY", "CUTOUT", "CONTAM")] == [
        1,
        0,
        "additive_shear=0.001",
    ]
    out.unlink()
    with pytest.raises(InputError, match="exists already"):
        write_mocks(model, out, {}, 3, 1, 1, None)


def test_a_full_disk_and_a_record_cut_short_lose_no_shard(original, folder, capsys):
    model, out = skysieve.ForwardModel(folder / "survey.toml"), folder / "out"
    cut_short(shard := out / "shards/000001/0001.h5")
    with pytest.raises(InputError, match=r"Cannot read .*0001\.h5.*Delete it"):
        skysieve.Shards(out).signal(12)
    with pytest.raises(RunError, match="no room left"), full_disk(200000):
        model.simulate(out)
    assert f"To be made again, cut short: {shard}" in capsys.readouterr().err
    cut_short(out / "survey.safetensors")
    with pytest.raises(InputError, match="may be of another survey"):
        model_of(folder / "other", SETTINGS, 16).simulate(out)
    assert len(model.simulate(out)) == 24 and contents(out) == contents(original / "out")
