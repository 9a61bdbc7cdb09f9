"""The work function, pickled for workers. Arrays in files are sent by name, not by content."""

import io
import mmap
import os
import sys
import threading
from collections.abc import Callable
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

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
Sample = Callable[[], np.ndarray]
FileStamp = tuple[Path, int, int]

REMEDY = "Without [cluster], it runs in this process."

_TASK_LOCK = threading.Lock()  # a dask worker may have several threads, which share thread limits


class UnnamedFileError(InputError):
    """An array is mapped from a file that another process could not find."""


def on_one_thread(work: Callable[..., Any]) -> Callable[..., Any]:
    """Limit torch and BLAS to one thread in `work`, since rounding depends on their number."""
    libraries = ThreadpoolController()

    def limited(*arguments: Any) -> Any:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            with libraries.limit(limits=1):
                return work(*arguments)
        finally:
            torch.set_num_threads(threads)

    return limited


def _stamp(path: str | Path) -> FileStamp:
    status = Path(path).stat()
    return Path(path).absolute(), status.st_size, status.st_mtime_ns


def _unchanged(stamp: FileStamp) -> Path:
    if _stamp(stamp[0]) != stamp:
        raise InputError(f"{stamp[0]} changed while it was being read. Run again.")
    return stamp[0]


def _open_mapped(stamp: FileStamp, offset: int, shape: Any, dtype: Any, strides: Any) -> np.ndarray:
    return np.ndarray(shape, dtype, np.memmap(_unchanged(stamp), np.uint8, "r"), offset, strides)


def _open_dataset(stamp: FileStamp, name: str) -> Any:
    return h5py.File(_unchanged(stamp), "r")[name]


def _place_in_file(array: np.ndarray) -> tuple[FileStamp, int] | None:
    """The file that `array` is mapped from and its offset in bytes, or None if it is in memory."""
    whole: Any = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not isinstance(whole.base, mmap.mmap):
        return None
    if not getattr(whole, "filename", None) or whole.mode == "c":
        raise UnnamedFileError(f"A memory-mapped array has no file that workers can open. {REMEDY}")
    return _stamp(whole.filename), whole.offset + array.ctypes.data - whole.ctypes.data


class _ByNamePickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and (place := _place_in_file(value)):
            return _open_mapped, (*place, value.shape, value.dtype, value.strides)
        if isinstance(value, h5py.Dataset):
            return _open_dataset, (_stamp(value.file.filename), value.name)
        if isinstance(value, ducc0.healpix.Healpix_Base):
            return healpix, (value.nside(), value.scheme())
        return super().reducer_override(value)


def pickled(value: Any) -> bytes:
    content = io.BytesIO()
    try:
        _ByNamePickler(content).dump(value)
    except InputError:
        raise
    except Exception as error:  # each object fails in its own way
        raise InputError(f"The work cannot be sent to workers: {error}. {REMEDY}") from error
    return content.getvalue()


@cache
def _versions() -> dict[str, str]:
    libraries = ("numpy", "scipy", "torch", "ducc0", "pyccl")
    return {"skysieve": __version__} | {name: version(name) for name in libraries}


def _agree(found: np.ndarray, expected: np.ndarray) -> bool:
    """Whether they are equal, up to the rounding of another kind of processor."""
    slack = 1e-3 * np.nanmedian(np.abs(expected))
    return found.shape == expected.shape and np.allclose(found, expected, 1e-3, slack, True)


class Payload:
    """`work`, to be called in a worker that has the run's versions and reproduces its `sample`."""

    def __init__(self, work: Work, sample: Sample | None = None) -> None:
        self.content = pickled((work, sample, sample and on_one_thread(sample)()))
        self.versions = _versions()
        self.working_directory = Path.cwd()
        self.script_directory = str(Path(sys.path[0]).absolute())  # for the user's own modules

    @cached_property
    def _work(self) -> Work:
        for name, theirs in _versions().items():
            if theirs != (ours := self.versions[name]):
                raise InputError(f"A worker has {name} {theirs}, and the run has {ours}.")
        os.chdir(self.working_directory)
        if self.script_directory not in sys.path:
            sys.path.append(self.script_directory)
        try:
            work, sample, expected = cloudpickle.loads(self.content)
        except (ImportError, AttributeError) as error:
            raise InputError(f"A worker lacks code that the run has: {error}. {REMEDY}") from error
        if sample and not _agree(on_one_thread(sample)(), expected):
            raise InputError(
                "Your function gives other values in a worker than in the run. Workers import its "
                f"module afresh, and so miss what the script has changed there. {REMEDY}"
            )
        return on_one_thread(work)

    def __call__(self, task: Any) -> Any:
        with _TASK_LOCK:
            return self._work(task)
