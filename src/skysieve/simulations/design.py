"""The shape of an analysis: all that is needed to build its networks without the simulations."""

import base64
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import nn

from skysieve.errors import InputError, suggest
from skysieve.geometry import (
    Box,
    Cuts,
    Geometry,
    Patch,
    SmoothedBox,
    SmoothedSphere,
    Sphere,
    Vector,
)
from skysieve.geometry.pixels import Pixels
from skysieve.io.fields import Fields
from skysieve.io.headers import Header
from skysieve.io.sizes import check_box_side, check_pixel_size
from skysieve.io.skies import Layout, open_skies
from skysieve.parameters.priors import Boundary, Prior, marginal_of

Simulator = Callable[[Mapping[str, float], np.random.Generator], np.ndarray]
"""From parameters by name and a generator, to one raw field."""

Measure = Callable[[np.ndarray], np.ndarray]
"""From one raw field (channels, ...), to a fixed number of statistics."""


@dataclass(frozen=True)
class UserParts:
    """What users supply from Python. Code is never stored, so `load` needs it again."""

    statistics: Measure | None = None
    network: nn.Module | Callable[[], nn.Module] | None = None
    recipe: Any = None
    simulator: Simulator | None = None
    systematics: Sequence[Any] = ()
    examples: np.ndarray = field(default_factory=lambda: np.empty(0))
    """A few simulated fields (n, channels, ...), by which `statistics` is recognised later."""

    def __post_init__(self) -> None:
        for name, part in vars(self).items():
            if name not in ("examples", "systematics") and part is not None and not callable(part):
                raise InputError(f"`{name}` must be callable, not {type(part).__name__}.")

    @property
    def summaries(self) -> list[str]:
        """Which of "statistics" and "network" are given."""
        return [name for name in ("statistics", "network") if getattr(self, name) is not None]

    @property
    def names(self) -> list[str]:
        """The parts that are given, and that a trained model needs."""
        return self.summaries + ["recipe"] * (self.recipe is not None)


def pack_mask(mask: np.ndarray) -> dict[str, Any]:
    return {"shape": list(mask.shape), "bits": base64.b64encode(np.packbits(mask).data).decode()}


def unpack_mask(shape: list[int], bits: str) -> np.ndarray:
    values = np.unpackbits(np.frombuffer(base64.b64decode(bits), np.uint8))
    return values[: shape[0] * shape[1]].reshape(shape).astype(bool)


