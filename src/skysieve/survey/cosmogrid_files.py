"""The files of CosmoGridV1 (Kacprzak et al. 2023). These readers have met only stand-ins."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.lib import format as npy

from skysieve.errors import InputError
from skysieve.io.hdf5 import dataset, open_hdf5, with_columns
from skysieve.survey.cosmology import Point

METAINFO = "CosmoGridV1_metainfo.h5"
NAMES = {"Omega_m": "Om", "sigma_8": "s8", "w": "w0", "n_s": "ns", "Omega_b": "Ob", "H0": "H0"}
SETS = {"grid": "grid", "fiducial": "fiducial", "benchmark": "benchmarks"}
V11, V11_FOLDER = "baryonified_shells_v11.h5", "processed/v11/CosmoGrid/bary"
BARYONIFIED = {"1.1": V11, "1.0": "baryonified_shells.npz"}
"""By version. Their baryon models differ, so one never stands in for the other."""

DARK_MATTER = (V11, "shells_nside=512.npz", "compressed_shells.npz", "compressed_shells.h5")
"""Files with the same shells without baryons, in order of preference."""

SHELL_COLUMNS = ("shell_id", "lower_z", "upper_z", "lower_com", "upper_com", "shell_com")


@dataclass(frozen=True)
class Entry:
    """A row of the metainfo."""

    folder: str
    """Such as grid/cosmo_000001."""
    number: int
    point: Point
    box: float
    particles: float


def read_metainfo(root: Path, which: str) -> list[Entry]:
    """The cosmologies of a set: "grid", "fiducial" or "benchmark"."""
    more = ("bary_Mc", "bary_nu", "sobol_index", "path_par", "box_size_Mpc_over_h", "n_particles")
    with open_hdf5(root / METAINFO) as file:
        table = dataset(file, f"parameters/{which}")[()]
    return [
        Entry(
            f"{SETS[which]}/{PurePosixPath(row['path_par'].decode()).name}",
            int(row["sobol_index"]),
            {name: float(row[column]) for name, column in NAMES.items()}
            | {"log10_Mc": float(np.log10(row["bary_Mc"])), "nu": float(row["bary_nu"])},
            float(row["box_size_Mpc_over_h"]),
            float(row["n_particles"]),
        )
        for row in with_columns(table, [*NAMES.values(), *more], root / METAINFO)
    ]


@contextmanager
def _open_zip(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except InputError:
        raise
    except (OSError, KeyError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read {path}, which may be cut short: {error}") from error


def shell_table(path: Path, root: Path, entry: Entry) -> np.ndarray:
    """A row for each shell, in the file's order. Without one of its own, it is the metainfo's."""
    table = None
    if path.suffix == ".npz":
        with _open_zip(path) as archive:
            for name in {"shell_info.npy", "shell_infos.npy"} & set(archive.namelist()):
                table = npy.read_array(archive.open(name), allow_pickle=False).ravel()
    else:
        with open_hdf5(path) as file:
            table = file["shell_info"][()].ravel() if "shell_info" in file else None
    if table is None:
        with open_hdf5(root / METAINFO) as file:
            table = dataset(file, f"shell_info/CosmoGrid/raw/{entry.folder}")[()]
    return with_columns(table, SHELL_COLUMNS, path)


def _npz_rows(path: Path, rows: np.ndarray, count: int) -> Iterator[np.ndarray]:
    with _open_zip(path) as archive, archive.open("shells.npy") as file:
        old = npy.read_magic(file) == (1, 0)
        header = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
        shape, fortran, dtype = header
        if len(shape) != 2 or shape[0] != count or fortran or dtype.kind not in "fiu":
            raise InputError(f"{path} should hold {count} rows of counts, not {dtype} {shape}.")
        start, size = file.tell(), shape[1] * dtype.itemsize
        for row in rows:
            file.seek(start + int(row) * size)
            yield np.frombuffer(file.read(size), dtype, shape[1])


def _hdf5_rows(path: Path, ids: np.ndarray, baryons: bool) -> Iterator[np.ndarray]:
    with open_hdf5(path) as file:
        for i in ids:
            name = f"shell{i:03d}"
            places = f"nobaryon_shells/{name}", f"shells/{i:03d}", f"shells/{i}"
            counts = dataset(file, *places[path.name != V11 :])[()].astype(np.float32)
            if baryons:
                where, change = (
                    dataset(file, f"diff_shell_{x}/{name}")[()] for x in ("inds", "vals")
                )
                if where.shape != change.shape or where.max(initial=0) >= len(counts):
                    raise InputError(f"In {path}, the baryons' changes do not fit {name}.")
                np.add.at(counts, where, change)
            yield counts


def read_shells(
    path: Path, table: np.ndarray, rows: np.ndarray, baryons: bool
) -> Iterator[np.ndarray]:
    """The RING particle counts of the ascending `rows` of `table`, one at a time."""
    if path.suffix == ".npz":
        return _npz_rows(path, rows, len(table))
    return _hdf5_rows(path, table["shell_id"][rows], baryons)
