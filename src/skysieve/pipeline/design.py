"""The shape of an analysis: all that is needed to build its networks without the simulations."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from skysieve.geometry import Box, Cuts, Geometry, Vector
from skysieve.inference.priors import Marginal, Prior

GEOMETRIES: dict[str, type[Geometry]] = {"box": Box, "vector": Vector}


@dataclass(frozen=True)
class Design:
    """Plain values only, since it is stored as JSON and hashed."""

    kind: str
    geometry: dict[str, Any]
    """The arguments of the geometry's class."""
    channels: int
    probes: dict[str, list[int]]
    ladder: list[float] | None
    priors: dict[str, tuple[Any, float, float]]
    statistics: bool
    network: bool

    @cached_property
    def cuts(self) -> Cuts:
        geometry = GEOMETRIES[self.kind](**self.geometry)
        return Cuts(geometry, self.channels, self.probes, self.ladder)

    @cached_property
    def prior(self) -> Prior:
        return Prior({name: Marginal(*entry) for name, entry in self.priors.items()})

    @property
    def field_shape(self) -> tuple[int, ...]:
        return (self.channels, *self.cuts.geometry.shape)
