"""The Gaussian kernel density estimate of Eq. 2 and 3, in log space and in tiles."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from continual_jax.arrays import matmul

# Stands for log(0) inside the tiles, where an infinity would turn gradients into NaN.
_LOG_ZERO = -1e37
_MAX_TILE_ANCHORS = 2048
_MAX_STORED_GRADIENT = 1 << 25


def kde_log_density(
    z: ArrayLike,
    anchors: ArrayLike,
    bandwidth: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    block_size: int | None = None,
) -> jax.Array:
    """The log-density of each query under each class's Gaussian KDE (Eq. 2, 3).

    `log k_c(z) = log mean_i Normal(z; anchors[c, i], H)`, with the normalising constant. The work is
    jitted and tiled: no queries × anchors array is held, in the forward or the backward pass. It is
    differentiable in `z`, `anchors` and `bandwidth`, and accumulates in at least float32.

    Args:
      z: `[B,d]` queries.
      anchors: `[C,N,d]` kernel centres.
      bandwidth: a scalar or `[d]` standard deviation, or the `[d,d]` covariance matrix H.
      mask: `[C,N]`, true for the anchors that count. The others may hold anything, even NaN.
      block_size: the number of query-anchor pairs in a tile. It changes speed and memory only.

    Returns:
      `[B,C]` log-densities. A class with no anchors gets `-inf` and a zero gradient.

    Raises:
      ValueError: if the shapes disagree, or the bandwidth is not positive (definite). A bandwidth that
        is being traced cannot be checked, and gives NaN.

    Example:
      >>> round(float(kde_log_density(jnp.zeros((1, 1)), jnp.zeros((1, 1, 1)), 1.0)[0, 0]), 4)
      -0.9189
    """
    check_kde_arguments(z, anchors, bandwidth, mask, block_size)
    return log_density(z, anchors, bandwidth, mask, block_size)


def check_kde_arguments(
    z: ArrayLike, anchors: ArrayLike, bandwidth: ArrayLike, mask: ArrayLike | None, block_size: int | None
) -> None:
    """Raises a `ValueError` for whatever can be seen to be wrong before tracing."""
    queries, kernels = np.shape(z), np.shape(anchors)
    if len(queries) != 2 or len(kernels) != 3 or queries[1] != kernels[2] or 0 in kernels:
        raise ValueError(f"expected z [B,d] and non-empty anchors [C,N,d], got {queries} and {kernels}")
    if mask is not None and np.shape(mask) != kernels[:2]:
        raise ValueError(f"expected a mask of shape {kernels[:2]}, got {np.shape(mask)}")
    if block_size is not None and block_size < 1:
        raise ValueError(f"block_size must be positive, got {block_size}")
    d = queries[1]
    if np.shape(bandwidth) not in [(), (d,), (d, d)]:
        raise ValueError(f"expected a scalar, [{d}] or [{d},{d}] bandwidth, got {np.shape(bandwidth)}")
    if isinstance(bandwidth, jax.core.Tracer):
        return
    h = np.asarray(bandwidth, np.float64)
    if not np.isfinite(h).all() or (np.diag(h) if h.ndim == 2 else h).min() <= 0:
        raise ValueError("the bandwidth must be positive and finite")
    if h.ndim == 2:
        correlation = h / np.sqrt(np.outer(np.diag(h), np.diag(h)))
        if not np.allclose(correlation, correlation.T, atol=1e-2) or np.linalg.eigvalsh(correlation)[0] <= 0:
            raise ValueError("a bandwidth matrix must be symmetric and positive definite")


@functools.partial(jax.jit, static_argnames="block_size")
def log_density(
    z: jax.Array, anchors: jax.Array, bandwidth: jax.Array, mask: jax.Array | None, block_size: int | None
) -> jax.Array:
    """`kde_log_density` without the checks."""
    dtype = jnp.result_type(*(jnp.promote_types(a.dtype, jnp.float32) for a in (z, anchors)))
    z, anchors, bandwidth = (jnp.asarray(a, dtype) for a in (z, anchors, bandwidth))
    mask = jnp.ones(anchors.shape[:2], bool) if mask is None else mask.astype(bool)
    counts = mask.sum(1)

    # Shifting to a real anchor before scaling keeps the digits of data far from the origin.
    origin = anchors.reshape(-1, z.shape[1])[mask.argmax()]
    origin = jax.lax.stop_gradient(jnp.where(mask.any(), origin, 0))
    z, log_determinant = _whiten(z - origin, bandwidth)
    anchors, _ = _whiten(jnp.where(mask[..., None], anchors - origin, 0), bandwidth)

    # Tiles that fit a CPU's cache win there; accelerators want few, large ones.
    block_size = block_size or (1 << 18 if jax.default_backend() == "cpu" else 1 << 25)
    constant = jnp.log(jnp.maximum(counts, 1)) + log_determinant + z.shape[1] / 2 * math.log(2 * math.pi)
    return jnp.where(counts > 0, _log_kernel_sums(z, anchors, mask, block_size) - constant, -jnp.inf)


def _whiten(x: jax.Array, bandwidth: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns `H^(-1/2) x` and `log |H|^(1/2)`."""
    if bandwidth.ndim < 2:
        return x / bandwidth, jnp.broadcast_to(jnp.log(bandwidth), x.shape[-1:]).sum()
    factor = jnp.linalg.cholesky(bandwidth)
    rows = jax.scipy.linalg.solve_triangular(factor, x.reshape(-1, x.shape[-1]).T, lower=True).T
    return rows.reshape(x.shape), jnp.log(jnp.diag(factor)).sum()


