"""The CAMELS paper's figures of suites. Each takes findings by name, from `Analysis.examine`."""

from collections.abc import Mapping
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from skysieve.checks.coverage import LEVELS
from skysieve.checks.suites import Suite
from skysieve.errors import InputError
from skysieve.report import style
from skysieve.report.findings import Finding
from skysieve.report.observation_figures import MAX_CHANNELS, draw_map, three_rungs
from skysieve.report.style import GREY, panels, short, styled


def _suites(findings: Mapping[str, Finding]) -> tuple[dict[str, Suite], np.ndarray, str]:
    """The suites among `findings`, with their scales and unit."""
    suites = {name: finding.suite for name, finding in findings.items() if finding.suite}
    if not suites:
        raise InputError("This figure needs an observation of several fields, each judged alone.")
    first = findings[next(iter(suites))]
    return suites, first.verdict.scales, first.unit


@styled
def maps_side_by_side(findings: Mapping[str, Finding]) -> Figure:
    """Each observation's first map, on one colour scale for each channel (CAMELS Figure 2)."""
    maps = np.stack([finding.first_map[:MAX_CHANNELS] for finding in findings.values()], axis=1)
    if maps.ndim != 4:
        raise InputError("This figure needs maps, not vectors.")
    figure, axes = panels(maps[..., 0, 0].size, min(len(findings), 6), 2.5, 2.7)
    for ax, (channel, i) in zip(axes, np.ndindex(maps.shape[:2]), strict=True):
        low, high = np.nanquantile(maps[channel], [0.001, 0.999])
        draw_map(ax, maps[channel, i], vmin=low, vmax=high)
        ax.set_title(short(list(findings)[i]) + f", channel {channel}" * (len(maps) > 1))
    return figure


@styled
def evidence_distributions(findings: Mapping[str, Finding]) -> Figure:
    """Each suite's log p(summaries | scale) at three cuts, on its reference's (CAMELS Figure 5)."""
    suites, scales, unit = _suites(findings)
    references = {suite.reference: suite.reference_log_evidence for suite in suites.values()}
    rungs = three_rungs(len(scales))
    figure, axes = panels(len(rungs), 3, 3.4, 2.9)
    for ax, j in zip(axes, rungs, strict=True):
        faithful = np.concatenate([values[:, j] for values in references.values()])
        low, high = np.quantile(faithful, [0.02, 1])
        lowest = min(np.quantile(suite.log_evidence[:, j], 0.1) for suite in suites.values())
        # Far fields are piled in the first bin, so that the reference stays visible.
        span = max(high - low, 1e-3)
        ends = np.clip(lowest, low - 3 * span, low - 0.1 * span), high + 0.1 * span
        histogram = partial(ax.hist, bins=30, range=ends, density=True)
        for name, values in references.items():
            if name not in suites:
                histogram(values[:, j].clip(*ends), color=GREY, alpha=0.3, label=short(name))
        for i, (name, suite) in enumerate(suites.items()):
            shown = suite.log_evidence[:, j].clip(*ends)
            histogram(shown, histtype="step", color=f"C{i}", label=" " + short(name))
        ax.set(title=style.rung_title(scales[j], unit), xlabel="log evidence", yticks=[])
    axes[0].legend(fontsize=8)
    return figure


@styled
def percentile_and_area(findings: Mapping[str, Finding]) -> Figure:
    """How detectable each suite is against scale, and how miscalibrated (CAMELS Figure 6)."""
    suites, scales, unit = _suites(findings)
    figure, axes = panels(2 + any(suite.tarp for suite in suites.values()), 3, 3.5, 3.2)
    for i, (name, suite) in enumerate(suites.items()):
        curves = [
            (suite.percentile, suite.percentile_error),
            (suite.joint_percentile, suite.joint_percentile_error),
            *([(suite.tarp.area, suite.tarp.area_error)] if suite.tarp else []),
        ]
        for ax, (y, error) in zip(axes, curves, strict=False):
            x = style.rung_axis(ax, scales, unit)
            ax.plot(x, y, ".-", color=f"C{i}", label=" " + short(name))
            ax.fill_between(x, y - error, y + error, color=f"C{i}", alpha=0.2, linewidth=0)
    for ax, title in zip(axes, ("log evidence", "all tests"), strict=False):
        ax.axhline(50, color=GREY, linestyle=":", linewidth=1)
        ax.set(title=title, ylabel="mean percentile", ylim=(-2, max(70, ax.get_ylim()[1])))
    for ax in axes[2:]:
        ax.set(title="TARP", ylabel="miscalibration area", ylim=(0, None))
    axes[0].legend(fontsize=8)
    return figure


@styled
def tarp_by_scale(findings: Mapping[str, Finding]) -> Figure:
    """Each suite's TARP curve at each cut, above its histogram (CAMELS Figures 9 and 10)."""
    suites, scales, _ = _suites(findings)
    known = {name: suite.tarp for name, suite in suites.items() if suite.tarp}
    if not known:
        raise InputError("This figure needs a suite whose true parameters are known.")
    columns = min(len(known), 4)
    rows = -(-len(known) // columns)
    figure = Figure(figsize=(max(4, 2.8 * columns), 4.6 * rows), layout="constrained")
    colours = style.rung_colours(len(scales))
    grid = figure.add_gridspec(2 * rows, columns, height_ratios=[3, 2] * rows)
    for i, (name, tarp) in enumerate(known.items()):
        row, column = divmod(i, columns)
        top = figure.add_subplot(grid[2 * row, column])
        bottom = figure.add_subplot(grid[2 * row + 1, column], sharex=top)
        top.plot(LEVELS, LEVELS, color=GREY, linestyle=":")
        for k, f, colour in zip(scales, tarp.fractions.T, colours, strict=True):
            counts = np.histogram(f, LEVELS, weights=tarp.weights / tarp.weights.sum())[0]
            top.plot(LEVELS, np.append(0, counts.cumsum()), color=colour, label=style.rung_label(k))
            bottom.stairs(10 * counts.reshape(10, -1).sum(1), LEVELS[::2], color=colour)
        top.set(title=short(name), xlabel="credibility", ylabel="coverage", ylim=(0, 1))
        bottom.axhline(1, color=GREY, linestyle=":")
        bottom.set(xlabel="credibility of the truth", ylabel="density", xlim=(0, 1))
    figure.axes[0].legend(ncols=1 + len(scales) // 7, fontsize=7)
    return figure
