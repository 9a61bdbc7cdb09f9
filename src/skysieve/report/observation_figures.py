"""Figures of one observation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullLocator
from scipy.ndimage import gaussian_filter

from skysieve.checks.ranks import ALPHA, Verdict
from skysieve.errors import InputError
from skysieve.report.findings import Finding
from skysieve.report.style import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    RED,
    panels,
    rung_axis,
    rung_title,
    short,
    styled,
)

MAX_CHANNELS, MAX_CORNER, MAX_PICTURES = 8, 11, 8


def draw_map(ax: Axes, picture: np.ndarray, cmap: str = "magma", **limits: Any) -> AxesImage:
    """A tall strip is laid on its side. Masked pixels are grey."""
    picture = picture.T if picture.shape[0] > 2 * picture.shape[1] else picture
    ax.set(xticks=[], yticks=[], facecolor="#dddddd")
    ax.spines[:].set_visible(False)
    return ax.imshow(picture, cmap=cmap, origin="lower", **limits)


def three_rungs(n: int) -> list[int]:
    return sorted({0, n // 3 if n > 6 else n // 2, n - 1})


def pictures(
    shown: Sequence[np.ndarray], scales: np.ndarray, unit: str, names: Sequence[str]
) -> Figure:
    """`shown` has, for each rung, images (channels, ny, nx) or curves (channels, entries)."""
    rungs = np.unique(np.linspace(0, len(scales) - 1, MAX_PICTURES).round().astype(int))
    channels = min(len(shown[0]), MAX_CHANNELS)
    sides = shown[0].shape[1:]
    strip = min(sides) / max(sides) if max(sides) > 2 * min(sides) else None
    aspect = min(1.0, sides[0] / sides[-1])
    layout = (1, 9.0, 0.35 + 9 * strip) if strip else (len(rungs), 2.0, 0.15 + 2.0 * aspect)
    figure, axes = panels(channels * len(rungs), *layout)
    for ax, (channel, column) in zip(axes, np.ndindex(channels, len(rungs)), strict=True):
        picture, finest = shown[rungs[column]][channel], shown[-1][channel]
        if picture.ndim == 2:
            draw_map(ax, picture)
        else:
            reach = max(3.0, 1.1 * np.nanmax(np.abs(finest), initial=0))
            ax.axhspan(-1, 1, color=GREY, alpha=0.2, linewidth=0)
            ax.plot(picture, ".-", color=BLUE)
            ax.set(xlabel="entry", xlim=(-0.5, len(picture) - 0.5), ylim=(-reach, reach))
            ax.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        if channel == 0:
            ax.set_title(rung_title(scales[rungs[column]], unit))
        if column == 0 and len(shown[0]) > 1:
            ax.set_ylabel(short(names[channel], 14))
    return figure


def draw_p_values(ax: Axes, verdict: Verdict, unit: str) -> None:
    x = rung_axis(ax, verdict.scales, unit)
    low, median, high = np.quantile(verdict.p_values, [0.16, 0.5, 0.84], axis=0)
    if len(verdict.p_value) > 1:
        ax.fill_between(x, low, high, color=BLUE, alpha=0.2, linewidth=0)
    elif trusted := (verdict.scales <= verdict.trusted_scale[0]).sum():
        ax.axvspan(-0.4, min(trusted - 0.5, len(x) - 0.6), color=GREEN, alpha=0.12, linewidth=0)
        ax.text(0.02, 0.96, "trusted", color=GREEN, transform=ax.transAxes, va="top")
    ax.plot(x, median, "o-", color=BLUE, label="all tests", zorder=3)
    ax.axhline(ALPHA, color=RED, linestyle="--", linewidth=1)
    ax.axhline(verdict.smallest_p_value, color=GREY, linestyle=":", linewidth=1)
    ax.set(yscale="log", ylabel="p-value")
    ticks = [1, 0.3, 0.1, ALPHA, 0.01, 0.003, 0.001, 1e-4, 1e-5]
    ax.set_yticks(ticks, [f"{tick:g}" for tick in ticks])
    ax.yaxis.set_minor_locator(NullLocator())
    ax.set_ylim(verdict.smallest_p_value / 1.5, 2)


def p_values(verdict: Verdict, unit: str) -> Figure:
    """The p-value at each rung. Beside it, each test's, or for many fields the share failing."""
    figure, (left, right) = panels(2, 2, 4.8, 3.2)
    draw_p_values(left, verdict, unit)
    x = rung_axis(right, verdict.scales, unit)
    if len(verdict.p_value) == 1:
        p = verdict.test_p_values[0].T
        right.imshow(-np.log10(p), cmap="Reds", vmin=0.7, vmax=3.5, aspect="auto")
        for (i, j), value in np.ndenumerate(p if len(x) <= 10 else p[:0]):
            colour = "white" if value < 0.004 else "black"
            right.text(j, i, f"{value:.2g}", ha="center", va="center", size=8, color=colour)
        right.set_yticks(range(len(p)), verdict.tests)
        right.set_xlim(-0.5, len(x) - 0.5)
    else:
        for test, p in zip(verdict.tests, np.moveaxis(verdict.test_p_values, 2, 0), strict=True):
            right.plot(x, (p <= ALPHA).mean(0), ".-", linewidth=1, label=test)
        right.plot(x, (verdict.p_values <= ALPHA).mean(0), "o-", color="black", label="all tests")
        right.axhline(ALPHA, color=RED, linestyle="--", linewidth=1)
        right.set(ylabel="share of fields with p ≤ 0.05", ylim=(-0.02, 1.02))
        right.legend(fontsize=7)
    return figure


