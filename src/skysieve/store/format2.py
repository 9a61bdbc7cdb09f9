"""Folders that release 0.1.0 stored, in format 2, converted as they are read.

No other module reads that format. `recipes.released` evaluates the one network that has no
equivalent today.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from skysieve.store.files import checksum, is_whole, key_of, read_json, read_tensors
from skysieve.store.stage_files import StageFiles

UNVERSIONED = 0
"""The version of each stage of format 2. It is older than any other, so a rerun redoes them."""


Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Format2Files(StageFiles):
    """A stage's files, with the names and shapes that they have today."""

    inside: Mapping[str, str]
    """For a record that has no file of its own, the name of the record that holds it."""

    def _tensors(self, name: str) -> Tensors:
        if name in self.inside:
            whole = read_tensors(self._file(self.inside[name])).items()
            own = f"/{name}"
            return {k.removeprefix(own): x for k, x in whole if f"{k}/".startswith(f"{own}/")}
        tensors = read_tensors(self._file(name))
        if name == "estimators":
            return _one_member(tensors)
        if name in ("single", "shared"):
            doubt = tensors.pop("doubt")
            has_members = "density.warp" in tensors  # the DES preset's flow ignored `doubt`
            return _ensemble(tensors, "density.", doubt) if has_members else tensors
        return _ensemble(tensors, "", torch.zeros(2, 1)) if name == "proposal" else tensors


def _one_member(regressions: Tensors) -> Tensors:
    """Each node's one regression, as a blend of one for an ensemble of one."""
    tensors = {"/folds": torch.empty(0, dtype=torch.int64)}
    for key, x in regressions.items():
        node, part = re.findall("[^/]+", key)
        tensors[f"/blends/{node}/0/regressions/0/{part}"] = x
        tensors[f"/blends/{node}/0/shares"] = torch.ones(1, 1)
    return tensors


def _ensemble(tensors: Tensors, prefix: str, doubt: Tensor) -> Tensors:
    """Give each member its own linear fit, and fold `doubt` (2, D) into the weights.

    It shrank each value's mean by a fraction, and added to its log width.
    """
    old = {key.removeprefix(prefix): x for key, x in tensors.items() if key.startswith(prefix)}
    members, d = len(old["trunk.weights.0"]), len(old["slope"])
    kept, wider = 1 - doubt[0, :, None], doubt[1, :, None]
    old["log_scale"][:, -1:] += wider
    new = {
        "slope": old["slope"] * kept,
        "log_scale": old["log_scale"],
        "limits": old["limits"] + wider,
        "correlation": torch.zeros(d * (d + 1) // 2, old["log_scale"].shape[1]),
    }
    new = {key: x.expand(members, *x.shape) for key, x in new.items()}
    new["warp"] = old["warp"].view(2, members, d).transpose(0, 1).flatten()
    for last in (old["trunk.weights.3"], old["trunk.biases.3"].view(members, -1, 1)):
        last[:, 8 : 8 + d] *= kept * (-wider).exp()  # the mean's shift, after 8 learned features
    return tensors | {prefix + key: x for key, x in new.items()}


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
