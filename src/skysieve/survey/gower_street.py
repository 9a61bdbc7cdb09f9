"""Skies from the Gower Street simulations (Jeffrey et al. 2025). Tested on imitation files only."""

import re
from pathlib import Path

import numpy as np

from skysieve.errors import InputError
from skysieve.io.arrays import open_array
from skysieve.io.catalogues import read_flat
from skysieve.io.cells import read_matrix, read_text
from skysieve.io.tables import read_table
from skysieve.survey.cosmology import BARYONS, Cosmology, Point
from skysieve.survey.shells import Shells
from skysieve.survey.skies import Request, ShellSkies, contrasts, fingerprint
from skysieve.survey.systematics import Systematics

COLUMNS = ("simulation", "Omega_m", "sigma_8", "w", "n_s", "Omega_b", "h")


def _setting(path: Path, name: str) -> float:
    """A number from control.par, which looks like Python and is never run."""
    found = re.findall(rf"^{name}\s*=\s*([^#\n]*)", read_text(path), re.M)
    try:
        return float(found[-1])
    except (IndexError, ValueError):
        raise InputError(f"{path} does not set {name} to a plain number.") from None


def _shell_files(folder: Path) -> dict[int, Path]:
    """The whole shells, by step: .npy files, or else the finest Parquet ones."""

    def named(pattern: str) -> list[tuple[re.Match[str], Path]]:
        return [(m, p) for p in folder.glob("*") if (m := re.fullmatch(pattern, p.name))]

    if arrays := named(r"run\.(\d+)\.lightcone\.npy"):
        return {int(m[1]): path for m, path in arrays}
    tables = named(r"particles_(\d+)_(\d+)\.parquet")
    nside = max((int(m[2]) for m, _ in tables), default=0)
    files = {int(m[1]): path for m, path in tables if int(m[2]) == nside}
    # Their names do not say whether the farthest reaches beyond the replicated box.
    return {step: files[step] for step in sorted(files)[1:]}


def _counts(path: Path) -> np.ndarray:
    return read_flat(path) if path.suffix == ".parquet" else open_array(path)


class GowerStreet(ShellSkies):
    """Unpacked folders simNNNNN, and a table of their cosmologies. Mocks use the `withheld` one."""

    built_in = BARYONS

    def __init__(self, root: Path, table: Path, withheld: int | None) -> None:
        self.root, self.withheld = root, withheld
        self.grid = {}
        # The shells hold the neutrinos' effect. Their mass is a label, and barely moves distances.
        neutrinos = re.search(r"\bm[_ ]?nu\b", read_text(table), re.I)
        names = (*COLUMNS, "m_nu") if neutrinos else COLUMNS
        rows = read_table(table, names).values
        if len(np.unique(rows[:, 0])) < len(rows) or (rows[:, 0] % 1).any():
            raise InputError(f"In {table}, `simulation` must be a whole number, once for each.")
        for number, *values in rows.tolist():
            point = dict(zip(names[1:], values, strict=True))
            if not 0.3 < (h := point.pop("h")) < 1.5:
                raise InputError(f"In {table}, h must be H0 / 100, not {h:g}.")
            if not 0 <= point.get("m_nu", 0) < 2:
                raise InputError(f"In {table}, m_nu must be the sum of the neutrino masses, in eV.")
            if self._folder(int(number)).is_dir():
                self.grid[int(number)] = point | {"H0": 100 * h}
        if not self.grid or withheld not in (None, *self.grid):
            wanted = self._folder(withheld).name if withheld else "simNNNNN"
            raise InputError(f"{root} holds no unpacked folder {wanted} that {table} lists.")
        self.fiducial: Point = {} if withheld is None else self.grid.pop(withheld)

    def _folder(self, number: int | None) -> Path:
        if (number := self.withheld if number is None else number) is None:
            raise InputError("Gower Street has no fiducial run. Withhold one, as in fiducial = 1.")
        return self.root / f"sim{number:05d}"

    def _steps(self, folder: Path) -> tuple[list[Path], np.ndarray]:
        """The whole shells, nearest first, and their redshifts (n_shells, 2)."""
        table = read_matrix(folder / "z_values.txt")[1]
        z = {int(row[0]): row[[2, 1]] for row in table} if table.shape[1] == 12 else {}
        if not (files := _shell_files(folder)) or not files.keys() <= z.keys():
            raise InputError(
                f"{folder} needs run.NNNNN.lightcone.npy or particles_STEP_NSIDE.parquet, and 12 "
                "columns of z_values."
            )
        steps = range(max(z), min(files) - 1, -1)
        if missing := [step for step in steps if step not in files]:
            step, arrays = missing[0], files[min(files)].suffix == ".npy"
            name = f"run.{step:05d}.lightcone.npy" if arrays else f"particles_{step}_NSIDE.parquet"
            raise InputError(f"{folder} lacks {name}.")
        return [files[step] for step in steps], np.array([z[step] for step in steps]).clip(0)

    def fingerprints(self, number: int | None, skies: int, systematics: Systematics) -> list[str]:
        super().fingerprints(number, skies, systematics)
        if skies > 1:
            raise InputError(f"A Gower Street simulation is one sky, and this needs {skies}.")
        folder = self._folder(number)
        return [
            fingerprint([*self._steps(folder)[0], folder / "z_values.txt", folder / "control.par"])
        ]

    def shells(self, request: Request, nside: int, rng: np.random.Generator) -> Shells:
        folder, cosmology = self._folder(request.number), Cosmology(request.point)
        files, z = self._steps(folder)
        side, box = (_setting(folder / "control.par", name) for name in ("nGrid", "dBoxSize"))
        # The distances in z_values.txt are those of w = -1.
        chi = cosmology.distance(z.ravel()).reshape(-1, 2)
        counts = ((i, _counts(path), path) for i, path in enumerate(files))
        return Shells(cosmology, z, contrasts(counts, chi, (side / box) ** 3, nside))
