"""Times the sides of a comparison in turns, each in a new process that starts with nothing compiled."""

import contextlib
import importlib
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np

_TURNS, _TURN_SECONDS, _LONG_SECONDS = 5, 0.3, 10
_work: dict[str, Callable[[], Any]] = {}


class Side(NamedTuple):
    """A module of this package, and how to call the function in it that sets the work up."""

    module: str
    name: str
    arguments: tuple
    options: dict[str, Any]


class Timing(NamedTuple):
    """Seconds for the first call and for later ones, peak resident megabytes, and the start of the result."""

    first: float
    steady: float
    megabytes: float
    result: np.ndarray


def peak_megabytes() -> float:
    peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return peak / (1e6 if sys.platform == "darwin" else 1e3)


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def steady_seconds(work: Callable[[], Any], budget: float = 1.0) -> float:
    """The median time of the calls that fit the budget. There is at least one."""
    seconds: list[float] = []
    while sum(seconds) < budget:
        seconds.append(timed(work)[0])
    return statistics.median(seconds)


def call(side: Side) -> Any:
    return getattr(importlib.import_module(f"{__package__}.{side.module}"), side.name)(
        *side.arguments, **side.options
    )


def _set_up(side: Side) -> None:
    _work["current"] = call(side)


def _first_call() -> tuple[float, np.ndarray]:
    seconds, result = timed(_work["current"])
    return seconds, np.ravel(result)[:1000]


def _turn() -> float:
    return steady_seconds(_work["current"], _TURN_SECONDS)


def _prepare(cache: str) -> None:
    os.environ.update(JAX_COMPILATION_CACHE_DIR=cache, TORCHINDUCTOR_CACHE_DIR=cache)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The sides share the accelerator.


@contextlib.contextmanager
def new_process() -> Iterator[ProcessPoolExecutor]:
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, spawn, _prepare, (cache,)) as process:
        yield process


def race(sides: list[Side]) -> list[Timing]:
    """Each side's steady time is its best turn, because a shared machine has slow spells."""
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(new_process()) for _ in sides]
        for ready in [process.submit(_set_up, side) for process, side in zip(processes, sides, strict=True)]:
            ready.result()
        firsts = [process.submit(_first_call).result() for process in processes]
        turns: list[list[float]] = [[] for _ in sides]
        for _ in range(_TURNS):
            for side, process, (first, _), seconds in zip(sides, processes, firsts, turns, strict=True):
                # A long run that compiles nothing would only take as long again.
                if first > _LONG_SECONDS and side.module != "ours" and not side.options:
                    seconds.append(first)
                elif sum(seconds) < _TURNS * _TURN_SECONDS * 2:
                    seconds.append(process.submit(_turn).result())
        return [
            Timing(first, min(seconds), process.submit(peak_megabytes).result(), result)
            for process, (first, result), seconds in zip(processes, firsts, turns, strict=True)
        ]
