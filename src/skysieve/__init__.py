"""Simulation-based inference on cosmological maps, from the scales that can be trusted."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from skysieve.errors import InputError, RunError, SamplingError, UntrustedScaleWarning

if TYPE_CHECKING:
    from skysieve.analysis import Analysis, load, run, unblind
    from skysieve.survey.forward_model import ForwardModel
    from skysieve.survey.shards import Shards

__version__ = "0.2.0"
__all__ = [
    "Analysis",
    "ForwardModel",
    "InputError",
    "RunError",
    "SamplingError",
    "Shards",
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
        homes = {"ForwardModel": "survey.forward_model", "Shards": "survey.shards"}
        return getattr(import_module(f"skysieve.{homes.get(name, 'analysis')}"), name)
    raise AttributeError(f"module 'skysieve' has no attribute {name!r}")
