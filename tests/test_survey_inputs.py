"""Masks, n(z) and a survey's configuration, as people write them."""

import healpy as hp
import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from scipy import stats
from surveys import DES, QUICK, model_of

from skysieve import InputError
from skysieve.io.healpix import read_sparse
from skysieve.io.redshifts import read_redshifts

MASK = np.isin(np.arange(3072), hp.query_disc(16, [0.5, 0.5, -0.7], 0.5))
NESTED = np.flatnonzero(hp.reorder(MASK, r2n=True))


@pytest.mark.parametrize("hidden", [0, hp.UNSEEN, np.nan])
@pytest.mark.parametrize("kind", [">f4", ">f8", "<f4"])
def test_a_whole_mask_in_any_ordering_precision_and_filling(tmp_path, hidden, kind):
    ring = np.where(MASK, 1, hidden).astype(kind)
    hp.write_map(tmp_path / "ring.fits.gz", ring, dtype=ring.dtype.type)
    hp.write_map(tmp_path / "nest.fits", ring[hp.nest2ring(16, np.arange(3072))], nest=True)
    np.save(tmp_path / "bare.npy", ring[::-1].copy()[::-1])
    for arguments in (["ring.fits.gz"], ["nest.fits"], ["bare.npy", "ring"]):
        mask = read_sparse(tmp_path / arguments[0], *arguments[1:])
        assert (mask.nside, mask.pixels.tolist(), set(mask.values)) == (16, NESTED.tolist(), {1})


def test_masks_in_text_as_people_save_them(tmp_path):
    path = tmp_path / "mask.csv"
    for text in (
        "\n".join(np.where(hp.reorder(MASK, r2n=True), "1", "nan")),
        "\ufeff,pixel\r\n" + "".join(f"{i},{p}\r\n" for i, p in enumerate(NESTED)),
    ):
        path.write_bytes(text.encode())
        assert read_sparse(path, "nested", 16).pixels.tolist() == NESTED.tolist()


def test_lists_of_good_pixels(tmp_path):
    hp.write_map(tmp_path / "partial.fits", np.where(MASK, 1, hp.UNSEEN), partial=True)
    Table({"hpix": np.flatnonzero(MASK)[::-1]}).write(tmp_path / "list.fits")
    np.savetxt(tmp_path / "list.txt", NESTED, "%d", header="good pixels")
    for name, *stated in (["partial.fits"], ["list.fits", "ring", 16], ["list.txt", "nested", 16]):
        assert read_sparse(tmp_path / name, *stated).pixels.tolist() == NESTED.tolist()
    for name, *stated, message in (
        ["list.fits", "does not give its ordering"],
        ["list.fits", "ring", "does not give its nside"],
        ["list.txt", "ring", "does not give its nside"],
        ["list.fits", "ring", 8, "which nside 8 lacks"],
        ["partial.fits", "nested", "has ordering ring, not nested"],
    ):
        with pytest.raises(InputError, match=message):
            read_sparse(tmp_path / name, *stated)
    hp.write_map(tmp_path / "galactic.fits", 1.0 * MASK, coord="G")
    with pytest.raises(InputError, match="COORDSYS = G"):
        read_sparse(tmp_path / "galactic.fits")


REDSHIFTS = np.linspace(0.05, 1.95, 20)
N = stats.norm.pdf(REDSHIFTS, [[0.5], [1.0]], 0.2).round(4)


def rows(columns, separator=" "):
    return "\n".join(separator.join(f"{x:.4f}" for x in row) for row in zip(*columns, strict=True))


