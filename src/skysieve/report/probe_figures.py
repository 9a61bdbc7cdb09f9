"""Maps against spectra, and probes apart and combined: the DES paper's Figures 11 to 14 and C.1."""

import numpy as np
from matplotlib.figure import Figure

from skysieve.checks.breakdown import Breakdown
from skysieve.errors import InputError
from skysieve.report.findings import Finding
from skysieve.report.observation_figures import corner
from skysieve.report.style import (
    AS_THEY_ARE,
    OTHERS,
    QUOTED,
    SPECTRA,
    UNTRUSTED,
    legend_above,
    panels,
    short,
    styled,
    symbol,
)
from skysieve.survey.redshifts import mean_evolution
from skysieve.survey.survey import Survey


def _colour(finding: Finding) -> str:
    """Of the maps' posterior in a breakdown, which has no systematics or other experiments."""
    if finding.doubts[finding.shown]:
        return UNTRUSTED
    return AS_THEY_ARE if finding.marginalised or finding.assumes_more else QUOTED


def _breakdown(finding: Finding, model: str = "maps") -> Breakdown:
    if finding.breakdown is None or model not in finding.breakdown.models:
        raise InputError("There is nothing to draw: it is blinded, untrusted, or has no baseline.")
    return finding.breakdown


@styled
def maps_against_spectra(finding: Finding, probe: int = -1, most: int = 11) -> Figure:
    """A corner plot of the maps' and the spectra's posteriors (DES paper, Figures 11 and 12).

    Args:
        finding: from `Analysis.examine`.
        probe: an index into `finding.breakdown.probes`. The last is all of them together.
        most: of more parameters, the derived ones and the best constrained are shown.
    """
    found, names = _breakdown(finding, "spectra"), finding.names + finding.derived
    width = np.nan_to_num(found.samples[0, probe].std(0) / finding.prior_std)
    shown = np.sort(np.argsort(width * ~np.isin(names, finding.derived), kind="stable")[:most])
    maps, spectra = found.samples[:, probe][..., shown]
    label = short(found.probes[probe])
    sets = [
        (f"{label}: spectra", spectra, SPECTRA, False),
        (f"{label}: maps", maps, _colour(finding), True),
    ]
    truth = None if finding.truth is None else finding.truth[shown]
    return corner(sets, [names[i] for i in shown], truth)


@styled
def probes_apart(finding: Finding, model: str = "maps") -> Figure:
    """Each probe alone and all combined, for "maps" or "spectra" (DES paper, Figures 14, B.4)."""
    found = _breakdown(finding, model)
    *alone, joined = zip(found.probes, found.samples[found.models.index(model)], strict=True)
    sets = [(short(name), x, c, False) for (name, x), c in zip(alone, OTHERS, strict=False)]
    sets.append((short(joined[0]), joined[1], _colour(finding), True))
    return corner(sets, finding.names + finding.derived, finding.truth)


@styled
def credible_intervals(finding: Finding) -> Figure:
    """Each parameter's mean and central 68%, by probe and model (DES paper, Figure 13)."""
    found, names = _breakdown(finding), finding.names + finding.derived
    figure, axes = panels(len(names), 4, 2.6, 0.9 + 0.35 * len(found.probes))
    low, high = np.quantile(found.samples, [0.16, 0.84], axis=2)
    y = -np.arange(len(found.probes))
    colours = (_colour(finding), SPECTRA)
    for i, (ax, name) in enumerate(zip(axes, names, strict=True)):
        for m, samples in enumerate(found.samples):
            ax.hlines(y - 0.25 * m, low[m, :, i], high[m, :, i], colours[m], linewidth=2)
            ax.plot(samples[..., i].mean(1), y - 0.25 * m, "o", color=colours[m], markersize=4)
        if finding.truth is not None:
            ax.axvline(finding.truth[i], color="black", linewidth=0.8)
        ax.set_yticks(y, [short(probe) * (i % 4 == 0) for probe in found.probes], fontsize=8)
        ax.set(xlabel=symbol(name), ylim=(y[-1] - 0.7, 0.5))
        ax.locator_params(axis="x", nbins=4)
    legend_above(figure, dict(zip(found.models, colours, strict=False)))
    return figure


@styled
def alignment_by_bin(finding: Finding, survey: Survey) -> Figure:
    """The intrinsic alignment amplitude in each source bin (DES paper, eq. 8 and Figure C.1)."""
    if not {"A_IA", "eta_IA"} <= {*finding.names} or np.isnan(finding.quoted).any():
        raise InputError("There is nothing to draw: it needs the posterior of A_IA and eta_IA.")
    columns = [finding.names.index(name) for name in ("A_IA", "eta_IA")]
    sources = survey.sources

    def amplitudes(theta: np.ndarray) -> np.ndarray:
        A, eta = theta[:, columns].T
        grid = np.linspace(eta.min(), eta.max(), 60)
        factors = np.array([mean_evolution(sources.nz, x, sources.trim) for x in grid])
        return np.column_stack([A * np.interp(eta, grid, column) for column in factors.T])

    truth = None
    if finding.truth is not None and np.isfinite(finding.truth[columns]).all():
        truth = amplitudes(finding.truth[None])[0]
    names = [f"A_IA in bin {i + 1}" for i in range(len(sources))]
    return corner(
        [
            (
                "the posterior",
                amplitudes(finding.quoted),
                UNTRUSTED if finding.doubts[finding.shown] else QUOTED,
                True,
            )
        ],
        names,
        truth,
    )
