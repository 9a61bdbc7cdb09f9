"""Marginal posteriors, drawn from GetDist's boundary-corrected kernel density estimates.

GetDist's own plots are not used: they go through pyplot's global state, and read names as LaTeX.
"""

from collections.abc import Sequence

import numpy as np
from getdist import MCSamples
from matplotlib.axes import Axes

from skysieve.inference.fitted import hard_limits
from skysieve.report.style import symbol


def _estimator(*columns: np.ndarray) -> MCSamples:
    names = ["x", "y"][: len(columns)]
    ranges = {name: hard_limits(x).tolist() for name, x in zip(names, columns, strict=True)}
    # Scott's rule, in standard deviations. GetDist's own choice takes four times as long.
    width = min(1.1 * len(columns[0]) ** (-1 / (4 + len(columns))), 0.9)
    settings = {"smooth_scale_1D": width, "smooth_scale_2D": width, "fine_bins_2D": 96}
    return MCSamples(samples=np.transpose(columns), names=names, ranges=ranges, settings=settings)


def _reached(grid: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Which grid points lie among the samples. The others may be outside the prior."""
    return np.asarray(np.abs(grid - grid.clip(x.min(), x.max())) < (grid[1] - grid[0]) / 2)


def draw_contours(ax: Axes, x: np.ndarray, y: np.ndarray, colour: str, filled: bool) -> None:
    """The regions that hold 68% and 95% of the samples x and y (m,)."""
    density = _estimator(x, y).get2DDensity("x", "y")
    columns, rows = _reached(density.x, x), _reached(density.y, y)
    grid = density.x[columns], density.y[rows], density.P[np.ix_(rows, columns)]
    for level, alpha in zip(density.getContourLevels([0.95, 0.68]), (0.25, 0.5), strict=True):
        if filled:
            ax.contourf(*grid, [level, np.inf], colors=colour, alpha=alpha)
        else:
            ax.contour(*grid, [level], colors=colour, linewidths=1, linestyles="--")


def draw_marginal(
    ax: Axes, samples: np.ndarray, pair: tuple[int, int], colour: str, filled: bool = True
) -> None:
    """Contours of two columns of `samples` (m, d), or the density if `pair` names one twice."""
    x, y = samples[:, pair].T
    if not all(np.ptp(v) > 1e-11 * np.abs(v).max() for v in (x, y)):
        return  # a constant, up to rounding, has no density, and nor has NaN
    if pair[0] != pair[1]:
        draw_contours(ax, x, y, colour, filled)
    else:
        density = _estimator(x).get1DDensity("x")
        shown = _reached(density.x, x)
        ax.plot(density.x[shown], density.P[shown], "-" if filled else "--", color=colour)
        ax.set(ylim=(0, 1.08), yticks=[])


def label_marginal(
    ax: Axes, names: Sequence[str], pair: tuple[int, int], truth: np.ndarray | None
) -> None:
    """Name the axes of `draw_marginal`, and mark the true values (d,)."""
    a, b = pair
    ax.set(xlabel=symbol(names[a]), ylabel=symbol(names[b]) if a != b else "density")
    if truth is not None:
        ax.axvline(truth[a], color="black", linewidth=0.8)
        if a != b:
            ax.axhline(truth[b], color="black", linewidth=0.8)
