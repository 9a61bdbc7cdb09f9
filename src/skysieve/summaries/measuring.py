"""Measure the fixed statistics of every simulated field, and cache them in a file."""

from functools import partial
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
) -> None:
    """Write the statistics to `path`, with shape (n_fields, n_statistics), resuming if it exists.

    A GPU does the work itself, unless `cluster` asks for workers. With `read_here`, they are sent
    the fields' values even if they could read them.
    """
    device = statistics.preprocessing.unit.device
    shape = (len(fields), len(statistics.labels))
    if device != HOST and cluster == Cluster():
        with RowWriter(path, shape, "<f8", BLOCK) as writer:
            for rows in fields.batches(LABEL, np.arange(writer.done, len(fields)), device):
                writer.append(statistics(fields.tensor(rows, device)).numpy(force=True))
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
        Pass(LABEL, work, cluster, path.parent, sample).fill(writer, step)
    else:
        each = Pass(LABEL, measure, cluster, path.parent, sample)
        each.fill(writer, batch, lambda rows: fields.read(np.array(rows)))
    move(statistics, device)
