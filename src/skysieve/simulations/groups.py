"""Which rows of a table describe one box, in whatever order the rows stand."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from skysieve.errors import InputError
from skysieve.io.memory import InMemory
from skysieve.io.tables import MAX_CATEGORIES, Table, read_names
from skysieve.simulations.split import MIN_SIMULATIONS
from skysieve.streams import stream

_BOX = re.compile(
    r"(?i)(^|[\W_])i?(sim(ulation)?|box|seed|ics?|run|group|id)(id)?\d*($|[\W_](?!size))"
)
_COUNTER = re.compile(r"(?i)^i?(real(i[sz]ation)?|phase|pair)s?($|[\W_])")


def is_label(name: str) -> bool:
    """Whether a column's name says that it numbers boxes or realisations, and is no parameter."""
    return bool(_BOX.search(name) or _COUNTER.search(name))


def seed_columns(table: Table) -> dict[str, np.ndarray]:
    """The columns whose names say that they number seeds."""
    return {
        n: numbered(x)
        for n, x in table.unlisted.items()
        if "seed" in n.lower() or _COUNTER.search(n)
    }


def numbered(*columns: np.ndarray) -> np.ndarray:
    """A number (n,) for each combination of the columns' values, in order of first appearance."""
    key = np.zeros(len(columns[0]), int)
    for column in columns:
        codes = np.unique(column, return_inverse=True)[1]
        _, first, key = np.unique(key * len(key) + codes, return_index=True, return_inverse=True)
    return np.asarray(first.argsort().argsort()[key])


def first_rows(groups: np.ndarray) -> np.ndarray:
    return np.unique(groups, return_index=True)[1]


def varies_within(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each group, whether `values` (n,) differ between its rows."""
    return np.bincount(groups, values != values[first_rows(groups)][groups]) > 0


def _repeating_together(columns: list[np.ndarray], listed: int) -> Iterator[np.ndarray]:
    """Groups of rows that agree in two columns ten times more often than by chance.

    The axes of a grid and rounded values repeat independently. A column that only rises or falls
    with another, as an index or a logarithm does, is no second witness.
    """
    values = np.column_stack(columns)
    n = len(values)
    shuffled = stream(0, "groups").permutation(n)
    sizes = [np.unique(x, return_counts=True)[1] for x in columns]
    chance = np.array([(s * (s - 1)).sum() / n**2 for s in sizes])
    many = np.array([len(s) > MAX_CATEGORIES for s in sizes])
    for i in np.flatnonzero((many & (chance > 0))[:listed]):
        order = shuffled[columns[i][shuffled].argsort(kind="stable")]
        steps = np.diff(values[order], axis=0)
        tied = steps[:, i] == 0
        agreeing = (steps[tied] == 0).sum(0)
        monotonic = (steps[~tied] >= 0).all(0) | (steps[~tied] <= 0).all(0)
        linked = many & ~monotonic & (agreeing > 10 * chance * tied.sum() + 2)
        if linked.any():
            yield numbered(columns[i], columns[(agreeing * linked).argmax()])


def _repeating_alone(parameters: list[np.ndarray]) -> Iterator[np.ndarray]:
    """Groups of a parameter whose values repeat though they lie on no lattice, and those of a
    design that observes every point equally often."""
    repeating = []
    for x in parameters:
        distinct, sizes = np.unique(x, return_counts=True)
        if (sizes > 1).mean() > 0.5:
            repeating.append(x)
            gaps = np.diff(distinct)
            if (
                len(gaps) > MAX_CATEGORIES
                and np.isclose(gaps[1:], gaps[:-1], 0.01, 0).mean() < 0.35
            ):
                yield numbered(x)
    if repeating and np.ptp(np.bincount(groups := numbered(*repeating))) == 0:
        yield groups


def _refined(groups: np.ndarray, columns: list[np.ndarray]) -> np.ndarray:
    """Part the few boxes that agree by chance, using the columns that most groups hold fixed."""
    repeated = (np.bincount(groups) > 1).sum()
    fixed = [x for x in columns if 0 < varies_within(groups, x).sum() < 0.3 * repeated]
    return numbered(groups, *fixed)


def find_groups(table: Table) -> np.ndarray:
    """Each row's group (n_rows,): the coarsest that the table shows, since a split box leaks.

    Parameters that repeat while others are redrawn come first, then a column that is named as a
    label, and then rows whose parameters are all the same.
    """
    parameters = list(table.values.T)
    unlisted = table.unlisted
    columns = parameters + [x if x.dtype.kind == "f" else numbered(x) for x in unlisted.values()]

    def plausible(groups: np.ndarray) -> bool:
        sizes = np.bincount(groups)
        repeated = (sizes > 1).sum()
        # A value that many rows share, such as w = -1, is no box.
        return bool(repeated > MAX_CATEGORIES or (repeated > 2 and sizes.max() < len(groups) / 20))

    together = {g.tobytes(): g for g in _repeating_together(columns, len(parameters))}
    # A few dozen tabulated models of a nuisance repeat too, but leave the first parameter free.
    found = [
        groups
        for groups in (_refined(g, columns) for g in together.values())
        if groups.max() + 1 >= MIN_SIMULATIONS or not varies_within(groups, parameters[0]).any()
    ]
    found += [
        _refined(g, columns) for g in _repeating_alone(parameters) if g.max() + 1 >= MIN_SIMULATIONS
    ]
    if found := [*filter(plausible, found)]:
        return min(found, key=np.max)
    continuous = [x for x in table.others.T if (x % 1).any() and len(set(x)) > MAX_CATEGORIES]
    same = numbered(*parameters, *continuous)
    labels = [
        numbered(x)
        for name, x in unlisted.items()
        if is_label(name) or x.dtype.kind != "f"
        # Where parameters repeat, a realisation's number counts within them.
        if same.max() > len(same) / 2 or not _COUNTER.search(name)
    ]
    labels = [g for g in labels if (np.bincount(g) > 1).sum() > MAX_CATEGORIES]
    return min(labels, key=np.max, default=same)


def stated_groups(table: Table, groups: str, path: Path, n: int) -> np.ndarray:
    """The group (n,) of each field, from the column `groups` of `table` or else the file `path`."""
    labels = table.column(groups)
    if labels is None:
        places = path, str(path).rpartition(":")[0]
        if not (isinstance(path, InMemory) or any(Path(place).is_file() for place in places)):
            raise InputError(
                f"simulations.groups: {groups!r} is no column of {table.path}, and there is no "
                f"file {path}. The columns are {', '.join([*table.names, *table.unlisted])}."
            )
        labels = read_names(path, (n, len(table.values)))
    if len(labels) not in (n, len(table.values)):
        raise InputError(
            f"{path} has {len(labels)} labels. simulations.groups needs one for each of the {n} "
            f"fields, or for each of the {len(table.values)} rows of {table.path}."
        )
    if (missing := np.isin(np.char.lower(labels.astype(str)), ("", "nan", "na", "n/a"))).any():
        raise InputError(f"simulations.groups: label {missing.argmax()} of {groups} is missing.")
    return numbered(labels).repeat(n // len(labels))
