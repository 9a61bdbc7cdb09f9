"""Folders that release 0.1.0 stored, in format 2. No other module knows that format."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from skysieve.store.files import checksum, is_whole, key_of, read_json, read_tensors

UNVERSIONED = 0
"""The version of each stage of format 2. It is older than any other, so a rerun redoes them."""


def migrate(path: Path, manifest: dict[str, Any]) -> dict[str, Any]:
    """The format 3 manifest of the folder `path`. No file is changed."""
    manifest = dict(manifest)
    contents = manifest.pop("contents", {})
    if "stages" in manifest:
        folders = {name: path / "stages" / key for name, key in manifest["stages"].items()}
        damaged = _damaged(list(folders.values()))
        manifest["records"] = {
            name: {
                "version": UNVERSIONED,
                "author": "",
                "folder": folder.name,
                "renamed": {"doubt": "inflation"},
                "libraries": manifest["versions"],
                "files": _checksums(folder, contents[folder.name], folder.name in damaged),
            }
            for name, folder in folders.items()
            if name != "simulations"  # they are large, and only a rerun reads them
        }
        manifest["design"] = _design(manifest["design"], manifest.pop("seed"))
        manifest["records"] |= _parts_of_the_verdict(path, manifest["records"]["verdict"])
    if manifest.get("blinded"):
        manifest["blind_sources"] = _blind_sources(path, manifest)
        manifest["blinded"] = dict.fromkeys(manifest["blinded"])
    return manifest


def _design(design: dict[str, Any], seed: int) -> dict[str, Any]:
    """Format 2 left the CAMELS paper's Gaussian cut to be inferred from the preset's name."""
    design = {key: value for key, value in design.items() if key != "two_point"} | {"seed": seed}
    if (preset := design["preset"] or "").startswith("camels-paper"):
        geometry, any_scale = design["geometry"] | {"gaussian": True}, "unsmoothed" not in preset
        design |= {"geometry": geometry, "any_scale": any_scale, "baseline": False}
    return design


def _parts_of_the_verdict(path: Path, record: dict[str, Any]) -> dict[str, Any]:
    """Format 2 kept every test in the verdict's folder, and most of them in one file."""
    folder, files = path / "stages" / record["folder"], record["files"]
    if not all(files.values()):
        return {}  # loading the verdict names the damaged file
    members = {key.split("/")[1] for key in read_tensors(folder / "tests.safetensors")}
    record = record | {"inside": dict.fromkeys(members, "tests")}
    stages = {"verdict"} | (members & {"goodness", "probes", "anomaly"})
    stages |= {"evidence"} if "evidence.safetensors" in files else set()
    stages |= {"mask_leak"} if read_json(folder / "notes.json").get("mask_leak_sigmas") else set()
    if "catalogue.safetensors" not in files:
        record["inside"]["catalogue"] = "tests"  # which lacks it, so that it reads as None
    return dict.fromkeys(sorted(stages), record)


def _checksums(folder: Path, names: list[str], damaged: bool) -> dict[str, str | None]:
    """None, which no file matches, for one that is cut short or may hold the stage's damage."""
    suspects = [name for name in names if damaged and name.endswith(".safetensors")]
    return {
        name: checksum(folder / name) if is_whole(folder / name) and name not in suspects else None
        for name in names
    }


def _damaged(folders: list[Path]) -> set[str]:
    """The stages that have changed since later ones noted a digest of them."""
    noted: dict[str, str] = {}
    for parents in (folder / "parents.json" for folder in folders):
        noted |= read_json(parents) if is_whole(parents) else {}
    return {f.name for f in folders if f.name in noted and noted[f.name] != _digest(f)}


def _digest(folder: Path) -> str:
    files = sorted(p for p in folder.glob("[!.]*") if p.suffix in (".json", ".safetensors"))
    return key_of([checksum(file)[:16] for file in files])


def _blind_sources(path: Path, manifest: dict[str, Any]) -> dict[str, str | None]:
    listed = manifest.get("configuration", {}).get("observations", {})
    names = {name for name, entry in listed.items() if entry["blind"]}
    with suppress(OSError, ValueError):  # it also names those whose `blind = true` was removed
        shown = json.loads((path / "results.json").read_bytes())["observations"]
        names = {name for name, found in shown.items() if found["blind"]}
    return {name: listed.get(name, {}).get("fields") for name in sorted(names)}
