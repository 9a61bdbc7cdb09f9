"""From a configuration to a job and its unfitted model. All input is checked first."""

from collections.abc import Mapping
from dataclasses import asdict, astuple, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from skysieve.config.analysis import Arrays, Camels, Config, Function
from skysieve.config.priors import Changes
from skysieve.config.survey import SurveySimulations
from skysieve.devices import move
from skysieve.errors import InputError
from skysieve.inference.assumptions import Assumptions, Simulated
from skysieve.parameters.support import cut_to_simulations, refuse_uncovered
from skysieve.recipes import recipe_for
from skysieve.recipes.default import Recipe
from skysieve.recipes.model import Model
from skysieve.recipes.released import ALLOWANCES, Released
from skysieve.simulations.design import Design, Simulator, UserParts
from skysieve.simulations.file_sources import ArraySource, CamelsSource
from skysieve.simulations.observations import Twins, open_observation
from skysieve.simulations.simulations import Simulations
from skysieve.simulations.simulators import FunctionSource, LognormalSource
from skysieve.simulations.sources import Source
from skysieve.stage import Job, load_stages, refuse_bad_names
from skysieve.store.folder import UNVERSIONED
from skysieve.store.run_folder import RunFolder
from skysieve.survey.source import SurveySource
from skysieve.systematics.amplitudes import Amplitude, marginalised_twins, stating
from skysieve.systematics.choice import choose_amplitudes
from skysieve.systematics.operators import Systematic
from skysieve.systematics.spoiled import SpoiledSimulations
from skysieve.training.team import ALONE, Team


def open_source(config: Config, base: Path, simulator: Simulator | None = None) -> Source:
    """The source of the kind that `[simulations]` names. Paths are relative to `base`."""
    settings = config.simulations
    if isinstance(settings, Function) and simulator is not None:
        return FunctionSource(config, settings, base, simulator)
    if isinstance(settings, Function) or simulator is not None:
        raise InputError(
            'kind = "function" and a simulator go together, as in '
            "skysieve.run(config, out, simulator=my_simulator)."
        )
    if isinstance(settings, SurveySimulations):
        return SurveySource(config, settings, base)
    if isinstance(settings, Arrays):
        return ArraySource(config, settings, base)
    if isinstance(settings, Camels):
        return CamelsSource(config, settings, base)
    return LognormalSource(config, settings)


def _design(config: Config, source: Source, own: UserParts) -> Design:
    priors = {name: astuple(marginal) for name, marginal in source.inferred.items()}
    design = Design(
        kind=source.kind,
        geometry=source.geometry,
        channels=source.channels,
        box_size=source.box_size,
        probes=config.probes or dict(source.probes),
        ladder=config.scales.ladder,
        priors=priors,
        constraints=dict(source.constraints) | config.constraints,
        derived=dict(source.derived) | config.derived,
        labels=config.labels,
        simulated=priors,
        confined={name: on for name, on in source.confined.items() if name in priors},
        plane=config.validation.plane or list(source.plane or priors),
        statistics=config.compression.statistics,
        network=config.compression.network,
        preset=config.preset,
        parts=own.names,
        baseline=config.validation.two_point,
        seed=config.seed,
        constants=dict(source.constants),
        order=list(config.priors) * bool(source.constants),
        own=replace(own, examples=source.examples()) if own.statistics else own,
    )
    if own.network and not design.network:
        raise InputError("A network was given, but [compression] has network = false.")
    if design.statistics == "own" and not own.statistics:
        raise InputError('statistics = "own" needs skysieve.run(..., statistics=my_statistics).')
    design.prior.check()
    design.subset(config.coverage.parameters)
    for section, check, names in (
        ("validation.plane", design.prior.plane, design.plane),
        (
            "labels",
            design.prior.index,
            [*config.labels.keys() - source.constants.keys()] or design.plane,
        ),
    ):
        try:
            check(names)
        except InputError as error:
            raise InputError(f"{section}: {error}") from None
    return design


