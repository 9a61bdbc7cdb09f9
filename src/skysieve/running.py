"""Train, open and unblind a run."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from torch import nn

from skysieve.analysis import Analysis
from skysieve.config.reading import open_config
from skysieve.devices import choose
from skysieve.errors import InputError
from skysieve.recipes.default import Recipe
from skysieve.recipes.job import open_job, open_model
from skysieve.report import blinding
from skysieve.report.outputs import REPORT, RESULTS, publish, reveal
from skysieve.simulations.design import Design, Measure, Simulator, UserParts
from skysieve.stage import fit_stages, refuse_edited
from skysieve.store.files import key_of
from skysieve.store.run_folder import RunFolder, open_finished
from skysieve.systematics.operators import Systematic
from skysieve.training.team import joined


def _refuse_to_lose_simulations(folder: RunFolder, design: Design) -> None:
    """A simulator is given a fixed value, so fixing a parameter would replace all its fields."""
    inferred = folder.manifest.get("design", {}).get("priors", {})
    names = design.constants.keys() & inferred
    if names and "simulations" in folder.manifest.get("stages", {}):
        raise InputError(
            f"{folder.path} has simulations that vary {min(names)}, which would be lost. To fix it "
            f"in the posterior, keep its prior, and give `priors` to Analysis.posterior. To "
            "simulate it at one value, choose another folder."
        )


def run(
    config: str | Path | Mapping[str, Any],
    out: str | Path,
    *,
    statistics: Measure | None = None,
    network: nn.Module | Callable[[], nn.Module] | None = None,
    simulator: Simulator | None = None,
    systematics: Sequence[Systematic] = (),
    recipe: type[Recipe] | None = None,
) -> Analysis:
    """Train an analysis, judge and fit its observations, and write the report.

    A rerun in the same folder resumes, and redoes only what an edit or an upgrade outdated.

    Args:
        config: The analysis, as a TOML file or as a dict of the same sections. A dict may have
            arrays where files would be, and `{name: column}` for a table of `parameters`.
        out: A new folder, or an earlier run.
        statistics: Your own summary statistics: a function from one raw field (channels, ...) to a
            fixed number of values. They join the built-in ones.
        network: Your own embedding network, or a function that builds it: a torch module from
            preprocessed fields (n, channels, ...) to features (n, m).
        simulator: For `kind = "function"`: `simulator(parameters, rng)` gives one raw field, from
            a dict of parameters and a NumPy generator.
        systematics: Your own, which the default posterior marginalises with the built-in ones.
            `load` does not need them.
        recipe: A subclass of `Recipe`, with your own compressor, posterior estimator or tests.

    Example:
        ```python
        analysis = skysieve.run("analysis.toml", out="RUN")
        ```
    """
    (settings, base), folder = open_config(config), RunFolder(Path(out))
    folder.check_free([REPORT, RESULTS])
    own = UserParts(statistics, network, recipe, simulator, systematics)
    team = joined(settings.training.device)
    job, model = open_job(settings, base, own, team)
    _refuse_to_lose_simulations(folder, model.design)
    # All processes have looked at the folder, and agree, before the first changes it.
    team.decide(f"{folder.path.resolve()} ({key_of(settings.model_dump())})", lambda: True)
    with folder.locked() if team.leads else nullcontext():
        if team.leads:
            job.simulations.source.keep_mocks(folder)
            blinding.register(folder, job)
        team.in_turn(lambda: job.simulations.fetch(folder))
        fit_stages(model.stages, job, folder)
        if team.leads:
            folder.commit(
                design=model.design.stored(),
                counts=job.simulations.counts(),
                configuration=settings.model_dump(exclude_none=True),
            )
            publish(model, folder, job.observations, settings.comparison.reference, folder)
        team.barrier()
        finished = open_finished(out)
        return Analysis(finished, open_model(finished, own, team.device))


def load(
    path: str | Path,
    *,
    statistics: Measure | None = None,
    network: nn.Module | Callable[[], nn.Module] | None = None,
    recipe: type[Recipe] | None = None,
    device: str = "auto",
) -> Analysis:
    """Open a finished run. It needs none of the simulations.

    Args:
        path: The run's folder.
        statistics: What `run` was given, since code is never stored.
        network: Likewise.
        recipe: Likewise.
        device: "auto", "cpu" or "cuda", whichever it was trained on.

    Example:
        ```python
        skysieve.load("RUN").check("sky.npy").p_value
        ```
    """
    folder, own = open_finished(path), UserParts(statistics, network, recipe)
    model = open_model(folder, own, choose(device))
    refuse_edited(model.stages)
    return Analysis(folder, model)


def unblind(path: str | Path) -> dict[str, Any]:
    """Reveal the blinded observations of the run in `path`, after recording its state.

    Returns:
        The new contents of results.json.
    """
    with open_finished(path).locked() as folder:
        return reveal(folder)
