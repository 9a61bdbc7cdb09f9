"""Fields, read lazily from `.npy`, `.npz` or HDF5, or taken from memory."""

import hashlib
import math
import re
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np
from numpy.lib import format as npy

from skysieve.errors import InputError, suggest
from skysieve.progress import track
from skysieve.storage import BLOCK

BATCH_VALUES = 2**18
"""Values in a batch: few enough that its float64 temporaries stay in the processor's cache."""

_MEMBER = re.compile(r"(.*?\.(?:npz|h5|hdf5|hdf|he5)):(.+)", re.IGNORECASE)


def open_array(location: str | Path) -> Any:
    """The array in a file, unread. "FILE:NAME" picks one of several in an `.npz` or HDF5 file."""
    path, name = Path(location), None
    if not path.exists() and (match := _MEMBER.fullmatch(str(location))):
        path, name = Path(match[1]), match[2]
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    try:
        match path.suffix.lower():
            case ".npy":
                with path.open("rb") as file:
                    return _map_npy(file)
            case ".npz":
                return _open_npz(path, name)
            case ".h5" | ".hdf5" | ".hdf" | ".he5":
                return _open_hdf5(path, name)
    except InputError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read {path}, which may be cut short: {error}") from error
    raise InputError(f"Cannot read {path}: fields must be in a .npy, .npz, .h5 or .hdf5 file.")


def _choose(path: Path, names: Sequence[str], name: str | None) -> str:
    if name is None and len(names) == 1:
        return names[0]
    if name is None:
        raise InputError(
            f"{path} holds {len(names)} arrays: choose one by writing {path.name}:NAME. "
            + suggest("", names)
        )
    if name.lstrip("/") not in names:
        raise InputError(f"{path} holds no array {name!r}. {suggest(name, names)}")
    return name.lstrip("/")


def _map_npy(file: IO[bytes]) -> np.ndarray:
    """Map the `.npy` data that starts at the file's position."""
    old = npy.read_magic(file) == (1, 0)
    shape, fortran, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
    if dtype.hasobject:
        raise InputError("The file holds pickled Python objects, which are never loaded.")
    return np.memmap(file, dtype, "r", file.tell(), shape, "F" if fortran else "C")


def _open_npz(path: Path, name: str | None) -> np.ndarray:
    with zipfile.ZipFile(path) as archive:
        members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
        member = members[_choose(path, list(members), name)]
        if member.compress_type != zipfile.ZIP_STORED:
            # A deflated stream cannot be read at random, so it is unpacked to disk once.
            with archive.open(member) as source, tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(source, copy)
                copy.seek(0)
                return _map_npy(copy)
    with path.open("rb") as file:
        # The member's local header ends with the lengths of its name and its extra field.
        file.seek(member.header_offset + 26)
        file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
        return _map_npy(file)


def _open_hdf5(path: Path, name: str | None) -> Any:
    file, names = h5py.File(path, "r"), list[str]()
    file.visit_links(lambda n: names.append(n) if isinstance(file.get(n), h5py.Dataset) else None)
    dataset = file[_choose(path, names, name)]
    if dataset.chunks is None or dataset.chunks[0] == 1 or dataset.dtype.hasobject:
        return dataset
    # A chunk that spans many fields would be read again for each one that training draws.
    with file, tempfile.TemporaryFile() as scratch:
        copy = np.memmap(scratch, dataset.dtype, "w+", shape=dataset.shape)
        for chunk in dataset.iter_chunks():
            copy[chunk] = dataset[chunk]
        return copy


class Fields:
    """`n` fields of `shape` (channels, ...), over an array that is read a batch at a time."""

    def __init__(self, array: Any, n: int, shape: tuple[int, ...], source: str) -> None:
        if array.dtype.kind not in "fiub":
            raise InputError(f"{source} holds values of type {array.dtype}, not real numbers.")
        if n * math.prod(shape) == 0:
            raise InputError(f"{source} is empty: its shape is {array.shape}.")
        self.array, self.n, self.shape, self.source = array, n, shape, source
        self.dtype: np.dtype = array.dtype

    @classmethod
    def simulated(cls, array: Any, axes: Sequence[str], source: str) -> "Fields":
        """Fields of shape (n, *axes) or (n, channels, *axes)."""
        shape = tuple(array.shape or ())
        if len(shape) - len(axes) not in (1, 2):
            names = ", ".join(axes)
            raise InputError(
                f"{source} has shape {shape}, but this geometry needs (n, {names}) or "
                f"(n, channels, {names})."
            )
        channels = (1,) if len(shape) == len(axes) + 1 else ()
        return cls(array, shape[0], channels + shape[1:], source)

    @classmethod
    def observed(cls, fields: Any, shape: tuple[int, ...]) -> "Fields":
        """One field or several, from a path or an array, laid out as simulations of `shape` are."""
        if isinstance(fields, Fields):
            return fields
        if isinstance(fields, str | Path):
            array, source = open_array(fields), str(fields)
        else:
            array, source = _in_memory(fields), "The array of fields"
        layouts = [shape, shape[1:]] if shape[0] == 1 else [shape]
        found = tuple(array.shape or ())
        if found[1:] in layouts:
            return cls(array, found[0], shape, source)
        if found in layouts:
            return cls(array[...][None], 1, shape, source)
        wanted = ", ".join(map(str, layouts[-1]))
        raise InputError(f"{source} has shape {found}, but the simulations have (n, {wanted}).")

    def __len__(self) -> int:
        return self.n

    def read(self, rows: np.ndarray) -> np.ndarray:
        """The fields in `rows`, shape (len(rows), *shape), as native float64."""
        distinct, order = np.unique(rows, return_inverse=True)  # h5py takes only rising rows
        try:
            stored = self.array[distinct]
        except OSError as error:
            raise InputError(f"Cannot read {self.source}: {error}") from error
        with np.errstate(over="ignore"):
            return np.ascontiguousarray(stored[order], np.float64).reshape(-1, *self.shape)

    def batches(self, label: str | None, rows: np.ndarray | None = None) -> Iterator[np.ndarray]:
        """Row numbers, a batch at a time, under a progress bar if there is a label."""
        rows = np.arange(self.n) if rows is None else rows
        size = min(BLOCK, 2 ** max(0, int(math.log2(BATCH_VALUES / math.prod(self.shape)))))
        quiet = label is None or len(rows) < 8 * size
        for start in track(range(0, len(rows), size), label or "", quiet):
            yield rows[start : start + size]

    def verify(self) -> str:
        """Refuse NaN and infinity, naming the place. Returns a digest of the values."""
        digest = hashlib.sha256(repr((self.shape, self.dtype.kind, self.dtype.itemsize)).encode())
        for rows in self.batches("checking fields"):
            x = self.read(rows)
            if not np.isfinite(x).all():
                row, channel, *place = np.argwhere(~np.isfinite(x))[0].tolist()
                value = x[row, channel, *place]
                raise InputError(
                    f"{self.source} has {'NaN' if np.isnan(value) else 'an infinite value'} in "
                    f"field {rows[row]}, channel {channel}, at index {place} (counting from 0). "
                    "Every value must be finite."
                )
            digest.update(x.data)
        return digest.hexdigest()


def _in_memory(fields: Any) -> Any:
    if np.ma.is_masked(fields):
        raise InputError("The array of fields has masked values. Every value must be present.")
    try:
        return fields if isinstance(fields, h5py.Dataset) else np.asarray(fields)
    except ValueError as error:
        raise InputError(f"The fields do not form one array: {error}") from error
