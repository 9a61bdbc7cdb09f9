"""Everything that the user supplied, opened and checked before any training."""

from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from skysieve.checks.ranks import ALPHA, simulation_totals
from skysieve.compression.compressor import check_size
from skysieve.data.simulations import (
    MIN_SIMULATIONS,
    Split,
    paper_split,
    split_by_simulation,
)
from skysieve.errors import InputError, suggest
from skysieve.inference.priors import Prior
from skysieve.inference.weights import effective_size, prior_weights
from skysieve.pipeline.config import Config
from skysieve.pipeline.design import Design, Parts
from skysieve.pipeline.observations import Observed, open_observation
from skysieve.pipeline.simulators import open_source
from skysieve.pipeline.sources import Source


def subset_of(prior: Prior, names: list[str] | None) -> list[int]:
    """Where the parameters `names` stand in the prior. None means all of them."""
    if names is not None and not len(names):
        raise InputError("The list of parameters is empty.")
    for name in names or ():
        if name not in prior.names:
            raise InputError(f"{name!r} is not an inferred parameter. {suggest(name, prior.names)}")
    return [i for i, name in enumerate(prior.names) if names is None or name in names]


@dataclass(frozen=True)
class Inputs:
    """`weights` (n_fields,) make the simulations stand for the prior, each counted once."""

    config: Config
    design: Design
    source: Source
    weights: np.ndarray
    split: Split
    observations: dict[str, Observed]
    digest: Any

    @classmethod
    def open(cls, config: Config, base: Path, parts: Parts) -> "Inputs":
        """The quick checks come first, and the pass over every simulated value last."""
        source = open_source(config, base, parts.simulator)
        design = Design(
            kind=source.kind,
            geometry=source.geometry,
            channels=source.channels,
            box_size=int(np.median(np.bincount(source.ids))),
            probes=config.probes,
            ladder=config.scales.ladder,
            priors={name: astuple(marginal) for name, marginal in source.inferred.items()},
            statistics=config.compression.statistics,
            network=config.compression.network,
            preset=config.preset,
            parts=parts.trained_with,
        )
        _check_choices(design)
        check_size(design.cuts)
        subset_of(design.prior, config.coverage.parameters)
        weights, split = _weigh_and_split(source, config)
        observations = {
            name: open_observation(design, entry, source, base)
            for name, entry in config.observations.items()
        }
        return cls(config, design, source, weights, split, observations, source.verify())

    @property
    def theta(self) -> np.ndarray:
        """The inferred parameters (n_fields, d) of every field."""
        return self.source.theta[self.source.ids, : len(self.design.priors)]

    def counts(self) -> dict[str, Any]:
        ids, used = self.source.ids, self.weights > 0
        totals = simulation_totals(self.weights[used], ids[used])
        return {
            "n_simulations": len(totals),
            "n_fields": int(used.sum()),
            "n_outside_prior": len(self.source.theta) - len(totals),
            "n_effective": round(effective_size(totals), 1),
            "reweighted": not np.allclose(totals, 1),
            "split": {name: len(np.unique(ids[rows])) for name, rows in vars(self.split).items()},
        }


def _check_choices(design: Design) -> None:
    if design.preset and (design.kind != "box" or design.geometry["dimensions"] != 2):
        raise InputError(f"{design.preset} is for 2-D boxes. Remove `preset`.")
    if design.preset and design.parts:
        raise InputError(f"{design.preset} has no place for your own {design.parts[0]}.")
    if "network" in design.parts and not design.network:
        raise InputError("A network was given, but [compression] has network = false.")


def _weigh_and_split(source: Source, config: Config) -> tuple[np.ndarray, Split]:
    prior, theta, ids = Prior(source.inferred | source.marginalised), source.theta, source.ids
    if len(theta) < MIN_SIMULATIONS:
        raise InputError(
            f"Too few simulations: {len(theta)} with different parameters, where training and a "
            f"5% test need {MIN_SIMULATIONS} or more. Fields of one simulation count once."
        )
    weights = prior_weights(prior, theta)
    usable = weights > 0
    split = (
        paper_split(ids, usable) if config.preset else split_by_simulation(ids, usable, config.seed)
    )
    held = weights[np.unique(ids[split.calibration])]
    if (weights > 0).sum() < MIN_SIMULATIONS or effective_size(held) < 1 / ALPHA - 1:
        raise InputError(
            f"Too few simulations for this prior: {(weights > 0).sum()} of {len(theta)} lie inside "
            f"it, and are worth {effective_size(weights):.0f} drawn from it, too few to calibrate "
            "a 5% test. Bring the prior closer to the simulations' distribution, or add more."
        )
    return (weights / np.bincount(ids))[ids], split
