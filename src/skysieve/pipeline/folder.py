"""Output folders. A manifest says which files are skysieve's; no other is ever replaced."""

import errno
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
from skysieve.storage import PARTIAL, is_whole, read_json, to_json, write_bytes, write_json

FORMAT_VERSION = 2
MANIFEST, LOCK = "skysieve.json", ".skysieve-lock"
NOTES, PARENTS, CHECKPOINTS = "notes.json", "parents.json", "checkpoints"
FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _key(value: Any) -> Any:
    """`value` with each array replaced by a digest of it."""
    if isinstance(value, np.ndarray):
        return [value.shape, _digest(value.tobytes())]
    return [_key(item) for item in value] if isinstance(value, list | tuple) else value


def key_of(value: Any) -> str:
    """A hash of plain values and arrays, nested in lists."""
    return _digest(to_json([FORMAT_VERSION, _key(value)]))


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
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with self._lock():
                self.manifest = self._read_manifest()
                self.sweep()  # first, since that may free the disk
                self.save()
                yield self
        except OSError as error:
            if error.errno not in FULL:
                raise
            raise InputError(
                f"There is no room left for {self.path}: {error.strerror}. What was finished is "
                "kept: make room, and run again."
            ) from error

    def _lock(self) -> Any:
        """The system lifts it when its process dies, so a killed run leaves none behind."""
        try:
            return filelock.FileLock(self.path / LOCK).acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(
                f"Another skysieve is at work in {self.path}. Nothing was changed: wait for it, "
                "or choose another folder."
            ) from None

    def sweep(self) -> None:
        """Delete the scratch files of killed processes."""
        for scratch in self.path.rglob(f".*{PARTIAL}"):
            scratch.unlink(missing_ok=True)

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
        self.stages[name] = f"{name}-{key_of(depends_on)}"
        return self.path / "stages" / self.stages[name]

    def kept(self, name: str, *depends_on: Any) -> Path:
        """A folder for what is too costly to delete when it is outdated."""
        path = self.path / f"{name}-{key_of(depends_on)}"
        for other in sorted(set(self.path.glob(f"{name}-*")) - {path}):
            console.print(
                f"{other} is from other settings. Delete it if you are done with them.",
                markup=False,
            )
        return path

    def _parents(self, depends_on: Iterable[Any]) -> dict[str, str]:
        """For each stage named there, a digest of what it learned, and of its own parents."""
        found: dict[str, str] = {}
        for item in depends_on:
            if isinstance(item, list | tuple):
                found |= self._parents(item)
            elif isinstance(item, str) and item in self.stages.values():
                paths = _stored(self.path / "stages" / item)
                found[item] = key_of([_digest(p.read_bytes()) for p in paths if p.suffix != ".npy"])
        return found

    def _damaged(self, stage: Path) -> list[Path]:
        listed = (stage / name for name in self.manifest.get("contents", {}).get(stage.name, []))
        paths = {*_stored(stage), *stage.glob(f"{CHECKPOINTS}/*")}
        paths |= set(listed) if (stage / NOTES).exists() else set()
        return sorted(path for path in paths if not is_whole(path))

    def needs_work(self, stage: Path, depends_on: Iterable[Any]) -> bool:
        """Whether `stage` is unfinished. If so, all that is left in it can be resumed from.

        A parent that had to be trained again may have come out differently, as on another machine.
        """
        parents, damaged = self._parents(depends_on), self._damaged(stage)
        stale = (stage / PARENTS).exists() and (
            stage / PARENTS in damaged or read_json(stage / PARENTS) != parents
        )
        if (stage / NOTES).exists() and not (damaged or stale):
            return False
        if stage.name in self.manifest.get("stages", {}).values():
            del self.manifest["stages"]  # the committed model is no longer whole
            self.save()
        (stage / NOTES).unlink(missing_ok=True)
        for path in (path for path in damaged if path.suffix != ".npy" or not path.exists()):
            console.print(f"{path} is missing or cut short, and is made again.", soft_wrap=True)
            path.unlink(missing_ok=True)
        if stale:
            shutil.rmtree(stage / CHECKPOINTS, ignore_errors=True)
            for path in (p for p in stage.iterdir() if p.is_file() and p.name != PARENTS):
                path.unlink()
        if parents:
            write_json(stage / PARENTS, parents)
        return True

    def finished(self, name: str) -> Path:
        """The folder of a stage of the committed model."""
        stage = self.path / "stages" / str(self.manifest["stages"][name])
        for path in () if name == "simulations" else _stored(stage):
            if not is_whole(path):
                raise InputError(f"{path} is missing or damaged. `skysieve run` makes it again.")
        return stage

    def commit(self, **description: Any) -> None:
        """Make the stages named so far the run's model, and delete those that they outdate."""
        folders = (self.path / "stages" / name for name in self.stages.values())
        contents = {stage.name: [path.name for path in _stored(stage)] for stage in folders}
        self.save(stages=self.stages, contents=contents, **description)
        for path in (self.path / "stages").iterdir():
            ours = re.fullmatch(r"([a-z_]+)-[0-9a-f]{16}", path.name)
            if ours and path.name not in self.stages.values():
                (path / NOTES).unlink(missing_ok=True)  # so that what a kill leaves is unfinished
                shutil.rmtree(path)


def _stored(stage: Path) -> list[Path]:
    paths = (path for path in stage.glob("*") if not path.name.startswith("."))
    return sorted(path for path in paths if path.suffix in (".json", ".npy", ".safetensors"))
