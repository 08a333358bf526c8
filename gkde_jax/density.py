"""The Gaussian kernel density estimate of Eq. 2 and 3, in log space and in tiles."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from continual_jax.devices import on_cpu
from continual_jax.numerics.batching import map_in_chunks
from continual_jax.numerics.linalg import dot_products, matmul

# Stands for log(0) inside the tiles, where an infinity would turn gradients into NaN.
_LOG_ZERO = -1e37
_MAX_TILE_ANCHORS = 2048
# A kernel that is this many bandwidths away is still far from underflow.
_SAFE_REACH = 12.0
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


class _Groups(NamedTuple):
    """Whitened anchors `[G,L,d]` about their groups' centres `[G,d]`, and `-|anchor|² / 2` as `[G,L]`."""

    anchors: jax.Array
    bias: jax.Array
    centres: jax.Array


class Kernels(NamedTuple):
    """Everything in a KDE that does not depend on the queries. A class is one or more groups of anchors."""

    groups: _Groups
    origin: jax.Array
    bandwidth: jax.Array
    log_normaliser: jax.Array
    present: jax.Array


@functools.partial(jax.jit, static_argnames="block_size")
def log_density(
    z: jax.Array, anchors: jax.Array, bandwidth: jax.Array, mask: jax.Array | None, block_size: int | None
) -> jax.Array:
    """`kde_log_density` without the checks."""
    dtype = jnp.result_type(*(jnp.promote_types(a.dtype, jnp.float32) for a in (z, anchors)))
    return evaluate_kernels(
        prepare_kernels(anchors.astype(dtype), bandwidth, mask, block_size), z, block_size
    )


def prepare_kernels(
    anchors: jax.Array, bandwidth: ArrayLike, mask: jax.Array | None, block_size: int | None = None
) -> Kernels:
    """The half of `log_density` that a frozen model does once."""
    d, bandwidth = anchors.shape[2], jnp.asarray(bandwidth, anchors.dtype)
    mask = jnp.ones(anchors.shape[:2], bool) if mask is None else mask.astype(bool)
    counts, longest = mask.sum(1), min(_MAX_TILE_ANCHORS, block_size or _MAX_TILE_ANCHORS)
    anchors, mask = (jax.lax.collapse(_split(a, 1, longest), 0, 2) for a in (anchors, mask))

    # Shifting before scaling keeps the digits of data far from the origin. Each group of anchors gets its
    # own centre, because classes may lie far apart.
    sizes, real = mask.sum(1, keepdims=True), mask[..., None]
    centres = jax.lax.stop_gradient(jnp.where(real, anchors, 0).sum(1) / jnp.maximum(sizes, 1))
    origin = centres[sizes.argmax()]
    anchors, log_determinant = _whiten(jnp.where(real, anchors - centres[:, None], 0), bandwidth)
    bias = jnp.where(mask, -0.5 * (anchors * anchors).sum(-1), _LOG_ZERO)
    groups = _Groups(anchors, bias, _whiten(jnp.where(sizes > 0, centres - origin, 0), bandwidth)[0])
    log_normaliser = jnp.log(jnp.maximum(counts, 1)) + log_determinant + d / 2 * math.log(2 * math.pi)
    return Kernels(groups, origin, bandwidth, log_normaliser, counts > 0)


def evaluate_kernels(
    kernels: Kernels, z: jax.Array, block_size: int | None = None, reach: float = math.inf
) -> jax.Array:
    """The other half: `[B,C]` log-densities. No query is over `reach` bandwidths from any anchor."""
    z = _whiten(z.astype(kernels.origin.dtype) - kernels.origin, kernels.bandwidth)[0]
    classes, (groups, length, d) = len(kernels.present), kernels.groups.anchors.shape
    # Tiles that fit a CPU's cache win there; accelerators want few, large ones.
    block_size = block_size or (1 << 21 if on_cpu() else 1 << 26)
    tiles = _split(z, 0, max(1, block_size // length))
    groups_per_tile = max(1, block_size // (8 if on_cpu() else 1) // (length * tiles.shape[1]))

    def tile_sums(tile: jax.Array) -> jax.Array:
        sums = _group_sums((groups_per_tile, reach <= _SAFE_REACH), tile, kernels.groups)
        return (sums if groups == classes else jax.nn.logsumexp(sums.reshape(classes, -1, len(tile)), 1)).T

    if len(z) * groups * d > _MAX_STORED_GRADIENT:
        tile_sums = jax.checkpoint(tile_sums)
    sums = tile_sums(tiles[0]) if len(tiles) == 1 else jax.lax.map(tile_sums, tiles).reshape(-1, classes)
    return jnp.where(kernels.present, sums[: len(z)] - kernels.log_normaliser, -jnp.inf)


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


def _one_group(nearby: bool, z: jax.Array, group: _Groups) -> tuple[jax.Array, jax.Array]:
    """One tile's log-sums, and their gradient in `z`: a softmax-weighted mean of anchors, less `z`."""
    anchors, bias, centre = group
    z = z - centre
    logits = dot_products(z, anchors) + bias
    half_norms = 0.5 * (z * z).sum(1)
    # Finding the peak takes two passes over the tile, and only guards against underflow.
    peak = jax.lax.stop_gradient(half_norms if nearby else logits.max(1))
    kernels = jnp.exp(logits - peak[:, None])
    total = kernels.sum(1)
    return jnp.log(total) + peak - half_norms, matmul(kernels, anchors) / total[:, None] - z


def _map_groups(plan: tuple[int, bool], z: jax.Array, groups: _Groups) -> tuple[jax.Array, jax.Array]:
    per_tile, nearby = plan
    one_group = jax.checkpoint(functools.partial(_one_group, nearby, z), prevent_cse=False)
    return map_in_chunks(one_group, groups, per_tile)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _group_sums(plan: tuple[int, bool], z: jax.Array, groups: _Groups) -> jax.Array:
    return _map_groups(plan, z, groups)[0]


@functools.partial(_group_sums.defjvp, symbolic_zeros=True)
def _group_sums_jvp(plan: tuple[int, bool], primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    z_dot, groups_dot = tangents
    if all(isinstance(t, SymbolicZero) for t in groups_dot):
        # Training moves only the queries. Their gradient is one more product in the forward pass.
        sums, slopes = _map_groups(plan, *primals)
        return sums, (slopes * z_dot).sum(-1)
    tangents = jax.tree.map(
        lambda x, t: jnp.zeros_like(x) if isinstance(t, SymbolicZero) else t, primals, tangents
    )
    return jax.jvp(lambda z, groups: _map_groups(plan, z, groups)[0], primals, tangents)
