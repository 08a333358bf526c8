"""Two ways to make a class's anchors: drawing embeddings, as the paper does, or merging neighbours."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.numerics import Array
from continual_jax.numerics.batching import pad_rows
from continual_jax.numerics.linalg import squared_distances


class Anchors(NamedTuple):
    """One class's kernel centres `[N,d]`, and how many samples each stands for `[N]`."""

    points: np.ndarray
    counts: np.ndarray

    @property
    def mean(self) -> np.ndarray:
        return np.einsum("n,nd->d", self.counts / self.counts.sum(dtype=np.float64), self.points)


class Residuals(NamedTuple):
    """Random mixtures `[R,d]` of samples' offsets from their anchors, and the terms in each `[R]`."""

    sums: np.ndarray
    terms: np.ndarray


def mix_residuals(old: Residuals, offsets: np.ndarray, limit: int) -> Residuals:
    """Adds `offsets` to at most `limit` mixtures, so that anchor + residual never gives a sample back.

    A term is four offsets with weights of length 1. So `sums / sqrt(terms)` is distributed much like an
    offset, and its scatter is a part of the offsets' scatter.
    """
    rng, count = np.random.default_rng(int(old.terms.sum())), len(offsets) // 4
    weights = rng.standard_normal((count, 4, 1), np.float32)
    weights /= np.linalg.norm(weights, axis=1, keepdims=True)
    size = min(limit, max(1, int((old.terms > 0).sum()) + count))
    sums, terms = (pad_rows(a[:size], size).copy() for a in old)
    for rows, weight in zip(
        rng.permutation(len(offsets))[: 4 * count].reshape(count, 4), weights, strict=True
    ):
        emptiest = terms.argmin()
        sums[emptiest] += weight[:, 0] @ offsets[rows]
        terms[emptiest] += 1
    return Residuals(sums, terms)


def draw_anchor_rows(rng: np.random.Generator, labels: np.ndarray, num_classes: int, n: int) -> np.ndarray:
    """`[C,n]` rows of each class, drawn with replacement only from a class smaller than `n`."""
    members = (np.flatnonzero(labels == c) for c in range(num_classes))
    return np.stack([rng.choice(rows, n, replace=len(rows) < n) for rows in members])


def merge_anchors(anchors: Anchors, limit: int, scale: Array) -> tuple[Anchors, np.ndarray]:
    """Merges neighbours until at most `limit` anchors remain, and none is a lone sample.

    A merged anchor is the weighted mean of its parts, so the class's count and mean are kept exactly.
    A class of one sample is the only one whose anchor is a sample.

    Args:
      anchors: new samples enter as anchors with a count of 1.
      limit: the most anchors to keep.
      scale: `[d]`, multiplies the columns when distances are measured.

    Returns:
      The merged anchors, and for each of the given ones the index of the anchor that now holds it.
    """
    size = max(64, 1 << (len(anchors.counts) - 1).bit_length())
    padded = (pad_rows(a, size) for a in anchors)
    points, counts, target = jax.device_get(_merge(*padded, limit, scale))
    kept = counts > 0
    return Anchors(points[kept], counts[kept]), (kept.cumsum() - 1)[target[: len(anchors.counts)]]


@jax.jit
def _merge(points: jax.Array, counts: jax.Array, limit: int, scale: jax.Array) -> tuple[jax.Array, ...]:
    """Returns the merged points in place, with a count of 0 for those that were absorbed."""
    rows = jnp.arange(len(points))

    def unfinished(state: tuple[jax.Array, ...]) -> jax.Array:
        weights = state[0]
        alive = (weights > 0).sum()
        return (alive > 1) & ((alive > limit) | (weights == 1).any())

    def merge_lightest(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        # An anchor is a set of points, and `spread` sums the squared distances within each set.
        # `between[i, p]` sums those from set i to point p, so that a merge changes one row only.
        weights, spread, target, between = state
        # Taking the lightest anchor first keeps the sizes even. Its partner has the least Ward cost.
        i = jnp.where(weights > 0, weights, jnp.inf).argmin()
        across = jnp.zeros_like(weights).at[target].add(between[i] * counts)
        inner = spread / (2 * weights**2)
        cost = (across / (weights * weights[i]) - inner - inner[i]) * weights
        # With room to spare, lone samples prefer each other, which keeps more anchors.
        cost /= jnp.where((weights > 0).sum() > limit, weights + weights[i], 1)
        j = jnp.where((weights > 0) & (rows != i), cost, jnp.inf).argmin()
        return (
            jnp.where(rows == i, 0, jnp.where(rows == j, weights + weights[i], weights)),
            jnp.where(rows == j, spread + spread[i] + 2 * across, spread),
            jnp.where(target == i, j, target),
            between.at[j].add(jax.lax.optimization_barrier(between[i])),
        )

    offsets = (points - points[0]) * scale
    start: tuple[jax.Array, ...] = (
        counts,
        jnp.zeros_like(counts),
        rows,
        counts[:, None] * squared_distances(offsets, offsets),
    )
    weights, _, target, _ = jax.lax.while_loop(unfinished, merge_lightest, start)
    shares = counts / jnp.maximum(weights[target], 1)
    return points.at[target].add(shares[:, None] * (points - points[target])), weights, target
