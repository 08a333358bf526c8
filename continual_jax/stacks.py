"""Frozen models as one stacked pytree with spare slots, so that adding a model rarely changes a shape."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.arrays import PyTree


def stack_trees(trees: Sequence[PyTree], slots: int) -> PyTree:
    """Stacks like trees on the device, along a new leading axis of length `slots`. Spare slots hold zeros."""

    def stack(*leaves: np.ndarray) -> jax.Array:
        return jax.device_put(np.stack([*leaves, *[np.zeros_like(leaves[0])] * (slots - len(leaves))]))

    return jax.tree.map(stack, *trees)


def map_stack(
    function: Callable[[PyTree], PyTree], stack: PyTree, size: int | jax.Array, chunk: int
) -> PyTree:
    """Vmaps `function` over the first `size` slots, `chunk` at a time. `size` may be traced.

    The cost follows `size`, not the number of slots. Results past `size` mean nothing.
    """
    slots = len(jax.tree.leaves(stack)[0])
    chunk = min(chunk, slots)

    def run(start: int | jax.Array) -> PyTree:
        return jax.vmap(function)(
            jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, start, chunk), stack)
        )

    def step(i: jax.Array, results: PyTree) -> PyTree:
        # Slicing and updating clamp alike, so a last chunk that overhangs just repeats some slots.
        return jax.tree.map(
            lambda r, new: jax.lax.dynamic_update_slice_in_dim(r, new, i * chunk, 0), results, run(i * chunk)
        )

    empty = jax.tree.map(lambda r: jnp.zeros((slots, *r.shape[1:]), r.dtype), jax.eval_shape(run, 0))
    return jax.lax.fori_loop(0, (size + chunk - 1) // chunk, step, empty)
