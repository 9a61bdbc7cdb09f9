"""Simulation-based inference on cosmological maps, from the scales that can be trusted."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from skysieve.errors import InputError, SamplingError, UntrustedScaleWarning

if TYPE_CHECKING:
    from skysieve.analysis import Analysis, load, run, unblind

__version__ = "0.1.0"
__all__ = [
    "Analysis",
    "InputError",
    "SamplingError",
    "UntrustedScaleWarning",
    "load",
    "run",
    "unblind",
]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `skysieve --help` does not wait for torch.
    if name == "figures":
        return import_module("skysieve.figures")
    if name in __all__:
        return getattr(import_module("skysieve.analysis"), name)
    raise AttributeError(f"module 'skysieve' has no attribute {name!r}")
