"""Which systematics a run marginalises."""

from collections.abc import Mapping, Sequence

from skysieve.config.analysis import Config
from skysieve.errors import InputError
from skysieve.simulations.design import Design
from skysieve.simulations.observations import Twins
from skysieve.systematics.amplitudes import Amplitude, for_each_probe
from skysieve.systematics.operators import Systematic, built_in

MAX_AMPLITUDES, LISTED_WIDTH = 64, 2.0


def choose_amplitudes(
    config: Config, design: Design, twins: Mapping[str, Twins], own: Sequence[Systematic]
) -> list[Amplitude]:
    """Those of the built-in systematics, of the user's own, and of the listed contaminations."""
    available, every = built_in(design.cuts.geometry), list(range(design.channels))
    stated, chosen = config.systematics.model_dump(exclude={"builtin"}, exclude_none=True), []
    for name in stated.keys() - available.keys():
        if stated[name] is not False:
            known = f"has {', '.join(available)}" if available else "has no range of scales"
            raise InputError(f"systematics.{name} does not apply: this geometry {known}.")
    for name, operator in available.items():
        width = stated.get(name, config.systematics.builtin)
        if width is not False:
            width = operator.width if width is True else width
            chosen += for_each_probe(name, width, operator.form, design.cuts.probes)
    for systematic in own:
        if [a.systematic for a in chosen].count(systematic.name):
            raise InputError(f"Two systematics are called {systematic.name!r}. Rename yours.")
        form = "positive" if systematic.positive else "either sign"
        chosen.append(Amplitude(systematic.name, "own", every, "", float(systematic.width), form))
    # They are added to the fixed statistics, so a posterior that ignores those cannot learn them.
    for name, pair in twins.items() if design.statistics else ():
        if name in (systematic.name for systematic in own):
            raise InputError(f"{name!r} names a contamination and your own systematic. Rename one.")
        # With one box of twins, none would be left to test the result on.
        if (width := config.contaminations[name].width) and not pair.fitted.all():
            chosen.append(
                Amplitude(
                    name, "listed", every, "", LISTED_WIDTH if width is True else width, "normal"
                )
            )
    if len(chosen) > MAX_AMPLITUDES:
        raise InputError(f"There are {len(chosen)} amplitudes; the limit is {MAX_AMPLITUDES}.")
    return chosen
