"""How the fixed statistics respond to the bank of synthetic faults."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skysieve.geometry import Vector
from skysieve.io.fields import Fields
from skysieve.progress import track
from skysieve.simulations.grouped import place_in_group
from skysieve.stage import Job, Notes, Stage
from skysieve.store.stage_files import StageFiles
from skysieve.streams import stream
from skysieve.summaries.statistics_stage import Statistics
from skysieve.systematics.synthetic import changes

MIN_FIELDS, MAX_FIELDS, FIELDS_PER_PROBE = 8, 64, 32
"""One in `FIELDS_PER_PROBE` training fields gets every fault, within these limits."""


def commonest_value(fields: Fields, rows: np.ndarray) -> tuple[float, float]:
    """The value that fills most of any one channel of these fields, and the share that it fills."""
    found = []
    for x in (channel for row in rows for channel in fields.read(row[None])[0]):
        values, counts = np.unique(x if fields.mask is None else x[fields.mask], return_counts=True)
        found.append((float(values[counts.argmax()]), float(counts.max() / counts.sum())))
    return max(found, key=lambda pair: pair[1])


class FaultResponses(Stage):
    """The statistics of some training fields as they are, and with each fault in each probe."""

    name = "responses"
    clean: np.ndarray
    """(n, p)."""
    faulty: np.ndarray
    """(n_kinds, n_faults, n, p). A kind is the raw or the Gaussianised field of one probe."""
    filled: float
    """The largest share of one of those fields that a single value fills."""

    version = 2

    def __init__(self, statistics: Statistics) -> None:
        super().__init__(statistics.design, statistics)
        self.statistics = statistics

    def is_needed(self, job: Job) -> bool:
        scales = self.design.cuts.geometry.scale_range
        return scales is not None and scales[0] < scales[1]

    def settings(self, job: Job) -> list[Any]:
        return [self.design.cuts.probe_of_channel]

    def _changes(self, x: Tensor, rng: np.random.Generator) -> Iterator[Tensor]:
        """Those of the raw fields, and then those that act on the Gaussianised ones."""
        geometry, transform = self.design.cuts.geometry, self.statistics.fixed.preprocessing
        yield from changes(geometry, x, rng)
        uncut = transform.rescale(geometry.cut(x, x.new_full(x.shape[:2], torch.inf)))
        g = transform(uncut)
        # A vector's g is 0 on average, so it is shifted where a map's is scaled.
        for change in changes(geometry, g**0 if isinstance(geometry, Vector) else g, rng):
            yield (transform.inverse(g + change) - uncut) * transform.unit

    def fit(self, job: Job, files: StageFiles) -> Notes:
        cuts, statistics, fields = self.design.cuts, self.statistics, job.simulations.fields
        geometry, training = cuts.geometry, job.simulations.split.training
        rng, probes = stream(self.design.seed, "synthetic faults"), range(len(cuts.probes))
        n = np.clip(len(training) // FIELDS_PER_PROBE // len(probes), MIN_FIELDS, MAX_FIELDS)
        order = rng.permutation(training)
        in_turn = np.argsort(place_in_group(job.simulations.fold[order]), kind="stable")
        rows, parts = np.sort(order[in_turn[:n]]), []
        shape = (-1, *[1] * len(geometry.shape))
        inside = [geometry.tensor((cuts.probe_of_channel == p).reshape(shape)) for p in probes]
        for part in track(list(fields.batches(None, rows)), "measuring synthetic faults"):
            x = fields.tensor(part, geometry.device)
            each = [
                [statistics.measure(x + d * on) for on in inside] for d in self._changes(x, rng)
            ]
            parts.append(np.array(each, np.float32).swapaxes(0, 1))
        faulty = np.concatenate(parts, 2)
        files.write("clean", statistics.of_simulations(rows))
        files.write("faulty", faulty.reshape(2 * len(probes), -1, *faulty.shape[2:]))
        return {"filled": commonest_value(fields, rows)[1], "folds": job.simulations.fold[rows]}

    def without(self, fold: int | None) -> tuple[np.ndarray, np.ndarray]:
        """`clean` and `faulty`, for the fields of the other folds."""
        kept = np.array(self.notes["folds"]) != fold
        return self.clean[kept], self.faulty[:, :, kept]

    def load(self, files: StageFiles) -> None:
        self.clean, self.faulty = (files.read(name, np.ndarray) for name in ("clean", "faulty"))
        self.filled = self.notes["filled"]
