"""What files and arrays say about themselves must agree with the run, or be converted."""

import json
from dataclasses import asdict

import h5py
import healpy as hp
import numpy as np
import pytest
import torch
from astropy import units as u
from astropy.io import fits
from astropy.nddata import CCDData
from astropy.table import Table
from astropy.utils.masked import Masked
from astropy.wcs import WCS
from scipy import stats
from toys import edit, write_analysis

from skysieve import InputError
from skysieve.config.reading import read_config
from skysieve.io import arrays
from skysieve.io.arrays import open_array
from skysieve.io.fields import Fields, read_mask
from skysieve.io.healpix import read_sparse
from skysieve.io.redshifts import read_redshifts
from skysieve.io.units import unit_factor
from skysieve.parallel.payload import Payload
from skysieve.recipes.job import _design, open_source
from skysieve.simulations.design import Design, UserParts
from skysieve.simulations.sources import resolve_files
from skysieve.store.files import to_json

PATCH = 'kind = "patch"\npixel_arcmin = 3.0'
BOX = 'kind = "box"\nside_mpc_h = 100.0'
SPHERE = 'kind = "sphere"\nordering = "ring"'
VECTOR = 'kind = "vector"'
SHAPES = {PATCH: (8, 10), BOX: (8, 8), SPHERE: (192,), VECTOR: (5,)}
IMAGE = np.random.default_rng(0).normal(size=(8, 10))
TQU = np.random.default_rng(1).normal(size=(3, 192))
NESTED = hp.reorder(TQU, r2n=True)


def simulations(folder, geometry, fields="fields.npy", rows=4):
    """The source of a run, and its design as a loaded run has it, read back from JSON."""
    rng = np.random.default_rng(2)
    x = rng.normal(size=(rows, *SHAPES.get(geometry, (8, 10))))
    path = write_analysis(folder, x, rng.uniform(-1, 1, (rows, 2)), geometry)
    edit(path, "fields.npy", fields)
    config = read_config(path)
    source = open_source(config, folder, None)
    return source, Design(**json.loads(to_json(asdict(_design(config, source, UserParts())))))


def values(fields):
    fields.verify()
    return fields.read(np.arange(len(fields)))


def save(path, x, **cards):
    if path.suffix == ".fits":
        fits.writeto(
            path,
            x,
            fits.Header([(k, *np.atleast_1d(np.array(v, object))) for k, v in cards.items()]),
            overwrite=True,
        )
    else:
        with h5py.File(path, "w") as file:
            file.create_dataset("maps", data=x).attrs.update(cards)
    return path


def save_sky(path, maps, names=None, unit=None, **cards):
    options = {"column_names": names, "column_units": unit, "dtype": maps.dtype}
    hp.write_map(path, maps, extra_header=[*cards.items()], overwrite=True, **options)
    return path


def turned(arcmin, matrix):
    c, s = np.cos(0.5), np.sin(0.5)
    rotation = {"1_1": -c, "1_2": s, "2_1": s, "2_2": c}
    return {matrix + key: x * arcmin / 60 for key, x in rotation.items()}


PIXEL_SIZES = {
    "cdelt.fits": lambda a: {"CTYPE1": "RA---TAN", "CDELT1": -a / 60, "CDELT2": a / 60},
    "oblong.fits": lambda a: {"CDELT1": 3 / 60, "CDELT2": a / 60},
    "cunit.fits": lambda a: {"CDELT1": 60 * a, "CUNIT1": "ARCSEC"},
    "cd.fits": lambda a: turned(a, "CD") | {"CDELT1": 7.0, "PIXSCALE": 0.263},
    "pc.fits": lambda a: turned(a, "PC") | {"CDELT1": 1.0, "CDELT2": 1.0, "CTYPE1": "GLON-CAR"},
    "pixscale.fits": lambda a: {"PIXSCALE": 60 * a},
    "comment.fits": lambda a: {"PIXSIZE": (a, "[arcmin] side of a pixel")},
    "lenstools.fits": lambda a: {"ANGLE": 10 * a / 60},
    "named.h5": lambda a: {"pixel_arcmin": a, "BoxSize": 500.0},
    "with_unit.h5": lambda a: {"pixel_size": [a / 60] * 2, "pixel_size_unit": np.bytes_("deg")},
    "side.h5": lambda a: {"side_deg": 10 * a / 60},
}


