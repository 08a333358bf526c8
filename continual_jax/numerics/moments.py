"""Running second moments, kept on the device."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.numerics import Array
from continual_jax.numerics.batching import joined, padded_batches
from continual_jax.numerics.linalg import dot_products

_LEAST_PANEL, _MAX_PANELS = 384, 6
_BATCH = 1024


@functools.partial(jax.jit, donate_argnums=0)
def _add_outer_products(total: jax.Array, rows: jax.Array) -> jax.Array:
    # Forming only the blocks on and below the diagonal saves nearly half of the work.
    width = max(_LEAST_PANEL, -(-len(total) // _MAX_PANELS))
    spans = [slice(start, start + width) for start in range(0, len(total), width)]
    panels = [jax.lax.optimization_barrier(rows[:, span].T) for span in spans]
    for i, j in zip(*np.tril_indices(len(spans)), strict=True):
        total = total.at[spans[i], spans[j]].add(dot_products(panels[i], panels[j]))
    return total


def add_outer_products(total: Array, blocks: Sequence[np.ndarray]) -> jax.Array:
    """`total + rows.T @ rows` for the rows of all the blocks, valid in the lower triangle only."""
    result, ends = jnp.array(total), np.cumsum([len(block) for block in blocks])
    # Joining all the blocks first would double the memory that a large task takes.
    for start in range(0, ends[-1], _BATCH):
        pieces = [
            block[max(start - end + len(block), 0) : max(start + _BATCH - end + len(block), 0)]
            for block, end in zip(blocks, ends, strict=True)
        ]
        rows = joined([piece for piece in pieces if len(piece)])
        result = _add_outer_products(result, next(padded_batches(rows, _BATCH, smallest=256))[0])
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
