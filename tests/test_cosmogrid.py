"""The readers of N-body light cones, on stand-ins whose contrasts are known."""

import h5py
import healpy as hp
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from surveys import (
    DES,
    GRID,
    SHELL_Z,
    configure,
    contrasts,
    model_of,
    write_cosmogrid,
    write_gower_street,
    write_metainfo,
)

from skysieve import InputError
from skysieve.config.reading import read_config
from skysieve.geometry.harmonics import symmetric
from skysieve.recipes.job import open_source
from skysieve.survey.cosmogrid import SYMMETRIES, CosmoGridShellSkies
from skysieve.survey.gower_street import GowerStreet
from skysieve.survey.skies import Request
from skysieve.survey.systematics import CLEAN, Systematics

V11 = DES + '[simulations.shells]\nkind = "cosmogrid"\nfolder = "cg"\n'
COSMOGRID = V11 + 'version = "1.0"\n'
MAPS = V11.replace('"cosmogrid"', '"cosmogrid-maps"') + 'maps = "maps"\n'
GOWER = (
    DES + '[simulations.shells]\nkind = "gower-street"\nfolder = "gs"\nparameters = "gs/runs.csv"\n'
)


def streamed(shells):
    found = dict(shells.maps)
    return np.array([found[i] for i in range(len(shells.z))])


@pytest.mark.parametrize("form", ["npz", "shuffled", "v11"])
@pytest.mark.parametrize("baryons", [True, False])
def test_each_box_length_is_another_run_under_another_symmetry(tmp_path, form, baryons, rng):
    write_cosmogrid(tmp_path, form, cosmologies={(one := "grid/cosmo_000007"): GRID[one]})
    version, factor = ("1.1", 0.9) if form == "v11" else ("1.0", 0.8)
    skies = CosmoGridShellSkies(tmp_path, True, version)
    assert skies.grid[7]["w"] == -1.3 and skies.fiducial["log10_Mc"] == pytest.approx(
        13.82, abs=0.01
    )
    shells = skies.shells(Request(7, 0, {}, Systematics(baryons=baryons)), 16, rng)
    np.testing.assert_allclose(shells.z[:, 1], SHELL_Z[1:], rtol=1e-6)
    runs = [hp.ud_grade(contrasts(32, run), 16) * (factor if baryons else 1) for run in range(3)]
    origins = [symmetric(16, np.arange(3072), *move) for move in SYMMETRIES]
    assert len({origin.tobytes() for origin in origins}) == 16
    used = [
        [
            (r, m)
            for r, m in np.ndindex(3, 16)
            if np.allclose(delta, runs[r][i, origins[m]], atol=1e-4)
        ]
        for i, delta in enumerate(streamed(shells))
    ]
    groups = shells.cosmology.distance(shells.z.ravel()).reshape(-1, 2).mean(1) // 900
    choices = {group: found for group, (found,) in zip(groups, used, strict=True)}
    assert [[choices[group]] for group in groups] == used
    run, move = zip(*choices.values(), strict=True)
    assert sorted(run[:3]) == [0, 1, 2] and len(set(move)) == len(move) > 3


def test_cosmogrid_gives_shards_mocks_and_benchmark_twins(tmp_path):
    write_cosmogrid(tmp_path / "cg", "v11")
    model = model_of(tmp_path, "skies = 2\n" + V11, 16)
    shards = model.simulate(tmp_path / "out", workers=1)
    assert shards.cosmologies.tolist() == [7] * 8 + [114996] * 8
    (first, point), (second, _) = shards.signal(8), shards.signal(12)
    assert point["Omega_m"] == 0.2 and not np.allclose(first.lensing, second.lensing)
    ((benchmark, twin),) = model.twins("redshift_resolution")  # the stand-ins are the same
    np.testing.assert_array_equal(benchmark.maps, twin.maps)
    with pytest.raises(InputError, match="does not list benchmarks/box_size"):
        model.twins("box_size")
    with pytest.raises(InputError, match="sigma_8 cannot be set"):
        model.mocks(changes={"sigma_8": 0.9})
    with pytest.raises(InputError, match="has nside 32, less than the 64"):
        model_of(tmp_path, V11, 64).sky()


def spread(skies, systematics, rng):
    """Of the shells' contrasts, over that of the stand-ins without baryons."""
    return streamed(skies.shells(Request(None, 0, {}, systematics), 16, rng)).std() * 12**0.5