@pytest.mark.parametrize("name", PIXEL_SIZES)
def test_a_stated_pixel_size_must_be_the_runs(tmp_path, name):
    design, cards = simulations(tmp_path, PATCH)[1], PIXEL_SIZES[name]
    same = design.open(save(tmp_path / name, IMAGE, **cards(3.002)))
    np.testing.assert_array_equal(values(same)[0, 0], IMAGE)
    for arcmin in (6.0, 3.1):
        with pytest.raises(InputError, match=rf"{name} states a .*pixel_arcmin = 3,"):
            design.open(save(tmp_path / name, IMAGE, **cards(arcmin)))


def test_a_stated_unit_of_size_is_believed(tmp_path):
    with pytest.raises(InputError, match="3 arcsec"):
        path = save(tmp_path / "a.fits", IMAGE, PIXSIZE=(3.0, "in arcseconds"))
        simulations(tmp_path, PATCH)[1].open(path)


@pytest.mark.parametrize(
    "cards",
    [
        dict(WCS(naxis=2).to_header()),
        {"ANGLE": (45.0, "rotation")},
        {"CDELT1": 2.0, "CUNIT1": "pixel"},
        {"PIXSIZE": "?"},
    ],
)
def test_keywords_that_give_no_size_refuse_nothing(tmp_path, cards):
    assert len(simulations(tmp_path, PATCH)[1].open(save(tmp_path / "a.fits", IMAGE, **cards))) == 1


def test_a_malformed_card_or_an_odd_attribute_refuses_nothing(tmp_path):
    design, path = simulations(tmp_path, PATCH)[1], save(tmp_path / "a.fits", IMAGE, OBSERVER="ab")
    path.write_bytes(path.read_bytes().replace(b"'ab      '", b" a b 1.2.3"))
    other = save(tmp_path / "a.h5", IMAGE, units=["K", "Jy"], pixel_size=h5py.Empty("f"))
    np.testing.assert_array_equal(values(design.open([path, other]))[:, 0], [IMAGE] * 2)


def test_real_lenstools_files_state_their_side(tmp_path, shared):
    folder = shared / "camels/lensing_maps"
    geometry = f'kind = "patch"\npixel_arcmin = 0.4102\nmask = "{folder}/lenstools_mask.fit"'
    maps = str(folder / "lenstools_convergence*.fit")
    assert simulations(tmp_path, geometry, maps, 1)[1].field_shape == (1, 512, 512)
    with pytest.raises(InputError, match=r"side of 3\.5 deg"):
        simulations(tmp_path, PATCH, maps, 1)


def test_every_simulation_and_the_mask_must_have_the_configured_pixels(tmp_path):
    for i in range(4):
        save(tmp_path / f"map{i}.fits", IMAGE + i, CDELT1=0.1 if i == 2 else 0.05)
    with pytest.raises(InputError, match=r"map2\.fits states a pixel size of 0\.1"):
        simulations(tmp_path, PATCH, "map*.fits")
    save(tmp_path / "mask.fits", np.ones((8, 10)), CDELT1=0.1)
    with pytest.raises(InputError, match=r"mask\.fits states a pixel size"):
        simulations(tmp_path, PATCH + '\nmask = "mask.fits"')


