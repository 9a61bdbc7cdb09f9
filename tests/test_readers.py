import tracemalloc

import h5py
import numpy as np
import pytest

from skysieve import InputError
from skysieve.io import camels
from skysieve.io.arrays import open_array
from skysieve.io.cells import read_matrix
from skysieve.io.fields import Fields
from skysieve.io.tables import read_numbers, read_table
from skysieve.simulations.groups import find_groups
from skysieve.simulations.split import rows_of, split_by_simulation

AXES = ("pixels", "pixels")


def save_hdf5(path, x, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("group/maps", data=x, **options)


WRITERS = {
    "plain.npy": np.save,
    "fortran.npy": lambda path, x: np.save(path, np.asfortranarray(x)),
    "stored.npz": np.savez,
    "deflated.npz": np.savez_compressed,
    "plain.h5": save_hdf5,
    "chunked.HDF5": lambda path, x: save_hdf5(path, x, chunks=(4, 3, 3), compression="gzip"),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("dtype", ["<f2", ">f4", ">f8", ">i2", "u1"])
def test_every_format_and_dtype_gives_the_same_fields(tmp_path, name, dtype, rng):
    x = rng.integers(0, 200, (9, 8, 8))
    WRITERS[name](tmp_path / name, x.astype(dtype))
    fields = Fields.simulated(open_array(tmp_path / name), AXES, name)
    rows = np.array([7, 2, 2, 0])
    assert fields.read(rows).dtype == np.float64
    np.testing.assert_array_equal(fields.read(rows), x[rows, None])


@pytest.mark.parametrize("name", ["plain.npy", "stored.npz", "deflated.npz", "plain.h5"])
def test_files_are_never_loaded_whole(tmp_path, name):
    WRITERS[name](tmp_path / name, np.zeros((2500, 64, 64), "f4"))
    tracemalloc.start()
    Fields.simulated(open_array(tmp_path / name), AXES, name).verify()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12e6  # of 41 MB


def test_one_of_several_arrays_must_be_named(tmp_path):
    np.savez(tmp_path / "a.npz", maps=np.ones(3), params=np.zeros(2))
    assert open_array(f"{tmp_path}/a.npz:params").shape == (2,)
    with pytest.raises(InputError, match=r"a\.npz:NAME.*'maps', 'params'"):
        open_array(tmp_path / "a.npz")
    with pytest.raises(InputError, match="Did you mean 'maps'"):
        open_array(f"{tmp_path}/a.npz:map")


@pytest.mark.parametrize("name", WRITERS)
def test_a_truncated_file_is_named(tmp_path, name, rng):
    WRITERS[name](tmp_path / name, rng.random((9, 8, 8)))
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-900])
    with pytest.raises(InputError, match=name):
        open_array(tmp_path / name)


def test_pickles_are_refused(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{"a": 1}]), allow_pickle=True)
    with pytest.raises(InputError, match="pickled"):
        open_array(tmp_path / "a.npy")


def test_observed_layouts(rng):
    x = rng.random((3, 8, 8))
    assert [len(Fields.observed(a, (1, 8, 8))) for a in (x, x[0], x[:, None], x[:1])] == [
        3,
        1,
        3,
        1,
    ]
    assert len(Fields.observed(x, (3, 8, 8))) == 1
    np.testing.assert_array_equal(
        Fields.observed(x[::-1], (1, 8, 8)).read(np.array([0]))[0, 0], x[2]
    )
    for bad, message in [
        (x[..., :7], r"shape \(3, 8, 7\)"),
        (x[:0], "empty"),
        (x * 1j, "not real"),
        (np.ma.masked_less(x, 0.5), "NaN in field"),
    ]:
        with pytest.raises(InputError, match=message):
            Fields.observed(bad, (1, 8, 8)).verify()


