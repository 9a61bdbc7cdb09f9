"""Fields that are copies of each other, as opposed to low counts that are equal by chance."""

import numpy as np

from skysieve.errors import InputError
from skysieve.io.fields import Fields
from skysieve.simulations.groups import first_rows, numbered
from skysieve.simulations.independence import sample_rows
from skysieve.streams import stream

MAX_EXAMINED = 64
MAX_ENTRIES = 4096
MARGIN = 9.0
"""Equal fields are copies if chance would give under e^-9 such pairs among all the fields."""


class DistinctFields(Fields):
    """Mocks with independent noise. They cannot be copies, so they are not searched for any."""


def _entropy(x: np.ndarray) -> float:
    """The entropy in nats of one field's values, for when there are too few fields to compare."""
    values, counts = np.unique(x, return_counts=True)
    return float(-(counts * np.log(counts / x.size)).sum() + MARGIN * (values % 1 != 0).sum())


def _are_copies(repeated: np.ndarray, rest: np.ndarray, n: int) -> np.ndarray:
    """Which of the `repeated` fields (m, p) are copies, given the distinct `rest` of n fields.

    Where chance makes fields equal, it makes more of them nearly equal. So a copy is a repeated
    field that lies improbably far from its nearest neighbour, or one of many that have none near.
    """
    threshold = np.log(n * (n - 1) / 2) + MARGIN
    x = np.vstack([repeated, rest])
    varied = np.ptp(repeated, axis=1) > 0  # any simulation may come out empty
    if len(x) < 20:
        return np.asarray(varied & (np.array([*map(_entropy, repeated)]) > threshold))
    continuous = (np.diff(np.sort(x, axis=0), axis=0) != 0).all(0)
    continuous &= (x % 1 != 0).any(0) | (np.ptp(x, axis=0) > 100 * len(x))
    if not continuous.any():  # a function of a count tells no more than the count
        x = np.column_stack([*{(c := numbered(entry)).tobytes(): c for entry in x.T}.values()])
        continuous = np.zeros(x.shape[1], bool)
    minus_log_p, distance = np.empty((2, len(repeated)))
    for i in range(len(repeated)):
        differs = np.delete(x != x[i], i, axis=0)
        each = (1 + continuous) * np.log(len(x) / (len(x) - differs.sum(0)))
        minus_log_p[i], distance[i] = (differs @ each).min(), differs.sum(1).min()
    isolated = varied & (distance > 2)
    many = isolated.sum() > max(10, len(repeated) / 2)
    return np.asarray(varied & (minus_log_p > threshold) | (isolated & many))


def find_originals(fields: Fields, ids: np.ndarray) -> np.ndarray:
    """For each field (n,), the row that it copies from another simulation, or else its own row."""
    same = numbered(np.array(fields.digests, "S16"))
    itself = np.arange(len(fields))
    distinct = first_rows(same)
    originals = np.where(ids[distinct[same]] != ids, distinct[same], itself)
    repeated = np.unique(originals[originals != itself])
    if not len(repeated):
        return itself
    rng = stream(0, "copies")
    examined = np.sort(rng.permutation(repeated)[:MAX_EXAMINED])
    rest = sample_rows(fields, np.setdiff1d(distinct, examined))[:1024]
    size = int(np.prod(fields.shape))
    entries = rng.choice(size, min(size, MAX_ENTRIES), replace=False)
    batches = fields.batches(None, np.concatenate([examined, rest]))
    x = np.vstack([fields._stored(rows).reshape(len(rows), -1)[:, entries] for rows in batches])
    copied = _are_copies(x[: len(examined)], x[len(examined) :], len(fields))
    by_chance = examined[~copied] if copied.any() else repeated
    return np.where(np.isin(originals, by_chance), itself, originals)


def refuse_copies(fields: Fields, ids: np.ndarray) -> None:
    """Refuse a field that is in two simulations: it is mislabelled, or leaks into the test set."""
    originals = find_originals(fields, ids)
    if (copied := ids[originals] != ids).any():
        row = copied.argmax()
        raise InputError(
            f"{fields.source}: field {row}, of simulation {ids[row]}, is a copy of field "
            f"{originals[row]}, of simulation {ids[originals[row]]} (counting from 0; "
            f"{copied.sum()} such in all). Remove the copies, and their rows."
        )