def _split(x: jax.Array, axis: int, limit: int) -> jax.Array:
    """Splits `axis` into equal pieces of at most `limit`, padding it with zeros."""
    pieces = max(1, -(-x.shape[axis] // limit))
    length = max(1, -(-x.shape[axis] // pieces))
    padding = [(0, pieces * length - n if i == axis else 0) for i, n in enumerate(x.shape)]
    return jnp.pad(x, padding).reshape(*x.shape[:axis], pieces, length, *x.shape[axis + 1 :])


def _log_kernel_sums(z: jax.Array, anchors: jax.Array, mask: jax.Array, block_size: int) -> jax.Array:
    """`log Σ_i exp(-|z - anchors[c, i]|² / 2)` as `[B,C]`."""
    classes, _, d = anchors.shape
    anchors, mask = (_split(a, 1, min(_MAX_TILE_ANCHORS, block_size)) for a in (anchors, mask))
    anchors, mask = anchors.reshape(-1, *anchors.shape[2:]), mask.reshape(-1, mask.shape[2])
    groups, length = mask.shape

    # Each group of anchors gets its own centre, because classes may lie far apart.
    centres = jax.lax.stop_gradient(anchors.sum(1) / jnp.maximum(mask.sum(1), 1)[:, None])
    anchors = jnp.where(mask[..., None], anchors - centres[:, None], 0)
    bias = jnp.where(mask, -0.5 * (anchors * anchors).sum(-1), _LOG_ZERO)

    tiles = _split(z, 0, block_size // length)
    groups_per_tile = max(1, block_size // (length * tiles.shape[1]))

    def tile_sums(tile: jax.Array) -> jax.Array:
        sums = _group_sums(groups_per_tile, tile, (anchors, bias, centres))
        return jax.nn.logsumexp(sums.reshape(classes, groups // classes, -1), axis=1).T

    if len(z) * groups * d > _MAX_STORED_GRADIENT:
        tile_sums = jax.checkpoint(tile_sums)
    return jax.lax.map(tile_sums, tiles).reshape(-1, classes)[: len(z)]


_Groups = tuple[jax.Array, jax.Array, jax.Array]


def _one_group(z: jax.Array, group: _Groups) -> tuple[jax.Array, jax.Array]:
    """One tile's log-sums, and their gradient in `z`: a softmax-weighted mean of anchors, less `z`."""
    anchors, bias, centre = group
    z = z - centre
    logits = matmul(z, anchors.T) + bias
    peak = jax.lax.stop_gradient(logits.max(1))
    kernels = jnp.exp(logits - peak[:, None])
    total = kernels.sum(1)
    return jnp.log(total) + peak - 0.5 * (z * z).sum(1), matmul(kernels, anchors) / total[:, None] - z


def _map_groups(per_tile: int, z: jax.Array, groups: _Groups) -> tuple[jax.Array, jax.Array]:
    one_group = jax.checkpoint(functools.partial(_one_group, z), prevent_cse=False)
    return jax.lax.map(one_group, groups, batch_size=per_tile if per_tile > 1 else None)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _group_sums(per_tile: int, z: jax.Array, groups: _Groups) -> jax.Array:
    return _map_groups(per_tile, z, groups)[0]


@functools.partial(_group_sums.defjvp, symbolic_zeros=True)
def _group_sums_jvp(per_tile: int, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    z_dot, groups_dot = tangents
    if all(isinstance(t, SymbolicZero) for t in groups_dot):
        # Training moves only the queries. Their gradient is one more product in the forward pass.
        sums, slopes = _map_groups(per_tile, *primals)
        return sums, (slopes * z_dot).sum(-1)
    tangents = jax.tree.map(
        lambda x, t: jnp.zeros_like(x) if isinstance(t, SymbolicZero) else t, primals, tangents
    )
    return jax.jvp(lambda z, groups: _map_groups(per_tile, z, groups)[0], primals, tangents)
