"""A pass's work, packed for other processes. Files travel by name, and never by content."""

import io
import mmap
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from importlib.metadata import version
from pathlib import Path
from types import MethodType
from typing import Any, Self

import cloudpickle
import ducc0
import h5py
import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from skysieve import __version__
from skysieve.errors import InputError
from skysieve.geometry.harmonics import healpix

Work = Callable[[Any], Any]
Proof = Callable[[], np.ndarray]

LIBRARIES = ("numpy", "scipy", "torch", "ducc0", "pyccl")
ALONE = "Without [cluster], it runs in this process."

_CACHED = type(lru_cache(1)(id))
_ONE_AT_A_TIME = threading.Lock()
"""A worker may have several threads, but the libraries' thread counts belong to its process."""


class UnnamedFileError(InputError):
    """An array is mapped from a file that another process could not find."""


def on_one_thread(work: Work) -> Work:
    """A sum's rounding follows the number of threads, so every task gets the same."""
    libraries = ThreadpoolController()

    def limited(task: Any) -> Any:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            with libraries.limit(limits=1):
                return work(task)
        finally:
            torch.set_num_threads(threads)

    return limited


def _state(path: str) -> tuple[str, int, int]:
    found = Path(path).stat()
    return str(Path(path).absolute()), found.st_size, found.st_mtime_ns


def _unchanged(state: tuple[str, int, int]) -> str:
    if _state(state[0]) != state:
        raise InputError(f"{state[0]} changed while it was being read. Run again.")
    return state[0]


def _mapped(state: Any, start: int, shape: Any, dtype: np.dtype, strides: Any) -> np.ndarray:
    return np.ndarray(shape, dtype, np.memmap(_unchanged(state), np.uint8, "r"), start, strides)


def _dataset(state: Any, name: str) -> Any:
    return h5py.File(_unchanged(state), "r")[name]


def _cached(method: MethodType, size: int | None) -> Any:
    return lru_cache(size)(method)


def _place(array: np.ndarray) -> tuple[Any, int] | None:
    """The file that `array` is mapped from, and where it starts there. None if it is in memory."""
    whole: Any = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not isinstance(whole.base, mmap.mmap):
        return None
    if not getattr(whole, "filename", None) or whole.mode == "c":
        raise UnnamedFileError(f"A memory-mapped array has no file that workers can open. {ALONE}")
    return _state(whole.filename), whole.offset + array.ctypes.data - whole.ctypes.data


class _Packer(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and (place := _place(value)):
            return _mapped, (*place, value.shape, value.dtype, value.strides)
        if isinstance(value, h5py.Dataset):
            return _dataset, (_state(value.file.filename), value.name)
        if isinstance(value, ducc0.healpix.Healpix_Base):
            return healpix, (value.nside(), value.scheme())
        if isinstance(value, _CACHED) and isinstance(value.__wrapped__, MethodType):
            return _cached, (value.__wrapped__, value.cache_info().maxsize)
        return super().reducer_override(value)


def packed(value: Any) -> bytes:
    content = io.BytesIO()
    try:
        _Packer(content).dump(value)
    except InputError:
        raise
    except Exception as error:  # each object fails in its own way
        raise InputError(f"The work cannot be sent to workers: {error}. {ALONE}") from error
    return content.getvalue()


@cache
def _versions() -> dict[str, str]:
    return {"skysieve": __version__} | {name: version(name) for name in LIBRARIES}


def _agree(found: np.ndarray, expected: np.ndarray) -> bool:
    """Up to the rounding that another kind of processor may bring."""
    slack = 1e-3 * np.nanmedian(np.abs(expected))
    return found.shape == expected.shape and np.allclose(found, expected, 1e-3, slack, True)


@dataclass
class Parcel:
    """Each worker gets one, and calls it with its tasks."""

    content: bytes
    versions: dict[str, str]
    folder: Path
    """The run's working directory, which relative paths start from."""
    scripts: Path
    """Where the run finds the user's own modules."""

    @classmethod
    def of(cls, work: Work, proof: Proof | None = None) -> Self:
        """A worker is used only if `proof` gives there what it gives here."""
        expected = proof and on_one_thread(lambda _: proof())(None)
        content = packed((work, proof, expected))
        return cls(content, _versions(), Path.cwd(), Path(sys.path[0]).absolute())

    @cached_property
    def _work(self) -> Work:
        for name, theirs in _versions().items():
            if theirs != (ours := self.versions[name]):
                raise InputError(f"A worker has {name} {theirs}, and the run has {ours}.")
        os.chdir(self.folder)
        sys.path += [str(self.scripts)] * (str(self.scripts) not in sys.path)
        try:
            work, proof, expected = cloudpickle.loads(self.content)
        except (ImportError, AttributeError) as error:
            raise InputError(f"A worker lacks code that the run has: {error}. {ALONE}") from error
        if proof and not _agree(on_one_thread(lambda _: proof())(None), expected):
            raise InputError(
                "Your function gives other values in a worker than in the run. Workers import its "
                f"module afresh, and so miss what the script has changed there. {ALONE}"
            )
        return on_one_thread(work)

    def __call__(self, task: Any) -> Any:
        with _ONE_AT_A_TIME:
            return self._work(task)
