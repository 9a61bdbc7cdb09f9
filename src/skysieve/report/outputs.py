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
from skysieve.inference.priors import Prior
from skysieve.pipeline import assessment
from skysieve.pipeline.assessment import Chain, Finding
from skysieve.pipeline.folder import FORMAT_VERSION, OutputFolder, RunFolder
from skysieve.pipeline.inputs import Observed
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


def _observation(finding: Finding, names: list[str], roots: dict[int, str]) -> dict[str, Any]:
    """One value of each result for one field, and a list for several."""
    verdict, n = finding.verdict, len(finding.verdict.p_value)
    pick = 0 if n == 1 else slice(None)
    return {
        "n_fields": n,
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
    }


def _coverage(coverage: Coverage) -> dict[str, Any]:
    extra = {"passes": coverage.passes, "false_alarm_rate": FALSE_ALARM, "levels": LEVELS}
    return extra | asdict(coverage)


def publish(
    trained: Trained, run: RunFolder, observations: Mapping[str, Observed], out: OutputFolder
) -> dict[str, Any]:
    """Judge and fit the observations, write the outputs into `out`, and return the results."""
    manifest, prior, held = run.manifest, trained.prior, trained.tests.held_out
    subset = manifest["configuration"]["coverage"].get("parameters")
    coverage = assessment.coverage(trained, held, subset)
    findings = {name: assessment.examine(trained, one) for name, one in observations.items()}
    calibration = trained.tests.calibration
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
        "observations": {},
    }
    files: dict[str, bytes] = {}
    for (name, finding), word in zip(findings.items(), safe_names(findings).values(), strict=True):
        single = len(finding.ids) == 1
        roots = {i: f"chains/{word}" + ("" if single else f"/field{i}") for i in finding.chains}
        results["observations"][name] = _observation(finding, prior.names, roots)
        for i, root in roots.items():
            files |= chain_files(root, finding.chains[i], prior)
    results = plain(results)
    histories: dict[str, Any] = {}
    for stage in ("compressor", "verdict"):
        histories |= read_json(run.finished(stage) / "notes.json")["histories"]
    predictions = assessment.predictions(trained, torch.from_numpy(held.summaries), held.theta)
    html = page.render(trained, results, findings, coverage, predictions, histories, manifest)
    out.publish({**files, RESULTS: to_json(results), REPORT: html.encode()})
    return results
