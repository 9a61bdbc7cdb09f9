"""Importance sampling for many observations at once."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp, softmax

MIN_EFFICIENCY, BUDGET = 0.02, 50000
"""Draws that are worth less than this share are given up, once they would pass the budget."""

MIN_EFFECTIVE, BLOCK = 100, 2**14

LogDensity = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From observations' rows (m,) and points u (m, d), to (m,)."""

Propose = Callable[[np.ndarray, int, np.random.Generator], tuple[np.ndarray, np.ndarray]]
"""From rows (n,) and a size, to draws (n, size, d) and their log density (n, size)."""


@dataclass(frozen=True)
class Weighted:
    """Draws u (m, d) with log weights (m,), whose mean is the evidence."""

    u: np.ndarray
    log_weights: np.ndarray

    @property
    def log_evidence(self) -> float:
        return float(logsumexp(self.log_weights) - np.log(len(self.u)))

    @property
    def effective_size(self) -> float:
        return float(1 / (softmax(self.log_weights) ** 2).sum())

    def resample(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """Rows (size,) of equal weight. Systematic resampling repeats as few as can be."""
        cumulative = softmax(self.log_weights).cumsum()
        points = (np.arange(size) + rng.random()) / size * cumulative[-1]
        return rng.permutation(np.searchsorted(cumulative, points))


def importance(
    log_density: LogDensity,
    propose: Propose,
    rows: np.ndarray,
    size: int,
    rng: np.random.Generator,
    patient: bool = True,
) -> list[Weighted | None]:
    """For each of `rows`, draws worth `size` independent ones, or None if the proposal is poor."""
    size = max(size, MIN_EFFECTIVE)
    pools: list[list[tuple[np.ndarray, np.ndarray]]] = [[] for _ in rows]
    first, second = np.full((2, len(rows)), -np.inf)
    effective, active, drawn = np.zeros(len(rows)), np.arange(len(rows)), 0
    while len(active):
        count = min(max(size // 4, drawn // 5, 128), BLOCK)
        for part in np.array_split(active, -(-len(active) * count // BLOCK)):
            u, log_q = propose(rows[part], count, rng)
            log_p = log_density(rows[part].repeat(count), u.reshape(-1, u.shape[-1]))
            log_w = np.nan_to_num(log_p.reshape(log_q.shape) - log_q, nan=-1e30, neginf=-1e30)
            first[part] = np.logaddexp(first[part], logsumexp(log_w, 1))
            second[part] = np.logaddexp(second[part], logsumexp(2 * log_w, 1))
            for i, *draws in zip(part, u, log_w, strict=True):
                pools[i].append((draws[0], draws[1]))
        drawn += count
        effective = np.exp(2 * first - second) * (first > -1e29)
        least = min(MIN_EFFICIENCY, size / BUDGET) if patient else MIN_EFFICIENCY
        hopeful = (drawn < BUDGET / (10 if patient else 50)) | (effective[active] >= least * drawn)
        active = active[hopeful & (effective[active] < size)]
    return [
        Weighted(*map(np.concatenate, zip(*pool, strict=True))) if worth >= size else None
        for pool, worth in zip(pools, effective, strict=True)
    ]
