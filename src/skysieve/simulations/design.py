"""The shape of an analysis: all that is needed to build its networks without the simulations."""

import base64
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch import nn

from skysieve.config.analysis import DES_PAPER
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
from skysieve.parameters.priors import Boundary, Marginal, Prior, marginal_of
from skysieve.summaries.own import Measure

Simulator = Callable[[Mapping[str, float], np.random.Generator], np.ndarray]


@dataclass(frozen=True)
class Parts:
    """What users supply from Python. Code is never stored, so `load` needs it again."""

    statistics: Measure | None = None
    network: nn.Module | Callable[[], nn.Module] | None = None
    simulator: Simulator | None = None

    def __post_init__(self) -> None:
        for name, part in vars(self).items():
            if part is not None and not callable(part):
                raise InputError(f"`{name}` must be callable, not {type(part).__name__}.")

    @property
    def trained_with(self) -> list[str]:
        return [name for name in ("statistics", "network") if getattr(self, name) is not None]


def pack_mask(mask: np.ndarray) -> dict[str, Any]:
    return {"shape": list(mask.shape), "bits": base64.b64encode(np.packbits(mask).data).decode()}


def unpack_mask(shape: list[int], bits: str) -> np.ndarray:
    values = np.unpackbits(np.frombuffer(base64.b64decode(bits), np.uint8))
    return values[: shape[0] * shape[1]].reshape(shape).astype(bool)


@dataclass(frozen=True)
class Design:
    """Plain values only, since it is stored as JSON and hashed."""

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
    simulated: dict[str, tuple[Any, float, float]]
    """The marginals whose coordinates the networks work in. They ignore the stated prior."""
    confined: dict[str, list[int]]
    """Parameters that are known to affect these channels alone."""
    plane: list[str]
    """The parameters that shifts and figures of merit are measured in."""
    statistics: bool
    network: bool
    preset: str | None
    parts: list[str]
    """Which of the user's own parts it was trained with."""
    baseline: bool
    """Whether a two-point model is trained beside it."""
    two_point: bool = False
    """Whether this is that model."""
    boundaries: Sequence[dict[str, Any]] = ()
    """Where the stated prior was cut to the simulations. `priors` are already so cut."""

    @property
    def camels_paper(self) -> bool:
        return self.preset not in (None, DES_PAPER)

    @property
    def fixed_cut(self) -> bool:
        """Whether this is the DES paper's analysis on the sphere, which has one cut."""
        return "beams" in self.geometry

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
            if self.fixed_cut:
                return SmoothedSphere(pixels, given["beams"], given["noise"], **common)
            return Sphere(pixels, distances=given["distances"], **common)
        arguments = {key: value for key, value in self.geometry.items() if key != "header"}
        if self.kind == "vector":
            return Vector(**arguments)
        return (SmoothedBox if self.camels_paper else Box)(**arguments)

    @cached_property
    def cuts(self) -> Cuts:
        return Cuts(self._geometry(), self.channels, self.probes, self.ladder, self.any_scale)

    @property
    def any_scale(self) -> bool:
        return self.preset != "camels-paper-unsmoothed"

    @cached_property
    def prior(self) -> Prior:
        marginals = {name: marginal_of(*entry) for name, entry in self.priors.items()}
        boundaries = [Boundary(**entry) for entry in self.boundaries]
        return Prior(marginals, self.constraints, self.derived, self.labels, boundaries)

    @cached_property
    def frame(self) -> Prior:
        return Prior({name: Marginal(*entry) for name, entry in self.simulated.items()})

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
