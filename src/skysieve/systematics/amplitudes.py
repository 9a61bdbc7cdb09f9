"""The amplitudes of the systematics that a run marginalises, and their priors."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Literal

import numpy as np
from scipy.special import ndtr, stdtrit

from skysieve.simulations.design import Design
from skysieve.systematics.operators import FOR_MAPS, FOR_VECTORS

TAIL_DEGREES = 4
"""The degrees of freedom of the Student t distribution beside the spike."""

SPIKES = {"either sign": 0.3, "positive": 0.5, "normal": 0.0}
"""For each form of prior, the probability that the amplitude is exactly zero."""

MAX_WIDTHS = 10.0
"""No amplitude exceeds this many widths. That cuts off 0.06% of the Student t."""


@dataclass(frozen=True)
class Amplitude:
    """The strength of one systematic in some `channels`.

    It is inferred with the parameters, as a unit normal v that `at` turns into the amplitude.
    """

    systematic: str
    origin: Literal["built-in", "own", "listed"]
    channels: list[int]
    probe: str
    """The probe that `channels` are, or "" if they are all."""
    width: float
    form: str
    """A key of `SPIKES`."""

    @property
    def name(self) -> str:
        if self.origin == "listed" and self.systematic in FOR_MAPS | FOR_VECTORS:
            return f"{self.systematic} (listed)"
        return f"{self.systematic} in {self.probe}" if self.probe else self.systematic

    def at(self, v: np.ndarray) -> np.ndarray:
        """The amplitude whose quantile in the prior is that of `v` in a unit normal."""
        if self.form == "normal":
            return self.width * v
        spike = SPIKES[self.form]
        tail, sign = (ndtr(-v), 1) if self.form == "positive" else (2 * ndtr(-abs(v)), np.sign(v))
        size = -stdtrit(TAIL_DEGREES, np.clip(tail / (1 - spike), 1e-12, 1) / 2)
        return np.asarray(
            self.width * sign * np.where(tail < 1 - spike, size, 0).clip(0, MAX_WIDTHS)
        )


def amplitudes_of(design: Design) -> list[Amplitude]:
    return [Amplitude(**entry) for entry in design.amplitudes or ()]


def marginalised_twins(design: Design) -> list[str]:
    """The names of the listed contaminations that have an amplitude."""
    return [a.systematic for a in amplitudes_of(design) if a.origin == "listed"]


def for_each_probe(
    name: str, width: float, form: str, probes: Mapping[str, Sequence[int]]
) -> list[Amplitude]:
    return [
        Amplitude(name, "built-in", list(channels), probe * (len(probes) > 1), width, form)
        for probe, channels in probes.items()
    ]


def stating(design: Design, amplitudes: Sequence[Amplitude]) -> Design:
    return replace(design, amplitudes=[*map(asdict, amplitudes)])


def with_amplitudes(design: Design) -> Design:
    """The design whose inferred parameters are those of `design`, and then its amplitudes."""
    listed = {f"amplitude {i}": a for i, a in enumerate(amplitudes_of(design))}
    normals = dict.fromkeys(listed, ("normal", 0.0, 1.0))
    larger = replace(
        design,
        priors=design.priors | normals,
        uncut_priors=design.uncut_priors and design.uncut_priors | normals,
        simulated=design.simulated | normals,
        confined=design.confined | {key: a.channels for key, a in listed.items() if a.probe},
        baseline=False,
    )
    vars(larger)["cuts"] = design.cuts  # one geometry, whose tables are costly, serves both
    return larger
