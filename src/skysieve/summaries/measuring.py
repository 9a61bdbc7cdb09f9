"""The pass that caches every simulated field's fixed statistics."""

from functools import partial
from pathlib import Path

import numpy as np
import torch

from skysieve.config.cluster import Cluster
from skysieve.devices import HOST, move
from skysieve.io.fields import Fields
from skysieve.parallel.parcel import UnnamedFileError, packed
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


def _workers_can_read(fields: Fields) -> bool:
    """Not what is in memory, or was unpacked to a scratch file."""
    try:
        return type(fields.array) is not np.ndarray and bool(packed(fields))
    except UnnamedFileError:
        return False


def cache_statistics(
    path: Path, statistics: FixedStatistics, fields: Fields, cluster: Cluster
) -> None:
    """Write them to `path`, with shape (n_fields, n_statistics). It resumes.

    A GPU does the work itself, unless `cluster` asks for workers.
    """
    device, shape = statistics.preprocessing.unit.device, (len(fields), len(statistics.labels))
    if device == HOST or cluster != Cluster():
        _on_workers(path, move(statistics, HOST), fields, cluster)
        move(statistics, device)
        return
    with RowWriter(path, shape, "<f8", BLOCK) as writer:
        for rows in fields.batches(LABEL, np.arange(writer.done, len(fields)), device):
            writer.append(statistics(fields.tensor(rows, device)).numpy(force=True))


def _on_workers(path: Path, statistics: FixedStatistics, fields: Fields, cluster: Cluster) -> None:
    # Rounding follows the batches, so tasks and resumed runs keep them whole.
    batch, shape = fields.batch_size, (len(fields), len(statistics.labels))
    writer, proof = RowWriter(path, shape, "<f8", batch), None
    if isinstance(statistics, WithOwnStatistics):
        proof = partial(_of_values, statistics, fields.read(np.array([0])))
    if _workers_can_read(fields):
        step = batch * int(np.clip(len(fields) // batch // 4096, 1, 16))
        work = partial(_of_rows, statistics, fields)
        Pass(LABEL, work, cluster, path.parent, proof).fill(writer, step)
    else:
        each = Pass(LABEL, partial(_of_values, statistics), cluster, path.parent, proof)
        each.fill(writer, batch, lambda rows: fields.read(np.array(rows)))
