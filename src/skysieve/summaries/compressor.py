"""The interface of every compressor."""

import math
from abc import abstractmethod

import numpy as np
from torch import Tensor

from skysieve.errors import InputError
from skysieve.geometry import Vector
from skysieve.simulations.design import Design
from skysieve.simulations.field_set import FieldSet
from skysieve.stage import Stage
from skysieve.summaries.linear import LinearCompression

MAX_ENTRIES = 32
"""A vector up to this long may go to the likelihood without compression."""

JITTER = 0.15
"""Noise that the likelihood's training adds to the estimates, in units of their errors. Where the
data leave a direction free they lie on a surface, which has no density."""


def is_short_vector(design: Design) -> bool:
    is_vector = isinstance(design.cuts.geometry, Vector)
    return is_vector and math.prod(design.field_shape) <= MAX_ENTRIES and not design.own.summaries


class Compressor(Stage):
    """Turns fields into a few summaries t, which depend on nothing finer than a cut.

    To write one, set `size` and define `fit`, `load` and `compress`. It may use the fixed
    `statistics` and their `linear` compression, which are fitted before it.
    """

    size: int
    """The number of summaries. The first d estimate the parameters: see `estimate`."""
    is_slow = False
    """Whether `compress` reads the fields themselves, and not only their stored statistics."""
    passes_entries = False
    """Whether the summaries are followed by a short vector's preprocessed entries."""
    is_cross_fitted = False
    """Whether every simulation's summaries are from a member that never saw it. If not, the run
    sets validation and calibration simulations aside."""

    def __init__(self, linear: LinearCompression) -> None:
        super().__init__(linear.design, linear)
        self.linear, self.statistics = linear, linear.statistics
        self.name = f"{linear.prefix}compressor"

    @abstractmethod
    def compress(self, data: FieldSet, cuts: np.ndarray) -> np.ndarray:
        """Summaries (n, n_cuts, size) of n fields, each at its own `cuts` (n, n_cuts, n_probes)."""

    def estimate(self, t: np.ndarray, cut: np.ndarray) -> np.ndarray:
        """A point estimate (n, d) from summaries (n, size), as `design.frame` standardises it."""
        return t[:, : len(self.design.priors)]

    @property
    def likelihood_size(self) -> int:
        return self.size

    def for_likelihood(
        self, t: np.ndarray, cut: np.ndarray, noise: np.ndarray | None = None
    ) -> np.ndarray:
        """The summaries (n, likelihood_size) for NLE.

        In training, standard normal `noise` of that shape is given. Use it to jitter degenerate
        directions, so that the summaries' density is finite.
        """
        return t[:, : self.size]

    def with_entries(self, t: np.ndarray, data: FieldSet, cuts: np.ndarray) -> np.ndarray:
        """Summaries t (n, n_cuts, size), followed by the entries if it `passes_entries`."""
        if not self.passes_entries:
            return t
        x = data.fields.tensor(data.rows, self.design.cuts.geometry.device)
        entries = [self.network_input(x, cut).flatten(1).cpu() for cut in cuts.swapaxes(0, 1)]
        return np.concatenate([t, np.stack(entries, 1)], -1)

    def network_input(self, x: Tensor, cut: np.ndarray) -> Tensor:
        """Raw fields (n, channels, ...), cut at `cut` (n, n_probes) and preprocessed."""
        return self.statistics.preprocessed(x, cut)

    def __call__(self, data: FieldSet, cuts: np.ndarray) -> np.ndarray:
        """As `compress`, where `cuts` may also be (n_cuts, n_probes) for all the fields."""
        cuts = np.broadcast_to(cuts, (len(data), *cuts.shape[-2:]))
        t, shape = np.asarray(self.compress(data, cuts), np.float32), (*cuts.shape[:2], self.size)
        if t.shape != shape and not self.passes_entries:
            raise InputError(
                f"{type(self).__name__}.compress must return the shape (n, n_cuts, size), here "
                f"{shape}, not {t.shape}."
            )
        return t

    def at_rungs(self, data: FieldSet) -> np.ndarray:
        """The summaries (n, n_scales, size) at each rung of the ladder."""

        def compress() -> np.ndarray:
            _, first, order = np.unique(data.rows, return_index=True, return_inverse=True)
            distinct = (
                data if len(first) == len(data) and (order == first).all() else data.take(first)
            )
            return np.asarray(self(distinct, self.design.cuts.rungs)[order])

        return data.once((self, data.member), compress)

    def at(self, data: FieldSet, cut: np.ndarray) -> np.ndarray:
        """The summaries (n, size) of each field at its own `cut` (n, n_probes)."""
        on_rung = (cut[:, None] == self.design.cuts.rungs).all(2)
        if (self, data.member) in data.computed and on_rung.any(1).all():
            return np.asarray(self.at_rungs(data)[np.arange(len(data)), on_rung.argmax(1)])
        return self(data, cut[:, None])[:, 0]

    def estimates(self, data: FieldSet) -> np.ndarray:
        """Point estimates (n, n_scales, d) at the rungs, in the prior's box and coordinates."""

        def estimate() -> np.ndarray:
            t, rungs = self.at_rungs(data), self.design.cuts.rungs
            u = self.estimate(np.concatenate(t), np.tile(rungs, (len(t), 1)))
            return self.design.in_prior(np.nan_to_num(u).reshape(*t.shape[:2], -1))

        return data.once((self, data.member, "estimates"), estimate)

    def for_residuals(self, data: FieldSet) -> np.ndarray:
        """The `estimates` at which the fixed statistics are compared with their expectation."""
        return self.estimates(data)

    def pictures(self, data: FieldSet, cuts: np.ndarray) -> list[np.ndarray]:
        """For each of `cuts` (m, n_probes), the first field's channels as images or curves."""
        geometry = self.design.cuts.geometry
        x = data.fields.tensor(data.rows[:1], geometry.device)
        inputs = (self.network_input(x, cut[None])[0].numpy(force=True) for cut in cuts)
        pairs = zip(inputs, cuts, strict=True)
        return [np.stack([geometry.picture(channel, cut[0]) for channel in g]) for g, cut in pairs]
