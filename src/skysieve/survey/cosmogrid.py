"""Skies from CosmoGridV1 (Kacprzak et al. 2023): its shells, or its projected maps.

These readers have been tested only on files made to the published layout, not on the real ones.
"""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.lib import format as npy

from skysieve.errors import InputError
from skysieve.geometry.harmonics import symmetric
from skysieve.io.arrays import read_npy_header
from skysieve.io.hdf5 import dataset, open_hdf5, with_columns
from skysieve.survey.cosmology import Cosmology, Point
from skysieve.survey.redshifts import mean_redshift
from skysieve.survey.shells import Projected, Shells
from skysieve.survey.skies import Request, ShellSkies, Skies, contrasts, degraded, fingerprint
from skysieve.survey.survey import Lenses, Sources, Survey
from skysieve.survey.systematics import Systematics

METAINFO = "CosmoGridV1_metainfo.h5"
NAMES = {"Omega_m": "Om", "sigma_8": "s8", "w": "w0", "n_s": "ns", "Omega_b": "Ob", "H0": "H0"}
SETS = {"grid": "grid", "fiducial": "fiducial", "benchmark": "benchmarks"}
V11, V11_FOLDER = "baryonified_shells_v11.h5", "processed/v11/CosmoGrid/bary"
BARYONIFIED = {"1.1": V11, "1.0": "baryonified_shells.npz"}
"""The baryonified shells by version. The baryon models differ, so the two are never mixed."""

DARK_MATTER = (V11, "shells_nside=512.npz", "compressed_shells.npz", "compressed_shells.h5")
"""Files with the same shells without baryons, in order of preference."""

SHELL_COLUMNS = ("shell_id", "lower_z", "upper_z", "lower_com", "upper_com", "shell_com")
SYMMETRIES = list(product(range(4), (False, True), (False, True)))
MAP_FILES = {"1.1": ("v11dmo", "v11dmb"), "1.0": ("nobaryons512", "baryonified512")}
"""The ends of the projected maps' names in each version, without and with baryons."""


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
    """The shells' redshifts and distances, in the file's order: from the file, or the metainfo."""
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
    """Stream the ascending `rows`. `open_array` would unpack every shell to disk first."""
    with _open_zip(path) as archive, archive.open("shells.npy") as file:
        shape, fortran, dtype = read_npy_header(file)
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


