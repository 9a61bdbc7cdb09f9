"""Arrays in `.npy`, `.npz`, HDF5 and FITS files, opened without reading them."""

import re
import struct
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import IO, Any

import h5py
import numpy as np
from numpy.lib import format as npy

from skysieve.errors import InputError, suggest
from skysieve.io.headers import (
    Header,
    check_polarisation,
    converted,
    described,
    header_of,
    missing_values,
)
from skysieve.io.images import data_vector, image_of, is_covariance, two_point_tables
from skysieve.io.opening import FITS, HDF5, KeptOpen, on_disk, open_fits, reading
from skysieve.store.files import check_disk

_MEMBER = re.compile(r"(.*?\.(?:npz|h5|hdf5|hdf|he5|fits|fit|fts|gz)):(.+)", re.IGNORECASE)


def open_array(location: str | Path | Sequence[str | Path]) -> Any:
    """The array in a file, unread, with whatever its header states.

    "FILE:NAME" picks one of several in a file. A * in the path, or a list of paths, gives a
    `Stack` of the files.
    """
    if not isinstance(location, str | PathLike):
        return Stack([place for one in location for place in _places(one)])
    path, name = split_location(location)
    return Stack(_places(location)) if _is_pattern(path) else _open_file(path, name)


def split_location(location: str | Path) -> tuple[Path, str | None]:
    """The path and the name of "FILE:NAME". A plain path has no name."""
    match = None if Path(location).exists() else _MEMBER.fullmatch(str(location))
    return (Path(match[1]), match[2]) if match else (Path(location), None)


def _places(location: str | Path) -> list[tuple[Path, str | None]]:
    pattern, name = split_location(location)
    return [(path, name) for path in files_of(pattern)]


def _is_pattern(path: Path) -> bool:
    return "*" in str(path) and not path.exists()


def _open_file(path: Path, name: str | None) -> Any:
    suffix = path.suffix.lower()
    with reading(path, ValueError):
        if suffix == ".npy":
            with path.open("rb") as file:
                return _map_npy(file)
        if suffix == ".npz":
            return _open_npz(path, name)
        if suffix in HDF5:
            return _open_hdf5(path, name)
        if suffix in FITS:
            with open_fits(path, unpack=True) as hdus:
                return _fits_array(path, hdus, name and name.upper())
    raise InputError(f"Cannot read {path}: fields must be in a .npy, .npz, HDF5 or FITS file.")


def _ordered(paths: Sequence[Path], number: str) -> list[Path]:
    def key(path: Path) -> list[float | str]:
        parts = re.split(f"({number})", path.as_posix())
        return [float(part) if i % 2 else part for i, part in enumerate(parts)]

    return sorted(sorted(paths), key=key)


def files_of(pattern: Path, any_order: bool = False) -> list[Path]:
    """The file, or those that a * in its name or its folders matches: map9 comes before map10.

    Names such as z0.5 and z0.25 have two orders, and are refused unless `any_order` will do.
    """
    if not _is_pattern(pattern):
        return [pattern]
    root = next(folder for folder in pattern.parents if folder.exists())
    found = [
        path
        for path in root.glob(str(pattern.relative_to(root)))
        if not any(re.match(r"\.[^.]", part) for part in path.relative_to(root).parts)  # hidden
    ]
    paths, as_decimals = (_ordered(found, number) for number in (r"\d+", r"-?\d+\.\d+|\d+"))
    if paths != as_decimals and not any_order:
        raise InputError(
            f"The order of {pattern} depends on whether its names hold decimal numbers. Number the "
            "files 0, 1, 2, ... in the order of the table's rows, or of the bins."
        )
    if not paths:
        raise InputError(f"No file matches {pattern}.")
    return paths


class Stack:
    """The arrays of several files as one, in the first unit that any of them states.

    Arrays of one shape are stacked along a new axis. Those that differ in their first axis hold
    different numbers of fields, and are joined along it.
    """

    def __init__(self, places: Sequence[tuple[Path, str | None]]) -> None:
        self.places = places
        self.header = Header()
        self._files = KeptOpen(_open_file)
        self.shapes: list[tuple[int, ...]] = []
        dtypes = []
        for path, name in places:  # one at a time, since a process may open only so many
            array = _open_file(path, name)
            self._merge_header(header_of(array), path)
            array = converted(array, self.header, path, "the files before it")
            self.shapes.append(tuple(array.shape or ()))
            dtypes.append(array.dtype)
        unusable = [dtype for dtype in dtypes if dtype.kind not in "fiub"]
        self.dtype: np.dtype = (unusable or dtypes)[0]
        longest = max(self.shapes, key=len)
        self.row_shape = longest[1:] if len(set(self.shapes)) > 1 and longest[1:] else longest
        counts = [self._count(i, self.shapes.index(longest)) for i in range(len(places))]
        self.starts = np.cumsum([0, *counts])
        self.shape = (sum(counts), *self.row_shape)
        self.header = replace(self.header, per_file=counts)

    def _merge_header(self, found: Header, path: Path) -> None:
        """Add what one more file states to the header."""
        known = self.header
        check_polarisation(found.polarisation, known.polarisation, path, "the files before it")
        for key in ("ordering", "coordinates"):
            ours, theirs = getattr(found, key), getattr(known, key)
            if ours and theirs and ours != theirs:
                raise InputError(f"{path} has the {key} {ours}, and files before it {theirs}.")
        first = {key: getattr(known, key) or value for key, value in vars(found).items()}
        sizes = tuple(dict.fromkeys([*known.sizes, *found.sizes]))
        self.header = replace(Header(**first), sizes=sizes)

    def _count(self, i: int, model: int) -> int:
        """The number of fields in file `i`, which must be shaped as those in file `model`."""
        if (shape := self.shapes[i]) == self.row_shape:
            return 1
        if shape[1:] != self.row_shape or not shape[0]:
            raise InputError(
                f"{self.places[i][0]} has shape {shape}, but {self.places[model][0]} has "
                f"{self.shapes[model]}."
            )
        return shape[0]

    def __getitem__(self, index: Any) -> np.ndarray:
        """By an array of rows, or by a tuple of whole numbers."""
        if not isinstance(index, tuple):
            return np.stack([self[(row,)] for row in index])
        row, *within = index
        i = int(np.searchsorted(self.starts, row, "right")) - 1
        if self.shapes[i] != self.row_shape:
            within = [row - self.starts[i], *within]
        path, name = self.places[i]
        opener = self._files.open if within else _open_file  # only files of many fields stay open
        array = converted(opener(path, name), self.header, path)
        return np.array(array[tuple(within)] if within else array)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[np.arange(self.shape[0])], dtype)

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))


