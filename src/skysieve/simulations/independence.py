"""Tests, on a sample of the fields, that different simulations have different random phases.

Fields of one box on two sides of the split make held-out errors look too small, and no later test
can tell. The thresholds are wide, since scatter between independent fields is far from Gaussian.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import combinations

import numpy as np
from scipy import stats
from scipy.special import ndtri

from skysieve.errors import InputError
from skysieve.io.fields import Fields
from skysieve.io.tables import MAX_CATEGORIES
from skysieve.simulations.groups import first_rows
from skysieve.streams import stream

MIN_FIELDS, MAX_FIELDS = 48, 1536
MIN_FEATURES, MAX_FEATURES = 24, 2048
MAX_VALUES_READ = 2**27
SIGMAS = 7.0
OVERRIDE = "If you know them to be independent, set check_independence = false under [simulations]."


def sample_rows(fields: Fields, rows: np.ndarray) -> np.ndarray:
    """A sample of `rows`, in runs of four, since fields of one box are often neighbours."""
    most = int(np.clip(MAX_VALUES_READ // math.prod(fields.shape), MIN_FIELDS, MAX_FIELDS))
    runs = stream(0, "sample").permutation(len(rows) // 4 + 1)[np.arange(len(rows)) // 4]
    return np.asarray(rows[np.sort(runs.argsort(kind="stable")[:most])])


def _differences(x: np.ndarray, sphere: bool) -> Iterator[np.ndarray]:
    """Differences (n, p) of neighbouring pixels of maps (n, ...), at each octave."""
    while min(x.shape[1:]) >= 4:
        steps = []
        for axis in (1, 1) if sphere else range(x.ndim - 1, 0, -1):  # four NEST pixels make one
            before, end = (slice(None),) * axis, x.shape[axis] // 2 * 2
            even, odd = x[(*before, slice(0, end, 2))], x[(*before, slice(1, end, 2))]
            steps.append((even - odd).reshape(len(x), -1))
            x = (even + odd) / 2
        yield np.hstack(steps)


def _feature_subset(p: int) -> np.ndarray:
    """Up to `MAX_FEATURES` of p columns, in adjacent pairs."""
    pairs = stream(0, "features").choice(p // 2, min(p, MAX_FEATURES) // 2, replace=False)
    return np.asarray(2 * pairs[:, None] + [0, 1]).ravel()


def _entries(fields: Fields, rows: np.ndarray) -> np.ndarray:
    """The entries (n, p) of vectors, in adjacent pairs if there are too many."""
    size = math.prod(fields.shape)
    some = _feature_subset(size) if size > MAX_FEATURES else np.arange(size)
    batches = fields.batches(None, rows)
    x = np.vstack([fields._stored(batch).reshape(len(batch), -1)[:, some] for batch in batches])
    return np.asarray(x[:, np.ptp(x, axis=0) > 0])


def _one_per_simulation(ids: np.ndarray) -> np.ndarray:
    """A random field of each simulation, so that seeds which all of them reuse show as clusters."""
    order = stream(0, "one of each").permutation(len(ids))
    return np.sort(order[first_rows(ids[order])])


def _octaves(
    fields: Fields, rows: np.ndarray, sphere: bool
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each octave of up to three channels, differences (n, p) and the maps' means (n,).

    Both are in units of the mean absolute difference.
    """
    channels = np.unique(np.linspace(0, fields.shape[0] - 1, 3).astype(int))
    # A mask may be stated nowhere, and its edge is no structure.
    seen = np.zeros((len(channels), *fields.shape[1:]), bool)
    for batch in fields.batches(None, rows[:: len(rows) // 16]):
        seen |= (fields._stored(batch)[:, channels] != 0).any(0)
    parts = defaultdict(list)
    means = []
    some = cache(_feature_subset)
    for batch in fields.batches(None, rows):
        x = fields._stored(batch)[:, channels]  # noise that the run adds would only hide phases
        means.append(x.reshape(*x.shape[:2], -1).mean(2))
        x[:, ~seen] = np.nan
        for c in range(len(channels)):
            for octave, steps in enumerate(_differences(x[:, c], sphere)):
                parts[c, octave].append(steps[:, some(steps.shape[1])].astype(float))
    for c, octave in [*parts]:
        x = np.vstack(parts.pop((c, octave)))
        x = x[:, np.isfinite(x[0].reshape(-1, 2)).all(1).repeat(2)]
        if (np.ptp(x, axis=0) > 0).sum() >= MIN_FEATURES:
            unit = np.abs(x).mean()
            yield x / unit, np.vstack(means)[:, c] / unit


def _polynomial_basis(parameters: np.ndarray, linear: bool = False) -> np.ndarray:
    """Orthonormal polynomials (n, q) of the parameters' ranks, with the constant first."""
    n = len(parameters)
    u = [2 * stats.rankdata(x) / n - 1 for x in parameters.T if np.ptp(x) > 0]
    kinds = [x == v for x in u if len(np.unique(x)) <= MAX_CATEGORIES for v in np.unique(x)[2:]]
    products = [a * b for a, b in combinations(u[:12], 2)]
    terms = [*u, *(x**2 for x in u), *kinds, *products, *(x**k for k in (3, 4, 5) for x in u)]
    t = np.column_stack([np.zeros(n), *(u if linear else terms)[: n // 8]])
    vectors, sizes, _ = np.linalg.svd(t - t.mean(0), full_matrices=False)
    return np.column_stack([np.full(n, n**-0.5), vectors[:, sizes > 1e-8]])


def _residuals(x: np.ndarray, basis: np.ndarray) -> np.ndarray:
    return np.asarray(x - basis @ (basis.T @ x))


def _normalised(x: np.ndarray, axis: int) -> np.ndarray:
    """Scaled to unit length along `axis`. What is zero to rounding stays zero."""
    length = np.linalg.norm(x, axis=axis, keepdims=True)
    return np.asarray(x / np.where(length > 1e-6, length, np.inf))


def _normal_scores(x: np.ndarray) -> np.ndarray:
    return np.asarray(ndtri((stats.rankdata(x, axis=0) - 0.5) / len(x)))


def _whitened(r: np.ndarray) -> np.ndarray:
    """Residuals r (n, p) with their leading principal components scaled down to the others."""
    vectors, sizes, axes = np.linalg.svd(r, full_matrices=False)
    floor = max(sizes[min(len(sizes) - 1, len(r) // 8)], 1e-3 * sizes[0], 1e-6)
    return np.asarray(vectors * np.minimum(sizes / floor, 1) @ axes)


def _outlying_pair(r: np.ndarray, parameters: np.ndarray) -> tuple[int, int] | None:
    """Two fields whose residuals r (n, p) correlate far more than either does with most others."""
    n, p = r.shape
    r = _normalised(r, 1).astype(np.float32)
    c = np.abs(r @ r.T)
    np.fill_diagonal(c, 0)
    partner, tail = c.argmax(1), np.sort(c, axis=1)[:, int(0.9 * n) :]
    z = np.arctanh(tail.clip(0, 0.999))  # Fisher's z
    sigma = np.maximum(z[:, 0] / ndtri(0.95), p**-0.5)
    sigmas = z[:, -1] / np.maximum(sigma, sigma[partner])
    # Sparse fields correlate through a few shared pixels, and one box through many.
    products = r * r[partner]
    support = products.sum(1) ** 2 / ((products**2).sum(1) + 1e-30)
    # An unlisted parameter gives a continuum of correlations; a shared box leaves a gap.
    gap = np.diff(tail, axis=1).max(1) / (np.ptp(tail, axis=1) + 1e-30)
    outlying = sigmas > SIGMAS
    found = outlying & (support > 12) & (gap > 1 / 3)
    certain = found & (sigmas > 1.5 * SIGMAS) & (support > 50) & (gap > 1 / 2)
    if found.sum() < max(2 if certain.any() else 12, outlying.sum() / 2):
        return None
    ranks = stats.rankdata(parameters, axis=0) / n
    steps = np.median(np.abs(ranks - ranks[partner])[found], axis=0)
    if found.sum() >= 12 and ((steps > 0) & (steps < 0.05)).any():
        return None  # they are neighbours in a parameter, whose effect no polynomial fits
    i = int((sigmas * found).argmax())
    return i, int(partner[i])


def _upper_mode(s: np.ndarray) -> np.ndarray:
    """Which of the values s (n,) form a higher mode, beyond a nearly empty valley. Often none."""
    n = len(s)
    ordered = np.sort(s)
    below = np.arange(1, n)
    between = (ordered - s.mean()).cumsum()[:-1] ** 2 / (below * (n - below))  # Otsu's criterion
    upper = s > ordered[between.argmax()]
    if not upper.any():
        return upper
    low, high = np.median(s[~upper]), np.median(s[upper])
    valley = (np.abs(s - (low + high) / 2) < (high - low) / 8).sum()
    return np.asarray(upper & (valley < min(upper.sum(), (~upper).sum()) / 12))


def _clustered_pair(r: np.ndarray, largest: float) -> tuple[int, int] | None:
    """Two fields of one cluster, if the residuals r (n, p) form clusters, as reused seeds do.

    A cluster that holds more than the share `largest` of the fields does not count.
    """
    n = len(r)
    unit = _normalised(r, 1)
    pairs = []
    for i in np.linspace(0, n - 1, 16).astype(int):
        nearest = (unit @ unit[i]).argsort()[::-1][: max(6, n // 40)]
        template = r[nearest].sum(0)
        own = np.isin(np.arange(n), nearest)
        members = _upper_mode((r @ template - own * (r**2).sum(1)) / (len(nearest) - own))
        if members[i] and 8 <= members.sum() <= largest * n:
            mean = r[members].mean(0)
            # A seed's imprint is rough and widespread, unlike a redshift's or a hot pixel's.
            rough = np.sign(mean[:-1:2] * mean[1::2]).mean() < 0.6
            if rough and (mean**2).sum() ** 2 > 8 * (mean**4).sum():
                pairs.append((int(i), int(nearest[nearest != i][0])))
    return pairs[0] if len(pairs) >= 8 else None


def _f_statistic(x: np.ndarray, basis: np.ndarray, linear: np.ndarray) -> np.ndarray:
    """For each column of x (n, p), the F statistic of its trend with the parameters."""
    left = (_residuals(x, basis) ** 2).sum(0) / (len(x) - basis.shape[1]) + 1e-12 * (x**2).mean()
    return np.asarray(((linear.T @ x) ** 2).mean(0) / (left + 1e-300))


def _share_one_seed(
    x: np.ndarray, means: np.ndarray, basis: np.ndarray, linear: np.ndarray
) -> bool:
    """Whether the parameters act on one random pattern that all the differences x (n, p) show.

    `linear` (n, d) is an orthonormal basis of the parameters alone.
    """
    n = len(x)
    signs = np.sign(x).mean(0)
    strength = _f_statistic(x, basis, linear)
    if (np.abs(signs) > 4 / np.sqrt(n)).sum() < MIN_FEATURES / 2 or strength.mean() < 2:
        return False  # no pattern, or a fixed foreground
    if means.min() > 0 and means.mean() > 0.5:
        contrast = x / means[:, None]
        noisy = contrast.var(0).sum() > 1e-4 * (contrast**2).mean(0).sum()
        if noisy and _f_statistic(contrast, basis, linear).mean() < 2:
            return False  # a survey's depth, which multiplies the mean
    trends = linear.T @ x
    moved = strength > 3
    pattern = np.linalg.svd(trends, full_matrices=False)[2][0]
    both = moved.reshape(-1, 2).all(1)
    alike = [np.sign(y).reshape(-1, 2)[both].prod(1).sum() for y in (pattern, signs)]
    if moved.mean() < 0.2 or max(alike) >= 0.4 * both.sum():
        return False  # a compact source, or a smooth profile
    # A template may have a free amplitude. Then the parameters also change the power of the rest.
    rest = x - np.outer(x @ pattern, pattern)
    r = _residuals(rest, basis)
    share = (r**2).sum() / (trends**2).sum()
    level = np.log(np.abs(r).mean(1, keepdims=True) + 1e-300)
    if _f_statistic(rest, basis, linear).mean() < 2:
        return bool(share < 1e-4 or _f_statistic(level - level.mean(), basis, linear)[0] < 5)
    return bool(share < 0.05 or np.linalg.norm(linear.T @ level) < 0.15 * np.sqrt(n))


def refuse_shared_phases(
    fields: Fields, ids: np.ndarray, parameters: np.ndarray, kind: str, remedy: str
) -> None:
    """Refuse simulations `ids` (n,) whose fields are more alike than `parameters` (n, d) explain.

    `kind` names the geometry, and `remedy` tells the user how to declare a shared box.
    """
    rows = sample_rows(fields, _one_per_simulation(ids) if kind == "vector" else first_rows(ids))
    if len(rows) < MIN_FIELDS or not np.ptp(parameters[rows], axis=0).any():
        return
    if math.prod(fields.shape) < MIN_FEATURES:
        return
    parameters = parameters[rows]
    basis, linear = _polynomial_basis(parameters), _polynomial_basis(parameters, linear=True)[:, 1:]

    def refuse(pair: tuple[int, int] | None, r: np.ndarray) -> None:
        if pair is not None:
            a, b = sorted(rows[list(pair)])
            correlation = _normalised(r[list(pair)], 1).prod(0).sum()
            raise InputError(
                f"{fields.source}: fields {a} and {b} (counting from 0) count as different "
                f"simulations, but are correlated by {correlation:.2f} beyond what their "
                "parameters explain. They seem to share a box, or a seed with "
                f"{'the same' if correlation > 0 else 'opposite'} phases, and would leak between "
                f"training and testing. {remedy} {OVERRIDE}"
            )

    if kind == "vector":
        if (x := _entries(fields, rows)).shape[1] >= MIN_FEATURES:
            r = _normalised(_residuals(_normal_scores(x), basis), 0)
            refuse(_outlying_pair(r, parameters) or _outlying_pair(_whitened(r), parameters), r)
            refuse(_clustered_pair(r, 0.4), r)  # two clusters may be two regimes of the physics
        return
    for x, means in _octaves(fields, rows, kind == "sphere"):
        if _share_one_seed(x, means, basis, linear):
            raise InputError(
                f"{fields.source}: all the simulations show the same structures, so they seem to "
                "share one seed, or one set of seeds. With the same initial conditions "
                "(phases) they hold no cosmic variance, and posteriors would be too narrow. Run "
                f"each with its own seed. {OVERRIDE}"
            )
        signs = _residuals(np.sign(x), basis)  # so that bright peaks count no more than voids
        scores = _residuals(_normal_scores(x[:, :512]), basis)
        refuse(_outlying_pair(signs, parameters) or _clustered_pair(scores, 0.65), signs)


def refuse_reused_seeds(
    fields: Fields, ids: np.ndarray, parameters: np.ndarray, seeds: np.ndarray, name: str
) -> None:
    """Refuse vectors that correlate with `seeds` (n,), the column `name`, across simulations.

    It is a one-way analysis of variance, so a column that only counts realisations passes.
    """
    rows = sample_rows(fields, _one_per_simulation(ids))
    _, labels, sizes = np.unique(seeds[rows], return_inverse=True, return_counts=True)
    if len(rows) < MIN_FIELDS or not 1 < len(sizes) < 0.75 * len(rows):
        return
    basis = _polynomial_basis(parameters[rows])
    r = _residuals(_normal_scores(_entries(fields, rows)), basis)
    sums = np.zeros((len(sizes), r.shape[1]))
    np.add.at(sums, labels, r)
    between = (sums**2 / sizes[:, None]).sum()
    degrees = len(sizes) - 1, len(rows) - len(sizes) - basis.shape[1]
    # The degrees of freedom are those of one entry, since all entries may be correlated.
    if between / degrees[0] > stats.f.isf(1e-4, *degrees) * ((r**2).sum() - between) / degrees[1]:
        raise InputError(
            f"{fields.source}: fields with the same {name!r} are correlated across simulations, so "
            "those share their seeds (initial conditions), and would leak between training and "
            f"testing. Run each with its own seed. {OVERRIDE}"
        )


def channels_are_alike(fields: Fields, parameters: np.ndarray) -> bool:
    """Whether the channels have one distribution at given `parameters` (n, d)."""
    rows = sample_rows(fields, np.arange(len(fields)))[:512]
    summaries = []
    for batch in fields.batches(None, rows):
        x = fields._stored(batch)
        slopes = np.abs(np.diff(x, axis=-1, prepend=x[..., :1]))
        x, slopes = (y.reshape(*y.shape[:2], -1) for y in (x, slopes))
        some = x[..., :: -(-x.shape[-1] // 8)]
        summaries.append(np.dstack([x.mean(2), x.std(2), slopes.mean(2), some]))
    ranks = stats.rankdata(np.concatenate(summaries), axis=1)
    contrasts = (ranks - ranks.mean(1, keepdims=True)).reshape(len(rows), -1)
    terms = np.column_stack([np.ones(len(rows)), _normal_scores(parameters[rows])])
    scores = terms.T @ contrasts / np.sqrt((terms**2).T @ contrasts**2 + 1e-12)
    return bool(len(rows) >= MIN_FIELDS and np.abs(scores).max() < 5.5)