def draw_contours(ax: Axes, x: np.ndarray, y: np.ndarray, colour: str, filled: bool) -> None:
    """The 68% and 95% regions. Smoothing reflects at the edges, which may be the prior's."""
    counts, *edges = np.histogram2d(x, y, bins=44)
    widths = [0.9 * len(v) ** (-1 / 6) * 44 * v.std() / (np.ptp(v) or 1) for v in (x, y)]  # Scott
    density = np.pad(gaussian_filter(counts, widths, mode="reflect"), 1)
    ordered = np.sort(density.ravel())[::-1]
    levels = ordered[np.searchsorted(np.cumsum(ordered) / ordered.sum(), [0.95, 0.68])]
    grid = [np.concatenate([e[:1], (e[1:] + e[:-1]) / 2, e[-1:]]) for e in edges]
    for level, alpha in zip(levels, (0.25, 0.5), strict=True):
        if filled:
            ax.contourf(*grid, density.T, [level, 2 * ordered[0]], colors=colour, alpha=alpha)
        else:
            ax.contour(*grid, density.T, [level], colors=colour, linewidths=1, linestyles="--")


def corner(
    sets: Sequence[tuple[str, np.ndarray, str, bool]],
    names: Sequence[str],
    truth: np.ndarray | None,
) -> Figure:
    """`sets` holds a label, samples (m, d), a colour, and whether to fill the contours."""
    sets = [entry for entry in sets if np.isfinite(entry[1]).all()]
    d = min(len(names), MAX_CORNER)
    size = min(max(10.0, 1.15 * d), 2.0 + 1.7 * d)
    figure = Figure(figsize=(max(size, 5), size), layout="constrained")
    axes = figure.subplots(d, d, squeeze=False, sharex="col")
    for (i, j), ax in np.ndenumerate(axes):
        if j > i:
            ax.set_axis_off()
            continue
        for _, samples, colour, filled in sets:
            if i == j:
                counts, edges = np.histogram(samples[:, i], 40)
                curve = gaussian_filter(counts.astype(float), 1.2, mode="reflect")
                centres = (edges[1:] + edges[:-1]) / 2
                ax.plot(centres, curve / curve.max(), "-" if filled else "--", color=colour)
            else:
                draw_contours(ax, samples[:, j], samples[:, i], colour, filled)
        if truth is not None:
            ax.axvline(truth[j], color="black", linewidth=0.8)
            if i > j:
                ax.axhline(truth[i], color="black", linewidth=0.8)
        ax.xaxis.set_major_locator(MaxNLocator(4 if d < 5 else 3))
        ax.yaxis.set_major_locator(NullLocator() if i == j else MaxNLocator(4))
        ax.tick_params(labelleft=j == 0, labelsize=8 if d < 8 else 7)
        ax.set(xlabel=short(names[j]) * (i == d - 1), ylabel=short(names[i]) * (j == 0 < i))
    for i in range(d):
        axes[i, i].set_ylim(0, 1.08)
        for ax in axes[i, :i]:
            ax.set_ylim(axes[i, i].get_xlim())
    lines = [Line2D([], [], color=c, ls="-" if filled else "--") for *_, c, filled in sets]
    where: Any = "upper right" if d > 1 else "outside upper right"
    figure.legend(lines, [label for label, *_ in sets], loc=where)
    return figure


