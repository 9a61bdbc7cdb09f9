"""Cross-fitted linear (MOPED-like) compression of statistics, at each level of the cut."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from skysieve.progress import track
from skysieve.simulations.field_set import FieldSet
from skysieve.simulations.simulations import Simulations
from skysieve.simulations.split import FOLDS
from skysieve.stage import Job, Stage
from skysieve.store.files import BLOCK, RowWriter
from skysieve.store.stage_files import StageFiles
from skysieve.summaries.leakage import MaskCoupling
from skysieve.summaries.regression import Blend, Regression, best_shares
from skysieve.summaries.statistics import Statistic
from skysieve.summaries.statistics_stage import SIMULATED_ROWS, Statistics
from skysieve.summaries.targets import targets

HARDENING = 10.0
"""The amplitude at which the fits see a mask's coupling, in units of its response to 20%."""

ROWS_PER_INPUT, MAX_JOINED, MAX_KEPT = 40, 2048, 4096

Inputs = Callable[[int, int], tuple[np.ndarray, *tuple[np.ndarray, ...]]]
"""For a node and a member: what is regressed on (n, p), and any other summaries to blend in."""


@dataclass(frozen=True)
class Members:
    blends: list[list[Blend]]
    """For each node, and then each member."""
    folds: np.ndarray
    """(n_fields,) the one member that never saw each simulated field, or -1 if none did."""


