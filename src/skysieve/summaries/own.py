"""Users' own statistics and networks. They see cut fields alone, so a cut keeps its promise."""

import copy

import numpy as np
import torch
from torch import Tensor, nn

from skysieve.errors import InputError
from skysieve.geometry import Cuts
from skysieve.io.fields import Fields
from skysieve.simulations.design import Measure, UserParts
from skysieve.summaries.networks import Network, Renormalisation
from skysieve.summaries.preprocessing import FLOAT32_EPS, Preprocessing
from skysieve.summaries.statistics import Family, FixedStatistics, Statistic

MAX_OWN = 1024


def call(measure: Measure, field: np.ndarray) -> np.ndarray:
    values = np.asarray(measure(field.copy()))
    if values.dtype.kind not in "fiub" or not 1 <= values.size <= MAX_OWN:
        raise InputError(
            f"`statistics` must return 1 to {MAX_OWN} real numbers for a field, not {values.size} "
            f"of type {values.dtype}."
        )
    return values.astype(float).ravel()


def statistics_fingerprint(own: UserParts) -> np.ndarray:
    """What the user's statistics make of the example fields. Empty if there are none."""
    values = (call(own.statistics, field) for field in own.examples) if own.statistics else ()
    return np.concatenate([np.empty(0), *values])


def check_same_part(part: str, then: np.ndarray, now: np.ndarray, slack: float = 0.0) -> None:
    """Refuse a function whose fingerprint has changed, by over `slack` of its largest value."""
    tolerance = slack * np.nanmax(np.abs(then), initial=0)
    if then.shape != now.shape or not np.allclose(now, then, 1e-4, tolerance, equal_nan=True):
        raise InputError(f"This `{part}` is not the one that the run was trained with.")


class WithOwnStatistics(FixedStatistics):
    """A geometry's statistics, and then the user's on the field cut at each rung."""

    def __init__(self, builtin: FixedStatistics, cuts: Cuts, own: UserParts) -> None:
        assert own.statistics is not None
        self.builtin, self.cuts, self.measure = builtin, cuts, own.statistics
        self.levels = sorted({*builtin.levels, *cuts.ladder.tolist()})
        self.preprocessing, self.fitting_fields = builtin.preprocessing, builtin.fitting_fields
        self.count = len(call(own.statistics, own.examples[0]))
        channels = tuple(range(cuts.channels))
        labels = [
            Statistic(f"own statistic {i}", Family.OWN, channels, k, (0.0, k))
            for k in cuts.ladder.tolist()
            for i in range(self.count)
        ]
        self.labels, self.gaussianise = [*builtin.labels, *labels], Preprocessing((len(labels),))

    @property
    def transforms(self) -> list[nn.Module]:
        return [*self.builtin.transforms, self.gaussianise]

    def fit(self, fields: Fields, rows: np.ndarray, rng: np.random.Generator) -> None:
        self.builtin.fit(fields, rows, rng)
        device = self.cuts.geometry.device
        parts = [self._own(fields.tensor(r, device)) for r in fields.batches(None, rows)]
        self.gaussianise.fit(torch.cat(parts).numpy(force=True), FLOAT32_EPS)

    def in_field_units(self, values: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return self.builtin.in_field_units(values, columns)

    def _own(self, x: Tensor) -> Tensor:
        geometry, unit, rows = self.cuts.geometry, self.preprocessing.unit, []
        for scale in self.cuts.ladder:
            k = x.new_full(x.shape[:2], scale)
            if scale == np.inf:
                cut = geometry.cut(x, k)
            else:
                # The transform's own rounding error follows the finer modes: round it away.
                cut = geometry.cut(self.preprocessing.rescale(x), k).float() * unit
            for field in torch.where(geometry.kept(k), cut, 0).numpy(force=True):
                rows.append(values := call(self.measure, field))
                if len(values) != self.count or not np.isfinite(values).all():
                    raise InputError(
                        f"`statistics` must return {self.count} finite numbers for every field, "
                        f"but gave {np.isfinite(values).sum()} for one with "
                        f"{self.cuts.describe(scale)}."
                    )
        return geometry.tensor(np.hstack([*np.reshape(rows, (-1, len(x), self.count))]))

    def __call__(self, x: Tensor) -> Tensor:
        own = self.gaussianise(self.gaussianise.rescale(self._own(x)))
        return torch.cat([self.builtin(x), own], dim=1)


@torch.no_grad()
def sample_output(module: nn.Module, cuts: Cuts) -> Tensor:
    """The features (2, m) that `module` gives for a fixed pair of preprocessed fields."""
    g = torch.from_numpy(
        np.random.default_rng(0).normal(size=(cuts.channels, *cuts.geometry.shape))
    ).float()
    shape = (2, *g.shape)
    try:
        out = module(torch.stack([g, -g]))
    except RuntimeError as error:
        raise InputError(f"`network` fails on fields of shape {shape}: {error}") from error
    if not isinstance(out, Tensor) or out.ndim != 2 or len(out) != 2:
        raise InputError(f"`network` must map fields of shape {shape} to (2, n_features).")
    return out


class OwnNetwork(Network):
    """The user's module from g (n, channels, ...) to features (n, m). The cut joins later."""

    batch = 32

    def __init__(self, module: nn.Module, cuts: Cuts) -> None:
        super().__init__()
        self.module = module.eval()
        self.features = sample_output(module, cuts).shape[1]
        self.normalise = Renormalisation(self.features)

    def forward(self, g: Tensor, code: Tensor) -> Tensor:
        features: Tensor = self.normalise(self.module(g))
        return features


def network_fingerprint(network: Network | None, cuts: Cuts) -> np.ndarray:
    """What the user's own network makes of fixed fields. Empty if it is not theirs."""
    if not isinstance(network, OwnNetwork):
        return np.empty(0)
    return sample_output(copy.deepcopy(network.module).cpu(), cuts).double().numpy().ravel()
