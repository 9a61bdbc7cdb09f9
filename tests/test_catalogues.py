"""Catalogues to maps: the round trip, each format, and Buzzard's selections."""

from dataclasses import replace
from itertools import product

import h5py
import healpy as hp
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from astropy.io import fits
from astropy.table import Table
from scipy import stats
from surveys import DES, QUICK, SPARSE, configure, model_of
from toys import edit

import skysieve
from skysieve import InputError
from skysieve.geometry.pixels import coordinates, directions
from skysieve.io import catalogues as readers
from skysieve.survey import buzzard, des_catalogue, des_y3
from skysieve.survey.catalogues import GalaxyChunk, to_maps
from skysieve.survey.map_files import read_shapes
from skysieve.survey.redshifts import Z

SETTINGS = DES + QUICK + SPARSE
SHEARS = {"1p": (0.01, 0), "1m": (-0.01, 0), "2p": (0, 0.01), "2m": (0, -0.01)}
TABLES = """
[catalogue]
kind = "tables"
[catalogue.sources]
file = "sources.{0}"
weight = "w"
bin = "tomo"
labels = [0, 1, 2, 3]
convention = "des"
response_columns = ["R"]
[catalogue.lenses]
file = "lenses.{0}"
bin = "z"
edges = [0.2, 0.4, 0.55, 0.7, 0.85]
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return model_of(tmp_path_factory.mktemp("catalogue"), SETTINGS)


@pytest.fixture(scope="module")
def galaxies(model):
    return list(model.galaxies())


@pytest.fixture(scope="module")
def found(model, galaxies):
    return to_maps(galaxies, model.survey)


@pytest.fixture(scope="module")
def tables(galaxies):
    """As DES gives them: e2 has the other sign, and shapes respond to shear by 0.7."""

    def column(chunks, value):
        return np.concatenate([np.broadcast_to(value(g), g.ra.shape) for g in chunks])

    common = {"RA": lambda g: g.ra, "DEC": lambda g: g.dec}
    shapes = {
        "e1": lambda g: 0.7 * g.e.real,
        "e2": lambda g: -0.7 * g.e.imag,
        "w": lambda g: g.weight,
    }
    sources = common | shapes | {"tomo": lambda g: g.bin, "R": lambda g: 0.7}
    lenses = common | {"z": lambda g: des_y3.LENS_EDGES[g.bin] + 0.1}
    return {
        kind: {
            name: column([g for g in galaxies if (g.e is None) == (kind == "lenses")], f)
            for name, f in columns.items()
        }
        for kind, columns in (("sources", sources), ("lenses", lenses))
    }


def test_a_catalogue_drawn_from_a_mock_gives_it_back_within_its_noise(model, galaxies, found):
    mock, other = (m.maps for m in model.mocks(2, draws=2))
    np.testing.assert_array_equal(found.maps[4:], mock[4:])
    noise = (other - mock)[:4].std(1)
    assert (noise[1:] < mock[1:4].std(1)).all()
    np.testing.assert_allclose((found.maps - mock)[:4].std(1), noise, rtol=0.1)
    np.testing.assert_allclose(
        [row.sigma_e for row in found.sources], [0.01, 0.01, 0.02, 0.02], rtol=0.03
    )
    flipped = [g if g.e is None else replace(g, e=g.e.conj()) for g in galaxies]
    assert (to_maps(flipped, model.survey).maps - mock)[3].std() > 1.5 * noise[3]


@pytest.mark.parametrize("rotation", ["", "rotation_rad = [1.2, 0.4]\n"])
def test_tangential_shapes_on_the_true_sky_give_a_mass_in_the_turned_map(
    tmp_path, galaxies, rotation
):
    """The shapes are built from spherical trigonometry, and nothing of skysieve's."""
    model, centre = model_of(tmp_path, rotation + SETTINGS), (35.0, -40.0)
    ra0, dec0 = np.radians(centre)

    def lensed(g):
        ra, dec = np.radians([g.ra, g.dec])
        east = np.cos(dec0) * np.sin(ra0 - ra)
        north = np.cos(dec) * np.sin(dec0) - np.sin(dec) * np.cos(dec0) * np.cos(ra0 - ra)
        r2 = (np.arccos((directions(g.ra, g.dec) @ directions(*centre)).clip(-1, 1)) / 0.05) ** 2
        size = 2 * (1 - np.exp(-r2 / 2)) / r2 - np.exp(-r2 / 2)  # of kappa = exp(-r2 / 2)
        return replace(g, e=-size * np.exp(2j * np.arctan2(north, east)))

    kappa = to_maps([g if g.e is None else lensed(g) for g in galaxies], model.survey).maps[0]
    footprint = model.survey.footprint
    v = np.transpose(hp.pix2vec(32, footprint.pixels, nest=True)) @ footprint.rotation
    true = np.exp(-((np.arccos(v @ directions(*centre)) / 0.05) ** 2) / 2)
    assert np.polyfit(true, kappa, 1)[0] == pytest.approx(0.93, abs=0.05)  # less what pixels smooth


