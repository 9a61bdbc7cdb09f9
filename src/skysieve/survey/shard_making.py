"""Find the shards that a folder lacks, and make them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from skysieve.config.cluster import Cluster
from skysieve.errors import InputError
from skysieve.parallel.tasks import Pass
from skysieve.progress import console
from skysieve.store.files import (
    check_disk,
    is_whole,
    key_of,
    parts,
    read_record,
    size_in_words,
    write_record,
)
from skysieve.streams import stream
from skysieve.survey.cosmology import Point
from skysieve.survey.files import read_recipe, shard_bytes, write_shard
from skysieve.survey.mocks import Map, Signal, cut_out
from skysieve.survey.priors import TABLE_1
from skysieve.survey.shards import SURVEY, ShardFolder
from skysieve.survey.shells import Projected
from skysieve.survey.skies import Request, Skies
from skysieve.survey.survey import Survey
from skysieve.survey.systematics import CLEAN

Recipe = dict[str, Any]


def signals_of(sky: Projected, survey: Survey, point: Point, each: Map = map) -> list[Signal]:
    return cut_out(sky, survey, point["sigma_8"] / TABLE_1["sigma_8"][0], each)


def _make_shards(skies: Skies, survey: Survey, jobs: list[tuple[Path, Recipe]]) -> None:
    """Those of one cosmology, whose spectra they share."""
    for path, recipe in jobs:
        if read_recipe(path) == recipe:
            continue  # by a worker that died later in this task
        number, index, point = recipe["number"], recipe["sky"], recipe["point"]
        rng = stream(recipe["seed"], f"sky {index}", number)
        sky = skies.project(Request(number, index, point), survey, rng)
        write_shard(path, signals_of(sky, survey, point), recipe)


def _alike(a: Any, b: Any) -> bool:
    """Up to the rounding that another machine may bring."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_alike(a[key], b[key]) for key in a)
    if isinstance(a, float | np.ndarray) and isinstance(b, float | np.ndarray):
        return np.shape(a) == np.shape(b) and bool(np.allclose(a, b, 1e-7, 1e-9))
    return type(a) is type(b) and bool(a == b)


def flattened(value: Any) -> list[Any]:
    """As `RunFolder.stage` takes it. Single precision hides another machine's rounding."""
    value = parts(value) if is_dataclass(value) else value
    if isinstance(value, dict | list):
        return [flattened(x) for x in (value.values() if isinstance(value, dict) else value)]
    if isinstance(value, bytes):
        return [np.frombuffer(value, np.uint8)]
    return [np.array(value, np.float32) if isinstance(value, float | np.ndarray) else value]


def in_signal(survey: Survey) -> dict[str, Any]:
    """What the stored signal depends on. The noise may change without it."""
    sources = survey.sources
    return {
        "footprint": parts(survey.footprint) | {"pixels": survey.footprint.pixels.tobytes()},
        "n(z)": {"sources": sources.nz, "lenses": survey.lenses.nz},
        "source bias": {"stated": sources.bias[0], "counts": sources.counts},
    }


@dataclass(frozen=True)
class ShardMaker:
    """For `each` skies of every cosmology. `recipe(number, sky)` is what the settings give one."""

    folder: ShardFolder
    skies: Skies
    survey: Survey
    each: int
    recipe: Callable[[int, int], Recipe]

    @property
    def _in_use(self) -> bool:
        return any(self.folder.path.glob("shards/*/*.h5"))

    def _refuse_other(self, old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
        for key in (key for key in new if not _alike(old.get(key), new[key])):
            what = "prior or fiducial point" if key == "point" else key
            raise InputError(
                f"{self.folder.path} holds simulations with another {what}. Nothing was changed: "
                "choose another folder."
            )

    def _check_survey(self) -> None:
        path, ours = self.folder.path / SURVEY, in_signal(self.survey)
        if is_whole(path):
            self._refuse_other(in_signal(read_record(path, Survey)), ours)
        elif self.folder.manifest.get("survey") != key_of(flattened(ours)):
            raise InputError(
                f"{path} is missing or cut short, and the shards beside it may be of another "
                "survey. Nothing was changed: restore it, or the settings that made them."
            )

    def _files(self, number: int) -> list[Recipe]:
        """For each sky, the rest of its recipe."""
        found = self.skies.marks(number, self.each, CLEAN)
        return [{"files": mark} for mark in found] or [{}] * self.each

    def _missing(self) -> dict[int, list[int]]:
        """The skies to make, by cosmology. One from other settings is never replaced or reused."""
        if self._in_use:
            self._check_survey()
        if not self.skies.grid:
            raise InputError("There is no cosmology to simulate, but for the fiducial one.")
        missing: dict[int, list[int]] = {}
        faulty: dict[str, list[Path]] = {}
        for number in self.skies.grid:
            begun = self.folder.shard(number, 0).parent.exists()
            for sky, files in enumerate(self._files(number)):
                if begun and (path := self.folder.shard(number, sky)).exists():
                    if old := read_recipe(path):
                        self._refuse_other(old, self.recipe(number, sky))
                        if old.get("files") == files.get("files"):
                            continue
                    fault = "from files that have changed" if old else "cut short"
                    faulty.setdefault(fault, []).append(path)
                missing.setdefault(number, []).append(sky)
        for fault, paths in faulty.items():
            more = f" and {len(paths) - 1} more" * (len(paths) > 1)
            console.print(f"To be made again, {fault}: {paths[0]}{more}.", soft_wrap=True)
        return missing

    def _announce(self, missing: dict[int, list[int]]) -> int:
        count = sum(map(len, missing.values()))
        size = count * shard_bytes(self.survey)
        console.print(
            f"{len(self.skies.grid)} cosmologies x {self.each} skies x "
            f"{len(self.survey.footprint.symmetries)} cut-outs: {count} skies are missing, and "
            f"need {size_in_words(size)} of disk.",
            soft_wrap=True,
        )
        return size

    def plan(self) -> int:
        return self._announce(self._missing())

    def _tasks(self, missing: dict[int, list[int]]) -> Iterator[list[tuple[Path, Recipe]]]:
        for number, skies in missing.items():
            files = self._files(number)
            yield [(self.folder.shard(number, i), self.recipe(number, i) | files[i]) for i in skies]

    def make(self, cluster: Cluster) -> None:
        """The folder must be locked."""
        folder, missing = self.folder, self._missing()
        check_disk(folder.path, self._announce(missing))
        # Shards that are replaced must not be read among the old ones.
        replaced = any(folder.shard(n, i).exists() for n, skies in missing.items() for i in skies)
        finished = folder.manifest.get("finished", False) and not replaced
        folder.save(finished=finished, survey=key_of(flattened(in_signal(self.survey))))
        if not (self._in_use and is_whole(folder.path / SURVEY)):
            write_record(folder.path / SURVEY, self.survey)
        work = partial(_make_shards, self.skies, self.survey)
        each = Pass("simulating", work, cluster, folder.path)
        with closing(each.results(self._tasks(missing), len(missing))) as results:
            for _ in results:
                pass
        if missing:
            folder.sweep()
        write_record(folder.path / SURVEY, self.survey)