class LinearCompression(Stage):
    """A regression of the parameters on the statistics that `uses` picks, for each level.

    With a few hundred simulations a network overfits so many inputs, and these regressions do not.
    There is one for each probe alone and for all probes together. A pair of such a group of probes
    and a level is a node, and a cut selects each group's finest node that it allows.

    Each member is fitted without one fold. A simulation's summaries are those of the member that
    never saw it, so later stages learn the errors made on new data. A sky's are the members' mean.
    """

    version = 2
    stored: np.ndarray

    def __init__(
        self,
        statistics: Statistics,
        coupling: MaskCoupling,
        uses: Callable[[Statistic], bool],
        prefix: str = "",
    ) -> None:
        self.coupling, self.statistics, self.uses = coupling, statistics, uses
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
        self.width = targets(np.zeros((1, self.d))).shape[1]
        """The number of summaries of a node."""
        self.members = Members([], np.empty(0, int))
        self.gram = np.empty(0)
        """The mean products of (every node's summaries, 1, targets). Empty to average the nodes."""
        self._slopes: dict[bytes, np.ndarray] = {}

    def settings(self, job: Job) -> list[Any]:
        """Not the stated prior."""
        simulations, frame = job.simulations, self.design.frame
        data = [frame.standardise(simulations.theta), simulations.flat_weights, simulations.groups]
        return [data, frame.edges, self.design.cuts.probe_of_channel, self.allowed]

    def inputs_of(self, data: FieldSet, members: list[int]) -> Inputs:
        return self._fixed_inputs(self.statistics(data))

    def _fixed_inputs(self, z: np.ndarray) -> Inputs:
        z = z * self.statistics.standardiser.varies
        return lambda node, member: (z[:, self.allowed[node]],)

    def fitting_rows(self, simulations: Simulations) -> np.ndarray:
        return self.statistics.thinned(simulations.split.training)

    def regress(
        self, simulations: Simulations, rows: np.ndarray, x: np.ndarray, node: int
    ) -> list[Regression]:
        """The sparse regression and MOPED, on the inputs x (n, p) of the fields in `rows` (n,).

        A mask's coupling is added at a large amplitude that is unrelated to the parameters, so the
        fits learn to ignore it (nuisance hardening).
        """
        if (response := self.coupling.response) is not None:
            leak = response[node % len(self.levels), self.allowed[node]]
            signs = np.where(np.arange(len(x)) % 2, 1, -1)[:, None]
            x = x + HARDENING * signs * np.pad(leak, (0, x.shape[1] - len(leak)))
        u = self.design.frame.standardise(simulations.theta[rows])
        weights, copy = simulations.flat_weights[rows], simulations.copy[rows]
        one = copy == copy[0]
        return [Regression.fit(x, u, weights, copy), Regression.moped(x[one], u[one], weights[one])]

    def _fit_node(
        self, simulations: Simulations, rows: np.ndarray, inputs: Inputs, node: int
    ) -> tuple[list[Blend], np.ndarray]:
        """Its members, and the out-of-fold summaries (n, width). Other folds set each's shares."""
        in_fold = simulations.fold[rows] == np.arange(FOLDS)[:, None]
        fits, each = [], []
        for member, held in enumerate(in_fold):
            x, *others = inputs(node, member)
            fits.append(self.regress(simulations, rows[~held], x[~held], node))
            each.append([*(fit(x[held]) for fit in fits[-1]), *(t[held] for t in others)])
        summaries = np.concatenate(each, 1)[:, np.argsort(in_fold.nonzero()[1])]
        errors = summaries - targets(self.design.frame.standardise(simulations.theta[rows]))
        errors *= np.sqrt(simulations.flat_weights[rows])[:, None]
        blends, out = [], np.empty(errors.shape[1:])
        for regressions, held in zip(fits, in_fold, strict=True):
            parts = np.split(errors[:, ~held], [self.d, 2 * self.d], axis=2)
            shares = np.hstack([np.tile(best_shares(e)[:, None], e.shape[2]) for e in parts])
            blends.append(Blend(regressions, shares))
            out[held] = (shares[:, None] * summaries[:, held]).sum(0)
        return blends, out

    def fit(self, job: Job, files: StageFiles) -> None:
        simulations, rows = job.simulations, self.fitting_rows(job.simulations)
        inputs = self.inputs_of(FieldSet(simulations.fields, rows, True), [*range(FOLDS)])
        nodes = track(range(len(self.allowed)), "projecting statistics")
        blends, each = zip(
            *(self._fit_node(simulations, rows, inputs, i) for i in nodes), strict=True
        )
        out_of_fold, folds = np.stack(each, 1), np.full(len(simulations.fold), -1)
        folds[simulations.split.training] = simulations.fold[simulations.split.training]
        self.members = Members(list(blends), folds)
        files.write("estimators", self.members)
        files.write("gram", self._gram(simulations, rows, out_of_fold))
        with RowWriter(
            files.table("projected"), (len(folds), *out_of_fold.shape[1:]), "<f4"
        ) as writer:
            for start in range(writer.done, len(folds), BLOCK):
                part = np.arange(start, min(start + BLOCK, len(folds)))
                projected, is_new = (
                    np.empty((len(part), *out_of_fold.shape[1:])),
                    ~np.isin(part, rows),
                )
                projected[~is_new] = out_of_fold[np.isin(rows, part)]
                new = FieldSet(simulations.fields, part[is_new], True)
                projected[is_new] = self._by_members(new, folds[new.rows])
                writer.append(projected)

    def _gram(self, simulations: Simulations, rows: np.ndarray, t: np.ndarray) -> np.ndarray:
        if len(self.groups) == 1 or t[0].size > MAX_JOINED:
            return np.empty(0)
        if len(rows) < ROWS_PER_INPUT * len(self.groups) * self.width:
            t = t * (np.arange(self.width) < self.d)  # too few to join more than the estimates
        u, weights = (
            self.design.frame.standardise(simulations.theta[rows]),
            simulations.flat_weights[rows],
        )
        x = np.column_stack([t.reshape(len(t), -1), np.ones(len(t)), targets(u)])
        return np.asarray(x.T * (weights / weights.sum()) @ x)

    def load(self, files: StageFiles) -> None:
        self.members = files.read("estimators", Members)
        self.stored = files.read_table("projected")
        if len(self.groups) > 1:
            self.gram = files.read("gram", np.ndarray)

    def folds_of_rows(self, rows: np.ndarray) -> np.ndarray:
        """The member (n,) that treats each simulated field in `rows`, or -1 for them all."""
        folds = self.members.folds
        return np.where(rows < 0, -1, folds[rows]) if len(folds) else np.full(len(rows), -1)

    def folds(self, data: FieldSet) -> np.ndarray:
        """As `folds_of_rows`. A simulation that is passed as a sky is recognised."""
        if data.member is not None or not len(self.members.folds):
            return np.full(len(data), -1 if data.member is None else data.member)
        return self.folds_of_rows(self.statistics.recognise(data))

    def treat_alike(self, changed: FieldSet, original: FieldSet) -> None:
        """Give changed copies of fields their originals' members, so that only the change shows."""
        if len(self.members.folds):
            changed.computed[SIMULATED_ROWS] = self.statistics.recognise(original)

    def _member(self, inputs: Inputs, member: int) -> np.ndarray:
        nodes = enumerate(self.members.blends)
        return np.stack([blends[member](*inputs(node, member)) for node, blends in nodes], 1)

    def _by_members(self, data: FieldSet, folds: np.ndarray) -> np.ndarray:
        out, count = (
            np.zeros((len(data), len(self.allowed), self.width)),
            len(self.members.blends[0]),
        )
        for k in range(count):
            share = np.where(folds < 0, 1 / count, folds == k)
            if share.any() and data.simulated and data.member is None:
                own = self._member(self.inputs_of(data.take(share.nonzero()[0]), [k]), k)
                out[share > 0] += share[share > 0, None, None] * own
            elif share.any():
                own = data.once((self, k), lambda: self._member(self.inputs_of(data, [k]), k))  # noqa: B023
                out += share[:, None, None] * own
        return out.astype("f4")

    def project(self, z: np.ndarray, member: int | None = None) -> np.ndarray:
        """Every node's summaries (n, n_nodes, width), from standardised statistics (n, p).

        They are those of one `member`, or by default the mean of all.
        """
        members, inputs = range(len(self.members.blends[0])), self._fixed_inputs(z)
        each = [self._member(inputs, k) for k in (members if member is None else [member])]
        return np.asarray(np.mean(each, 0), np.float32)

    def __call__(self, data: FieldSet) -> np.ndarray:
        """As `project`, for fields."""
        if data.simulated and (self.folds(data) == self.folds_of_rows(data.rows)).all():
            return np.asarray(self.stored[data.rows])
        return self._by_members(data, self.folds(data))

    def nodes(self, cut: np.ndarray) -> np.ndarray:
        """Each group's finest node (n, n_groups) that `cut` (n, n_probes) allows, or -1."""
        finest = np.where(self.groups, cut[:, None], np.inf).min(-1)
        level = np.searchsorted(self.levels, finest, side="right") - 1
        return np.where(level < 0, -1, np.arange(len(self.groups)) * len(self.levels) + level)

    def _joined(self, chosen: np.ndarray, nodes: np.ndarray) -> np.ndarray:
        """The best linear estimate of the targets from `nodes` (n_groups,), of which -1 is none.

        Where probes are cut differently, each group knows what the others do not. Such cuts are
        too many, and each too rare in training, for a network to learn how to weigh them.
        """
        used, constant = (nodes >= 0).repeat(self.width), len(self.allowed) * self.width
        if (key := nodes.tobytes()) not in self._slopes:
            if len(self._slopes) > MAX_KEPT:
                self._slopes.clear()
            columns = (nodes[:, None] * self.width + np.arange(self.width)).ravel()
            inputs = [*columns[used], constant]
            block = self.gram[np.ix_(inputs, inputs)] + 1e-5 * np.eye(len(inputs))
            self._slopes[key] = np.linalg.solve(block, self.gram[inputs, constant + 1 :])
        slopes = self._slopes[key]
        return np.asarray(chosen[:, used] @ slopes[:-1] + slopes[-1])

    def _chosen(self, projected: np.ndarray, cut: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The groups' summaries (n, n_groups * width) at `cut`, and their joint ones (n, width)."""
        nodes = self.nodes(cut)
        on = nodes[..., None] >= 0
        chosen = np.where(on, projected[np.arange(len(cut))[:, None], nodes], 0)
        joint, chosen = chosen.sum(1) / np.maximum(on.sum(1), 1), chosen.reshape(len(cut), -1)
        if self.gram.size:
            kinds, kind = np.unique(nodes, axis=0, return_inverse=True)
            for i, these in enumerate(kinds):
                joined = self._joined(chosen[kind == i], these)
                joint[kind == i, : joined.shape[1]] = joined
        return chosen, joint

    def summaries(self, projected: np.ndarray, cut: np.ndarray) -> np.ndarray:
        """The estimates (n, width) of `targets` that `cut` (n, n_probes) allows."""
        return self._chosen(projected, cut)[1].astype(np.float32)

    def select(self, projected: np.ndarray, cut: np.ndarray) -> np.ndarray:
        """Each group's summaries at `cut`, or zeros, and then the joint estimate of u."""
        chosen, joint = self._chosen(projected, cut)
        return np.hstack([chosen, joint[:, : self.d]]).astype(np.float32)

    def estimate(self, projected: np.ndarray, cut: np.ndarray) -> np.ndarray:
        """The estimate of u (n, d), in the frame's coordinates, at one `cut` (n_probes,)."""
        return self.summaries(projected, np.tile(cut, (len(projected), 1)))[:, : self.d]

    def at_rungs(self, projected: np.ndarray) -> np.ndarray:
        """The estimates (n_scales, n, d) at each rung, inside the prior and in its coordinates."""
        each = [self.estimate(projected, cut) for cut in self.design.cuts.rungs]
        return self.design.in_prior(np.array(each, float))

    def by_probe(self, projected: np.ndarray) -> np.ndarray:
        """Each probe's own estimate at each rung (n, n_probes, n_scales, d), inside the prior."""
        cuts = self.design.cuts
        each = [[self.estimate(projected, cut) for cut in cuts.alone(k)] for k in cuts.ladder]
        return self.design.in_prior(np.transpose(each, (2, 1, 0, 3)))
