"""Where the simulations are, and what becomes of a prior that reaches beyond them."""

from collections.abc import Iterator
from itertools import compress

import numpy as np
from scipy.spatial import ConvexHull

from skysieve.errors import InputError
from skysieve.parameters.priors import MIN_VOLUME, Boundary, Marginal, Prior
from skysieve.parameters.weights import empty_cells, own_marginal

MAX_UNCOVERED = 0.03
"""The share of a parameter's prior that may lie beyond the simulations without being cut off."""

MAX_GAP = 0.1
"""The share of a prior that may lie in a gap between simulations."""

MAX_LOST = 0.05
"""The share of an observation's posterior that cutting the prior may remove."""

MIN_INSIDE = 1e-4


def _frame(names: list[str], theta: np.ndarray) -> Prior:
    """The distributions that the columns of theta (n, d) seem to be drawn from."""
    for name, values in zip(names, theta.T, strict=True):
        low, high, distinct = values.min(), values.max(), np.unique(values)
        if high - low <= 1e-7 * max(abs(low), abs(high)):
            raise InputError(
                f"{name} is {low:g} in every simulation, so it cannot be inferred. Drop its prior."
            )
        if 1 / (len(distinct) - 1) > MAX_GAP + 10 / max(len(values), 100):
            raise InputError(
                f"{name} is discrete: it is {', '.join(f'{x + 0:g}' for x in distinct)} in the "
                "simulations, and a prior is for a continuous parameter. Drop its prior, and it is "
                "marginalised over those values. To infer it, simulate values in between."
            )
    return Prior({name: own_marginal(x) for name, x in zip(names, theta.T, strict=True)})


def _overshoots(
    prior: Prior, frame: Prior, theta: np.ndarray
) -> Iterator[tuple[str, float, np.ndarray]]:
    """Each parameter whose prior passes the simulations: the share that does, and at which ends.

    n draws stop about 1 / n short of their limits, and that is no overshoot.
    """
    for name, values, drawn in zip(prior.names, theta.T, prior.reference.T, strict=True):
        u, v = (frame.marginals[name].standardise(x) for x in (values, drawn))
        beyond, n = np.array([u.min() - v, v - u.max()]) / np.ptp(u), len(np.unique(values))
        share, far = (beyond > 0).mean(1).sum(), (beyond > reach_of(n)).mean(1)
        if share > MAX_UNCOVERED + 10 / max(n, 100) and far.sum() > MAX_UNCOVERED:
            yield name, float(share), far > MAX_UNCOVERED / 10


def _empty_corners(prior: Prior, frame: Prior, theta: np.ndarray) -> Iterator[Boundary]:
    """The sides of the simulations' convex hull, in the planes where the prior goes past them."""
    for pair, _ in empty_cells(frame.ranks(theta), frame.ranks(frame.reference)):
        points, drawn, scale = theta[:, pair], prior.reference[:, pair], theta[:, pair].std(0)
        centre, names = points.mean(0), [prior.names[i] for i in pair]
        hull = ConvexHull((points - centre) / scale, qhull_options="QJ")
        normals = hull.equations[:, :2] / scale
        limits = (points @ normals.T).max(0) + 1e-6
        beyond = drawn @ normals.T - limits
        # A new draw falls outside the hull of n others with the chance n_vertices / n.
        chance = len(hull.vertices) / len(np.unique(points, axis=0))
        outside = (beyond.max(1) > 0).mean()
        if outside > 1 - 10 * MIN_VOLUME:
            raise InputError(
                f"The prior lies beyond the simulations, in the plane of {' and '.join(names)}."
            )
        if outside > 2 * (MAX_UNCOVERED + chance):
            yield from [
                Boundary(names, normal.tolist(), float(limit), float(depth))
                for normal, limit, depth in zip(normals, limits, beyond.max(0), strict=True)
                if depth > 0.2  # of the simulations' spread: other sides run along the prior's edge
            ]


def cut_to_simulations(prior: Prior, theta: np.ndarray) -> Prior:
    """`prior`, without what lies well beyond the simulated parameters theta (n, d).

    Each parameter is cut to their range, and then each plane to their convex hull. The result
    lists its new `boundaries`, and is `prior` itself if there are none.
    """
    frame, marginals, boundaries = _frame(prior.names, theta), dict(prior.marginals), []
    for name, _, passed in _overshoots(prior, frame, theta):
        values, stated = theta[:, prior.names.index(name)], marginals[name]
        low, high = float(values.min()), float(values.max())
        if np.ptp(stated.cdf(np.array([low, high]))) < MIN_INSIDE:
            raise InputError(
                f"The prior of {name} lies beyond the simulations, which span {low:.4g} to "
                f"{high:.4g}. Check its units, and the table's columns."
            )
        marginals[name] = stated.within(*np.where(passed, [low, high], [-np.inf, np.inf]).tolist())
        ends = stated.quantile(np.array([1e-3, 0.999]))
        sides = (-1.0, -low, low - float(ends[0])), (1.0, high, float(ends[1]) - high)
        boundaries += [Boundary([name], [sign], *side) for sign, *side in compress(sides, passed)]
    if boundaries:
        prior = prior.changed(marginals=marginals, boundaries=[*prior.boundaries, *boundaries])
    if corners := list(_empty_corners(prior, frame, theta)):
        prior = prior.changed(boundaries=[*prior.boundaries, *corners])
    return prior


