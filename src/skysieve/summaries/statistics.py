"""Fixed statistics: numbers computed once for each field, each with the scale that it needs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from torch import Tensor, nn

from skysieve.geometry import Cuts, Vector
from skysieve.io.fields import Fields
from skysieve.summaries.preprocessing import Preprocessing, resolution

MAX_VECTOR_LEVELS = 16

RAW, GAUSSIANISED = "the field", "the Gaussianised field"
"""What statistics are of. In the code these are x, and g: x after `Preprocessing`."""

Band = tuple[float, float]


class Family(StrEnum):
    """Each gives one test of the verdict."""

    POWER = "band powers"
    CHANNELS = "channel correlations"
    ENTRIES = "entries"
    OWN = "own statistics"
    DIRECTION = "isotropy"
    ONE_POINT = "one-point"
    SHAPE = "non-Gaussian"
    MOMENTS = "moments across channels"
    AGREEMENT = "agreement of fields"


@dataclass(frozen=True)
class Statistic:
    """One statistic. It depends on its `channels` alone, and on nothing finer than `scale`.

    Those of one name and channels form a series, such as a spectrum, over their `band`s.
    """

    name: str
    family: Family
    channels: tuple[int, ...]
    scale: float
    band: Band

    @property
    def is_two_point(self) -> bool:
        """A band of the raw field's spectrum or cross-spectrum, not of a transformed one's."""
        return self.name in ("power", "correlation")


class FixedStatistics(ABC):
    """A geometry's statistics. Values are dimensionless, of order one, and roughly Gaussian."""

    labels: Sequence[Statistic]
    levels: Sequence[float]
    """Rising scales at which the statistics are projected on the parameters."""
    preprocessing: Preprocessing
    fitting_fields: int
    """How many training fields the preprocessing is fitted on."""

    @property
    def transforms(self) -> list[nn.Module]:
        """What `fit` sets, to be saved with the run."""
        return [self.preprocessing]

    def fit(self, fields: Fields, rows: np.ndarray, rng: np.random.Generator) -> None:
        """Fit the preprocessing on the training fields in `rows`."""
        values = [self.alike(fields.read(part), rng) for part in fields.batches(None, rows)]
        self.preprocessing.fit(np.concatenate(values), resolution(fields.dtype))

    def alike(self, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Values of the fields `x`, stacked so that those of one column share a transform."""
        return x

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor:
        """The statistics (n, n_statistics) of raw float64 fields (n, channels, ...)."""

    def in_field_units(self, values: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """`values` (n, m) of the statistics in `columns` (m,), in the units of the raw field.

        For maps these must be two-point. A power becomes the log of the observed field's variance
        in its band, and a correlation has no unit.
        """
        units, offsets = self.preprocessing.unit.numpy(force=True).ravel(), np.zeros(len(columns))
        for i, label in enumerate(self.labels[column] for column in columns):
            if label.family == Family.POWER:
                offsets[i] = 2 * np.log(units[label.channels[0]]) - np.log(self.power_kept(label))
        return values + offsets

    def power_kept(self, label: Statistic) -> float:
        """The share of a band's power that padding and apodisation leave in the statistic."""
        return 1.0

    def needs(self, cuts: Cuts) -> np.ndarray:
        """The least cut (n_statistics, n_probes) under which each statistic may be used."""
        needs = np.zeros((len(self.labels), len(cuts.probes)))
        for row, label in zip(needs, self.labels, strict=True):
            row[cuts.probe_of_channel[list(label.channels)]] = label.scale
        return needs

    def alone(self, cuts: Cuts) -> np.ndarray:
        """Which statistics (n_probes, n_scales, n_statistics) each probe has by itself."""
        needs = self.needs(cuts)
        return np.stack([(needs <= cuts.alone(k)[:, None]).all(2) for k in cuts.ladder], 1)


class VectorStatistics(FixedStatistics):
    """A vector's statistics are its preprocessed entries."""

    def __init__(self, vector: Vector, channels: int, ladder: Sequence[float]) -> None:
        distinct = np.unique(vector.scales)
        thinned = distinct[:: math.ceil(len(distinct) / MAX_VECTOR_LEVELS)]
        ends = distinct[np.searchsorted(distinct, ladder, side="right") - 1]
        self.levels = np.unique([*thinned, *ends, distinct[-1]]).tolist()
        self.preprocessing = Preprocessing((channels, *vector.shape))
        self.fitting_fields = 4000
        self.labels = [
            Statistic("entry", Family.ENTRIES, (c,), float(k), (i, i))
            for c in range(channels)
            for i, k in enumerate(vector.scales)
        ]

    def __call__(self, x: Tensor) -> Tensor:
        g: Tensor = self.preprocessing(self.preprocessing.rescale(x))
        return g.flatten(1)

    def in_field_units(self, values: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return self.preprocessing.raw(values, columns)
