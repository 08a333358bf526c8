"""Which samples leave a full memory (Eq. 19, 20)."""

import functools

import jax
import jax.numpy as jnp

from oddl_jax.memory import Memory


def diversity_scores(memory_losses: jax.Array, generated_losses: jax.Array, frozen: jax.Array) -> jax.Array:
    """Eq. 19: the mean over components of |loss on a stored sample - loss on a generated one|.

    Args:
      memory_losses: `[K,M]`, the loss between component k and the evaluator on each stored sample.
      generated_losses: `[K,G]`, the same on k's own samples. They are reused in turn if G < M.
      frozen: `[K]`, true for the slots that hold a component.
    """
    if not len(memory_losses) == len(generated_losses) == len(frozen):
        raise ValueError("both losses and `frozen` must have one row a component")
    partners = generated_losses[:, jnp.arange(memory_losses.shape[1]) % generated_losses.shape[1]]
    return jnp.where(frozen[:, None], jnp.abs(memory_losses - partners), 0).sum(0) / jnp.maximum(
        frozen.sum(), 1
    )


@functools.partial(jax.jit, static_argnames="rule")
def select_leaving(memory: Memory, diversity: jax.Array, key: jax.Array, count: int, rule: str) -> jax.Array:
    """A mask of the `count` samples that leave.

    `diverse` drops the lowest scores (Eq. 20), with ties broken at random. `balanced` does so within each
    class, and always takes from the class that is then largest, so that no class is squeezed out.
    """
    rows = jnp.arange(len(memory.y))
    if rule == "oldest":
        return memory.used & (rows < count)
    priority = jax.random.permutation(key, rows)
    if rule in ("diverse", "balanced"):
        priority = _ranks(jnp.lexsort((priority, diversity)))
    if rule == "balanced":
        labels = jnp.where(memory.used, memory.y, -1)
        order = jnp.lexsort((priority, labels))
        remaining = (jnp.searchsorted(labels[order], labels[order], side="right") - rows)[_ranks(order)]
        priority = _ranks(jnp.lexsort((priority, -remaining)))
    return memory.used & (_ranks(jnp.lexsort((priority, ~memory.used))) < count)


def _ranks(order: jax.Array) -> jax.Array:
    return jnp.zeros_like(order).at[order].set(jnp.arange(len(order)))
