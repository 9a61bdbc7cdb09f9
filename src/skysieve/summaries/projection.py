"""From hundreds of fixed statistics to a few summaries at each level of the cut."""

import numpy as np

from skysieve.geometry import Cuts
from skysieve.progress import track
from skysieve.summaries.regression import Estimator, moments
from skysieve.summaries.statistics import FixedStatistics

FOLDS = 5
HARDENING = 10.0
ROWS_PER_INPUT, MAX_JOINED, MAX_KEPT = 40, 2048, 4096


class Projection:
    """An `Estimator` for each level, for each probe alone and for all probes together.

    With a few hundred simulations a network overfits so many inputs; sparse regression does not.
    A cut selects, for each group of probes, the finest level that it allows.
    """

    def __init__(
        self, statistics: FixedStatistics, cuts: Cuts, parameters: int, two_point: bool = False
    ) -> None:
        probes = np.eye(len(cuts.probes), dtype=bool)
        self.groups = probes if len(probes) == 1 else np.vstack([probes, probes.any(0)])
        self.levels = np.array(statistics.levels)
        needs = statistics.needs(cuts)
        wanted = np.array([label.is_two_point or not two_point for label in statistics.labels])
        self.allowed = [
            (needs <= np.where(group, level, 0)).all(1) & wanted
            for group in self.groups
            for level in self.levels
        ]
        self.parameters = parameters
        self.width = parameters + moments(np.zeros((1, parameters))).shape[1]
        self.estimators: list[Estimator] = []
        self.join(np.empty(0))

    def join(self, gram: np.ndarray) -> None:
        """By the mean products of (every node's summaries, 1, u), or if empty by averaging."""
        self.gram = gram
        self._slopes: dict[bytes, np.ndarray] = {}

    def fit(
        self,
        z: np.ndarray,
        u: np.ndarray,
        weights: np.ndarray,
        simulation: np.ndarray,
        leaks: np.ndarray | None = None,
    ) -> np.ndarray:
        """Fit on training rows, and return their summaries from fits that never saw them.

        Those are what later stages train on, so that they learn the errors made on new data.
        `leaks` (n_levels, p) is how z responds to power above each level. The fits see it at a
        large amplitude that is unrelated to u, and so learn to ignore it.
        """
        fold = np.unique(simulation, return_inverse=True)[1] % FOLDS
        out = np.empty((len(z), len(self.allowed), self.width), dtype=np.float32)
        self.estimators = []
        amplitudes = HARDENING * np.where(np.arange(len(z)) % 2, 1, -1)[:, None]
        for node in track(range(len(self.allowed)), "projecting statistics"):
            x = z[:, self.allowed[node]]
            blurred = x
            if leaks is not None:
                blurred = x + amplitudes * leaks[node % len(self.levels), self.allowed[node]]
            self.estimators.append(Estimator.fit(blurred, u, weights))
            for held in fold == np.arange(FOLDS)[:, None]:
                out[held, node] = Estimator.fit(blurred[~held], u[~held], weights[~held])(x[held])
        self.join(np.empty(0))
        enough = len(z) >= ROWS_PER_INPUT * len(self.groups) * self.width
        if len(self.groups) > 1 and enough and out[0].size <= MAX_JOINED:
            x = np.column_stack([out.reshape(len(z), -1), np.ones(len(z)), u])
            self.join(x.T * (weights / weights.sum()) @ x)
        return out

    def _joined(self, chosen: np.ndarray, nodes: np.ndarray) -> np.ndarray:
        """The best linear estimate of u (n, d) from `nodes` (n_groups,), of which -1 is none.

        Where probes are cut differently, each group knows what the others do not. Such cuts are
        too many, and each too rare in training, for a network to learn how to weigh them.
        """
        used, d = (nodes >= 0).repeat(self.width), self.parameters
        if (key := nodes.tobytes()) not in self._slopes:
            if len(self._slopes) > MAX_KEPT:
                self._slopes.clear()
            columns = (nodes[:, None] * self.width + np.arange(self.width)).ravel()
            inputs = [*columns[used], -d - 1]  # and the constant
            block = self.gram[np.ix_(inputs, inputs)] + 1e-5 * np.eye(len(inputs))
            self._slopes[key] = np.linalg.solve(block, self.gram[inputs, -d:])
        slopes = self._slopes[key]
        return np.asarray(chosen[:, used] @ slopes[:-1] + slopes[-1])

    def __call__(self, z: np.ndarray) -> np.ndarray:
        """Summaries (n, n_groups * n_levels, width) from standardised statistics (n, p)."""
        pairs = zip(self.estimators, self.allowed, strict=True)
        return np.stack([f(z[:, allowed]) for f, allowed in pairs], axis=1).astype(np.float32)

    def select(self, projected: np.ndarray, cut: np.ndarray) -> np.ndarray:
        """The inputs (n, n_groups * width + d) that `cut` (n, n_probes) allows.

        The last d are the groups' joint estimate of u. A group with no level left gives zeros.
        """
        finest = np.where(self.groups, cut[:, None], np.inf).min(-1)
        level = np.searchsorted(self.levels, finest, side="right") - 1
        node = np.arange(len(self.groups)) * len(self.levels) + level
        on = level[..., None] >= 0
        chosen = np.where(on, projected[np.arange(len(cut))[:, None], node], 0)
        estimate = chosen[..., : self.parameters].sum(1) / np.maximum(on.sum(1), 1)
        chosen = chosen.reshape(len(cut), -1)
        if self.gram.size:
            kinds, kind = np.unique(np.where(level < 0, -1, node), axis=0, return_inverse=True)
            for i, nodes in enumerate(kinds):
                estimate[kind == i] = self._joined(chosen[kind == i], nodes)
        return np.hstack([chosen, estimate]).astype(np.float32)
