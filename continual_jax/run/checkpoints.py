"""When a run saves."""

import contextlib
import time
from collections.abc import Iterator

# Seconds between checkpoints, and times the last one's cost: together they keep saving under 5% of a run.
_LEAST_INTERVAL, _WORK_PER_SAVE = 30, 40


class Checkpoints:
    """`interval` is the least time between checkpoints, if the user has set it."""

    def __init__(self, interval: float | None) -> None:
        self.interval, self.seconds = interval, 0.0
        self._plan(0)

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._next

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        before = time.monotonic()
        yield
        self._plan(time.monotonic() - before)

    def _plan(self, cost: float) -> None:
        self.seconds += cost
        wait = max(_LEAST_INTERVAL, _WORK_PER_SAVE * cost) if self.interval is None else self.interval
        self._next = time.monotonic() + wait
