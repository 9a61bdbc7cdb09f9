"""The survey and its cut: the DES paper's Figures 1, 3 and 4, and those of Appendix A."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from skysieve.geometry.harmonics import healpix
from skysieve.geometry.pixels import Pixels
from skysieve.report import style
from skysieve.report.observation_figures import MAX_CHANNELS
from skysieve.report.style import BLUE, GREEN, GREY, ORANGE, RED, panels, short, styled, symbol
from skysieve.survey.redshifts import Z
from skysieve.survey.survey import Survey


@styled
def redshift_distributions(survey: Survey) -> Figure:
    """n(z) of each source and lens bin (DES paper, Figure 1)."""
    both = {"sources": survey.sources.nz, "lenses": survey.lenses.nz}
    samples = {kind: nz for kind, nz in both.items() if len(nz)}
    figure, axes = panels(len(samples), 2, 4.6, 2.8)
    for ax, (kind, nz) in zip(axes, samples.items(), strict=True):
        for i, n in enumerate(nz):
            ax.fill_between(Z, n, alpha=0.4, label=f"bin {i + 1}")
        far = Z[np.flatnonzero((nz > 0.02 * nz.max(1, keepdims=True)).any(0))[-1]]
        ax.set(title=kind, xlabel="redshift", ylabel="n(z)", xlim=(0, 1.1 * far), ylim=(0, None))
        ax.legend(ncols=1 + len(nz) // 7, fontsize=8)
    return figure


@styled
def parameter_design(theta: np.ndarray, names: Sequence[str]) -> Figure:
    """The first three of the simulations' parameters (n, d), in pairs (DES paper, Figure 3)."""
    pairs = list(combinations(range(min(len(names), 3)), 2)) or [(0, 0)]
    figure, axes = panels(len(pairs), 3, 3.3, 3.0)
    for ax, (a, b) in zip(axes, pairs, strict=True):
        ax.plot(theta[:10000, a], theta[:10000, b], ".", color=BLUE, markersize=2)
        ax.set(xlabel=symbol(names[a]), ylabel=symbol(names[b]))
    return figure


@styled
def footprint_and_cutouts(survey: Survey) -> Figure:
    """The footprint on the sky, and its copies on a simulated sky (DES paper, Figure 4)."""
    footprint = survey.footprint
    figure, axes = panels(2, 2, 4.8, 2.8)
    v = Pixels(4, np.arange(192)).plane(np.eye(3), 500)[1]  # directions on a full-sky picture
    on_sky = np.isfinite(v[..., 0])
    v = np.nan_to_num(v, nan=1)
    copies = np.zeros(12 * footprint.nside**2)
    copies[footprint.cutouts] = np.arange(1, len(footprint.cutouts) + 1)[:, None]
    images = footprint.locate(v) >= 0, copies[healpix(footprint.nside).vec2pix(v)]
    titles = f"{footprint.area:.0f} deg², equatorial", "its cut-outs, in the maps' frame"
    colours = ListedColormap(["#e4e4e4", BLUE, ORANGE, GREEN, RED])
    for ax, image, title in zip(axes, images, titles, strict=True):
        picture = np.where(on_sky, image, np.nan)
        ax.imshow(picture, colours, vmin=0, vmax=4, origin="lower", interpolation="nearest")
        ax.set_title(title)
        ax.set_axis_off()
    return figure


@styled
def spectra_under_cuts(spectra: np.ndarray, cuts: Sequence[str], channels: Sequence[str]) -> Figure:
    """C_l (1 + len(cuts), channels, l), raw and after each cut (DES paper, Figures A.2, A.3)."""
    figure, axes = panels(min(len(channels), MAX_CHANNELS), 4, 2.7 if len(channels) > 2 else 5, 2.7)
    edges = np.unique(np.geomspace(2, spectra.shape[2], 50).round().astype(int))
    bands = np.add.reduceat(spectra, edges[:-1], 2) / np.diff(edges)
    ell = (edges[1:] + edges[:-1] - 1) / 2
    for ax, name, (raw, *cut) in zip(axes, channels, bands.swapaxes(0, 1) + 1e-300, strict=False):
        ax.plot(ell, raw, color=GREY, linewidth=3, alpha=0.6, label="raw")
        for cl, label, colour in zip(cut, cuts, style.rung_colours(len(cuts)), strict=True):
            ax.plot(ell, cl, color=colour, linewidth=1.1, label=label)
        ax.set(xscale="log", yscale="log", title=short(name), xlabel="multipole")
        ax.set_ylim(1e-4 * np.median(raw), 3 * raw.max())
    axes[0].set_ylabel(r"$C_\ell$")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=6)
    return figure
