"""A run as a Cobaya likelihood, to join it with any other. It needs the extra `cobaya`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from cobaya.likelihood import Likelihood

from skysieve.errors import InputError, suggest
from skysieve.recipes.likelihood import LogLikelihood
from skysieve.running import load


def _open(options: Mapping[str, Any]) -> tuple[LogLikelihood, list[str], list[str]]:
    """The likelihood, and Cobaya's names for its parameters and for its latent ones."""
    if options.get("run") is None or options.get("fields") is None:
        raise InputError("The skysieve likelihood needs the options `run` and `fields`.")
    given = {
        key: options[key]
        for key in ("scale", "together", "groups", "systematics")
        if options.get(key) is not None
    }
    likelihood = load(options["run"]).likelihood(options["fields"], **given)
    renamed = options.get("parameters") or {}
    for name in renamed.keys() - set(likelihood.names):
        raise InputError(f"The run has no parameter {name!r}. {suggest(name, likelihood.names)}")
    prefix = options.get("prefix") or SkySieve.prefix
    latent = [f"{prefix}_{name.replace(' ', '_')}" for name in likelihood.latent]
    return likelihood, [renamed.get(name, name) for name in likelihood.names], latent


class SkySieve(Likelihood):
    """The likelihood of one observation. The other options are those of `Analysis.likelihood`.

    It adds the systematics' amplitudes, and any nuisance parameters, to those that Cobaya samples.
    """

    run: Any = None
    """A finished run's folder."""
    fields: Any = None
    scale: Any = None
    together: Any = None
    groups: Any = None
    systematics: Any = None
    parameters: Any = None
    """Cobaya's names, by the run's, where they differ."""
    prefix: str = "skysieve"
    """Of the names of the parameters that it adds. Two observations need two."""

    @classmethod
    def get_modified_defaults(cls, defaults: Any, input_options: Any = None) -> Any:
        normal = {"dist": "norm", "loc": 0, "scale": 1}
        added = {
            name: {"prior": dict(normal), "ref": normal | {"scale": 0.1}, "proposal": 0.5}
            for name in (_open(input_options)[2] if input_options else ())
        }
        return defaults | {"params": added}

    def initialize(self) -> None:
        self._likelihood, self._names, self._latent = _open(vars(self))

    def get_requirements(self) -> list[str]:
        """So each may be sampled, fixed, or derived by a theory code."""
        return self._names

    def logp(self, **latent: float) -> float:
        theta = [self.provider.get_param(name) for name in self._names]
        return float(self._likelihood(np.array([[*theta, *map(latent.get, self._latent)]]))[0])