def test_scalars_beside_an_npz_array_are_its_header(tmp_path):
    np.savez(tmp_path / "a.npz", kappa=IMAGE, pixel_arcmin=6.0, note=np.array({}))
    with pytest.raises(InputError, match="pixel size of 6 arcmin"):
        simulations(tmp_path, PATCH)[1].open(f"{tmp_path}/a.npz:kappa")


@pytest.mark.parametrize(
    ("key", "right", "unit"),
    [("BoxSize", 1e5, ""), ("Lbox", 100, ""), ("side_mpc_h", 100, ""), ("box_size", 147, "Mpc")],
)
def test_a_stated_side_must_be_the_boxs(tmp_path, key, right, unit):
    def write(side):
        with h5py.File(tmp_path / "box.h5", "w") as file:
            file["fields/density"] = np.ones((4, 8, 8))
            file.create_group("Header").attrs.update({key: side, f"{key}_unit": unit})

    write(right)
    design = simulations(tmp_path, BOX, "box.h5")[1]
    write(2 * right)
    with pytest.raises(InputError, match="side_mpc_h = 100"):
        design.open(tmp_path / "box.h5")
    with pytest.raises(InputError, match="side_mpc_h = 100"):
        simulations(tmp_path, BOX, "box.h5")


@pytest.mark.parametrize(
    ("unit", "wanted", "factor"),
    [
        *(("K_CMB", "uK_CMB", 1e6), ("muK", "Kcmb", 1e-6), ("mK, thermodynamic", "uK_CMB", 1e3)),
        *(("MK_CMB", "K", 1e-3), ("(uK_CMB)^2", "K_CMB^2", 1e-12), ("MJy/sr", "kJy sr-1", 1e3)),
        *(("1e10 Msun/h", "Msun/h", 1e10), ("Kappa", "kappa", 1), ("counts", "count", 1)),
        *(("km/s", "m/s", 1e3), ("", "K", 1), ("K_RJ", "mK_RJ", 1e3), ("K_{CMB}", "mK (CMB)", 1e3)),
    ],
)
def test_factors_between_units(unit, wanted, factor):
    assert unit_factor(unit, wanted, "x") == pytest.approx(factor, rel=1e-12, abs=0)


@pytest.mark.parametrize("pair", [("K_RJ", "K_CMB"), ("MJy/sr", "K_CMB"), ("Msun/h", "Msun")])
def test_units_that_need_more_than_a_factor_are_refused(pair):
    with pytest.raises(InputError, match="cannot be converted"):
        unit_factor(*pair, "x")


@pytest.mark.parametrize("geometry", SHAPES)
def test_observations_are_converted_to_the_simulations_unit(tmp_path, rng, geometry):
    x = rng.normal(size=(4, *SHAPES[geometry]))
    for i, (unit, factor) in enumerate([("uK_CMB", 1), ("K_CMB", 1e-6), ("mK", 1e-3), ("uK", 1)]):
        save(tmp_path / f"map{i}.h5", x[i] * factor, units=unit)
    source, design = simulations(tmp_path, geometry, "map*.h5")
    expected = values(design.open(x))
    np.testing.assert_allclose(values(source.stored), expected)
    kelvin = save(tmp_path / "kelvin.h5", x / 1e6, unit="K")
    for form in (kelvin, x / 1e3 * u.mK, [x[0] / 1e6 * u.K, *(x[1:] * u.uK)]):
        np.testing.assert_allclose(values(design.open(form)), expected)
    with pytest.raises(InputError, match="'Jy', which cannot be converted to 'uK_CMB'"):
        design.open(x * u.Jy)
    save(tmp_path / "map3.h5", x[3], units="Jy")
    with pytest.raises(InputError, match=r"map3\.h5 is in the unit 'Jy'"):
        simulations(tmp_path, geometry, "map*.h5")


