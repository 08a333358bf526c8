"""Frozen models as one stacked pytree with spare slots, so that adding a model rarely changes a shape."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.numerics import PyTree


def stack_trees(trees: Sequence[PyTree], slots: int) -> PyTree:
    """Stacks like trees along a new leading axis of length `slots`. Spare slots hold zeros."""

    def stack(*leaves: np.ndarray) -> np.ndarray:
        return np.stack([*leaves, *[np.zeros_like(leaves[0])] * (slots - len(leaves))])

    return jax.tree.map(stack, *trees)


def map_stack(function: Callable[[PyTree], PyTree], stack: PyTree, size: int | jax.Array) -> PyTree:
    """Maps `function` over the first `size` slots. `size` may be traced.

    The cost follows `size`, not the number of slots. Results past `size` are zeros.
    """

    def run(slot: int | jax.Array) -> PyTree:
        return function(jax.tree.map(lambda leaf: jax.lax.dynamic_index_in_dim(leaf, slot, 0, False), stack))

    def step(slot: jax.Array, results: PyTree) -> PyTree:
        return jax.tree.map(lambda old, new: old.at[slot].set(new), results, run(slot))

    slots = len(jax.tree.leaves(stack)[0])
    empty = jax.tree.map(
        lambda result: jnp.zeros((slots, *result.shape), result.dtype), jax.eval_shape(run, 0)
    )
    return jax.lax.fori_loop(0, size, step, empty)
