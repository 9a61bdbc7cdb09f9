"""A folder of simulated signal, from which mocks are drawn."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from skysieve.errors import InputError
from skysieve.parameters.priors import Marginal
from skysieve.store.files import read_record
from skysieve.store.folder import MANIFEST, OutputFolder
from skysieve.streams import stream
from skysieve.survey.files import read_shard
from skysieve.survey.mocks import Expectation, Signal
from skysieve.survey.priors import ASTROPHYSICS, SHEAR_BIAS, Parameters
from skysieve.survey.survey import Survey

SURVEY = "survey.safetensors"


class ShardFolder(OutputFolder):
    kind = "simulate"

    def shard(self, number: int, sky: int) -> Path:
        return self.path / "shards" / f"{number:06d}" / f"{sky:04d}.h5"


@dataclass(frozen=True)
class Mock:
    maps: np.ndarray
    """(n_sources + n_lenses, n_pixels) the convergence and then the counts, on the footprint."""
    parameters: dict[str, float]
    origin: tuple[int, int]
    """Its sky, and its cut-out of that."""


class Shards:
    """What `skysieve simulate` stored. Its items are cut-outs, by cosmology and then by sky."""

    def __init__(self, path: str | Path) -> None:
        if not (Path(path) / MANIFEST).is_file():
            raise InputError(f"{path} does not hold the output of `skysieve simulate`.")
        self._folder = ShardFolder(Path(path))
        manifest = self._folder.manifest
        if not manifest.get("finished"):
            raise InputError(f"{path} is not finished. Run `skysieve simulate` again to resume.")
        self.survey = read_record(Path(path) / SURVEY, Survey)
        self._numbers, self._skies, self._seed = (manifest[k] for k in ("numbers", "skies", "seed"))
        marginals = {name: Marginal(*m) for name, m in manifest["marginals"].items()}
        self._parameters = Parameters(manifest["fiducial"], marginals, manifest["hidden"])
        self._cutouts = len(self.survey.footprint.symmetries)

    def __len__(self) -> int:
        return len(self._numbers) * self._skies * self._cutouts

    @property
    def cosmologies(self) -> np.ndarray:
        """The number (len(self),) of each item's cosmology. Split by these, never by item."""
        return np.repeat(self._numbers, self._skies * self._cutouts)

    def _place(self, i: int) -> tuple[int, int, int]:
        if not 0 <= i < len(self):
            raise InputError(f"There is no item {i}: they run from 0 to {len(self) - 1}.")
        row, sky, cutout = np.unravel_index(i, (len(self._numbers), self._skies, self._cutouts))
        return self._numbers[row], int(sky), int(cutout)

    def signal(self, i: int) -> tuple[Signal, dict[str, float]]:
        """An item's components, and its point of the design, with the fiducial shear bias."""
        number, sky, cutout = self._place(i)
        signal, recipe = read_shard(self._folder.shard(number, sky), cutout)
        rng = stream(self._seed, "hypercube", number)
        design = self._parameters.hypercube(self._skies * self._cutouts, rng)
        point = self._parameters.fiducial | recipe["point"] | design[sky * self._cutouts + cutout]
        return signal, point

    def draw(
        self,
        i: int,
        rng: np.random.Generator,
        fresh: bool = False,
        changes: Mapping[str, float] | None = None,
    ) -> Mock:
        """An item with new noise and shear bias and, if `fresh`, new alignment and galaxy bias."""
        (signal, point), parameters, changes = self.signal(i), self._parameters, dict(changes or {})
        parameters.check(changes)
        if stored := [name for name in changes if not name.startswith(ASTROPHYSICS + SHEAR_BIAS)]:
            raise InputError(f"{stored[0]} is built into the stored signal.")
        point |= parameters.draw(SHEAR_BIAS + (ASTROPHYSICS if fresh else ()), rng) | changes
        maps = Expectation.of(signal, self.survey, point).draw(rng)
        return Mock(maps, parameters.shown(point), self._place(i)[1:])