def test_bunit_of_an_image(tmp_path):
    save(tmp_path / "maps.fits", np.stack([IMAGE] * 4), BUNIT="uK_CMB")
    design = simulations(tmp_path, PATCH, "maps.fits")[1]
    kelvin = save(tmp_path / "sky.fits", IMAGE / 1e6, BUNIT="K_CMB")
    np.testing.assert_allclose(values(design.open(kelvin))[0, 0], IMAGE)


def skies(folder, names=None, unit=None, **cards):
    for i in range(4):
        save_sky(folder / f"sim{i}.fits", TQU, names, unit, **cards)
    return simulations(folder, SPHERE, "sim*.fits")[1]


def test_each_healpix_column_has_its_own_unit(tmp_path):
    design = skies(tmp_path, unit=["uK_CMB", "uK_CMB", "K_CMB"])
    other = save_sky(tmp_path / "sim1.fits", TQU * [[1e-6], [1], [1e6]], unit=["K", "uK", "muK"])
    np.testing.assert_allclose(values(design.open(other))[0], NESTED)
    stored = simulations(tmp_path, SPHERE, "sim*.fits")[0].stored
    np.testing.assert_allclose(values(stored), [NESTED] * 4)
    with pytest.raises(InputError, match="cannot be converted"):
        values(design.open(save_sky(other, TQU, unit="MJy/sr")))


@pytest.mark.parametrize("names", [None, ["I_STOKES", "Q_STOKES", "U_STOKES"], ["t", "q", "u"]])
@pytest.mark.parametrize(("ours", "theirs"), [("COSMO", "IAU"), ("IAU", "COSMO")])
def test_the_sign_of_u_follows_polcconv(tmp_path, names, ours, theirs):
    design = skies(tmp_path, names, POLCCONV=ours)
    for convention, sign in ((ours, 1), (theirs, -1)):
        path = save_sky(tmp_path / "sky.fits", TQU * [[1], [1], [sign]], POLCCONV=convention)
        np.testing.assert_array_equal(values(design.open(path))[0], NESTED)


def test_a_sign_of_u_that_is_in_doubt_is_refused(tmp_path):
    iau, design = save_sky(tmp_path / "iau.fits", TQU, POLCCONV="IAU"), skies(tmp_path)
    with pytest.raises(InputError, match="POLCCONV = IAU, and the simulations have none"):
        values(design.open(iau))
    del design.geometry["layout"]["polarisation"], design.geometry["layout"]["units"]  # format 2
    np.testing.assert_array_equal(values(design.open(iau))[0], NESTED)
    design = skies(tmp_path, names := ["a", "b", "c"], POLCCONV="COSMO")
    with pytest.raises(InputError, match="Change the sign"):
        values(design.open(save_sky(iau, TQU, names, POLCCONV="IAU")))
    design = skies(tmp_path, names := ["T_90", "T_150", "T_220"], POLCCONV="COSMO")
    path = save_sky(iau, TQU, names, POLCCONV="IAU")
    np.testing.assert_array_equal(values(design.open(path))[0], NESTED)


def test_polcconv_of_flat_maps(tmp_path, rng):
    x = rng.normal(size=(4, 3, 8, 10))
    save(tmp_path / "maps.fits", x, POLCCONV="COSMO")
    with pytest.raises(InputError, match="POLCCONV = IAU, against COSMO"):
        simulations(tmp_path, PATCH, "maps.fits")[1].open(
            save(tmp_path / "a.fits", x, POLCCONV="IAU")
        )


def test_an_hdf5_map_gives_its_own_ordering_and_frame(tmp_path):
    design = skies(tmp_path, COORDSYS="G")
    path = save(tmp_path / "sky.h5", NESTED, ordering="NESTED")
    np.testing.assert_array_equal(values(design.open(path))[0], NESTED)
    with pytest.raises(InputError, match="another frame"):
        design.open(save(tmp_path / "other.h5", TQU, coordsys="C"))