def write_table(path, columns):
    if path.suffix == ".fits":
        Table(columns).write(path)
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.table(columns), path)
    elif path.suffix == ".hdf5":
        Table(columns).write(path, path="data")
    else:
        with h5py.File(path, "w") as file:
            file.create_group("catalog").update(columns)


@pytest.mark.parametrize("suffix", ["fits", "parquet", "h5", "hdf5"])
def test_every_format_gives_the_same_maps(tmp_path, tables, found, suffix, monkeypatch):
    monkeypatch.setattr(readers, "CHUNK", 300000)
    for kind, columns in tables.items():
        write_table(tmp_path / f"{kind}.{suffix}", columns)
    read = model_of(tmp_path, SETTINGS + TABLES.format(suffix)).catalogue_maps()
    np.testing.assert_allclose(read.maps, found.maps, atol=1e-8)
    assert read.sources[0].response == pytest.approx(0.7)


def test_the_maps_of_a_catalogue_give_the_mocks_their_noise_and_source_bias(
    tmp_path, tables, found, model, command, capsys
):
    for kind, columns in tables.items():
        write_table(tmp_path / f"{kind}.parquet", columns)
    config = configure(tmp_path, SETTINGS + TABLES.format("parquet"))
    edit(config, "[0.004, 0.004,", "[0.005, 0.004,")
    _, printed, _ = command("maps", config, "--out", "sky.fits")
    assert f"{found.sources[2].galaxies:,}" in printed and (tmp_path / "sky.png").exists()
    assert "density of lens bin 1 differs from the mocks' by -2" in printed
    written = hp.read_map(tmp_path / "sky.fits", field=None)
    np.testing.assert_allclose(written[:, model.survey.footprint.cutouts[0]], found.maps, atol=1e-8)
    edit(config, "sigma_e = [0.01, 0.01, 0.02, 0.02]", 'shapes = "sky.fits"\ncounts = "sky.fits"')
    shards = skysieve.ForwardModel(config).simulate(tmp_path / "out", workers=1)
    assert shards.survey.sources.shapes[3].sigma_e == pytest.approx(found.sources[3].sigma_e)
    np.testing.assert_array_equal(shards.survey.sources.counts, found.source_counts)
    counts = found.source_counts
    clustering = np.sqrt(counts.var(1) - counts.mean(1)) / counts.mean(1)
    rms = [s.source_bias * s.source_delta.std(1) for s, _ in map(shards.signal, range(12))]
    np.testing.assert_allclose(np.reshape(rms, (3, 4, 4)).mean(1) / clustering, 1, rtol=0.2)
    assert "earlier `skysieve maps`" not in capsys.readouterr().err
    fits.delval(tmp_path / "sky.fits", "MAPSVER")
    read_shapes(tmp_path / "sky.fits", np.arange(1, 5))
    assert "earlier `skysieve maps`" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"RA": np.radians, "DEC": np.radians}, "RA and Dec are in degrees"),
        ({"tomo": lambda x: x + 1}, "no galaxy of source bin 1"),
        ({"e1": lambda x: np.where(np.arange(len(x)) == 5, -9999.0, x)}, "were not measured"),
        ({"e2": lambda x: np.where(np.arange(len(x)) == 5, np.nan, x)}, "not finite"),
        ({"w": np.negative}, "weight below 0"),
        ({"R": lambda x: np.c_[x, x]}, "R is not one number"),
    ],
)
def test_faulty_catalogues_are_refused(tmp_path, tables, change, message):
    for kind, columns in tables.items():
        write_table(
            tmp_path / f"{kind}.h5",
            {n: change.get(n, np.asarray)(x[::20]) for n, x in columns.items()},
        )
    with pytest.raises(InputError, match=message):
        model_of(tmp_path, SETTINGS + TABLES.format("h5")).catalogue_maps()


