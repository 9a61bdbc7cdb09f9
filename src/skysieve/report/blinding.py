"""Blinding. It guards against seeing a result by accident, and is not encryption.

A run remembers a blinded observation in two ways. Its name and its file stay blind in every rerun.
Its fields are known by their values, so they stay blind under any other name or mask.
"""

import hashlib
import io
import os
import zipfile
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

import numpy as np

from skysieve.errors import InputError
from skysieve.io.fields import Fields
from skysieve.io.fingerprints import PixelSample, fingerprints, recognised
from skysieve.io.memory import is_in_memory
from skysieve.report.words import systematics_pass
from skysieve.simulations.observations import Observed
from skysieve.stage import Job
from skysieve.store.files import to_json
from skysieve.store.folder import MANIFEST
from skysieve.store.run_folder import RunFolder

SEALED, DIGESTS = "sealed.bin", "digests.json"


def _hidden(run: RunFolder) -> dict[str, PixelSample | None]:
    """The blinded fields, by digest. They may have changed since the run was opened."""
    current = RunFolder(run.path) if (run.path / MANIFEST).exists() else run
    return dict(current.manifest.get("blinded", {}))


def is_blind(run: RunFolder, fields: Fields) -> bool:
    return bool(recognised(fields, _hidden(run)))


def refuse_blind(run: RunFolder, fields: Fields, what: str) -> None:
    if is_blind(run, fields):
        raise InputError(
            f"{fields.source} holds blinded data, so {what}. `skysieve unblind {run.path}` lifts "
            "the blinding, and records that."
        )


def refuse_truth(run: RunFolder, observed: Observed) -> None:
    """The distance from any stated point would tell where the posterior lies."""
    if observed.truth is not None:
        refuse_blind(run, observed.fields, "it cannot be compared with true `parameters`")


def refuse_reference(run: RunFolder, observed: Observed) -> None:
    """Whether a suite at a known point is shifted from it would tell the same."""
    refuse_blind(run, observed.fields, "it cannot serve as a reference")


def _normalised(files: str | list[str] | None) -> list[str]:
    listed = [files] if isinstance(files, str) else files or []
    return [os.path.normpath(file) for file in listed if not is_in_memory(file)]


def register(run: RunFolder, job: Job) -> None:
    """Note the observations that are blind. Only `skysieve unblind` takes one off."""
    hidden, sources = _hidden(run), dict(run.manifest.get("blind_sources", {}))
    revealed = run.manifest.get("revealed", [])
    for name, entry in job.config.observations.items():
        observed, file = job.observations[name], _normalised(entry.fields)
        same_file = file and file in map(_normalised, sources.values())
        # Another file with true parameters, under the same name, is a mock that stands in for it.
        was_blind = same_file or (name in sources and observed.truth is None)
        if entry.blind or was_blind or recognised(observed.fields, hidden):
            new = {
                key: s for key, s in fingerprints(observed.fields).items() if key not in revealed
            }
            known = new if entry.blind or was_blind else new.keys() & hidden.keys()
            hidden |= {key: new[key] for key in known}
            sources |= {name: file} if known else {}
    if hidden:
        run.save(blinded=hidden, blind_sources=sources)
    for twins in job.contaminations.values():
        for observed in (twins.contaminated, twins.clean):
            refuse_blind(run, observed.fields, "it cannot serve as a contamination's mocks")
    for observed in job.observations.values():
        refuse_truth(run, observed)
    if reference := job.config.comparison.reference:
        refuse_reference(run, job.observations[reference])


def configuration_hash(run: RunFolder) -> str:
    """Of the settings, and through the stages' names of the simulations and mocks."""
    state = [run.manifest["configuration"], run.manifest["stages"]]
    return hashlib.sha256(to_json(state)).hexdigest()


def _scrambled(content: bytes, key: bytes) -> bytes:
    pad = hashlib.shake_256(key).digest(len(content))
    return (np.frombuffer(content, np.uint8) ^ np.frombuffer(pad, np.uint8)).tobytes()


def seal(run: RunFolder, files: Mapping[str, bytes], blind: Iterable[Fields]) -> bytes:
    """The outputs as they would be unblinded, in a form that no viewer shows."""
    content, hidden = io.BytesIO(), _hidden(run)
    digests = set[str]().union(*(recognised(fields, hidden) for fields in blind))
    files = {**files, DIGESTS: to_json(sorted(digests))}
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    key = hashlib.sha256(content.getvalue()).digest()
    return key + _scrambled(content.getvalue(), key)


def unseal(run: RunFolder) -> dict[str, bytes]:
    path = run.path / SEALED
    sealed = path.read_bytes()
    key, content = sealed[:32], _scrambled(sealed[32:], sealed[:32])
    if hashlib.sha256(content).digest() != key:
        raise InputError(f"{path} is damaged. Remove it and run the analysis again.")
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    if not all((run.path / name).resolve().is_relative_to(run.path.resolve()) for name in files):
        raise InputError(f"{path} names a file outside {run.path}.")
    return files


def record(run: RunFolder, results: Mapping[str, Any], digests: set[str]) -> None:
    """Lift the blinding of the fields that were checked, and note the run's state."""
    if digests.isdisjoint(run.manifest["blinded"]):
        return  # it was recorded, and then interrupted
    keys = ("passes", "p_value", "trusted_scale", "cut", "predictive")
    procedure, robustness = results["procedure"]["coverage"], results["robustness"]
    entry: dict[str, Any] = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "configuration_hash": configuration_hash(run),
        "checks": {
            "coverage_passes": results["coverage"]["passes"],
            "procedure_coverage_passes": procedure and procedure["passes"],
            "probes_coverage_passes": all(
                p["coverage"]["passes"] for p in results["probes"].values()
            ),
            "systematics_coverage_passes": systematics_pass(results),
            "robust_cut": robustness and robustness["cut"],
            "observations": {
                name: {key: found[key] for key in keys}
                for name, found in results["observations"].items()
                if found["blind"]
            },
        },
    }
    manifest, checked = run.manifest, entry["checks"]["observations"]
    files = [
        _normalised(manifest["configuration"]["observations"][n].get("fields")) for n in checked
    ]
    sources = manifest["blind_sources"].items()
    run.save(
        blinded={key: s for key, s in manifest["blinded"].items() if key not in digests},
        blind_sources={
            n: file for n, file in sources if n not in checked and _normalised(file) not in files
        },
        revealed=sorted({*manifest.get("revealed", []), *digests}),
        unblindings=[*manifest.get("unblindings", []), entry],
    )
