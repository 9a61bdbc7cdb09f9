"""A parameter's constraint as a paper quotes it: an interval, a limit, or each of its modes."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import getdist
import numpy as np
from getdist.types import NoLineTableFormatter
from scipy.signal import find_peaks

from skysieve.inference.chains import Chain, quiet_getdist, to_getdist, word_for
from skysieve.parameters.priors import Prior

LEVELS = (0.68, 0.95)
VALLEY, LEAST_SHARE = 0.4, 0.04
"""Modes are quoted apart if the density between them falls below that share of the lower peak.
Each must hold that much of the posterior."""

_PLAIN = {
    r"\\left|\\right|\\,|\\rm ?": "",
    r"\\pm ": " ± ",
    r"\^{(\+[^}]*)}_{([^}]*)}": r" \1 \2",
    r"\\cdot 10\^{([^}]*)}": r"e\1",
    r"[{}]|\\(?=[% ])": "",
}
_KINDS = {"two": "interval", ">": "upper limit", "<": "lower limit", "none": "unconstrained"}


@dataclass(frozen=True)
class Constraint:
    """One parameter, at one credible level."""

    kind: str
    """One of "interval", "upper limit", "lower limit", "unconstrained", "split" and "fixed"."""
    latex: str
    """Without dollar signs."""

    def __str__(self) -> str:
        text = self.latex
        for pattern, replacement in _PLAIN.items():
            text = re.sub(pattern, replacement, text)
        return self.kind if self.kind == "unconstrained" else text


def unwrapped(x: np.ndarray, low: float, high: float) -> np.ndarray:
    """Periodic values x (..., m), on the turn that starts in each row's largest gap.

    Their median is between `low` and `high`.
    """
    period, ordered = high - low, np.sort(x, axis=-1)
    gaps = np.diff(ordered, append=ordered[..., :1] + period)
    start = np.take_along_axis(ordered + gaps / 2, gaps.argmax(-1, keepdims=True), -1)
    turn = start + (x - start) % period
    return np.asarray(turn - period * ((np.median(turn, -1, keepdims=True) - low) // period))


def _alone(x: np.ndarray) -> getdist.MCSamples:
    return getdist.MCSamples(samples=x[:, None], names=["x"], sampler="uncorrelated")


def _from_getdist(samples: getdist.MCSamples, word: str) -> list[Constraint]:
    stats = samples.getMargeStats()
    limits = stats.parWithName(word).limits
    return [
        Constraint(_KINDS[limit.limitTag()], stats.texValues(NoLineTableFormatter(), word, i)[0])
        for i, limit in enumerate(limits[: len(LEVELS)], 1)
    ]


def _modes(samples: getdist.MCSamples, word: str) -> list[np.ndarray]:
    """The values of one parameter, split at the deep valleys of their density."""
    density, x = samples.get1DDensity(word), samples[word]
    height = np.pad(density.P, 1)  # so that a mode at a limit is a peak
    peaks, found = find_peaks(height, prominence=0)
    peaks = peaks[found["prominences"] > (1 - VALLEY) * height[peaks]] - 1
    valleys = [density.x[a + density.P[a:b].argmin()] for a, b in pairwise(peaks)]
    mode = np.searchsorted(valleys, x)
    return [x[mode == i] for i in np.flatnonzero(np.bincount(mode) > LEAST_SHARE * len(x))]


def _constraint(samples: getdist.MCSamples, word: str) -> list[Constraint]:
    if len(modes := _modes(samples, word)) < 2:
        return _from_getdist(samples, word)
    shares = [rf"\ ({100 * len(x) / samples.numrows:.0f}\%)" for x in modes]
    each = zip(*(_from_getdist(_alone(x), "x") for x in modes), strict=True)
    parts = ([c.latex + share for c, share in zip(row, shares, strict=True)] for row in each)
    return [Constraint("split", r"\ {\rm or}\ ".join(row)) for row in parts]


def constraints_of(table: np.ndarray, prior: Prior) -> dict[str, list[Constraint]]:
    """For each of `LEVELS`, from one posterior's samples (m, k) of what the prior has `shown`.

    GetDist decides between an interval and a limit, and rounds them.
    """
    found = {}
    with quiet_getdist():
        samples = to_getdist(Chain(table, np.zeros(len(table))), prior)
        for name, x in zip(prior.shown, table.T, strict=True):
            own, word, marginal = samples, word_for(name), prior.marginals.get(name)
            if samples.paramNames.parWithName(word) is None:  # GetDist drops a constant
                found[name] = [Constraint("fixed", rf"{x[0]:g}\ {{\rm (fixed)}}")] * len(LEVELS)
                continue
            if marginal and marginal.kind == "periodic":
                height = samples.get1DDensity(word).P
                if height.min() > VALLEY * height.max():
                    found[name] = [Constraint("unconstrained", "---")] * len(LEVELS)
                    continue
                own, word = _alone(unwrapped(x, *marginal.support)), "x"
            found[name] = _constraint(own, word)
    return found


def as_statement(name: str, text: str) -> str:
    """Such as "w < -0.8", from a parameter's name and its constraint in words."""
    if text == "unconstrained":
        return f"{name} is {text}"
    return f"{name} {text} (68%)" if text[0] in "<>" else f"{name} = {text}"


def latex_table(heads: Sequence[str], rows: Iterable[tuple[str, Sequence[str]]]) -> str:
    """A tabular, with plain text for its `heads`. A row is a label and cells, all mathematics."""

    def text(words: str) -> str:
        words = re.sub(r"([&%$#_{}])", r"\\\1", re.sub(r"[\\~^]", " ", words))
        return words.replace("<", "$<$").replace(">", "$>$")

    def cell(latex: str) -> str:
        return latex if latex in ("", "---") else f"${latex}$"

    top = " & ".join(map(text, ["Parameter", *heads]))
    body = [" & ".join(map(cell, [label, *row])) for label, row in rows]
    lines = [rf"\begin{{tabular}}{{l{'c' * len(heads)}}}", r"\hline", rf"{top} \\", r"\hline"]
    return "\n".join([*lines, *(rf"{row} \\" for row in body), r"\hline", r"\end{tabular}", ""])