def _fitted_to_simulations(design: Design, source: Source) -> Design:
    """With the simulations' own distribution, and with the prior cut to their range.

    Only an inferred parameter's prior is cut: what that does to a posterior can be measured.
    """
    theta = source.theta
    if source.redrawn:
        some = source.parameters[:: 1 + len(source.ids) // 20000]
        theta = np.unique(np.vstack([theta, some]), axis=0)
    prior = cut_to_simulations(design.prior, theta[:, : len(design.priors)])
    refuse_uncovered(prior.joined(source.marginalised), theta)
    return replace(
        design,
        priors={name: astuple(marginal) for name, marginal in prior.marginals.items()},
        boundaries=[*map(asdict, prior.boundaries)],
        uncut_priors=design.priors if prior.boundaries else None,
        simulated={name: astuple(marginal) for name, marginal in source.frame().items()},
    )


def _with_assumptions(design: Design, config: Config, source: Source, base: Path) -> Design:
    """With the fixed values, the priors on derived parameters and the other experiments."""
    priors = {name: e for name, e in config.priors.items() if name not in config.marginals}
    if not (priors or config.external):
        return design
    d, names = len(design.priors), [*source.marginalised, *source.other_names]
    columns = zip(names, [*source.parameters.T[d:], *source.others.T], strict=False)
    simulated = Simulated(source.parameters[:, :d], {name: x for name, x in columns if name})
    changes = Changes(priors=priors, constraints={}, external=config.external)
    assumptions = Assumptions(design.prior).changed(changes, design, simulated, base)
    return replace(design, quoted=assumptions.stored())


def _amplitudes(
    config: Config, recipe: Recipe, design: Design, twins: Mapping[str, Twins]
) -> list[Amplitude]:
    own = design.own.systematics
    if not (isinstance(own, list | tuple) and all(isinstance(one, Systematic) for one in own)):
        raise InputError("`systematics` must be a list of skysieve.Systematic.")
    if own and not recipe.marginalises_systematics:
        raise InputError(f"{design.preset or 'This recipe'} does not marginalise systematics.")
    return choose_amplitudes(config, design, twins, own) if recipe.marginalises_systematics else []


def _spoiled(job: Job, design: Design) -> Job:
    """Coverage is tested on the parameters alone, and no test looks for what it marginalises."""
    config, names = job.config, list(job.simulations.design.priors)
    coverage = config.coverage.model_copy(
        update={"parameters": config.coverage.parameters or names}
    )
    listed = {
        name: entry.model_copy(update={"detect": False})
        if name in marginalised_twins(design)
        else entry
        for name, entry in config.contaminations.items()
    }
    return replace(
        job,
        config=config.model_copy(update={"coverage": coverage, "contaminations": listed}),
        simulations=SpoiledSimulations(job.simulations, design, design.own.systematics),
    )


def _build(recipe: Recipe, design: Design, device: torch.device) -> Model:
    """It is built on the host, so that a seed gives the same weights on every device."""
    model = recipe.build(design)
    refuse_bad_names(model.stages)
    move(model.stages, device)
    model.estimator.compressor.statistics.standardiser.cpu()  # it works on NumPy arrays
    return model


def open_job(
    config: Config, base: Path, own: UserParts | None = None, team: Team = ALONE
) -> tuple[Job, Model]:
    """The quick checks come first, and the pass over every simulated value last."""
    own = own or UserParts()
    source = open_source(config, base, own.simulator)
    recipe = recipe_for(config.preset, source.kind, own.recipe)
    recipe.prepare(source, config)
    design = _design(config, source, own)
    source.refuse_too_few()
    design = recipe.design(_fitted_to_simulations(design, source))
    design = _with_assumptions(design, config, source, base)
    twins = {n: Twins.listed(design, x, source, base) for n, x in config.contaminations.items()}
    design = stating(design, _amplitudes(config, recipe, design, twins))
    model = _build(recipe, design, team.device)
    if design.quoted:
        model.estimator.require_other_priors()
    simulations = Simulations(source, design, partial(recipe.split, config))
    observed = {
        n: open_observation(design, x, source, base) for n, x in config.observations.items()
    }
    job = Job(config, simulations, observed, twins, team)
    if model.marginalised:
        job = replace(job, spoiled=_spoiled(job, model.marginalised.design))
    for stage in model.stages:
        stage.check(job.for_stage(stage))
    (job.spoiled or job).simulations.digest  # noqa: B018
    return job, model


def open_model(folder: RunFolder, own: UserParts, device: torch.device) -> Model:
    """The fitted model of a finished run."""
    design = Design(**folder.manifest["design"])
    if design.parts != own.names:
        used = f"your own {' and '.join(design.parts)}" if design.parts else "no parts of your own"
        call = "".join(f", {name}=my_{name}" for name in design.parts)
        raise InputError(
            f"{folder.path} was trained with {used}, and code is never stored. "
            f"Open it with skysieve.load(run{call})."
        )
    if own.statistics:
        own = replace(own, examples=folder.finished("statistics").read("examples", np.ndarray))
    recipe = recipe_for(design.preset, design.kind, own.recipe)
    is_released = folder.manifest["records"]["verdict"]["version"] == UNVERSIONED
    if is_released and design.preset is None:
        recipe = Released()
    model = _build(recipe, replace(design, own=own), device)
    model.pool.allowances = ALLOWANCES if is_released else None
    load_stages(model.stages, folder)
    return model
