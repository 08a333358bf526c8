"""The memory buffer. Its shapes never change, so the steps that use it compile once."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.numerics import Array


class Memory(NamedTuple):
    """The first `size` rows are in use, oldest first. Only the default has the later fields."""

    x: Array
    y: Array
    size: Any
    weights: Any = None
    owners: Any = None
    #: Whether the sample's label has had another meaning.
    disputed: Any = None

    @property
    def used(self) -> jax.Array:
        return jnp.arange(len(self.y)) < self.size

    @property
    def columns(self) -> "Memory":
        """The pytree of the arrays that have a row for each sample."""
        return self._replace(size=None)


def empty_memory(capacity: int, dimension: int, owned: bool = False) -> Memory:
    extras = [np.zeros(capacity, dtype) for dtype in (np.float32, np.int32, bool) if owned]
    return Memory(
        np.zeros((capacity, dimension), np.float32), np.zeros(capacity, np.int32), np.int32(0), *extras
    )


@functools.partial(jax.jit, donate_argnums=0)
def append(memory: Memory, rows: Memory, taken: Array) -> Memory:
    """Adds the `rows` that are `taken`. The caller makes sure that they fit."""
    places = jnp.where(taken, memory.size + taken.cumsum() - 1, len(memory.y))
    columns = jax.tree.map(
        lambda old, new: old.at[places].set(new, mode="drop"), memory.columns, rows.columns
    )
    return columns._replace(size=memory.size + taken.sum(dtype=jnp.int32))


@functools.partial(jax.jit, donate_argnums=0)
def remove(memory: Memory, leaving: Array) -> Memory:
    """Drops the rows where `leaving` is true and closes the gaps. Nothing of them stays behind."""
    return append(jax.tree.map(jnp.zeros_like, memory), memory, memory.used & ~leaving)


def room(memory: Memory, samples_seen: Any, round_size: int) -> Any:
    """How many more samples come before the next test, which is after the last whole round that fits."""
    free = len(memory.y) - memory.size
    return free - (samples_seen + free) % round_size


def sample(memory: Memory, key: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Draws `count` used rows, with replacement."""
    rows = jax.random.randint(key, (count,), 0, memory.size)
    return jnp.take(memory.x, rows, 0, mode="clip"), jnp.take(memory.y, rows, mode="clip")
