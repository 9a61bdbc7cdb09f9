"""The files that users read: results.json, GetDist chains and the report."""

import json
from collections.abc import Mapping

from skysieve.errors import InputError
from skysieve.inference.chains import chain_files, safe_names
from skysieve.inference.constraints import LEVELS, latex_table
from skysieve.recipes.model import Model
from skysieve.report import blinding, page
from skysieve.report.findings import Finding, examine
from skysieve.report.results import Results, chain_roots, describe
from skysieve.simulations.observations import Observed
from skysieve.store.files import read_json, to_json
from skysieve.store.folder import OutputFolder
from skysieve.store.run_folder import RunFolder

REPORT, RESULTS = "report.html", "results.json"


def _table(finding: Finding, labels: Mapping[str, str]) -> str:
    rows = [(labels[name], [c.latex for c in each]) for name, each in finding.quotes[0].items()]
    note = "".join(f", with {name}" for name in finding.tensions)
    note += ", NOT trusted" * bool(finding.doubts[0])
    return latex_table([f"{level:.0%} limits{note}" for level in LEVELS], rows)


def _files(model: Model, run: RunFolder, findings: Mapping[str, Finding]) -> dict[str, bytes]:
    results = describe(model, run.manifest["counts"], findings)
    results["configuration_hash"] = blinding.configuration_hash(run)
    files = {RESULTS: to_json(results)}
    html, figures = page.render(model, results, findings, run)
    files |= {REPORT: html.encode(), **figures}
    words = safe_names(findings)
    for name, finding in findings.items():
        if len(finding.cut) == 1 and finding.quotes:
            files[f"tables/{words[name]}.tex"] = _table(finding, results["labels"]).encode()
    for name, roots in chain_roots(findings).items():
        for i, root in roots.items():
            files |= chain_files(root, findings[name].chains[i], model.assumptions.quoted)
    return files


def _write(files: Mapping[str, bytes], run: RunFolder, out: OutputFolder) -> Results:
    """With the record of every unblinding. Returns the results."""
    results = json.loads(files[RESULTS]) | {"unblindings": run.manifest.get("unblindings", [])}
    html = page.with_unblindings(files[REPORT].decode(), results)
    out.publish({**files, RESULTS: to_json(results), REPORT: html.encode()})
    return dict(results)


def publish(
    model: Model,
    run: RunFolder,
    observations: Mapping[str, Observed],
    reference: str | None,
    out: OutputFolder,
) -> Results:
    """Judge and fit the observations, write the outputs into `out`, and return the results.

    `reference` names the observation that suites at fixed parameters are ranked against.
    """
    subset = run.manifest["configuration"]["coverage"].get("parameters")
    against = (reference, observations[reference]) if reference else None
    findings = {name: examine(model, one, against, subset) for name, one in observations.items()}
    blind = [name for name, one in observations.items() if blinding.is_blind(run, one.fields)]
    files = _files(model, run, findings | {name: findings[name].blinded() for name in blind})
    if blind and out is run:  # so that unblinding reveals exactly what was checked
        files[blinding.SEALED] = blinding.seal(
            run, _files(model, run, findings), [observations[name].fields for name in blind]
        )
    return _write(files, run, out)


def read_results(run: RunFolder) -> Results | None:
    """results.json, if it is as skysieve wrote it, and is of the model that `run` has open."""
    now = RunFolder(run.path)
    if now.manifest.get("checksum") != run.manifest["checksum"] or not now.is_ours(RESULTS):
        return None
    results: Results = read_json(run.path / RESULTS)
    current = "stages" in now.manifest and blinding.configuration_hash(now)
    return results if results["configuration_hash"] == current else None


def reveal(run: RunFolder) -> Results:
    """Record the unblinding, and only then write the sealed outputs."""
    if not (run.path / blinding.SEALED).exists():
        advice = " List it under [observations] again, and rerun." * bool(
            run.manifest.get("blinded")
        )
        raise InputError(f"The outputs in {run.path} have no blinded observation.{advice}")
    files = blinding.unseal(run)
    results = json.loads(files[RESULTS])
    if results["configuration_hash"] != blinding.configuration_hash(run):
        raise InputError(f"The last run in {run.path} did not finish. Run it again first.")
    digests = set(json.loads(files.pop(blinding.DIGESTS)))
    run.check_free(files)
    blinding.record(run, read_json(run.path / RESULTS), digests)
    return _write(files, run, run)
