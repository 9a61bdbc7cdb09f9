"""A run's folder: its outputs, and its stages with their versions and checksums."""

import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from skysieve import __version__
from skysieve.errors import InputError
from skysieve.progress import console
from skysieve.store.files import checksum, is_whole, key_of, read_json, write_json
from skysieve.store.folder import MANIFEST, OutputFolder, files_of, model_checksum
from skysieve.store.stage_files import CHECKPOINTS, StageFiles

NOTES, PARENTS = "notes.json", "parents.json"
RECORD = "stage.json"
"""A stage's version, libraries and checksums. It is written last, and so marks it finished."""

LIBRARIES = ("torch", "zuko", "numpy", "scipy", "pyccl", "emcee")


@cache
def _libraries() -> dict[str, str]:
    return {"skysieve": __version__} | {name: version(name) for name in LIBRARIES}


def _record(stage: Path) -> dict[str, Any] | None:
    record = read_json(stage / RECORD) if is_whole(stage / RECORD) else None
    return (
        record if record and record.keys() == {"version", "author", "libraries", "files"} else None
    )


def _files(stage: Path) -> list[Path]:
    paths = (path for path in stage.glob("[!.]*") if path.name != RECORD)
    return sorted(path for path in paths if path.suffix in (".json", ".npy", ".safetensors"))


def _altered(stage: Path, record: dict[str, Any]) -> list[Path]:
    """The files that are gone, or that no longer match their checksums."""
    files = {stage / name: stated for name, stated in record["files"].items()}
    return [path for path in files if not (path.is_file() and checksum(path) == files[path])]


class RunFolder(OutputFolder):
    """Each stage has a folder, named after a hash of its version and of all that it depends on.

    An edit or an upgrade so makes new folders beside the old. The manifest moves to them only when
    all are finished, so an interrupted rerun leaves the previous model whole.
    """

    kind = "run"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.stages: dict[str, str] = {}

    def stage(self, name: str, *depends_on: Any) -> Path:
        self.stages[name] = f"{name}-{key_of(depends_on)}"
        return self.path / "stages" / self.stages[name]

    @contextmanager
    def simulations(self, key: Any) -> Iterator[Path]:
        """The file for the fields that the run makes itself, which the block must complete.

        They are costly, so only a change of `key` outdates them. A simulator's version goes there.
        """
        unfinished = self.needs_work(stage := self.stage("simulations", key), [])
        yield stage / "fields.npy"
        if unfinished:
            self.finish(stage, 1)

    def _intact(self, name: str) -> Path | None:
        """The folder of a stage of the committed model, if it is still as it was written."""
        stage = self.path / "stages" / self.manifest.get("stages", {}).get(name, name)
        record = _record(stage)
        return stage if record and not _altered(stage, record) else None

    def earlier_simulations(self, most: int, key: Callable[[int], Any]) -> np.ndarray | None:
        """The fields that the run has, if they are the first n < `most`, whose key is `key(n)`."""
        if (stage := self._intact("simulations")) is None or not (stage / "fields.npy").exists():
            return None
        fields = np.load(stage / "fields.npy", mmap_mode="r")
        is_same = len(fields) < most and stage.name == f"simulations-{key_of([key(len(fields))])}"
        return fields if is_same else None

    def earlier(self, name: str, version: int) -> StageFiles | None:
        """The files of the committed model's stage `name`, if they are of that `version`."""
        is_current = self.manifest.get("records", {}).get(name, {}).get("version") == version
        stage = self._intact(name) if is_current else None
        return StageFiles(stage) if stage else None

    def kept(self, name: str, *depends_on: Any) -> Path:
        """A folder for what is too costly to delete when it is outdated."""
        path = self.path / f"{name}-{key_of(depends_on)}"
        for other in sorted(set(self.path.glob(f"{name}-*")) - {path}):
            console.print(
                f"{other} is from other settings. Delete it if you are done with them.",
                markup=False,
            )
        return path

    def needs_work(self, stage: Path, inputs: Iterable[str]) -> bool:
        """Whether `stage` is unfinished or damaged. If so, what is left in it can be resumed.

        `inputs` are the folders of the stages that it uses. One that was fitted again may have
        come out differently, as on another machine.
        """
        parents = {
            name: key_of(read_json(stage.with_name(name) / RECORD)["files"]) for name in inputs
        }
        record = _record(stage)
        partial = [*_files(stage), *stage.glob(f"{CHECKPOINTS}/*")]
        damaged = _altered(stage, record) if record else [p for p in partial if not is_whole(p)]
        stale = (stage / PARENTS).exists() and (
            stage / PARENTS in damaged or read_json(stage / PARENTS) != parents
        )
        if record and not (damaged or stale):
            return False
        committed = {record["folder"] for record in self.manifest.get("records", {}).values()}
        if stage.name in committed:
            del self.manifest["stages"], self.manifest["records"]  # the model is no longer whole
            self.save()
        for path in damaged:
            if path.suffix != ".npy" or is_whole(path) or not path.exists():  # else it resumes
                console.print(f"{path} is missing or damaged, and is made again.", soft_wrap=True)
                path.unlink(missing_ok=True)
        (stage / RECORD).unlink(missing_ok=True)
        if stale:
            shutil.rmtree(stage)
        if parents:
            write_json(stage / PARENTS, parents)
        return True

    def finish(self, stage: Path, version: int, author: str = "") -> None:
        files = {path.name: checksum(path) for path in _files(stage)}
        write_json(
            stage / RECORD,
            {"version": version, "author": author, "libraries": _libraries(), "files": files},
        )

    def finished(self, name: str) -> StageFiles:
        """The files of a stage of the committed model, after checking each one."""
        record = self.manifest["records"][name]
        stage = self.path / "stages" / record["folder"]
        if altered := _altered(stage, record):
            raise InputError(
                f"{' or '.join(map(str, altered))} is missing or damaged. Restore it from a copy, "
                "or let `skysieve run` make it again."
            )
        return files_of(stage, record)

    def commit(self, **description: Any) -> None:
        """Make the stages named so far the run's model, and delete those that they outdate."""
        records = {
            name: read_json(self.path / "stages" / folder / RECORD) | {"folder": folder}
            for name, folder in self.stages.items()
            if name != "simulations"  # the model does not need them
        }
        model = description | {"stages": self.stages, "records": records}
        self.save(**model, checksum=model_checksum(model))
        for path in (self.path / "stages").iterdir():
            ours = re.fullmatch(r"([a-z_]+)-[0-9a-f]{16}", path.name)
            if ours and path.name not in self.stages.values():
                (path / RECORD).unlink(missing_ok=True)  # so that what a kill leaves is unfinished
                shutil.rmtree(path)

    @property
    def libraries(self) -> dict[str, str]:
        """The versions that trained the stages. A library that was upgraded midway has several."""
        each = [record["libraries"] for record in self.manifest["records"].values()]
        return {name: " and ".join(sorted({used[name] for used in each})) for name in each[0]}


def open_finished(path: str | Path) -> RunFolder:
    if not (manifest := Path(path) / MANIFEST).is_file():
        raise InputError(f"{path} is not a skysieve run: it has no {MANIFEST}.")
    folder = RunFolder(Path(path))
    if "stages" not in folder.manifest:
        raise InputError(f"{path} has not finished training. Run it again to resume.")
    if folder.manifest.get("checksum") != model_checksum(folder.manifest):
        raise InputError(f"{manifest} was edited or damaged. `skysieve run` makes it again.")
    return folder