def test_des_y3s_index_file_with_its_selections_and_responses(tmp_path, tables, found, rng):
    s, lenses = tables["sources"], tables["lenses"]
    n, extra = len(s["RA"]), len(lenses["RA"])
    order = rng.permutation(n + extra)
    rows = np.argsort(order)

    def column(sources, others):
        return np.append(np.broadcast_to(sources, n), np.broadcast_to(others, extra))[order]

    with h5py.File(tmp_path / "metacal.h5", "w") as file:
        values = {"e_1": s["e1"], "e_2": s["e2"], "weight": s["w"], "R11": 0.59, "R22": 0.79}
        file.create_group("catalog/unsheared").update(
            {k: column(x, 1.0) for k, x in values.items()}
        )
        for shear in SHEARS:
            file[f"catalog/sheared_{shear}/weight"] = h5py.SoftLink("/catalog/unsheared/weight")
    with h5py.File(tmp_path / "index.h5", "w") as file:
        file["catalog/metacal"] = h5py.ExternalLink("metacal.h5", "catalog")
        for name in ("ra", "dec"):
            file[f"catalog/gold/{name}"] = column(s[name.upper()], lenses[name.upper()])
        file["catalog/maglim"] = h5py.SoftLink("/catalog/gold")
        file["catalog/dnf/unsheared/zmean_sof"] = column(0.3, lenses["z"])
        file["index/maglim/select"] = rows[n:]
        for i in range(4):
            file[f"index/select_bin{i + 1}"] = rows[:n][s["tomo"] == i]
    config = configure(tmp_path, SETTINGS + '[catalogue]\nkind = "des-y3"\nindex = "index.h5"\n')
    edit(config, "index =", "unweighted_lenses = true\nindex =")
    with pytest.raises(InputError, match="state `selection_response`"):
        skysieve.ForwardModel(config).catalogue_maps()
    expected = []
    with h5py.File(tmp_path / "index.h5", "a") as file:
        for i, c, sign in np.ndindex(4, 2, 2):
            e, inside = s[f"e{c + 1}"], s["tomo"] == i
            chosen = inside & ((-1) ** sign * e > -np.quantile(e[inside], 0.99))
            file[f"index/select_{c + 1}{'pm'[sign]}_bin{i + 1}"] = rows[:n][chosen]
            expected.append((-1) ** sign * np.average(e[chosen], weights=s["w"][chosen]) / 0.04)
    read = skysieve.ForwardModel(config).catalogue_maps()
    R = 0.69 + np.reshape(expected, (4, 4)).sum(1)
    assert (R > 0.7).all()
    np.testing.assert_allclose([row.response for row in read.sources], R)
    np.testing.assert_allclose(read.maps[:4], found.maps[:4] * 0.7 / R[:, None], atol=1e-8)
    np.testing.assert_array_equal(read.maps[4:], found.maps[4:])

    def of_some_bins(choice):
        for kind in ("source", "lens"):
            nz = des_y3.redshifts(kind)[0 if choice else 2 :]
            np.savetxt(tmp_path / f"{kind}.txt", np.c_[Z, nz.T])
        np.save(tmp_path / "mask.npy", des_y3.inside(*hp.pix2ang(32, range(12288), lonlat=True)))
        return model_of(
            tmp_path,
            f'mask = {{ file = "mask.npy", ordering = "ring" }}\n{QUICK}'
            f'[simulations.sources]\nnz = "source.txt"\n{choice}per_arcmin2 = [1, 1]\n'
            f'sigma_e = [0.3, 0.3]\n[simulations.lenses]\nnz = "lens.txt"\n{choice}'
            'per_arcmin2 = [1, 1]\n[catalogue]\nkind = "des-y3"\nindex = "index.h5"\n'
            "unweighted_lenses = true",
        ).catalogue_maps()

    some = of_some_bins("bins = [3, 4]\n")
    np.testing.assert_allclose([row.response for row in some.sources], R[2:], rtol=1e-3)
    with pytest.raises(InputError, match="choose with `bins`"):
        of_some_bins("")


