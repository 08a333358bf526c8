"""The Gaussian kernel density estimate of Eq. 2 and 3, in log space and in tiles."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.typing import ArrayLike

from continual_jax.devices import on_cpu, with_auto_axes
from continual_jax.numerics.batching import map_in_chunks
from continual_jax.numerics.linalg import dot_products, matmul, whiten

#: Up to this many bandwidths, ε^(-1/4), distances from float32 products keep half their digits.
PRODUCT_REACH = 53
# Stands for log(0), where an infinity would turn gradients into NaN. It is 34 times short of overflow.
_LOG_ZERO = -1e37
# Longer classes are split into groups, which leaves room in a tile for a thousand queries.
_MAX_GROUP_ANCHORS = 2048
# Query-anchor pairs in a tile. A CPU wants one near its cache's size (8 MB); accelerators, few and large.
_CPU_PAIRS, _ACCELERATOR_PAIRS = 1 << 21, 1 << 26
# A CPU batches small groups only up to this fraction of a tile (1 MB), which a core's own cache holds.
_CPU_BATCH_DIVISOR = 8
# In bandwidths: exp(-12² / 2) = 5e-32 is still a normal float32.
_UNDERFLOW_REACH = 12.0
# Floats (128 MB) of per-group query gradients to keep for the backward pass. More are recomputed.
_MAX_STORED_GRADIENT = 1 << 25
# Terms up to this many times |z - a|² cost it only 4 bits. Spread-out data in many dimensions stays below.
_MAX_CANCELLATION = 16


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
    differentiable in `z`, `anchors` and `bandwidth`, and accumulates in at least float32. Distances come from
    matrix products, or from the slower differences `z - anchor` in tiles where the products would cancel.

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


class _Whitened(NamedTuple):
    """Whitened anchors `[G,L,d]` about their groups' centres, and `-|anchor|² / 2` as `[G,L]`."""

    anchors: jax.Array
    bias: jax.Array

    def whitened(self, scale: jax.Array) -> "_Whitened":
        return self


class _Raw(NamedTuple):
    """Anchors `[G,L,d]` as they were given, their mask `[G,L]`, and their groups' centres `[G,1,d]`."""

    anchors: jax.Array
    mask: jax.Array
    centres: jax.Array

    def whitened(self, scale: jax.Array) -> _Whitened:
        anchors = _rescale(jnp.where(self.mask[..., None], self.anchors - self.centres, 0), scale)
        return _Whitened(anchors, jnp.where(self.mask, -0.5 * (anchors * anchors).sum(-1), _LOG_ZERO))


class Kernels(NamedTuple):
    """Everything in a KDE that does not depend on the queries. A class is one or more groups of anchors."""

    #: A raw group is whitened when it is used, while it is in the cache.
    groups: _Raw | _Whitened
    centres: jax.Array  # [G,d], whitened, about the origin.
    origin: jax.Array  # [1,d]
    scale: jax.Array  # Standard deviations to divide by, or the matrix H^(-1/2) to multiply by.
    log_normaliser: jax.Array  # [C]
    present: jax.Array  # [C]

    def whitened(self) -> "Kernels":
        """For a frozen model whose queries stay within `PRODUCT_REACH` bandwidths of its anchors."""
        return self._replace(groups=self.groups.whitened(self.scale))


class _Plan(NamedTuple):
    """A tile's size in query-anchor pairs, and a bound on their distance in bandwidths."""

    block_size: int
    reach: float


@functools.partial(jax.jit, static_argnames="block_size")
def log_density(
    z: jax.Array, anchors: jax.Array, bandwidth: jax.Array, mask: jax.Array | None, block_size: int | None
) -> jax.Array:
    """`kde_log_density` without the checks."""
    dtype = jnp.result_type(*(jnp.promote_types(a.dtype, jnp.float32) for a in (z, anchors)))

    def run(z: jax.Array, anchors: jax.Array, bandwidth: jax.Array, mask: jax.Array | None) -> jax.Array:
        return evaluate_kernels(prepare_kernels(anchors, bandwidth, mask, block_size), z, block_size)

    return with_auto_axes(run, z)(z, anchors.astype(dtype), bandwidth, mask)


