"""Figures of the trained analysis itself."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from skysieve.checks.coverage import LEVELS, Coverage
from skysieve.checks.validation import Predictions
from skysieve.report import style
from skysieve.report.style import BLUE, GREY, ORANGE, panels, styled, symbol


@styled
def predicted_against_true(predictions: Predictions, names: Sequence[str]) -> Figure:
    """Posterior medians and 68% intervals against the truth (CAMELS paper, Figures 7 and 8)."""
    known = np.flatnonzero(np.isfinite(predictions.truth).all(0)).tolist()
    figure, axes = panels(len(known), 3, 3.3, 3.1)
    low, median, high = predictions.low.T, predictions.median.T, predictions.high.T
    for i, ax in zip(known, axes, strict=True):
        truth = predictions.truth[:, i]
        ax.vlines(truth, low[i], high[i], BLUE, alpha=0.25, linewidth=1)
        ax.plot(truth, median[i], ".", color=BLUE, markersize=3)
        ends = [min(truth.min(), np.nanmin(low[i])), max(truth.max(), np.nanmax(high[i]))]
        ax.plot(ends, ends, color="black", linewidth=0.8)
        rmse = np.sqrt(np.nanmean((predictions.mean[:, i] - truth) ** 2))
        ax.set(xlabel=f"true {symbol(names[i])}", ylabel="inferred", title=f"RMSE {rmse:.2g}")
    return figure


def coverage_curves(coverage: Coverage, unit: str) -> Figure:
    """Expected coverage at each rung, by TARP and by HPD regions, and the information gained."""
    figure, (*tests, gain) = panels(3, 3, 3.4, 3.2)
    colours = style.rung_colours(len(coverage.scales))
    for i, (ax, name) in enumerate(zip(tests, ("TARP", "HPD"), strict=True)):
        band = 2 * coverage.curve_errors[:, i].mean(0)
        ax.fill_between(LEVELS, LEVELS - band, LEVELS + band, color=GREY, alpha=0.25, linewidth=0)
        for k, curve, colour in zip(coverage.scales, coverage.curves[:, i], colours, strict=True):
            ax.plot(LEVELS, curve, color=colour, linewidth=1.2, label=style.rung_label(k))
        ax.set(title=name, xlabel="credibility", ylabel="coverage", xlim=(0, 1), ylim=(0, 1))
    tests[0].legend(ncols=1 + len(colours) // 9, fontsize=8)
    x = style.rung_axis(gain, coverage.scales, unit)
    gain.errorbar(x, coverage.information_bits, coverage.information_errors, fmt="o-", color=BLUE)
    gain.axhline(0, color=GREY, linewidth=0.8)
    gain.set(title="information gain", ylabel="bits")
    return figure


def training_curves(histories: Mapping[str, Sequence[Sequence[float | None]]]) -> Figure:
    figure, axes = panels(len(histories), 3, 3.4, 2.7)
    for ax, (name, history) in zip(axes, histories.items(), strict=True):
        step, training, validation = np.array(history, dtype=float).T
        best = np.nanargmin(validation)
        shown = slice(int(best > 1), None)  # an untrained loss would flatten the rest
        ax.plot(step[shown], training[shown], color=BLUE, label="training")
        ax.plot(step[shown], validation[shown], color=ORANGE, label="validation")
        ax.plot(step[best], validation[best], "o", color=ORANGE)
        ax.set(title=name, xlabel="step", ylabel="loss [nats]")
    axes[0].legend()
    return figure