def write_metacal(path, e, weight, selected):
    """One bin, whose measured shapes e (2, n) gain any shear. The others are functions of them."""
    with h5py.File(path, "w") as file:
        file.create_group("catalog/metacal/unsheared").update(e_1=e[0], e_2=e[1], weight=weight(e))
        for shear, gamma in SHEARS.items():
            sheared = e + np.array(gamma)[:, None]
            file[f"catalog/metacal/sheared_{shear}/weight"] = weight(sheared)
            file[f"catalog/sompz/sheared_{shear}/bhat"] = np.zeros(e.shape[1], "i1")
            file[f"index/select_{shear}"] = np.flatnonzero(selected(sheared))


@pytest.mark.parametrize(("width", "limit"), [(0.5, np.inf), (np.inf, 0.5), (0.6, 0.55)])
def test_the_selection_response_is_that_of_a_truly_sheared_sky(tmp_path, width, limit):
    """Weights and cuts that depend on |e| lower the response from R_gamma = 1."""
    sigma = 0.25

    def weight(e):
        return np.exp(-(e**2).sum(0) / (2 * width**2))

    def selected(e):
        return (e**2).sum(0) < limit**2

    e = stats.qmc.MultivariateNormalQMC([0, 0], sigma**2 * np.eye(2), seed=0).random(2**17).T
    write_metacal(tmp_path / "index.h5", e, weight, selected)
    # For Gaussian shapes, d<e_1> / d gamma_1 is the weighted <e_1^2> / sigma^2.
    variance = 1 / (sigma**-2 + width**-2)
    x = min(limit**2 / (2 * variance), 100)
    R = variance / sigma**2 * (1 - x / np.expm1(x))
    (R_s,) = des_catalogue.selection_response(tmp_path / "index.h5", np.array([1]))
    assert R < 0.85 and 1 + R_s == pytest.approx(R, abs=0.005)


def test_two_binnings_of_the_sources_must_agree_or_be_chosen_between(tmp_path):
    bhat = np.array([0, 1, 0, 1, -1, 0, 1, 0])
    with h5py.File(path := tmp_path / "index.h5", "w") as file:
        for name in des_catalogue.SOURCE_COLUMNS:
            file[name] = np.arange(8.0)
        file["catalog/sompz/unsheared/bhat"], file["index/select"] = bhat, np.arange(7)

    def rows(binning=None):
        return [g.ra.tolist() for g in des_catalogue.des_sources(path, np.array([1, 2]), binning)]

    assert rows() == [[0, 2, 5], [1, 3, 6]]
    with h5py.File(path, "a") as file:
        file["index/select_bin1"], file["index/select_bin2"] = [5, 0, 2], [1, 3, 6]
    assert rows() == [[0, 2, 5], [1, 3, 6]]
    with h5py.File(path, "a") as file:
        file["index/select_bin2"][2] = 4
    with pytest.raises(InputError, match=r"differ in 2 galaxies of bin 2.*source_bins"):
        rows()
    assert (rows("bhat")[1], rows("index")[1]) == ([1, 3, 6], [1, 3, 4])


