"""Linear algebra in full float32 on every device."""

import jax
import jax.numpy as jnp

from continual_jax.numerics import Array


def matmul(a: Array, b: Array) -> jax.Array:
    """`a @ b` in full float32. Accelerators otherwise round the inputs, which ruins distances."""
    return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)


def dot_products(a: Array, b: Array) -> jax.Array:
    """`matmul(a, b.T)`, in a form that XLA runs without copying `b`."""
    return jnp.einsum("ad,bd->ab", a, b, precision=jax.lax.Precision.HIGHEST)


def squared_distances(a: Array, b: Array) -> jax.Array:
    """`[A,d]`, `[B,d]` -> `[A,B]`. Centre the inputs first: the expansion cancels far from the origin."""
    return jnp.maximum((a * a).sum(-1)[:, None] + (b * b).sum(-1) - 2 * dot_products(a, b), 0)
