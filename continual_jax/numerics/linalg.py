"""Linear algebra in full float32 on every device."""

from typing import Any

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
    # Fused with its neighbours, a product runs at half speed on a CPU.
    products = jax.lax.optimization_barrier(dot_products(*jax.lax.optimization_barrier((a, b))))
    return jnp.maximum((a * a).sum(-1)[:, None] + (b * b).sum(-1) - 2 * products, 0)


def whiten(x: Array, factor: Array) -> jax.Array:
    """`L⁻¹ x` for each `[...,d]` row: with `H = L Lᵀ`, Mahalanobis distances become Euclidean ones."""
    return jax.scipy.linalg.solve_triangular(factor, x.reshape(-1, len(factor)).T, lower=True).T.reshape(
        x.shape
    )


def unit_rows(x: Any) -> Any:
    """Scales each row to length 1. A row of zeros stays as it is."""
    return x / ((x**2).sum(1, keepdims=True) + 1e-37) ** 0.5


def row_argmin(x: jax.Array) -> jax.Array:
    """`x.argmin(1)` as two `min`s, which XLA runs several times faster on a CPU."""
    places = jnp.arange(x.shape[1], dtype=jnp.float32)
    return jnp.where(x == x.min(1, keepdims=True), places, places[-1]).min(1).astype(jnp.int32)


def cholesky(lower: jax.Array) -> jax.Array:
    """The Cholesky factor of a matrix, of which only the lower triangle is read."""
    return jax.lax.linalg.cholesky(lower, symmetrize_input=False)


@jax.jit
def ridge_solve(lower: jax.Array, right: Array, ridge: float) -> jax.Array:
    """Solves `(A + ridge × mean(diag A) × I) w = right`, given the lower triangle of A."""
    unit = jnp.trace(lower) / len(lower)
    matrix = lower + ridge * jnp.where(unit > 0, unit, 1) * jnp.eye(len(lower), dtype=lower.dtype)
    return jax.scipy.linalg.cho_solve((cholesky(matrix), True), right)