def test_maglims_weights_undo_its_selection_once(tmp_path):
    """A third of the lenses in the east are lost, and the rest have the weight 1.5."""
    np.savetxt(tmp_path / "nz.txt", np.c_[np.linspace(0, 0.6, 50), np.hanning(50)])
    ra, dec = hp.pix2ang(16, np.arange(3072), lonlat=True)
    inside, w = (dec < -30) & (ra < 170), np.where(ra > 90, 1.5, 1.0)
    np.save(tmp_path / "mask.npy", inside)
    np.save(tmp_path / "w.npy", w)
    pixels = np.flatnonzero(inside).repeat((12 / w[inside]).astype(int))
    with h5py.File(tmp_path / "index.h5", "w") as file:
        file.create_group("catalog/maglim").update(ra=ra[pixels], dec=dec[pixels], weight=w[pixels])
        file["catalog/dnf/unsheared/zmean_sof"] = np.full(len(pixels), 0.3)
        file["index/maglim/select"] = np.arange(len(pixels))

    def contrast(lenses="", catalogue=""):
        settings = (
            f'mask = {{ file = "mask.npy", ordering = "ring" }}\n{QUICK}'
            f'[simulations.lenses]\nnz = "nz.txt"\nper_arcmin2 = 0.05\n{lenses}\n'
            f'[catalogue]\nkind = "des-y3"\nindex = "index.h5"\n{catalogue}'
        )
        counts = model_of(tmp_path, settings, 16).catalogue_maps().maps
        return counts.max() / counts.min()

    assert contrast() == pytest.approx(1)
    assert contrast('weights = { file = "w.npy", ordering = "ring" }') == pytest.approx(1)
    assert contrast(catalogue="unweighted_lenses = true") == pytest.approx(1.5)
    with h5py.File(tmp_path / "index.h5", "a") as file:
        del file["catalog/maglim/weight"]
    with pytest.raises(InputError, match="Without Maglim's weights"):
        contrast()


def test_holes_and_lens_weights_are_the_same_in_mocks_and_catalogues(tmp_path, rng):
    disc = hp.query_disc(128, directions(40.0, -40.0), 0.4)
    Table({"HPIX": disc[rng.random(len(disc)) < 0.8]}).write(tmp_path / "mask.fits")
    Table({"HPIX": disc, "VALUE": 1 + 0.5 * (disc > np.median(disc))}).write(tmp_path / "w.fits")
    np.savetxt(tmp_path / "nz.txt", np.c_[np.linspace(0, 1, 50), np.hanning(50)])
    grid = 'ordering = "ring", nside = 128'
    model = model_of(
        tmp_path,
        f'mask = {{ file = "mask.fits", {grid} }}\nrotation_rad = [0.3, 1]\n'
        f"{QUICK}[simulations.lenses]\n"
        f'nz = "nz.txt"\nper_arcmin2 = 0.05\nweights = {{ file = "w.fits", {grid} }}',
    )
    mock, footprint = next(model.mocks(changes={"b_g1": 0.0})).maps, model.survey.footprint
    assert model.survey.columns == ["counts_1"] and footprint.coverage.min() < 0.8
    mean = np.mean([m.maps[0] for m in model.mocks(8, {"b_g1": 0.0}, draws=8)], axis=0)
    density, heavy = mean / footprint.arcmin2, model.survey.lenses.weights[0] > 1.1
    assert (density[heavy].mean(), density[~heavy].mean()) == pytest.approx((0.05, 0.05), rel=0.005)
    assert density.std() < 0.025 * density.mean()
    galaxies = list(model.galaxies({"b_g1": 0.0}))
    holes = np.setdiff1d(disc, Table.read(tmp_path / "mask.fits")["HPIX"])
    strays = GalaxyChunk(0, *hp.pix2ang(128, holes, lonlat=True), np.ones(len(holes)))
    np.testing.assert_array_equal(
        to_maps([*galaxies, strays], model.survey, model._mask).maps, mock
    )
    config = tmp_path / "survey.toml"
    plain = config.read_text() + "\n[catalogue]\n"
    config.write_text(
        plain + 'kind = "tables"\nlenses = {file="a.h5",weight="w",bin="i",labels=[0]}'
    )
    with pytest.raises(InputError, match="weighted twice"):
        skysieve.ForwardModel(config).catalogue_maps()
    np.savetxt(tmp_path / "nz.txt", np.c_[np.linspace(0, 0.6, 50), np.hanning(50)])
    config.write_text(plain + 'kind = "des-y3"\nindex = "a.h5"\nunweighted_lenses = true')
    with pytest.raises(InputError, match=r"Remove catalogue\.unweighted_lenses"):
        skysieve.ForwardModel(config).catalogue_maps()
    with h5py.File(tmp_path / "buzzard.h5", "w") as file:
        file["maglim/galaxy_counts_bin1"] = np.full(12 * 32**2, 1000.0)
    config.write_text(plain + 'kind = "buzzard-maps"\nfile = "buzzard.h5"')
    assert (skysieve.ForwardModel(config).catalogue_maps().maps == 1000).all()


