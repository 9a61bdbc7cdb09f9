"""A survey's mock observations, which a run draws once and keeps."""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from skysieve.io.fields import Fields
from skysieve.io.views import View
from skysieve.progress import track
from skysieve.simulations.copies import DistinctFields
from skysieve.store.files import RowWriter, key_of
from skysieve.store.run_folder import RunFolder
from skysieve.survey.mocks import Mock

MOCKS = "mocks"

Draw = Callable[[], Iterable[Sequence[Mock]]]


class KeptMocks:
    """Mocks (n, sets, channels, pixels) from `draw`, cached under `key` as a run's stages are."""

    def __init__(self, name: str, shape: tuple[int, ...], draw: Draw, key: Any) -> None:
        self.name, self.shape, self.draw = name, shape, draw
        self.key = key_of([shape, key])
        self._maps: np.ndarray | None = None

    def keep(self, folder: RunFolder) -> np.ndarray:
        """Load the mocks from `folder`, after storing them if they are missing or damaged."""
        path = folder.path / MOCKS / self.key / "maps.npy"
        n = self.shape[0]
        if folder.needs_work(path.parent, []):
            drawn = (np.array([mock.maps for mock in mocks]) for mocks in self.draw())
            each = drawn if self._maps is None else self._maps
            shutil.rmtree(path.parent, ignore_errors=True)  # `draw` cannot resume half-way
            with RowWriter(path, self.shape, "<f4", n) as writer:
                for _, x in zip(track(range(n), f"drawing {self.name}", n < 9), each, strict=True):
                    writer.append(x[None])
            folder.finish(path.parent, 1)
        self._maps = maps = np.load(path, mmap_mode="r")
        return np.asarray(maps)

    @property
    def maps(self) -> np.ndarray:
        """The mocks, mapped from disk. Before `keep` is called, a scratch file holds them."""
        if self._maps is not None:
            return self._maps
        with tempfile.TemporaryDirectory() as scratch:
            return self.keep(RunFolder(Path(scratch)))

    def fields(self, which: int) -> Fields:
        n, _, *shape = self.shape
        view = View((n, *shape), np.dtype("<f4"), lambda rows: self.maps[rows, which])
        return DistinctFields(view, n, tuple(shape), f"The mocks of {self.name}")


def keep_all(wanted: Sequence[KeptMocks], folder: RunFolder) -> None:
    """Store the `wanted` mocks in a run, and delete those that an edit outdated."""
    for mocks in wanted:
        mocks.keep(folder)
    for path in (folder.path / MOCKS).glob("[0-9a-f]" * 16 + "*"):
        if path.is_file():
            path.unlink()
        elif path.name not in {mocks.key for mocks in wanted}:
            shutil.rmtree(path)
