"""The report's figures as functions, on what `Analysis.examine` finds and on a survey's maps.

Each gives a Figure."""

from skysieve.report.diagnosis_figure import where_it_is_wrong
from skysieve.report.observation_figures import posteriors_against_scale, quoted_posterior
from skysieve.report.probe_figures import (
    alignment_by_bin,
    credible_intervals,
    maps_against_spectra,
    probes_apart,
)
from skysieve.report.run_figures import predicted_against_true
from skysieve.report.side_by_side import corner_plot
from skysieve.report.sky_figures import sky_maps, source_bias
from skysieve.report.suite_figures import (
    evidence_distributions,
    maps_side_by_side,
    percentile_and_area,
    tarp_by_scale,
)
from skysieve.report.survey_figures import footprint_and_cutouts, redshift_distributions
from skysieve.report.validation_figures import (
    contamination_shifts,
    cut_search,
    predicted_spectra,
    recovery_of_truth,
)

__all__ = [
    "alignment_by_bin",
    "contamination_shifts",
    "corner_plot",
    "credible_intervals",
    "cut_search",
    "evidence_distributions",
    "footprint_and_cutouts",
    "maps_against_spectra",
    "maps_side_by_side",
    "percentile_and_area",
    "posteriors_against_scale",
    "predicted_against_true",
    "predicted_spectra",
    "probes_apart",
    "quoted_posterior",
    "recovery_of_truth",
    "redshift_distributions",
    "sky_maps",
    "source_bias",
    "tarp_by_scale",
    "where_it_is_wrong",
]
