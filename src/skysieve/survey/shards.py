"""Stored simulations. A shard is one HDF5 file with the noise-free cut-outs of one sky."""

import json
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from skysieve.config.cluster import Cluster
from skysieve.errors import InputError
from skysieve.io.hdf5 import dataset
from skysieve.parallel.tasks import Pass
from skysieve.parameters.priors import Marginal
from skysieve.progress import console
from skysieve.store import files
from skysieve.store.folder import MANIFEST, OutputFolder
from skysieve.streams import stream
from skysieve.survey.mocks import ExpectedMaps, Mock, Signal, cut_out
from skysieve.survey.priors import ASTROPHYSICS, SHEAR_BIAS, SWITCHES, Parameters
from skysieve.survey.skies import Request, Skies
from skysieve.survey.survey import Survey
from skysieve.survey.systematics import CLEAN

SHARD_FORMAT = 1
SURVEY = "survey.safetensors"

Provenance = dict[str, Any]
"""What a shard was made from, besides the survey: its seed, parameters, and shells' files."""


def shard_bytes(survey: Survey) -> int:
    maps = 7 * len(survey.sources) + len(survey.lenses)
    return 2 * maps * survey.footprint.cutouts.size + 32000


def write_shard(path: Path, signals: Sequence[Signal], provenance: Mapping[str, Any]) -> None:
    """Store one sky's cut-outs in half precision, which rounds by under 1% of a pixel's noise."""
    # Built in memory: HDF5 can neither report a full disk clearly, nor close its file after one.
    with h5py.File(uuid.uuid4().hex, "w", driver="core", backing_store=False) as file:
        file.attrs.update(format_version=SHARD_FORMAT, recipe=files.to_json(provenance).decode())
        for name in vars(signals[0]):
            x = np.array([getattr(signal, name) for signal in signals])
            if not np.abs(x).max(initial=0) < np.finfo(np.float16).max:
                raise InputError(f"{name} is not finite, or absurdly large, at {provenance}.")
            layout = {"chunks": (1, *x.shape[1:]), "fletcher32": True} if x.size else {}
            file.create_dataset(name, data=x.astype("<f2" if x.ndim > 2 else "<f8"), **layout)
        file.flush()
        content = file.id.get_file_image()
    files.write_bytes(path, content)


def _provenance(file: Any) -> Provenance:
    if (version := file.attrs.get("format_version")) != SHARD_FORMAT:
        raise InputError(
            f"{file.filename} has shard format {version}, and this skysieve reads {SHARD_FORMAT}."
        )
    return dict(json.loads(file.attrs["recipe"]))


def read_provenance(path: Path) -> Provenance | None:
    """What a shard was made from, or None if it is missing or cut short."""
    try:
        with h5py.File(path, "r") as file:
            return _provenance(file)
    except OSError:
        return None


def read_shard(path: Path, cutout: int) -> tuple[Signal, Provenance]:
    try:
        with h5py.File(path, "r") as file:
            provenance = _provenance(file)
            parts = [dataset(file, x.name)[cutout].astype(np.float32) for x in fields(Signal)]
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error}. Delete it, and rerun the command that made it."
        ) from error
    return Signal(*parts), provenance


class ShardFolder(OutputFolder):
    kind = "simulate"

    def shard(self, number: int, sky: int) -> Path:
        return self.path / "shards" / f"{number:06d}" / f"{sky:04d}.h5"


def _make_shards(skies: Skies, survey: Survey, jobs: list[tuple[Path, Provenance]]) -> None:
    """Make the shards of one cosmology, which share its spectra."""
    for path, provenance in jobs:
        if read_provenance(path) == provenance:
            continue  # an earlier attempt at this task made it
        number, index, point = provenance["number"], provenance["sky"], provenance["point"]
        rng = stream(provenance["seed"], f"sky {index}", number)
        sky = skies.project(Request(number, index, point), survey, rng)
        write_shard(path, cut_out(sky, survey, point["sigma_8"]), provenance)