@dataclass(frozen=True)
class Design:
    """Plain values, since it is stored as JSON and hashed."""

    kind: str
    geometry: dict[str, Any]
    """The arguments of the geometry's class, and under "header" what the simulations state."""
    channels: int
    box_size: int
    """The number of fields that a simulation usually has."""
    probes: dict[str, list[int]]
    ladder: list[float | str] | None
    priors: dict[str, tuple[Any, ...]]
    constraints: dict[str, str]
    derived: dict[str, str]
    labels: dict[str, str]
    simulated: dict[str, tuple[Any, ...]]
    """The marginals of `frame`."""
    confined: dict[str, list[int]]
    """Parameters that are known to affect these channels alone."""
    plane: list[str]
    """The parameters that shifts and figures of merit are measured in."""
    statistics: bool | str
    network: bool
    preset: str | None
    parts: list[str]
    """Which of the user's own parts it was trained with."""
    baseline: bool
    """Whether maps get a two-point baseline."""
    seed: int
    any_scale: bool = True
    """False where the only cut is `inf`."""
    boundaries: Sequence[dict[str, Any]] = ()
    """Where the stated prior was cut to the simulations. `priors` are already so cut."""
    uncut_priors: dict[str, tuple[Any, ...]] | None = None
    """The priors as they were stated, if they were cut."""
    amplitudes: Sequence[dict[str, Any]] | None = None
    """Of the systematics that it marginalises. None in a run from a release that had none."""
    constants: dict[str, float] = field(default_factory=dict)
    """Fixed parameters that the simulations do not vary."""
    order: Sequence[str] = ()
    """Of the parameters in users' samples, where it is not that of `priors`."""
    quoted: dict[str, Any] = field(default_factory=dict)
    """What the quoted posterior assumes beyond `prior`, as `Assumptions.stored` gives it."""
    own: UserParts = field(default_factory=UserParts)
    """The user's code. It is the one entry that is not stored."""

    def stored(self) -> dict[str, Any]:
        return {
            entry.name: getattr(self, entry.name) for entry in fields(self) if entry.name != "own"
        }

    @property
    def channel_names(self) -> list[str]:
        """Empty where they have none."""
        return list(self.geometry.get("layout", {}).get("columns", []))

    @property
    def channel_titles(self) -> list[str]:
        return self.channel_names or [f"channel {c}" for c in range(self.channels)]

    def open(self, fields: Any) -> Fields:
        """One field or several, from paths or an array, in the simulations' layout and units."""
        geometry, given = self.cuts.geometry, self.geometry
        if isinstance(geometry, Sphere):
            if isinstance(fields, Fields):
                return fields
            return Layout(**given["layout"]).fields(*open_skies(fields), geometry.pixels)
        header = Header(**given.get("header", {}))
        opened = Fields.observed(fields, self.field_shape, geometry.mask, header)
        if self.kind == "patch":
            check_pixel_size(opened.header.sizes, given["pixel_arcmin"], geometry.shape)
        elif self.kind == "box":
            check_box_side(opened.header.sizes, given["side"], given["pixels"])
        return opened

    def _geometry(self) -> Geometry:
        if self.kind == "patch":
            return Patch(unpack_mask(**self.geometry["mask"]), self.geometry["pixel_arcmin"])
        if self.kind == "sphere":
            given = self.geometry
            pixels = Pixels(given["nside"], np.flatnonzero(unpack_mask(**given["mask"])))
            common = {"lmin": given["lmin"], "angles": given["layout"]["angles"]}
            if "beams" in given:
                return SmoothedSphere(pixels, given["beams"], given["noise"], **common)
            return Sphere(pixels, distances=given["distances"], **common)
        arguments = {k: v for k, v in self.geometry.items() if k not in ("header", "gaussian")}
        if self.kind == "vector":
            return Vector(**arguments)
        return (SmoothedBox if "gaussian" in self.geometry else Box)(**arguments)

    @cached_property
    def cuts(self) -> Cuts:
        return Cuts(self._geometry(), self.channels, self.probes, self.ladder, self.any_scale)

    @cached_property
    def prior(self) -> Prior:
        marginals = {name: marginal_of(*entry) for name, entry in self.priors.items()}
        boundaries = [Boundary(**entry) for entry in self.boundaries]
        return Prior(
            marginals,
            self.constraints,
            self.derived,
            self.labels,
            boundaries,
            self.constants,
            self.order,
        )

    @property
    def stated_prior(self) -> Prior:
        """`prior`, before it was cut to the simulations."""
        return replace(self, priors=self.uncut_priors or self.priors, boundaries=()).prior

    @cached_property
    def frame(self) -> Prior:
        """The proposal prior: how the simulations were drawn. Networks work in its coordinates."""
        return Prior({name: marginal_of(*entry) for name, entry in self.simulated.items()})

    @property
    def prior_key(self) -> list[Any]:
        """All that defines the stated prior, for hashing."""
        return [self.priors, self.boundaries, self.constraints, self.constraints and self.derived]

    def in_prior(self, u: np.ndarray) -> np.ndarray:
        """Points (..., d) from the frame's coordinates to the prior's, moved into both boxes."""
        theta = self.frame.physical(u.clip(-self.frame.edges, self.frame.edges))
        edges = self.prior.edges
        return np.asarray(self.prior.standardise(theta).clip(-edges, edges))

    def subset(self, names: list[str] | None) -> list[int]:
        """Where the inferred parameters `names` stand. None means all of them."""
        known = list(self.priors)
        if names is not None and not len(names):
            raise InputError("The list of parameters is empty.")
        for name in names or ():
            if name not in known:
                raise InputError(f"{name!r} is not an inferred parameter. {suggest(name, known)}")
        return [i for i, name in enumerate(known) if names is None or name in names]

    @property
    def field_shape(self) -> tuple[int, ...]:
        return (self.channels, *self.cuts.geometry.shape)
