"""Frozen models as one stacked pytree with spare slots, so that adding a model rarely changes a shape."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from continual_jax.numerics import PyTree


@jax.jit
def set_slot(stack: PyTree, slot: int, tree: PyTree) -> PyTree:
    """The stack with `tree` in one slot. The other slots never leave the device."""
    return jax.tree.map(lambda old, new: old.at[slot].set(new), stack, tree)


def map_stack(function: Callable[[PyTree], PyTree], stack: PyTree, size: int | jax.Array) -> PyTree:
    """Maps `function` over the first `size` slots. `size` may be traced, unless gradients are needed.

    The cost follows `size`, not the number of slots. Results past `size` are zeros.
    """

    def run(slot: int | jax.Array) -> PyTree:
        return function(jax.tree.map(lambda leaf: jax.lax.dynamic_index_in_dim(leaf, slot, 0, False), stack))

    slots = len(jax.tree.leaves(stack)[0])
    empty = jax.tree.map(
        lambda result: jnp.zeros((slots, *result.shape), result.dtype), jax.eval_shape(run, 0)
    )
    return jax.lax.fori_loop(0, size, lambda slot, results: set_slot(results, slot, run(slot)), empty)
