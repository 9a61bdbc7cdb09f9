"""Cuts: a scale, or "off", for each probe."""

import math
import re
from collections.abc import Mapping, Sequence
from numbers import Real

import numpy as np

from skysieve.errors import InputError, suggest
from skysieve.geometry.base import Geometry

Scale = float | str | Mapping[str, float | str]
"""A cut as users state it: one scale for all probes, or a scale or "off" for each by name."""

SHARE_UNCUT, SHARE_RUNGS = 0.3, 0.3
"""The shares of training scales that are inf, and that are rungs of the ladder."""

SHARE_COMMON, SHARE_OFF = 0.4, 0.6
"""The share of training cuts with one scale for all probes; in the rest, of probes turned off."""

MAX_RUNGS = 32


def length_in(text: str) -> float:
    """The number in a comoving length such as "32 Mpc/h"."""
    found = re.fullmatch(r"\s*(\d{1,6}(\.\d*)?)\s*Mpc\s*/\s*h\s*", text, re.I | re.A)
    if not (found and float(found[1])):
        raise InputError(
            f'A scale must be a number, inf, or a length like "8 Mpc/h", not {text!r}.'
        )
    return float(found[1])


class Cuts:
    """The cuts that one analysis supports. A probe is a named group of channels.

    Inside the package a cut is an array (n_probes,) of scales, with 0 for "off".
    """

    def __init__(
        self,
        geometry: Geometry,
        channels: int,
        probes: Mapping[str, Sequence[int]] | None = None,
        ladder: Sequence[float | str] | None = None,
        any_scale: bool = True,
    ) -> None:
        self.any_scale = any_scale
        ladder = ladder or (geometry.default_ladder() if any_scale else [math.inf])
        self.geometry, self.channels = geometry, channels
        self.probes = dict(probes or {"all": list(range(channels))})
        listed = [(c, p) for p, group in enumerate(self.probes.values()) for c in group]
        if sorted(c for c, _ in listed) != list(range(channels)):
            raise InputError(
                f"[probes] must list each of the {channels} channels (0 to {channels - 1}) once, "
                f"but it lists {sorted(c for c, _ in listed)}."
            )
        self.probe_of_channel = np.array([p for _, p in sorted(listed)])
        self.ladder = np.unique([self._scale(k) for k in ladder])
        if len(self.ladder) > MAX_RUNGS:
            raise InputError(f"The ladder has {len(self.ladder)} rungs; the limit is {MAX_RUNGS}.")

    @property
    def rungs(self) -> np.ndarray:
        """The ladder as cuts (n_scales, n_probes)."""
        return np.repeat(self.ladder[:, None], len(self.probes), axis=1)

    def alone(self, k: float) -> np.ndarray:
        """The cuts (n_probes, n_probes) that keep each probe at `k`, and turn the others off."""
        return np.diag(np.full(len(self.probes), k))

    def _scale(self, k: object) -> float:
        if isinstance(k, str | Real) and k in ("inf", math.inf):
            return math.inf
        stated = k
        k = self.geometry.of_length(length_in(k)) if isinstance(k, str) else k
        if not isinstance(k, Real) or isinstance(k, bool):
            raise InputError(f"A scale must be a number or inf, not {k!r}.")
        if not self.any_scale:
            raise InputError(f"Scale {k} is out of range: without smoothing, only inf is valid.")
        if self.geometry.scale_range is None:
            raise InputError(
                f"Scale {k} is out of range: {self.geometry.no_range}, only inf is valid."
            )
        low, high = self.geometry.scale_range
        if not low <= float(k) <= high:
            # Rounded inwards, so that the limits shown are themselves accepted.
            span = self.geometry.span(low * 1.0005, high / 1.0005)
            raise InputError(f"Scale {stated} is out of range: use {span}, or inf for no cut.")
        return float(k)

    def parse(self, scale: Scale) -> np.ndarray:
        """The cut (n_probes,) that a user's `scale` means."""
        if not isinstance(scale, Mapping):
            return np.full(len(self.probes), self._scale(scale))
        for name in scale:
            if name not in self.probes:
                raise InputError(f"There is no probe {name!r}. {suggest(str(name), self.probes)}")
        for name in self.probes:
            if name not in scale:
                raise InputError(f'The cut leaves out probe {name!r}: give it a scale or "off".')
        cut = np.array([0.0 if scale[p] == "off" else self._scale(scale[p]) for p in self.probes])
        if not cut.any():
            raise InputError("Every probe is off, which leaves no data.")
        return cut

    def draw(self, n: int, rng: np.random.Generator) -> np.ndarray:
        """Random cuts (n, n_probes) for training: inf, a rung, or log-uniform over the range."""
        shape = (n, len(self.probes))
        k = np.full(shape, np.inf)
        if self.geometry.scale_range is not None and self.any_scale:
            kind = rng.random(shape)
            low, high = self.geometry.scale_range
            k = np.clip(low * (high / low) ** rng.random(shape), low, high)
            k = np.where(kind < SHARE_UNCUT + SHARE_RUNGS, rng.choice(self.ladder, shape), k)
            k = np.where(kind < SHARE_UNCUT, np.inf, k)
        off = rng.random(shape) < SHARE_OFF
        off[np.arange(n), rng.integers(len(self.probes), size=n)] = False
        return np.where(rng.random((n, 1)) < SHARE_COMMON, k[:, :1], np.where(off, 0.0, k))

    def named(self, cut: np.ndarray) -> dict[str, float | str]:
        """A cut (n_probes,) as `parse` takes it."""
        return {name: float(k) or "off" for name, k in zip(self.probes, cut, strict=True)}

    def describe_cut(self, cut: np.ndarray) -> str:
        words = [self.describe(k) if k else "off" for k in cut]
        if len(set(words)) == 1:
            return words[0]
        return "; ".join(f"{name}: {text}" for name, text in zip(self.probes, words, strict=True))

    def describe(self, k: float) -> str:
        return "no cut" if k == math.inf else self.geometry.describe(k)