def _is_close(a: Any, b: Any) -> bool:
    """Whether nested values are equal, up to another machine's rounding."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_is_close(a[key], b[key]) for key in a)
    if isinstance(a, float | np.ndarray) and isinstance(b, float | np.ndarray):
        return np.shape(a) == np.shape(b) and bool(np.allclose(a, b, 1e-7, 1e-9))
    return type(a) is type(b) and bool(a == b)


def hashable(value: Any) -> list[Any]:
    """Nested lists for `key_of`, in single precision to hide another machine's rounding."""
    value = files.parts(value) if is_dataclass(value) else value
    if isinstance(value, dict | list):
        return [hashable(x) for x in (value.values() if isinstance(value, dict) else value)]
    if isinstance(value, bytes):
        return [np.frombuffer(value, np.uint8)]
    return [np.array(value, np.float32) if isinstance(value, float | np.ndarray) else value]


def signal_inputs(survey: Survey) -> dict[str, Any]:
    """The parts of a survey that shards depend on. Densities and shape noise are not among them."""
    sources = survey.sources
    return {
        "footprint": files.parts(survey.footprint) | {"pixels": survey.footprint.pixels.tobytes()},
        "n(z)": {"sources": sources.nz, "lenses": survey.lenses.nz},
        "source bias": {"stated": sources.bias[0], "counts": sources.counts},
    }


@dataclass(frozen=True)
class ShardMaker:
    """Makes the shards that `folder` lacks, for `n_skies` skies of every cosmology.

    `provenance(number, sky)` gives what the current settings would put in a shard.
    """

    folder: ShardFolder
    skies: Skies
    survey: Survey
    n_skies: int
    provenance: Callable[[int, int], Provenance]

    @property
    def _in_use(self) -> bool:
        return any(self.folder.path.glob("shards/*/*.h5"))

    def _refuse_other(self, old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
        for key in (key for key in new if not _is_close(old.get(key), new[key])):
            what = "prior or fiducial point" if key == "point" else key
            raise InputError(
                f"{self.folder.path} holds simulations with another {what}. Nothing was changed: "
                "choose another folder."
            )

    def _check_survey(self) -> None:
        path = self.folder.path / SURVEY
        ours = signal_inputs(self.survey)
        if files.is_whole(path):
            self._refuse_other(signal_inputs(files.read_record(path, Survey)), ours)
        elif self.folder.manifest.get("survey") != files.key_of(hashable(ours)):
            raise InputError(
                f"{path} is missing or cut short, and the shards beside it may be of another "
                "survey. Nothing was changed: restore it, or the settings that made them."
            )

    def _fingerprints(self, number: int) -> list[Provenance]:
        """For each sky of a cosmology, the part of its provenance that describes its files."""
        found = self.skies.fingerprints(number, self.n_skies, CLEAN)
        return [{"files": one} for one in found] or [{}] * self.n_skies

    def _missing(self) -> dict[int, list[int]]:
        """The skies to make, by cosmology. A folder made with other settings is refused."""
        if self._in_use:
            self._check_survey()
        if not self.skies.grid:
            raise InputError("There is no cosmology to simulate, other than the fiducial one.")
        missing: dict[int, list[int]] = {}
        faulty: dict[str, list[Path]] = {}
        for number in self.skies.grid:
            begun = self.folder.shard(number, 0).parent.exists()
            for sky, fingerprint in enumerate(self._fingerprints(number)):
                if begun and (path := self.folder.shard(number, sky)).exists():
                    if old := read_provenance(path):
                        self._refuse_other(old, self.provenance(number, sky))
                        if old.get("files") == fingerprint.get("files"):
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
            f"{len(self.skies.grid)} cosmologies x {self.n_skies} skies x "
            f"{len(self.survey.footprint.symmetries)} cut-outs: {count} skies are missing, and "
            f"need {files.size_in_words(size)} of disk.",
            soft_wrap=True,
        )
        return size

    def plan(self) -> int:
        return self._announce(self._missing())

    def _tasks(self, missing: dict[int, list[int]]) -> Iterator[list[tuple[Path, Provenance]]]:
        for number, skies in missing.items():
            fingerprints = self._fingerprints(number)
            yield [
                (self.folder.shard(number, i), self.provenance(number, i) | fingerprints[i])
                for i in skies
            ]

    def make(self, cluster: Cluster) -> None:
        """Make the missing shards. The caller holds the folder's lock."""
        folder = self.folder
        missing = self._missing()
        files.check_disk(folder.path, self._announce(missing))
        # Shards that are replaced must not be read among the old ones.
        replaced = any(folder.shard(n, i).exists() for n, skies in missing.items() for i in skies)
        finished = folder.manifest.get("finished", False) and not replaced
        folder.save(finished=finished, survey=files.key_of(hashable(signal_inputs(self.survey))))
        if not (self._in_use and files.is_whole(folder.path / SURVEY)):
            files.write_record(folder.path / SURVEY, self.survey)
        work = partial(_make_shards, self.skies, self.survey)
        each = Pass("simulating", work, cluster, folder.path)
        with closing(each.results(self._tasks(missing), len(missing))) as results:
            for _ in results:
                pass
        if missing:
            folder.sweep()
        files.write_record(folder.path / SURVEY, self.survey)