def without_replacement(n: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """Draw `size` numbers from range(n), reshuffling whenever all have been used."""
    return np.concatenate([rng.permutation(n) for _ in range(-(-size // n))])[:size]


class CosmoGrid(Skies):
    """The cosmologies of the metainfo in `root` that have a folder under `data`."""

    def __init__(self, root: Path, data: Path, baryons: bool) -> None:
        self.root, self.data, self.baryons = root, data, baryons
        listed = read_metainfo(root, "grid")
        self.entries = {e.number: e for e in listed if (data / e.folder).is_dir()}
        self.grid = {number: entry.point for number, entry in self.entries.items()}
        self.central = read_metainfo(root, "fiducial")[0]
        self.fiducial = self.central.point
        if not (data / self.central.folder).is_dir() and not self.grid:
            raise InputError(f"{data} holds neither grid/cosmo_NNNNNN nor {self.central.folder}.")

    def entry(self, number: int | None, systematics: Systematics) -> Entry:
        if not systematics.benchmark:
            return self.central if number is None else self.entries[number]
        folder = f"benchmarks/{systematics.benchmark}"
        for entry in read_metainfo(self.root, "benchmark"):
            if entry.folder == folder:
                return entry
        raise InputError(f"The metainfo in {self.root} does not list {folder}.")

    def with_baryons(self, systematics: Systematics) -> bool:
        return self.baryons and systematics.baryons


class CosmoGridShellSkies(CosmoGrid, ShellSkies):
    """CosmoGrid's shells. Version 1.1's baryonified ones are in processed/, the rest in raw/."""

    def __init__(self, root: Path, baryons: bool, version: str = "1.1") -> None:
        raw, processed = root / "raw", root / V11_FOLDER
        first, second = (processed, raw) if baryons and version == "1.1" else (raw, processed)
        super().__init__(root, second if second.is_dir() and not first.is_dir() else first, baryons)
        self.version = version

    def _files(self, number: int | None, systematics: Systematics) -> list[Path]:
        """The shells' file of each run of a cosmology."""
        folder = self.data / self.entry(number, systematics).folder
        runs = {path.name for path in folder.glob("run_*")}
        for other in folder.parent.glob("*/") if systematics.benchmark else ():
            runs &= {path.name for path in other.glob("run_*")}  # so that twins draw the same
        if not runs:
            raise InputError(f"{folder} holds no run_*, or none that its twins have too.")
        return [self._file(folder / run, self.with_baryons(systematics)) for run in sorted(runs)]

    def _file(self, run: Path, baryons: bool) -> Path:
        for name in [BARYONIFIED[self.version]] if baryons else DARK_MATTER:
            if (run / name).is_file():
                return run / name
        if not baryons:
            raise InputError(f"{run} holds none of {', '.join(DARK_MATTER)}.")
        raise InputError(
            f"{run} has no {BARYONIFIED[self.version]}, the baryonified shells of version "
            f"{self.version}. The DES paper's are version 1.1, from {V11_FOLDER}. For the older "
            f'baryon model of {BARYONIFIED["1.0"]}, set version = "1.0" under '
            "[simulations.shells]. For no baryons, set baryons = false under [simulations]."
        )

    def fingerprints(self, number: int | None, skies: int, systematics: Systematics) -> list[str]:
        own, metainfo = fingerprint(self._files(number, systematics)), (self.root / METAINFO).stat()
        return [f"{own} {metainfo.st_size} {int(metainfo.st_mtime)}"] * skies

    def shells(self, request: Request, nside: int, rng: np.random.Generator) -> Shells:
        """Each box length of shells comes from another run and symmetry (DES paper, III.2.1)."""
        entry = self.entry(request.number, request.systematics)
        files = self._files(request.number, request.systematics)
        table = np.sort(shell_table(files[0], self.root, entry), order="lower_z")
        z = np.c_[table["lower_z"], table["upper_z"]].astype(float)
        chi = np.c_[table["lower_com"], table["upper_com"]]
        cosmology = Cosmology(entry.point)
        if not np.allclose(cosmology.distance(z[:, 1]), chi[:, 1], rtol=0.02, atol=2):
            raise InputError(f"The distances in {files[0]} are not those of its cosmology.")
        baryons = self.with_baryons(request.systematics)
        groups = np.unique(table["shell_com"] // entry.box, return_inverse=True)[1]
        # A stream for each, so that twins with fewer groups share the first ones.
        runs, moves = (
            without_replacement(n, groups.max() + 1, own)
            for n, own in zip((len(files), len(SYMMETRIES)), rng.spawn(2), strict=True)
        )

        def counts() -> Iterator[tuple[int, np.ndarray, Path]]:
            for group, path in enumerate(files[run] for run in runs):
                own = shell_table(path, self.root, entry)
                edges = np.sort(own["lower_z"])
                if len(own) != len(z) or not np.allclose(edges, z[:, 0], atol=1e-3):
                    raise InputError(f"{path} has other shells than {files[0]}.")
                places = own["lower_z"].argsort().argsort()
                rows = np.flatnonzero(groups[places] == group)
                if path.suffix == ".npz":
                    shells = _npz_rows(path, rows, len(own))
                else:
                    shells = _hdf5_rows(path, own["shell_id"][rows], baryons)
                yield from ((i, x, path) for i, x in zip(places[rows], shells, strict=True))

        def moved() -> Iterator[tuple[int, np.ndarray]]:
            density = entry.particles / entry.box**3
            origins = {}  # holds the current symmetry only
            for i, delta in contrasts(counts(), chi.astype(float), density, nside):
                if (move := moves[groups[i]]) not in origins:
                    origins = {move: symmetric(nside, np.arange(len(delta)), *SYMMETRIES[move])}
                yield i, delta[origins[move]]

        return Shells(cosmology, z, moved())


class CosmoGridMapSkies(CosmoGrid):
    """CosmoGrid's projected maps, which have their n(z) and photo-z errors built in."""

    built_in = ("dz_", "sz_")

    def __init__(
        self, root: Path, maps: Path, baryons: bool, samples: tuple[str | None, str | None]
    ) -> None:
        super().__init__(root, maps, baryons)
        self.samples = samples
        # One version for all, so that no two cosmologies or twins differ in their baryon model.
        folders = [maps / entry.folder for entry in (self.central, *self.entries.values())]
        v11 = any(any(f.glob("perm_0000/projected_probes_maps_v11*.h5")) for f in folders)
        self.version = "1.1" if v11 else "1.0"

    def _files(self, number: int | None, systematics: Systematics) -> list[Path]:
        folder = self.data / self.entry(number, systematics).folder
        ending = MAP_FILES[self.version][self.with_baryons(systematics)]
        pattern = f"perm_*/projected_probes_maps_{ending}.h5"
        if not (found := sorted(folder.glob(pattern))):
            raise InputError(f"{folder} holds no {pattern}, of CosmoGrid {self.version}.")
        return found

    def fingerprints(self, number: int | None, skies: int, systematics: Systematics) -> list[str]:
        if systematics.per_shell_alignment:
            raise InputError('per_shell_alignment needs the shells: use kind = "cosmogrid".')
        files = self._files(number, systematics)[:skies]
        if [path.parent.name for path in files] != [f"perm_{i:04d}" for i in range(skies)]:
            folder = files[0].parents[1]
            raise InputError(f"{skies} skies need perm_0000 to perm_{skies - 1:04d} in {folder}.")
        return [fingerprint([path]) for path in files]

    def project(self, request: Request, survey: Survey, rng: np.random.Generator) -> Projected:
        path = self._files(request.number, request.systematics)[request.index]
        nside = survey.footprint.nside
        prefix = "" if self.version == "1.1" else "desy3"
        sources = self.samples[0] or f"{prefix}metacal"
        lenses = self.samples[1] or f"{prefix}maglim"

        def maps(file: Any, probe: str, sample: str, bins: Sources | Lenses) -> np.ndarray:
            out = np.empty((len(bins), 12 * nside**2), np.float32)
            for i, mean_z in enumerate(mean_redshift(bins.nz)):
                name = f"{sample}{bins.numbers[i]}"
                x = dataset(file, f"map/{probe}/{name}", f"{probe}/{name}")[()]
                x = degraded(x, nside, f"{probe}/{name} in {path}")
                mean = x.mean(dtype=float)
                if probe == "dg" and not mean > 0.01 * x.std():
                    raise InputError(f"dg/{name} in {path} is not proportional to 1 + delta.")
                out[i] = x / mean - 1 if probe == "dg" else x - mean
                if f"nz/{name}" in file:
                    z, n = dataset(file, f"nz/{name}")[()].T
                    if abs((own := np.trapezoid(z * n, z) / np.trapezoid(n, z)) - mean_z) > 0.1:
                        raise InputError(
                            f"{name} in {path} has mean redshift {own:.2f}, but the survey's bin "
                            f"has {mean_z:.2f}."
                        )
            return out

        with open_hdf5(path) as file:
            if "pix_ind" in file:
                raise InputError(f"{path} holds part of the sky, and shear needs the whole of it.")
            lensing, alignment, delta = (
                maps(file, probe, sources, survey.sources) for probe in ("kg", "ia", "dg")
            )
            return Projected(lensing, alignment, delta, maps(file, "dg", lenses, survey.lenses))
