"""What a posterior assumes: priors, and other experiments."""

from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from skysieve.config.sections import Finite, Location, Name, Pair, Section
from skysieve.parameters.priors import Marginal

MAX_PARAMETERS = 64
KINDS = {"uniform", "log_uniform", "normal", "fixed"}


class PriorEntry(Section):
    """One parameter's prior. Give one of the first four keys."""

    uniform: Pair | None = None
    """`[low, high]`."""
    log_uniform: Pair | None = None
    """`[low, high]`, both positive."""
    normal: Pair | None = None
    """`[mean, sigma]`."""
    fixed: Finite | None = None
    """Its one value. It stays in the samples, as a constant column."""
    limits: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None
    """`[low, high]`, which truncate a normal prior. One may be infinite."""
    periodic: bool = False
    """Whether the two ends of a uniform prior are the same point, as for an angle."""

    @model_validator(mode="after")
    def _one_valid_kind(self) -> Self:
        if len(stated := self.model_dump(include=KINDS, exclude_none=True)) != 1:
            raise ValueError("give exactly one of uniform, log_uniform, normal and fixed")
        if self.limits and not self.normal:
            raise ValueError("`limits` truncate a normal prior, and go with `normal`")
        if self.periodic and not self.uniform:
            raise ValueError("`periodic` goes with `uniform`")
        if self.fixed is not None:
            return self
        kind, (a, b) = stated.popitem()
        if kind == "normal" and b <= 0:
            raise ValueError(f"normal is [mean, sigma], and sigma must be positive, not {b:g}")
        if kind != "normal" and a >= b:
            raise ValueError(f"{kind} is [low, high], but {a:g} is not below {b:g}")
        if kind == "log_uniform" and a <= 0:
            raise ValueError(f"log_uniform needs positive limits, not {a:g}")
        if (self.limits and not np.diff(self.marginal().support)[0] > 0) or np.isnan(
            self.limits or 0
        ).any():
            raise ValueError("limits is [low, high], and must reach within 8 sigma of the mean")
        return self

    def marginal(self) -> Marginal:
        """Of one that is not fixed."""
        kind, (a, b) = self.model_dump(include=KINDS, exclude_none=True).popitem()
        whole = Marginal("periodic" if self.periodic else kind, a, b)  # type: ignore[arg-type]
        return whole.within(*self.limits) if self.limits else whole


class Experiment(Section):
    """Another experiment's result: a `chain`, or a Gaussian's `mean` and `covariance`."""

    chain: Location | None = None
    """The root of GetDist's or Cobaya's files."""
    parameters: Annotated[list[Name], Field(min_length=1)] | dict[Name, Name] | None = None
    """The inferred, marginalised or derived parameters that it constrains. For a chain, they are by
    default those of the same name, and `{ ours = "theirs" }` renames them."""
    mean: list[Finite] | None = None
    """In the order of `parameters`."""
    covariance: list[list[Finite]] | None = None
    """Likewise, as a list of rows."""
    burn_in: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The share to drop from the start of each file of a chain. By default it is 0.3 for a Markov
    chain, and 0 for samples that have fractional weights or are in order of likelihood."""

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if self.chain:
            if self.mean is not None or self.covariance is not None:
                raise ValueError("give either a `chain`, or a `mean` and a `covariance`")
            return self
        if not (isinstance(self.parameters, list) and self.mean and self.covariance):
            raise ValueError(
                "give a `chain`, or a list of `parameters`, a `mean` and a `covariance`"
            )
        k = len(self.parameters)
        if {len(self.mean), len(self.covariance), *map(len, self.covariance)} != {k}:
            raise ValueError(f"for {k} parameters, give {k} means and a {k} x {k} covariance")
        c = np.array(self.covariance)
        scale = np.sqrt(np.abs(c.diagonal())) + 1e-300
        c = c / scale / scale[:, None]
        if np.abs(c - c.T).max() > 1e-4 or np.linalg.eigvalsh(c)[0] < 1e-12:
            raise ValueError("the covariance must be symmetric and positive definite")
        return self


class Changes(Section):
    """What `Analysis.posterior` takes in place of the run's own."""

    priors: dict[Name, PriorEntry] = {}
    constraints: dict[Name, str] = Field({}, max_length=MAX_PARAMETERS)
    external: dict[Name, Experiment] = {}