@pytest.mark.parametrize(
    ("dtype", "cards"),
    [("f4", {"BAD_DATA": -999.9}), ("i4", {"TNULL1": -999}), ("f8", {"BAD_DATA": "-999.9"})],
)
def test_bad_healpix_pixels_are_not_data(tmp_path, dtype, cards):
    x = np.where(np.arange(192) < 5, -999.9, 1).astype(dtype)
    path = save_sky(tmp_path / "holes.fits", x, **cards)
    with pytest.raises(InputError, match=r"has NaN.*BAD_DATA"):
        values(simulations(tmp_path, SPHERE)[1].open(path))
    assert set(read_sparse(path).pixels) == set(hp.ring2nest(4, np.arange(5, 192)))


@pytest.mark.filterwarnings("ignore:Invalid 'BLANK'")
@pytest.mark.parametrize(
    ("name", "dtype", "bad", "cards"),
    [
        ("a.fits", "i2", -99, {"BLANK": -99}),
        ("a.fits", "u2", 65535, {"BLANK": 32767}),
        ("a.fits", "f4", -99.9, {"BAD_DATA": -99.9}),
        ("a.h5", "f4", 1e20, {"_FillValue": np.float32([1e20])}),
    ],
)
def test_blank_pixels_of_an_image_are_not_data(tmp_path, name, dtype, bad, cards):
    x = np.ones((8, 10), dtype)
    x[2, 3] = bad
    path = save(tmp_path / name, x, **cards)
    with pytest.raises(InputError, match=r"NaN .* index \[2, 3\]"):
        values(Fields.observed(path, (1, 8, 10)))
    np.testing.assert_array_equal(mask := read_mask(path), x == 1)
    np.testing.assert_array_equal(values(Fields.observed(path, (1, 8, 10), mask))[0, 0], mask)


def test_text_in_a_healpix_file_is_no_map(tmp_path):
    columns = {"SURVEY": ["DES"] * 192, "kappa": NESTED[0], "note": ["ok"] * 192}
    Table(columns, meta={"ORDERING": "NESTED"}).write(path := tmp_path / "sky.fits")
    np.testing.assert_array_equal(
        values(simulations(tmp_path, SPHERE)[1].open(path))[0], NESTED[:1]
    )
    np.testing.assert_allclose(read_sparse(path).values, NESTED[0], rtol=1e-6)
    Table({"note": ["ok"] * 192}).write(path, overwrite=True)
    with pytest.raises(InputError, match="holds no map"):
        simulations(tmp_path, SPHERE)[1].open(path)
    with pytest.raises(InputError, match="no column of numbers"):
        read_sparse(path)


def save_two_point(path, order=("xip", "xim"), shift=0.0, angle=1.0):
    hdus = [fits.PrimaryHDU(), covariance := fits.ImageHDU(np.eye(5), name="COVMAT")]
    parts = {"xim": [4.0, 5.0], "wtheta": [9.0], "xip": [1.0, 2.0, 3.0]}
    for name, x in parts.items():
        bins = np.arange(len(x))
        columns = {
            "BIN1": 0 * bins,
            "ANGBIN": bins,
            "VALUE": np.add(x, shift),
            "ANG": angle * 2.0**bins,
        }
        hdus.append(fits.table_to_hdu(Table(columns, meta={"2PTDATA": True, "EXTNAME": name})))
    for i, name in enumerate(order):
        covariance.header[f"NAME_{i}"] = name
        covariance.header[f"STRT_{i}"] = sum(len(parts[before]) for before in order[:i])
    fits.HDUList(hdus).writeto(path, overwrite=True)
    return path


def test_a_two_point_file_is_one_data_vector_in_its_covariances_order(tmp_path):
    design, path = simulations(tmp_path, VECTOR)[1], save_two_point(tmp_path / "2pt.fits")
    assert values(design.open(path)).tolist() == [[[1, 2, 3, 4, 5]]]
    assert np.array(open_array(f"{path}:xim")).tolist() == [4, 5]
    fits.HDUList([fits.PrimaryHDU(), fits.ImageHDU(np.eye(5), name="covariance")]).writeto(
        alone := tmp_path / "cov.fits"
    )
    for covariance in (f"{path}:COVMAT", alone):
        with pytest.raises(InputError, match="is a covariance"):
            design.open(covariance)