def _fits_array(path: Path, file: Any, name: str | None) -> Any:
    if name is None and (tables := two_point_tables(path, file)):
        return data_vector(path, tables)
    arrays = [
        (i, hdu)
        for i, hdu in enumerate(file)
        if (hdu.shape if hdu.is_image else hdu.header.get("2PTDATA")) and not is_covariance(hdu)
    ]
    covariances = [hdu.name.upper() for hdu in file if is_covariance(hdu)]
    if covariances and (name in covariances or not arrays):
        raise InputError(f"The image {covariances[0]} of {path} is a covariance, not fields.")
    if not arrays:
        raise InputError(f"{path} holds no image.")
    names = [hdu.name.upper() for _, hdu in arrays]
    named = {
        key if key and names.count(key) == 1 else str(i): hdu
        for key, (i, hdu) in zip(names, arrays, strict=True)
    }
    hdu = named[_choose(path, list(named), name)]
    return image_of(path, file, hdu) if hdu.is_image else data_vector(path, [hdu])


def _with_keywords(array: Any, keywords: Mapping[str, Any], source: object) -> Any:
    cards: dict[str, Any] = {}
    for key, value in keywords.items():
        items = np.ravel(value).tolist()
        items = [x.decode(errors="replace") if isinstance(x, bytes) else x for x in items]
        cards[key.upper()] = items[0] if len(items) == 1 else items
    return described(array, Header.of(cards, source), missing_values(cards))


def with_attributes(dataset: h5py.Dataset, array: Any = None) -> Any:
    """`dataset`, or a copy of it in `array`, with its attributes and those of its groups."""
    file, folders = dataset.file, PurePosixPath(dataset.name or "/").parents
    holders = [file.get("Header"), *(file.get(str(name)) for name in reversed(folders)), dataset]
    keywords = {k: v for one in holders if one is not None for k, v in one.attrs.items()}
    return _with_keywords(dataset if array is None else array, keywords, file.filename)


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


def read_npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape, Fortran order and dtype of the `.npy` data at the file's position."""
    old = npy.read_magic(file) == (1, 0)
    return (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)


def _map_npy(file: IO[bytes]) -> np.ndarray:
    shape, fortran, dtype = read_npy_header(file)
    if dtype.hasobject:
        raise InputError("The file holds pickled Python objects, which are never loaded.")
    return np.memmap(file, dtype, "r", file.tell(), shape, "F" if fortran else "C")


def _open_npz(path: Path, name: str | None) -> Any:
    """Single numbers and words that are saved beside the array are its header."""
    with zipfile.ZipFile(path) as archive:
        members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
        array = _map_member(path, archive, members[_choose(path, list(members), name)])
        keywords = {}
        for key, member in members.items():
            if member.file_size < 256:
                with suppress(ValueError, MemoryError), archive.open(member) as file:
                    keywords[key] = npy.read_array(file, allow_pickle=False)
    return _with_keywords(array, {key: x for key, x in keywords.items() if not x.ndim}, path)


def _map_member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    if member.compress_type != zipfile.ZIP_STORED:
        # A deflated stream cannot be read at random, so it is unpacked to disk once.
        with on_disk(archive.open(member)) as copy:
            return _map_npy(copy)
    with path.open("rb") as file:
        # numpy.load cannot memory-map a member. Its data follow its local header, which ends with
        # the lengths of its name and its extra field.
        file.seek(member.header_offset + 26)
        file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
        return _map_npy(file)


def _open_hdf5(path: Path, name: str | None) -> Any:
    file, names = h5py.File(path, "r"), list[str]()
    file.visit_links(lambda n: names.append(n) if isinstance(file.get(n), h5py.Dataset) else None)
    dataset = file[_choose(path, names, name)]
    if dataset.chunks is None or dataset.chunks[0] == 1 or dataset.dtype.hasobject:
        return with_attributes(dataset)
    # A chunk that spans many fields would be read again for each one that training draws.
    check_disk(Path(tempfile.gettempdir()), dataset.nbytes)  # a full disk would be a bus error
    with file, tempfile.TemporaryFile() as scratch:
        copy = np.memmap(scratch, dataset.dtype, "w+", shape=dataset.shape)
        for chunk in dataset.iter_chunks():
            copy[chunk] = dataset[chunk]
        return with_attributes(dataset, copy)
