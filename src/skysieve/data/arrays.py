"""Arrays in `.npy`, `.npz`, HDF5 and FITS files, opened without reading them."""

import re
import shutil
import struct
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np
from numpy.lib import format as npy

from skysieve.data.views import View
from skysieve.errors import InputError, suggest
from skysieve.storage import check_disk

_MEMBER = re.compile(r"(.*?\.(?:npz|h5|hdf5|hdf|he5|fits|fit|fts|gz)):(.+)", re.IGNORECASE)


def open_array(location: str | Path) -> Any:
    """The array in a file, unread.

    "FILE:NAME" picks one of several in a file, and a * in the file's name stacks one from each
    file that matches.
    """
    path, name = Path(location), None
    if not path.exists() and (match := _MEMBER.fullmatch(str(location))):
        path, name = Path(match[1]), match[2]
    if "*" in path.name and not path.exists():
        return _open_many(path, name)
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
            case ".fits" | ".fit" | ".fts" | ".gz":
                return _open_fits(path, name)
    except InputError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read {path}, which may be cut short: {error}") from error
    raise InputError(f"Cannot read {path}: fields must be in a .npy, .npz, HDF5 or FITS file.")


def _ordered(paths: Sequence[Path], number: str) -> list[Path]:
    def key(path: Path) -> list[float | str]:
        parts = re.split(f"({number})", path.name)
        return [float(part) if i % 2 else part for i, part in enumerate(parts)]

    return sorted(sorted(paths), key=key)


def files_of(pattern: Path, any_order: bool = False) -> list[Path]:
    """The file, or those that a * in its name matches: map9 comes before map10.

    Names such as z0.5 and z0.25 have two orders, and are refused unless `any_order` will do.
    """
    if pattern.exists() or "*" not in pattern.name:
        return [pattern]
    found = [path for path in pattern.parent.glob(pattern.name) if not path.name.startswith(".")]
    paths, as_decimals = (_ordered(found, number) for number in (r"\d+", r"-?\d+\.\d+|\d+"))
    if paths != as_decimals and not any_order:
        raise InputError(
            f"The order of {pattern} depends on whether its names hold decimal numbers. Number the "
            "files 0, 1, 2, ... in the order of the table's rows, or of the bins."
        )
    if not paths:
        raise InputError(f"No file matches {pattern}.")
    return paths


def _open_many(pattern: Path, name: str | None) -> View:
    places = [f"{path}:{name}" if name else path for path in files_of(pattern)]
    first = open_array(places[0])
    one = first.shape  # `read` is sent to workers, and must hold no array

    def read(place: str | Path) -> np.ndarray:
        array = open_array(place)
        if array.shape != one:
            raise InputError(f"{place} has shape {array.shape}, but {places[0]} has {one}.")
        return np.array(array)

    shape = (len(places), *one)
    return View(shape, first.dtype, lambda rows: np.stack([read(places[i]) for i in rows]))


def _open_fits(path: Path, name: str | None) -> np.ndarray:
    from astropy.io import fits  # slow to import

    with warnings.catch_warnings(action="ignore"), fits.open(path) as file:
        images = [(i, hdu) for i, hdu in enumerate(file) if hdu.is_image and hdu.shape]
        if not images:
            raise InputError(f"{path} holds no image.")
        names = [hdu.name for _, hdu in images]
        named = {h.name if names.count(h.name) == 1 and h.name else str(i): h for i, h in images}
        try:
            image: np.ndarray = named[_choose(path, list(named), name and name.upper())].data
        except TypeError as error:  # astropy's word for a file that is shorter than its header says
            raise OSError(error) from error
        return image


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
    check_disk(Path(tempfile.gettempdir()), dataset.nbytes)  # a full disk would be a bus error
    with file, tempfile.TemporaryFile() as scratch:
        copy = np.memmap(scratch, dataset.dtype, "w+", shape=dataset.shape)
        for chunk in dataset.iter_chunks():
            copy[chunk] = dataset[chunk]
        return copy
