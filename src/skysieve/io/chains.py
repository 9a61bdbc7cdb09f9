"""Chains as GetDist and Cobaya write them.

GetDist's own reader is not used: it unpickles its cache, and lets Cobaya's YAML build objects.
"""

from pathlib import Path

import numpy as np
from getdist.chains import chainFiles
from scipy.stats import rankdata

from skysieve.errors import InputError
from skysieve.io.cells import read_text

BURN_IN = 0.3


def _files(root: Path) -> list[Path]:
    """ROOT.txt, or ROOT_1.txt or ROOT.1.txt and so on. The name of one file will do too."""
    if root.parent.is_dir():
        for separator in "_.":
            if found := chainFiles(str(root.absolute()), separator=separator):
                return [*map(Path, found)]
    if root.is_file():
        return [root]
    raise InputError(f"There is no chain {root}: no {root}.txt, {root}_1.txt or {root}.1.txt.")


def _names(root: Path, file: Path) -> list[str]:
    """Of the columns after the weight and the log posterior."""
    for listed in (Path(f"{stem}.paramnames") for stem in (root, root.with_suffix(""))):
        if listed.is_file():
            lines = filter(None, map(str.split, read_text(listed).splitlines()))
            return [words[0].removesuffix("*") for words in lines]
    with file.open(errors="replace") as text:
        header = text.readline().removeprefix("\ufeff").replace("#", " ").split()
    if header[:1] != ["weight"]:
        raise InputError(
            f"The columns of {file} have no names. It needs {root}.paramnames, or a first line "
            "that starts with '# weight minuslogpost'."
        )
    return header[2:]


def _is_markov(rows: np.ndarray) -> bool:
    """Its weights are whole, and it is not in order of likelihood, as nested samples may be."""
    order, ranks = np.arange(len(rows)) - (len(rows) - 1) / 2, rankdata(rows[:, 1])
    return not (rows[:, 0] % 1).any() and abs(order @ ranks) < 0.7 * (order @ order)


def read_chain(root: Path, burn_in: float | None) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Its columns by name, and their weights, less the share `burn_in` of each file.

    By default that is `BURN_IN` for a Markov chain, and 0 for any other.
    """
    files, parts = _files(root), []
    names = _names(root, files[0])
    for file in files:
        try:
            rows = np.loadtxt(file, ndmin=2, encoding="utf-8-sig")
        except ValueError as error:
            raise InputError(f"{file} is not a table of numbers: {error}") from error
        if rows.shape[1] != 2 + len(names):
            raise InputError(
                f"{file} has {rows.shape[1]} columns, but a weight, a log posterior and its "
                f"{len(names)} parameters make {2 + len(names)}."
            )
        share = BURN_IN * _is_markov(rows) if burn_in is None else burn_in
        parts.append(rows[round(share * len(rows)) :])
    weights, _, *columns = np.vstack(parts).T
    return dict(zip(names, columns, strict=True)), weights
