"""A record of the changes that ODDL has found in its stream."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

KINDS = ("new", "changed", "returned")
NEW, CHANGED, RETURNED = range(len(KINDS))
_LATEST = 1024


class Event(NamedTuple):
    """A change in the stream.

    Attributes:
      position: the number of samples that had come when it was found.
      kind: `new` for new classes or a new domain, which get a component. `changed` for labels that have
        a new meaning, which get one too. `returned` for an earlier meaning, whose components are reused.
      discrepancy: Eq. 17's estimate, from 0 to 1.
    """

    position: int
    kind: str
    discrepancy: float


class EventLog(NamedTuple):
    """The latest events, in a ring."""

    positions: Any
    kinds: Any
    discrepancies: Any
    size: Any

    @classmethod
    def empty(cls) -> "EventLog":
        return cls._make(
            [*(np.zeros(_LATEST, kind) for kind in (np.int32, np.int32, np.float32)), np.int32(0)]
        )

    def add(self, happened: jax.Array, *event: Any) -> "EventLog":
        slot = jnp.where(happened, self.size % _LATEST, _LATEST)  # Out of bounds, so dropped.
        columns = (column.at[slot].set(value) for column, value in zip(self[:3], event, strict=True))
        return EventLog._make([*columns, self.size + happened])

    def read(self) -> list[Event]:
        *columns, size = jax.device_get(self)
        slots = np.arange(max(size - _LATEST, 0), size) % _LATEST
        return [Event(a, KINDS[b], c) for a, b, c in zip(*(a[slots].tolist() for a in columns), strict=True)]