def test_the_older_baryon_model_is_read_only_on_request(tmp_path, rng, capsys):
    write_cosmogrid(root := tmp_path / "cg", nside=16, runs=1)
    with pytest.raises(InputError, match=r'processed/v11.*set version = "1\.0"'):
        model_of(tmp_path, V11, 16).sky()
    old = model_of(tmp_path, COSMOGRID, 16).simulate(tmp_path / "out", workers=1).signal(0)[0]
    write_cosmogrid(root, "v11", 16, runs=1)
    found = [spread(CosmoGridShellSkies(root, True, v), CLEAN, rng) for v in ("1.0", "1.1")]
    np.testing.assert_allclose(found, [0.8, 0.9], rtol=0.01)
    new = model_of(tmp_path, V11, 16).simulate(tmp_path / "out", workers=1).signal(0)[0]
    assert "To be made again" in capsys.readouterr().err
    assert new.lens_delta.std() / old.lens_delta.std() == pytest.approx(0.9 / 0.8, rel=0.01)
    next(root.glob("processed/**/cosmo_000007/run_0/*.h5")).unlink()
    with pytest.raises(InputError, match=r"has no baryonified_shells_v11\.h5"):
        model_of(tmp_path, V11, 16).plan(tmp_path / "other")


@pytest.mark.parametrize("benchmark", ["fiducial_bench", "redshift_resolution"])
def test_benchmarks_have_baryons_if_the_simulations_do(tmp_path, rng, benchmark):
    for form in ("npz", "v11"):
        write_cosmogrid(tmp_path, form, 16, runs=1)
    faults = Systematics(benchmark=benchmark)
    found = [
        spread(CosmoGridShellSkies(tmp_path, baryons), faults, rng) for baryons in (True, False)
    ]
    np.testing.assert_allclose(found, [0.9, 1], rtol=0.01)


def test_projected_maps_of_two_versions_are_never_mixed(tmp_path):
    write_metainfo(tmp_path / "cg")
    for cosmology, version in (("000007", "v11dmb"), ("114996", "baryonified512")):
        (folder := tmp_path / f"cg/maps/grid/cosmo_{cosmology}/perm_0000").mkdir(parents=True)
        (folder / f"projected_probes_maps_{version}.h5").touch()
    with pytest.raises(InputError, match=r"cosmo_114996 holds no .*v11dmb"):
        model_of(tmp_path, MAPS, 16).plan(tmp_path / "out")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x: x | {"shells": x["shells"] / 16}, "should hold"),
        (lambda x: x | {"shells": x["shells"] * 1.1}, "off by \\+10% in mass"),
        (lambda x: x | {"shells": x["shells"][::-1]}, "should hold|in mass"),
        (lambda x: x | {"shells": x["shells"][:5]}, "18 rows of counts"),
        (lambda x: x | {"shells": x["shells"][:, :100]}, "not 12 nside"),
        (lambda x: x | {"shell_info": x["shell_info"][["lower_z"]]}, "no column 'shell_id'"),
        (lambda x: {"shell_info": x["shell_info"]}, "Cannot read"),
    ],
)
def test_shells_that_do_not_fit_their_description_are_refused(tmp_path, damage, message):
    write_cosmogrid(tmp_path / "cg", nside=16, runs=1)
    path = tmp_path / "cg/raw/fiducial/cosmo_fiducial/run_0/baryonified_shells.npz"
    np.savez(path, **damage(dict(np.load(path))))
    with pytest.raises(InputError, match=message):
        model_of(tmp_path, COSMOGRID, 16).sky()


@pytest.mark.parametrize(
    ("version", "group", "prefix"),
    [("v11dmb", "map/", ""), ("v11dmb", "", ""), ("baryonified512", "", "desy3")],
)
def test_projected_maps_lose_their_means(tmp_path, rng, version, group, prefix):
    write_metainfo(tmp_path / "cg")
    (folder := tmp_path / "cg/maps/fiducial/cosmo_fiducial/perm_0000").mkdir(parents=True)
    x = rng.uniform(-0.5, 0.5, (4, 4, hp.nside2npix(32)))
    x -= x.mean(-1, keepdims=True)
    kinds = {
        "kg/{}metacal": 0.1 + x[0],
        "ia/{}metacal": x[1] - 0.01,
        "dg/{}metacal": 3 * (1 + x[2]),
        "dg/{}maglim": 1 + x[3],
    }
    with h5py.File(folder / f"projected_probes_maps_{version}.h5", "w") as file:
        for name, maps in kinds.items():
            for i, values in enumerate(maps, 1):
                file[f"{group}{name.format(prefix)}{i}"] = values.astype("f4")
    model = model_of(tmp_path, MAPS, 16)
    expected = hp.ud_grade(x.reshape(16, -1), 16)
    np.testing.assert_allclose(np.vstack([*vars(model.sky()).values()]), expected, atol=1e-6)
    assert "dz_s1" not in next(model.mocks()).parameters
    with pytest.raises(InputError, match="2 skies need perm_0000 to perm_0001"):
        model.mocks(5)
    with pytest.raises(InputError, match="has no dataset map/kg/stage3_lensing1"):
        model_of(tmp_path, MAPS + 'sources = "stage3_lensing"', 16).sky()