def test_two_point_files_are_matched_to_the_simulations_entry_by_entry(tmp_path):
    for i in range(4):
        save_two_point(tmp_path / f"sim{i}.fits", ("xim", "xip") if i else ("xip", "xim"), i)
    source, design = simulations(tmp_path, VECTOR, "sim*.fits")
    np.testing.assert_array_equal(values(source.stored)[:, 0], np.arange(1, 6) + np.c_[:4])
    path = save_two_point(tmp_path / "sky.fits", ("wtheta", "xim", "xip"))
    assert values(design.open(path)).tolist() == [[[1, 2, 3, 4, 5]]]
    with pytest.raises(InputError, match="lacks xim"):
        design.open(save_two_point(path, ("xip", "wtheta")))
    with pytest.raises(InputError, match="same angular bins"):
        design.open(save_two_point(path, angle=2.0))


def test_the_real_two_point_file(shared):
    (path,) = (shared / "des/desy3_2pt").glob("*.fits")
    expected = np.concatenate([fits.getdata(path, name)["VALUE"] for name in ("xip", "xim", "En")])
    np.testing.assert_array_equal(values(Fields.observed(path, (1, 475))), [[expected]])


Z = np.linspace(0.05, 1.95, 40)
BINS = stats.norm.pdf(Z, [[0.4], [0.7], [1.0]], 0.2)


@pytest.mark.parametrize("name", ["total", "n_tot", "NZ_ALL", "Total counts", "sum"])
def test_a_named_total_is_no_bin(tmp_path, name):
    table = np.c_[Z, BINS.sum(0), BINS.T]
    np.savetxt(path := tmp_path / "nz.csv", table, delimiter=",", header=f"z,{name},bin1,bin2,bin3")
    np.testing.assert_allclose([n for _, n in read_redshifts(path, "source")], BINS)


@pytest.mark.parametrize("weights", [[1, 1, 1], [0.5, 0.3, 0.2]])
@pytest.mark.parametrize("header", ["", "z a b c survey"])
def test_an_unnamed_total_is_found_by_its_values(tmp_path, weights, header):
    np.savetxt(path := tmp_path / "nz.txt", np.c_[Z, BINS.T, weights @ BINS], "%.3f", header=header)
    with pytest.raises(InputError, match=r"Bin 4 .* sum of the others"):
        read_redshifts(path, "source")


@pytest.mark.parametrize("means", [np.linspace(0.5, 1.2, 10), [0.5, 0.6, 0.7], [0.5] * 3])
def test_overlapping_bins_are_no_totals(tmp_path, means):
    np.savetxt(path := tmp_path / "nz.txt", np.c_[Z, stats.norm.pdf(Z[:, None], means, 0.3)])
    assert len(read_redshifts(path, "source")) == len(means)


@pytest.mark.parametrize("geometry", SHAPES)
def test_tensors_are_read_as_arrays(tmp_path, rng, geometry):
    design = simulations(tmp_path, geometry)[1]
    x = rng.integers(-99, 99, (2, *SHAPES[geometry])) / 4
    graded = torch.tensor(x, requires_grad=True)
    for form in (graded, graded.bfloat16(), list(graded * 1), x * u.K, x.tolist(), np.ma.array(x)):
        np.testing.assert_array_equal(values(design.open(form)), values(design.open(x)))


