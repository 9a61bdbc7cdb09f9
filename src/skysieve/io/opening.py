"""Opening binary files, with errors that name the file."""

import gzip
import shutil
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

from skysieve.errors import InputError

FITS = (".fits", ".fit", ".fts", ".gz")
HDF5 = (".h5", ".hdf5", ".hdf", ".he5")
MAX_OPEN = 128


@contextmanager
def reading(path: Path, *errors: type[Exception]) -> Iterator[None]:
    """Turn a missing or damaged file, and a library's own `errors`, into an InputError."""
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    errors += (OSError, EOFError, zipfile.BadZipFile, zlib.error)
    try:
        yield
    except InputError:
        raise
    except errors as error:
        raise InputError(f"Cannot read {path}, which may be cut short: {error}") from error


@contextmanager
def on_disk(stream: Any) -> Iterator[IO[bytes]]:
    """A temporary copy of a compressed stream. Memory maps of it outlive the context."""
    with stream, tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        copy.seek(0)
        with open(copy.fileno(), "rb", closefd=False) as read_only:
            yield read_only


@contextmanager
def open_fits(path: Path, unpack: bool = False) -> Iterator[Any]:
    """The HDUs of a FITS file. With `unpack`, a `.gz` is memory-mapped from a temporary copy."""
    from astropy.io import fits  # slow to import

    with reading(path, TypeError, ValueError, fits.VerifyError), ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        source: Any = path
        if unpack and path.suffix.lower() == ".gz":
            source = stack.enter_context(on_disk(stack.enter_context(gzip.open(path))))
        yield stack.enter_context(fits.open(source))


def fits_tables(file: Any) -> list[Any]:
    if not (tables := [hdu for hdu in file if hasattr(hdu, "columns")]):
        raise InputError(f"{file.filename()} holds no table.")
    return tables


class KeptOpen:
    """Caches what `opener` gives for the last files used, since opening may mean unpacking."""

    def __init__(self, opener: Callable[..., Any]) -> None:
        self.opener = opener
        self.open = lru_cache(MAX_OPEN)(opener)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker opens the files for itself."""
        return KeptOpen, (self.opener,)
