"""Atomic, checksummed files in the formats that a run holds: JSON, `.npy` and safetensors."""

import hashlib
import io
import json
import math
import os
import shutil
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, Self, TypeVar, get_args, get_origin, get_type_hints

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from skysieve.errors import InputError
from skysieve.progress import console

T = TypeVar("T")
BLOCK = 1024
PARTIAL = ".skysieve-partial"
CHECKSUM = "sha256"
SYNC_S = 5.0
_field_types = cache(get_type_hints)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path, which replaces `path` only if the block finishes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}{PARTIAL}")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes(content)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _hashable(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return [value.shape, digest(value.tobytes())]
    return [_hashable(item) for item in value] if isinstance(value, list | tuple) else value


def key_of(value: Any) -> str:
    """A hash of plain values and arrays, nested in lists.

    Stored simulations are found by it, so it must never change, down to the leading 2.
    """
    return digest(to_json([2, _hashable(value)]))


def refuse_existing(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.exists() or path.is_symlink():
            raise InputError(f"{path} exists already. Nothing was changed: choose another name.")


def write_new(files: Mapping[Path, bytes]) -> None:
    refuse_existing(files)
    for path, content in files.items():
        write_bytes(path, content)


def size_in_words(size: float) -> str:
    power = min(int(math.log10(max(size, 1)) // 3), 5)
    return f"{size / 1000**power:.3g} {['B', 'kB', 'MB', 'GB', 'TB', 'PB'][power]}"


def check_disk(path: Path, size: int) -> None:
    free = shutil.disk_usage(next(p for p in (path, *path.resolve().parents) if p.exists())).free
    if size > free:
        raise InputError(f"{path} needs {size_in_words(size)}, and has {size_in_words(free)} free.")


def is_whole(path: Path) -> bool:
    """Whether a stored file is there, as long as its header says, and true to any own checksum."""
    try:
        match path.suffix:
            case ".npy":
                np.lib.format.open_memmap(path, "r")
            case ".safetensors":
                read_tensors(path)
            case ".json":
                json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    return path.exists()


def npy_header(shape: tuple[int, ...], dtype: str) -> bytes:
    header, description = io.BytesIO(), {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, description)
    return header.getvalue()


class RowWriter:
    """Fills an `.npy` file row by row. It gets its name only when whole, and resumes if not.

    It resumes at a multiple of `block`, so that the batches, and their rounding, stay the same.
    """

    def __init__(self, path: Path, shape: tuple[int, ...], dtype: str, block: int = BLOCK) -> None:
        self.path, self.rows, self.dtype = path, shape[0], dtype
        self.growing, self.synced = path.with_suffix(".unfinished"), path.with_suffix(".synced")
        self.header = npy_header(shape, dtype)
        self.row = math.prod(shape[1:]) * np.dtype(dtype).itemsize
        if path.exists() and not is_whole(path):
            console.print(f"{path} was cut short. The rest is made again.", soft_wrap=True)
            write_json(self.synced, self.rows)
            path.replace(self.growing)
        self.done = self.rows if path.exists() else self._safe() // block * block
        check_disk(path, (self.rows - self.done) * self.row)

    def _safe(self) -> int:
        """After a machine's crash a file may end in zeros, so only the synced rows count."""
        try:
            with self.growing.open("rb") as file:
                same = file.read(len(self.header)) == self.header
            stored = (self.growing.stat().st_size - len(self.header)) // self.row
            return min(stored, int(self.synced.read_bytes())) if same else 0
        except (FileNotFoundError, ValueError):
            return 0

    def __enter__(self) -> Self:
        if not self.path.exists():
            write_json(self.synced, self.done)
            if not self.done:
                write_bytes(self.growing, self.header)
            os.truncate(self.growing, len(self.header) + self.done * self.row)
            self.file, self.last = self.growing.open("ab"), time.monotonic()
        return self

    def append(self, rows: np.ndarray) -> None:
        content = rows.astype(self.dtype).tobytes()
        if len(content) != len(rows) * self.row or self.done + len(rows) > self.rows:
            raise ValueError(f"Rows of shape {rows.shape} do not fit {self.path}.")
        self.file.write(content)
        self.done += len(rows)
        if time.monotonic() - self.last > SYNC_S:
            self._sync()

    def _sync(self) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())
        write_json(self.synced, self.done)
        self.last = time.monotonic()

    def __exit__(self, *error: object) -> None:
        if not self.path.exists():
            with self.file:
                self._sync()
        if self.done == self.rows:
            if not self.path.exists():
                self.growing.replace(self.path)
            self.synced.unlink(missing_ok=True)


def plain(value: Any) -> Any:
    """`value` in JSON's own types. Infinity becomes the string "inf", and NaN becomes null."""
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value


def to_json(value: Any) -> bytes:
    return (json.dumps(plain(value), indent=1, allow_nan=False) + "\n").encode()


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, to_json(value))


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is missing or damaged: {error}") from error


def write_tensors(path: Path, tensors: Mapping[str, Tensor | np.ndarray]) -> None:
    # Copies, because safetensors refuses views and tensors that share memory.
    copies = {
        name: torch.as_tensor(value).detach().cpu().clone(memory_format=torch.contiguous_format)
        for name, value in tensors.items()
    }
    write_bytes(path, safetensors.torch.save(copies, {CHECKSUM: _checksum_of(copies)}))


def _checksum_of(tensors: Mapping[str, Tensor]) -> str:
    total = hashlib.sha256()
    for name, x in sorted(tensors.items()):
        total.update(to_json([name, str(x.dtype), list(x.shape)]) + x.numpy().tobytes())
    return total.hexdigest()


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            stated = (file.metadata() or {}).get(CHECKSUM)
        tensors = safetensors.torch.load(path.read_bytes())
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is missing or damaged: {error}") from error
    if stated and stated != _checksum_of(tensors):
        raise InputError(f"{path} is damaged: its values do not match their checksum.")
    return tensors


def write_record(path: Path, record: Any) -> None:
    """Store arrays and plain values that are nested in dataclasses and lists."""
    write_tensors(path, dict(_leaves(record, "")))


def parts(record: Any) -> dict[str, Any]:
    """A dataclass's fields, without what it has cached."""
    return {field.name: getattr(record, field.name) for field in fields(record)}


def _leaves(value: Any, name: str) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(value, np.ndarray):
        yield name, np.array(value, order="C")
    elif isinstance(value, str):
        yield name, np.array(bytearray(value.encode()), np.uint8)
    elif isinstance(value, int | float | np.generic):
        yield name, np.array([value])
    elif value is not None:
        for key, item in enumerate(value) if isinstance(value, list) else parts(value).items():
            yield from _leaves(item, f"{name}/{key}")


def read_record(path: Path, kind: type[T]) -> T:
    """What `write_record` stored. The structure comes from `kind` alone."""
    return record_of(read_tensors(path), kind, path)


def record_of(tensors: Mapping[str, Tensor], kind: type[T], path: Path) -> T:
    """As `read_record`, from the `tensors` that were read from `path`."""
    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    children: dict[str, set[str]] = defaultdict(set)
    for key in arrays:
        while key:
            key, _, child = key.rpartition("/")
            children[key].add(child)

    def build(kind: Any, name: str) -> Any:
        if kind is np.ndarray:
            return arrays[name]
        if kind in (str, int, float, bool):
            return arrays[name].tobytes().decode() if kind is str else kind(arrays[name][0])
        items = children[name]
        if get_origin(kind) is UnionType:  # with None
            return build(get_args(kind)[0], name) if items or name in arrays else None
        if get_origin(kind) is list:
            return [build(get_args(kind)[0], f"{name}/{i}") for i in range(len(items))]
        return kind(**{key: build(t, f"{name}/{key}") for key, t in _field_types(kind).items()})

    try:
        record: T = build(kind, "")
    except KeyError as error:
        raise InputError(f"{path} is damaged: it lacks {error}.") from error
    return record
