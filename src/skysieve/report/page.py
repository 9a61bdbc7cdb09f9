"""The report: one HTML file that needs no network."""

import base64
import html
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure

from skysieve.errors import InputError
from skysieve.inference.chains import safe_names
from skysieve.recipes.default import BASELINE, MARGINALISED
from skysieve.recipes.model import Model
from skysieve.report import observation_figures as figures
from skysieve.report import (
    probe_figures,
    run_figures,
    suite_figures,
    survey_figures,
    validation_figures,
    words,
)
from skysieve.report.diagnosis_figure import where_it_is_wrong
from skysieve.report.findings import Finding
from skysieve.report.style import house_style, rung_title, saved
from skysieve.store.files import plain
from skysieve.store.run_folder import RunFolder
from skysieve.summaries.sky_notes import SkyNotes
from skysieve.survey.survey import Survey


def _is_clean(finding: Finding) -> bool:
    suite = finding.suite
    if finding.doubts[finding.shown] or finding.beyond[finding.shown]:
        return False
    if finding.recovery and finding.recovery.result.passes is False:
        return False
    if suite and (suite.detected[-1] or (suite.biased is not None and suite.biased[-1])):
        return False
    return bool(finding.verdict.passes.mean() > 0.5)


def _breakdown_figures(finding: Finding, survey: Survey | None) -> dict[str, Figure]:
    drawn, found = {}, finding.breakdown
    if found is not None and np.isfinite(found.samples).all():
        drawn["intervals"] = probe_figures.credible_intervals(finding)
        for i in range(len(found.probes)) if "spectra" in found.models else ():
            drawn[f"gain {i}"] = probe_figures.maps_against_spectra(finding, i, 5)
        for model in found.models if len(found.probes) > 1 else ():
            drawn[f"apart {model}"] = probe_figures.probes_apart(finding, model)
    if survey and {"A_IA", "eta_IA"} <= {*finding.names} and np.isfinite(finding.quoted).all():
        drawn["alignment"] = probe_figures.alignment_by_bin(finding, survey)
    return drawn


def _sky_figures(model: Model, notes: SkyNotes) -> dict[str, Figure]:
    cuts, design = model.design.cuts, model.design
    rungs = [rung_title(k, cuts.geometry.unit) for k in cuts.ladder]
    rungs = ["the paper's cut"] if cuts.geometry.scale_range is None else rungs
    channels = design.channel_titles
    drawn = {
        "cut_spectra": survey_figures.spectra_under_cuts(notes.spectra, rungs, channels),
        "design": survey_figures.parameter_design(notes.design, model.design.prior.names),
    }
    if notes.survey is not None:
        drawn["redshifts"] = survey_figures.redshift_distributions(notes.survey)
        drawn["footprint"] = survey_figures.footprint_and_cutouts(notes.survey)
    return drawn


def _observation_figures(finding: Finding, survey: Survey | None) -> dict[str, Figure]:
    scales, unit = finding.verdict.scales, finding.unit
    names, diagnosis = finding.names + finding.derived, finding.diagnosis
    drawn = {"p_values": figures.p_values(finding.verdict, unit)}
    if np.isfinite(finding.pictures[-1]).any():
        drawn["pictures"] = figures.pictures(finding.pictures, scales, unit, finding.channels)
    with suppress(InputError):  # there may be no posterior to draw
        drawn["corner"] = figures.quoted_posterior(finding)
    if len(scales) > 1 and np.isfinite(finding.samples).all():
        drawn["scales"] = figures.posteriors_against_scale(finding)
        drawn["tightening"] = figures.tightening(finding)
    if not diagnosis.passes and (diagnosis.causes or diagnosis.anomaly is not None):
        drawn["diagnosis"] = where_it_is_wrong(finding)
    if finding.predictive is not None:
        drawn["predictive"] = validation_figures.predicted_spectra(
            finding.predictive, unit, finding.channels
        )
    if finding.recovery is not None:
        drawn["recovery"] = validation_figures.recovery_of_truth(finding.recovery)
    if finding.predictions is not None and np.isfinite(finding.predictions.truth).all(0).any():
        drawn["predictions"] = run_figures.predicted_against_true(finding.predictions, names)
    return drawn | _breakdown_figures(finding, survey)


def _run_figures(model: Model) -> dict[str, Figure]:
    cuts, found = model.design.cuts, model.validation.result
    unit = cuts.geometry.unit
    each = (
        stage.notes.get("histories", {})
        for stage in model.stages
        if not stage.name.startswith((BASELINE, MARGINALISED))
    )
    histories = {name: rows for own in each for name, rows in own.items()}
    drawn = {
        "predictions": run_figures.predicted_against_true(
            found.predictions, model.design.prior.names
        ),
        "coverage": run_figures.coverage_curves(found.coverage, unit),
    }
    if histories:
        drawn["training"] = run_figures.training_curves(histories)
    if robustness := model.selection.result.robustness:
        drawn["shifts"] = validation_figures.contamination_shifts(robustness, cuts.ladder, unit)
        drawn["search"] = validation_figures.cut_search(robustness, list(cuts.probes), unit)
    return drawn


