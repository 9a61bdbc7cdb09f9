"""The files of one stage."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from torch import Tensor, nn

from skysieve.errors import InputError
from skysieve.store.files import read_tensors, record_of, write_record, write_tensors

T = TypeVar("T")
CHECKPOINTS = "checkpoints"


@dataclass(frozen=True)
class StageFiles:
    """Reads and writes a stage's results by name. Nothing is pickled."""

    path: Path
    earlier: Callable[[], "StageFiles | None"] = field(default=lambda: None, kw_only=True)
    """Gives the files that this stage has in the run's last model, from which a fit may copy."""

    def _file(self, name: str) -> Path:
        return self.path / f"{name}.safetensors"

    def _tensors(self, name: str) -> dict[str, Tensor]:
        return read_tensors(self._file(name))

    def write(self, name: str, record: Any) -> None:
        """Store an array, or arrays and plain values nested in dataclasses and lists."""
        write_record(self._file(name), record)

    def read(self, name: str, kind: type[T]) -> T:
        """What `write` stored. `kind` is its type, such as `np.ndarray` or `list[MyDataclass]`."""
        return record_of(self._tensors(name), kind, self._file(name))

    def write_weights(self, name: str, module: nn.Module) -> None:
        write_tensors(self._file(name), module.state_dict())

    def read_weights(self, name: str, module: nn.Module) -> None:
        """Fill `module` with what `write_weights` stored."""
        stored = self._tensors(name)
        try:
            module.load_state_dict(stored)
        except RuntimeError as error:
            raise InputError(f"{self._file(name)} does not fit this run's model.") from error

    def table(self, name: str) -> Path:
        """Where to write a large array with a row for each field."""
        return self.path / f"{name}.npy"

    def read_table(self, name: str) -> np.ndarray:
        """That array, mapped into memory."""
        table: np.ndarray = np.load(self.table(name), mmap_mode="r")
        return table

    @property
    def checkpoints(self) -> Path:
        """A folder for what an interrupted fit resumes from. It is deleted when the fit ends."""
        return self.path / CHECKPOINTS
