"""The search for the most informative cut that passes every contamination."""

import heapq
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product

MAX_TRIALS = 400
SLACK = 1.15
"""A coarser cut can seem to have this much more merit than a finer one, through noise."""

Steps = tuple[int, ...]
"""For each probe, 0 for "off", or else which rung, counting from 1."""


@dataclass(frozen=True)
class Trial:
    merit: float
    excess: float
    """The worst shift beyond its limit. A cut passes at 0 or less."""


def _coarser(cut: Steps) -> Iterator[Steps]:
    for i, step in enumerate(cut):
        if step and sum(cut) > 1:
            yield (*cut[:i], step - 1, *cut[i + 1 :])


class Search:
    """Best first, from the finest cut down.

    It assumes that merit falls as a cut coarsens, and nothing of the shifts, which may cancel at
    one cut and return at the next.
    """

    def __init__(self, trial: Callable[[Steps], Trial]) -> None:
        self._trial, self.tried = trial, dict[Steps, Trial]()
        self.complete = True
        """False if it ran out of trials, so that a better cut may exist."""

    def trial(self, cut: Steps) -> Trial:
        if cut not in self.tried:
            self.tried[cut] = self._trial(cut)
        return self.tried[cut]

    def _promise(self, cut: Steps) -> float:
        """A cut that could not be measured sets no bound on the coarser ones."""
        return self.trial(cut).merit or math.inf

    def _leader(self, finest: Steps) -> Steps | None:
        passing = [
            cut
            for cut, trial in self.tried.items()
            if trial.excess <= 0 and all(map(int.__le__, cut, finest))
        ]
        return max(passing, key=lambda cut: self.tried[cut].merit, default=None)

    def best(self, finest: Steps) -> Steps | None:
        """Among the cuts no finer than `finest`. None if none passes."""
        # A greedy descent first, so that there is an answer if the trials run out.
        cut: Steps | None = finest
        while cut and self.trial(cut).excess > 0:
            cut = min(_coarser(cut), key=lambda cut: self.trial(cut).excess, default=None)
        queue, seen = [(-self._promise(finest), finest)], {finest}
        while queue:
            loss, cut = heapq.heappop(queue)
            if (leader := self._leader(finest)) and -loss * SLACK < self.tried[leader].merit:
                break
            if len(self.tried) >= MAX_TRIALS:
                self.complete = False
                break
            for child in set(_coarser(cut)) - seen:
                seen.add(child)
                heapq.heappush(queue, (-self._promise(child), child))
        return self._leader(finest)

    def try_every_cut(self, finest: Steps) -> None:
        for cut in product(*(range(step + 1) for step in finest)):
            if any(cut):
                self.trial(cut)
