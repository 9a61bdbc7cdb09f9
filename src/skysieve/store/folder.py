"""Output folders. A manifest says which files are skysieve's; no other is ever replaced."""

import errno
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import filelock

from skysieve.errors import InputError, RunError
from skysieve.store import format2
from skysieve.store.files import PARTIAL, digest, key_of, read_json, write_bytes, write_json
from skysieve.store.stage_files import StageFiles

FORMAT_VERSION = 3
UNVERSIONED = format2.UNVERSIONED
MANIFEST, LOCK = "skysieve.json", ".skysieve-lock"
FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
MODEL = ("design", "counts", "stages", "records")
"""The manifest's entries that define a trained model."""


def model_checksum(manifest: Mapping[str, Any]) -> str:
    return key_of([manifest.get(key) for key in MODEL])


def files_of(stage: Path, record: Mapping[str, Any]) -> StageFiles:
    """The reader of a stage's folder, given its record in the manifest."""
    if record["version"] == UNVERSIONED:
        return format2.Format2Files(stage, record.get("inside", {}))
    return StageFiles(stage)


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
        if manifest["format_version"] == 2:
            manifest = format2.migrate(self.path, manifest) | {"format_version": FORMAT_VERSION}
            manifest["checksum"] = model_checksum(manifest)
        if manifest["format_version"] != FORMAT_VERSION:
            older = manifest["format_version"] == 1  # no release wrote it
            advice = "Run it again in a new folder." if older else "Upgrade skysieve."
            raise InputError(
                f"{self.path} has format version {manifest['format_version']}, and this skysieve "
                f"reads versions 2 to {FORMAT_VERSION}. {advice}"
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
            raise RunError(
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

    def is_ours(self, name: str) -> bool:
        """Whether the output `name` is as skysieve wrote it."""
        path = self.path / name
        inside = path.resolve().is_relative_to(self.path.resolve())
        known = self.manifest["files"].get(name, [])
        return inside and path.is_file() and digest(path.read_bytes()) in known

    def check_free(self, names: Iterable[str]) -> None:
        for name in names:
            if (self.path / name).exists() and not self.is_ours(name):
                raise InputError(
                    f"{self.path / name} was made or edited outside skysieve, and would be "
                    "overwritten. Move it away and run again."
                )

    def claim(self, key: str) -> None:
        """Refuse to go on if the folder holds outputs for anything but `key`."""
        if self.manifest.get("claimed") != key and any(map(self.is_ours, self.manifest["files"])):
            raise InputError(
                f"{self.path} holds the results of another observation or model, which would be "
                "lost. Nothing was changed: choose another folder."
            )
        self.save(claimed=key)

    def publish(self, files: Mapping[str, bytes]) -> None:
        """Write `files`, by relative path, and remove the untouched outputs that they outdate."""
        self.check_free(files)
        old, new = self.manifest["files"], {name: [digest(text)] for name, text in files.items()}
        # Both versions are on record while writing, so that a kill disowns neither.
        self.save(files={name: old.get(name, []) + new.get(name, []) for name in old | new})
        for name, content in files.items():
            write_bytes(self.path / name, content)
        for name in old.keys() - new.keys():
            if self.is_ours(name):
                (self.path / name).unlink()
        self.save(files=new)
