"""Maps against spectra, and probes apart and combined: the DES paper's Figures 11 to 14 and C.1."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from skysieve.checks.breakdown import Breakdown
from skysieve.errors import InputError
from skysieve.report.findings import Finding
from skysieve.report.observation_figures import corner
from skysieve.report.style import BLUE, GREEN, GREY, ORANGE, panels, short, styled
from skysieve.survey.redshifts import mean_evolution
from skysieve.survey.survey import Survey

COLOURS = (ORANGE, GREEN, "#8e5fa8", "#8c564b", "#d16ba5", "#b5a722", "#17a2b0", GREY)


def _breakdown(finding: Finding, model: str = "maps") -> Breakdown:
    if finding.breakdown is None or model not in finding.breakdown.models:
        raise InputError("There is nothing to draw: it is blinded, untrusted, or has no baseline.")
    return finding.breakdown


@styled
def maps_against_spectra(finding: Finding, probe: int = -1, most: int = 11) -> Figure:
    """Figures 11, 12 and B.1 to B.3, for one of `finding.breakdown.probes`.

    Past `most` parameters it shows the derived ones, and those that this probe constrains best.
    """
    found, names = _breakdown(finding, "spectra"), finding.names + finding.derived
    maps, spectra = found.samples[:, probe]
    width = np.nan_to_num(maps.std(0) / finding.prior_std) * ~np.isin(names, finding.derived)
    shown = np.sort(np.argsort(width, kind="stable")[:most])
    label = short(found.probes[probe])
    sets = [(f"{label}: spectra", spectra, ORANGE, False), (f"{label}: maps", maps, BLUE, True)]
    truth = None if finding.truth is None else finding.truth[shown]
    return corner([(a, x[:, shown], c, f) for a, x, c, f in sets], [names[i] for i in shown], truth)


@styled
def probes_apart(finding: Finding, model: str = "maps") -> Figure:
    """Figure 14, or for the `model` "spectra" B.4."""
    found = _breakdown(finding, model)
    *alone, joined = zip(found.probes, found.samples[found.models.index(model)], strict=True)
    sets = [(short(name), x, c, False) for (name, x), c in zip(alone, COLOURS, strict=False)]
    sets.append((short(joined[0]), joined[1], BLUE, True))
    return corner(sets, finding.names + finding.derived, finding.truth)


@styled
def credible_intervals(finding: Finding) -> Figure:
    """Figure 13: each parameter's mean and central 68%."""
    found, names = _breakdown(finding), finding.names + finding.derived
    figure, axes = panels(len(names), 4, 2.6, 0.9 + 0.35 * len(found.probes))
    low, high = np.quantile(found.samples, [0.16, 0.84], axis=2)
    y, colours = -np.arange(len(found.probes)), (BLUE, ORANGE)
    for i, (ax, name) in enumerate(zip(axes, names, strict=True)):
        for m, samples in enumerate(found.samples):
            ax.hlines(y - 0.25 * m, low[m, :, i], high[m, :, i], colours[m], linewidth=2)
            ax.plot(samples[..., i].mean(1), y - 0.25 * m, "o", color=colours[m], markersize=4)
        if finding.truth is not None:
            ax.axvline(finding.truth[i], color="black", linewidth=0.8)
        ax.set_yticks(y, [short(probe) * (i % 4 == 0) for probe in found.probes], fontsize=8)
        ax.set(xlabel=short(name), ylim=(y[-1] - 0.7, 0.5))
        ax.xaxis.set_major_locator(MaxNLocator(4))
    lines = [Line2D([], [], color=colour) for colour in colours[: len(found.models)]]
    figure.legend(lines, found.models, loc="outside upper center", ncols=2)
    return figure


@styled
def alignment_by_bin(finding: Finding, survey: Survey) -> Figure:
    """Figure C.1: eq. 8's amplitude in each source bin, where the power law does not project."""
    if not {"A_IA", "eta_IA"} <= {*finding.names} or np.isnan(finding.quoted).any():
        raise InputError("There is nothing to draw: it needs the posterior of A_IA and eta_IA.")
    columns, sources = [finding.names.index(name) for name in ("A_IA", "eta_IA")], survey.sources

    def amplitudes(theta: np.ndarray) -> np.ndarray:
        A, eta = theta[:, columns].T
        grid = np.linspace(eta.min(), eta.max(), 60)
        factors = np.array([mean_evolution(sources.nz, x, sources.trim) for x in grid])
        return np.column_stack([A * np.interp(eta, grid, column) for column in factors.T])

    known = finding.truth is not None and np.isfinite(finding.truth[columns]).all()
    truth = (
        amplitudes(np.atleast_2d(finding.truth))[0] if known and finding.truth is not None else None
    )
    names = [f"A_IA in bin {i + 1}" for i in range(len(sources))]
    return corner([("the posterior", amplitudes(finding.quoted), BLUE, True)], names, truth)
