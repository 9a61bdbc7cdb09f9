"""A stage is one fitted step of an analysis. A job is what stages are fitted on."""

import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from skysieve.config.analysis import Config
from skysieve.errors import InputError
from skysieve.simulations.design import Design
from skysieve.simulations.observations import Observed, Twins
from skysieve.simulations.simulations import Simulations
from skysieve.store.code import PYTHON, code_digest
from skysieve.store.files import read_json, write_json
from skysieve.store.folder import UNVERSIONED
from skysieve.store.run_folder import NOTES, RunFolder
from skysieve.store.stage_files import StageFiles
from skysieve.training.team import ALONE, Team

Notes = dict[str, Any]


@dataclass(frozen=True)
class Job:
    """Everything that the user supplied, opened and checked."""

    config: Config
    simulations: Simulations
    observations: Mapping[str, Observed]
    contaminations: Mapping[str, Twins]
    team: Team = ALONE
    spoiled: "Job | None" = None
    """The job of the model with systematics, whose simulations have them."""

    def for_stage(self, stage: "Stage") -> "Job":
        """With the simulations of the stage's model, and without its fold."""
        spoiled = self.spoiled
        job = spoiled if spoiled and stage.design is spoiled.simulations.design else self
        if stage.fold is None or not job.simulations.is_cross_fitted:
            return job
        return replace(job, simulations=job.simulations.without(stage.fold))

    @property
    def steps(self) -> int | None:
        """The user's limit on the steps of each training."""
        return self.config.training.steps


class Stage(ABC):
    """One step of an analysis, which fits, saves and loads itself.

    Its folder is named by a hash of its `version`, its `settings` and its `inputs`' names. So a
    rerun fits it again exactly when one of those has changed. For a user's own stage, an edit to
    its code counts too.
    """

    name: str
    """Lower-case letters and underscores, unique within a run."""
    version = 1
    """Raise it with any change to what the stage computes."""
    distributed = False
    """Whether processes that were started together share its training."""
    fold: int | None = None
    """In a cross-fitted run, the fold that is its calibration set."""

    def __init__(self, design: Design, *inputs: "Stage") -> None:
        self.design = design
        self.inputs = list(inputs)
        """The stages whose results this one uses. They are fitted first."""
        self.is_fitted = False
        self.notes: Notes = {}
        """What `fit` returned."""
        self.code = code_digest(type(self)) if self.author else ""

    def check(self, job: Job) -> None:  # noqa: B027
        """Raise `InputError` for a job that this stage cannot do. No stage has been fitted yet."""

    def is_needed(self, job: Job) -> bool:
        return True

    def settings(self, job: Job) -> list[Any]:
        """All that `fit` reads, apart from its inputs, as plain values and arrays.

        The default covers the simulations, the stated prior, the cuts and the training.
        """
        design, training = self.design, job.config.training.model_dump(exclude={"device"})
        cuts = [design.geometry, design.cuts.ladder, design.cuts.probe_of_channel]
        return [job.simulations.key, design.prior_key, cuts, training, design.seed]

    @abstractmethod
    def fit(self, job: Job, files: StageFiles) -> Notes | None:
        """Fit on the job's simulations, and write the result to `files`. `load` is called next."""

    @abstractmethod
    def load(self, files: StageFiles) -> None:
        """Read all that `fit` wrote. The files may be gone later."""

    @property
    def author(self) -> str:
        """The name of a user's own class, or "" for a built-in one."""
        return "" if type(self).__module__.startswith("skysieve.") else type(self).__name__

    def require(self, purpose: str) -> None:
        if not self.is_fitted:
            raise InputError(
                f"This run was stored without the {self.name} for {purpose}. "
                "`skysieve run` adds it."
            )

    def open(self, files: StageFiles) -> None:
        self.notes = read_json(files.path / NOTES)
        self.load(files)
        self.is_fitted = True


def in_order(stages: Iterable[Stage]) -> list[Stage]:
    """`stages` and all their inputs, each after those that it uses."""
    ordered = [s for stage in stages for s in (*in_order(stage.inputs), stage)]
    return list(dict.fromkeys(ordered))


def _update(stage: Stage, job: Job, folder: RunFolder) -> None:
    team, inputs = job.team, [folder.stages[s.name] for s in stage.inputs if s.is_fitted]
    code = {"code": {PYTHON: stage.code}} if stage.code else {}
    settings = [*stage.settings(job), *code.values()]
    path = folder.stage(stage.name, stage.version, stage.author, settings, inputs)
    files = StageFiles(path, earlier=lambda: folder.earlier(stage.name, stage.version))
    # Setting the count also stops MKL choosing its own. A pass over the fields sets it, so a
    # resumed run that skips the pass must too, or it could round differently.
    torch.set_num_threads(torch.get_num_threads())
    if team.decide(str(path.resolve()), lambda: folder.needs_work(path, inputs)):
        notes = stage.fit(job, files) if team.leads or stage.distributed else None
        if team.leads:
            write_json(path / NOTES, (notes or {}) | code)
            folder.finish(path, stage.version, stage.author)
    team.barrier()
    if team.leads:
        shutil.rmtree(files.checkpoints, ignore_errors=True)
    stage.open(files)


def fit_stages(stages: list[Stage], job: Job, folder: RunFolder) -> None:
    """Fit those of `stages` that `folder` lacks, and load them all.

    After the last distributed stage, only the first process of a team goes on.
    """
    shared = max((i + 1 for i, stage in enumerate(stages) if stage.distributed), default=0)
    for i, stage in enumerate(stages):
        if i == shared and not job.team.leads:
            return
        is_spare = (stage.fold or 0) >= job.simulations.ranked_folds
        if not is_spare and stage.is_needed(own := job.for_stage(stage)):
            _update(stage, own if i < shared else replace(own, team=job.team.alone()), folder)


def refuse_edited(stages: list[Stage]) -> None:
    """Whatever was calibrated on the old code's output would be wrong for the new code's."""
    for stage in stages:
        if stage.code and stage.notes.get("code", {}).get(PYTHON, stage.code) != stage.code:
            raise InputError(
                f"{stage.author}, or a value that it uses, has been edited since this run was "
                "trained. Restore it, or call skysieve.run again, which refits what depends on it."
            )


def refuse_bad_names(stages: list[Stage]) -> None:
    names = [getattr(stage, "name", "") for stage in stages]
    for stage, name in zip(stages, names, strict=True):
        is_taken = [*names, "simulations"].count(name) > 1
        if stage.author and (is_taken or not re.fullmatch("[a-z_]+", name)):
            raise InputError(
                f"{stage.author} needs a `name` of lower-case letters and underscores that no "
                f"other stage has, not {name!r}."
            )


def load_stages(stages: list[Stage], folder: RunFolder) -> None:
    """Load each of `stages` that the finished run in `folder` has."""
    by_name = {stage.name: stage for stage in stages}
    for name, record in folder.manifest["records"].items():
        stage = by_name.get(name)
        if stage is None or stage.author != record["author"]:
            raise InputError(
                f"The {name} of {folder.path} was made by {record['author'] or 'another recipe'}. "
                "Open it with the recipe that it was trained with, or upgrade skysieve."
            )
        if record["version"] > stage.version:
            raise InputError(f"A later release made the {name} of {folder.path}. Upgrade skysieve.")
        if UNVERSIONED < record["version"] < stage.version:
            raise InputError(f"The {name} of {folder.path} is outdated. `skysieve run` redoes it.")
    for stage in (stage for stage in stages if stage.name in folder.manifest["records"]):
        stage.open(folder.finished(stage.name))
