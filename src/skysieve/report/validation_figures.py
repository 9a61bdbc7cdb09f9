"""The DES paper's figures of validation, and that of the search for a cut."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from skysieve.checks.predictive import Predictive
from skysieve.checks.robustness import MAX_OFFSET, MAX_SHIFT, Robustness
from skysieve.inference.summary import covariance
from skysieve.report import style
from skysieve.report.contours import draw_marginal, label_marginal
from skysieve.report.findings import Recovered
from skysieve.report.observation_figures import MAX_CHANNELS
from skysieve.report.style import BLUE, GREEN, GREY, RED, panels, short, styled, symbol
from skysieve.summaries.statistics import Family

MAX_REALISATIONS = 15
RADIUS_68 = 1.515
"""The Mahalanobis radius that holds 68% of a Gaussian in two dimensions."""


def _ellipse(c: np.ndarray, sigmas: float) -> np.ndarray:
    """The points (2, m) at that Mahalanobis distance, for the covariance c (2, 2)."""
    angle = np.linspace(0, 2 * np.pi, 100)
    variances, axes = np.linalg.eigh(c)
    return np.asarray(sigmas * axes * variances.clip(0) ** 0.5 @ [np.cos(angle), np.sin(angle)])


@styled
def recovery_of_truth(found: Recovered) -> Figure:
    """The joint posterior of mocks at one point, against the truth (DES paper, Figure 7)."""
    pairs = list(combinations(range(len(found.names)), 2))
    pairs = sorted(pairs, key=lambda pair: list(pair) != found.result.plane)[:3] or [(0, 0)]
    figure, axes = panels(len(pairs), 3, 3.5 if len(pairs) > 1 else 5.5, 3.6)
    one = covariance(found.alone).mean(0)
    for ax, (a, b) in zip(axes, pairs, strict=True):
        draw_marginal(ax, found.together, (a, b), BLUE)
        label_marginal(ax, found.names, (a, b), found.truth)
        if a == b:
            reach = MAX_OFFSET * np.sqrt(one[a, a])
            ax.axvspan(found.truth[a] - reach, found.truth[a] + reach, color=RED, alpha=0.15)
            continue
        for samples in found.alone[:MAX_REALISATIONS][..., [a, b]]:
            outline = samples.mean(0)[:, None] + _ellipse(covariance(samples), RADIUS_68)
            ax.plot(*outline, color=GREY, alpha=0.35, linewidth=0.7)
        tolerance = _ellipse(one[np.ix_([a, b], [a, b])], MAX_OFFSET)
        ax.plot(*found.truth[[a, b], None] + tolerance, color=RED)
        ax.plot(*found.together[:, [a, b]].mean(0), "o", color=BLUE, markersize=4)
    labels = {"joint posterior": BLUE, f"{MAX_OFFSET} σ of one field": RED}
    style.legend_above(figure, labels | {"single fields, 68%": GREY})
    return figure


def _shifts_in_plane(ax: Axes, found: Robustness, rung: int) -> None:
    shifts = [one.shifts[rung] for one in found.contaminations]
    usable = [shift for shift in shifts if np.isfinite(shift.sigmas)]
    if usable:
        ax.plot(*_ellipse(usable[0].covariance[:2, :2], MAX_SHIFT), color=RED, linestyle="--")
    ax.plot(0, 0, "+", color="black", markersize=9)
    for i, shift in enumerate(shifts):
        ax.plot(*shift.offset[:2], "o", color=f"C{i}")
    ax.set(xlabel=f"shift of {symbol(found.plane[0])}", ylabel=f"shift of {symbol(found.plane[1])}")
    ax.locator_params(axis="x", nbins=4)


@styled
def contamination_shifts(found: Robustness, scales: np.ndarray, unit: str = "") -> Figure:
    """Each contamination's bias and detection rate at the ladder's `scales` (DES Figure 8)."""
    figure, (bias, seen, *plane) = panels(2 + (len(found.plane) > 1), 3, 3.5, 3.4)
    rung = np.searchsorted(scales, found.cut.max() or scales[-1])
    x = style.rung_axis(bias, scales, unit)
    style.rung_axis(seen, scales, unit)
    for i, one in enumerate(found.contaminations):
        y, error = np.array([(shift.sigmas, shift.error) for shift in one.shifts]).T
        y = np.where(np.isfinite(y), y, np.nan)
        bias.errorbar(x, y, error, fmt=".-", color=f"C{i}", label=" " + short(one.name))
        seen.plot(x, one.detected, ".-", color=f"C{i}")
        seen.plot(x, one.false_alarms, ":", color=f"C{i}", linewidth=1)
        for ax, values in ((bias, y), (seen, one.detected)):
            ax.plot(x[one.dangerous], values[one.dangerous], "o", ms=11, mfc="none", color=RED)
    bias.axhline(MAX_SHIFT, color=RED, linestyle="--", linewidth=1)
    bias.set_yscale("symlog", linthresh=MAX_SHIFT, linscale=0.6)
    top = 1.5 * max(bias.get_ylim()[1], 0.7)
    ticks = [tick for tick in (0, MAX_SHIFT, 1, 3, 10, 30, 100) if tick < top]
    bias.set_yticks(ticks, [f"{tick:g}" for tick in ticks])
    bias.set(title="bias", ylabel="shift [σ]", ylim=(0, top))
    bias.legend(fontsize=8)
    seen.set(title="detection", ylabel="detection rate", ylim=(-0.05, 1.05))
    for ax in plane:
        _shifts_in_plane(ax, found, int(rung))
        ax.set_title(style.rung_title(scales[rung], unit))
    return figure


@styled
def cut_search(found: Robustness, probes: list[str], unit: str = "") -> Figure:
    """The figure of merit of the best few cuts that were tried, and of those near the choice."""
    order = np.argsort(found.merits)
    is_chosen = (found.tried == found.cut).all(1)
    place = int(is_chosen[order].argmax()) if found.cut.any() else len(order)
    ranks = np.arange(len(order))
    rows = order[np.union1d(ranks[-4:], ranks[max(place - 4, 0) :][:12])]
    figure, (ax,) = panels(1, 1, 7, 1.1 + 0.28 * len(rows))
    ax.barh(range(len(rows)), found.merits[rows], color=np.where(found.passed[rows], GREEN, GREY))
    words = [
        " / ".join(style.rung_label(k) if k else "off" for k in cut) for cut in found.tried[rows]
    ]
    ax.set_yticks(range(len(rows)), words)
    for y, row in enumerate(rows):
        note = "chosen" if is_chosen[row] else "" if found.passed[row] else "biased"
        ax.text(found.merits[row], y, f" {found.merits[row]:.4g} {note}", va="center", size=8)
    which = " / ".join(short(probe, 12) for probe in probes) if len(probes) > 1 else "scale cut"
    ax.set(xlabel="figure of merit", ylabel=style.with_unit(which, unit))
    ax.set_xlim(0, 1.25 * found.merits.max() or 1)
    return figure


def _draw_series(ax: Axes, found: Predictive, rows: np.ndarray, unit: str) -> None:
    label = found.labels[rows[0]]
    is_power, is_entry = label.family == Family.POWER, label.family == Family.ENTRIES
    values = np.vstack([found.predicted[:, rows], found.observed[rows]])
    if is_power:
        values = np.exp(values.clip(-600, 600)) / (1 if found.relative else found.modes[rows])
    elif not (found.relative or is_entry):
        values = np.tanh(values)
    low, median, high, observed = values
    used = found.used[rows]
    if is_entry:
        x = style.band_axis(ax, np.array([found.labels[i].band[1] for i in rows]), unit, is_entry)
    else:
        x = found.centres[rows]
        ax.set(xscale="log", xlabel=found.abscissa)
    ax.fill_between(x, low, high, color=BLUE, alpha=0.2, linewidth=0)
    ax.plot(x, median, color=BLUE, linewidth=1)
    ax.plot(x[used], observed[used], "o", color="black", markersize=4)
    ax.plot(x[~used], observed[~used], "o", color=GREY, markerfacecolor="white", markersize=4)
    absolute, relative = label.name, "observed - predicted, in atanh"
    if is_power:
        absolute, relative = found.spectrum, "observed / predicted"
    elif is_entry:
        absolute, relative = "value", "(observed - predicted) / σ"
    ax.set_ylabel(relative if found.relative else absolute)
    if is_power and not found.relative:
        ax.set_yscale("log")


@styled
def predicted_spectra(found: Predictive, unit: str = "", names: Sequence[str] = ()) -> Figure:
    """Spectra in their 95% posterior predictive bands, by channels' `names` (DES Figure 9)."""
    channels = sorted({label.channels for label in found.labels}, key=lambda c: (len(c), c))
    shown = channels[:MAX_CHANNELS]
    series = [np.flatnonzero([s.channels == c for s in found.labels]) for c in shown]
    views = [found.differences()]
    if not found.relative and len(series) <= 3:
        views.insert(0, found)
    columns = 2 * len(views) if len(series) < 3 else 3
    figure, axes = panels(len(series) * len(views), columns, 3.6, 2.9)
    for ax, (view, i) in zip(axes, np.ndindex(len(views), len(series)), strict=True):
        _draw_series(ax, views[view], series[i], unit)
        if len(channels) > 1:
            titles = (short(names[c]) if names else f"channel {c}" for c in shown[i])
            ax.set_title(" and ".join(titles))
    return figure
