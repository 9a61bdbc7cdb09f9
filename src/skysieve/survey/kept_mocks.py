"""A survey's mock observations and twins, which a run draws once and keeps."""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from skysieve.io.fields import Fields
from skysieve.io.views import View
from skysieve.progress import console, track
from skysieve.simulations.copies import DistinctFields
from skysieve.store.files import RowWriter, checksum, is_whole, key_of, read_json, write_json
from skysieve.survey.shards import Mock

MOCKS = "mocks"

Draw = Callable[[], Iterable[Sequence[Mock]]]


class KeptMocks:
    """Mocks (n, sets, channels, pixels), which `draw` gives. `key` is all that they depend on."""

    def __init__(self, name: str, shape: tuple[int, ...], draw: Draw, key: Any) -> None:
        self.name, self.shape, self.draw = name, shape, draw
        self.file = f"{key_of([shape, key])}.npy"
        self._maps: np.ndarray | None = None

    def keep(self, folder: Path) -> np.ndarray:
        """Take them from `folder`, or put them there."""
        path, n = folder / self.file, self.shape[0]
        record = path.with_suffix(".json")
        if is_whole(path) and is_whole(record) and read_json(record) != checksum(path):
            console.print(f"{path} is damaged, and is made again.", soft_wrap=True)
            path.unlink()
        if not is_whole(path):
            record.unlink(missing_ok=True)
            drawn = (np.array([mock.maps for mock in mocks]) for mocks in self.draw())
            each = drawn if self._maps is None else self._maps
            with RowWriter(path, self.shape, "<f4", n) as writer:
                for _, x in zip(track(range(n), f"drawing {self.name}", n < 9), each, strict=True):
                    writer.append(x[None])
        if not is_whole(record):
            write_json(record, checksum(path))
        self._maps = maps = np.load(path, mmap_mode="r")
        return np.asarray(maps)

    @property
    def maps(self) -> np.ndarray:
        """If no folder has been given, from a scratch file: they may be larger than memory."""
        if self._maps is not None:
            return self._maps
        with tempfile.TemporaryDirectory() as scratch:
            return self.keep(Path(scratch))

    def fields(self, which: int) -> Fields:
        n, _, *shape = self.shape
        view = View((n, *shape), np.dtype("<f4"), lambda rows: self.maps[rows, which])
        return DistinctFields(view, n, tuple(shape), f"The mocks of {self.name}")


def keep_all(wanted: Sequence[KeptMocks], run: Path) -> None:
    """And delete those that an edit outdated."""
    for mocks in wanted:
        mocks.keep(run / MOCKS)
    for path in (run / MOCKS).glob("[0-9a-f]" * 16 + ".*"):
        if path.with_suffix(".npy").name not in {mocks.file for mocks in wanted}:
            path.unlink()
