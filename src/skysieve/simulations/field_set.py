"""Some fields on their way through the stages."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

import numpy as np

from skysieve.io.fields import Fields


@dataclass(frozen=True, eq=False)
class FieldSet:
    """The fields in `rows` (n,). It keeps what stages compute from them, so that is done once."""

    fields: Fields
    rows: np.ndarray
    simulated: bool = False
    """Whether they are the run's own simulations, whose statistics are stored."""
    computed: dict[Hashable, np.ndarray] = field(default_factory=dict)
    member: int | None = None
    """The one member of a cross-fitted ensemble that is to treat them. By default, a simulation
    gets the member that never saw it, and a sky gets them all."""

    @classmethod
    def of(cls, fields: Fields) -> "FieldSet":
        return cls(fields, np.arange(len(fields)))

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, index: np.ndarray | list[int]) -> "FieldSet":
        """The fields at the positions `index`."""
        computed = {key: values[index] for key, values in self.computed.items()}
        return FieldSet(self.fields, self.rows[index], self.simulated, computed, self.member)

    def for_member(self, member: int | None) -> "FieldSet":
        """The same fields, sharing what was computed."""
        return replace(self, member=member)

    def once(self, key: Hashable, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """`compute()`, which has a row for each field, or its earlier result under `key`."""
        if key not in self.computed:
            self.computed[key] = compute()
        return self.computed[key]
