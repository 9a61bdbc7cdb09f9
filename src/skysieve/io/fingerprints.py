"""Recognise a field that was seen before, even with another mask or a few values changed."""

from collections.abc import Iterator, Mapping
from typing import TypedDict

import numpy as np

from skysieve.io.fields import Fields
from skysieve.store.files import digest
from skysieve.streams import stream

SAMPLED = 64
"""The number of values in a field's sample."""

MIN_COMPARED = 8
MIN_EQUAL = 0.75
"""Two fields match if both have that many of the sampled values, and that share of them agree."""


class PixelSample(TypedDict):
    """Some of a field's values, as hashes that are too short to give them away."""

    channels: list[int]
    pixels: list[int]
    hashes: list[int]
    counts: bool
    """Whether the values are whole numbers. Only then can a zero be data, and not a mask."""


def _rounded(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Single-precision mantissas and exponents, which survive a change of format or dtype."""
    mantissa, exponent = np.frexp(x + 0.0)
    mantissa, carry = np.frexp(mantissa.astype("<f4"))
    return mantissa, (exponent + carry).astype("<i4")


def _digest(field: np.ndarray) -> str:
    return digest(b"".join(part.tobytes() for part in _rounded(field)))


def _hashes(values: np.ndarray) -> np.ndarray:
    mantissa, exponent = _rounded(values)
    return np.asarray((mantissa.view("<u4") + 40503 * exponent.astype(np.int64)) % 65521)


def _each(fields: Fields) -> Iterator[np.ndarray]:
    """Each field, as (channels, n_pixels)."""
    for rows in fields.batches(None):
        yield from fields.read(rows).reshape(len(rows), fields.shape[0], -1)


def _pixels(fields: Fields) -> np.ndarray:
    """Rising numbers (n_pixels,) that name the same places under any mask."""
    return np.arange(np.prod(fields.shape[1:])) if fields.pixels is None else fields.pixels


def _sample(field: np.ndarray, pixels: np.ndarray) -> PixelSample:
    """Sample a field, without zeros and the median, which many maps of counts have in common."""
    values = field.ravel()
    places = np.flatnonzero((values != 0) & (values != np.median(values)))
    places = stream(0, "fingerprint").choice(places, min(SAMPLED, len(places)), replace=False)
    channels, index = np.unravel_index(places, field.shape)
    return PixelSample(
        channels=channels.tolist(),
        pixels=pixels[index].tolist(),
        hashes=_hashes(values[places]).tolist(),
        counts=not (values[places] % 1).any(),
    )


def _agrees(field: np.ndarray, pixels: np.ndarray, mask: np.ndarray, sample: PixelSample) -> bool:
    channels, wanted, hashes = np.array(
        [sample["channels"], sample["pixels"], sample["hashes"]], int
    )
    index = np.searchsorted(pixels, wanted).clip(max=len(pixels) - 1)
    values = field[channels.clip(max=len(field) - 1), index]
    compared = (channels < len(field)) & (pixels[index] == wanted) & mask[index]
    compared &= sample["counts"] | (values != 0)
    enough = MIN_COMPARED if sample["counts"] else min(MIN_COMPARED, (len(hashes) + 1) // 2)
    equal = _hashes(values[compared]) == hashes[compared]
    return bool(len(equal) >= max(enough, 1) and equal.mean() >= MIN_EQUAL)


def fingerprints(fields: Fields) -> dict[str, PixelSample]:
    """For each field, a digest of all its values and a sample of them."""
    pixels = _pixels(fields)
    return {_digest(field): _sample(field, pixels) for field in _each(fields)}


def recognised(fields: Fields, known: Mapping[str, PixelSample | None]) -> set[str]:
    """The digests of the `known` fields that are among `fields`, whole or for the most part."""
    found: set[str] = set()
    pixels = _pixels(fields)
    mask = np.ones(len(pixels), bool) if fields.mask is None else fields.mask.ravel()
    for field in _each(fields) if known else ():
        found |= {_digest(field)} & known.keys()
        left = ((key, sample) for key, sample in known.items() if key not in found)
        found |= {key for key, sample in left if sample and _agrees(field, pixels, mask, sample)}
    return found
