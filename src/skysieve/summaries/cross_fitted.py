"""The default compressor: cross-fitted estimates of the parameters, and of their products."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from skysieve.simulations.field_set import FieldSet
from skysieve.simulations.split import FOLDS
from skysieve.simulations.thinning import thin, thinned_weights
from skysieve.stage import Job
from skysieve.store.stage_files import StageFiles
from skysieve.streams import stream
from skysieve.summaries.compressor import JITTER, Compressor, is_short_vector
from skysieve.summaries.embedding import Networks
from skysieve.summaries.field_models import FieldModels, has_field_models
from skysieve.summaries.joint import JointCompression
from skysieve.summaries.linear import MAX_KEPT, LinearCompression
from skysieve.summaries.spoiled_statistics import SpoiledStatistics
from skysieve.summaries.targets import modal_columns, targets

EXAMPLES = 1500
MAX_JITTERED = 0.35
"""The largest error that the jitter follows: a weak parameter's estimate scatters by less."""


@dataclass(frozen=True)
class Examples:
    """Training fields, on which the out-of-fold errors at any cut are measured."""

    rows: np.ndarray
    u: np.ndarray
    weights: np.ndarray


class CrossFittedCompressor(Compressor):
    """The summaries of the `linear` compression, with the networks' features if those help.

    They estimate fixed functions of the parameters, so the members' can be averaged.
    """

    is_cross_fitted, version = True, 2
    examples: Examples
    modal: np.ndarray

    def __init__(self, linear: LinearCompression, two_point: bool = False) -> None:
        super().__init__(linear)
        self.size, self.passes_entries = linear.width, is_short_vector(self.design)
        self.passes_entries &= not isinstance(self.statistics, SpoiledStatistics)
        self.joint: JointCompression | None = None
        self._roots: dict[bytes, np.ndarray] = {}
        if self.design.network and not two_point:
            models = FieldModels(linear) if has_field_models(self.design) else None
            self.use(JointCompression(linear, Networks(linear), models))

    def use(self, joint: JointCompression | None) -> None:
        self.joint, self.inputs = joint, [self.linear, *filter(None, [joint])]

    @property
    def regression(self) -> LinearCompression:
        return self.joint if self.joint and self.joint.is_fitted else self.linear

    @property
    def is_slow(self) -> bool:  # type: ignore[override]
        return self.regression is self.joint

    def settings(self, job: Job) -> list[Any]:
        """Not the stated prior."""
        return [self.design.confined]

    def fit(self, job: Job, files: StageFiles) -> None:
        simulations, rng = job.simulations, stream(self.design.seed, "examples")
        rows = thin(simulations.split.training, simulations.groups, EXAMPLES, rng)
        u = self.design.frame.standardise(simulations.theta[rows])
        weights = thinned_weights(simulations.flat_weights, rows, simulations.groups)
        self.examples = Examples(rows, u, weights)
        files.write("examples", self.examples)
        modal = modal_columns(self._of_examples(self.design.cuts.rungs[-1]), u)
        # A likelihood that drops the estimates of confined parameters has no room for more.
        files.write("modal", modal[:0] if self.design.confined else modal)

    def load(self, files: StageFiles) -> None:
        self.examples = files.read("examples", Examples)
        self.modal = files.read("modal", np.ndarray)

    def _of_examples(self, cut: np.ndarray) -> np.ndarray:
        projected = np.asarray(self.regression.stored[self.examples.rows])
        return self.regression.summaries(projected, np.tile(cut, (len(projected), 1)))

    def compress(self, data: FieldSet, cuts: np.ndarray) -> np.ndarray:
        projected = self.regression(data)
        each = [self.regression.summaries(projected, cut) for cut in cuts.swapaxes(0, 1)]
        return self.with_entries(np.stack(each, 1), data, cuts)

    def for_residuals(self, data: FieldSet) -> np.ndarray:
        """Those of the fixed statistics themselves, which spares the tests the networks."""
        return self.linear.at_rungs(self.linear(data)).swapaxes(0, 1)

    def _root(self, cut: np.ndarray) -> np.ndarray:
        examples, d = self.examples, self.linear.d
        errors = self._of_examples(cut)[:, :d] - examples.u
        others = self.linear.folds_of_rows(examples.rows) != np.arange(FOLDS)[:, None]
        weights = others * examples.weights / (others @ examples.weights)[:, None]
        return np.linalg.cholesky(errors.T * weights[:, None] @ errors + 1e-10 * np.eye(d))

    def error_roots(self, cut: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Cholesky roots (m, members, d, d) of the estimates' errors, and each cut's (n,) of the m.

        Each member's is measured without its fold.
        """
        nodes = self.linear.nodes(cut)
        _, first, kind = np.unique(nodes, axis=0, return_index=True, return_inverse=True)
        if len(self._roots) > MAX_KEPT:
            self._roots.clear()
        for row in first:
            if nodes[row].tobytes() not in self._roots:
                self._roots[nodes[row].tobytes()] = self._root(cut[row])
        return np.array([self._roots[nodes[row].tobytes()] for row in first]), kind

    @property
    def likelihood_size(self) -> int:
        return self.linear.d + len(self.modal)

    def for_likelihood(
        self, t: np.ndarray, cut: np.ndarray, noise: np.ndarray | None = None
    ) -> np.ndarray:
        d = self.linear.d
        s = np.hstack([t[:, :d], t[:, self.modal]])
        if noise is None:
            return s
        roots, kind = self.error_roots(cut)
        roots = roots.mean(1)
        roots *= np.minimum(1, MAX_JITTERED / roots.diagonal(axis1=1, axis2=2))[:, None]
        for i, root in enumerate(roots):
            s[kind == i, :d] += JITTER * noise[kind == i, :d] @ root.T
        errors = self._of_examples(self.design.cuts.rungs[-1]) - targets(self.examples.u)
        s[:, d:] += JITTER * noise[:, d:] * np.minimum(errors[:, self.modal].std(0), MAX_JITTERED)
        return s