def prepare_kernels(
    anchors: jax.Array, bandwidth: ArrayLike, mask: jax.Array | None, block_size: int | None = None
) -> Kernels:
    """The half of `log_density` that a frozen model does once."""
    d, dtype = anchors.shape[2], anchors.dtype
    # Given a constant bandwidth, XLA would whiten the anchors twice under `vmap` and hold both copies.
    scale, log_determinant = _factorise(jax.lax.optimization_barrier(jnp.asarray(bandwidth, dtype)), d)
    mask = jnp.ones(anchors.shape[:2], bool) if mask is None else mask.astype(bool)
    counts, longest = mask.sum(1, dtype), min(_MAX_GROUP_ANCHORS, block_size or _MAX_GROUP_ANCHORS)
    anchors, mask = (jax.lax.collapse(_split(a, 1, longest), 0, 2) for a in (anchors, mask))

    # Shifting before scaling keeps the digits of data far from the origin. Each group of anchors gets its
    # own centre, because classes may lie far apart.
    sizes, real = mask.sum(1, dtype, keepdims=True), mask[..., None]
    centres = jax.lax.stop_gradient(jnp.where(real, anchors, 0).sum(1) / jnp.maximum(sizes, 1))
    origin = centres[sizes.argmax()][None]
    shifts = _rescale(jnp.where(sizes > 0, centres - origin, 0), scale)
    log_normaliser = jnp.log(jnp.maximum(counts, 1)) + log_determinant + d / 2 * math.log(2 * math.pi)
    return Kernels(_Raw(anchors, mask, centres[:, None]), shifts, origin, scale, log_normaliser, counts > 0)