@styled
def posteriors_against_scale(finding: Finding) -> Figure:
    """The CAMELS paper's Figure 4: the posterior at three cuts, for pairs of parameters in turn."""
    if np.isnan(finding.samples).any():
        raise InputError("There is nothing to draw: it is blinded, or a sampler failed.")
    scales, names = finding.verdict.scales, finding.names
    d = min(len(names), MAX_CORNER)
    pairs = [(min(i, max(d - 2, 0)), min(i + 1, d - 1)) for i in range(0, d, 2)]
    figure, axes = panels(len(pairs), 4, 3.6 if d > 2 else 5.2, 3.5)
    rungs = dict(zip(three_rungs(len(scales))[::-1], (BLUE, ORANGE, GREY), strict=False))
    for ax, (a, b) in zip(axes, pairs, strict=True):
        for j, colour in reversed(rungs.items()):
            if a == b:
                ax.hist(finding.samples[j, :, a], 40, density=True, histtype="step", color=colour)
            else:
                draw_contours(ax, finding.samples[j, :, a], finding.samples[j, :, b], colour, True)
        if finding.truth is not None:
            ax.axvline(finding.truth[a], color="black", linewidth=0.8)
            ax.axhline(finding.truth[b] if a != b else 0, color="black", linewidth=0.8)
        ax.set(xlabel=short(names[a]), ylabel=short(names[b]) if a != b else "density")
    lines = [Line2D([], [], color=colour, linewidth=5, alpha=0.6) for colour in rungs.values()]
    labels = [rung_title(scales[j], finding.unit) for j in rungs]
    figure.legend(lines, labels, loc="outside upper center", ncols=3, fontsize=8)
    return figure


def tightening(
    samples: np.ndarray,
    scales: np.ndarray,
    trusted_scale: float,
    names: Sequence[str],
    unit: str,
    truth: np.ndarray | None,
) -> Figure:
    """Each parameter's 68% and 95% intervals at each rung, from samples (n_scales, m, d)."""
    figure, axes = panels(len(names), 3, 3.4, 2.6)
    q = np.quantile(samples, [0.025, 0.16, 0.5, 0.84, 0.975], axis=1)
    colours = [BLUE if k <= trusted_scale else RED for k in scales]
    for i, (ax, name) in enumerate(zip(axes, names, strict=True)):
        x = rung_axis(ax, scales, unit)
        ax.vlines(x, q[0, :, i], q[4, :, i], colours, linewidth=1)
        ax.vlines(x, q[1, :, i], q[3, :, i], colours, linewidth=5)
        ax.plot(x, q[2, :, i], "_", color="white", markersize=5)
        if truth is not None:
            ax.axhline(truth[i], color="black", linewidth=0.8)
        ax.set_ylabel(short(name))
    return figure
