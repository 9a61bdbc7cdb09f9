"""Importance sampling for many observations at once."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp, softmax

from skysieve.parameters.resampling import Resampler
from skysieve.parameters.weights import effective_size

MIN_EFFICIENCY = 0.02
"""A proposal whose effective sample size is at least this share of its draws is never given up."""
BUDGET = 50000
"""A less efficient one is given up if it would need more draws than this."""
MIN_EFFECTIVE = 100
BLOCK = 2**14
"""The most points in one call of the likelihood."""

LogDensity = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From observations' rows (m,) and points u (m, d), to (m,)."""

Propose = Callable[[np.ndarray, int, np.random.Generator], tuple[np.ndarray, np.ndarray]]
"""From rows (n,) and a size, to draws (n, size, d) and their log density (n, size)."""


def floored(log_p: np.ndarray) -> np.ndarray:
    """With a finite stand-in for NaN and -inf, so that sums and differences stay numbers."""
    return np.nan_to_num(log_p, nan=-1e30, neginf=-1e30)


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
        return effective_size(softmax(self.log_weights))

    def resample(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """Rows (size,) of equal weight, by systematic resampling, in random order."""
        resampler = Resampler(np.arange(len(self.u)), softmax(self.log_weights))
        return rng.permutation(resampler.systematic(size, rng.random()))


def importance(
    log_density: LogDensity,
    propose: Propose,
    rows: np.ndarray,
    size: int,
    rng: np.random.Generator,
    give_up_early: bool = False,
) -> list[Weighted | None]:
    """For each of `rows`, draws with an effective sample size of `size`, or None if too costly."""
    size = max(size, MIN_EFFECTIVE)
    trial = 1000 if give_up_early else 5000
    least_efficiency = MIN_EFFICIENCY if give_up_early else min(MIN_EFFICIENCY, size / BUDGET)
    pools: list[list[tuple[np.ndarray, np.ndarray]]] = [[] for _ in rows]
    log_sum, log_sum_squares = np.full((2, len(rows)), -np.inf)
    active = np.arange(len(rows))
    drawn = 0
    while len(active):
        count = min(max(size // 4, drawn // 5, 128), BLOCK)
        for part in np.array_split(active, -(-len(active) * count // BLOCK)):
            u, log_q = propose(rows[part], count, rng)
            log_p = log_density(rows[part].repeat(count), np.concatenate(u))
            log_w = floored(log_p.reshape(log_q.shape) - log_q)
            log_sum[part] = np.logaddexp(log_sum[part], logsumexp(log_w, 1))
            log_sum_squares[part] = np.logaddexp(log_sum_squares[part], logsumexp(2 * log_w, 1))
            for i, draws in zip(part, zip(u, log_w, strict=True), strict=True):
                pools[i].append(draws)
        drawn += count
        effective = np.exp(2 * log_sum - log_sum_squares) * (log_sum > -1e29)
        hopeful = (drawn < trial) | (effective[active] >= least_efficiency * drawn)
        active = active[hopeful & (effective[active] < size)]
    return [
        Weighted(*map(np.concatenate, zip(*pool, strict=True))) if reached >= size else None
        for pool, reached in zip(pools, effective, strict=True)
    ]