def evaluate_kernels(
    kernels: Kernels, z: jax.Array, block_size: int | None = None, reach: float = math.inf
) -> jax.Array:
    """The other half: `[B,C]` log-densities. No query is over `reach` bandwidths from any anchor."""
    classes, (groups, length, d) = len(kernels.present), kernels.groups.anchors.shape
    plan = _Plan(block_size or (_CPU_PAIRS if on_cpu() else _ACCELERATOR_PAIRS), reach)
    tiles = _split(z.astype(kernels.origin.dtype), 0, plan.block_size // length)

    def tile_sums(tile: jax.Array) -> jax.Array:
        sums = _group_sums(plan, tile, kernels)
        return (sums if groups == classes else jax.nn.logsumexp(sums.reshape(classes, -1, len(tile)), 1)).T

    if len(z) * groups * d > _MAX_STORED_GRADIENT:
        tile_sums = jax.checkpoint(tile_sums)
    sums = tile_sums(tiles[0]) if len(tiles) == 1 else jax.lax.map(tile_sums, tiles).reshape(-1, classes)
    return jnp.where(kernels.present[None], sums[: len(z)] - kernels.log_normaliser[None], -jnp.inf)


def _factorise(bandwidth: jax.Array, d: int) -> tuple[jax.Array, jax.Array]:
    """Returns `Kernels.scale` and `log |H|^(1/2)`."""
    if bandwidth.ndim < 2:
        return bandwidth, jnp.broadcast_to(jnp.log(bandwidth), d).sum()
    factor = jnp.linalg.cholesky(bandwidth)
    return whiten(jnp.eye(d, dtype=factor.dtype), factor), jnp.log(jnp.diag(factor)).sum()


def _rescale(x: jax.Array, scale: jax.Array) -> jax.Array:
    return matmul(x, scale) if scale.ndim == 2 else x * jnp.broadcast_to(1 / scale, x.shape)


def _split(x: jax.Array, axis: int, limit: int) -> jax.Array:
    """Splits `axis` into equal pieces of at most `max(limit, 1)`, padding it with zeros."""
    pieces = max(1, -(-x.shape[axis] // max(1, limit)))
    length = max(1, -(-x.shape[axis] // pieces))
    padding = [(0, pieces * length - n if i == axis else 0) for i, n in enumerate(x.shape)]
    return jnp.pad(x, padding).reshape(*x.shape[:axis], pieces, length, *x.shape[axis + 1 :])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _group_sums(plan: _Plan, z: jax.Array, kernels: Kernels) -> jax.Array:
    return _sums_and_slopes(plan, z, kernels)[0]


@functools.partial(_group_sums.defjvp, symbolic_zeros=True)
def _group_sums_jvp(plan: _Plan, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    (z, kernels), (z_dot, kernels_dot) = primals, tangents
    if all(isinstance(t, SymbolicZero) for t in jax.tree.leaves(kernels_dot)):
        # Training moves only the queries. Their gradient is one more product in the forward pass.
        sums, slopes = _sums_and_slopes(plan, z, kernels)
        return sums, (slopes * _rescale(z_dot, kernels.scale)[None]).sum(-1)
    tangents = jax.tree.map(
        lambda x, t: zero_from_primal(x) if isinstance(t, SymbolicZero) else t, primals, tangents
    )
    return jax.jvp(lambda z, kernels: _sums_and_slopes(plan, z, kernels)[0], primals, tangents)


def _sums_and_slopes(plan: _Plan, z: jax.Array, kernels: Kernels) -> tuple[jax.Array, jax.Array]:
    """`log Σ_a exp(-|z - a|² / 2)` as `[G,B]`, and its gradient in the whitened `z` as `[G,B,d]`."""
    whitened, groups = _rescale(z - kernels.origin, kernels.scale), kernels.groups

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def one_group(pair: tuple) -> tuple[jax.Array, jax.Array]:
        group, centre = pair[0].whitened(kernels.scale), pair[1]
        return _from_products(plan.reach <= _UNDERFLOW_REACH, whitened - centre[None], group)

    batch = plan.block_size // (_CPU_BATCH_DIVISOR if on_cpu() else 1) // (len(z) * groups.anchors.shape[1])
    sums, slopes = map_in_chunks(one_group, (groups, kernels.centres), batch)
    if isinstance(groups, _Whitened):
        return sums, slopes

    # Rounding costs ε times the largest term. Below ε^(-1/2), half the digits stay.
    harmless = float(jnp.finfo(z.dtype).eps) ** -0.5
    # The error in |z - a|² is about ε (|z - centre|² + |z - origin| |z - a|) for the nearest anchors.
    squared_gaps = jnp.maximum(-2 * sums, 1)
    product_terms = jnp.square(whitened[None] - kernels.centres[:, None]).sum(-1)
    shift_terms = jnp.linalg.norm(whitened, axis=1)[None] * jnp.sqrt(squared_gaps)
    accurate = product_terms + shift_terms < harmless + _MAX_CANCELLATION * squared_gaps

    def mend(sums: jax.Array, slopes: jax.Array) -> tuple[jax.Array, jax.Array]:
        # Accurate entries stay: far from a group, the products tell its anchors apart better.
        new_sums, new_slopes = _from_differences(z, groups, kernels.scale)
        return jnp.where(accurate, sums, new_sums), jnp.where(accurate[..., None], slopes, new_slopes)

    # Without the checkpoint, the backward pass would keep the unused branch's residuals for every tile.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def mend_if_needed(*results: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.lax.cond(_any_across_vmap(~accurate), mend, lambda *same: same, *results)

    return mend_if_needed(sums, slopes)


def _from_products(nearby: bool, z: jax.Array, group: _Whitened) -> tuple[jax.Array, jax.Array]:
    """One group's sums and slopes, from `|z - a|² = |z|² + |a|² - 2 z·a`."""
    anchors, bias = group
    products, half_norms = dot_products(z, anchors), 0.5 * (z * z).sum(1)
    # Finding the peak takes two passes over the tile, and only guards against underflow.
    peak = jax.lax.stop_gradient(half_norms)
    if not nearby:
        # The anchors are centred, so the nearest is within a squared distance of |z|² + mean |a|².
        # With no anchors that is NaN, which counts as far.
        far = ~(peak - bias.mean(where=bias > _LOG_ZERO) <= _UNDERFLOW_REACH**2 / 2)
        operands = jax.lax.stop_gradient((products, bias[None], peak))
        peak = jax.lax.cond(_any_across_vmap(far), lambda p, b, _: (p + b).max(1), lambda *a: a[2], *operands)
    weights = jnp.exp(products + bias[None] - peak[:, None])
    total = weights.sum(1)
    return jnp.log(total) + peak - half_norms, matmul(weights, anchors) / total[:, None] - z


def _from_differences(z: jax.Array, groups: _Raw, scale: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Every group's sums and slopes by an online softmax, from `a - z` taken before any shift or scaling.

    A step takes one anchor of each group, so its arrays are no larger than the slopes, even under `vmap`.
    """

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def add_anchor(state: tuple, step: list) -> tuple[tuple, None]:
        (peak, total, moment), (anchors, real) = state, step
        gaps = _rescale(jnp.where(real[:, None, None], anchors[:, None] - z[None], 0), scale)
        logits = jnp.where(real[:, None], -0.5 * (gaps * gaps).sum(-1), -jnp.inf)
        new_peak = jax.lax.stop_gradient(jnp.maximum(peak, logits))
        decay, weights = jnp.exp(peak - new_peak), jnp.exp(logits - new_peak)
        moment = decay[..., None] * moment + weights[..., None] * gaps
        return (new_peak, decay * total + weights, moment), None

    # With √L runs of √L steps, the backward pass keeps 2√L peaks for each query and group, not L.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def add_run(state: tuple, index: jax.Array) -> tuple[tuple, None]:
        return jax.lax.scan(add_anchor, state, [x[:, index].swapaxes(0, 1) for x in runs])

    anchors, real = groups.anchors, groups.mask
    runs = [_split(x, 1, math.isqrt(x.shape[1])) for x in (anchors, real)]
    moment = jnp.zeros_like(anchors[:, :1] - z[None])
    start = jnp.full_like(moment[..., 0], _LOG_ZERO), jnp.ones_like(moment[..., 0]), moment
    peak, total, moment = jax.lax.scan(add_run, start, jnp.arange(runs[0].shape[1]))[0]
    return jnp.log(total) + peak, moment / total[..., None]


@custom_vmap
def _any_across_vmap(x: jax.Array) -> jax.Array:
    """`x.any()`, over mapped axes too: a `cond` on a mapped value would run both of its branches."""
    return x.any()


_any_across_vmap.def_vmap(lambda size, mapped, x: (_any_across_vmap(x), False))
