"""`jit` for programs of many small operations, which take a CPU far longer to compile than to run."""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.extend.core

from continual_jax.devices import on_cpu

# Less optimisation costs little at run time, most of which goes to library products.
_OPTIONS = {"xla_backend_optimization_level": 1}
# XLA splits a program 32 ways, and each part beyond one a core only adds work.
_OPTIONS["xla_cpu_parallel_codegen_split_count"] = min(os.cpu_count() or 1, 32)
if jax.__version_info__ < (0, 11):  # Its new emitters compile slowly. Later versions drop the option.
    _OPTIONS["xla_cpu_use_fusion_emitters"] = False

with jax.core.eval_context():
    _TOP_LEVEL = jax.extend.core.get_opaque_trace_state()


def quick_jit(function: Callable, **options: Any) -> Callable:
    """Like `jax.jit`, and just that within a transformation: only an outermost `jit` may have options."""
    plain, quick = jax.jit(function, **options), jax.jit(function, compiler_options=_OPTIONS, **options)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        outermost = jax.extend.core.get_opaque_trace_state() == _TOP_LEVEL
        return (quick if outermost and on_cpu() else plain)(*args, **kwargs)

    return call
