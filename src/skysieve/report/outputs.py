"""The files that users read: results.json, GetDist chains and the report."""

import hashlib
import io
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from skysieve.checks.coverage import FALSE_ALARM, LEVELS, Coverage
from skysieve.checks.ranks import ALPHA
from skysieve.checks.suites import Suite
from skysieve.inference.priors import Prior
from skysieve.pipeline import assessment
from skysieve.pipeline.assessment import Chain, Finding
from skysieve.pipeline.folder import FORMAT_VERSION, OutputFolder, RunFolder
from skysieve.pipeline.judgement import Judgement
from skysieve.pipeline.observations import Observed
from skysieve.pipeline.trained import Trained
from skysieve.report import page
from skysieve.storage import plain, read_json, to_json

REPORT, RESULTS = "report.html", "results.json"


def safe_names(names: Iterable[str]) -> dict[str, str]:
    """Users' names as words that any file system, and GetDist, can take. Most are unchanged."""
    names = list(names)
    folded = [name.casefold() for name in names]
    words = {}
    for name in names:
        word = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:60]
        # GetDist reads ROOT_1.txt as a further chain of ROOT.
        numbered = re.sub(r"_\d+$", "", name).casefold() in set(folded) - {name.casefold()}
        if word != name or folded.count(name.casefold()) > 1 or numbered:
            word += "-" + hashlib.sha256(name.encode()).hexdigest()[:6]
        words[name] = word
    return words


def chain_files(root: str, chain: Chain, prior: Prior) -> dict[str, bytes]:
    """GetDist's three files. The columns are weight, minus the log posterior, and parameters."""
    table = io.BytesIO()
    columns = [np.ones(len(chain.samples)), -chain.log_posterior, chain.samples]
    np.savetxt(table, np.column_stack(columns), fmt="%.12g")
    names, ranges = "", ""
    for word, marginal in zip(
        safe_names(prior.names).values(), prior.marginals.values(), strict=True
    ):
        low, high = (repr(edge) if np.isfinite(edge) else "N" for edge in marginal.support)
        label = word.replace("_", r"\_")
        names += f"{word}\t\\mathrm{{{label}}}\n"
        ranges += f"{word} {low} {high}\n"
    return {
        f"{root}.txt": table.getvalue(),
        f"{root}.paramnames": names.encode(),
        f"{root}.ranges": ranges.encode(),
    }


def _diagnosis(finding: Finding) -> dict[str, Any]:
    diagnosis = finding.diagnosis
    keys = ("text", "statistic", "channels", "band", "sigmas", "fraction")
    causes = [{key: getattr(cause, key) for key in keys} for cause in diagnosis.causes]
    where = {"field": finding.shown, "scale": diagnosis.scale}
    return where | {"test": diagnosis.test, "causes": causes}


def _suite(suite: Suite) -> dict[str, Any]:
    keys = ("percentile", "percentile_error", "joint_percentile", "joint_percentile_error")
    found = {
        key: getattr(suite, key) for key in ("reference", *keys, "detected", "biased", "cases")
    }
    keys = ("names", "area", "area_error", "underconfident")
    return found | {"tarp": suite.tarp and {key: getattr(suite.tarp, key) for key in keys}}


def _observation(finding: Finding, names: list[str], roots: dict[int, str]) -> dict[str, Any]:
    """One value of each result for one field, and a list for several."""
    verdict, n = finding.verdict, len(finding.verdict.p_value)
    pick = 0 if n == 1 else slice(None)
    return {
        "n_fields": finding.n_fields,
        "approximate": verdict.approximate,
        "smallest_p_value": verdict.smallest_p_value,
        "p_value": verdict.p_value[pick],
        "p_values": verdict.p_values[pick],
        "passes": verdict.passes[pick],
        "trusted_scale": verdict.trusted_scale[pick],
        "tests": {test: verdict.test_p_values[pick, :, i] for i, test in enumerate(verdict.tests)},
        "constraints": {
            name: {key: values[pick, i] for key, values in finding.constraints.items()}
            for i, name in enumerate(names)
        },
        "chains": list(roots.values()),
        "diagnosis": None if finding.diagnosis.passes else _diagnosis(finding),
        "suite": finding.suite and _suite(finding.suite),
    }


def _coverage(coverage: Coverage) -> dict[str, Any]:
    extra = {"passes": coverage.passes, "false_alarm_rate": FALSE_ALARM, "levels": LEVELS}
    return extra | asdict(coverage)


def publish(
    trained: Trained,
    run: RunFolder,
    observations: Mapping[str, Observed],
    reference: str | None,
    out: OutputFolder,
) -> dict[str, Any]:
    """Judge and fit the observations, write the outputs into `out`, and return the results.

    `reference` names the observation that suites at fixed parameters are ranked against.
    """
    manifest, prior, held = run.manifest, trained.prior, trained.held_out
    subset = manifest["configuration"]["coverage"].get("parameters")
    coverage = assessment.coverage(trained, subset)
    judged = {name: Judgement(trained, observed) for name, observed in observations.items()}
    against = (reference, judged[reference]) if reference else None
    findings = {name: assessment.examine(one, against, subset) for name, one in judged.items()}
    notes = [
        read_json(run.finished(s) / "notes.json") for s in manifest["stages"] if s != "simulations"
    ]
    calibration = trained.calibration
    rate, error = calibration.false_alarms(prior.cdf(held.theta))
    results = {
        "format_version": FORMAT_VERSION,
        **manifest["counts"],
        "parameters": prior.names,
        "scales": trained.cuts.ladder,
        "scale_names": [trained.cuts.describe(k) for k in trained.cuts.ladder],
        "threshold": ALPHA,
        "smallest_p_value": calibration.smallest_p_value,
        "false_alarms": {
            n: {"rate": rate[i], "error": error[i]} for i, n in enumerate(prior.names)
        },
        "coverage": _coverage(coverage),
        "mask_leak_sigmas": notes[-1].get("mask_leak_sigmas"),
        "observations": {},
    }
    files: dict[str, bytes] = {}
    for (name, finding), word in zip(findings.items(), safe_names(findings).values(), strict=True):
        single = len(finding.verdict.p_value) == 1
        roots = {i: f"chains/{word}" + ("" if single else f"/field{i}") for i in finding.chains}
        results["observations"][name] = _observation(finding, prior.names, roots)
        for i, root in roots.items():
            files |= chain_files(root, finding.chains[i], prior)
    results = plain(results)
    histories = {name: rows for note in notes for name, rows in note.get("histories", {}).items()}
    predictions = assessment.predictions(trained, torch.from_numpy(held.summaries), held.theta)
    html = page.render(trained, results, findings, coverage, predictions, histories, manifest)
    out.publish({**files, RESULTS: to_json(results), REPORT: html.encode()})
    return results
