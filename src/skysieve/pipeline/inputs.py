"""Everything that the user supplied, opened and checked before any training."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import asdict, astuple, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from skysieve.checks.ranks import ALPHA, simulation_totals
from skysieve.config.analysis import DES_PAPER, Config
from skysieve.errors import InputError
from skysieve.inference.des_paper import APART
from skysieve.parameters.priors import Prior
from skysieve.parameters.support import cut_to_simulations, refuse_uncovered
from skysieve.parameters.weights import (
    effective_size,
    follows_closely,
    levelling_weights,
    prior_weights,
)
from skysieve.simulations.design import Design, Parts
from skysieve.simulations.groups import first_rows, numbered
from skysieve.simulations.observations import Observed, Twins, open_observation
from skysieve.simulations.simulators import open_source
from skysieve.simulations.sources import Source
from skysieve.simulations.split import MIN_SIMULATIONS, Split, paper_split, split_by_simulation
from skysieve.summaries.compressor import check_size
from skysieve.survey.source import SurveySource
from skysieve.training.team import ALONE, Team

ENOUGH_HELD_OUT = 30


@dataclass(frozen=True)
class Inputs:
    """Weights are for each field, and count each simulation once."""

    config: Config
    design: Design
    source: Source
    weights: np.ndarray
    """These make the simulations stand for the stated prior."""
    levelled: np.ndarray
    """These only thin out crowds. The compressor uses them, and so ignores the prior."""
    nuisance_weights: np.ndarray
    """These give the marginalised parameters their stated priors, at any inferred ones."""
    split: Split
    observations: dict[str, Observed]
    contaminations: dict[str, Twins]
    digest: Any
    team: Team = ALONE

    @classmethod
    def open(cls, config: Config, base: Path, parts: Parts) -> "Inputs":
        """The quick checks come first, and the pass over every simulated value last."""
        source = open_source(config, base, parts.simulator)
        design = design_of(config, source, parts)
        count = np.bincount(source.ids)
        if len(count) < MIN_SIMULATIONS:
            raise InputError(
                f"Too few simulations: {len(count)}, where training and a 5% test need "
                f"{MIN_SIMULATIONS} or more. Fields that share a box or their parameters count "
                "once, unless `groups` under [simulations] says that their boxes differ."
            )
        design = _cut_to_simulations(design, source)
        stated = _weigh(prior_weights, design.prior.joined(source.marginalised), source)
        totals = np.bincount(source.ids, stated) / count
        split, nuisance = _split(source.ids, totals, config), np.ones(len(stated))
        if not design.camels_paper:
            design = replace(design, simulated={n: astuple(m) for n, m in source.frame().items()})
        if source.marginalised:
            nuisance = stated / (_weigh(prior_weights, design.prior, source) + (stated == 0))
        each = (stated, _weigh(levelling_weights, design.frame, source), nuisance)
        weights, levelled, nuisance = (w / count[source.ids] for w in each)
        observations = {
            name: open_observation(design, entry, source, base)
            for name, entry in config.observations.items()
        }
        twins = {
            name: Twins.listed(design, entry, source, base)
            for name, entry in config.contaminations.items()
        }
        inputs = cls(
            config, design, source, weights, levelled, nuisance, split, observations, twins, None
        )
        if config.inference.route == "flow" and not inputs.flow_is_valid:
            raise InputError(
                'route = "flow" needs simulations that follow the stated priors, and no '
                "[constraints]. Remove it: the likelihood needs neither."
            )
        return replace(inputs, digest=source.verify())

    @cached_property
    def theta(self) -> np.ndarray:
        """The inferred parameters (n_fields, d) of every field."""
        return self.source.parameters[:, : len(self.design.priors)]

    @property
    def even(self) -> np.ndarray:
        """Weights that favour no simulation."""
        return np.asarray(1 / np.bincount(self.source.ids)[self.source.ids])

    @property
    def flow_is_valid(self) -> bool:
        """Whether the flow that is trained with the compressor is for the stated prior."""
        alike = all(np.allclose(w, self.even) for w in (self.weights, self.levelled))
        close = follows_closely(self.design.prior, self.source.theta[:, : len(self.design.priors)])
        return alike and close and not (self.design.prior.is_constrained or self.design.preset)

    @property
    def stated(self) -> list[Any]:
        """All that a stage may take from the stated prior."""
        design = self.design
        return [
            design.priors,
            design.constraints,
            design.boundaries,
            design.constraints and design.derived,
            self.weights,
        ]

    def counts(self) -> dict[str, Any]:
        ids, inside = self.source.ids, self.weights > 0
        totals = simulation_totals(self.weights[inside], ids[inside])
        split = {name: len(np.unique(ids[rows])) for name, rows in vars(self.split).items()}
        return {
            "n_simulations": sum(split.values()),
            "n_fields": sum(map(len, vars(self.split).values())),
            "n_outside_prior": len(self.source.theta) - len(totals),
            "n_effective": round(effective_size(totals), 1),
            "reweighted": not np.allclose(self.weights[inside], self.even[inside]),
            "split": split,
        }


def design_of(config: Config, source: Source, parts: Parts) -> Design:
    priors = {name: astuple(marginal) for name, marginal in source.inferred.items()}
    design = Design(
        kind=source.kind,
        geometry=source.geometry,
        channels=source.channels,
        box_size=source.box_size,
        probes={} if "beams" in source.geometry else config.probes or dict(source.probes),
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
        parts=parts.trained_with,
        baseline=config.validation.two_point and source.kind != "vector",
    )
    if design.camels_paper and (design.kind != "box" or design.geometry["dimensions"] != 2):
        raise InputError(f"{design.preset} is for 2-D boxes. Remove `preset`.")
    if (design.camels_paper or design.fixed_cut) and design.parts:
        raise InputError(f"{design.preset} has no place for your own {design.parts[0]}.")
    if "network" in design.parts and not design.network:
        raise InputError("A network was given, but [compression] has network = false.")
    check_size(design.cuts)
    design.prior.check()
    design.subset(config.coverage.parameters)
    for section, check, names in (
        ("validation.plane", design.prior.plane, design.plane),
        ("labels", design.prior.index, list(config.labels) or design.plane),
    ):
        try:
            check(names)
        except InputError as error:
            raise InputError(f"{section}: {error}") from None
    return design


def _cut_to_simulations(design: Design, source: Source) -> Design:
    """Only an inferred parameter's prior is cut: what that does to a posterior can be measured."""
    theta = source.theta
    if source.redrawn:
        theta = np.unique(
            np.vstack([theta, source.parameters[:: 1 + len(source.ids) // 20000]]), axis=0
        )
    prior = cut_to_simulations(design.prior, theta[:, : len(design.priors)])
    if design.camels_paper and prior.is_constrained:
        prior = design.prior  # its flow fills a box
    refuse_uncovered(prior.joined(source.marginalised), theta)
    priors = {name: astuple(marginal) for name, marginal in prior.marginals.items()}
    return replace(design, priors=priors, boundaries=[*map(asdict, prior.boundaries)])


def _part(prior: Prior, without: Collection[str]) -> Prior:
    """The prior of the other parameters, under the constraints that name only them."""
    part = prior.changed(constraints={}).without(without)
    for name, text in prior.constraints.items():
        with suppress(InputError):
            part = part.changed(constraints={**part.constraints, name: text})
    return part


def _weigh(
    method: Callable[[Prior, np.ndarray], np.ndarray], prior: Prior, source: Source
) -> np.ndarray:
    """Weights (n_fields,): those of the simulations, times those of each field's own draws."""
    weights = np.ones(len(source.ids))
    redrawn = [name for name in prior.names if name in source.redrawn]
    if shared := [name for name in prior.names if name not in redrawn]:
        part = _part(prior, redrawn) if redrawn else prior
        weights = method(part, source.theta[:, prior.index(shared)])[source.ids]
    if redrawn and not isinstance(source, SurveySource):  # a survey draws them from their priors
        values = source.parameters[:, prior.index(redrawn)]
        draws = numbered(source.ids, *values.T)
        weights = weights * method(_part(prior, shared), values[first_rows(draws)])[draws]
        if prior.is_constrained:
            weights = weights * prior.allows(source.parameters[:, : len(prior.names)])
    return weights


def _split(ids: np.ndarray, weights: np.ndarray, config: Config) -> Split:
    """It ignores the prior, so that the compressor can, unless that holds out too few inside it."""
    inside, held = weights > 0, config.coverage.simulations

    def worth(rows: np.ndarray) -> float:
        return effective_size(w) if (w := weights[np.unique(ids[rows])]).any() else 0.0

    if config.preset in (None, DES_PAPER):
        share = APART if config.preset else 0.1
        split = split_by_simulation(ids, np.ones_like(inside), config.seed, share, held)
        if min(worth(split.calibration), 2 * worth(split.validation)) < ENOUGH_HELD_OUT:
            # Under a tight prior few of those inside it count, so up to half are held out.
            total, n = worth(np.arange(len(ids))), int(inside.sum())
            if held is None and n >= MIN_SIMULATIONS and total < min(n / 2, 10 * ENOUGH_HELD_OUT):
                held = min(n // 2, int(1.3 * ENOUGH_HELD_OUT * n / total))
            split = split_by_simulation(ids, inside, config.seed, share, held)
            split = replace(
                split, training=np.union1d(split.training, np.flatnonzero(~inside[ids]))
            )
    else:
        split = paper_split(ids, inside)
    if inside.sum() < MIN_SIMULATIONS or worth(split.calibration) < 1 / ALPHA - 1:
        raise InputError(
            f"Too few simulations for this prior: {inside.sum()} of {len(weights)} lie inside it, "
            f"and are worth {worth(np.arange(len(ids))):.0f} drawn from it, too few to calibrate "
            "a 5% test. Run with a wider prior, and give this one to Analysis.posterior as "
            "`priors`, which takes any that lies within the simulations. Or add simulations."
        )
    return split