GOOD = {
    "flags": 0,
    "snr": 50,
    "size_ratio": 1,
    "T": 0.5,
    "e_1": 0.1,
    "e_2": 0.1,
    "mag_r": 22,
    "mag_i": 21.5,
    "mag_z": 21,
}


@pytest.mark.parametrize(
    "change",
    [
        *(
            {"flags": 1},
            {"snr": 9},
            {"snr": 1001},
            {"size_ratio": 0.4},
            {"T": 11},
            {"T": 3, "snr": 20},
        ),
        *(
            {"e_1": 0.9},
            {"mag_i": 23.6, "mag_z": 23},
            {"mag_r": 25.9},
            {"mag_z": 19},
            {"snr": np.nan},
        ),
    ],
)
def test_each_cut_of_the_source_selection(change):
    columns = {name: np.array([x, (GOOD | change)[name]], float) for name, x in GOOD.items()}
    assert buzzard.is_metacal(columns).tolist() == [True, False]


def test_the_lenses_magnitude_limit_rises_with_redshift():
    i, z = np.array([[18.7, 18.9, 21.1, 21.3], [0.2, 0.2, 0.8, 0.8]])
    assert buzzard.is_maglim(i, z).tolist() == [True, False, True, False]


def test_imputed_redshifts_follow_the_known_errors(rng):
    z = rng.uniform(0, 1, 50000)
    photo_z = buzzard.PhotoZ(z, z + 0.1 * z + 0.05 * z * rng.standard_normal(len(z)))
    drawn = photo_z.draw(np.repeat([0.2, 0.8], 5000), rng).reshape(2, -1)
    np.testing.assert_allclose(drawn.mean(1), [0.22, 0.88], atol=0.005)
    np.testing.assert_allclose(drawn.std(1), [0.01, 0.04], rtol=0.1)