class Shards:
    """The stored simulations of `skysieve simulate`, from which noisy mocks are drawn.

    An item is one noise-free cut-out of a sky. Items are ordered by cosmology, then sky, then
    cut-out. Alignment, bias and noise are applied on drawing, so one item gives many mocks.

    Args:
        path: The output folder of `skysieve simulate` or `ForwardModel.simulate`.

    Example:
        ```python
        shards = skysieve.Shards("sims")
        mock = shards.draw(0, np.random.default_rng(1), changes={"A_IA": 1.0})
        ```
    """

    def __init__(self, path: str | Path) -> None:
        if not (Path(path) / MANIFEST).is_file():
            raise InputError(f"{path} does not hold the output of `skysieve simulate`.")
        self._folder = ShardFolder(Path(path))
        manifest = self._folder.manifest
        if not manifest.get("finished"):
            raise InputError(f"{path} is not finished. Run `skysieve simulate` again to resume.")
        self.survey = files.read_record(Path(path) / SURVEY, Survey)
        self._numbers, self._skies, self._seed = (manifest[k] for k in ("numbers", "skies", "seed"))
        marginals = {name: Marginal(*m) for name, m in manifest["marginals"].items()}
        self._parameters = Parameters(manifest["fiducial"], marginals, manifest["hidden"])
        self._cutouts = len(self.survey.footprint.symmetries)

    def __len__(self) -> int:
        return len(self._numbers) * self._skies * self._cutouts

    @property
    def cosmologies(self) -> np.ndarray:
        """Each item's cosmology number, shape (len(self),). Split by these, never by item."""
        return np.repeat(self._numbers, self._skies * self._cutouts)

    def _place(self, i: int) -> tuple[int, int, int]:
        if not 0 <= i < len(self):
            raise InputError(f"There is no item {i}: they run from 0 to {len(self) - 1}.")
        row, sky, cutout = np.unravel_index(i, (len(self._numbers), self._skies, self._cutouts))
        return self._numbers[row], int(sky), int(cutout)

    def signal(self, i: int) -> tuple[Signal, dict[str, float]]:
        """Item `i`'s noise-free components, and its parameters with the fiducial shear bias."""
        number, sky, cutout = self._place(i)
        signal, provenance = read_shard(self._folder.shard(number, sky), cutout)
        rng = stream(self._seed, "hypercube", number)
        design = self._parameters.hypercube(self._skies * self._cutouts, rng)
        astrophysics = design[sky * self._cutouts + cutout]
        return signal, self._parameters.fiducial | provenance["point"] | astrophysics

    def draw(
        self,
        i: int,
        rng: np.random.Generator,
        fresh: bool = False,
        changes: Mapping[str, float] | None = None,
    ) -> Mock:
        """Draw a mock from one item, with new noise and a shear bias from its prior.

        Args:
            i: The item, from 0 to `len(self) - 1`.
            rng: The source of the noise and of the parameters that are drawn.
            fresh: Whether to draw alignment and galaxy bias from their priors too. Otherwise they
                are the item's point of its cosmology's Latin hypercube.
            changes: Values to use for alignment, galaxy bias or shear bias, by name.
        """
        signal, point = self.signal(i)
        parameters = self._parameters
        changes = dict(changes or {})
        parameters.check(changes)
        if stored := [
            name for name in changes if not name.startswith(ASTROPHYSICS + SHEAR_BIAS + SWITCHES)
        ]:
            raise InputError(f"{stored[0]} is built into the stored signal.")
        point |= (
            parameters.draw(SHEAR_BIAS + SWITCHES + (ASTROPHYSICS if fresh else ()), rng) | changes
        )
        maps = ExpectedMaps.of(signal, self.survey, point).draw(rng)
        return Mock(maps, parameters.shown(point), self._place(i)[1:])
