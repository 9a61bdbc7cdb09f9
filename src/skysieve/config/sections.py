"""What every section of the configuration is built from."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, WrapValidator, model_validator

from skysieve.errors import suggest
from skysieve.io.memory import InMemory

Finite = Annotated[float, Field(allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Pair = Annotated[list[Finite], Field(min_length=2, max_length=2)]
Name = Annotated[str, Field(min_length=1, max_length=200)]


def _kept_in_memory(value: Any, check: Callable[[Any], Any]) -> Any:
    return value if isinstance(value, InMemory) else check(value)


Location = Annotated[str, WrapValidator(_kept_in_memory)]
Files = Annotated[str | Annotated[list[str], Field(min_length=1)], WrapValidator(_kept_in_memory)]
"""From Python, an object in memory may stand in for either."""


class Section(BaseModel):
    """A table of settings: strictly typed, immutable, and with no unknown keys."""

    model_config = ConfigDict(strict=True, frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}. {suggest(key, cls.model_fields)}")
        return data