TABLES = {
    "hash": "# Omega_m sigma_8\n0.3 0.8\n0.25 1e0\n",
    "plain": "Omega_m sigma_8\n0.3 0.8\n0.25 1\n",
    "commas": "Omega_m, sigma_8\n0.3, 0.8\n0.25, 1\n",
    "tabs": "Omega_m\tsigma_8\r\n0.3\t0.8\r\n0.25\t1\r\n",
    "decimal commas": "Omega_m;sigma_8\n0,3;0,8\n0,25;1\n",
    "decimal commas and spaces": "Omega_m sigma_8\n0,3 0,8\n0,25 1,0\n",
    "spreadsheet": '\ufeffMy 2 runs,,\n,,\n"Omega_m","sigma_8",\n"0.3","0.8",\n,,\n0.25,1,\n',
    "letter case": "OMEGA_M SIGMA_8\n0.3 0.8\n0.25 1\n",
    "other order": "sigma_8 seed Omega_m\n0.8 1 0.3\n1 2 0.25\n",
    "text column": "#Name  Omega_m sigma_8\n LH_0 0.3 0.8\n LH_1 0.25 1\n",
    "pandas": ",Omega_m,sigma_8\n0,0.3,0.8\n1,0.25,1\n",
    "savetxt": "# Omega_m sigma_8\n0.3,0.8\n0.25,1\n",
    "comments": "# my runs\n# Omega_m sigma_8\n# second try\n0.3 0.8 # best\n# 9 9\n0.25 1\n",
    "title": "Latin hypercube\nOmega_m sigma_8\n0.3 0.8\n0.25 1\n",
    "units": "Omega_m sigma_8\n[-] [-]\n3.0D-1 +.8\n0.25 1.\n",
    "dashes for units": "Omega_m,sigma_8\n-,-\n0.3,0.8\n0.25,1\n",
    "a number for a name": "Omega_m,sigma_8,2024\n0.3,0.8,1\n0.25,1,2\n",
    "joined": "Omega_m sigma_8\n0.3 0.8\nOmega_m sigma_8\n0.25 1\n",
    "words and units": "Omega M [-],Sigma 8 (z = 0)\n0.3,0.8\n0.25,1\n",
    "empty first column": ";Omega_m;sigma_8\n;0,3;0,8\n;0,25;1\n",
    "decimal commas in another column": "Omega_m;sigma_8\n0,300;0,8\n0,250;1,000\n",
    "empty last cell": "Omega_m,sigma_8,note\n0.3,0.8,\n0.25,1,\n",
}


