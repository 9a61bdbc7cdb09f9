"""Where an observation is wrong: in scale, and on the map."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from skysieve.checks.diagnosis import Cause
from skysieve.errors import InputError
from skysieve.report.findings import Finding
from skysieve.report.observation_figures import draw_map
from skysieve.report.style import BLUE, GREY, RED, band_axis, panels, short, styled


def _draw_cause(ax: Axes, cause: Cause, unit: str) -> None:
    low, high = cause.bands.T
    x = band_axis(ax, high, unit, cause.family == "entries")
    departs = (low >= cause.band[0]) & (high <= cause.band[1])
    y, above, below = cause.offsets, cause.errors, -cause.errors
    if cause.fraction is not None:
        y, above, below = (100 * np.expm1(v.clip(-50, 50)) for v in (y, above, below))
    else:  # these statistics are of the preprocessed field, and have no unit that a user knows
        y, above, below = (v / cause.errors for v in (y, above, below))
    ax.bar(x, above - below, 1, below, color=GREY, alpha=0.25, linewidth=0)
    ax.axhline(0, color=GREY, linewidth=0.8)
    ax.scatter(x, y, 16, np.where(departs, RED, BLUE), zorder=3)
    ax.yaxis.set_major_locator(MaxNLocator(5))
    reach = 2 * np.abs(y[departs]).max()
    ax.set_ylim(
        max(-reach, min(below.min(), y.min()) - reach / 20),
        min(reach, max(above.max(), y.max()) + reach / 20),
    )
    ax.set_title(short(cause.statistic, 40))
    ax.set_ylabel("observed - expected" + (" [σ]" if cause.fraction is None else " [%]"))


@styled
def where_it_is_wrong(finding: Finding) -> Figure:
    """The field beside its anomaly map, and the two most discrepant statistics against scale."""
    causes = finding.diagnosis.causes[:2]
    anomaly = finding.anomaly
    if not causes and anomaly is None:
        raise InputError("There is nothing to draw: no statistic departs clearly.")
    figure, axes = panels(len(causes) + 2 * (anomaly is not None), 2, 4.2, 3.3)
    for ax, cause in zip(axes[::-1], causes[::-1], strict=False):
        _draw_cause(ax, cause, finding.unit)
    if anomaly is not None:
        is_cube = finding.diagnosis.anomaly is not None and finding.diagnosis.anomaly.ndim == 3
        draw_map(axes[0], finding.pictures[-1][0])
        image = draw_map(axes[1], anomaly, "Reds", vmin=0.3, vmax=max(1.5, np.nanmax(anomaly)))
        figure.colorbar(image, ax=axes[1], shrink=0.85)
        if np.nanmin(anomaly) < 1 < np.nanmax(anomaly):
            outline = np.nan_to_num(np.asarray(image.get_array()))
            axes[1].contour(outline, [1], colors="black", linewidths=0.8)
        axes[0].set_title("the field's middle slice" if is_cube else "the field")
        axes[1].set_title("largest anomaly along axis 0" if is_cube else "anomaly")
    return figure
