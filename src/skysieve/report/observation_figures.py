"""Figures of one observation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullLocator

from skysieve.checks.ranks import ALPHA, Verdict
from skysieve.errors import InputError
from skysieve.report import style
from skysieve.report.contours import draw_marginal, label_marginal
from skysieve.report.findings import Finding
from skysieve.report.style import (
    ALONE,
    AS_THEY_ARE,
    BLUE,
    GREEN,
    GREY,
    OTHERS,
    QUOTED,
    RED,
    UNTRUSTED,
    panels,
    short,
    styled,
    symbol,
)
from skysieve.report.words import label_of_test

MAX_CHANNELS = 8
MAX_CORNER = 11
MAX_PICTURES = 8


def draw_map(ax: Axes, picture: np.ndarray, cmap: str = "magma", **limits: Any) -> AxesImage:
    """Show a map, with masked pixels in grey. A tall strip is laid on its side."""
    picture = picture.T if picture.shape[0] > 2 * picture.shape[1] else picture
    ax.set(xticks=[], yticks=[], facecolor="#dddddd")
    ax.spines[:].set_visible(False)
    return ax.imshow(picture, cmap=cmap, origin="lower", **limits)


def three_rungs(n: int) -> list[int]:
    """The coarsest, a middle and the finest of n rungs."""
    return sorted({0, n // 3 if n > 6 else n // 2, n - 1})


def pictures(
    shown: Sequence[np.ndarray], scales: np.ndarray, unit: str, names: Sequence[str]
) -> Figure:
    """The field at each rung, from images (channels, ny, nx) or curves (channels, entries)."""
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
            ax.set_title(style.rung_title(scales[rungs[column]], unit))
        if column == 0 and len(shown[0]) > 1:
            ax.set_ylabel(short(names[channel], 14))
    return figure


def draw_p_values(ax: Axes, verdict: Verdict, unit: str) -> None:
    """The p-value against scale. Of many fields, the median and the central 68%."""
    x = style.rung_axis(ax, verdict.scales, unit)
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
    x = style.rung_axis(right, verdict.scales, unit)
    if len(verdict.p_value) == 1:
        p = verdict.test_p_values[0].T
        right.imshow(-np.log10(p), cmap="Reds", vmin=0.7, vmax=3.5, aspect="auto")
        for (i, j), value in np.ndenumerate(p if len(x) <= 10 else p[:0]):
            colour = "white" if value < 0.004 else "black"
            right.text(j, i, f"{value:.2g}", ha="center", va="center", size=8, color=colour)
        right.set_yticks(range(len(p)), [short(label_of_test(t)) for t in verdict.tests])
        right.set_xlim(-0.5, len(x) - 0.5)
    else:
        for test, p in zip(verdict.tests, np.moveaxis(verdict.test_p_values, 2, 0), strict=True):
            right.plot(x, (p <= ALPHA).mean(0), ".-", linewidth=1, label=short(label_of_test(test)))
        right.plot(x, (verdict.p_values <= ALPHA).mean(0), "o-", color="black", label="all tests")
        right.axhline(ALPHA, color=RED, linestyle="--", linewidth=1)
        right.set(ylabel="share of fields with p ≤ 0.05", ylim=(-0.02, 1.02))
        right.legend(fontsize=7)
    return figure


def corner(
    sets: Sequence[tuple[str, np.ndarray, str, bool]],
    names: Sequence[str],
    truth: np.ndarray | None,
) -> Figure:
    """A corner plot. Each of `sets` is a label, samples (m, d), a colour and whether to fill.

    A set has NaN for a parameter that it lacks.
    """
    sets = [entry for entry in sets if np.isfinite(entry[1]).any()]
    d = min(len(names), MAX_CORNER)
    size = min(max(10.0, 1.15 * d), 2.0 + 1.4 * d)
    figure = Figure(figsize=(max(size, 5), size), layout="constrained")
    axes = figure.subplots(d, d, squeeze=False, sharex="col")
    for (i, j), ax in np.ndenumerate(axes):
        if j > i:
            ax.set_axis_off()
            continue
        for _, samples, colour, filled in sets:
            draw_marginal(ax, samples, (j, i), colour, filled)
        label_marginal(ax, names, (j, i), truth)
        ax.locator_params(axis="x" if i == j else "both", nbins=4 if d < 5 else 3)
        ax.tick_params(labelsize=8 if d < 8 else 7)
        ax.label_outer()
    for i, j in zip(*np.tril_indices(d, -1), strict=True):
        axes[i, j].set_ylim(axes[i, i].get_xlim())
    lines = [Line2D([], [], color=c, ls="-" if filled else "--") for *_, c, filled in sets]
    where: Any = "upper right" if d > 1 else "outside upper right"
    figure.legend(lines, [label for label, *_ in sets], loc=where)
    return figure


def _title(cut: np.ndarray, unit: str) -> str:
    return style.rung_title(cut[0], unit) if len(set(cut)) == 1 else "each probe's own cut"


def _result(finding: Finding) -> tuple[str, np.ndarray, str, bool]:
    """The quoted posterior, as a set of `corner`."""
    doubted, title = (
        bool(finding.doubts[finding.shown]),
        _title(finding.cut[finding.shown], finding.unit),
    )
    label = "NOT trusted" if doubted else "the result"
    label += f": {'with systematics, ' * bool(finding.marginalised)}{title}"
    return label, finding.quoted, UNTRUSTED if doubted else QUOTED, True


def _plain_cut(finding: Finding) -> np.ndarray:
    """The default cut (n_probes,) for the simulations as they are."""
    return finding.marginalised.cut_without if finding.marginalised else finding.cut[finding.shown]


@styled
def quoted_posterior(finding: Finding) -> Figure:
    """A corner plot of the result, beside what it would be without its allowances."""
    own, unit, finest, sets = finding.marginalised, finding.unit, finding.verdict.scales[-1], []
    without = "without systematics, " * bool(own)
    if own:
        sets.append(
            (without + _title(own.cut_without, unit), own.samples_without, AS_THEY_ARE, False)
        )
    if finding.alone is not None:
        sets.append(("without other experiments", finding.alone, ALONE, False))
    sets.append(_result(finding))
    if (_plain_cut(finding) != finest).any():
        label = f"NOT trusted: {without}{style.rung_title(finest, unit)}"
        sets.append((label, finding.samples[-1], UNTRUSTED, False))
    if not any(np.isfinite(samples).all() for _, samples, *_ in sets):
        raise InputError("There is nothing to draw: it is blinded, or a sampler failed.")
    return corner(sets, finding.names + finding.derived, finding.truth)


@styled
def posteriors_against_scale(finding: Finding) -> Figure:
    """The result, and the posterior at three cuts, in pairs of parameters (CAMELS Figure 4)."""
    if np.isnan(finding.samples).any():
        raise InputError("There is nothing to draw: it is blinded, or a sampler failed.")
    scales, names = finding.verdict.scales, finding.names
    d = min(len(names), MAX_CORNER)
    pairs = [(min(i, max(d - 2, 0)), min(i + 1, d - 1)) for i in range(0, d, 2)]
    figure, axes = panels(len(pairs), 4, 3.6 if d > 2 else 5.2, 3.5)
    limit, sets = _plain_cut(finding).min(), []
    trusted = int((scales <= limit).sum())
    is_result = (
        not (finding.marginalised or finding.assumes_more)
        and np.ptp(finding.cut[finding.shown].clip(max=1e30)) == 0
    )
    # The coarsest, the finest that is trusted, and the finest of all.
    for j in sorted(
        {0, max(trusted - 1, 0), len(scales) - 1}
        if trusted < len(scales)
        else three_rungs(len(scales))
    ):
        title = style.rung_title(scales[j], finding.unit)
        if j >= trusted:
            sets.append((f"NOT trusted: {title}", finding.samples[j], UNTRUSTED, False))
        elif not (is_result and scales[j] == limit):
            sets.append(
                (
                    title,
                    finding.samples[j],
                    AS_THEY_ARE if scales[j] == limit else OTHERS[len(sets)],
                    False,
                )
            )
    sets += [_result(finding)] * bool(np.isfinite(finding.quoted).all())
    for ax, pair in zip(axes, pairs, strict=True):
        for _, samples, colour, filled in sets:
            draw_marginal(ax, samples, pair, colour, filled)
        label_marginal(ax, names, pair, finding.truth)
    style.legend_above(figure, {label: colour for label, _, colour, _ in sets}, 2)
    return figure


def tightening(finding: Finding) -> Figure:
    """Each parameter's 68% and 95% intervals at each rung, beside the result's 68%."""
    samples, scales, unit, truth = (
        finding.samples,
        finding.verdict.scales,
        finding.unit,
        finding.truth,
    )
    names, trusted_scale = finding.names + finding.derived, _plain_cut(finding).min()
    figure, axes = panels(len(names), 3, 3.4, 2.6)
    q = np.quantile(samples, [0.025, 0.16, 0.5, 0.84, 0.975], axis=1)
    colours = [AS_THEY_ARE if k <= trusted_scale else UNTRUSTED for k in scales]
    for i, (ax, name) in enumerate(zip(axes, names, strict=True)):
        x = style.rung_axis(ax, scales, unit)
        ax.vlines(x, q[0, :, i], q[4, :, i], colours, linewidth=1)
        ax.vlines(x, q[1, :, i], q[3, :, i], colours, linewidth=5)
        ax.plot(x, q[2, :, i], "_", color="white", markersize=5)
        if truth is not None:
            ax.axhline(truth[i], color="black", linewidth=0.8)
        if np.isfinite(result := finding.quoted[:, i]).all():
            ax.axhspan(
                *np.quantile(result, [0.16, 0.84]), color=_result(finding)[2], alpha=0.2, lw=0
            )
        ax.set_ylabel(symbol(name))
    return figure
