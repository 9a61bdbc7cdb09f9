"""A folder of CAMELS Multifield Dataset files (Villaescusa-Navarro et al. 2022), as downloaded."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from skysieve.errors import InputError, suggest
from skysieve.io.arrays import open_array
from skysieve.io.cells import folded, read_cells
from skysieve.io.fields import Fields
from skysieve.io.views import as_channels

SIDE_MPC_H, MAPS_PER_SIMULATION = 25.0, 15
COSMOLOGY = ["Omega_m", "sigma_8"]
COLUMNS = [*COSMOLOGY, "A_SN1", "A_AGN1", "A_SN2", "A_AGN2", "Omega_b"]

# N-body suites have an underscore in their names, so the parts are not found by position.
_NAME = re.compile(
    r"(?:Maps|Grids)_(?P<field>[^_]+)_(?P<suite>(?:Nbody_)?[^_]+)_(?P<set>[^_]+)"
    r"(?:_(?P<grid>\d+))?_z=(?P<redshift>\d+(?:\.\d+)?)\.npy",
    re.IGNORECASE,
)


def priors(suite: str, names: Sequence[str]) -> dict[str, tuple[Any, float, float]]:
    """The distributions that a suite drew `names` from, for those that are known."""
    known: dict[str, Any] = {
        "Omega_m": ("uniform", 0.1, 0.5),
        "sigma_8": ("uniform", 0.6, 1.0),
        "A_SN1": ("log_uniform", 0.25, 4.0),
        "A_AGN1": ("log_uniform", 0.25, 4.0),
        "A_SN2": ("log_uniform", 0.5, 2.0),
        "A_AGN2": ("log_uniform", *((0.25, 4.0) if suite.casefold() == "astrid" else (0.5, 2.0))),
        "Omega_b": ("uniform", 0.01, 0.09),
    }
    return {name: known[name] for name in names if name in known}


def _names(path: Path, header: Sequence[str], width: int) -> list[str]:
    """The parameters' names: CAMELS' usual order, unless the header gives another."""
    usual = COLUMNS[:width] if width <= 7 else [*COSMOLOGY, *(f"p{i + 1}" for i in range(2, width))]
    known = {folded(name): name for name in (COLUMNS if width <= 7 else usual)}
    stated = [known.get(folded(cell), "") for cell in header]
    if all(stated) and len(set(stated)) == width:
        return stated
    if any(name not in ("", there) for name, there in zip(stated, usual, strict=False)):
        raise InputError(f"{path} has the columns {list(header)}. Call them {usual}.")
    return usual


def read_parameters(path: Path) -> dict[str, np.ndarray]:
    """The columns of `params_*.txt`, or of `CosmoAstroSeed_*.txt`, which adds a name and a seed.

    Sets of 28 parameters use other units, so after the first two those are called p3 to p28.
    """
    cells = read_cells(path, COLUMNS)
    header, width = cells.header, len(cells.rows[0])
    spare = {i for i, cell in enumerate(header) if folded(cell) in ("", "name", "seed")}
    if path.name.casefold().startswith("cosmoastroseed"):
        named = {i for i, cell in enumerate(header) if folded(cell) in map(folded, COLUMNS)}
        spare |= {0, width - 1} - named
    kept = [i for i in range(width) if i not in spare]
    labels = [re.fullmatch(r"[A-Z0-9]+_(\d+)", row[0]) for row in cells.rows]  # such as LH_12
    order = np.argsort([int(m[1]) for m in labels if m], kind="stable") if all(labels) else ...
    names = _names(path, [header[i] for i in kept] if header else [], len(kept))
    if not {*COSMOLOGY} <= {*names}:
        raise InputError(f"{path} must have columns for Omega_m and sigma_8.")
    table = {name: cells.numbers(i)[order] for name, i in zip(names, kept, strict=True)}
    if not 0 < table["Omega_m"].min() <= table["Omega_m"].max() < 1:
        raise InputError(f"Omega_m in {path} is not from 0 to 1. Name the columns, as {names}.")
    return table


@dataclass(frozen=True)
class MapFiles:
    """One set of one suite. Without `grid`, the 2-D maps; with it, 3-D grids of that size."""

    folder: Path
    suite: str
    set: str
    fields: Sequence[str]
    grid: int | None = None
    redshift: float = 0.0

    def _find(self, field: str, files: Sequence[Path]) -> Path:
        found = [(path, m.groupdict()) for path in files if (m := _NAME.fullmatch(path.name))]
        for _, parts in found:
            parts["redshift"] = f"{float(parts['redshift']):g}"
            parts["grid"] = parts["grid"] or "none"
        if not found:
            raise InputError(
                f"{self.folder} holds no CAMELS file, such as Maps_Mtot_Astrid_LH_z=0.00.npy."
            )
        wanted = {"suite": self.suite, "set": self.set, "field": field}
        wanted |= {"grid": str(self.grid or "none"), "redshift": f"{self.redshift:g}"}
        for i, (key, value) in enumerate(wanted.items()):
            known = sorted({parts[key] for _, parts in found})
            found = [entry for entry in found if entry[1][key].casefold() == value.casefold()]
            if not found:
                given = "".join(f" {v}" for v in list(wanted.values())[: min(i, 3)])
                raise InputError(
                    f"{self.folder} has no{given} file with {key} {value!r}. "
                    + suggest(value, known)
                )
        if len({path.resolve() for path, _ in found}) > 1:
            raise InputError(f"{found[0][0]} and {found[1][0]} both fit. Move one away.")
        return found[0][0]

    def _parameters(self, files: Sequence[Path], simulations: int) -> dict[str, np.ndarray]:
        """The parameters, from every table with a row for each simulation. Those must agree."""
        hydro = re.sub("(?i)^Nbody_", "", self.suite)
        names = [f"params_{self.set}_{self.suite}.txt"]
        names += [f"params_{self.suite}.txt"] * (self.set.upper() == "LH")
        names += [f"CosmoAstroSeed_{hydro}_L25n256_{self.set}.txt"]
        paths = [path for name in names for path in files if path.name.lower() == name.lower()]
        if not paths:
            raise InputError(f"{self.folder} has neither {names[0]} nor {names[-1]}.")
        tables = {path: read_parameters(path) for path in paths}
        if hydro != self.suite:  # N-body tables keep feedback columns, which do nothing
            tables = {path: {n: table[n] for n in COSMOLOGY} for path, table in tables.items()}
        # The 1P sets have been issued with different numbers of runs.
        fitting = [path for path in paths if len(tables[path]["Omega_m"]) == simulations]
        if not fitting:
            raise InputError(
                f"{paths[0]} has {len(tables[paths[0]]['Omega_m'])} rows, but the files of "
                f"{self.suite} {self.set} hold {simulations} simulations."
            )
        table = tables[fitting[0]]
        for path in fitting[1:]:
            for name in (name for name in table if name in tables[path]):
                a, b = table[name], tables[path][name]
                if (differ := ~np.isclose(a, b, rtol=1e-4, atol=1e-5)).any():
                    row = differ.argmax()
                    raise InputError(
                        f"{name} of simulation {row} is {a[row]:g} in {fitting[0]}, but "
                        f"{b[row]:g} in {path}. Remove the table that is wrong."
                    )
        return table

    def open(self) -> tuple[Fields, dict[str, np.ndarray], np.ndarray]:
        """The fields, each parameter's values (n_simulations,), and each field's simulation."""
        if not self.folder.is_dir():
            raise InputError(f"There is no folder {self.folder}.")
        levels = ("*", "*/*", "*/*/*", "*/*/*/*")
        files = sorted(path for level in levels for path in self.folder.glob(level))
        paths = [self._find(field, files) for field in self.fields]
        arrays = [open_array(path) for path in paths]
        axes, each = (3, 1) if self.grid else (2, MAPS_PER_SIMULATION)
        for path, array in zip(paths, arrays, strict=True):
            n, *sides = array.shape or (0,)
            if len(sides) != axes or len(set(sides)) > 1 or n % each:
                wanted = "(simulations, N, N, N)" if self.grid else "(15 * simulations, N, N)"
                raise InputError(f"{path} has shape {array.shape}, not {wanted}.")
            if array.shape != arrays[0].shape:
                raise InputError(f"{path} has shape {array.shape}, and {paths[0]} another.")
        source = " and ".join(map(str, paths))
        fields = Fields.simulated(as_channels(arrays), ["N"] * axes, source)
        return fields, self._parameters(files, len(fields) // each), np.arange(len(fields)) // each
