"""The pass that caches every simulated field's fixed statistics."""

from pathlib import Path

import numpy as np

from skysieve.compression.statistics import FixedStatistics
from skysieve.data.fields import Fields
from skysieve.pipeline.cluster_config import Cluster
from skysieve.storage import RowWriter


def cache_statistics(
    path: Path, statistics: FixedStatistics, fields: Fields, cluster: Cluster
) -> None:
    """Write them to `path`, with shape (n_fields, n_statistics). It resumes."""
    with RowWriter(path, (len(fields), len(statistics.labels)), "<f8") as writer:
        left = np.arange(writer.done, len(fields))
        for rows in fields.batches("measuring statistics", left):
            writer.append(
                statistics(fields.tensor(rows, statistics.preprocessing.unit.device)).numpy(
                    force=True
                )
            )
