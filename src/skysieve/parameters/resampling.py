"""Turn weighted items into equally weighted ones."""

from collections.abc import Callable

import numpy as np


class Resampler:
    """Picks among `rows` (n,) in proportion to their `weights` (n,), in O(log n) for each."""

    def __init__(self, rows: np.ndarray, weights: np.ndarray) -> None:
        self.rows, self.cumulative = rows, np.cumsum(weights) / weights.sum()

    def _at(self, quantiles: np.ndarray) -> np.ndarray:
        return self.rows[np.searchsorted(self.cumulative[:-1], quantiles)]

    def draw(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """Independent draws (size,)."""
        return self._at(rng.random(size))

    def systematic(self, size: int, offset: float = 0.5) -> np.ndarray:
        """Systematic resampling (size,), in order. It repeats as few rows as the weights allow."""
        return self._at((np.arange(size) + offset) / size)


def rows_for_members(weights: np.ndarray) -> Callable[[int, np.random.Generator], np.ndarray]:
    """A function that draws rows (members, size), by each member's own `weights` (members, n).

    The draws are systematic if there are enough to hold every row.
    """
    samplers = [Resampler(np.flatnonzero(w), w[w > 0]) for w in weights]
    return lambda size, rng: np.array(
        [s.systematic(size) if size >= len(s.rows) > 0 else s.draw(size, rng) for s in samplers]
    )