def test_buzzards_galaxies_are_selected_tuned_and_given_shape_noise(tmp_path, rng, model):
    """Brighter galaxies are nearer, and all have the same shear."""
    footprint, n = model.survey.footprint, 400000
    children = rng.choice(footprint.pixels, n) * 4**6 + rng.integers(4**6, size=n)
    ra, dec = coordinates(
        np.transpose(hp.pix2vec(32 * 64, children, nest=True)) @ footprint.rotation
    )
    z = rng.uniform(0, 2, n)
    magnitudes = 18 + 2 * z[:, None] + [1, 0.5, 0, -0.3]
    truth = {
        "RA": ra,
        "DEC": dec,
        "Z": z,
        "GAMMA1": np.full(n, 0.05),
        "GAMMA2": 0 * z,
        "TMAG": magnitudes,
    }
    for i in range(2):
        write_table(tmp_path / f"truth.{i}.fits", {name: x[i::2] for name, x in truth.items()})
    deep = np.repeat(np.linspace(0, 2, 200), 40)
    injections = {name: np.full(len(deep), x) for name, x in GOOD.items()}
    injections |= dict(
        zip(buzzard.DEEP, (18 + 2 * deep[:, None] + [1, 0.5, 0, -0.3]).T, strict=True)
    )
    injections["bin"] = np.digitize(deep + rng.normal(0, 0.3, len(deep)), [0.4, 0.65, 0.9])
    injections["flags"] = 1 * (rng.random(len(deep)) < 0.1)
    write_table(tmp_path / "balrog.parquet", injections)
    write_table(tmp_path / "dnf.h5", {"z_true": z, "z_photo": z + rng.normal(0, 0.05, n)})
    settings = SETTINGS.replace("0.02, 0.02, 0.02, 0.02", "1e-3, 1e-3, 1e-3, 1e-3").replace(
        "0.004", "6e-4"
    )
    settings += '[catalogue]\nkind = "buzzard"\ngalaxies = "truth.*.fits"\n'
    settings += 'injections = "balrog.parquet"\nphoto_z = "dnf.h5"'
    found = model_of(tmp_path, settings).catalogue_maps()
    np.testing.assert_allclose([row.per_arcmin2 for row in found.sources], 1e-3, rtol=0.03)
    np.testing.assert_allclose([row.per_arcmin2 for row in found.lenses], 6e-4, rtol=0.04)
    assert min(row.overlap for row in found.sources + found.lenses) > 0.85
    assert found.sources[0].sigma_e == pytest.approx(np.hypot(0.01, 0.05 / 2**0.5), rel=0.03)
    with pytest.raises(InputError, match="galaxies are selected for kappa_1, which needs"):
        model_of(tmp_path, settings.replace("1e-3", "1.0")).catalogue_maps()


@pytest.mark.parametrize(("outside", "kind"), [(hp.UNSEEN, ">f4"), (np.nan, ">f8"), (1e6, "<f4")])
def test_what_lies_outside_the_footprint_of_a_shear_map_has_no_effect(
    tmp_path, model, outside, kind, rng
):
    footprint, x = (
        model.survey.footprint,
        rng.uniform(1, 2, (3, len(model.survey.footprint))).astype("f4"),
    )
    names, found = ("metacal/raw_gamma1", "metacal/raw_gamma2", "maglim/galaxy_counts"), []
    for value, dtype in ((0, "f8"), (outside, kind)):
        with h5py.File(tmp_path / "mock.h5", "w") as file:
            for i, (name, values) in product(range(1, 5), zip(names, x, strict=True)):
                file[f"{name}_bin{i}"] = footprint.full_sky(values, value).astype(dtype)
        settings = SETTINGS + '[catalogue]\nkind = "buzzard-maps"\nfile = "mock.h5"'
        found.append(model_of(tmp_path, settings).catalogue_maps().maps)
    np.testing.assert_array_equal(*found)
    np.testing.assert_array_equal(found[0][4], x[2])


def test_a_buzzard_mock_is_two_files(tmp_path, model, rng):
    x = rng.uniform(1, 2, (3, 12 * 32**2))
    maps = {"metacal/raw_gamma1": x[0], "metacal/raw_gamma2": x[1], "maglim/galaxy_counts": x[2]}
    for (name, values), i in product(maps.items(), range(1, 5)):
        for path in ("whole.h5", "a_shear_noise+WL.h5" if "gamma" in name else "a_Y3a.h5"):
            with h5py.File(tmp_path / path, "a") as file:
                file[f"{name}_bin{i}"] = values

    def read(files):
        settings = f'{SETTINGS}[catalogue]\nkind = "buzzard-maps"\nfile = {files!r}'
        return model_of(tmp_path, settings).catalogue_maps().maps

    whole = read("whole.h5")
    np.testing.assert_array_equal(read(["a_Y3a.h5", "a_shear_noise+WL.h5"]), whole)
    np.testing.assert_array_equal(read("a_*.h5"), whole)
    for files, count in (("a_Y3a.h5", 0), ("*.h5", 2)):
        with pytest.raises(InputError, match=f"is in {count} of the files"):
            read(files)
