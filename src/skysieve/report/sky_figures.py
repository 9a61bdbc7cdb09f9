"""Pictures of a survey's maps, and of its source bias."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, Normalize
from matplotlib.figure import Figure

from skysieve.geometry.pixels import Pixels, coordinates
from skysieve.geometry.sphere import beam
from skysieve.report.style import GREY, panels, short, styled, symbol
from skysieve.survey.survey import Survey

SMOOTHING_ARCMIN = 20.0
WIDTH = 640


def _graticule(ax: Axes, directions: np.ndarray, extent: Any) -> None:
    ra, dec = coordinates(directions)
    style: dict[str, Any] = {"colors": GREY, "linewidths": 0.3, "linestyles": "solid", "zorder": 0}
    ax.contour(dec, np.arange(-60, 61, 30), extent=extent, **style)
    meridians = np.where(np.abs(dec) < 80, np.sin(np.radians(6 * ra)), np.nan)
    ax.contour(meridians, [0], extent=extent, **style)


@styled
def sky_maps(survey: Survey, maps: np.ndarray) -> Figure:
    """A mock's or a catalogue's maps (n_sources + n_lenses, n_pixels), as they lie on the sky."""
    footprint = survey.footprint
    smoothing = beam(np.radians(SMOOTHING_ARCMIN / 60), min(footprint.rings.lmax, 600))
    pixels = Pixels(footprint.nside, footprint.pixels)
    extent: Any
    places, directions, extent = pixels.plane(footprint.rotation, WIDTH)
    figure, axes = panels(len(maps), 4, 4.0, 0.6 + 3.3 * np.clip(np.divide(*places.shape), 0.4, 1))
    for ax, name, x in zip(axes, survey.columns, maps, strict=True):
        is_kappa = name.startswith("kappa")
        x = footprint.rings.filtered(x[None], smoothing)[0] if is_kappa else x
        low, high = np.quantile(x, [0.005, 0.995])
        colours = Normalize(low, high)
        title = "galaxies in a pixel"
        if is_kappa:
            colours = CenteredNorm(halfrange=max(-low, high))
            title = f"smoothed by {SMOOTHING_ARCMIN:g} arcmin"
        _graticule(ax, directions, extent)
        picture = np.where(places >= 0, x[places], np.nan)
        cmap = "RdBu_r" if is_kappa else "viridis"
        image = ax.imshow(picture, cmap, colours, origin="lower", extent=extent)
        figure.colorbar(image, ax=ax, shrink=0.7)
        ax.set_title(f"{short(name)}, {title}")
        ax.set_axis_off()
    figure.suptitle(
        f"{footprint.area:.0f} deg² at nside {footprint.nside}. Equatorial north is up and east is "
        "left; lines are 30° apart.",
        fontsize=10,
    )
    return figure


@styled
def source_bias(points: Sequence[Mapping[str, float]], biases: np.ndarray) -> Figure:
    """The source galaxy `biases` (n, bins) at n cosmologies, `points` (DES paper, Figure 5)."""
    figure, axes = panels(biases.shape[1], 4, 3.4, 2.9)
    x, y = ([point[name] for point in points] for name in ("Omega_m", "sigma_8"))
    for i, ax in enumerate(axes):
        dots = ax.scatter(x, y, 10, biases[:, i], vmin=biases.min(), vmax=biases.max())
        ax.set(xlabel=symbol("Omega_m"), ylabel=symbol("sigma_8"), title=f"source bin {i + 1}")
    figure.colorbar(dots, ax=axes, label="source bias")
    return figure
