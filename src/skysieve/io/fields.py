"""Fields, read lazily from a file or taken from memory."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skysieve.devices import HOST
from skysieve.errors import InputError
from skysieve.io.headers import Header, check_polarisation, converted, header_of
from skysieve.io.memory import name_of, open_fields
from skysieve.io.sizes import MASK_TOLERANCE, check_pixel_size
from skysieve.io.views import as_fields, unpacked
from skysieve.progress import track
from skysieve.store.files import BLOCK
from skysieve.streams import stream

BATCH_VALUES = 2**18
"""Values in a batch: few enough that its float64 temporaries stay in the processor's cache."""

# Past these limits, even setting up a geometry could exhaust the memory.
MAX_FIELDS = 10**7
MAX_CHANNELS = 8192
MAX_VALUES = 2**32
MAX_IMAGE = 4096**2

GPU_BATCHES = 64
"""How many of the processor's batches make one on a GPU."""


def is_packed(array: Any, mask: np.ndarray | None) -> bool:
    """Whether `array` holds the unmasked pixels alone, as the FAIR Universe files do."""
    shape = tuple(array.shape or ())
    return mask is not None and shape[-1:] == (mask.sum(),) and shape[-2:] != mask.shape


class Fields:
    """`n` fields of `shape` (channels, ...), over an array that is read a batch at a time.

    They read as 0 outside `mask`, whatever is stored there.
    """

    def __init__(
        self,
        array: Any,
        n: int,
        shape: tuple[int, ...],
        source: str,
        mask: np.ndarray | None = None,
    ) -> None:
        if array.dtype.kind not in "fiub":
            raise InputError(f"{source} holds values of type {array.dtype}, not real numbers.")
        if n * math.prod(shape) == 0:
            raise InputError(f"{source} is empty: its shape is {array.shape}.")
        for what, count, most in (
            ("fields", n, MAX_FIELDS),
            ("channels", shape[0], MAX_CHANNELS),
            ("values in a field", math.prod(shape), MAX_VALUES),
        ):
            if count > most:
                raise InputError(f"{source} has {count:,} {what}; no geometry takes over {most:,}.")
        self.array = array
        self.n = n
        self.shape = shape
        self.source = source
        self.mask = mask
        self.dtype: np.dtype = array.dtype
        self.pixels: np.ndarray | None = None
        """On the sphere, the NEST numbers of the pixels along the last axis."""
        self.noise, self.seed = 0.0, 0
        """The standard deviation of white noise that is added to each value, and its seed."""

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
        if len(axes) == 2 and math.prod(shape[-2:]) > MAX_IMAGE:
            raise InputError(f"{source} has shape {shape}; the limit is 4096² pixels in a map.")
        channels = (1,) if len(shape) == len(axes) + 1 else ()
        return cls(array, shape[0], channels + shape[1:], source)

    @classmethod
    def observed(
        cls,
        fields: Any,
        shape: tuple[int, ...],
        mask: np.ndarray | None = None,
        header: Header | None = None,
    ) -> "Fields":
        """One field or several, from paths or an array, laid out as simulations of `shape` are.

        They are converted to agree with the simulations' `header`.
        """
        if isinstance(fields, Fields):
            array, source = fields.array, fields.source
        else:
            array, source = open_fields(fields), name_of(fields)
        if header is not None:
            array = converted(array, header, source)
            if shape[0] > 1:
                convention = header_of(array).polarisation
                check_polarisation(convention, header.polarisation, source, "the simulations")
        found, packed = tuple(array.shape or ()), is_packed(array, mask)
        one = (shape[0], found[-1]) if packed else shape
        layouts = [one, one[1:]] if shape[0] == 1 else [one]
        wanted = ", ".join(map(str, shape[shape[0] == 1 :]))
        mismatch = f"{source} has shape {found}, but the simulations have (n, {wanted})."
        array = as_fields(array, layouts, mismatch, realisations=packed)
        if packed and mask is not None:
            array = unpacked(array, mask)
        return cls(array, array.shape[0], shape, source, mask)

    def __len__(self) -> int:
        return self.n

    @property
    def header(self) -> Header:
        return header_of(self.array)

    def _stored(self, rows: np.ndarray, dtype: type = np.float64) -> np.ndarray:
        distinct, order = np.unique(rows, return_inverse=True)  # h5py takes only rising rows
        try:
            stored = self.array[distinct]
        except OSError as error:
            raise InputError(f"Cannot read {self.source}: {error}") from error
        with np.errstate(over="ignore", invalid="ignore"):
            x: np.ndarray = np.ascontiguousarray(stored[order], dtype).reshape(-1, *self.shape)
        return x if self.mask is None else np.where(self.mask, x, 0)

    def read(self, rows: np.ndarray) -> np.ndarray:
        """The fields in `rows`, shape (len(rows), *shape), as native float64."""
        x = self._stored(rows)
        for field, row in zip(x, rows, strict=True) if self.noise else ():
            noise = stream(self.seed, "noise", int(row)).normal(0, self.noise, self.shape)
            field += noise if self.mask is None else noise * self.mask
        return x

    def tensor(self, rows: np.ndarray, device: torch.device) -> Tensor:
        """As `read`, on `device`. Single precision is widened only after the transfer."""
        single = self.dtype == np.float32 and not self.noise
        x = self._stored(rows, np.float32) if single else self.read(rows)
        return torch.from_numpy(x).to(device).double()

    @property
    def batch_size(self) -> int:
        return int(min(BLOCK, 2 ** max(0, int(math.log2(BATCH_VALUES / math.prod(self.shape))))))

    def batches(
        self, label: str | None, rows: np.ndarray | None = None, device: torch.device = HOST
    ) -> Iterator[np.ndarray]:
        """Row numbers, a batch at a time, under a progress bar if there is a label."""
        rows = np.arange(self.n) if rows is None else rows
        size = self.batch_size if device == HOST else min(BLOCK, GPU_BATCHES * self.batch_size)
        quiet = label is None or len(rows) < 8 * size
        for start in track(range(0, len(rows), size), label or "", quiet):
            yield rows[start : start + size]

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the digests, which workers do not need and which may be millions."""
        return {key: value for key, value in vars(self).items() if key != "digests"}

    @cached_property
    def digests(self) -> list[bytes]:
        digests: list[bytes] = []
        for rows in self.batches("checking fields"):
            x = self._stored(rows)
            if not np.isfinite(x).all():
                row, channel, *place = np.argwhere(~np.isfinite(x))[0].tolist()
                value = x[row, channel, *place]
                raise InputError(
                    f"{self.source} has {'NaN' if np.isnan(value) else 'an infinite value'} in "
                    f"field {rows[row]}, channel {channel}, at index {place} (counting from 0). "
                    f"Every value {'' if self.mask is None else 'that is not masked '}"
                    "must be finite. What a masked array hides reads as NaN, and so do UNSEEN and "
                    "a header's BAD_DATA or BLANK."
                )
            digests += [hashlib.sha256(field.data).digest()[:16] for field in x]
        return digests

    def verify(self) -> str:
        """Refuse NaN and infinity, naming the place. Returns a digest of the values."""
        layout = repr((self.shape, self.dtype.kind, self.dtype.itemsize, self.noise)).encode()
        return hashlib.sha256(layout + b"".join(self.digests)).hexdigest()


class ReadAhead:
    """Reads the next batch in a thread, while this one is trained on."""

    def __init__(self, fields: Fields, device: torch.device) -> None:
        self.fields = fields
        self.device = device
        self.pool = ThreadPoolExecutor(1)
        self.coming: tuple[np.ndarray, Future[Tensor]] | None = None

    def __call__(self, rows: np.ndarray, following: np.ndarray) -> Tensor:
        if self.coming and np.array_equal(self.coming[0], rows):
            x = self.coming[1].result()
        else:
            x = self.fields.tensor(rows, self.device)
        self.coming = following, self.pool.submit(self.fields.tensor, following, self.device)
        return x


def read_mask(path: Path, pixel_arcmin: float | None = None) -> np.ndarray:
    """A 2-D image that is 1 where the sky is observed, and 0, NaN or BLANK where it is not."""
    array = open_fields(path)
    if len(array.shape) != 2 or array.dtype.kind not in "fiub":
        raise InputError(f"The mask {path} must be a 2-D image, not {array.dtype} {array.shape}.")
    if math.prod(array.shape) > MAX_IMAGE:
        raise InputError(f"The mask {path} has shape {array.shape}; the limit is 4096² pixels.")
    if pixel_arcmin is not None:
        check_pixel_size(header_of(array).sizes, pixel_arcmin, array.shape, MASK_TOLERANCE)
    values = np.asarray(array[np.arange(array.shape[0])])
    if (other := (values != 0) & (values != 1) & ~np.isnan(values)).any():
        place = np.argwhere(other)[0].tolist()
        raise InputError(
            f"The mask {path} is {values[other][0]:g} at {place}. It must be 1 where the sky is "
            "observed and 0 elsewhere."
        )
    return np.ascontiguousarray(values == 1)