@pytest.mark.parametrize("name", TABLES)
def test_tables_as_people_save_them(tmp_path, name):
    (tmp_path / "t.txt").write_bytes(TABLES[name].encode())
    theta = read_table(tmp_path / "t.txt", ["Omega_m", "sigma_8"]).values
    assert theta.tolist() == [[0.3, 0.8], [0.25, 1.0]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0.3 0.8\n0.2 0.9\n", "needs a header"),
        ("a b\n", "no rows"),
        ("a b\n1 2\n3\n4 5\n", "line 3: 1 values under 2"),
        ("a b\n1\n3 4\n4 5\n", "line 2: 1 values under 2"),
        ("a b\n1 2\n3 4 5\n", "line 3: 3 values under 2"),
        ("a b\n1 2\n3 nan\n", "line 3, column 'b': 'nan' is not a finite"),
        ("a,b\n1,2\n3,\n4,5\n", "line 3, column 'b'"),
        ("a,b\n#N/A,2\n3,4\n", "line 2, column 'a'"),
        ("a b\nx y\n3 4\n", "line 2, column 'a'"),
        ("a;b\n1,234;1\n2,345;2\n", "thousands"),
        ("a;b\n0,5;1.234\n0,25;2.500\n", "line 2, column 'b'.*thousands"),
        ("# a b\n0 1 2\n1 3 4\n", "line 2: 3 values under 2"),
        ("run,a,b\nx,1,2\ny,3,4\nTotal,4,6\n", "line 4: 'Total' is no simulation"),
        ("# a b\n# b a\n1 2\n", "lines 1 and 2 could each be the header"),
        ("a b\n1 2\nb a\n3 4\n", "line 3: a second header"),
        ("5 6\na b\n1 2\n", "line 1: a row of numbers above the header"),
        ("a a b\n1 2 3\n", "2 columns called 'a'"),
        ("a bb\n1 2\n", "no column 'b'. Did you mean 'bb'"),
    ],
)
def test_doubtful_tables_are_refused(tmp_path, text, message):
    (tmp_path / "t.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        read_table(tmp_path / "t.txt", ["a", "b"])


def test_three_decimals_after_a_comma_follow_the_rest_of_the_table(tmp_path):
    (tmp_path / "t.txt").write_text("a;b;c\n0,5;1,234;1,500\n0,25;2,345;2,500\n")
    table = read_table(tmp_path / "t.txt", ["a", "b"])
    assert table.values[:, 1].tolist() == [1.234, 2.345] and table.others.tolist() == [[1.5], [2.5]]


@pytest.mark.parametrize("gap", ["", "nan", "#N/A", '"1,250.5"'])
def test_a_nuisance_with_one_bad_cell_is_not_dropped(tmp_path, gap):
    rows = [f"{i},run{i},{gap if i == 7 else i / 7}" for i in range(30)]
    (tmp_path / "t.csv").write_text("a,name,A_SN\n" + "\n".join(rows))
    table = read_table(tmp_path / "t.csv", ["a"])
    assert table.values[:, 0].tolist() == list(range(30))
    with pytest.raises(InputError, match=r"line 9, column 'A_SN'.*Mend the column"):
        _ = table.others


@pytest.mark.parametrize(
    "text",
    [
        "0,3 0,8\n0,2 0,9\n",
        "0,3;0,8\r\n;\r\n0,2;0,9\r\n",
        "0.3,0.8,\n0.2,0.9,\n",
        "0.3 0.8 # fiducial\n0.2 0.9\n",
        ",Omega_m,sigma_8\n0,0.3,0.8\n1,0.2,0.9\n",
        "SIGMA_8 OMEGA_M\n0.8 0.3\n0.9 0.2\n",
        '"sigma_8","Omega_m"\n0.8,0.3\n0.9,0.2\n',
        "# sigma8 Omega_m seed\n# my own runs\n0.8 0.3 12\n0.9 0.2 13\n",
    ],
)
def test_camels_tables_as_people_save_them(tmp_path, text):
    (path := tmp_path / "params_LH_SIMBA.txt").write_bytes(text.encode())
    table = {name: x.tolist() for name, x in camels.read_parameters(path).items()}
    assert table == {"Omega_m": [0.3, 0.2], "sigma_8": [0.8, 0.9]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 0.3 0.8\n1 0.2 0.9\n", "Omega_m in .* is not from 0 to 1"),
        ("s8 Omega_m\n0.8 0.3\n", "Call them"),
        ("0.1\n0.3 0.8\n0.2 0.9\n", "line 2: 2 values, where line 1 has 1"),
        ("0.3 0.8\n0.2 n/a\n", "line 2: 'n/a'"),
    ],
)
def test_doubtful_camels_tables_are_refused(tmp_path, text, message):
    (path := tmp_path / "params_LH_SIMBA.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        camels.read_parameters(path)


def test_an_empty_last_column_is_not_dropped(tmp_path):
    (tmp_path / "nz.csv").write_text("z,bin1,bin2\n0.1,1,\n0.2,2,\n")
    with pytest.raises(InputError, match="column 'bin2'"):
        read_matrix(tmp_path / "nz.csv", ["z"])


@pytest.mark.parametrize("mark", " ,'")
def test_a_nuisance_with_thousands_separators_is_not_dropped(tmp_path, mark):
    rows = [f"{i};{i + 1}{mark}250.5" for i in range(30)]
    (tmp_path / "t.csv").write_text("a;mass\n" + "\n".join(rows))
    with pytest.raises(InputError, match="Mend the column"):
        _ = read_table(tmp_path / "t.csv", ["a"]).others


def test_a_real_camels_table(shared):
    folder = shared / "camels/camels_params"
    path = folder / "official/CosmoAstroSeed_IllustrisTNG_L25n256_LH.txt"
    expected = np.loadtxt(folder / "cmd_format/params_LH_IllustrisTNG.txt")[:, [3, 0]]
    np.testing.assert_allclose(read_table(path, ["A_AGN1", "Omega_m"]).values, expected, atol=1e-5)


@pytest.mark.parametrize(
    "text",
    [
        *("0.5\n1\n2\n", "# k\n0.5 1 2", "k [h/Mpc]\n0,5\n1\n2", "0.5,1,2\n", "0,5;1;2"),
        *("0.5, 1, 2", ",0\n0,0.5\n1,1\n2,2\n", '"","x"\n"1",0.5\n"2",1\n"3",2\n'),
        *(";k\n;0,5\n;1\n;2\n", "Scales\n,0.5\n,1\n,2\n", "2024-05-03\nk1\n0.5\n1\n2"),
        *('"0.5","1","2"', "Runs, final\nk\n0,5\n1\n2"),
    ],
)
def test_lists_of_scales(tmp_path, text):
    (tmp_path / "k.txt").write_text(text)
    assert read_numbers(tmp_path / "k.txt").tolist() == [0.5, 1, 2]


def test_a_pandas_series_of_whole_numbers_has_no_decimal_commas(tmp_path):
    (tmp_path / "groups.csv").write_text(",box\n0,1\n1,1\n2,2\n")
    assert read_numbers(tmp_path / "groups.csv").tolist() == [1, 1, 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,1\n1,1\n2,2\n", "two columns, or decimal commas"),
        ("box,field\n7,1\n7,2\n", "two columns, or decimal commas"),
        ("pixel\nn/a\n12\n", "line 2: 'n/a'"),
        ("pixel\n1O23\n12\n", "line 2: '1O23'"),
        ("pixel\n-\n12\n", "line 2: '-'"),
        ("1, 2\n5, 4\n", "one column or one row"),
        ("O.5\n1\n2\n", "line 1: 'O.5'"),
        ("#DIV/0!\n12\n", "line 1"),
        ("LH_0\nLH_1\n", "has none"),
        ("", "has none"),
    ],
)
def test_doubtful_lists_are_refused(tmp_path, text, message):
    (tmp_path / "k.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        read_numbers(tmp_path / "k.txt")


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("1 0\n2 1\n3 2", [0, 0, 1, 1, 2, 2]),
        ("1 0\n1 1\n1 2\n2 3\n2 4\n2 5", [0, 0, 0, 1, 1, 1]),
        ("1 0\n2 0\n3 0\n1 0\n2 0\n3 0", [0, 1, 2, 0, 1, 2]),
    ],
)
def test_repeated_rows_are_one_simulation(tmp_path, rows, expected):
    (tmp_path / "t.txt").write_text("a index\n" + rows)
    fields = Fields.simulated(np.zeros((6, 2)), ("entries",), "x")
    table = read_table(tmp_path / "t.txt", ["a"])
    ids = find_groups(table)[rows_of(fields, table)]
    assert ids.tolist() == expected


def test_one_simulations_rows_may_lie_apart_and_words_mark_kinds(tmp_path, rng):
    theta = rng.random((30, 2))
    rows = [
        f"{a:.1f} {b} {z} run{z}_{b} {'TNG' if b < 0.5 else 'SIMBA'}"
        for z in (0, 0.5)
        for a, b in theta
    ]
    (tmp_path / "t.txt").write_text("a b z name code\n" + "\n".join(rows))
    table = read_table(tmp_path / "t.txt", ["a", "b"])
    assert find_groups(table).tolist() == 2 * list(range(30))
    np.testing.assert_array_equal(
        table.others[:30], np.column_stack([np.zeros(30), theta[:, 1] < 0.5])
    )


@pytest.mark.parametrize(("n", "least"), [(100, 20), (420, 42), (500, 100), (4000, 400)])
def test_no_simulation_is_in_two_sets(n, least):
    ids = np.arange(n).repeat(3)
    split = split_by_simulation(ids, np.ones(n, dtype=bool), seed=0)
    sets = [set(ids[rows]) for rows in vars(split).values()]
    assert sum(map(len, sets)) == len(set.union(*sets)) == n
    assert len(sets[2]) >= least