def _suite_figures(findings: Mapping[str, Finding]) -> dict[str, Figure]:
    drawn, suites = {}, [finding.suite for finding in findings.values() if finding.suite]
    if suites:
        drawn["evidence"] = suite_figures.evidence_distributions(findings)
        drawn["percentiles"] = suite_figures.percentile_and_area(findings)
    if any(suite.tarp for suite in suites):
        drawn["tarp"] = suite_figures.tarp_by_scale(findings)
    if suites and len(findings) > 1 and all(f.first_map.ndim == 3 for f in findings.values()):
        drawn["maps"] = suite_figures.maps_side_by_side(findings)
    return drawn


def _words(name: str, finding: Finding, results: Mapping[str, Any]) -> dict[str, Any]:
    warnings, found = words.warning_lines(name, results), results["observations"][name]
    has_table = len(finding.cut) == 1 and bool(finding.quotes)
    doubt = [f"NOT to be quoted: {found['doubt']}."] * (has_table and bool(found["doubt"]))
    return {
        "name": name,
        "found": found,
        "several": len(finding.verdict.p_value) > 1,
        "passes": _is_clean(finding) and not warnings,
        "is_map": finding.pictures[0].ndim > 2,
        "has_truth": finding.truth is not None,
        "has_table": has_table,
        "sentence": words.verdict_sentence(name, results),
        "shown": finding.shown,
        "causes": words.cause_lines(name, results),
        "explanation": words.explanation_sentence(name, results),
        "warnings": doubt + warnings,
        "constraints": words.constraint_lines(name, results),
        "limits": words.limit_lines(name, results),
        "remarks": words.remarks(name, results),
        "sampling": words.sampling_sentence(name, finding.shown, results),
        "predictive": finding.predictive and f"{finding.predictive.p_value:.2g}",
    }


def template(name: str) -> jinja2.Template:
    loader = jinja2.PackageLoader("skysieve.report", ".")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
    )
    return environment.get_template(f"{name}.html.jinja")


def embedded(figure: Figure, path: str, files: dict[str, bytes]) -> dict[str, str]:
    """For the page's `figure` macro. Its PDF joins `files`, at `path`."""
    content = saved(figure)
    files[path] = content["pdf"]
    return {
        "source": "data:image/png;base64," + base64.b64encode(content["png"]).decode(),
        "pdf": path,
    }


def render(
    model: Model, results: Mapping[str, Any], findings: Mapping[str, Finding], run: RunFolder
) -> tuple[str, dict[str, bytes]]:
    """The page, and each of its figures as a PDF, by path."""
    notes, files, folders = model.sky.result, dict[str, bytes](), safe_names(findings)

    def embed(drawn: Mapping[str, Figure], folder: str) -> dict[str, dict[str, str]]:
        paths = (f"{folder}/{key.replace(' ', '_')}.pdf" for key in drawn)
        return {
            key: embedded(drawn[key], path, files) for key, path in zip(drawn, paths, strict=True)
        }

    with house_style(model.design.labels):
        observations = []
        for name, finding in findings.items():
            drawn = _observation_figures(finding, notes.survey if notes else None)
            shown = {"figures": embed(drawn, f"figures/{folders[name]}")}
            observations.append(_words(name, finding, results) | shown)
        drawn = _run_figures(model) | _suite_figures(findings)
        images = embed(drawn | (_sky_figures(model, notes) if notes else {}), "figures")
    stated = {key: value for key, value in run.manifest["configuration"].items() if value != {}}
    text = template("report").render(
        results=results,
        observations=observations,
        figures=images,
        label_of_test=words.label_of_test,
        plus_minus=words.plus_minus,
        systematics_pass=words.systematics_pass(results),
        coverage_sentence=words.coverage_sentence(results),
        leak_sentence=words.leak_sentence(results),
        sentences={
            "learning": words.learning_sentence(results),
            "systematics": words.systematics_sentence(results),
            "robustness": words.robustness_sentence(results),
            "dangers": words.danger_lines(results),
            "procedure": words.procedure_sentence(results),
            "route": words.route_sentence(results),
            "network": words.network_sentence(results),
            "recalibration": words.recalibration_sentence(results),
            "other_coverage": words.other_coverage_sentence(results),
            "more": words.more_sentence(results),
        },
        priors=model.design.prior.marginals,
        limits={"channels": figures.MAX_CHANNELS, "corner": figures.MAX_CORNER},
        damps=not model.design.cuts.geometry.removes_finer_scales,
        channels=model.design.cuts.channels,
        configuration=json.dumps(plain(stated), indent=2, ensure_ascii=False),
        versions=run.libraries,
        assumes_more=not model.assumptions.is_only_a_prior,
    )
    return text, files


def with_unblindings(page: str, results: Mapping[str, Any]) -> str:
    """A sealed page is rendered before its unblinding, so the record is put in afterwards."""
    lines = (f"<p><b>{html.escape(line)}</b></p>" for line in words.unblinding_lines(results))
    return page.replace("<!--unblindings-->", "".join(lines))