def refuse_uncovered(prior: Prior, theta: np.ndarray) -> None:
    """Refuse a prior with much of its mass where no simulation theta (n, d) is."""
    frame = _frame(prior.names, theta)
    for name, share, _ in _overshoots(prior, frame, theta):
        values = theta[:, prior.names.index(name)]
        raise InputError(
            f"The prior of {name} reaches well beyond the simulations, which span "
            f"{values.min():.4g} to {values.max():.4g}: {share:.0%} of it lies outside. Narrow it."
        )
    p, drawn = frame.ranks(theta), frame.ranks(prior.reference)
    for name, simulated, wanted in zip(prior.names, p.T, drawn.T, strict=True):
        distinct = np.unique(simulated)
        gaps = np.flatnonzero(np.diff(distinct) > MAX_GAP + 10 / max(len(distinct), 100))
        if (share := np.isin(np.searchsorted(distinct, wanted) - 1, gaps).mean()) > MAX_GAP:
            raise InputError(
                f"The simulations leave a gap in {name} that holds {share:.0%} of its prior. "
                "Add simulations there, or cut it out under [constraints]."
            )
    for (i, j), is_empty in empty_cells(p, frame.ranks(frame.reference)):
        if (share := is_empty(drawn).mean()) > 2 * MAX_UNCOVERED:
            raise InputError(
                f"The simulations leave a part of the plane of {prior.names[i]} and "
                f"{prior.names[j]} empty that holds {share:.0%} of the prior. Add simulations "
                "there, or cut it out under [constraints]."
            )


def share_cut_off(prior: Prior, samples: np.ndarray) -> np.ndarray:
    """About how much (n, n_boundaries) of each posterior each of the prior's boundaries removed.

    The likelihood is not known past the simulations. So the density of `samples` (n, m, d) at the
    boundary is continued for half a standard deviation, or as far as the stated prior reaches.
    For a Gaussian posterior that gives 0.16, 0.08 and 0.03 at 1, 1.5 and 2 sigma, against the
    exact 0.19, 0.07 and 0.02.
    """
    shares = np.zeros((len(samples), len(prior.boundaries)))
    for share, boundary in zip(shares.T, prior.boundaries, strict=True):
        distance = boundary.distance(prior.values(samples))
        layer = distance.std(1) / 4
        share[:] = (distance < layer[:, None]).mean(1) * np.minimum(2, boundary.depth / layer)
    return shares


def inequality(boundary: Boundary) -> str:
    """As it would be written under [constraints], such as "a + 0.5 * b ≤ 1.2"."""
    first, *others = np.array(boundary.coefficients)
    terms = zip(np.array(others) / first, boundary.names[1:], strict=True)
    rest = "".join(f" {'-' if c < 0 else '+'} {abs(c):.3g} * {name}" for c, name in terms)
    return f"{boundary.names[0]}{rest} {'≤' if first > 0 else '≥'} {boundary.limit / first:.4g}"


def cut_sentence(prior: Prior) -> str:
    hull = "their convex hull in the plane of {} and {}"
    each = (hull.format(*b.names) if len(b.names) > 1 else inequality(b) for b in prior.boundaries)
    limits = "; ".join(dict.fromkeys(each))
    return limits and f"The prior reaches beyond the simulations, and was cut to them: {limits}."


def simulated_region(names: list[str], theta: np.ndarray) -> Prior:
    """Where simulations theta (n, d) lie: their ranges, less any corners that they leave empty."""
    low, high = theta.min(0), theta.max(0)
    margins = (high - low) * reach_of(len(theta))
    ends = zip(names, low - margins, high + margins, strict=True)
    box = Prior({name: Marginal("uniform", a, b) for name, a, b in ends})
    return box.changed(boundaries=list(_empty_corners(box, _frame(names, theta), theta)))


def reach_of(n: int) -> float:
    """The share of their range by which n draws may stop short of their limits."""
    return 8 / max(n, 100)