def test_gower_streets_steps_run_towards_the_observer(tmp_path, rng):
    write_gower_street(tmp_path / "gs")
    skies = GowerStreet(tmp_path / "gs", tmp_path / "gs/runs.csv", None)
    assert list(skies.grid) == [1, 2]
    shells = skies.shells(Request(1, 0, skies.grid[1]), 32, rng)
    np.testing.assert_allclose(streamed(shells), contrasts(32, 0), atol=3e-3)
    model = model_of(tmp_path, GOWER + "fiducial = 2", 16)
    assert list(model.design) == [1] and next(model.mocks()).parameters["w"] == -1.4
    assert "log10_Mc" not in model.simulate(tmp_path / "out").draw(0, rng).parameters
    with pytest.raises(InputError, match="no fiducial run"):
        model_of(tmp_path, GOWER, 16).mocks()
    (table := tmp_path / "gs/runs.csv").write_text(table.read_text().replace("-1.4", "-1.2"))
    with pytest.raises(InputError, match="in mass"):
        model_of(tmp_path, GOWER + "fiducial = 2", 16).sky()
    (tmp_path / "gs/sim00002/run.00012.lightcone.npy").unlink()
    with pytest.raises(InputError, match=r"lacks run\.00012"):
        model_of(tmp_path, GOWER + "fiducial = 2", 16).mocks()


def test_each_gower_street_run_has_its_own_neutrino_mass(tmp_path, monkeypatch, rng):
    write_gower_street(tmp_path / "gs", 16)
    masses, shells = [], GowerStreet.shells

    def recorded(*arguments):
        found = shells(*arguments)
        masses.append(sum(found.cosmology.ccl["m_nu"]))
        return found

    monkeypatch.setattr(GowerStreet, "shells", recorded)
    model = model_of(tmp_path, GOWER + "fiducial = 2", 16)
    model.sky()
    shards = model_of(tmp_path, GOWER, 16).simulate(tmp_path / "out", workers=1)
    np.testing.assert_allclose(masses, [0.12, 0.06, 0.12])
    assert shards.draw(4, rng, fresh=True).parameters["m_nu"] == 0.12
    config = configure(tmp_path, GOWER + "[marginalised]\nm_nu.uniform = [0.06, 0.14]", 16)
    source = open_source(read_config(config), tmp_path)
    column = [*source.inferred, *source.marginalised].index("m_nu")
    assert source.theta[:, column].tolist() == [0.06, 0.12]
    (table := tmp_path / "gs/runs.csv").write_text(table.read_text().replace("0.12", "0.13"))
    assert model_of(tmp_path, GOWER + "fiducial = 2", 16).signature(1, CLEAN).signal != (
        model.signature(1, CLEAN).signal
    )
    with pytest.raises(InputError, match="choose another folder"):
        model_of(tmp_path, GOWER, 16).plan(tmp_path / "out")
    table.write_text(table.read_text().replace("m_nu", "other"))
    assert "m_nu" not in model_of(tmp_path, GOWER, 16).design[1]


@pytest.mark.parametrize("columns", [1, 4])
def test_gower_streets_parquet_files_are_its_arrays_but_for_the_farthest(tmp_path, rng, columns):
    write_gower_street(root := tmp_path / "gs", 16)
    for path in [*(root / "sim00001").glob("*.npy")]:
        rows = np.load(path).reshape(-1, columns)
        table = {"pixel": np.arange(len(rows))} | {str(i): x for i, x in enumerate(rows.T)}
        pyarrow.parquet.write_table(
            pyarrow.table(table, metadata={"pandas": '{"index_columns": ["pixel"]}'}),
            path.with_name(f"particles_{int(path.name.split('.')[1])}_16.parquet"),
        )
        path.unlink()
    skies = GowerStreet(root, root / "runs.csv", None)
    tables, arrays = (skies.shells(Request(i, 0, skies.grid[1]), 16, rng) for i in (1, 2))
    np.testing.assert_array_equal(tables.z, arrays.z[:-1])
    np.testing.assert_array_equal(streamed(tables), streamed(arrays)[:-1])
    (root / "sim00001/particles_12_16.parquet").unlink()
    with pytest.raises(InputError, match="lacks particles_12_"):
        skies.fingerprints(1, 1, Systematics())


def test_a_light_cone_too_shallow_for_the_survey_is_refused(tmp_path):
    write_gower_street(tmp_path / "gs", 16, depth=10)
    with pytest.raises(InputError, match=r"span z = 0\.00 to 1\.00"):
        model_of(tmp_path, GOWER + "fiducial = 1", 16).sky()
