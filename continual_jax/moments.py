"""Running second moments, kept on the device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.arrays import Array, matmul, padded_batches

_PANEL = 768


@functools.partial(jax.jit, donate_argnums=0)
def _add_outer_products(total: jax.Array, rows: jax.Array) -> jax.Array:
    # Forming only the panels on and below the diagonal saves nearly half of the work.
    for start in range(0, rows.shape[1], _PANEL):
        stop = start + _PANEL
        total = total.at[start:stop, :stop].add(matmul(rows[:, start:stop].T, rows[:, :stop]))
    return total


def add_outer_products(total: Array, rows: np.ndarray) -> jax.Array:
    """`total + rows.T @ rows`, valid in the lower triangle only."""
    result = jnp.array(total)
    for batch, _ in padded_batches(rows, 2048, smallest=32):
        result = _add_outer_products(result, batch)
    return result


@jax.jit
def ridge_solve(lower: jax.Array, right: Array, ridge: float) -> jax.Array:
    """Solves `(A + ridge × mean(diag A) × I) w = right`, given the lower triangle of A."""
    unit = jnp.trace(lower) / len(lower)
    matrix = lower + ridge * jnp.where(unit > 0, unit, 1) * jnp.eye(len(lower), dtype=lower.dtype)
    return jax.scipy.linalg.cho_solve((jax.lax.linalg.cholesky(matrix, symmetrize_input=False), True), right)


def scatter_rows(x: np.ndarray, mean: np.ndarray, count: float) -> np.ndarray:
    """Rows whose outer products are what `x` adds to the scatter of `count` samples about their `mean`.

    This is Chan's update, with the shift between the two means spread over the rows. Only differences
    are squared, so nothing cancels.
    """
    own_mean = x.mean(0, dtype=np.float64)
    centre = own_mean - np.sqrt(count / (count + len(x))) * (own_mean - mean)
    return x - centre.astype(x.dtype)
