"""Linear (MOPED-like) compression of the fixed statistics, at each level of the cut."""

from collections.abc import Callable
from typing import Any

import numpy as np

from skysieve.progress import track
from skysieve.simulations.field_set import FieldSet
from skysieve.stage import Job, Stage
from skysieve.store.files import BLOCK, RowWriter
from skysieve.store.stage_files import StageFiles
from skysieve.summaries.leakage import MaskCoupling
from skysieve.summaries.regression import Regression, moments
from skysieve.summaries.statistics import Statistic
from skysieve.summaries.statistics_stage import Statistics

FOLDS = 5
HARDENING = 10.0
"""The amplitude at which the fits see a mask's coupling, in units of its response to 20%."""

ROWS_PER_INPUT, MAX_JOINED, MAX_KEPT = 40, 2048, 4096


class LinearCompression(Stage):
    """A regression of the parameters on the statistics that `uses` picks, for each level.

    With a few hundred simulations a network overfits so many inputs, and sparse regression does
    not. There is one for each probe alone and for all probes together. A pair of such a group of
    probes and a level is a node, and a cut selects each group's finest node that it allows.
    """

    stored: np.ndarray

    def __init__(
        self,
        statistics: Statistics,
        coupling: MaskCoupling,
        uses: Callable[[Statistic], bool],
        prefix: str = "",
    ) -> None:
        self.coupling, self.statistics = coupling, statistics
        super().__init__(statistics.design, statistics, coupling)
        self.name, self.prefix = f"{prefix}projection", prefix
        probes = np.eye(len(self.design.cuts.probes), dtype=bool)
        self.groups = probes if len(probes) == 1 else np.vstack([probes, probes.any(0)])
        self.levels = np.array(self.statistics.fixed.levels)
        used = np.array([uses(label) for label in self.statistics.labels])
        self.allowed = [
            self.statistics.allowed(np.where(group, level, 0)) & used
            for group in self.groups
            for level in self.levels
        ]
        """For each node, the statistics that it may see."""
        self.d = len(self.design.priors)
        self.width = self.d + moments(np.zeros((1, self.d))).shape[1]
        """The number of summaries of a node."""
        self.regressions: list[Regression] = []
        self.gram = np.empty(0)
        """The mean products of (every node's summaries, 1, u), or empty if nodes are averaged."""
        self._slopes: dict[bytes, np.ndarray] = {}

    def settings(self, job: Job) -> list[Any]:
        """Not the stated prior."""
        simulations, frame = job.simulations, self.design.frame
        data = [frame.standardise(simulations.theta), simulations.flat_weights, simulations.groups]
        return [data, frame.edges, self.design.cuts.probe_of_channel, self.allowed]

    def fit(self, job: Job, files: StageFiles) -> None:
        simulations, statistics = job.simulations, self.statistics
        rows = statistics.thinned(simulations.split.training)
        cross_fitted = self.regress(
            statistics.of_simulations(rows) * statistics.standardiser.varies,
            self.design.frame.standardise(simulations.theta[rows]),
            simulations.flat_weights[rows],
            simulations.groups[rows],
            simulations.copy[rows],
        )
        files.write("estimators", self.regressions)
        files.write("gram", self.gram)
        shape = (len(simulations.fields), *cross_fitted.shape[1:])
        with RowWriter(files.table("projected"), shape, "<f4") as writer:
            for start in range(writer.done, shape[0], BLOCK):
                part = np.arange(start, min(start + BLOCK, shape[0]))
                projected = self.project(statistics.of_simulations(part))
                projected[np.isin(part, rows)] = cross_fitted[np.isin(rows, part)]
                writer.append(projected)

    def load(self, files: StageFiles) -> None:
        self.regressions = files.read("estimators", list[Regression])
        self.stored = files.read_table("projected")
        if len(self.groups) > 1:
            self.gram = files.read("gram", np.ndarray)

    def regress(
        self,
        z: np.ndarray,
        u: np.ndarray,
        weights: np.ndarray,
        groups: np.ndarray,
        copy: np.ndarray | int = 0,
    ) -> np.ndarray:
        """Fit on training rows, and return their summaries from fits that never saw them.

        Later stages train on those, so that they learn the errors made on new data. A mask's
        coupling is added at a large amplitude that is unrelated to u, so the fits learn to ignore
        it (nuisance hardening). Each `copy` of the simulations gets its own fit, and the fits are
        averaged: one fit would take the copies for new evidence, and overfit.
        """
        fold = np.unique(groups, return_inverse=True)[1] % FOLDS
        out = np.zeros((len(z), len(self.allowed), self.width), dtype=np.float32)
        copies = np.broadcast_to(copy, len(z)) == np.unique(copy)[:, None]
        amplitudes = HARDENING * np.where(np.arange(len(z)) % 2, 1, -1)[:, None]
        self.regressions, response = [], self.coupling.response
        for node, allowed in enumerate(track(self.allowed, "projecting statistics")):
            hardened = x = z[:, allowed]
            if response is not None:
                hardened = x + amplitudes * response[node % len(self.levels), allowed]
            for own in copies:
                self.regressions.append(Regression.fit(hardened[own], u[own], weights[own]))
                for held in fold == np.arange(FOLDS)[:, None]:
                    seen = own & ~held
                    fit = Regression.fit(hardened[seen], u[seen], weights[seen])
                    out[held, node] += fit(x[held]) / len(copies)
        enough = len(z) >= ROWS_PER_INPUT * len(self.groups) * self.width
        if len(self.groups) > 1 and enough and out[0].size <= MAX_JOINED:
            x = np.column_stack([out.reshape(len(z), -1), np.ones(len(z)), u])
            self.gram = x.T * (weights / weights.sum()) @ x
        return out

    def project(self, z: np.ndarray) -> np.ndarray:
        """Every node's summaries (n, n_nodes, width), from standardised statistics (n, p)."""
        z = z * self.statistics.standardiser.varies
        copies = len(self.regressions) // len(self.allowed)
        each = [f(z[:, self.allowed[i // copies]]) for i, f in enumerate(self.regressions)]
        by_node = np.reshape(each, (len(self.allowed), copies, len(z), self.width))
        return np.asarray(by_node.mean(1).swapaxes(0, 1), np.float32, "C")

    def __call__(self, data: FieldSet) -> np.ndarray:
        """As `project`. For training simulations the summaries are the cross-fitted ones."""
        if data.simulated:
            return np.asarray(self.stored[data.rows])
        return data.once(self, lambda: self.project(self.statistics(data)))

    def _joined(self, chosen: np.ndarray, nodes: np.ndarray) -> np.ndarray:
        """The best linear estimate of u (n, d) from `nodes` (n_groups,), of which -1 is none.

        Where probes are cut differently, each group knows what the others do not. Such cuts are
        too many, and each too rare in training, for a network to learn how to weigh them.
        """
        used = (nodes >= 0).repeat(self.width)
        if (key := nodes.tobytes()) not in self._slopes:
            if len(self._slopes) > MAX_KEPT:
                self._slopes.clear()
            columns = (nodes[:, None] * self.width + np.arange(self.width)).ravel()
            inputs = [*columns[used], -self.d - 1]  # and the constant
            block = self.gram[np.ix_(inputs, inputs)] + 1e-5 * np.eye(len(inputs))
            self._slopes[key] = np.linalg.solve(block, self.gram[inputs, -self.d :])
        slopes = self._slopes[key]
        return np.asarray(chosen[:, used] @ slopes[:-1] + slopes[-1])

    def select(self, projected: np.ndarray, cut: np.ndarray) -> np.ndarray:
        """The summaries (n, n_groups * width + d) that `cut` (n, n_probes) allows.

        The last d are the groups' joint estimate of u. A group with no level left gives zeros.
        """
        finest = np.where(self.groups, cut[:, None], np.inf).min(-1)
        level = np.searchsorted(self.levels, finest, side="right") - 1
        node = np.arange(len(self.groups)) * len(self.levels) + level
        on = level[..., None] >= 0
        chosen = np.where(on, projected[np.arange(len(cut))[:, None], node], 0)
        estimate = chosen[..., : self.d].sum(1) / np.maximum(on.sum(1), 1)
        chosen = chosen.reshape(len(cut), -1)
        if self.gram.size:
            kinds, kind = np.unique(np.where(level < 0, -1, node), axis=0, return_inverse=True)
            for i, nodes in enumerate(kinds):
                estimate[kind == i] = self._joined(chosen[kind == i], nodes)
        return np.hstack([chosen, estimate]).astype(np.float32)

    def estimate(self, projected: np.ndarray, cut: np.ndarray) -> np.ndarray:
        """The estimate of u (n, d), in the frame's coordinates, at one `cut` (n_probes,)."""
        return self.select(projected, np.tile(cut, (len(projected), 1)))[:, -self.d :]

    def by_probe(self, projected: np.ndarray) -> np.ndarray:
        """Each probe's own estimate at each rung (n, n_probes, n_scales, d), inside the prior."""
        cuts = self.design.cuts
        each = [[self.estimate(projected, cut) for cut in cuts.alone(k)] for k in cuts.ladder]
        return self.design.in_prior(np.transpose(each, (2, 1, 0, 3)))
