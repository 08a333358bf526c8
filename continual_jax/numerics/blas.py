"""OpenBLAS's threads spin for a while after each call, on the cores that XLA and Python need."""

import contextlib
import functools
import threading
from collections.abc import Iterator

import scipy.linalg  # noqa: F401  It loads the BLAS that JAX uses, which the controller must find.
import threadpoolctl

# From this side on, a matrix takes long enough to factorise that the threads pay.
_LARGE = 1536
_LOCK = threading.Lock()
_LIMITS: list = []
_controller = functools.cache(threadpoolctl.ThreadpoolController)


@contextlib.contextmanager
def one_blas_thread(side: int = 0) -> Iterator[None]:
    """Limits the whole process meanwhile, unless the matrices' `side` is large. Work must end within it."""
    if side >= _LARGE:
        yield
        return
    with _LOCK:
        _LIMITS.append(_controller().limit(limits=1, user_api="blas"))
    try:
        yield
    finally:
        # Threads may leave in any order, and the last must restore what the first found.
        with _LOCK:
            _LIMITS.pop().restore_original_limits()