@pytest.mark.parametrize(
    "text",
    [
        rows([REDSHIFTS, *N]),
        "# z bin1 bin2\n" + rows([REDSHIFTS, *N]) + "\n\n",
        "My n(z)\n\nBIN1,BIN2,Z\n" + rows([*N, REDSHIFTS], ",") + "\n,,\n",
        "z;a;b\r\n" + rows([REDSHIFTS, *N], ";").replace(".", ",").replace("\n", "\r\n"),
        "Z_LOW\tZ_MID\tZ_HIGH\tBIN1\tBIN2\n"
        + rows([REDSHIFTS - 0.05, REDSHIFTS, REDSHIFTS + 0.05, *N], "\t"),
        "z_min z_max a b\n" + rows([REDSHIFTS - 0.05, REDSHIFTS + 0.05, *N]),
        ",z,a,b\n" + rows([np.arange(20), REDSHIFTS, *N], ","),
        rows([REDSHIFTS[::-1], *N[:, ::-1]]),
        rows([REDSHIFTS, *N]).replace("\n", ",\n"),
        "# all source bins\n" + rows([REDSHIFTS, *N]),
        "# z bin2 bin1\n# made in May\n" + rows([REDSHIFTS, *N[::-1]]),
        "Z Lower,Z Upper,Bin 1,Bin 2\n" + rows([REDSHIFTS - 0.05, REDSHIFTS + 0.05, *N], ","),
        ";bin2;bin1;z\n;" + rows([*N[::-1], REDSHIFTS], ";").replace("\n", "\n;"),
    ],
)
def test_redshift_tables_as_people_save_them(tmp_path, text):
    (tmp_path / "nz.txt").write_text(text)
    found = read_redshifts(tmp_path / "nz.txt", "source")
    np.testing.assert_allclose(found, [(REDSHIFTS, n) for n in N], atol=1e-12)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (rows([REDSHIFTS - 0.05, REDSHIFTS, REDSHIFTS + 0.05, *N]), "only rises"),
        (rows([np.arange(20), REDSHIFTS, *N]), "only rises"),
        ("z_low a b\n" + rows([REDSHIFTS, *N]), "z_low alone"),
        (rows([REDSHIFTS, N[0] - 0.3]), "largely negative"),
        (rows([10 * REDSHIFTS, *N]), "the limit is 6"),
        (rows([REDSHIFTS, *N]) + "\n2.05 0.1", "line 21: 2 values"),
        ("0.01 #N/A 0\n" + rows([REDSHIFTS, *N]), "line 1.*not a finite number"),
        ("0.01,\n" + rows([REDSHIFTS, N[0]], ","), "line 2: 2 values, where line 1 has 1"),
        (rows([N[0] + 0.01 * REDSHIFTS, REDSHIFTS]), "Column 1 .* is not in order"),
        ("z bin1 err1\n" + rows([REDSHIFTS, *N]), "'err1', which is no bin"),
        ("# z_low z_high\n" + rows([REDSHIFTS, *N]), "3 values under 2 names"),
        (rows([REDSHIFTS]), "two or more columns"),
    ],
)
def test_ambiguous_redshift_tables_get_a_message(tmp_path, text, message):
    (tmp_path / "nz.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        read_redshifts(tmp_path / "nz.txt", "source")


def test_a_two_point_file_gives_each_sample_its_own(tmp_path):
    tables = [
        fits.table_to_hdu(
            Table(
                {"Z_LOW": REDSHIFTS - 0.05, "Z_MID": REDSHIFTS, "BIN1": n},
                meta={"NZDATA": True, "EXTNAME": name},
            )
        )
        for name, n in zip(("nz_lens", "nz_source"), N, strict=True)
    ]
    fits.HDUList([fits.PrimaryHDU(), *tables]).writeto(tmp_path / "2pt.fits")
    for kind, n in zip(("lens", "source"), N, strict=True):
        np.testing.assert_array_equal(read_redshifts(tmp_path / "2pt.fits", kind)[0][1], n)


def test_the_real_two_point_file(shared):
    (path,) = (shared / "des/desy3_2pt").glob("*.fits")
    with pytest.raises(InputError, match="Say which n"):
        read_redshifts(path, "source")
    found = read_redshifts(path.with_name(f"{path.name}:nz_source_des"), "source")
    means = [np.average(z, weights=n) for z, n in found]
    np.testing.assert_allclose(means, [0.3363, 0.5214, 0.7412, 0.9358], atol=2e-3)


def own_survey(folder, more=""):
    hp.write_map(folder / "mask.fits", 1.0 * MASK, overwrite=True)
    np.savetxt(folder / "nz.txt", np.c_[REDSHIFTS, N.T])
    sources = 'nz = "nz.txt"\nper_arcmin2 = [3, 4]\nsigma_e = [0.3, 0.3]'
    return model_of(folder, f'mask = "mask.fits"\n{QUICK}[simulations.sources]\n{sources}\n{more}')


def test_a_survey_of_ones_own_with_any_number_of_bins(tmp_path, rng):
    more = '[simulations.lenses]\nnz = "nz.txt"\nbins = [2]\nper_arcmin2 = 0.1\n'
    more += "[marginalised]\nm_2.normal = [0.01, 0.02]"
    model = own_survey(tmp_path, more)
    assert model.survey.columns == ["kappa_1", "kappa_2", "counts_1"]
    assert next(model.mocks()).parameters["m_2"] == 0.01
    drawn = model.simulate(tmp_path / "out", workers=1).draw(0, rng).parameters
    assert drawn["m_1"] == drawn["dz_s1"] == 0 and drawn["m_2"] != 0.01 and "b_g2" not in drawn
    shards = own_survey(tmp_path).simulate(tmp_path / "lensing", workers=1)
    assert len(shards.draw(0, rng).maps) == 2


def test_bins_in_files_named_by_decimals_are_not_put_in_the_wrong_order(tmp_path):
    for name, n in zip(("z0.25.txt", "z0.5.txt"), N, strict=True):
        np.savetxt(tmp_path / name, np.c_[REDSHIFTS, n])
    with pytest.raises(InputError, match="decimal numbers"):
        own_survey(tmp_path, '[simulations.lenses]\nnz = "z*.txt"\nper_arcmin2 = [0.1, 0.2]')


def test_no_two_simulations_share_their_random_numbers(tmp_path):
    """Under two cosmologies, one stream would give skies that differ, yet are nearly alike."""
    shards = model_of(tmp_path, DES + "skies = 2\n" + QUICK, 16).simulate(tmp_path / "out", 1)
    r = np.corrcoef([shards.signal(i)[0].lensing.ravel() for i in range(len(shards))])
    assert np.abs(r - np.eye(24)).max() < 0.5


def columns(design):
    return {name: np.array([point[name] for point in design.values()]) for name in design[0]}


def test_the_design_is_the_papers_and_only_grows(tmp_path):
    design = model_of(tmp_path, DES + "[simulations.shells]\nn = 1000").design
    x = columns(design)
    band = x["sigma_8"] + 2.5 * x["Omega_m"]
    assert (
        band.min() > 1.15 and band.max() < 1.9 and (x["w"] > -1 / (1 - x["Omega_m"]) + 0.01).all()
    )
    assert (
        np.abs(x["w"][1::2] + 1).max() < 0.25 < np.abs(x["w"][::2] + 1).max()
        and band[1::2].max() < 1.8
    )
    assert stats.kstest(x["log10_Mc"], stats.uniform(12, 3).cdf).statistic < 0.03
    assert model_of(tmp_path).design == {i: design[i] for i in range(3)}


def test_the_design_matches_cosmogrids(shared, tmp_path):
    theirs = np.genfromtxt(
        shared / "des/cosmogrid/cosmogridv1_grid_params_reconstructed.csv",
        delimiter=",",
        names=True,
    )
    ours = columns(model_of(tmp_path, DES).design)
    for a, b in {"Omega_m": "Om", "sigma_8": "s8", "w": "w0", "H0": "H0", "nu": "bary_nu"}.items():
        assert stats.ks_2samp(ours[a], theirs[b]).statistic < 0.02


def test_stated_priors_replace_the_papers_with_its_constraints(tmp_path):
    priors = "[priors]\nsigma_8.uniform = [0.5, 0.6]\nA_IA.uniform = [0, 1]\n"
    priors += '[constraints]\nc = "H0 > 70"'
    x = columns(
        model_of(tmp_path, DES + f'fixed = ["w"]\n[simulations.shells]\nn = 200\n{priors}').design
    )
    assert "w" not in x and x["H0"].min() > 70 and x["sigma_8"].max() < 0.6
    assert x["Omega_m"].min() < 0.11 and x["n_s"].max() > 1.06


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("", 'give survey = "des-y3"'),
        (
            DES + "[simulations.shells]\nkind = 'cosmogird'",
            "shells: unknown kind.*Did you mean 'cosmogrid'",
        ),
        (DES + "[simulations.shells]\nn = 0", r"simulations\.shells\.n: "),
        (DES + "[simulations.sources]\nsigma_e = [0.3]", "each of the 4 bins"),
        (DES + "[simulations.lenses]\nper_arcmin2 = [540, 385, 392, 525]", "per square arcminute"),
        (DES + "[simulations.lenses]\nbins = [4, 3, 2, 1]", "Check their order"),
        (DES + "[simulations.lenses]\nbins = [1, 2]", "four lens bins"),
        (DES + "[priors]\nOmega_M.uniform = [0.1, 0.5]", "Did you mean 'Omega_m'"),
        (DES + "[priors]\nH0.uniform = [0.6, 0.8]", "H0 must lie from 50 to 100"),
        (DES + "fiducial = { b_g5 = 1.0 }", "no parameter 'b_g5'"),
        (DES + "baryons = false\nfixed = ['nu']", "no parameter 'nu'"),
        (DES + "mask = 'none.fits'", "There is no file"),
    ],
)
def test_a_faulty_configuration_is_named(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        model_of(tmp_path, settings)


def test_headers_and_first_rows_of_redshifts_are_never_misread(tmp_path):
    z = np.linspace(0.1, 2, 20)
    a, b, path = stats.norm.pdf(z, 0.5, 0.2), stats.norm.pdf(z, 1, 0.2), tmp_path / "nz.csv"
    np.savetxt(path, np.c_[b, a, z], delimiter=",", header="bin2,bin1,z", comments="")
    np.testing.assert_allclose([n for _, n in read_redshifts(path, "lens")], [a, b])
    for header, message in (("0,1", "columns' numbers"), ("z,n\nn/a,0.5", "not a finite")):
        np.savetxt(path, np.c_[z, a], delimiter=",", header=header, comments="")
        with pytest.raises(InputError, match=message):
            read_redshifts(path, "lens")


def test_a_pixel_columns_name_gives_its_ordering(tmp_path):
    Table({"HPIX_NEST": NESTED}).write(path := tmp_path / "mask.fits")
    assert read_sparse(path, None, 16).pixels.tolist() == NESTED.tolist()
    with pytest.raises(InputError, match="has ordering nested, not ring"):
        read_sparse(path, "ring", 16)


def test_the_fiducial_point_lies_in_the_priors_and_no_constraint_is_ignored(tmp_path):
    priors = "[priors]\nm_4 = {uniform = [-0.05, -0.03]}\nOmega_m = {normal = [0.3, 0.02]}\n"
    point = model_of(tmp_path, f"{DES}{QUICK}{priors}w = {{uniform = [-0.9, -0.7]}}").fiducial
    assert [point[name] for name in ("m_4", "Omega_m", "w")] == pytest.approx([-0.04, 0.26, -0.8])
    with pytest.raises(InputError, match="only the cosmology and baryons"):
        model_of(tmp_path, f'{DES}{QUICK}[derived]\nA = "2 * A_IA"\n[constraints]\nup = "A > 0"')
