"""Blinding. It guards against seeing a result by accident, and is not encryption.

A run remembers its blinded fields by their digests, so they stay blind under any other name.
"""

import hashlib
import io
import zipfile
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

import numpy as np

from skysieve.data.fields import Fields
from skysieve.errors import InputError
from skysieve.pipeline.folder import MANIFEST, RunFolder
from skysieve.pipeline.inputs import Inputs
from skysieve.pipeline.observations import Observed
from skysieve.storage import read_json, to_json

SEALED, DIGESTS = "sealed.bin", "digests.json"


def _digests(fields: Fields) -> set[str]:
    """They survive a change of file format, byte order, or float64 for float32."""
    digests = set()
    for rows in fields.batches(None):
        for field in fields.read(rows) + 0.0:
            mantissa, exponent = np.frexp(field)
            mantissa, carry = np.frexp(mantissa.astype("<f4"))
            content = mantissa.tobytes() + (exponent + carry).astype("<i4").tobytes()
            digests.add(hashlib.sha256(content).hexdigest()[:16])
    return digests


def is_blind(run: RunFolder, fields: Fields) -> bool:
    # Read afresh: the run may have been blinded, or unblinded, since it was opened.
    on_disk = run.path / MANIFEST
    hidden = (read_json(on_disk) if on_disk.exists() else run.manifest).get("blinded")
    return bool(hidden) and not _digests(fields).isdisjoint(hidden or ())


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


def register(run: RunFolder, inputs: Inputs) -> None:
    """Note the fields that the configuration blinds. Only `skysieve unblind` takes one off."""
    hidden = set(run.manifest.get("blinded", []))
    for name, entry in inputs.config.observations.items():
        hidden |= _digests(inputs.observations[name].fields) if entry.blind else set()
    if hidden := hidden - set(run.manifest.get("revealed", [])):
        run.save(blinded=sorted(hidden))
    for twins in inputs.contaminations.values():
        for observed in (twins.contaminated, twins.clean):
            refuse_blind(run, observed.fields, "it cannot serve as a contamination's mocks")
    for observed in inputs.observations.values():
        refuse_truth(run, observed)
    if reference := inputs.config.comparison.reference:
        refuse_reference(run, inputs.observations[reference])


def configuration_hash(run: RunFolder) -> str:
    """Of the settings, and through the stages' names of the simulations and mocks."""
    state = [run.manifest["configuration"], run.manifest["stages"]]
    return hashlib.sha256(to_json(state)).hexdigest()


def _scrambled(content: bytes, key: bytes) -> bytes:
    pad = hashlib.shake_256(key).digest(len(content))
    return (np.frombuffer(content, np.uint8) ^ np.frombuffer(pad, np.uint8)).tobytes()


def seal(files: Mapping[str, bytes], blind: Iterable[Fields]) -> bytes:
    """The outputs as they would be unblinded, in a form that no viewer shows."""
    content = io.BytesIO()
    files = {**files, DIGESTS: to_json(sorted(set().union(*map(_digests, blind))))}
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
    entry = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "configuration_hash": configuration_hash(run),
        "checks": {
            "coverage_passes": results["coverage"]["passes"],
            "procedure_coverage_passes": procedure and procedure["passes"],
            "probes_coverage_passes": all(
                p["coverage"]["passes"] for p in results["probes"].values()
            ),
            "robust_cut": robustness and robustness["cut"],
            "observations": {
                name: {key: found[key] for key in keys}
                for name, found in results["observations"].items()
                if found["blind"]
            },
        },
    }
    manifest = run.manifest
    run.save(
        blinded=sorted(set(manifest["blinded"]) - digests),
        revealed=sorted({*manifest.get("revealed", []), *digests}),
        unblindings=[*manifest.get("unblindings", []), entry],
    )
