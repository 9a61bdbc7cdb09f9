"""The report: one HTML file that needs no network."""

import json
from collections.abc import Mapping
from typing import Any

import jinja2

from skysieve.checks.coverage import Coverage
from skysieve.pipeline.assessment import Finding, Predictions
from skysieve.pipeline.trained import Trained
from skysieve.report import observation_figures as figures
from skysieve.report import run_figures, words
from skysieve.report.style import data_uri, house_style, rung_title
from skysieve.storage import plain


def _observation_figures(trained: Trained, finding: Finding) -> dict[str, Any]:
    scales, unit, names = trained.cuts.ladder, trained.cuts.geometry.unit, trained.prior.names
    limit = finding.verdict.trusted_scale[0]
    truth = None if finding.truth is None else finding.truth[0]
    sets = [
        (
            f"{rung_title(k, unit)}: {'trusted' if k == limit else 'not trusted'}",
            samples,
            k == limit,
        )
        for k, samples in zip(scales, finding.samples, strict=True)
        if k in (limit, scales[-1])
    ]
    drawn = {
        "pictures": figures.pictures(finding.pictures, scales, unit),
        "p_values": figures.p_values(finding.verdict, unit),
        "corner": figures.corner(sets, names, truth),
        "tightening": figures.tightening(finding.samples, scales, limit, names, unit, truth),
    }
    if finding.predictions is not None and len(finding.predictions.truth) > 1:
        drawn["predictions"] = run_figures.predicted_against_true(finding.predictions, names)
    return {key: data_uri(figure) for key, figure in drawn.items()}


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
                "passes": finding.verdict.passes.mean() > 0.5,
                "is_map": finding.pictures[0].ndim > 2,
                "has_truth": finding.truth is not None,
                "sentence": words.verdict_sentence(name, results),
                "constraints": words.constraint_lines(name, results),
                "figures": _observation_figures(trained, finding),
            }
            for name, finding in findings.items()
        ]
        drawn = {
            "predictions": run_figures.predicted_against_true(predictions, trained.prior.names),
            "coverage": run_figures.coverage_curves(coverage, trained.cuts.geometry.unit),
            "training": run_figures.training_curves(histories),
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
        priors=trained.prior.marginals,
        limits={"channels": figures.MAX_CHANNELS, "corner": figures.MAX_CORNER},
        channels=trained.cuts.channels,
        configuration=json.dumps(plain(stated), indent=2, ensure_ascii=False),
        versions=manifest["versions"],
    )
