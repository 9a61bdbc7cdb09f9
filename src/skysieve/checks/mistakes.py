"""Mistakes that act on every scale, such as a wrong unit. Each is undone, and the data retested.

They serve to explain a failure. None is marginalised: it would cost all of some information.
"""

from collections.abc import Callable, Iterator
from itertools import combinations

import numpy as np

from skysieve.checks.calibrator import Calibrator
from skysieve.checks.diagnosis import Explanation
from skysieve.checks.ranks import ALPHA
from skysieve.io.fields import Fields
from skysieve.simulations.field_set import FieldSet
from skysieve.summaries.responses import commonest_value

MAX_FIELDS, MAX_SWAPS = 4, 28
MIN_GAIN = 4.0
"""Undoing a mistake must lower the verdict's score, which is about -log p, by this much. Some
change or other would mend a failure that is mere chance."""

MARGIN = 0.5
"""A mistake fits better than the marginalised systematics if its score is this much lower."""

MIN_FILLED = 0.005
"""The least share of a map that another mask must have filled."""

Undo = Callable[[float], np.ndarray]
"""From the amount of a mistake, to the fields without it."""


class _Trials:
    """The verdict on fields x (n, channels, ...), after changes to them."""

    def __init__(self, calibrator: Calibrator, x: np.ndarray) -> None:
        self.calibrator, self.x, self.design = calibrator, x, calibrator.design

    def __call__(self, *versions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean score and the median p-value of each version of the fields."""
        mask = self.design.cuts.geometry.mask
        data = FieldSet.of(Fields.observed(np.concatenate(versions), self.design.field_shape, mask))
        score = self.calibrator.calibration.overall(self.calibrator.scores(data))
        score, p = (x.reshape(len(versions), -1) for x in (score, self.calibrator(data).p_value))
        return score.mean(1), np.median(p, 1)

    def best(self, undo: Undo, centre: float, zooms: int) -> float:
        """The amount within 1.5 of `centre` whose undoing fits best, to 0.4 / 3^zooms."""
        step, tried = 0.4, dict[float, float]()
        for zoom in range(zooms + 1):
            grid = centre + step * np.array([-2, -1, 1, 2] if zoom else range(-3, 4))
            tried |= zip(grid.tolist(), self(*map(undo, grid))[0], strict=True)
            centre, step = min(tried, key=tried.__getitem__), step / 3
        return centre

    def error(self, undo: Undo, best: float) -> float:
        """How far the amount can move from `best` before the score is 2 higher."""
        steps = np.append(0, np.geomspace(2e-3, 1, 6))
        around = self(*map(undo, np.append(best - steps, best + steps)))[0].reshape(2, -1)
        rise = np.maximum.accumulate(around - around[:, :1], axis=1)
        return float(np.mean([np.interp(2, side, steps) for side in rise]))


def _fitted(trials: _Trials, precise: bool) -> Iterator[tuple[str, str, float, float, np.ndarray]]:
    """A gain and an offset: the name, the words, the amount, its error, and the mended fields."""
    x, transform = trials.x, trials.calibrator.compressor.statistics.fixed.preprocessing
    mask, unit = trials.design.cuts.geometry.mask, transform.unit.numpy(force=True)
    scaled, step = x / unit if mask is None else (x / unit)[..., mask], float(unit.mean())

    def fit(undo: Undo, guess: float) -> tuple[float, float]:
        best = trials.best(undo, guess, 6 if precise else 1)
        return best, trials.error(undo, best) if precise else 0.0

    size = np.log(np.hypot.reduce(scaled.ravel()) / np.sqrt(scaled.size) or 1.0)
    log_gain, error = fit(lambda a: x / np.exp(a), size)
    gain = float(np.exp(log_gain))
    yield "gain", f"a gain of {gain:.3g} ± {gain * error:.1g}", gain, gain * error, x / gain
    typical = transform.inverse(0 * transform.mean).mean().item()
    offset, error = (step * a for a in fit(lambda a: x - a * step, np.median(scaled) - typical))
    yield "offset", f"an offset of {offset:.3g} ± {error:.1g}", offset, error, x - offset


def _rearranged(trials: _Trials, fields: Fields, rows: np.ndarray) -> dict[str, np.ndarray]:
    """The fields, by the words for the mistake that is undone in them."""
    x, design = trials.x, trials.design
    whole = Fields(fields.array, len(fields), fields.shape, fields.source).read(rows)  # unmasked
    each = [design.cuts.geometry.rearranged(np.nan_to_num(f, posinf=0, neginf=0)) for f in whole]
    found = {f"a field that is {key}": np.stack([f[key] for f in each]) for key in each[0]}
    found["a reversed sign"], names = -x, design.channel_titles
    pairs = sorted(combinations(range(design.channels), 2), key=lambda pair: pair[1] - pair[0])
    for i, j in pairs[:MAX_SWAPS]:
        order = np.arange(design.channels)
        order[[i, j]] = j, i
        found[f"a swap of {names[i]} and {names[j]}"] = x[:, order]
    if design.channels > 3:
        found["a reversed order of the channels"] = x[:, ::-1]
    return found


def other_mask(data: FieldSet, usual: float) -> Explanation | None:
    """Far more pixels that hold one value than the `usual` share, which the simulations have."""
    value, share = commonest_value(data.fields, data.rows[:1])
    if share < 2 * usual + MIN_FILLED:
        return None
    text = f"another mask may explain it: {share:.1%} of the pixels hold the one value {value:.3g}"
    return Explanation("mask", share, 0.0, None, text)


def overall_score(calibrator: Calibrator, data: FieldSet) -> float:
    """The mean of the verdict's score, which is about -log p, over the first few fields."""
    return float(calibrator.calibration.overall(calibrator.scores(data))[:MAX_FIELDS].mean())


def find_mistakes(
    calibrator: Calibrator, data: FieldSet, precise: bool = True, layouts_only: bool = False
) -> list[tuple[float, Explanation]]:
    """Those that one field, or one universe's, pass without. Each has its score, lowest first."""
    if (before := overall_score(calibrator, data)) < MIN_GAIN:
        return []
    rows = data.rows[:MAX_FIELDS]
    trials, found = _Trials(calibrator, data.fields.read(rows)), []
    rearranged = _rearranged(trials, data.fields, rows).items()
    candidates = [
        *(("layout", text, 1.0, 0.0, x) for text, x in rearranged),
        *(() if layouts_only else _fitted(trials, precise)),
    ]
    results = zip(*trials(*(x for *_, x in candidates)), candidates, strict=True)
    for score, p, (name, words, amount, error, _) in results:
        if p > ALPHA and score < before - MIN_GAIN:
            text = f"{words} explains it, and with that undone the simulations fit (p = {p:.2g})"
            found.append((float(score), Explanation(name, amount, error, float(p), text)))
    return sorted(found, key=lambda pair: pair[0])
