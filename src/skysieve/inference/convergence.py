"""Rank-normalised split R-hat and bulk effective sample size (Vehtari et al. 2021).

A chain has shape (steps, walkers, d), and every figure is that of its worst parameter.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import stats
from scipy.special import ndtri

MAX_STUCK = 0.01


def _rank_normalised(chain: np.ndarray) -> np.ndarray:
    """Each parameter's ranks over all the walkers, as quantiles of a unit normal."""
    ranks = stats.rankdata(chain.reshape(-1, chain.shape[-1]), axis=0)
    return np.reshape(ndtri((ranks - 3 / 8) / (len(ranks) + 1 / 4)), chain.shape)


def split_r_hat(chain: np.ndarray) -> float:
    """The larger R-hat of the values and of their distances from the median, which tests widths."""
    folded = np.abs(chain - np.median(chain, axis=(0, 1)))
    z, n = _rank_normalised(np.dstack([chain, folded])), len(chain) // 2
    halves = np.hstack([z[:n], z[-n:]])
    within = halves.var(0, ddof=1).mean(0)
    between = halves.mean(0).var(0, ddof=1)
    return float(np.sqrt(1 - 1 / n + between / (within + 1e-300)).max())


def effective_sample_size(chain: np.ndarray) -> float:
    """The number of states over their integrated autocorrelation time, which is at least 1.

    Our walkers are many and short. So they are not split, and the autocorrelation comes from the
    variogram, which needs no walker's own mean.
    """
    steps, walkers, d = chain.shape
    z = _rank_normalised(chain)
    variance = z.var((0, 1)) + 1e-300

    def correlation(lag: int) -> np.ndarray:
        """Times the share of the states that have a partner at that lag."""
        if lag >= steps:
            return np.zeros(d)
        variogram = np.mean((z[lag:] - z[: steps - lag]) ** 2, axis=(0, 1))
        return np.asarray((1 - variogram / (2 * variance)) * (1 - lag / steps))

    # Geyer's initial monotone sequence: sums over pairs of lags may only fall, and end at zero.
    time, pair = np.full(d, -1.0), np.full(d, np.inf)
    for lag in range(0, steps, 2):
        pair = np.clip(correlation(lag) + correlation(lag + 1), 0, pair)
        time += 2 * pair
        if not pair.any():
            break
    return steps * walkers / max(float(time.max()), 1.0)


@dataclass(frozen=True)
class Convergence:
    """A chain's R-hat and effective sample size, and how many of its walkers never moved."""

    r_hat: float
    effective_size: float
    stuck: int
    walkers: int

    @classmethod
    def of(cls, chain: np.ndarray) -> Self:
        stuck = int(np.count_nonzero((chain == chain[0]).all((0, 2))))
        return cls(split_r_hat(chain), effective_sample_size(chain), stuck, chain.shape[1])

    def within(self, r_hat: float) -> bool:
        return self.r_hat < r_hat and self.stuck <= MAX_STUCK * self.walkers
