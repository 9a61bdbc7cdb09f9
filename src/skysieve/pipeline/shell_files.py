"""Marks that change when the files of N-body shells do.

Reading terabytes again would take as long as using them, so a file is known by its name, its size
and its time, in the whole seconds that every copying tool can keep.
"""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from skysieve.survey.cosmogrid import CosmoGridMaps, CosmoGridShells
from skysieve.survey.cosmogrid_files import METAINFO
from skysieve.survey.gower_street import GowerStreet
from skysieve.survey.skies import LognormalSkies, Skies
from skysieve.survey.systematics import CLEAN, Systematics


def _mark(paths: Iterable[Path]) -> str:
    found = [(p.parent.name, p.name, (s := p.stat()).st_size, int(s.st_mtime)) for p in paths]
    return hashlib.sha256(repr(found).encode()).hexdigest()[:16]


def marks(skies: Skies, number: int | None, count: int, faults: Systematics = CLEAN) -> list[str]:
    """Of what each of a cosmology's first `count` skies is read from. Empty if that is nothing."""
    if isinstance(skies, LognormalSkies):
        return []
    skies.check(number, count, faults)
    if isinstance(skies, CosmoGridMaps):
        return [_mark([path]) for path in skies._files(number, faults)[:count]]
    if isinstance(skies, CosmoGridShells):
        metainfo = (skies.root / METAINFO).stat()
        own = _mark(skies._files(number, faults))
        return [f"{own} {metainfo.st_size} {int(metainfo.st_mtime)}"] * count
    assert isinstance(skies, GowerStreet)
    folder = skies._folder(number)
    return [_mark([*skies._steps(folder)[0], folder / "z_values.txt", folder / "control.par"])]
