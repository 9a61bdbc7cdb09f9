"""Mocks with known systematics, and the cut that is robust to all of them."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cache
from itertools import islice, product

import numpy as np

from skysieve.checks.calibrator import CrossConformal
from skysieve.checks.goodness import KNOWN
from skysieve.checks.robustness import MAX_SHIFT, Contamination, Robustness, Shift
from skysieve.checks.search import Search, Steps, Trial
from skysieve.errors import InputError
from skysieve.inference.estimator import PosteriorEstimator
from skysieve.inference.summary import covariance, figure_of_merit
from skysieve.progress import track
from skysieve.simulations.observations import Twins
from skysieve.streams import stream

DRAWS, MAX_FIELDS = 20000, 400
MAX_EXHAUSTIVE, MAX_BELOW, MAX_FAILING = 5000, 36, 0.8


class _Pair:
    """One contamination's twins, and what they do to the posterior in the `plane`."""

    def __init__(
        self,
        estimator: PosteriorEstimator,
        calibrator: CrossConformal,
        twins: Twins,
        plane: list[int],
        was_fitted: bool,
    ) -> None:
        self.estimator, self.design, self.plane = estimator, estimator.design, plane
        self.both, self.boxes = (twins.contaminated, twins.clean), twins.contaminated.boxes
        estimator.compressor.linear.treat_alike(*(twin.data for twin in self.both))
        self.verdicts = [calibrator(observed.data) for observed in self.both]
        rows = np.flatnonzero(~(twins.fitted & was_fitted))
        self.rows = rows[np.unique(np.linspace(0, len(rows) - 1, MAX_FIELDS).astype(int))]
        unseen = (was_fitted or KNOWN in calibrator.columns) and not twins.fitted.all()
        self.judged = ~twins.fitted if unseen else slice(None)
        # A posterior that is pinned to the prior's edge would hardly move, whatever the fault.
        ladder, trusted = self.design.cuts.ladder, self.verdicts[1].trusted_scales
        self.limit = np.where((trusted[..., None] < ladder).mean(0) < MAX_FAILING, ladder, 0).max(1)
        if not self.limit.any():
            raise InputError(
                f"The clean twins in {twins.clean.fields.source} fail the verdict at every scale, "
                "so they cannot show a shift. Check their units, and that the prior holds them."
            )

    def at(self, cut: np.ndarray) -> tuple[Shift, float]:
        """The shift at `cut` (n_probes,), and the clean twins' mean log figure of merit."""
        prior, size, k = self.design.prior, max(100, DRAWS // len(self.rows)), len(self.plane)
        unknown = Shift(np.inf, np.nan, np.full(k, np.nan), np.full((k, k), np.nan)), -np.inf
        if (cut > self.limit).any():
            return unknown
        cuts, samples = np.tile(cut, (len(self.rows), 1)), []
        t = [self.estimator.compressor.at(twin.data.take(self.rows), cuts) for twin in self.both]
        folds = self.estimator.compressor.linear.folds(self.both[1].data)[self.rows]
        for each in t:  # with the same random numbers, whose noise then cancels
            u = self.estimator.out_of_fold(each, cuts, prior, folds).draw(
                size, stream(self.design.seed, "twins")
            )
            samples.append(prior.with_derived(prior.physical(u))[..., self.plane])
        good = np.isfinite(samples).all((0, 2, 3))
        if good.mean() < 0.9:  # what cannot be sampled cannot be shown to be harmless
            return unknown
        after, before = (x[good] for x in samples)
        merit = np.log(figure_of_merit(covariance(before))).mean()
        shift = Shift.of(after, before, self.boxes[self.rows][good])
        return replace(shift, summaries=(t[0] - t[1]).mean(0)), float(merit)

    def stopped(self) -> list[np.ndarray]:
        """For each twin, the share (n_scales,) of fields whose verdict stops short of each rung."""
        ladder = self.design.cuts.ladder
        return [(v.trusted_scale[self.judged, None] < ladder).mean(0) for v in self.verdicts]


def search(
    estimator: PosteriorEstimator,
    calibrator: CrossConformal,
    twins: Mapping[str, Twins],
    plane: list[int],
    exhaustive: bool = False,
    fitted: Collection[str] = (),
) -> Robustness:
    """Test each contamination at every rung, and search each probe's rungs for the best cut.

    Of those that the estimator was `fitted` to, only the twins that it has not seen are used.
    """
    cuts = estimator.design.cuts
    pairs = [
        _Pair(estimator, calibrator, pair, plane, name in fitted) for name, pair in twins.items()
    ]
    scales, probes, rungs = np.append(0, cuts.ladder), len(cuts.probes), len(cuts.ladder)
    if exhaustive and len(scales) ** probes > MAX_EXHAUSTIVE:
        raise InputError(f"There are {len(scales) ** probes} cuts; the limit is {MAX_EXHAUSTIVE}.")

    @cache
    def measure(steps: Steps) -> tuple[list[Shift], float]:
        shifts, merits = zip(*(pair.at(scales[list(steps)]) for pair in pairs), strict=True)
        return list(shifts), float(np.exp(np.mean(merits)))

    def trial(steps: Steps) -> Trial:
        shifts, merit = measure(steps)
        worst = np.nan_to_num([s.sigmas + s.error for s in shifts], nan=np.inf).max()
        return Trial(merit, worst - MAX_SHIFT)

    finder, common = Search(trial), [(j + 1,) * probes for j in range(rungs)]
    alone = [
        tuple(j * (i == p) for i in range(probes))
        for p in range(probes)
        for j in range(1, rungs + 1)
    ]
    for steps in track(list(dict.fromkeys(common + alone)), "testing contaminations"):
        finder.trial(steps)
    if exhaustive:
        finder.try_every_cut(common[-1])
    limits = np.zeros((rungs, probes))
    if best := finder.best(common[-1]):
        for j, limit in enumerate(limits):
            # The coarser of the rung and the best cut, unless the shifts return there.
            capped = tuple(min(step, j + 1) for step in best)
            found = capped if finder.trial(capped).excess <= 0 else finder.best(capped)
            limit[:] = scales[list(found)] if found else 0
        # And for data of which only some probes stop short.
        for below in islice(product(*(range(step, -1, -1) for step in best)), MAX_BELOW):
            if any(below):
                finder.trial(below)
    contaminations = []
    for i, (name, pair) in enumerate(zip(twins, pairs, strict=True)):
        by_rung, by_cut = ([measure(s)[0][i] for s in steps] for steps in (common, finder.tried))
        detected, false_alarms = pair.stopped()
        contaminations.append(
            Contamination(name, len(pair.boxes), by_rung, detected, false_alarms, by_cut)
        )
    return Robustness(
        plane=[estimator.design.prior.all_names[i] for i in plane],
        contaminations=contaminations,
        limits=limits,
        tried=scales[np.array(list(finder.tried))],
        merits=np.array([trial.merit for trial in finder.tried.values()]),
        passed=np.array([trial.excess <= 0 for trial in finder.tried.values()]),
        complete=finder.complete,
    )
