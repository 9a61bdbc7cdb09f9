"""Measure the fixed statistics of every simulated field, and cache them in a file."""

import hashlib
from functools import partial
from itertools import starmap
from pathlib import Path

import numpy as np
import torch

from skysieve.config.cluster import Cluster
from skysieve.devices import HOST, move
from skysieve.io.fields import Fields
from skysieve.parallel.payload import UnnamedFileError, pickled
from skysieve.parallel.tasks import Pass
from skysieve.store.files import BLOCK, RowWriter
from skysieve.summaries.own import WithOwnStatistics
from skysieve.summaries.statistics import FixedStatistics

LABEL = "measuring statistics"


def _of_values(statistics: FixedStatistics, x: np.ndarray) -> np.ndarray:
    return statistics(torch.from_numpy(x)).numpy()


def _of_rows(statistics: FixedStatistics, fields: Fields, rows: np.ndarray) -> np.ndarray:
    each = [_of_values(statistics, fields.read(part)) for part in fields.batches(None, rows)]
    return np.concatenate(each)


def workers_can_read(fields: Fields) -> bool:
    """False for fields that are in memory, or were unpacked to a scratch file."""
    try:
        return type(fields.array) is not np.ndarray and bool(pickled(fields))
    except UnnamedFileError:
        return False


def cache_statistics(
    path: Path,
    statistics: FixedStatistics,
    fields: Fields,
    cluster: Cluster,
    read_here: bool = False,
    rows: np.ndarray | None = None,
) -> None:
    """Write the statistics to `path`, with shape (n_fields, n_statistics), resuming if it exists.

    A GPU does the work itself, unless `cluster` asks for workers. With `read_here`, they are sent
    the fields' values even if they could read them. `rows` picks some of the fields.
    """
    device = statistics.preprocessing.unit.device
    chosen = np.arange(len(fields)) if rows is None else rows
    shape = (len(chosen), len(statistics.labels))
    if device != HOST and cluster == Cluster():
        with RowWriter(path, shape, "<f8", BLOCK) as writer:
            for part in fields.batches(LABEL, chosen[writer.done :], device):
                writer.append(statistics(fields.tensor(part, device)).numpy(force=True))
        return
    move(statistics, HOST)
    batch = fields.batch_size  # rounding depends on the batches, so tasks and resumes keep them
    writer = RowWriter(path, shape, "<f8", batch)
    measure = partial(_of_values, statistics)
    users_own = isinstance(statistics, WithOwnStatistics)
    sample = partial(measure, fields.read(np.array([0]))) if users_own else None
    if not read_here and workers_can_read(fields):
        step = batch * int(np.clip(len(fields) // batch // 4096, 1, 16))
        work = partial(_of_rows, statistics, fields)
        Pass(LABEL, work, cluster, path.parent, sample).fill(writer, step, chosen.take)
    else:
        each = Pass(LABEL, measure, cluster, path.parent, sample)
        each.fill(writer, batch, lambda part: fields.read(chosen.take(part)))
    move(statistics, device)


def field_marks(fields: Fields, key: str) -> np.ndarray:
    """A number (n,) for each field, which changes with its values and with `key`."""

    def mark(row: int, digest: bytes) -> bytes:
        noise = (fields.noise, row) if fields.noise else ()  # it is drawn from the row's stream
        return hashlib.sha256(digest + repr((key, fields.dtype.itemsize, noise)).encode()).digest()[
            :8
        ]

    return np.frombuffer(b"".join(starmap(mark, enumerate(fields.digests))), np.int64).copy()


def places_among(marks: np.ndarray, earlier: np.ndarray) -> np.ndarray | None:
    """Each mark's place (n,) in `earlier`, or -1. None unless `marks` are those and more."""
    if len(marks) <= len(earlier) or not np.isin(earlier, marks).all():
        return None
    order = np.argsort(earlier)
    places = order[np.searchsorted(earlier, marks, sorter=order).clip(max=len(earlier) - 1)]
    return np.where(earlier[places] == marks, places, -1)


def extend_statistics(
    path: Path,
    kept: np.ndarray,
    places: np.ndarray,
    statistics: FixedStatistics,
    fields: Fields,
    cluster: Cluster,
) -> None:
    """As `cache_statistics`, but the fields that have `places` (n,) in `kept` are not measured."""
    is_new, scratch = places < 0, path.with_name("added.npy")
    if not path.exists() and is_new.any():
        cache_statistics(scratch, statistics, fields, cluster, rows=np.flatnonzero(is_new))
    among_new = np.cumsum(is_new) - 1
    with RowWriter(path, (len(fields), kept.shape[1]), "<f8") as writer:
        for start in range(writer.done, len(fields), BLOCK):
            part = slice(start, start + BLOCK)
            values, new = kept[places[part]], is_new[part]
            if new.any():
                values[new] = np.load(scratch, mmap_mode="r")[among_new[part][new]]
            writer.append(values)
    scratch.unlink(missing_ok=True)
