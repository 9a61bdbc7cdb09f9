"""Atomic writes of the three formats that a run holds: strict JSON, `.npy` and safetensors."""

import io
import json
import math
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from types import UnionType
from typing import Any, Self, TypeVar, get_args, get_origin, get_type_hints

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from skysieve.errors import InputError

T = TypeVar("T")
BLOCK = 1024
PARTIAL = ".skysieve-partial"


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


def refuse_existing(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.exists() or path.is_symlink():
            raise InputError(f"{path} exists already. Nothing was changed: choose another name.")


def write_new(files: Mapping[Path, bytes]) -> None:
    refuse_existing(files)
    for path, content in files.items():
        write_bytes(path, content)


class RowWriter:
    """Fills an `.npy` file row by row. It gets its name only when whole, and resumes if not."""

    def __init__(self, path: Path, shape: tuple[int, ...], dtype: str) -> None:
        self.path, self.rows, self.dtype = path, shape[0], dtype
        self.growing = path.with_suffix(".unfinished")
        header = io.BytesIO()
        description = {"descr": dtype, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(header, description)
        if not self.growing.exists():
            write_bytes(self.growing, header.getvalue())
        row = math.prod(shape[1:]) * np.dtype(dtype).itemsize
        # Whole blocks only, so that a resumed run has the same batches, and the same rounding.
        self.done = (self.growing.stat().st_size - header.tell()) // row // BLOCK * BLOCK
        os.truncate(self.growing, header.tell() + self.done * row)

    def __enter__(self) -> Self:
        self.file = self.growing.open("ab")
        return self

    def append(self, rows: np.ndarray) -> None:
        self.file.write(rows.astype(self.dtype).tobytes())
        self.done += len(rows)

    def __exit__(self, *error: object) -> None:
        with self.file:
            self.file.flush()
            os.fsync(self.file.fileno())
        if self.done == self.rows:
            self.growing.replace(self.path)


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
    write_bytes(path, safetensors.torch.save(copies))


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load(path.read_bytes())
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is missing or damaged: {error}") from error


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
    """What `write_record` stored. The structure comes from `kind`, never from the file."""
    arrays = {name: tensor.numpy() for name, tensor in read_tensors(path).items()}

    def build(kind: Any, name: str) -> Any:
        if kind is np.ndarray:
            return arrays[name]
        if kind in (str, int, float, bool):
            return arrays[name].tobytes().decode() if kind is str else kind(arrays[name][0])
        items = {key[len(name) :].split("/")[1] for key in arrays if key.startswith(name + "/")}
        if get_origin(kind) is UnionType:  # with None
            return build(get_args(kind)[0], name) if items or name in arrays else None
        if get_origin(kind) is list:
            return [build(get_args(kind)[0], f"{name}/{i}") for i in range(len(items))]
        return kind(**{key: build(t, f"{name}/{key}") for key, t in get_type_hints(kind).items()})

    try:
        record: T = build(kind, "")
    except KeyError as error:
        raise InputError(f"{path} is damaged: it lacks {error}.") from error
    return record
