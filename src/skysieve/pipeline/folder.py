"""Output folders. A manifest says which files are skysieve's; no other is ever replaced."""

import hashlib
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import filelock
import numpy as np

from skysieve.errors import InputError
from skysieve.progress import console
from skysieve.storage import PARTIAL, read_json, to_json, write_bytes, write_json

FORMAT_VERSION = 2
MANIFEST, LOCK = "skysieve.json", ".skysieve-lock"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _key(value: Any) -> Any:
    """`value` with each array replaced by a digest of it."""
    if isinstance(value, np.ndarray):
        return [value.shape, _digest(value.tobytes())]
    return [_key(item) for item in value] if isinstance(value, list | tuple) else value


class OutputFolder:
    """A folder for one command's report, results and chains."""

    kind = "apply"

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = self._read_manifest()

    def _read_manifest(self) -> dict[str, Any]:
        if not (self.path / MANIFEST).exists():
            ours = (LOCK, PARTIAL)
            if self.path.exists() and (
                not self.path.is_dir()
                or any(not p.name.endswith(ours) for p in self.path.iterdir())
            ):
                raise InputError(
                    f"{self.path} exists, and skysieve did not make it. Nothing was changed: "
                    "choose a new or empty folder."
                )
            return {"format_version": FORMAT_VERSION, "kind": self.kind, "files": {}}
        manifest = read_json(self.path / MANIFEST)
        if not isinstance(manifest, dict) or not {"format_version", "kind"} <= manifest.keys():
            raise InputError(f"{self.path / MANIFEST} is damaged.")
        if manifest["format_version"] != FORMAT_VERSION:
            older = manifest["format_version"] == 1  # no release wrote it
            advice = "Run it again in a new folder." if older else "Upgrade skysieve."
            raise InputError(
                f"{self.path} has format version {manifest['format_version']}, and this skysieve "
                f"reads version {FORMAT_VERSION}. {advice}"
            )
        if manifest["kind"] != self.kind:
            raise InputError(
                f"{self.path} holds the output of `skysieve {manifest['kind']}`, not of "
                f"`skysieve {self.kind}`. Nothing was changed: choose another folder."
            )
        return manifest

    def save(self, **changes: Any) -> None:
        self.manifest |= changes
        write_json(self.path / MANIFEST, self.manifest)

    @contextmanager
    def locked(self) -> Iterator[Self]:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / LOCK).acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"Another skysieve is at work in {self.path}.") from None
        with lock:
            self.manifest = self._read_manifest()
            self.save()
            for scratch in self.path.rglob(f".*{PARTIAL}"):  # left by a killed run
                scratch.unlink()
            yield self

    def _is_ours(self, name: str) -> bool:
        path = self.path / name
        inside = path.resolve().is_relative_to(self.path.resolve())
        known = self.manifest["files"].get(name, [])
        return inside and path.is_file() and _digest(path.read_bytes()) in known

    def check_free(self, names: Iterable[str]) -> None:
        for name in names:
            if (self.path / name).exists() and not self._is_ours(name):
                raise InputError(
                    f"{self.path / name} was made or edited outside skysieve, and would be "
                    "overwritten. Move it away and run again."
                )

    def publish(self, files: Mapping[str, bytes]) -> None:
        """Write `files`, by relative path, and remove the untouched outputs that they outdate."""
        self.check_free(files)
        old, new = self.manifest["files"], {name: [_digest(text)] for name, text in files.items()}
        # Both versions are on record while writing, so that a kill disowns neither.
        self.save(files={name: old.get(name, []) + new.get(name, []) for name in old | new})
        for name, content in files.items():
            write_bytes(self.path / name, content)
        for name in old.keys() - new.keys():
            if self._is_ours(name):
                (self.path / name).unlink()
        self.save(files=new)


class RunFolder(OutputFolder):
    """Also holds the stages, each in a folder named after a hash of all that it depends on.

    An edit so makes new folders beside the old. The manifest moves to them only when all are
    finished, so an interrupted rerun leaves the previous model whole.
    """

    kind = "run"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.stages: dict[str, str] = {}

    def stage(self, name: str, *depends_on: Any) -> Path:
        self.stages[name] = f"{name}-{_digest(to_json([FORMAT_VERSION, _key(depends_on)]))}"
        return self.path / "stages" / self.stages[name]

    def kept(self, name: str, *depends_on: Any) -> Path:
        """A folder for what is too costly to delete when it is outdated."""
        path = self.path / f"{name}-{_digest(to_json([FORMAT_VERSION, _key(depends_on)]))}"
        for other in sorted(set(self.path.glob(f"{name}-*")) - {path}):
            console.print(
                f"{other} is from other settings. Delete it if you are done with them.",
                markup=False,
            )
        return path

    def finished(self, name: str) -> Path:
        """The folder of a stage of the committed model."""
        return self.path / "stages" / str(self.manifest["stages"][name])

    def commit(self, **description: Any) -> None:
        """Make the stages named so far the run's model, and delete those that they outdate."""
        self.save(stages=self.stages, **description)
        for path in (self.path / "stages").iterdir():
            ours = re.fullmatch(r"([a-z_]+)-[0-9a-f]{16}", path.name)
            if ours and path.name not in self.stages.values():
                shutil.rmtree(path)
