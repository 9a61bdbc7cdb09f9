"""Slow parts of a run that few tests look at. Every test skips them, unless it asks for them."""

from contextlib import contextmanager

import pytest

from skysieve.checks import validation
from skysieve.inference.nle import NLE
from skysieve.recipes.default import Recipe
from skysieve.report import page
from skysieve.simulations import simulations

STUBS = {
    "page": [(page, "render", lambda *arguments: ("", {}))],
    "images": [(page, "saved", lambda figure: {"png": b"", "pdf": b""})],
    "systematics": [(Recipe, "marginalises_systematics", False)],
    "every fold": [(simulations, "ENOUGH_RANKED", 1)],
    "learning curve": [
        (NLE, "has_learning_curve", False),
        (validation, "learning_curve", lambda *arguments: None),
    ],
}
REAL = {
    part: [(owner, name, getattr(owner, name)) for owner, name, _ in stubs]
    for part, stubs in STUBS.items()
}


@contextmanager
def patched(table, parts):
    with pytest.MonkeyPatch.context() as patch:
        for part in parts:
            for owner, name, value in table[part]:
                patch.setattr(owner, name, value)
        yield


def including(*parts):
    """Decorates a test or a fixture. The fixtures that it uses are not affected."""
    return patched(REAL, parts)
