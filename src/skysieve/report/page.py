"""The report: one HTML file that needs no network."""

import json
from collections.abc import Mapping
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure

from skysieve.checks.coverage import Coverage
from skysieve.pipeline.assessment import Finding, Predictions
from skysieve.pipeline.trained import Trained
from skysieve.report import observation_figures as figures
from skysieve.report import run_figures, suite_figures, words
from skysieve.report.diagnosis_figure import where_it_is_wrong
from skysieve.report.style import data_uri, house_style, rung_title
from skysieve.storage import plain


def _is_clean(finding: Finding) -> bool:
    suite = finding.suite
    if suite and (suite.detected[-1] or (suite.biased is not None and suite.biased[-1])):
        return False
    return bool(finding.verdict.passes.mean() > 0.5)


def _observation_figures(finding: Finding) -> dict[str, Any]:
    scales, unit, names, truth = finding.verdict.scales, finding.unit, finding.names, finding.truth
    limit, diagnosis = finding.verdict.trusted_scale[finding.shown], finding.diagnosis
    sets = [
        (
            f"{rung_title(k, unit)}: {'trusted' if k == limit else 'not trusted'}",
            samples,
            k == limit,
        )
        for k, samples in zip(scales, finding.samples, strict=True)
        if k in (limit, scales[-1]) and np.isfinite(samples).all()
    ]
    drawn = {
        "pictures": figures.pictures(finding.pictures, scales, unit),
        "p_values": figures.p_values(finding.verdict, unit),
    }
    if sets:
        drawn["corner"] = figures.corner(sets, names, truth)
    if len(scales) > 1 and np.isfinite(finding.samples).all():
        drawn["scales"] = figures.posteriors_against_scale(finding)
        drawn["tightening"] = figures.tightening(finding.samples, scales, limit, names, unit, truth)
    if not diagnosis.passes and (diagnosis.causes or diagnosis.anomaly is not None):
        drawn["diagnosis"] = where_it_is_wrong(finding)
    if finding.predictions is not None and np.isfinite(finding.predictions.truth).all(0).any():
        drawn["predictions"] = run_figures.predicted_against_true(finding.predictions, names)
    return {key: data_uri(figure) for key, figure in drawn.items()}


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


def render(
    trained: Trained,
    results: Mapping[str, Any],
    findings: Mapping[str, Finding],
    coverage: Coverage,
    predictions: Predictions,
    histories: Mapping[str, Any],
    manifest: Mapping[str, Any],
) -> str:
    with house_style():
        observations = [
            {
                "name": name,
                "found": results["observations"][name],
                "several": len(finding.verdict.p_value) > 1,
                "passes": _is_clean(finding),
                "is_map": finding.pictures[0].ndim > 2,
                "has_truth": finding.truth is not None,
                "sentence": words.verdict_sentence(name, results),
                "shown": finding.shown,
                "causes": words.cause_lines(name, results),
                "caution": words.caution(name, results),
                "constraints": words.constraint_lines(name, results),
                "figures": _observation_figures(finding),
            }
            for name, finding in findings.items()
        ]
        drawn = {
            "predictions": run_figures.predicted_against_true(predictions, trained.prior.names),
            "coverage": run_figures.coverage_curves(coverage, trained.cuts.geometry.unit),
            "training": run_figures.training_curves(histories),
            **_suite_figures(findings),
        }
        images = {key: data_uri(figure) for key, figure in drawn.items()}
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("skysieve.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    stated = {key: value for key, value in manifest["configuration"].items() if value != {}}
    return environment.get_template("report.html.jinja").render(
        results=results,
        observations=observations,
        figures=images,
        coverage_sentence=words.coverage_sentence(results),
        leak_sentence=words.leak_sentence(results),
        priors=trained.prior.marginals,
        limits={"channels": figures.MAX_CHANNELS, "corner": figures.MAX_CORNER},
        preset=trained.design.preset,
        channels=trained.cuts.channels,
        configuration=json.dumps(plain(stated), indent=2, ensure_ascii=False),
        versions=manifest["versions"],
    )
