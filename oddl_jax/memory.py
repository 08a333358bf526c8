"""The memory buffer. Its shapes never change, so the steps that use it compile once."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from continual_jax.numerics import Array


class Memory(NamedTuple):
    """The first `size` rows are in use, oldest first."""

    x: Array
    y: Array
    size: Array

    @property
    def used(self) -> jax.Array:
        return jnp.arange(len(self.y)) < self.size


def empty_memory(capacity: int, dimension: int) -> Memory:
    return Memory(jnp.zeros((capacity, dimension), jnp.float32), jnp.zeros(capacity, jnp.int32), jnp.int32(0))


@functools.partial(jax.jit, donate_argnums=0)
def append(memory: Memory, x: Array, y: Array, count: int) -> Memory:
    """Adds the first `count` rows of `x` and `y`. The caller makes sure that they fit."""
    rows = memory.size + jnp.arange(len(y))
    x, y = (jnp.asarray(old).at[rows].set(new, mode="drop") for old, new in [(memory.x, x), (memory.y, y)])
    return Memory(x, y, memory.size + count)


@functools.partial(jax.jit, donate_argnums=0)
def remove(memory: Memory, leaving: Array) -> Memory:
    """Drops the rows where `leaving` is true and closes the gaps. Nothing of them stays behind."""
    staying = memory.used & ~leaving
    order = jnp.argsort(~staying, stable=True)
    kept = staying[order]
    return Memory(
        jnp.where(kept[:, None], memory.x[order], 0),
        jnp.where(kept, memory.y[order], 0),
        staying.sum(dtype=jnp.int32),
    )


def sample(memory: Memory, key: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Draws `count` used rows, with replacement."""
    rows = jax.random.randint(key, (count,), 0, memory.size)
    return jnp.take(memory.x, rows, 0, mode="clip"), jnp.take(memory.y, rows, mode="clip")