@pytest.mark.parametrize("geometry", SHAPES)
def test_a_mask_in_memory_is_never_lost(tmp_path, rng, geometry):
    design, x = simulations(tmp_path, geometry)[1], rng.normal(size=(2, *SHAPES[geometry]))
    masked = np.ma.masked_equal(x, x.max())
    forms = [masked, list(masked), [[one] for one in masked], Masked(x * u.K, masked.mask)]
    forms += [CCDData(x, mask=masked.mask, unit="K"), np.ma.array(x * u.K, mask=masked.mask)]
    if geometry == SPHERE:
        forms.append([hp.ma(one.filled(hp.UNSEEN)) for one in masked])
    for form in forms:
        with pytest.raises(InputError, match="has NaN"):
            values(design.open(form))


def test_folders_are_taken_in_numerical_order(tmp_path):
    for name in [*range(12), ".trash"]:
        (folder := tmp_path / "runs [new]" / f"{name}" / "z0.5").mkdir(parents=True)
        np.save(folder / "pk.npy", np.full(5, -1 if name == ".trash" else name))
    source = simulations(tmp_path, VECTOR, "runs [new]/*/z*/pk.npy", 12)[0]
    assert values(source.stored)[:, 0, 0].tolist() == list(range(12))


@pytest.mark.parametrize("geometry", SHAPES)
@pytest.mark.parametrize("ends", [[4, 8], [2, 7], [5, 6]])
def test_files_of_many_fields_are_joined(tmp_path, rng, geometry, ends):
    x = rng.normal(size=(12, *SHAPES[geometry]))
    paths = [tmp_path / f"part{i}.npz" for i in (2, 9, 10)]
    for path, part in zip(paths, np.split(x, ends), strict=True):
        np.savez_compressed(path, part.squeeze())
    source, design = simulations(tmp_path, geometry, "part*.npz", 12)
    expected = values(design.open(x))
    for fields in (source.stored, design.open(tmp_path / "part*.npz"), design.open(paths)):
        np.testing.assert_array_equal(values(fields), expected)
        assert np.cumsum(fields.header.per_file).tolist() == [*ends, 12]
    np.testing.assert_array_equal(values(design.open(paths[::-1]))[-1], expected[ends[0] - 1])


def test_a_file_of_many_fields_is_opened_once_and_again_by_a_worker(tmp_path, rng, monkeypatch):
    for i, n in enumerate((30, 50)):
        np.savez_compressed(tmp_path / f"part{i}.npz", np.full((n, 5), i))
    fields, opened, plain = Fields.observed(tmp_path / "part*.npz", (1, 5)), [], arrays.on_disk
    monkeypatch.setattr(arrays, "on_disk", lambda *a: opened.append(a) or plain(*a))
    assert values(fields).sum() == 250 and len(opened) == 2
    assert Payload(fields.read)(np.array([29, 30]))[:, 0, 0].tolist() == [0, 1]


def test_files_of_unlike_fields_are_refused(tmp_path):
    for i, shape in enumerate([(3, 5), (3, 6)]):
        np.save(tmp_path / f"part{i}.npy", np.ones(shape))
    with pytest.raises(InputError, match=r"part1\.npy has shape \(3, 6\)"):
        open_array(tmp_path / "part*.npy")


def test_a_list_of_healpix_files_keeps_its_order(tmp_path):
    names = [save_sky(tmp_path / f"sky{i}.fits", TQU + i).name for i in (1, 0)]
    paths = resolve_files(tmp_path, names)
    np.testing.assert_array_equal(values(skies(tmp_path).open(paths)), [NESTED + 1, NESTED])


@pytest.mark.parametrize("geometry", SHAPES)
def test_an_observation_of_cosmologies_and_realisations(tmp_path, rng, geometry):
    design, x = simulations(tmp_path, geometry)[1], rng.normal(size=(2, 3, *SHAPES[geometry]))
    expected = values(design.open(np.concatenate(x)))
    np.testing.assert_array_equal(values(design.open(x[:, :, None])), expected)
    with pytest.raises(InputError, match=r"x\.reshape\(-1, "):  # they could be three channels
        design.open(x)
