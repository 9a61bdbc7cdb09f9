"""Sums, means and errors that count each simulation once, however many fields it has."""

import numpy as np
from scipy import sparse


def group_totals(values: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Sums of `values` (n, ...) over the fields of each simulation."""
    index = np.unique(ids, return_inverse=True)[1]
    members = sparse.csr_array((np.ones(len(index)), (index, np.arange(len(index)))))
    totals = members @ values.reshape(len(index), values[0].size)
    return np.asarray(totals).reshape(len(totals), *values.shape[1:])


def mean_and_error(
    values: np.ndarray, weights: np.ndarray, ids: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The weighted mean of `values` (n, ...), and its standard error counting simulations."""
    w = (weights / weights.sum()).reshape(-1, *[1] * (values.ndim - 1))
    mean = (w * values).sum(0)
    totals = group_totals(w * (values - mean), ids)
    n = len(totals)
    return mean, np.sqrt((totals**2).sum(0) * (n / (n - 1) if n > 1 else np.nan))


def place_in_group(ids: np.ndarray) -> np.ndarray:
    """How many earlier fields (n,) belong to the same simulation as each."""
    order, place = np.argsort(ids, kind="stable"), np.empty(len(ids), int)
    place[order] = np.arange(len(ids)) - np.searchsorted(ids[order], ids[order])
    return place


def group_means(values: np.ndarray, ids: np.ndarray, size: float = np.inf) -> np.ndarray:
    """The mean of `values` (n, p) over the first `size` fields of each simulation."""
    first = place_in_group(ids) < size
    totals = group_totals(np.column_stack([values[first], np.ones(first.sum())]), ids[first])
    means: np.ndarray = totals[:, :-1] / totals[:, -1:]
    return means
