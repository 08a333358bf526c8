"""Turns SIGTERM and Ctrl-C into a stop at a point where the model is whole and can be saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from continual_jax.devices import highest, num_hosts

_received: list[int] = []


class Interrupted(BaseException):
    """A stop signal arrived."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


def stop_if_asked() -> None:
    """Raises `Interrupted` if a signal is pending. Call it only where no state is half changed.

    Joined hosts must all stop at the same step, so they wait for `stop_together`.
    """
    if _received and num_hosts() == 1:
        stop_together()


def stop_together() -> None:
    """Raises `Interrupted` on every host if any has a signal pending."""
    if number := int(highest(max(_received, default=0))):
        _received.clear()
        raise Interrupted(number)


@contextlib.contextmanager
def deferred_signals() -> Iterator[None]:
    """Holds the stop signals back until `stop_if_asked`. Only the main thread can receive them."""
    numbers = [signal.SIGINT, signal.SIGTERM] if threading.current_thread() is threading.main_thread() else []
    previous = {
        number: signal.signal(number, lambda number, _: _received.append(number)) for number in numbers
    }
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        _received.clear()
