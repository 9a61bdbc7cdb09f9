"""The nuisance parameters that fields together share, as independent unit normals."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import stats
from scipy.special import ndtr

from skysieve.io.tables import MAX_CATEGORIES
from skysieve.parameters.priors import EDGE
from skysieve.parameters.weights import own_marginal
from skysieve.simulations.grouped import group_totals
from skysieve.simulations.groups import first_rows
from skysieve.simulations.simulations import Role, Simulations
from skysieve.summaries.emulator import Emulator

GRID = np.linspace(-4, 4, 1601)
LEVELS = ndtr(GRID)
"""A nuisance's table holds its values at these quantiles of its prior."""


def at_normal(table: np.ndarray, w: np.ndarray) -> np.ndarray:
    """The nuisances (m, q) at unit normals w (m, q), from their `table` (q, len(LEVELS))."""
    columns = [np.interp(x, GRID, values) for x, values in zip(w.T, table, strict=True)]
    return np.reshape(columns, w.shape[::-1]).T


def independent(
    columns: np.ndarray, known: np.ndarray, simulations: int, fitted: slice = slice(None)
) -> np.ndarray:
    """The part of each of `columns` (n, q) that `known` (n, d) and earlier columns leave free.

    A table may list S_8 beside sigma_8 and Omega_m. Varied freely, it would take the likelihood
    where no simulation is, so such a column is dropped, and a correlated one is regressed. Only
    the `fitted` rows decide how.
    """
    first = known.shape[1]
    for x in columns.T:
        simple = [np.ones((len(x), 1)), known, known**2, known**3]
        i, j = np.triu_indices(known.shape[1], 1)
        terms = np.hstack([*simple, known[:, i] * known[:, j]])[:, : simulations // 10]
        r = x - terms @ np.linalg.lstsq(terms[fitted], x[fitted])[0]
        left = r[fitted].var() / x[fitted].var() / (1 - terms.shape[1] / simulations)
        if left > 0.05:
            # Not its ranks, in which a linear effect would saturate, and lose its tails.
            own = x if left > 0.85 else r
            known = np.column_stack([known, own_marginal(own[fitted]).standardise(own)])
    return known[:, first:]


def standard_ranks(x: np.ndarray) -> np.ndarray:
    """Each column of x (n, q) as a uniform distribution of unit variance."""
    return np.asarray(EDGE * (2 * (stats.rankdata(x, axis=0) - 0.5) / len(x) - 1))


def relevant_nuisances(
    y: np.ndarray, u: np.ndarray, others: np.ndarray, ids: np.ndarray
) -> list[int]:
    """Which of the columns `others` (n, q) are nuisance parameters.

    One too weak to see in the simulations still matters for many fields, so all are kept but those
    like seeds and counters: many whole numbers, or values that vary within a simulation. These
    must be seen to move a statistic.
    """
    ranks = standard_ranks(others)
    _, first, index = np.unique(ids, return_index=True, return_inverse=True)
    simulations, varies = len(first), [i for i, x in enumerate(others.T) if np.ptp(x) > 0]
    doubtful = [
        (x != x[first][index]).any() or ((x % 1 == 0).all() and len(np.unique(x)) > MAX_CATEGORIES)
        for x in others.T
    ]
    kept = [i for i in varies if not doubtful[i]]
    while left := [i for i in varies if i not in kept]:
        known = np.hstack([u, ranks[:, kept]])
        r = Emulator.fit(y, known, simulations).residuals(y, known)
        # Its effect on the mean, alone or through a parameter, and on the scatter.
        both, p = np.hstack([r, np.abs(r) - np.abs(r).mean(0)]), {}
        for i in left:
            x = ranks[:, [i]]
            terms = np.hstack([x, x**2 - 1, x * u])
            totals = (group_totals(both * term[:, None], ids) for term in terms.T)
            most = max((np.abs(t.sum(0)) / np.sqrt((t**2).sum(0) + 1e-300)).max() for t in totals)
            p[i] = 2 * stats.norm.sf(most) * both.shape[1] * terms.shape[1]
        if not (found := [i for i in left if p[i] < 0.05]):
            break
        kept += found
    return kept


def shared_nuisances(
    simulations: Simulations,
    rows: np.ndarray,
    statistics: Callable[[np.ndarray], np.ndarray],
    at: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The nuisance parameters that matter: their values (m, q), and their quantiles at `LEVELS`.

    They are chosen and scaled on the fields in `rows`, whose z is `statistics(rows)`. The values
    are those of the fields `at` (m,).
    """
    fitted, rows = slice(len(rows)), np.concatenate([rows, at])
    u = simulations.design.frame.standardise(simulations.theta[rows])
    groups, columns, quantiles = simulations.groups, [u], []
    for parameter in simulations.nuisances:
        if parameter.prior is not None:
            shared = parameter.role == Role.SHARED
            frame = own_marginal(
                parameter.values[first_rows(groups)] if shared else parameter.values
            )
            columns.append(frame.standardise(parameter.values[rows])[:, None])
            quantiles.append(frame.standardise(parameter.prior.quantile(LEVELS)))
    unstated = [p.values[rows] for p in simulations.nuisances if p.prior is None]
    known = np.hstack(columns)
    others = np.reshape(unstated, (-1, len(rows))).T
    groups = groups[rows[fitted]]
    if others.size:
        part = np.unique(np.linspace(0, len(groups) - 1, 4000).astype(int))
        kept = relevant_nuisances(statistics(rows[part]), known[part], others[part], groups[part])
        others = independent(others[:, kept], known, len(np.unique(groups)), fitted)
    quantiles += [np.quantile(x[fitted], LEVELS) for x in others.T]
    values = np.hstack([known[:, u.shape[1] :], others])[fitted.stop :]
    return values, np.reshape(quantiles, (-1, len(LEVELS)))


@dataclass(frozen=True)
class NamedNuisance:
    """A parameter of the table that is one `column` of the shared likelihood's nuisances."""

    name: str
    column: int
    values: np.ndarray
    """In its own units, at `LEVELS`."""

    def at(self, w: np.ndarray) -> np.ndarray:
        return np.interp(w, GRID, self.values)

    def normal(self, values: np.ndarray) -> np.ndarray:
        """The inverse of `at`."""
        return np.interp(values, self.values, GRID)


def named_nuisances(
    simulations: Simulations, rows: np.ndarray, values: np.ndarray, quantiles: np.ndarray
) -> list[NamedNuisance]:
    """Those of `shared_nuisances`, at its `rows`, that rise with one named parameter alone."""
    found, some = [], slice(None, None, 1 + len(rows) // 2000)
    ranks = stats.rankdata(values[some], axis=0)
    for parameter in (p for p in simulations.nuisances if p.name):
        x = parameter.values[rows]
        is_same = np.abs(ranks - stats.rankdata(x[some])[:, None]).max(0) < 2
        for i in np.flatnonzero(is_same)[:1].tolist():
            table = np.interp(quantiles[i], np.sort(values[:, i]), np.sort(x))
            found.append(NamedNuisance(parameter.name, i, table))
    return found
